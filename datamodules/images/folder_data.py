"""One split of an image folder, and the statistics of its records."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from datamodules.images.listing.listing import Listing
from datamodules.images.listing.lookup import find_rows
from datamodules.images.storage.store import Store
from datamodules.preparing.restored import Restored
from datamodules.preparing.split_data import SplitData


@dataclass(frozen=True)
class Images:
    """What all splits share. `targets` is whatever the kind of data needs for its batches."""

    listing: Listing
    store: Store
    targets: Any
    extras: Mapping[str, np.ndarray] | None = None

    @property
    def samples(self) -> Listing:
        return self.listing


class FolderData(SplitData[Images]):
    def find(self, names: Iterable[str]) -> dict[int, str]:
        return find_rows(self.data.listing, names)


def keeps_released_split(restored: Restored) -> bool:
    """Whether a checkpoint is of 0.1.0. Any other split would validate on its training images."""
    return "label_separator" in restored.settings and "hold_out" not in restored.settings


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
    records: np.ndarray, rows: np.ndarray, channels: int
) -> tuple[np.ndarray, np.ndarray]:
    """Each row's mean and mean square by channel, once it is scaled to run from 0 to 1."""
    low, high = deep_range(records, rows) or (0, 255)
    is_deep = records["depth"][rows] > 1
    mean, mean_square = records["mean"][rows, :channels], records["mean_square"][rows, :channels]
    mean_square[is_deep] += low**2 - 2 * low * mean[is_deep]
    mean[is_deep] -= low
    span = np.where(is_deep, high - low, 255)[:, None]
    mean /= span
    mean_square /= span**2
    return mean, mean_square
