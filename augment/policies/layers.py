"""What all policies share: a layer gives each image one operation, and layers follow each other."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from augment.blur import three_boxes
from augment.color import Recolouring
from augment.fields import VOID
from augment.geometry import centre, source_maps, unrotate, unshear
from augment.objects import from_source_maps, rearrange
from augment.pixels.engines import engine
from augment.tones import TONE_CHANGES, autocontrast, equalize, retone


class Layer(NamedTuple):
    """One operation for each image.

    Attributes:
        names: "identity", "warp", "autocontrast", "equalize", "blur", one of `TONE_CHANGES`, or
            the engines' "brightness", "contrast", "saturation" or "sharpness".
        amounts: The operation's parameter, such as a factor or a threshold.
        maps: Where each pixel is read from, as the engines' `warp` takes it. For any operation
            but "warp" it is the identity.
    """

    names: np.ndarray
    amounts: np.ndarray
    maps: np.ndarray


class Policy(Recolouring):
    """A subclass writes `draw`, `layers` and `warp`."""

    keeps_places = False

    @abstractmethod
    def layers(self, drawn: Any, height: int, width: int) -> Sequence[Layer]:
        """What the draws come to, for images of this size."""

    @abstractmethod
    def warp(self, x: Tensor, maps: np.ndarray) -> Tensor:
        """Each image, warped by its map."""

    def change_images(self, x: Tensor, drawn: Any) -> Tensor:
        out = engine(x).copy(x)
        for layer in self.layers(drawn, *x.shape[2:]):
            for rows in _groups(layer.names):
                part = Layer(*(column[rows] for column in layer))
                engine(x).put(out, rows, self._change(engine(x).take(out, rows), part))
        return out

    def change_masks(self, masks: Tensor, drawn: Any) -> Tensor:
        if self.leaves_gaps:
            for layer in self.layers(drawn, *masks.shape[2:]):
                masks = engine(masks).warp_masks(masks, layer.maps, VOID)
        return masks

    def change_objects(self, targets: Any, drawn: Any, size: tuple[int, int]) -> Any:
        for layer in self.layers(drawn, *size):
            targets = rearrange(targets, from_source_maps(layer.maps), size)
        return targets

    def _change(self, x: Tensor, layer: Layer) -> Tensor:
        name = layer.names[0]
        if name == "warp":
            return self.warp(x, layer.maps)
        if name in TONE_CHANGES:
            return retone(x, layer.names, layer.amounts)
        if name == "autocontrast":
            return autocontrast(x)
        if name == "equalize":
            return equalize(x)
        if name == "blur":
            return engine(x).blur(x, three_boxes(layer.amounts), "edge")
        return getattr(engine(x), name)(x, layer.amounts.astype(np.float32))


def warp_maps(
    shears: Sequence[np.ndarray], degrees: np.ndarray, moves: np.ndarray, size: tuple[int, int]
) -> np.ndarray:
    """The maps of a layer that shears each image along x or y, rotates it, or moves it."""
    linear = unshear(*shears) @ unrotate(-np.radians(degrees))
    # Shears hold the top left corner still, as in the papers' code.
    pivots = np.where(degrees[:, None] != 0, centre(*size), -0.5)
    return source_maps(linear, pivots, moves)


def _groups(names: np.ndarray) -> Iterator[np.ndarray]:
    """The rows that can be changed in one call."""
    groups: dict[str, list[int]] = {}
    for row, name in enumerate(names.tolist()):
        if name != "identity":
            groups.setdefault("tones" if name in TONE_CHANGES else name, []).append(row)
    return map(np.array, groups.values())
