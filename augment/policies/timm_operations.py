"""timm's operations, what a magnitude means for each, and the sets that config strings name."""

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


Step = tuple[str, float, float]  # An operation, its chance and its magnitude.
SubPolicies = tuple[tuple[Step, ...], ...]

# RandAugment's sets of operations. A dict gives weights.
PLAIN = (
    *("AutoContrast", "Equalize", "Invert", "SolarizeAdd", "Posterize", "Solarize"),
    *("Color", "Contrast", "Brightness", "Sharpness"),
    *("Rotate", "ShearX", "ShearY", "TranslateXRel", "TranslateYRel"),
)
_HAVE_INCREASING_FORM = ("Posterize", "Solarize", "Color", "Contrast", "Brightness", "Sharpness")
INCREASING = tuple(f"{name}Increasing" if name in _HAVE_INCREASING_FORM else name for name in PLAIN)
NAMED_SETS: dict[str, tuple[str, ...] | dict[str, float]] = {
    "3a": ("SolarizeIncreasing", "Desaturate", "GaussianBlur"),
    "3aw": {
        "SolarizeIncreasing": 6,
        "Desaturate": 6,
        "GaussianBlur": 6,
        "Rotate": 3,
        "ShearX": 2,
        "ShearY": 2,
        "PosterizeIncreasing": 1,
        "AutoContrast": 1,
        "ColorIncreasing": 1,
        "SharpnessIncreasing": 1,
        "ContrastIncreasing": 1,
        "BrightnessIncreasing": 1,
        "Equalize": 1,
        "Invert": 1,
    },
    "weights": {
        "Rotate": 3,
        "ShearX": 2,
        "ShearY": 2,
        "TranslateXRel": 1,
        "TranslateYRel": 1,
        "ColorIncreasing": 0.25,
        "SharpnessIncreasing": 0.25,
        "AutoContrast": 0.25,
        "SolarizeIncreasing": 0.05,
        "SolarizeAdd": 0.05,
        "ContrastIncreasing": 0.05,
        "BrightnessIncreasing": 0.05,
        "Equalize": 0.05,
        "PosterizeIncreasing": 0.05,
        "Invert": 0.05,
    },
}

# The ImageNet policy of Cubuk et al. (2019).
_ORIGINAL: SubPolicies = (
    (("PosterizeOriginal", 0.4, 8), ("Rotate", 0.6, 9)),
    (("Solarize", 0.6, 5), ("AutoContrast", 0.6, 5)),
    (("Equalize", 0.8, 8), ("Equalize", 0.6, 3)),
    (("PosterizeOriginal", 0.6, 7), ("PosterizeOriginal", 0.6, 6)),
    (("Equalize", 0.4, 7), ("Solarize", 0.2, 4)),
    (("Equalize", 0.4, 4), ("Rotate", 0.8, 8)),
    (("Solarize", 0.6, 3), ("Equalize", 0.6, 7)),
    (("PosterizeOriginal", 0.8, 5), ("Equalize", 1.0, 2)),
    (("Rotate", 0.2, 3), ("Solarize", 0.6, 8)),
    (("Equalize", 0.6, 8), ("PosterizeOriginal", 0.4, 6)),
    (("Rotate", 0.8, 8), ("Color", 0.4, 0)),
    (("Rotate", 0.4, 9), ("Equalize", 0.6, 2)),
    (("Equalize", 0.0, 7), ("Equalize", 0.8, 8)),
    (("Invert", 0.6, 4), ("Equalize", 1.0, 8)),
    (("Color", 0.6, 4), ("Contrast", 1.0, 8)),
    (("Rotate", 0.8, 8), ("Color", 1.0, 2)),
    (("Color", 0.8, 8), ("Solarize", 0.8, 7)),
    (("Sharpness", 0.4, 7), ("Invert", 0.6, 8)),
    (("ShearX", 0.6, 5), ("Equalize", 1.0, 9)),
    (("Color", 0.4, 0), ("Equalize", 0.6, 3)),
    (("Equalize", 0.4, 7), ("Solarize", 0.2, 4)),
    (("Solarize", 0.6, 5), ("AutoContrast", 0.6, 5)),
    (("Invert", 0.6, 4), ("Equalize", 1.0, 8)),
    (("Color", 0.6, 4), ("Contrast", 1.0, 8)),
    (("Equalize", 0.8, 8), ("Equalize", 0.6, 3)),
)
# The policy that EfficientNet was trained with.
_V0: SubPolicies = (
    (("Equalize", 0.8, 1), ("ShearY", 0.8, 4)),
    (("Color", 0.4, 9), ("Equalize", 0.6, 3)),
    (("Color", 0.4, 1), ("Rotate", 0.6, 8)),
    (("Solarize", 0.8, 3), ("Equalize", 0.4, 7)),
    (("Solarize", 0.4, 2), ("Solarize", 0.6, 2)),
    (("Color", 0.2, 0), ("Equalize", 0.8, 8)),
    (("Equalize", 0.4, 8), ("SolarizeAdd", 0.8, 3)),
    (("ShearX", 0.2, 9), ("Rotate", 0.6, 8)),
    (("Color", 0.6, 1), ("Equalize", 1.0, 2)),
    (("Invert", 0.4, 9), ("Rotate", 0.6, 0)),
    (("Equalize", 1.0, 9), ("ShearY", 0.6, 3)),
    (("Color", 0.4, 7), ("Equalize", 0.6, 0)),
    (("Posterize", 0.4, 6), ("AutoContrast", 0.4, 7)),
    (("Solarize", 0.6, 8), ("Color", 0.6, 9)),
    (("Solarize", 0.2, 4), ("Rotate", 0.8, 9)),
    (("Rotate", 1.0, 7), ("TranslateYRel", 0.8, 9)),
    (("ShearX", 0.0, 0), ("Solarize", 0.8, 4)),
    (("ShearY", 0.8, 0), ("Color", 0.6, 4)),
    (("Color", 1.0, 0), ("Rotate", 0.6, 2)),
    (("Equalize", 0.8, 4), ("Equalize", 0.0, 8)),
    (("Equalize", 1.0, 4), ("AutoContrast", 0.6, 2)),
    (("ShearY", 0.4, 7), ("SolarizeAdd", 0.6, 7)),
    (("Posterize", 0.8, 2), ("Solarize", 0.6, 10)),
    (("Solarize", 0.6, 8), ("Equalize", 0.6, 1)),
    (("Color", 0.8, 6), ("Rotate", 0.4, 5)),
)
# The "3-Augment" of DeiT III.
_THREE: SubPolicies = (
    (("Solarize", 1.0, 5),),
    (("Desaturate", 1.0, 10),),
    (("GaussianBlurRand", 1.0, 10),),
)


def _with_increasing_posterize(policy: SubPolicies) -> SubPolicies:
    def changed(name: str, chance: float, magnitude: float) -> Step:
        return "PosterizeIncreasing" if name.startswith("Posterize") else name, chance, magnitude

    return tuple(tuple(changed(*step) for step in steps) for steps in policy)


POLICIES = {
    "original": _ORIGINAL,
    "originalr": _with_increasing_posterize(_ORIGINAL),
    "v0": _V0,
    "v0r": _with_increasing_posterize(_V0),
    "3a": _THREE,
}
