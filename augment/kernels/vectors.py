"""Vectors of float32 for kernels, where the compiler would not find them by itself.

They are LLVM's generic vectors, so they compile for any processor. Addresses are not checked.
"""

from __future__ import annotations

from typing import Any

from llvmlite import ir
from numba import extending, types
from numba.core import cgutils

intrinsic: Any = extending.intrinsic  # Its own types count the typing context as an argument.
_FLOAT, _BYTE, _INT = ir.FloatType(), ir.IntType(8), ir.IntType(32)


class _Floats(types.Type):
    def __init__(self, count: int) -> None:
        self.count = count
        super().__init__(f"float32x{count}")


@extending.register_model(_Floats)
class _FloatsModel(extending.models.PrimitiveModel):
    def __init__(self, manager: Any, floats: _Floats) -> None:
        super().__init__(manager, floats, ir.VectorType(_FLOAT, floats.count))


def _at(builder: Any, address: Any, kind: Any) -> Any:
    return builder.inttoptr(address, kind.as_pointer())


def _lanes(builder: Any, vector: Any, places: Any) -> Any:
    mask = ir.Constant(ir.VectorType(_INT, len(places)), list(places))
    return builder.shuffle_vector(vector, vector, mask)


def _times(builder: Any, vector: Any, factor: Any) -> Any:
    first = builder.insert_element(ir.Constant(vector.type, None), factor, _INT(0))
    factors = _lanes(builder, first, [0] * vector.type.count)
    return builder.fmul(vector, factors, flags=["contract"])


@intrinsic
def load_16_bytes(typing: Any, address: Any) -> Any:
    """Sixteen bytes, as floats."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        values = builder.load(_at(builder, arguments[0], ir.VectorType(_BYTE, 16)), align=1)
        whole = builder.zext(values, ir.VectorType(_INT, 16))
        return builder.sitofp(whole, ir.VectorType(_FLOAT, 16))

    return _Floats(16)(types.int64), generate


@intrinsic
def load_4_floats(typing: Any, address: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load(_at(builder, arguments[0], ir.VectorType(_FLOAT, 4)), align=4)

    return _Floats(4)(types.int64), generate


@intrinsic
def scaled(typing: Any, vector: Any, factor: Any) -> Any:
    """``vector * factor``."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return _times(builder, *arguments)

    return vector(vector, types.float32), generate


@intrinsic
def add_scaled(typing: Any, total: Any, vector: Any, factor: Any) -> Any:
    """``total + vector * factor``."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.fadd(arguments[0], _times(builder, *arguments[1:]), flags=["contract"])

    return total(total, total, types.float32), generate


@intrinsic
def quarters(typing: Any, vector: Any) -> Any:
    """Sixteen floats as four vectors of four."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        parts = [_lanes(builder, arguments[0], range(at, at + 4)) for at in range(0, 16, 4)]
        return context.make_tuple(builder, signature.return_type, parts)

    return types.UniTuple(_Floats(4), 4)(vector), generate


@intrinsic
def store_floats(typing: Any, address: Any, vector: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        builder.store(arguments[1], _at(builder, arguments[0], arguments[1].type), align=4)

    return types.void(types.int64, vector), generate


@intrinsic
def store_bytes(typing: Any, address: Any, vector: Any) -> Any:
    """Stores a byte for each float, rounded to the nearest level from 0 to 255."""
    ints = ir.VectorType(_INT, vector.count)

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        address, values = arguments
        halves = ir.Constant(values.type, [0.5] * vector.count)
        levels = builder.fptosi(builder.fadd(values, halves), ints)
        for name, limit in (("smax", 0), ("smin", 255)):
            kind, full_name = ir.FunctionType(ints, [ints, ints]), f"llvm.{name}.v{ints.count}i32"
            clamp = cgutils.get_or_insert_function(builder.module, kind, full_name)
            levels = builder.call(clamp, [levels, ir.Constant(ints, [limit] * vector.count)])
        narrow = builder.trunc(levels, ir.VectorType(_BYTE, vector.count))
        builder.store(narrow, _at(builder, address, narrow.type), align=1)

    return types.void(types.int64, vector), generate
