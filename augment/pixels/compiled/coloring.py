"""Changes of colour on uint8 images. They round down, as torchvision does."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from numpy import int16
from torch import Tensor

from augment.kernels.jit import helper, kernel
from augment.kernels.memory import copy_run
from augment.pixels.compiled.arrays import Array, empty_like, images, planes, rows, uint8_only
from augment.pixels.parameters import LUMA, Tones

RED, GREEN, BLUE = np.array(LUMA, np.float32)
HUE_STEP_BITS = 13


@uint8_only
def brightness(x: Tensor, factors: Array) -> Tensor:
    """Scale each image's distance from black."""
    return _changed(x, _brighten, factors)


@uint8_only
def contrast(x: Tensor, factors: Array) -> Tensor:
    """Scale each image's distance from its mean grey."""
    return _changed(x, _add_contrast, factors)


@uint8_only
def saturation(x: Tensor, factors: Array) -> Tensor:
    """Scale each pixel's distance from its grey."""
    return x if x.shape[1] == 1 else _changed(x, _saturate, factors)


@uint8_only
def hue(x: Tensor, shifts: Array) -> Tensor:
    """Turn each image's colours by a share of the colour circle, from -0.5 to 0.5."""
    steps = np.rint(shifts * (6 << HUE_STEP_BITS)).astype(int16)
    return x if x.shape[1] == 1 else _changed(x, _turn_hues, steps)


@uint8_only
def retone(x: Tensor, tones: Tones) -> Tensor:
    """Change each level."""
    return _changed(x, _retone, tuple(tones))


@uint8_only
def sharpness(x: Tensor, factors: Array) -> Tensor:
    """Scale each image's distance from a blurred copy. The outermost pixels stay."""
    return x if min(x.shape[2:]) < 3 else _changed(x, _sharpen, factors)


@uint8_only
def look_up(x: Tensor, tables: Tensor) -> Tensor:
    """Replace each level by its entry in `tables` (batch, channels, 256)."""
    return _changed(x, _look_up, np.ascontiguousarray(tables.numpy()))


@uint8_only
def histograms(x: Tensor) -> Tensor:
    """How many pixels have each level: int32 of shape (batch, channels, 256)."""
    source = planes(x)
    counts = np.zeros((*x.shape[:2], 256), np.int32)
    _count(rows(source), counts, source.shape)
    return torch.from_numpy(counts)


def _changed(x: Tensor, change: Any, parameters: Any) -> Tensor:
    source = planes(x)
    out = empty_like(source)
    change(rows(source), rows(out), parameters, source.shape)
    return images(out)


@helper
def _clipped(value: float) -> np.uint8:
    return np.uint8(min(max(np.int32(value), np.int32(0)), np.int32(255)))


@helper
def _is_kept(image: Array, out: Array, factor: float) -> bool:
    """Copies an image whose factor changes nothing."""
    if factor == 1:
        copy_run(out, 0, image, 0, len(image))
    return factor == 1


@helper
def _scale(image: Array, out: Array, times: float, plus: Any) -> None:
    for i in range(len(image)):
        out[i] = _clipped(np.float32(image[i]) * times + plus)


@helper
def _luma(red: int, green: int, blue: int) -> np.int32:
    return np.int32(np.float32(red) * RED + np.float32(green) * GREEN + np.float32(blue) * BLUE)


@helper
def _grey(image: Array, grey: Array, depth: int) -> None:
    size = len(grey)
    if depth == 1:
        green, blue = image[size:], image[2 * size :]
        for i in range(size):
            grey[i] = _luma(image[i], green[i], blue[i])
    else:
        for i in range(size):
            grey[i] = _luma(image[3 * i], image[3 * i + 1], image[3 * i + 2])


