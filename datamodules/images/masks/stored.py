"""How a listing of masks is stored, so that their cache can be used without them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from datamodules.cache.listings import Form
from datamodules.errors import MissingFileError
from datamodules.images.listing import stored
from datamodules.images.listing.listing import PackedNames
from datamodules.images.masks.originals import NO_MASK, MaskListing, RawMask


@dataclass
class AbsentMasks:
    """Masks that are known only by their names and versions."""

    names: Sequence[str]
    versions: np.ndarray
    categories: Sequence[str] | None

    def name(self, row: int) -> str:
        return self.names[row]

    def read(self, row: int, image_shape: tuple[int, int]) -> RawMask:
        raise MissingFileError(f"{self.names[row]} is needed, but only its cache is here.")


def _pack(listing: MaskListing) -> list[dict[str, Any]]:
    masks = listing.masks
    if masks is not None:
        has_mask = enumerate((masks.versions != NO_MASK).tolist())
        names = PackedNames(masks.name(row) if has else "" for row, has in has_mask)
        masks = AbsentMasks(names, masks.versions, masks.categories)
    return [vars(listing) | {"masks": masks}]


FORMS = (Form(MaskListing, _pack, lambda values: MaskListing(**values)), *stored.FORMS)
