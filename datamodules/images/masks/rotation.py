"""Whether a mask was drawn on its image as that is shown, or as it is stored before EXIF."""

import numpy as np

from datamodules.images.masks.originals import RawMask
from datamodules.images.storage.decode import decode
from datamodules.images.storage.decoders.orientation import UPRIGHT, upright
from datamodules.images.storage.header import Header

# What is known of a mask whose image has an EXIF rotation, and what was done about it.
FITS, TURNED, PROBABLY_FITS, PROBABLY_TURNED = range(4)

_COMPARED_SIDE = 128
_CLEARLY_BETTER = 1.25
LEAST_EXPLAINED_SHARE = 0.02  # Less may be chance.


def turned_like_image(mask: RawMask, header: Header, image: bytes) -> tuple[np.ndarray, int]:
    """The mask's pixels as they lie on the upright image, and how that was told."""
    if header.orientation == UPRIGHT or mask.is_upright:
        return mask.pixels, FITS
    turned = upright(mask.pixels.copy(), header.orientation)[..., 0]
    is_tall, is_wide = header.shape[0] > header.shape[1], header.shape[0] < header.shape[1]
    if turned.shape != mask.pixels.shape and (is_tall or is_wide):
        fits = (mask.pixels.shape[0] > mask.pixels.shape[1]) == is_tall
        return (mask.pixels, FITS) if fits else (turned, TURNED)
    if np.array_equal(turned, mask.pixels):
        return mask.pixels, FITS
    # Sizes cannot tell a half turn, a mirror or a square. The picture itself usually can.
    photo = decode(image, _COMPARED_SIDE).pixels
    to_beat = _CLEARLY_BETTER * explained_share(mask.pixels, photo)
    if explained_share(turned, photo) > max(to_beat, LEAST_EXPLAINED_SHARE):
        return turned, PROBABLY_TURNED
    return mask.pixels, PROBABLY_FITS


def explained_share(mask: np.ndarray, photo: np.ndarray) -> float:
    """How much of the photo's variance lies between the regions of the mask."""
    regions = np.unique(_sampled(mask).ravel(), return_inverse=True)[1]
    pixels = _sampled(photo).reshape(len(regions), -1).astype(np.float64)
    pixels -= pixels.mean(0)
    sums = np.array([np.bincount(regions, channel) for channel in pixels.T])
    return float((sums**2 / np.bincount(regions)).sum() / max((pixels**2).sum(), 1))


def _sampled(pixels: np.ndarray) -> np.ndarray:
    centres = (np.arange(_COMPARED_SIDE) + 0.5) / _COMPARED_SIDE
    rows, columns = ((centres * side).astype(np.int64) for side in pixels.shape[:2])
    return pixels[np.ix_(rows, columns)]
