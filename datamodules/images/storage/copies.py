"""Which images have identical original pixels.

A large JPEG is decoded at a fraction of its size, so its hash is not that of its original pixels.
The few that might equal another image are decoded again, in full, to make sure.
"""

import numpy as np

from datamodules.images.formats import Unreadable
from datamodules.images.samples.originals import Originals
from datamodules.images.storage import store
from datamodules.images.storage.decode import decode
from datamodules.images.storage.ingest import hash_pixels, without_false_colour
from datamodules.loading.machine import usable_cores
from datamodules.loading.threads import map_on_threads

MEAN_TOLERANCE = 1.0  # Reducing a JPEG moves a channel's mean by far less than one level.


def identities(records: np.ndarray) -> np.ndarray:
    """A uint64 for each image, equal where the original pixels are."""
    return np.where(records["exact_hash"] != 0, records["exact_hash"], records["pixel_hash"])


def settle_exact_hashes(records: np.ndarray, originals: Originals) -> None:
    """Fills in `exact_hash` wherever `identities` would be wrong without it."""
    readable = records["encoding"] != store.UNREADABLE
    unsure = np.flatnonzero(readable & (records["exact_hash"] == 0))
    if not len(unsure):
        return
    hashes = records["pixel_hash"]
    # Copies of one file need no second look, unless one of them has had it.
    variants = np.unique(
        np.stack((hashes, records["file_hash"], records["exact_hash"]), 1)[readable], axis=0
    )
    values, counts = np.unique(variants[:, 0], return_counts=True)
    doubtful = np.union1d(values[counts > 1], hashes[_like_an_unreduced_image(records, unsure)])
    rows = unsure[np.isin(hashes[unsure], doubtful)].tolist()

    def exact_hash(row: int) -> int:
        try:
            return hash_pixels(without_false_colour(decode(originals.read(row)).pixels))
        except Unreadable:  # It changed just now, so the next listing will replace its record.
            return 0

    workers = usable_cores()
    records["exact_hash"][rows] = list(map_on_threads(exact_hash, rows, workers, ahead=workers))


def _like_an_unreduced_image(records: np.ndarray, unsure: np.ndarray) -> list[int]:
    """Those of `unsure` with the size and colour of, say, a PNG that was exported from them."""
    unreduced = records["exact_hash"] == records["pixel_hash"]
    sizes = np.ascontiguousarray(records["original_shape"]).view(np.int64)[:, 0]
    alike = []
    for size in np.intersect1d(sizes[unsure], sizes[unreduced]):
        means = records["mean"][unreduced & (sizes == size)]
        means = means[means[:, 0].argsort()]
        for row in unsure[sizes[unsure] == size].tolist():
            own = records["mean"][row]
            first, last = means[:, 0].searchsorted(
                [own[0] - MEAN_TOLERANCE, own[0] + MEAN_TOLERANCE]
            )
            if (abs(means[first:last] - own) <= MEAN_TOLERANCE).all(1).any():
                alike.append(row)
    return alike
