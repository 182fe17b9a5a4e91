"""A cached image set: an index with one record an image, and a few packs of their bytes."""

import sys

import numpy as np

from datamodules.cache import Entry
from datamodules.images.quality.layout import MEASURES, SKETCH_BYTES
from datamodules.loading import paging

INDEX = "index.npy"

# What a record's bytes are. In the pack they are followed by its sketch, which `size` leaves out.
UNREADABLE = 0  # The reason, as text.
PIXELS = 1  # Height x width x channels values of `depth` bytes.
TILES = 2  # A `tiled_jpeg`.
ORIGINAL = 3  # None: the user's file is decoded each time.

DEPTH_TYPES = {1: np.uint8, 2: np.uint16, 4: np.float32}

RECORD = np.dtype(
    [
        ("version", np.uint64),  # From the listing, to tell whether the record is still true.
        ("file_hash", np.uint64),
        ("pixel_hash", np.uint64),  # Of the decoded pixels, which may be a reduced JPEG's.
        ("exact_hash", np.uint64),  # Of the pixels at full size; 0 until that is needed.
        ("offset", np.int64),
        ("size", np.int64),
        ("shape", np.int64, 2),  # Height and width, as read in training.
        ("original_shape", np.int32, 2),
        ("mean", np.float64, 3),  # For each channel, in the stored values' units.
        ("mean_square", np.float64, 3),
        ("range", np.float32, 2),  # The least and greatest value of a deep image.
        ("measures", MEASURES),
        ("unused_frames", np.uint32),
        ("unused_bands", np.uint16),
        ("pack", np.uint8),
        ("encoding", np.uint8),
        ("depth", np.uint8),
        ("channels", np.uint8),
        ("tile_height", np.uint8),
    ],
    align=True,
)


def pack_name(number: int) -> str:
    return f"pack-{number}.bin"


class Store:
    """Reads a published cache entry. It pickles as its paths."""

    def __init__(self, entry: Entry) -> None:
        self.entry = entry
        self._index = entry.mapped(INDEX)
        self._packs = [entry.mapped(pack_name(n), np.uint8) for n in range(entry.details["packs"])]
        size = sum(map(len, self._packs))
        self.outgrows_memory = sys.platform == "linux" and not paging.fits_in_memory(size)

    @property
    def name(self) -> str:
        """Stands for the source and its settings, in the caches of what is worked out from them."""
        return f"{self.entry.source} ({self.entry.folder.parent.name})"

    @property
    def records(self) -> np.ndarray:
        return self._index.array

    def stored(self, record: np.void) -> np.ndarray:
        """A record's bytes."""
        return self._packs[record["pack"]].array[record["offset"] :][: record["size"]]

    def sketch(self, record: np.void) -> np.ndarray:
        return self._packs[record["pack"]].array[record["offset"] + record["size"] :][:SKETCH_BYTES]

    def sketch_addresses(self) -> np.ndarray:
        return self.addresses(self.records) + self.records["size"]

    def addresses(self, records: np.ndarray) -> np.ndarray:
        """Where the records' bytes lie in this process's memory."""
        starts = np.array([pack.array.ctypes.data for pack in self._packs], np.int64)
        return starts[records["pack"]] + records["offset"]

    def why_unreadable(self, row: int) -> str:
        return self.stored(self.records[row]).tobytes().decode(errors="replace")
