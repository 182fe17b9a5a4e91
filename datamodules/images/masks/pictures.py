"""Masks that are pictures. Their values are kept as they are, unlike those of a photo."""

import numpy as np
from PIL import Image

from datamodules.images.formats import Unavailable, Unreadable, image_format
from datamodules.images.listing.listing import Originals
from datamodules.images.masks import colours
from datamodules.images.masks.originals import NO_MASK, RawMask
from datamodules.images.storage.decoders import pillow
from datamodules.images.storage.decoders.decoded import check_size
from datamodules.images.storage.decoders.orientation import UPRIGHT, upright
from datamodules.images.storage.header import orientation_of

_BYTES_TO_CACHE_A_PIXEL = 6
_LOSSY_FORMATS = ("JPEG", "AVIF", "HEIF")


class MaskPictures:
    """`places` gives each image's row among `pictures`, or -1."""

    categories = None

    def __init__(self, pictures: Originals, places: np.ndarray) -> None:
        self._pictures, self._places = pictures, places
        self.versions = np.where(places >= 0, pictures.versions[places], np.uint64(NO_MASK))

    def name(self, row: int) -> str:
        return self._pictures.names[int(self._places[row])]

    def file(self, row: int) -> bytes:
        return self._pictures.read(int(self._places[row]))

    def read(self, row: int, image_shape: tuple[int, int]) -> RawMask:
        return decode_mask(self.file(row))


def decode_mask(data: bytes) -> RawMask:
    kind = image_format(data)
    try:
        with pillow.open_image(data, kind) as image:
            check_size(image.height, image.width, _BYTES_TO_CACHE_A_PIXEL)
            if getattr(image, "n_frames", 1) > 1 and kind != "JPEG":
                raise Unreadable("it has several pages, where one is needed")
            image.load()
            mask = _values(image)
            orientation = orientation_of(image, kind)
    except (Unreadable, ImportError):
        raise
    except MemoryError:
        raise Unavailable("there was not enough memory to decode it") from None
    except Exception as error:  # Decoders raise almost any type.
        raise Unreadable(f"a damaged or unsupported {kind} file ({error})") from error
    is_lossy = kind in _LOSSY_FORMATS or (kind == "WEBP" and b"VP8L" not in data[:64])
    pixels = upright(mask.pixels, orientation)[..., 0]
    return mask._replace(pixels=pixels, is_lossy=is_lossy, is_upright=orientation != UPRIGHT)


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
