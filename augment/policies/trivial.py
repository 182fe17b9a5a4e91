"""TrivialAugment: one random operation at one random strength for each image."""

from collections.abc import Sequence
from typing import Literal, get_args

import numpy as np
from torch import Tensor

from augment.base import chosen
from augment.checks import AugmentError, as_list, checks, colour, colour_for
from augment.geometry import Interpolation
from augment.pixels.engines import engine
from augment.policies.layers import Layer, Policy, warp_maps

Operation = Literal[
    "identity",
    "shear_x",
    "shear_y",
    "translate_x",
    "translate_y",
    "rotate",
    "brightness",
    "saturation",
    "contrast",
    "sharpness",
    "posterize",
    "solarize",
    "autocontrast",
    "equalize",
]
OPERATIONS: tuple[Operation, ...] = get_args(Operation)
WARPS = ("shear_x", "shear_y", "translate_x", "translate_y", "rotate")


class TrivialAugment(Policy):
    """Give each image one of 14 operations at a random strength (Müller and Hutter, 2021).

    The operations and their ranges are those of torchvision's `TrivialAugmentWide`.

    Args:
        num_magnitude_bins: The number of strengths, evenly spaced from none to the most.
        interpolation: How warps read between pixels.
        fill: The colour outside a warped image, on its scale: one value, or one for each channel.
        operations: The operations to draw from. Leave out any that would change your labels.
        p: The chance that a sample gets an operation.
    """

    def __init__(
        self,
        num_magnitude_bins: int = 31,
        interpolation: Interpolation = "nearest",
        fill: float | Sequence[float] = 0,
        operations: Sequence[Operation] = OPERATIONS,
        p: float = 1.0,
    ) -> None:
        self.num_magnitude_bins = checks.whole_number("num_magnitude_bins", num_magnitude_bins, 2)
        self.interpolation = checks.one_of("interpolation", interpolation, get_args(Interpolation))
        self.fill = colour(fill)
        self.operations = tuple(
            checks.one_of("operations", o, OPERATIONS) for o in as_list(operations)
        )
        if not self.operations:
            raise AugmentError("operations must name at least one operation.")
        self.p = checks.probability("p", p)
        self.leaves_gaps = any(name in WARPS for name in self.operations)

    def draw(self, x: Tensor, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        count, bins = len(x), self.num_magnitude_bins
        names = np.array(self.operations)[rng.integers(len(self.operations), size=count)]
        names = np.where(chosen(rng, count, self.p), names, "identity")
        strengths = rng.integers(bins, size=count) / (bins - 1)
        strengths[rng.random(count) < 0.5] *= -1
        return names, strengths

    def layers(self, drawn: tuple[np.ndarray, np.ndarray], height: int, width: int) -> list[Layer]:
        """Image i gets the operation `names[i]` at `strengths[i]`, from -1 to 1."""
        names, strengths = drawn
        amounts = np.where(
            names == "posterize", np.rint(8 - 6 * abs(strengths)), 1 + 0.99 * strengths
        )
        amounts = np.where(names == "solarize", 255 * (1 - abs(strengths)), amounts)

        def amount(name: str, most: float) -> np.ndarray:
            return np.where(names == name, strengths * most, 0)

        shears = amount("shear_x", 0.99), amount("shear_y", 0.99)
        moves = np.trunc(np.stack([amount("translate_x", 32), amount("translate_y", 32)], axis=1))
        maps = warp_maps(shears, amount("rotate", 135), moves, (height, width))
        return [Layer(np.where(np.isin(names, WARPS), "warp", names), amounts, maps)]

    def warp(self, x: Tensor, maps: np.ndarray) -> Tensor:
        return engine(x).warp(x, maps, self.interpolation == "nearest", colour_for(x, self.fill))
