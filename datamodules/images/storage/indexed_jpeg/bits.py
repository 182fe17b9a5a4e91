"""Reads and writes a JPEG's scan a word at a time. Positions count bits, highest first.

In a file, a zero is stuffed after each 0xFF of the scan. Positions leave those zeros out.
"""

# Numba calls an intrinsic without its first argument.
# mypy: disable-error-code="call-arg, arg-type, return-value"

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic
from numpy import int64, uint64

from augment.kernels.jit import helper

# Buffers end in so many spare bytes. That is more than the longest MCU, so one check of the
# position for each MCU keeps all reads and writes inside.
SLACK_BYTES = 4096
FIRST_RESTART, LAST_RESTART = 0xD0, 0xD7
_VECTOR_BYTES = 64
_WORD, _VECTOR = ir.IntType(64), ir.VectorType(ir.IntType(8), _VECTOR_BYTES)


def _address(context: Any, builder: Any, array_type: Any, array: Any, at: Any, kind: Any) -> Any:
    """Of a value of type `kind` in an array of bytes. It obeys `NUMBA_BOUNDSCHECK`."""
    array = context.make_array(array_type)(context, builder, array)
    if context.enable_boundscheck:
        last = builder.add(at, at.type(_VECTOR_BYTES - 1 if kind is _VECTOR else 7))
        for place in (at, last):
            cgutils.do_boundscheck(context, builder, place, array.nitems)
    return builder.bitcast(builder.gep(array.data, [at]), kind.as_pointer())


@intrinsic
def _load(typing: Any, array: Any, at: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.bswap(builder.load(_address(context, builder, array, *args, _WORD), align=1))

    return types.int64(array, types.int64), generate


@intrinsic
def _store(typing: Any, array: Any, at: Any, word: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        address = _address(context, builder, array, *args[:2], _WORD)
        builder.store(builder.bswap(args[2]), address, align=1)

    return types.void(array, types.int64, types.int64), generate


@intrinsic
def _copy_vector(typing: Any, target: Any, to: Any, source: Any, at: Any) -> Any:
    """Copies `_VECTOR_BYTES` bytes, and returns how many come before the first 0xFF."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        values = builder.load(_address(context, builder, source, *args[2:], _VECTOR), align=1)
        builder.store(values, _address(context, builder, target, *args[:2], _VECTOR), align=1)
        found = builder.icmp_unsigned("==", values, _VECTOR([0xFF] * _VECTOR_BYTES))
        return builder.cttz(builder.bitcast(found, _WORD), cgutils.false_bit)

    return types.int64(target, types.int64, source, types.int64), generate


@helper
def peek(stream: np.ndarray, position: int) -> int:
    """A word whose highest 57 bits, at least, are those from `position` on."""
    return _load(stream, position >> 3) << (position & 7)


@helper
def highest(word: int, count: int) -> int:
    """The highest 1 to 63 bits of a word, as a number."""
    return int64(uint64(word) >> uint64(64 - count))


@helper
def put(stream: np.ndarray, position: int, word: int) -> None:
    """Writes at least the highest 57 bits of a word. What followed `position` is lost."""
    kept = int64(stream[position >> 3]) & (0xFF00 >> (position & 7))
    _store(stream, position >> 3, kept << 56 | int64(uint64(word) >> uint64(position & 7)))


@helper
def copy_bits(target: np.ndarray, to: int, source: np.ndarray, start: int, end: int) -> int:
    """Appends the bits from `start` to `end`, and returns the position after them."""
    put(target, to, peek(source, start))
    for byte in range((to >> 3) + 7, (to + end - start + 7) >> 3, 7):
        _store(target, byte, peek(source, start + 8 * byte - to))
    return to + end - start


@helper
def _copy_up_to_ff(target: np.ndarray, to: int, source: np.ndarray, at: int, end: int) -> int:
    """Copies the bytes before the next 0xFF, or perhaps a few more, and returns their number."""
    count = 0
    while at + count + _VECTOR_BYTES <= end:
        clear: int = _copy_vector(target, to + count, source, at + count)
        if clear < _VECTOR_BYTES:
            return count + clear
        count += _VECTOR_BYTES
    while at + count < end and source[at + count] != 0xFF:
        target[to + count] = source[at + count]
        count += 1
    return count


@helper
def unstuff(scan: np.ndarray, most: int) -> tuple[np.ndarray, int, int]:
    """The stream in a file's bytes: up to `most` bytes, or to a marker that is no restart.

    Returns:
        The stream with its slack, its length without, and how much of `scan` it came from.
    """
    most = min(most, len(scan))
    stream, at, size = np.empty(most + SLACK_BYTES, np.uint8), 0, 0
    while size < most:
        count = _copy_up_to_ff(stream, size, scan, at, min(at + most - size, len(scan)))
        at, size = at + count, size + count
        if size == most or at + 1 >= len(scan):
            break
        follower = scan[at + 1]
        if follower and not FIRST_RESTART <= follower <= LAST_RESTART:
            break
        stream[size], stream[size + 1] = 0xFF, follower
        at, size = at + 2, size + (2 if follower else 1)
    stream[size:][:SLACK_BYTES] = 0
    return stream, size, at


@helper
def stuff(target: np.ndarray, to: int, stream: np.ndarray) -> int:
    """Appends a stream as a file holds it, in up to twice its size. Returns where it ends."""
    at = 0
    while at < len(stream):
        count = _copy_up_to_ff(target, to, stream, at, len(stream))
        at, to = at + count, to + count
        if at < len(stream):
            target[to], target[to + 1] = 0xFF, 0
            at, to = at + 1, to + 2
    return to
