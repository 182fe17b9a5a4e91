"""Changes of colour on uint8 images. They round down, as torchvision does."""

from typing import Any

import numpy as np
import torch
from numpy import int16
from torch import Tensor

from augment.kernels.jit import helper, kernel
from augment.kernels.memory import copy_run
from augment.pixels.compiled.arrays import Array, empty_like, images, planes, rows, uint8_only
from augment.pixels.compiled.jittering import HUE_STEP_BITS, jitter
from augment.pixels.engines import LUMA, Tones

RED, GREEN, BLUE = np.array(LUMA, np.float32)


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
    return _jittered(x, np.ones_like(factors), factors, np.zeros_like(factors))


@uint8_only
def hue(x: Tensor, shifts: Array) -> Tensor:
    """Turn each image's colours by a share of the colour circle, from -0.5 to 0.5."""
    return _jittered(x, np.ones_like(shifts), np.ones_like(shifts), shifts)


@uint8_only
def color_jitter(
    x: Tensor, lights: Array, contrasts: Array, colours: Array, shifts: Array
) -> Tensor:
    """Change brightness, contrast, saturation and hue, in that order."""
    if x.shape[1] == 1 or (contrasts != 1).any():  # Contrast needs the whole brightened image.
        x, lights = contrast(brightness(x, lights), contrasts), np.ones_like(lights)
    return _jittered(x, lights, colours, shifts)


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


def _jittered(x: Tensor, lights: Array, colours: Array, shifts: Array) -> Tensor:
    steps = np.rint(shifts * (6 << HUE_STEP_BITS)).astype(int16)
    factors = lights.astype(np.float32), colours.astype(np.float32), steps
    return x if x.shape[1] == 1 else _changed(x, jitter, factors)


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