@helper
def _mean_grey(image: Array, size: int, depth: int) -> float:
    total = 0
    for start in range(0, size, 2**20):  # Runs whose sums fit 32 bits vectorise better.
        run, count, subtotal = image[start * depth :], min(2**20, size - start), np.int32(0)
        if len(image) == size:
            for i in range(count):
                subtotal = np.int32(subtotal + run[i])
        elif depth == 1:
            green, blue = run[size:], run[2 * size :]
            for i in range(count):
                subtotal = np.int32(subtotal + _luma(run[i], green[i], blue[i]))
        else:
            for i in range(count):
                subtotal = np.int32(subtotal + _luma(run[3 * i], run[3 * i + 1], run[3 * i + 2]))
        total += int(subtotal)
    return total / size


@kernel
def _brighten(x: Array, out: Array, factors: Array, shape: tuple[int, ...]) -> None:
    for n in range(len(x)):
        if not _is_kept(x[n], out[n], factors[n]):
            _scale(x[n], out[n], factors[n], np.float32(0))


@kernel
def _add_contrast(x: Array, out: Array, factors: Array, shape: tuple[int, ...]) -> None:
    count, _, height, width, depth = shape
    for n in range(count):
        if _is_kept(x[n], out[n], factors[n]):
            continue
        plus = np.float32(_mean_grey(x[n], height * width, depth)) * (np.float32(1) - factors[n])
        _scale(x[n], out[n], factors[n], plus)


@kernel
def _saturate(x: Array, out: Array, factors: Array, shape: tuple[int, ...]) -> None:
    count, num_planes, height, width, depth = shape
    size = height * width
    grey = np.empty(size, np.uint8)
    for n in range(count):
        if _is_kept(x[n], out[n], factors[n]):
            continue
        own, rest = factors[n], np.float32(1) - factors[n]
        _grey(x[n], grey, depth)
        for plane in range(num_planes):
            image, result = x[n, plane * size :], out[n, plane * size :]
            if depth == 1:
                for i in range(size):
                    result[i] = _clipped(np.float32(image[i]) * own + np.float32(grey[i]) * rest)
            else:
                for i in range(size):
                    plus = np.float32(grey[i]) * rest
                    red = _clipped(np.float32(image[3 * i]) * own + plus)
                    green = _clipped(np.float32(image[3 * i + 1]) * own + plus)
                    blue = _clipped(np.float32(image[3 * i + 2]) * own + plus)
                    result[3 * i], result[3 * i + 1], result[3 * i + 2] = red, green, blue


@helper
def _turned(red: int16, green: int16, blue: int16, steps: int16) -> tuple[int16, int16, int16]:
    """As the portable `hue`. Every result is cast, so that the compiler keeps to 16 bits."""
    low, high = min(red, green, blue), max(red, green, blue)
    chroma = int16(high - low)
    place = int16(2 * chroma + blue - red) if high == green else int16(4 * chroma + red - green)
    place = int16(green - blue) if high == red else place
    half_levels = int16(
        np.int32(np.int32(int16(chroma << 17 - HUE_STEP_BITS)) * np.int32(steps)) >> 16
    )
    place = int16(place + int16(int16(half_levels + 1) >> 1))
    circle = int16(6 * chroma)
    place = int16(place + circle) if place < 0 else place
    place = int16(place - circle) if place > circle else place
    reds = int16(_apart(place, 3 * chroma) - chroma)
    greens = int16(2 * chroma - _apart(place, 2 * chroma))
    blues = int16(2 * chroma - _apart(place, 4 * chroma))
    return _above(low, reds, chroma), _above(low, greens, chroma), _above(low, blues, chroma)


@helper
def _apart(one: int16, other: int) -> int16:
    return max(int16(one - other), int16(other - one))


@helper
def _above(low: int16, rise: int16, most: int16) -> int16:
    return int16(low + min(max(rise, int16(0)), most))


