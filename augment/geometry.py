"""Crops, flips and warps."""

from collections.abc import Sequence
from typing import Literal, get_args

import numpy as np
from torch import Tensor

from augment.base import FieldAugmentation, chosen
from augment.checks import AugmentError, as_list, checks, colour, colour_for
from augment.fields import VOID
from augment.objects import Placement, from_source_maps, shift
from augment.pixels.engines import Windows, engine

Interpolation = Literal["bilinear", "nearest"]
PaddingMode = Literal["constant", "reflect", "edge"]


class Crop(FieldAugmentation):
    """Pad each image, then cut a window from a random place.

    Args:
        size: The window's side, or its height and width. By default the images keep their size.
        padding: Pixels added on every side first.
        padding_mode: Pad with `fill`, with a mirror image, or with the outermost pixel.
        fill: The padding's colour, on the scale of the images: one value, or one for each channel.
    """

    def __init__(
        self,
        size: int | tuple[int, int] | None = None,
        padding: int = 4,
        padding_mode: PaddingMode = "constant",
        fill: float | Sequence[float] = 0,
    ) -> None:
        self.size = None
        if size is not None:
            sides = [checks.whole_number("size", side, 1) for side in as_list(size)]
            if len(sides) not in (1, 2):
                raise AugmentError(f"size must be a side or (height, width), but is {size!r}.")
            self.size = (sides[0], sides[-1])
        self.padding = checks.whole_number("padding", padding, 0)
        self.padding_mode = checks.one_of("padding_mode", padding_mode, get_args(PaddingMode))
        self.fill = colour(fill)
        self.leaves_gaps = self.padding > 0 and self.padding_mode == "constant"

    def draw(self, x: Tensor, rng: np.random.Generator) -> Windows:
        count, _, height, width = x.shape
        size = self.size or (height, width)
        room = (height + 2 * self.padding - size[0], width + 2 * self.padding - size[1])
        if min(room) < 0:
            raise AugmentError(
                f"size {size} does not fit images of {height} x {width} pixels "
                f"with padding={self.padding}. Lower size or raise padding."
            )
        if self.padding_mode == "reflect" and self.padding >= min(height, width):
            raise AugmentError(
                f"padding={self.padding} is too wide to reflect {height} x {width} pixels."
            )
        tops, lefts = (rng.integers(spare + 1, size=count) for spare in room)
        fill = colour_for(x, self.fill)
        return Windows(tops, lefts, size, self.padding, self.padding_mode, fill)

    def change_images(self, x: Tensor, windows: Windows) -> Tensor:
        return engine(x).crop(x, windows)

    def change_masks(self, masks: Tensor, windows: Windows) -> Tensor:
        fill = VOID if self.leaves_gaps else 0
        return engine(masks).crop(masks, windows._replace(fill=(fill,) * masks.shape[1]))

    def placements(self, windows: Windows, size: tuple[int, int]) -> list[list[Placement]]:
        moves = zip(windows.padding - windows.lefts, windows.padding - windows.tops, strict=True)
        return [[Placement(source, shift(*move))] for source, move in enumerate(moves)]


class Flip(FieldAugmentation):
    """Mirror images left to right.

    Args:
        p: The chance that a sample is mirrored.
        vertical: Mirror top to bottom instead.
    """

    def __init__(self, p: float = 0.5, vertical: bool = False) -> None:
        self.p = checks.probability("p", p)
        self.vertical = bool(vertical)

    def draw(self, x: Tensor, rng: np.random.Generator) -> np.ndarray:
        return chosen(rng, len(x), self.p)

    def change_images(self, x: Tensor, flipped: np.ndarray) -> Tensor:
        return engine(x).flip(x, flipped, self.vertical)

    change_masks = change_images

    def placements(self, flipped: np.ndarray, size: tuple[int, int]) -> list[list[Placement]]:
        height, width = size
        mirror = [[1, 0, 0], [0, -1, height]] if self.vertical else [[-1, 0, width], [0, 1, 0]]
        matrices = np.where(flipped[:, None, None], mirror, shift())
        return [[Placement(source, matrix)] for source, matrix in enumerate(matrices)]


