"""How a listing of images is stored, so that their cache can be used without them."""

from collections.abc import Sequence
from dataclasses import dataclass, fields

import numpy as np

from datamodules.cache.listings import Form
from datamodules.errors import MissingFileError
from datamodules.images.listing.folders import Paths
from datamodules.images.listing.listing import Listing, Originals, PackedNames


@dataclass
class AbsentOriginals:
    """Images that are known only by their names and versions."""

    names: Sequence[str]
    versions: np.ndarray

    @classmethod
    def of(cls, originals: Originals) -> "AbsentOriginals":
        names = originals.names
        return cls(
            names if isinstance(names, PackedNames | Paths) else PackedNames(names),
            originals.versions,
        )

    def read(self, row: int) -> bytes:
        raise MissingFileError(f"{self.names[row]} is needed, but only its cache is here.")

    def denied(self) -> np.ndarray:
        return np.empty(0, np.int64)


def _pack_listing(listing: Listing) -> list[dict[str, object]]:
    values = {field.name: getattr(listing, field.name) for field in fields(listing)}
    return [values | {"originals": AbsentOriginals.of(listing.originals)}]


def _unpack_names(attributes: dict[str, object]) -> PackedNames:
    names = PackedNames(())
    vars(names).update(attributes)
    return names


FORMS = (
    Form(Listing, _pack_listing, lambda values: Listing(**values)),
    Form(PackedNames, lambda names: [vars(names)], _unpack_names),
    Form(Paths, lambda paths: list(vars(paths).values()), Paths),
)
