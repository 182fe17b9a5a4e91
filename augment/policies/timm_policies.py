"""RandAugment and AutoAugment, as timm has them."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, get_args

import numpy as np
from torch import Tensor

from augment.base import chosen
from augment.checks import AugmentError, checks, colour, colour_for
from augment.pixels.engines import engine
from augment.policies.layers import Layer, Policy
from augment.policies.timm_operations import (
    FULL_MAGNITUDE,
    INCREASING,
    PLAIN,
    Picks,
    is_warp,
    layer_of,
)

Filter = Literal["bicubic", "bilinear", "nearest"]
UNIFORM_FROM_STD = 100  # A larger `mstd` stands for a uniform draw up to the magnitude.
MOST_LAYERS = 100
# The names of timm's tables. It is imported only for those, since that takes a while.
NAMED_SETS = ("3a", "3aw", "weights")
POLICIES = ("original", "originalr", "v0", "v0r", "3a")


class TimmPolicy(Policy):
    """Draws timm's operations, and warps as Pillow does."""

    def __init__(
        self,
        config: str,
        interpolation: Filter,
        fill: float | Sequence[float] | None,
        p: float,
        options: Mapping[str, Any],
        operations: Iterable[str],
    ) -> None:
        self.config = config
        self.interpolation = checks.one_of("interpolation", interpolation, get_args(Filter))
        self.fill = None if fill is None else colour(fill)
        self.p = checks.probability("p", p)
        self._std, self._most = options.get("mstd", 0), options.get("mmax") or FULL_MAGNITUDE
        self.leaves_gaps = any(map(is_warp, operations))

    def layers(self, drawn: Sequence[Picks], height: int, width: int) -> list[Layer]:
        return [layer_of(picks, height, width) for picks in drawn]

    def warp(self, x: Tensor, maps: np.ndarray) -> Tensor:
        fill = colour_for(x, self.fill or (128 / 255 if x.is_floating_point() else 128,))
        if self.interpolation == "nearest":
            return engine(x).warp(x, maps, True, fill)
        return engine(x).warp_with_hard_edges(x, maps, self.interpolation == "bicubic", fill)

    def _picks(
        self, names: np.ndarray, chances: Any, magnitudes: Any, rng: np.random.Generator
    ) -> list[Picks]:
        """`names` has shape (layers, images). The chances and magnitudes broadcast to that."""
        applies = (rng.random(names.shape) < chances) & chosen(rng, names.shape[1], self.p)
        if self._std > UNIFORM_FROM_STD:
            drawn = rng.uniform(0, magnitudes, names.shape)
        else:
            drawn = rng.normal(magnitudes, self._std, names.shape)
        names, uniforms = np.where(applies, names, "Identity"), rng.random(names.shape)
        return list(map(Picks, names, drawn.clip(0, self._most), uniforms))


class RandAugment(TimmPolicy):
    """Give each image a few random operations of about one strength (Cubuk et al., 2020).

    Args:
        config: timm's: "rand", then any of `m` (the magnitude), `mstd` (its noise), `mmax` (its
            limit), `n` (operations for each image), `p` (the chance of each), `inc1` (all grow
            stronger with the magnitude) and `t` ("t3a", "t3aw" or "tweights"), joined by dashes.
        interpolation: How warps read between pixels.
        fill: The colour outside a warped image, on its scale. By default middle grey.
        p: The chance that a sample is changed at all.
    """

    def __init__(
        self,
        config: str = "rand-m9-mstd0.5-inc1",
        interpolation: Filter = "bicubic",
        fill: float | Sequence[float] | None = None,
        p: float = 1.0,
    ) -> None:
        _, options = _parse(config, ("rand",), ("m", "mstd", "mmax", "n", "p", "inc", "t"))
        operations: Any = INCREASING if options.get("inc") else PLAIN
        if "t" in options:
            from timm.data.auto_augment import rand_augment_choices

            operations = rand_augment_choices(options["t"])  # A dict gives weights.
        super().__init__(config, interpolation, fill, p, options, operations)
        self._names = np.array(list(operations))
        self._weights = np.array([*operations.values()]) if isinstance(operations, dict) else None
        self._magnitude = options.get("m", FULL_MAGNITUDE)
        self._chance = checks.probability(f"p in {config!r}", options.get("p", 0.5))
        layers = options.get("n", 2)
        most = MOST_LAYERS if self._weights is None else len(operations)
        if layers % 1 or layers > most:
            raise AugmentError(f"n in {config!r} must be a whole number up to {most}.")
        self._layers = int(layers)

    def draw(self, x: Tensor, rng: np.random.Generator) -> list[Picks]:
        if self._weights is None:
            places = rng.integers(len(self._names), size=(self._layers, len(x)))
        else:  # The first to finish an exponential race are a weighted draw without replacement.
            times = rng.exponential(1 / self._weights, (len(x), len(self._names)))
            places = times.argsort(1)[:, : self._layers].T
        return self._picks(self._names[places], self._chance, self._magnitude, rng)


class AutoAugment(TimmPolicy):
    """Give each image one of a learnt list of pairs of operations (Cubuk et al., 2019).

    Args:
        config: timm's: the policy ("original", "originalr", "v0", "v0r" or "3a"), and for noise
            on the magnitudes an ending such as "-mstd0.5".
        interpolation: How warps read between pixels.
        fill: The colour outside a warped image, on its scale. By default middle grey.
        p: The chance that a sample is changed at all.
    """

    def __init__(
        self,
        config: str = "original",
        interpolation: Filter = "bicubic",
        fill: float | Sequence[float] | None = None,
        p: float = 1.0,
    ) -> None:
        from timm.data.auto_augment import auto_augment_policy

        name, options = _parse(config, POLICIES, ("mstd",))
        table = [
            [(step.name, step.prob, step.magnitude) for step in steps]
            for steps in auto_augment_policy(name)
        ]
        names, chances, magnitudes = np.array(table, object).T
        super().__init__(config, interpolation, fill, p, options, names.flat)
        self._table = names.astype(str), chances.astype(float), magnitudes.astype(float)

    def draw(self, x: Tensor, rng: np.random.Generator) -> list[Picks]:
        places = rng.integers(self._table[0].shape[1], size=len(x))
        names, chances, magnitudes = (column[:, places] for column in self._table)
        return self._picks(names, chances, magnitudes, rng)


def _parse(config: Any, starts: Sequence[str], keys: Sequence[str]) -> tuple[str, dict[str, Any]]:
    """The first part of a config string, and the value of each key in the others."""
    start, *parts = config.split("-") if isinstance(config, str) else [""]
    if start not in starts:
        listed = " or ".join(map(repr, starts))
        advice = " For 2 operations of magnitude 9, write 'rand-n2-m9'." if "n" in keys else ""
        raise AugmentError(
            f"config must be text that begins with {listed}, not {config!r}.{advice}"
        )
    options: dict[str, Any] = {}
    for part in parts:
        key: str | None = None
        value: str | float = ""
        if part[:1] == "t" and part[1:] in NAMED_SETS:
            key, value = "t", part[1:]
        elif found := re.fullmatch(r"([a-su-z]+|mstd)(\d+\.?\d*)", part):
            key, value = found[1], float(found[2])
        if key is None or key not in keys or key in options:
            raise AugmentError(
                f"{part!r} in config={config!r} is unknown or comes twice. Each part is one of "
                f"{', '.join(keys)} and then its value, as in 'mstd0.5'."
            )
        options[key] = value
    return start, options
