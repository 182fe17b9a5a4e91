"""A mask value as one integer: a number or a grey level is itself, and a colour lies above all."""

import re
from collections.abc import Collection
from typing import Any

import numpy as np

COLOUR = 1 << 32
NEGATIVE = -1  # Stands for every number below zero, which is always void.


def from_packed(packed: np.ndarray) -> np.ndarray:
    """The values of colours that are given as 0xRRGGBB."""
    packed = packed.astype(np.int64)
    blue = packed & 0xFF
    return np.where(packed == blue * 0x010101, blue, packed + COLOUR)


def pack(rgb: np.ndarray) -> np.ndarray:
    """0xRRGGBB for each pixel. The channels are the last axis."""
    red, green, blue = (rgb[..., channel].astype(np.int32) for channel in range(3))
    return red << 16 | green << 8 | blue


def channels(values: np.ndarray) -> np.ndarray:
    """Shape (values, 3): red, green and blue, or a number three times."""
    column = np.asarray(values, np.int64)[:, None]
    return np.where(column >= COLOUR, column >> np.array([16, 8, 0]) & 0xFF, column)


def parse(given: Any) -> int | None:
    """The value that 128, "128", "#800000" or (128, 0, 0) means, or None if it is no value."""
    if isinstance(given, str):
        if re.fullmatch(r"#[0-9a-fA-F]{6}", given):
            return int(from_packed(np.array(int(given[1:], 16))))
        if not re.fullmatch(r"[(\[]?\s*-?\d{1,9}(?:[\s,]+\d{1,3}){0,2}\s*[)\]]?", given):
            return None
        numbers = [int(number) for number in re.findall(r"-?\d+", given)]
        given = numbers[0] if len(numbers) == 1 else numbers
    if isinstance(given, int | np.integer) and given < COLOUR:
        return max(int(given), NEGATIVE)
    is_triple = isinstance(given, list | tuple) and len(given) == 3
    if is_triple and all(isinstance(one, int | np.integer) and 0 <= one < 256 for one in given):
        return int(from_packed(pack(np.array(given))))
    return None


def spelt(value: int | str) -> str:
    """A value, or the name of a category, as the summary writes it and as `parse` reads it."""
    return f"#{value - COLOUR:06x}" if isinstance(value, int) and value >= COLOUR else str(value)


def spellings(values: Collection[int | str]) -> dict[int | str, str]:
    """How each of a set's values is written. Among colours, black, white and grey are colours."""
    numbers = [value for value in values if isinstance(value, int)]
    found = {value: spelt(value) for value in values}
    if any(number >= COLOUR for number in numbers):
        found |= {grey: f"#{grey * 0x010101:06x}" for grey in numbers if 0 <= grey <= 0xFF}
    return found