class Affine(FieldAugmentation):
    """Rotate, move, scale and shear each image about its centre, as torchvision's `RandomAffine`.

    Args:
        degrees: The range of clockwise angles: (low, high), or a number for plus or minus it.
        translate: The farthest move as a share of the width and of the height, or one for both.
        scale: The range of zoom factors: (low, high), or a number for 1 plus or minus it.
        shear: The range of angles of a sideways shear, given like `degrees`.
        shear_y: The same for a shear up and down.
        interpolation: How to read between pixels.
        fill: The colour outside the image, on its scale: one value, or one for each channel.
        p: The chance that a sample is warped.
    """

    leaves_gaps = True

    def __init__(
        self,
        degrees: float | tuple[float, float] = 0,
        translate: float | tuple[float, float] = 0,
        scale: float | tuple[float, float] = 0,
        shear: float | tuple[float, float] = 0,
        shear_y: float | tuple[float, float] = 0,
        interpolation: Interpolation = "bilinear",
        fill: float | Sequence[float] = 0,
        p: float = 1.0,
    ) -> None:
        self.degrees = checks.interval("degrees", degrees)
        moves = [checks.number("translate", share, most=1) for share in as_list(translate)]
        if len(moves) not in (1, 2):
            raise AugmentError(f"translate must be one share or two, but is {translate!r}.")
        self.translate = (moves[0], moves[-1])
        self.scale = checks.interval("scale", scale, middle=1)
        if self.scale[0] < 0.001:
            raise AugmentError(f"scale must stay above 0, as in (0.8, 1.2), but is {scale!r}.")
        self.shear = checks.interval("shear", shear, least=-89, most=89)
        self.shear_y = checks.interval("shear_y", shear_y, least=-89, most=89)
        self.interpolation = checks.one_of("interpolation", interpolation, get_args(Interpolation))
        self.fill = colour(fill)
        self.p = checks.probability("p", p)

    def draw(self, x: Tensor, rng: np.random.Generator) -> np.ndarray:
        count, _, height, width = x.shape
        maps = self._draw_maps(rng, count, height, width)
        maps[~chosen(rng, count, self.p)] = np.eye(2, 3)
        return maps

    def change_images(self, x: Tensor, maps: np.ndarray) -> Tensor:
        return engine(x).warp(x, maps, self.interpolation == "nearest", colour_for(x, self.fill))

    def change_masks(self, masks: Tensor, maps: np.ndarray) -> Tensor:
        return engine(masks).warp_masks(masks, maps, VOID)

    def placements(self, maps: np.ndarray, size: tuple[int, int]) -> list[list[Placement]]:
        return from_source_maps(maps)

    def _draw_maps(
        self, rng: np.random.Generator, count: int, height: int, width: int
    ) -> np.ndarray:
        angles = np.radians(rng.uniform(*self.degrees, count))
        moves = np.rint(rng.uniform(-1, 1, (count, 2)) * self.translate * (width, height))
        scales = rng.uniform(*self.scale, count)
        slants = [np.tan(np.radians(rng.uniform(*s, count))) for s in (self.shear, self.shear_y)]
        linear = unshear(*slants) @ unrotate(angles) / scales[:, None, None]
        return source_maps(linear, centre(height, width), moves)


class Rotate(Affine):
    """Rotate each image about its centre, as torchvision's `RandomRotation`.

    Args:
        degrees: The range of anticlockwise angles: (low, high), or a number for plus or minus it.
        interpolation: How to read between pixels.
        fill: The colour of the corners, on the images' scale: one value, or one for each channel.
        p: The chance that a sample is rotated.
    """

    def __init__(
        self,
        degrees: float | tuple[float, float] = 15,
        interpolation: Interpolation = "bilinear",
        fill: float | Sequence[float] = 0,
        p: float = 1.0,
    ) -> None:
        super().__init__(degrees, interpolation=interpolation, fill=fill, p=p)

    def _draw_maps(
        self, rng: np.random.Generator, count: int, height: int, width: int
    ) -> np.ndarray:
        angles = np.radians(rng.uniform(*self.degrees, count))
        return source_maps(unrotate(-angles), centre(height, width), np.zeros((count, 2)))


def centre(height: int, width: int) -> np.ndarray:
    """The middle of an image as (x, y), where the first pixel's middle is (0, 0)."""
    return np.array([width - 1, height - 1]) / 2


def unrotate(angles: np.ndarray) -> np.ndarray:
    """The 2 x 2 matrices that undo clockwise turns by `angles`, in radians."""
    cos, sin = np.cos(angles), np.sin(angles)
    return np.stack([cos, sin, -sin, cos], axis=1).reshape(-1, 2, 2)


def unshear(slant_x: np.ndarray, slant_y: np.ndarray) -> np.ndarray:
    """The 2 x 2 matrices that undo torchvision's shears by angles with these tangents."""
    entries = [1 + slant_x * slant_y, slant_x, slant_y, np.ones_like(slant_x)]
    return np.stack(entries, axis=1).reshape(-1, 2, 2)


def source_maps(linear: np.ndarray, pivots: np.ndarray, moves: np.ndarray) -> np.ndarray:
    """The 2 x 3 matrices that take an output pixel (x, y, 1) to the place that it is read from."""
    offsets = pivots[..., None] - linear @ (pivots + moves)[..., None]
    return np.concatenate([linear, offsets], axis=2)