@kernel
def _turn_hues(x: Array, out: Array, steps: Array, shape: tuple[int, ...]) -> None:
    count, _, height, width, depth = shape
    size = height * width
    for n in range(count):
        image, result, own = x[n], out[n], steps[n]
        if own == 0:
            copy_run(result, 0, image, 0, len(image))
        elif depth == 1:
            greens, blues = image[size:], image[2 * size :]
            new_greens, new_blues = result[size:], result[2 * size :]
            for i in range(size):
                turned = _turned(int16(image[i]), int16(greens[i]), int16(blues[i]), own)
                result[i], new_greens[i], new_blues[i] = turned
        else:
            for i in range(size):
                red, green, blue = image[3 * i], image[3 * i + 1], image[3 * i + 2]
                turned = _turned(int16(red), int16(green), int16(blue), own)
                result[3 * i], result[3 * i + 1], result[3 * i + 2] = turned


@kernel
def _retone(x: Array, out: Array, tones: tuple[Array, ...], shape: tuple[int, ...]) -> None:
    masks, thresholds, lifts = tones
    for n in range(len(x)):
        image, result, mask, threshold, lift = x[n], out[n], masks[n], thresholds[n], lifts[n]
        for i in range(len(image)):
            level = image[i]
            lifted = np.uint8(level + lift) if level < 128 else level
            result[i] = (np.uint8(255 - level) if int16(level) >= threshold else lifted) & mask


@kernel
def _sharpen(x: Array, out: Array, factors: Array, shape: tuple[int, ...]) -> None:
    count, num_planes, height, width, depth = shape
    line, size = width * depth, height * width * depth
    columns = np.empty(size - 2 * line, np.uint16)
    for n in range(count):
        gain = factors[n] - np.float32(1)
        for start in range(0, num_planes * size, size):
            # The plane is treated as one long line, and its outermost pixels are restored after.
            above, middle, below = x[n, start:], x[n, start + line :], x[n, start + 2 * line :]
            for i in range(len(columns)):
                columns[i] = above[i] + middle[i] + below[i]
            here, right = columns[depth:], columns[2 * depth :]
            own, result = middle[depth:], out[n, start + line + depth :]
            for i in range(len(right)):
                value = np.float32(own[i])
                around = np.float32(np.int32(columns[i] + here[i] + right[i]))
                blurred = np.rint((around + np.float32(4) * value) * np.float32(1 / 13))
                result[i] = _clipped(value + gain * (value - blurred))
            first = n * x.shape[1] + start
            copy_run(out, first, x, first, line)
            copy_run(out, first + size - line, x, first + size - line, line)
            for seam in range(first + line - depth, first + size - depth, line):
                copy_run(out, seam, x, seam, 2 * depth)


@kernel
def _look_up(x: Array, out: Array, tables: Array, shape: tuple[int, ...]) -> None:
    count, num_planes, height, width, depth = shape
    size = height * width
    for n in range(count):
        if depth == 3:
            image, result, reds, greens, blues = (
                x[n],
                out[n],
                tables[n, 0],
                tables[n, 1],
                tables[n, 2],
            )
            for i in range(size):
                red, green, blue = (
                    reds[image[3 * i]],
                    greens[image[3 * i + 1]],
                    blues[image[3 * i + 2]],
                )
                result[3 * i], result[3 * i + 1], result[3 * i + 2] = red, green, blue
            continue
        for plane in range(num_planes):
            image, result, table = x[n, plane * size :], out[n, plane * size :], tables[n, plane]
            for i in range(size):
                result[i] = table[image[i]]


@kernel
def _count(x: Array, counts: Array, shape: tuple[int, ...]) -> None:
    count, num_planes, height, width, depth = shape
    size = height * width
    for n in range(count):
        if depth == 3:
            image, reds, greens, blues = x[n], counts[n, 0], counts[n, 1], counts[n, 2]
            for i in range(size):
                reds[image[3 * i]] += 1
                greens[image[3 * i + 1]] += 1
                blues[image[3 * i + 2]] += 1
            continue
        for plane in range(num_planes):
            image, bins = x[n, plane * size :], counts[n, plane]
            for i in range(size):
                bins[image[i]] += 1
