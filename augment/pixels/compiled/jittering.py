"""Brightness, saturation and hue of uint8 RGB in one pass, 32 pixels at a time.

The arithmetic is that of the portable engine. It is written as LLVM's vectors, since the compiler
would run a plain loop at the width of its floats, and spend most of its time in shuffles.
"""

# Numba calls an intrinsic without its first argument.
# mypy: disable-error-code="call-arg, arg-type"

from typing import Any

import numpy as np
from numba import types
from numba.core import cgutils

from augment.kernels.jit import kernel
from augment.kernels.lanes import BYTE, FLOAT, INT, SHORT, Lanes
from augment.kernels.memory import copy_run, keep_alive
from augment.kernels.vectors import intrinsic
from augment.pixels.engines import LUMA

HUE_STEP_BITS = 13
RUN = 32


def _toned(colours: list[Lanes], brightness: Lanes, saturation: Lanes) -> list[Lanes]:
    """From int32 levels to the same."""
    lit = [(own.to(FLOAT) * brightness).minimum(255).floor() for own in colours]
    grey = (lit[0] * LUMA[0] + lit[1] * LUMA[1] + lit[2] * LUMA[2]).floor()
    rest = grey * (saturation.full(1) - saturation)
    return [(own * saturation + rest).to(INT).maximum(0).minimum(255) for own in lit]


def _turned(colours: list[Lanes], steps: Lanes) -> list[Lanes]:
    """From int16 levels to the same. A place on the colour circle runs up to six chromas."""
    red, green, blue = colours
    low, high = red.minimum(green).minimum(blue), red.maximum(green).maximum(blue)
    chroma = high - low
    two, four, circle = chroma * 2, chroma * 4, chroma * 6
    place = high.compare("==", green).select(two + blue - red, four + red - green)
    place = high.compare("==", red).select(green - blue, place)
    half_levels = ((chroma << 17 - HUE_STEP_BITS).to(INT) * steps.to(INT) >> 16).to(SHORT)
    place += (half_levels + 1).signed_shift(1)
    place += place.compare("<", 0).select(circle, circle.full(0))
    place -= place.compare(">", circle).select(circle, circle.full(0))
    rises = abs(place - two - chroma) - chroma, two - abs(place - two), two - abs(place - four)
    return [low + rise.maximum(0).minimum(chroma) for rise in rises]


def _in_halves(colours: list[Lanes], wider: Any, change: Any) -> list[Lanes]:
    """Gives `change` the even lanes and then the odd ones, widened. That takes no shuffle."""
    element = colours[0].element
    bits, pairs = element.width, [own.view(wider) for own in colours]
    evens = change([own & (1 << bits) - 1 for own in pairs])
    odds = change([own >> bits for own in pairs])
    return [(even | odd << bits).view(element) for even, odd in zip(evens, odds, strict=True)]


def _run_of(is_planar: bool) -> Any:
    """A function that changes the run at one address, and writes it to another."""

    def run(
        typing: Any, source: Any, target: Any, plane: Any, light: Any, colour: Any, turn: Any
    ) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
            source, target, plane, *factors, steps = arguments
            offsets = [builder.mul(plane, plane.type(at)) for at in range(3)]
            if is_planar:
                colours = [
                    Lanes.load(builder, builder.add(source, at), BYTE, RUN) for at in offsets
                ]
            else:
                pixels = Lanes.load(builder, source, BYTE, 3 * RUN)
                colours = [pixels.pick(range(at, 3 * RUN, 3)) for at in range(3)]
            slots = [cgutils.alloca_once_value(builder, own.value) for own in colours]

            def current() -> list[Lanes]:
                return [Lanes(builder, builder.load(slot)) for slot in slots]

            def update(change: Any) -> None:
                for own, slot in zip(_in_halves(current(), SHORT, change), slots, strict=True):
                    builder.store(own.value, slot)

            are_used = [builder.fcmp_ordered("!=", own, own.type(1)) for own in factors]
            with builder.if_then(builder.or_(*are_used)):
                tones = [Lanes.repeat(builder, own, RUN // 4) for own in factors]
                update(lambda shorts: _in_halves(shorts, INT, lambda ints: _toned(ints, *tones)))
            with builder.if_then(builder.icmp_signed("!=", steps, steps.type(0))):
                update(lambda shorts: _turned(shorts, Lanes.repeat(builder, steps, RUN // 2)))

            red, green, blue = current()
            if is_planar:
                for own, at in zip((red, green, blue), offsets, strict=True):
                    own.store(builder.add(target, at))
            else:
                first, second = red.pick(range(2 * RUN), green), blue.pick(range(2 * RUN), blue)
                order = [at + own * RUN for at in range(RUN) for own in range(3)]
                first.pick(order, second).store(target)

        numbers = (*[types.int64] * 3, types.float32, types.float32, types.int16)
        return types.void(*numbers), generate

    return intrinsic(run)


_planar_run, _interleaved_run = _run_of(True), _run_of(False)


@kernel
def jitter(x: np.ndarray, out: np.ndarray, factors: Any, shape: tuple[int, ...]) -> None:
    """`factors` holds each image's brightness, saturation and steps of hue."""
    count, _, height, width, depth = shape
    size = height * width
    small = np.zeros((2, 3 * RUN), np.uint8)  # Room for an image of less than one run.
    for n in range(count):
        light, colour, turn = factors[0][n], factors[1][n], factors[2][n]
        source, target = np.int64(x[n].ctypes.data), np.int64(out[n].ctypes.data)
        last = size - RUN
        if size < RUN:
            source, target, last = np.int64(small.ctypes.data), np.int64(small[1].ctypes.data), 0
        plane = last + RUN
        for at in range(0, 3 if size < RUN else 0, depth):
            copy_run(small, at * RUN, x[n], at * size, depth * size)
        for start in range(0, size, RUN):
            at = min(start, last) * depth  # The last run overlaps the one before it.
            if depth == 1:
                _planar_run(source + at, target + at, plane, light, colour, turn)
            else:
                _interleaved_run(source + at, target + at, plane, light, colour, turn)
        for at in range(0, 3 if size < RUN else 0, depth):
            copy_run(out[n], at * size, small[1], at * RUN, depth * size)
    keep_alive(small)
