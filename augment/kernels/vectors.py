"""Filtering sixteen bytes at a time, in ways that the compiler would not find by itself.

These are LLVM's vectors, and they compile for any processor. Addresses are not checked.
Weights are int16 in units of `1 / UNIT_WEIGHT`, and two neighbours are read as one int32.
"""

from collections.abc import Iterable, Sequence
from typing import Any

from llvmlite import ir
from numba import extending, types
from numba.core import cgutils

intrinsic: Any = extending.intrinsic  # Its own types count the typing context as an argument.
LANES = 16
WEIGHT_BITS = 14
# Which byte each sum stands for. In this order, no value crosses between the halves of a register.
_ORDER = (0, 1, 2, 3, 8, 9, 10, 11, 4, 5, 6, 7, 12, 13, 14, 15)
UNIT_WEIGHT = 1 << WEIGHT_BITS
_BYTE, _SHORT, _INT, _FLOAT = ir.IntType(8), ir.IntType(16), ir.IntType(32), ir.FloatType()


class _Sums(types.Type):
    """Sixteen weighted sums of bytes."""


_SUMS = _Sums("weighted_sums")


@extending.register_model(_Sums)
class _SumsModel(extending.models.PrimitiveModel):
    def __init__(self, manager: Any, sums: _Sums) -> None:
        super().__init__(manager, sums, ir.VectorType(_INT, LANES))


def _load(builder: Any, address: Any, element: Any, count: int) -> Any:
    pointer = builder.inttoptr(address, ir.VectorType(element, count).as_pointer())
    return builder.load(pointer, align=1)


def _store(builder: Any, address: Any, vector: Any) -> None:
    builder.store(vector, builder.inttoptr(address, vector.type.as_pointer()), align=1)


def _pick(builder: Any, places: Any, first: Any, second: Any = None) -> Any:
    """The lanes at `places`, which count on from the first vector into the second."""
    mask = ir.Constant(ir.VectorType(_INT, len(places)), list(places))
    return builder.shuffle_vector(first, first if second is None else second, mask)


def _alternating(lanes: Iterable[int]) -> list[int]:
    return [lane + side for lane in lanes for side in (0, LANES)]


def has_avx2(context: Any) -> bool:
    return "+avx2" in context.codegen().magic_tuple()[2].split(",")


def _multiply_neighbours(context: Any, builder: Any, values: Any, weights: Any) -> Any:
    """Eight sums of two products. LLVM does not always find AVX2's instruction for it."""
    if has_avx2(context):
        kind = ir.FunctionType(ir.VectorType(_INT, LANES // 2), [values.type, weights.type])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.x86.avx2.pmadd.wd")
        return builder.call(function, [values, weights])
    ints = ir.VectorType(_INT, LANES)
    products = builder.mul(builder.sext(values, ints), builder.sext(weights, ints))
    return builder.add(*(_pick(builder, range(at, LANES, 2), products) for at in (0, 1)))


def _all(vector: Any, value: float) -> Any:
    return ir.Constant(vector.type, [value] * vector.type.count)


def _narrowed(builder: Any, values: Any, element: Any, least: int, most: int) -> Any:
    for name, limit in (("smax", least), ("smin", most)):
        kind = ir.FunctionType(values.type, [values.type, values.type])
        full_name = f"llvm.{name}.v{values.type.count}i{values.type.element.width}"
        clamp = cgutils.get_or_insert_function(builder.module, kind, full_name)
        values = builder.call(clamp, [values, _all(values, limit)])
    return builder.trunc(values, ir.VectorType(element, values.type.count))


def _levels(builder: Any, sums: Any, order: Sequence[int]) -> Any:
    """Rounds weighted sums to the nearest level from 0 to 255, and puts them in order."""
    values = builder.ashr(builder.add(sums, _all(sums, UNIT_WEIGHT // 2)), _all(sums, WEIGHT_BITS))
    shorts = _narrowed(builder, values, _SHORT, -(2**15), 2**15 - 1)
    return _narrowed(builder, _pick(builder, order, shorts), _BYTE, 0, 255)


@intrinsic
def weigh_pair(typing: Any, first: Any, second: Any, weights: Any) -> Any:
    """The bytes at one address times the first weight, plus those at another times the second."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        shorts = ir.VectorType(_SHORT, LANES)
        runs = [builder.zext(_load(builder, at, _BYTE, LANES), shorts) for at in arguments[:2]]
        one_pair = builder.bitcast(arguments[2], ir.VectorType(_INT, 1))
        pairs = builder.bitcast(_pick(builder, [0] * (LANES // 2), one_pair), shorts)
        halves = (
            _multiply_neighbours(
                context, builder, _pick(builder, _alternating(lanes), *runs), pairs
            )
            for lanes in (_ORDER[:8], _ORDER[8:])
        )
        return _pick(builder, range(LANES), *halves)

    return _SUMS(types.int64, types.int64, types.int32), generate


@intrinsic
def add(typing: Any, sums: Any, more: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.add(*arguments)

    return _SUMS(_SUMS, _SUMS), generate


@intrinsic
def store_levels(typing: Any, address: Any, sums: Any) -> Any:
    """Stores the sums as sixteen bytes."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        _store(builder, arguments[0], _levels(builder, arguments[1], _ORDER))

    return types.void(types.int64, _SUMS), generate


@intrinsic
def store_pixel(typing: Any, address: Any, sums: Any, weights: Any) -> Any:
    """Blends the sums, as four pixels, into four bytes. `weights` is the address of four floats."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        factors = _load(builder, arguments[2], _FLOAT, 4)
        values = builder.sitofp(arguments[1], ir.VectorType(_FLOAT, LANES))
        spread = _pick(builder, [lane // 4 for lane in _ORDER], factors)
        total = builder.fmul(values, spread, flags=["contract"])
        for half in (8, 4):
            halves = (_pick(builder, range(at, at + half), total) for at in (0, half))
            total = builder.fadd(*halves, flags=["contract"])
        pixel = builder.fptosi(total, ir.VectorType(_INT, 4))
        _store(builder, arguments[0], _levels(builder, pixel, range(4)))

    return types.void(types.int64, _SUMS, types.int64), generate


@intrinsic
def transpose_tile(typing: Any, source: Any, step: Any, target: Any, target_step: Any) -> Any:
    """Transposes sixteen rows of sixteen bytes. A step is the distance from a row to the next."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        def addresses(first: Any, step: Any) -> list[Any]:
            return [builder.add(first, builder.mul(step, step.type(row))) for row in range(LANES)]

        half = LANES // 2
        rows = [_load(builder, address, _BYTE, LANES) for address in addresses(*arguments[:2])]
        for _ in range(4):  # Four perfect shuffles swap the four bits of row and of column.
            rows = [
                _pick(
                    builder, _alternating(range(start, start + half)), rows[row], rows[row + half]
                )
                for row in range(half)
                for start in (0, half)
            ]
        for address, row in zip(addresses(*arguments[2:]), rows, strict=True):
            _store(builder, address, row)

    return types.void(types.int64, types.int64, types.int64, types.int64), generate
