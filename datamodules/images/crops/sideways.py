"""Blends a row of bytes sideways with AVX2's byte shuffle, up to sixteen values at a time.

The values of the new row form groups of up to eight, whose first taps all lie within sixteen bytes.
One shuffle gathers a tap for two groups. The sums are those of the plain loop in `resample`.
"""

# Numba calls an intrinsic without its first argument.
# mypy: disable-error-code="call-arg, arg-type"

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from augment.kernels.jit import helper
from augment.kernels.lanes import BYTE, SHORT, Lanes
from augment.kernels.vectors import has_avx2, intrinsic

WINDOW, GROUP = 16, 8
MOST_TAPS = 4
_ZERO_HIGH_BYTE = 0x8000  # In a shuffle, a set top bit gives a zero.


@intrinsic
def _can_shuffle(typing: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return context.get_constant(types.boolean, has_avx2(context))

    return types.boolean(), generate


def _pair_blender(taps: int) -> Any:
    """A function that blends two groups, whose windows start at `first` and `second`."""

    def blend(
        typing: Any, first: Any, second: Any, step: Any, table: Any, into: Any, size: Any
    ) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
            if not has_avx2(context):
                return
            first, second, step, table, into, size = arguments
            places = Lanes.load(builder, table, BYTE, 2 * WINDOW).value
            kind = ir.FunctionType(places.type, [places.type] * 2)
            shuffle = cgutils.get_or_insert_function(builder.module, kind, "llvm.x86.avx2.pshuf.b")
            sums = Lanes.repeat(builder, SHORT(128), 2 * GROUP)
            for _ in range(taps):
                low, high = (Lanes.load(builder, at, BYTE, WINDOW) for at in (first, second))
                windows = low.pick(range(2 * WINDOW), high).value
                values = Lanes(builder, builder.call(shuffle, [windows, places])).view(SHORT)
                table = builder.add(table, table.type(2 * WINDOW))
                sums += values * Lanes.load(builder, table, SHORT, 2 * GROUP)
                first, second = builder.add(first, step), builder.add(second, step)
            high_bytes = sums.view(BYTE)
            high_bytes.pick(range(1, WINDOW, 2)).store(into)
            high_bytes.pick(range(WINDOW + 1, 2 * WINDOW, 2)).store(builder.add(into, size))

        return types.void(*[types.int64] * 6), generate

    return intrinsic(blend)


_blend_two, _blend_three, _blend_four = map(_pair_blender, (2, 3, MOST_TAPS))


@helper
def plan_groups(starts: np.ndarray, weights: np.ndarray, channels: int) -> tuple[int, Any, Any]:
    """The size of the groups, or 0 if this way is closed; their windows; and each pair's table.

    A table has the places within the windows, and then the weights of each tap.
    """
    count, taps = weights.shape
    if not _can_shuffle() or not 2 <= taps <= MOST_TAPS:
        return 0, np.empty(0, np.int64), np.empty((0, 0, 0), np.uint16)
    pixels = np.repeat(np.arange(count), channels)
    sources = np.empty(len(pixels), np.int64)
    for at in range(len(pixels)):
        sources[at] = at + (starts[pixels[at]] - pixels[at]) * channels
    size, windows = GROUP, _windows(sources, GROUP)
    if not len(windows):
        size, windows = 6, _windows(sources, 6)
    tables = np.zeros((len(windows) // 2, 1 + taps, 2 * GROUP), np.uint16)
    for group in range(len(windows)):
        for at in range(group * size, min((group + 1) * size, len(sources))):
            pair, lane = group >> 1, (group & 1) * GROUP + at - group * size
            tables[pair, 0, lane] = sources[at] - windows[group] + _ZERO_HIGH_BYTE
            for tap in range(taps):
                tables[pair, 1 + tap, lane] = weights[pixels[at], tap]
    return size if len(windows) else 0, windows, tables


@helper
def _windows(sources: np.ndarray, size: int) -> np.ndarray:
    """Where each of an even number of groups starts to read. Empty if one does not fit."""
    windows = np.zeros(-(-len(sources) // (2 * size)) * 2, np.int64)
    for group, start in enumerate(range(0, len(sources), size)):
        least = most = sources[start]
        for at in range(start, min(start + size, len(sources))):
            least, most = min(least, sources[at]), max(most, sources[at])
        if most - least >= WINDOW:
            return windows[:0]
        windows[group] = least
    return windows


@helper
def blend_groups(
    row: int, channels: int, size: int, windows: np.ndarray, tables: np.ndarray, into: int
) -> None:
    """From the bytes at `row` to those at `into`. Both need room for two windows after the end."""
    # A loop for each number of taps leaves no test inside it.
    table, stride, taps = np.int64(tables.ctypes.data), tables.strides[0], tables.shape[1] - 1
    firsts, seconds, pairs = windows[::2], windows[1::2], range(len(tables))
    if taps == 2:
        for at in pairs:
            own, to = table + at * stride, into + at * 2 * size
            _blend_two(row + firsts[at], row + seconds[at], channels, own, to, size)
    elif taps == 3:
        for at in pairs:
            own, to = table + at * stride, into + at * 2 * size
            _blend_three(row + firsts[at], row + seconds[at], channels, own, to, size)
    else:
        for at in pairs:
            own, to = table + at * stride, into + at * 2 * size
            _blend_four(row + firsts[at], row + seconds[at], channels, own, to, size)
