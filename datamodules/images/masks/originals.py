"""The user's masks before they are cached, whatever form they have."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import numpy as np

from datamodules.images.listing.listing import Listing

NO_MASK = 0  # The version of a row that has none.
BACKGROUND, FOREGROUND = "background", "foreground"


class RawMask(NamedTuple):
    """One mask as it was saved.

    Attributes:
        pixels: Whole numbers of shape (height, width).
        meanings: The value that each of those numbers stands for, if they are places in a palette.
        is_colour: The numbers are colours, as 0xRRGGBB.
        is_lossy: It was compressed in a way that changes values.
        is_upright: It is known to lie as its image is shown, whatever the image's EXIF says.
    """

    pixels: np.ndarray
    meanings: np.ndarray | None = None
    is_colour: bool = False
    is_lossy: bool = False
    is_upright: bool = False


class MaskOriginals(Protocol):
    """A mask for each row of a listing.

    Attributes:
        versions: A uint64 for each, which changes when the mask does, or `NO_MASK`.
    """

    versions: np.ndarray

    @property
    def categories(self) -> Sequence[str] | None:
        """For masks that are drawn from shapes, the name of each number from 0 on."""
        ...

    def name(self, row: int) -> str:
        """Where the mask is: a file, with a line or an id if the file holds several."""
        ...

    def read(self, row: int, image_shape: tuple[int, int]) -> RawMask:
        """Raises `Unreadable` if the mask is broken. `image_shape` is that of the upright image."""
        ...


@dataclass
class MaskListing:
    """Images and their masks.

    Attributes:
        masks: None if the data has none, which will do for predicting.
        names: The class of each mask value, if a file gives them.
        why_no_mask: The reason to report for an image without a mask, by row, if it is special.
        is_partly_annotated: Images without a mask are usual in this layout.
    """

    images: Listing
    masks: MaskOriginals | None
    names: Mapping[int, str] = field(default_factory=dict)
    why_no_mask: Mapping[int, str] = field(default_factory=dict)
    is_partly_annotated: bool = False
