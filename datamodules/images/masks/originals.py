"""The user's masks before they are cached: pictures, or the polygons of objects."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np
from PIL import Image

from datamodules.images.annotations.objects import VOID_LABEL, VOID_NAME, Objects
from datamodules.images.annotations.shapes import BrokenAnnotation
from datamodules.images.formats import Unreadable, image_format
from datamodules.images.masks import colours
from datamodules.images.samples.table import Samples
from datamodules.images.storage.decode import decoder_errors
from datamodules.images.storage.decoders import pillow
from datamodules.images.storage.decoders.decoded import check_size
from datamodules.images.storage.decoders.orientation import UPRIGHT, orientation_of, upright
from datamodules.images.target import Unannotated
from datamodules.loading.hashing import derive_key, hash_numbers
from datamodules.targets.classes import class_numbers

MaskMode = Literal["exact", "lossy", "alpha"]

BACKGROUND, FOREGROUND = "background", "foreground"

_BYTES_TO_CACHE_A_PIXEL = 6
_LOSSY_FORMATS = ("JPEG", "AVIF", "HEIF")
COMPARED_SIDE = 128
_CLEARLY_BETTER = 1.5
_LEAST_EXPLAINED_SHARE = 0.02  # Less may be chance.


class RawMask(NamedTuple):
    """One mask as it was saved.

    Attributes:
        pixels: Whole numbers of shape (height, width).
        palette: The value that each of those numbers stands for, if they are indices.
        is_colour: The numbers are colours, as 0xRRGGBB.
        is_lossy: It was compressed in a way that changes values.
        is_upright: It is known to lie as its image is shown, whatever the image's EXIF says.
    """

    pixels: np.ndarray
    palette: np.ndarray | None = None
    is_colour: bool = False
    is_lossy: bool = False
    is_upright: bool = False


class MaskOriginals(ABC):
    """The masks of the samples, by row. Workers get a pickled copy.

    Attributes:
        is_annotated: Marks the samples that have one.
        versions: A uint64 for each of those, which changes when its mask does.
        categories: For masks that we draw, the name of each value from 0 on.
        usual: What the format means by leaving an image out.
    """

    is_annotated: np.ndarray
    versions: np.ndarray
    categories: Sequence[str] | None = None
    usual: Unannotated = "drop"

    @abstractmethod
    def name(self, row: int) -> str:
        """The file that holds the mask."""

    @abstractmethod
    def read(self, row: int, image_shape: tuple[int, int]) -> RawMask:
        """Raises `Unreadable` if the mask is broken. `image_shape` is that of the upright image."""

    def content(self, row: int) -> bytes:
        """Bytes by which the mask is known again after a move."""
        return self.versions[row].tobytes()

    def check(self) -> None:  # noqa: B027
        """May refuse the set as a whole, before it is cached."""


class Pictures(MaskOriginals):
    """Masks that are pictures. Their values are kept as they are, unlike those of a photo."""

    def __init__(self, samples: Samples, only_alpha: bool) -> None:
        self._pictures, self._rows = samples.paired, np.array(samples.paired_rows)
        self._only_alpha, self.is_annotated = only_alpha, self._rows >= 0
        self.versions = np.append(self._pictures.versions, np.uint64(0))[self._rows]
        # A path in a table that leads nowhere is a broken mask, and no empty cell.
        paths = samples.rows["missing"].to_pylist() if len(samples.rows) else []
        self._missing = dict(zip(samples.sample_of_row.tolist(), paths, strict=True))
        self.is_annotated[list(self._missing)] = True
        self.versions[list(self._missing)] = derive_key("no such file")

    def name(self, row: int) -> str:
        return self._missing.get(row) or self._pictures.names[int(self._rows[row])]

    def content(self, row: int) -> bytes:
        if row in self._missing:
            raise Unreadable("there is no such file")
        return self._pictures.read(int(self._rows[row]))

    def read(self, row: int, image_shape: tuple[int, int]) -> RawMask:
        data = self.content(row)
        kind = image_format(data)
        with decoder_errors(kind), pillow.open_image(data, kind) as image:
            check_size(image.height, image.width, _BYTES_TO_CACHE_A_PIXEL)
            if getattr(image, "n_frames", 1) > 1 and kind != "JPEG":
                raise Unreadable("it has several pages, where one is needed")
            pillow.load(image)
            mask = _opaque_part(image) if self._only_alpha else _values(image)
            orientation = orientation_of(image, kind)
        is_lossy = kind in _LOSSY_FORMATS or (kind == "WEBP" and b"VP8L" not in data[:64])
        pixels = upright(mask.pixels, orientation)[..., 0]
        return mask._replace(pixels=pixels, is_lossy=is_lossy, is_upright=orientation != UPRIGHT)


def _opaque_part(image: Image.Image) -> RawMask:
    if not image.has_transparency_data:
        raise Unreadable("it has no alpha channel, which mask_mode='alpha' asks for")
    alpha = np.asarray(image.convert("RGBA"))[..., 3]
    return RawMask(np.where(alpha >= 128, np.uint8(255), np.uint8(0)))


def _values(image: Image.Image) -> RawMask:
    if image.mode == "P":
        palette = np.zeros((256, 3), np.uint8)
        given = np.array(image.getpalette() or (), np.uint8).reshape(-1, 3)
        palette[: len(given)] = given
        return RawMask(np.asarray(image), colours.from_packed(colours.pack(palette)))
    if image.mode in ("1", "L"):
        return RawMask(np.asarray(image.convert("L")))
    if image.mode[0] in "IF":
        numbers = np.asarray(image)
        if not (np.abs(numbers) < 2**31).all() or (numbers != np.round(numbers)).any():
            raise Unreadable("its values are not whole numbers")
        return RawMask(np.maximum(numbers.astype(np.int32), colours.NEGATIVE))
    pixels = np.asarray(image.convert("RGBA"))
    packed, alpha = colours.pack(pixels), pixels[..., 3]
    if alpha.min() < 255:
        if packed.min() == packed.max():  # Only the transparency draws anything.
            return RawMask(alpha)
        if alpha.max() > 0:
            packed[alpha == 0] = 0
    return RawMask(packed, is_colour=True)


class Shapes(MaskOriginals):
    """Masks that are drawn from the objects of COCO, YOLO or labelme."""

    def __init__(self, samples: Samples) -> None:
        self.objects = objects = Objects(samples)
        names = [*objects.classes, *([VOID_NAME] if (objects.labels == VOID_LABEL).any() else [])]
        self.categories = list(dict.fromkeys([BACKGROUND, *names]))
        self._values = class_numbers(names, self.categories)  # `VOID_LABEL` takes the last.
        self.is_annotated, self.usual = objects.is_annotated, objects.usual
        self.versions = hash_numbers(derive_key(samples.entry.key), np.arange(len(samples)))

    def name(self, row: int) -> str:
        return self.objects.file_of(row)

    def read(self, row: int, image_shape: tuple[int, int]) -> RawMask:
        shape = image_shape
        if (frame := self.objects.frames[row]).all():
            # The declared proportions show whether the shapes fit the image, or its EXIF rotation.
            height, width = np.maximum(np.round(frame * (max(shape) / frame.max())), 1).tolist()
            shape = int(height), int(width)
        return RawMask(self._overlaid(row, shape))

    def _draw(self, number: int, shape: tuple[int, int]) -> np.ndarray | None:
        return self.objects.draw(number, shape)

    def _overlaid(self, row: int, shape: tuple[int, int]) -> np.ndarray:
        """One mask of all objects. A smaller object lies over a larger."""
        objects = self.objects
        if row in objects.problems:
            raise Unreadable(objects.problems[row])
        check_size(*shape, _BYTES_TO_CACHE_A_PIXEL)
        mask, areas = np.zeros(shape, np.uint16), np.full(shape, np.iinfo(np.int32).max, np.int32)
        for number in range(objects.starts[row], objects.starts[row + 1]):
            try:
                if (pixels := self._draw(number, shape)) is None:
                    raise BrokenAnnotation("it has no polygon or run lengths")
            except BrokenAnnotation as error:
                raise Unreadable(f"{objects.place_of(number)}: {error}") from None
            rows, columns = np.flatnonzero(pixels.any(1)), np.flatnonzero(pixels.any(0))
            if len(rows):
                box = np.s_[rows[0] : rows[-1] + 1, columns[0] : columns[-1] + 1]
                area = np.count_nonzero(pixels[box])
                is_on_top = (pixels[box] != 0) & (areas[box] >= area)
                mask[box][is_on_top] = self._values[objects.labels[number]]
                areas[box][is_on_top] = area
        return mask


def fits_better(other: np.ndarray, mask: np.ndarray, photo: np.ndarray) -> bool:
    """Whether another reading of a mask follows its photo clearly better. It never decides one."""
    pixels = _sampled(photo).reshape(COMPARED_SIDE**2, -1).astype(np.float64)
    pixels -= pixels.mean(0)

    def explained_share(regions: np.ndarray) -> float:
        regions = np.unique(_sampled(regions).ravel(), return_inverse=True)[1]
        sums = np.array([np.bincount(regions, channel) for channel in pixels.T])
        return float((sums**2 / np.bincount(regions)).sum() / max((pixels**2).sum(), 1))

    to_beat = max(_CLEARLY_BETTER * explained_share(mask), _LEAST_EXPLAINED_SHARE)
    return explained_share(other) > to_beat


def _sampled(pixels: np.ndarray) -> np.ndarray:
    centres = (np.arange(COMPARED_SIDE) + 0.5) / COMPARED_SIDE
    rows, columns = ((centres * side).astype(np.int64) for side in pixels.shape[:2])
    return pixels[np.ix_(rows, columns)]
