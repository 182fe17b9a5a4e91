"""A cached image set: for each image a record, a blob of bytes, and a sketch."""

import numpy as np

from datamodules.cache import Blobs, Entry
from datamodules.images.quality.layout import MEASURES

INDEX = "index.npy"
SKETCHES = "sketches.npy"

# What an image's blob holds.
UNREADABLE = 0  # The reason, as text.
PIXELS = 1  # Height x width x channels values of `depth` bytes.
JPEG = 2  # The index of an `indexed_jpeg`, and its scan.
ORIGINAL = 3  # The index of the user's file, or nothing if that is decoded whole each time.

DEPTH_TYPES = {1: np.uint8, 2: np.uint16, 4: np.float32}


def record_type(channels: int) -> np.dtype:
    """What the index holds of each image. Its statistics are in the units of the stored values."""
    return np.dtype(
        [
            ("version", np.uint64),  # From the listing, to tell whether the record is still true.
            ("file_hash", np.uint64),
            ("pixel_hash", np.uint64),  # Of the decoded pixels, which may be a reduced JPEG's.
            ("exact_hash", np.uint64),  # Of the pixels at full size; 0 until that is needed.
            ("shape", np.int64, 2),  # Height and width, as read in training.
            ("original_shape", np.int32, 2),
            ("mean", np.float64, (channels,)),
            ("mean_square", np.float64, (channels,)),
            ("range", np.float32, (channels, 2)),  # The least and greatest value of a deep image.
            ("measures", MEASURES),
            ("unused_frames", np.uint32),
            ("unused_bands", np.uint16),
            ("unavailable", np.bool_),  # It was unreadable for that user, or at that moment.
            ("encoding", np.uint8),
            ("depth", np.uint8),
            ("channels", np.uint8),
            ("reduction", np.uint8),  # By how much an original is reduced each time it is decoded.
            ("orientation", np.uint8),  # How it is then turned.
        ]
    )


class Store:
    """Reads a published cache entry. It pickles as its paths.

    The index is verified on opening. `blobs` and `sketches` verify what is first read of them.
    """

    def __init__(self, entry: Entry) -> None:
        self.entry, self.blobs = entry, Blobs(entry)
        self._index, self.sketches = entry.mapped(INDEX), entry.mapped(SKETCHES)
        if not _fits(self.records, self.blobs.sizes, entry.manifest["settings"]["channels"]):
            entry.refuse(INDEX)

    @property
    def name(self) -> str:
        """Stands for the source and its settings, in the caches of what is worked out from them."""
        return f"{self.entry.source} ({self.entry.folder.parent.name})"

    @property
    def records(self) -> np.ndarray:
        return self._index.array

    def why_unreadable(self, row: int) -> str:
        return self.blobs[row].tobytes().decode(errors="replace")


def deep_range(records: np.ndarray, rows: np.ndarray | None = None) -> tuple[float, float] | None:
    """The least and the greatest value of the deep images in `rows`, if there are any."""
    is_deep = records["depth"] > 1
    deep = records[is_deep if rows is None else rows[is_deep[rows]]]
    if not len(deep):
        return None
    low, high = float(deep["range"].min()), float(deep["range"].max())
    is_16_bit_colour = (deep["depth"] == 2) & (deep["channels"] == 3)
    if (deep["range"][is_16_bit_colour] >= 2**14).any():
        return 0, 65535  # Finished pictures, which must stay as bright as their 8-bit neighbours.
    if low == high:
        return min(low, 0), max(high, 65535 if deep["depth"].max() == 2 else 1)
    return low, high


def unit_moments(
    records: np.ndarray, rows: np.ndarray, ranges: list[list[float]] | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Each row's mean and mean square by channel, once it is scaled to run from 0 to 1.

    `ranges` has the values of deep images that become 0 and 1 in each channel. By default all
    channels share the `deep_range` of these rows.
    """
    low, high = np.transpose(ranges or deep_range(records, rows) or (0, 255))
    is_deep = records["depth"][rows] > 1
    mean, mean_square = records["mean"][rows], records["mean_square"][rows]
    mean_square[is_deep] += low**2 - 2 * low * mean[is_deep]
    mean[is_deep] -= low
    span = np.where(is_deep[:, None], high - low, 255)
    mean /= span
    mean_square /= span**2
    return mean, mean_square


def _fits(records: np.ndarray, blob_sizes: np.ndarray, most_channels: int) -> bool:
    """Whether every pixel that the records describe lies in its blob. Kernels do not check."""
    if records.dtype != record_type(most_channels) or len(records) != len(blob_sizes):
        return False
    heights, widths = records["shape"].T
    encodings, channels, depths = (records[name] for name in ("encoding", "channels", "depth"))
    is_image = (
        (np.minimum(heights, widths) > 0)
        & (np.maximum(heights, widths) < 1 << 29)
        & ((channels == 1) | (channels == most_channels))
        & np.isin(depths, list(DEPTH_TYPES))
    )
    fits_blob = np.where(
        encodings == PIXELS,
        heights * widths * channels * depths == blob_sizes,
        np.isin(encodings, (JPEG, ORIGINAL)) & (records["reduction"] > 0),
    )
    return bool(((encodings == UNREADABLE) | (is_image & fits_blob)).all())
