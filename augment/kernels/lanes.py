"""LLVM's vectors with Python's operators, for writing intrinsics."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from llvmlite import ir
from numba.core import cgutils

BYTE, SHORT, INT, FLOAT = ir.IntType(8), ir.IntType(16), ir.IntType(32), ir.FloatType()


def _operator(on_integers: str, on_floats: str = "") -> Any:
    def method(self: Lanes, other: Any) -> Lanes:
        name = on_floats if self.element == FLOAT else on_integers
        return self._with(getattr(self.builder, name)(self.value, self._operand(other)))

    return method


class Lanes:
    """A vector of floats or signed integers. Each operation adds an instruction to `builder`.

    A Python number stands for that value in every lane. `>>` shifts zeros in.
    """

    def __init__(self, builder: Any, value: Any) -> None:
        self.builder, self.value, self.element = builder, value, value.type.element

    @classmethod
    def load(cls, builder: Any, address: Any, element: Any, count: int) -> Lanes:
        pointer = builder.inttoptr(address, ir.VectorType(element, count).as_pointer())
        return cls(builder, builder.load(pointer, align=1))

    @classmethod
    def repeat(cls, builder: Any, number: Any, count: int) -> Lanes:
        single = builder.bitcast(number, ir.VectorType(number.type, 1))
        return cls(builder, single).pick([0] * count)

    def store(self, address: Any) -> None:
        pointer = self.builder.inttoptr(address, self.value.type.as_pointer())
        self.builder.store(self.value, pointer, align=1)

    __add__, __sub__ = _operator("add", "fadd"), _operator("sub", "fsub")
    __mul__, __and__, __or__ = _operator("mul", "fmul"), _operator("and_"), _operator("or_")
    __lshift__, __rshift__ = _operator("shl"), _operator("lshr")
    signed_shift = _operator("ashr")

    def __abs__(self) -> Lanes:
        return self.compare("<", 0).select(self.full(0) - self, self)

    def full(self, number: float) -> Lanes:
        return self._with(ir.Constant(self.value.type, [number] * self.value.type.count))

    def pick(self, places: Iterable[int], second: Lanes | None = None) -> Lanes:
        """The lanes at `places`, which count on from this vector into the second."""
        places = list(places)
        mask = ir.Constant(ir.VectorType(INT, len(places)), places)
        return self._with(self.builder.shuffle_vector(self.value, (second or self).value, mask))

    def compare(self, relation: str, other: Any) -> Lanes:
        test = self.builder.fcmp_ordered if self.element == FLOAT else self.builder.icmp_signed
        return self._with(test(relation, self.value, self._operand(other)))

    def select(self, if_true: Lanes, if_false: Lanes) -> Lanes:
        return self._with(self.builder.select(self.value, if_true.value, if_false.value))

    def minimum(self, other: Any) -> Lanes:
        return self.compare("<", other).select(self, self._with(self._operand(other)))

    def maximum(self, other: Any) -> Lanes:
        return self.compare(">", other).select(self, self._with(self._operand(other)))

    def floor(self) -> Lanes:
        vector = self.value.type
        function = cgutils.get_or_insert_function(
            self.builder.module, ir.FunctionType(vector, [vector]), f"llvm.floor.v{vector.count}f32"
        )
        return self._with(self.builder.call(function, [self.value]))

    def to(self, element: Any) -> Lanes:
        """The same numbers as another type."""
        if FLOAT in (element, self.element):
            convert = self.builder.sitofp if element == FLOAT else self.builder.fptosi
        else:
            convert = (
                self.builder.sext if element.width > self.element.width else self.builder.trunc
            )
        return self._with(convert(self.value, ir.VectorType(element, self.value.type.count)))

    def view(self, element: Any) -> Lanes:
        """The same bits as integers of another width."""
        count = self.value.type.count * self.element.width // element.width
        return self._with(self.builder.bitcast(self.value, ir.VectorType(element, count)))

    def _operand(self, other: Any) -> Any:
        return (other if isinstance(other, Lanes) else self.full(other)).value

    def _with(self, value: Any) -> Lanes:
        return Lanes(self.builder, value)
