"""timm's operations, and what a magnitude means for each."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from augment.policies.layers import Layer, warp_maps

FULL_MAGNITUDE = 10


class Picks(NamedTuple):
    """One layer's draws, with an entry for each image.

    Attributes:
        names: Keys of `OPERATIONS`.
        magnitudes: On timm's scale, which is usually 0 to 10.
        uniforms: From 0 to 1. Above a half, an operation that has a direction is reversed.
    """

    names: np.ndarray
    magnitudes: np.ndarray
    uniforms: np.ndarray


Amount = Callable[[float, float], float]  # From a share of the full magnitude, and a uniform draw.


def _either_way(most: float) -> Amount:
    return lambda share, uniform: -most * share if uniform > 0.5 else most * share


def _rising_factor(share: float, uniform: float) -> float:
    return 0.1 + 1.8 * share


def _factor_around_one(share: float, uniform: float) -> float:
    return max(0.1, 1 + _either_way(0.9)(share, uniform))


def _no_amount(share: float, uniform: float) -> float:
    return 0


# For each of timm's names, the operation of a `Layer` and its amount.
OPERATIONS: dict[str, tuple[str, Amount]] = {
    "Identity": ("identity", _no_amount),
    "AutoContrast": ("autocontrast", _no_amount),
    "Equalize": ("equalize", _no_amount),
    "Invert": ("solarize", _no_amount),
    "Posterize": ("posterize", lambda share, _: int(4 * share)),
    "PosterizeIncreasing": ("posterize", lambda share, _: 4 - int(4 * share)),
    "PosterizeOriginal": ("posterize", lambda share, _: 4 + int(4 * share)),
    "Solarize": ("solarize", lambda share, _: min(256, int(256 * share))),
    "SolarizeIncreasing": ("solarize", lambda share, _: max(0, 256 - int(256 * share))),
    "SolarizeAdd": ("lift_shadows", lambda share, _: min(128, int(110 * share))),
    "Color": ("saturation", _rising_factor),
    "ColorIncreasing": ("saturation", _factor_around_one),
    "Contrast": ("contrast", _rising_factor),
    "ContrastIncreasing": ("contrast", _factor_around_one),
    "Brightness": ("brightness", _rising_factor),
    "BrightnessIncreasing": ("brightness", _factor_around_one),
    "Sharpness": ("sharpness", _rising_factor),
    "SharpnessIncreasing": ("sharpness", _factor_around_one),
    "Desaturate": ("saturation", lambda share, _: max(0.5 - 0.5 * share, 0)),
    "GaussianBlur": ("blur", lambda share, _: 0.1 + 1.9 * min(share, 1)),
    "GaussianBlurRand": ("blur", lambda share, uniform: 0.1 + uniform * (2 * min(share, 1) - 0.1)),
    "Rotate": ("warp", _either_way(30)),
    "ShearX": ("warp", _either_way(0.3)),
    "ShearY": ("warp", _either_way(0.3)),
    "TranslateXRel": ("warp", _either_way(0.45)),
    "TranslateYRel": ("warp", _either_way(0.45)),
}


def is_warp(name: str) -> bool:
    return OPERATIONS[name][0] == "warp"


def layer_of(picks: Picks, height: int, width: int) -> Layer:
    """What the picks do to images of this size."""
    names, amounts = [], np.empty(len(picks.names))
    for row, (name, magnitude, uniform) in enumerate(
        zip(*(c.tolist() for c in picks), strict=True)
    ):
        operation, amount_for = OPERATIONS[name]
        names.append(operation)
        amounts[row] = amount_for(magnitude / FULL_MAGNITUDE, uniform)

    def amount(name: str) -> np.ndarray:
        return np.where(picks.names == name, amounts, 0)

    shears = amount("ShearX"), amount("ShearY")
    moves = -np.stack([amount("TranslateXRel") * width, amount("TranslateYRel") * height], axis=1)
    maps = warp_maps(shears, amount("Rotate"), moves, (height, width))
    return Layer(np.array(names), amounts, maps)


# RandAugment's usual sets of operations. Their order decides what a seed draws.
PLAIN = (
    *("AutoContrast", "Equalize", "Invert", "SolarizeAdd", "Posterize", "Solarize"),
    *("Color", "Contrast", "Brightness", "Sharpness"),
    *("Rotate", "ShearX", "ShearY", "TranslateXRel", "TranslateYRel"),
)
_HAVE_INCREASING_FORM = ("Posterize", "Solarize", "Color", "Contrast", "Brightness", "Sharpness")
INCREASING = tuple(f"{name}Increasing" if name in _HAVE_INCREASING_FORM else name for name in PLAIN)
