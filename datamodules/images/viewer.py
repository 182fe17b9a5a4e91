"""Shows whole images to scorers and to the report."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from datamodules.common.plain_text import printable
from datamodules.images.folder_data import Images
from datamodules.images.storage.store import UNREADABLE
from datamodules.images.target import ImageData
from datamodules.images.transform import ReadImage
from datamodules.preparing.split_data import SplitData, Splits
from datamodules.preparing.viewer import (
    Annotated,
    Histogram,
    Overlay,
    Viewer,
    count_ones,
    sample_rows,
)

Moments = tuple[np.ndarray, np.ndarray]

_CHARTED_TARGETS = 4
_PREVIEWED_IMAGES = 3


class ImageViewer(Viewer):
    """Images of any kind.

    Attributes:
        reader: Gives a split's function from a row to its whole image.
        moments: Gives the mean and mean square by channel of a split's images, from 0 to 1.
    """

    noun = "images"

    def __init__(
        self,
        items: Splits,
        classes: Sequence[Any],
        reader: Callable[[SplitData[Any]], ReadImage],
        moments: Callable[[SplitData[Any]], Moments],
    ) -> None:
        super().__init__(items, classes)
        self.reader, self.moments = reader, moments
        self._readers: dict[int, ReadImage] = {}

    def data(self, split: SplitData[Any], row: int) -> np.ndarray:
        if id(split.data) not in self._readers:
            self._readers[id(split.data)] = self.reader(split)
        return np.array(self._readers[id(split.data)](row))

    def stamp(self, split: SplitData[Any]) -> Any:
        return str([split.fingerprint, self.classes])

    def pixel_versions(self, split: SplitData[Any]) -> tuple[str, np.ndarray]:
        """A name for the split's images, and a number for each that changes with its pixels."""
        return split.fingerprint, np.arange(len(split.names), dtype=np.uint64)

    def histograms(self) -> Iterator[Histogram]:
        split = next(iter(self.items.values()))
        means, squares = self.moments(split.only(sample_rows(split)))
        yield Histogram("Brightness, from 0 to 1", means.mean(1))
        deviations = np.sqrt((squares - means**2).clip(0))
        yield Histogram("Contrast, as a standard deviation", deviations.mean(1))


class FolderViewer(ImageViewer):
    """Images from a listing, which also knows those that were dropped."""

    def label(self, split: SplitData[Images], row: int) -> Any:
        if split.data.listing.values is not None and split.data.targets is not None:
            return split.data.targets[row].tolist()
        return split.data.listing.labels[row]

    def stamp(self, split: SplitData[Images]) -> Any:
        return str([split.fingerprint, split.data.store.entry.key, self.classes])

    def pixel_versions(self, split: SplitData[Images]) -> tuple[str, np.ndarray]:
        return split.data.store.name, split.data.store.records["file_hash"]

    def figure(self, split: SplitData[Images], row: int, issue: str) -> Any:
        is_readable = split.data.store.records[row]["encoding"] != UNREADABLE
        return self.data(split, row) if is_readable else None

    def class_counts(self, train: SplitData[Images]) -> np.ndarray | None:
        targets = train.data.targets
        if train.data.listing.values is not None:  # Soft labels add up to each class's share.
            return targets[train.rows.array()].sum(0).round().astype(int) if self.classes else None
        if not isinstance(targets, np.ndarray) or targets.ndim != 2:
            return super().class_counts(train)
        return count_ones(targets.__getitem__, train)

    def histograms(self) -> Iterator[Histogram]:
        split = next(iter(self.items.values()))
        if (values := split.data.listing.values) is not None and not values.are_classes:
            for name, column in zip(values.names[:_CHARTED_TARGETS], values.table.T, strict=False):
                numbers = column[sample_rows(split)]
                yield Histogram(f"The target {name}", numbers[~np.isnan(numbers)])
        heights, widths = split.data.store.records["original_shape"][sample_rows(split)].T
        yield Histogram("Shorter side, in pixels", np.minimum(heights, widths))
        yield Histogram("Width over height", widths / heights)
        yield from super().histograms()


class PhotoViewer(ImageViewer):
    """Photos with any target, also those that were dropped."""

    def label(self, split: SplitData[ImageData], row: int) -> Any:
        return split.data.target.label(row)

    def stamp(self, split: SplitData[ImageData]) -> Any:
        return str([split.fingerprint, split.data.store.entry.key, self.classes])

    def pixel_versions(self, split: SplitData[ImageData]) -> tuple[str, np.ndarray]:
        return split.data.store.name, split.data.store.records["file_hash"]

    def figure(self, split: SplitData[ImageData], row: int, issue: str) -> Any:
        if split.data.store.records[row]["encoding"] == UNREADABLE:
            return None
        image = self.data(split, row)
        overlay = split.data.target.overlay(row, image.shape[:2])
        return image if overlay is None else Annotated(image, overlay)

    def batch_overlays(self, batch: Any) -> Sequence[Overlay]:
        return self._main.data.target.batch_overlays(batch)

    def class_counts(self, train: SplitData[ImageData]) -> np.ndarray | None:
        counts = train.data.target.class_counts(train.rows.array())
        return super().class_counts(train) if counts is None else counts

    def histograms(self) -> Iterator[Histogram]:
        data, rows = self._main.data, sample_rows(self._main)
        yield from data.target.histograms(rows)
        heights, widths = data.store.records["original_shape"][rows].T
        yield Histogram("Shorter side, in pixels", np.minimum(heights, widths))
        yield Histogram("Width over height", widths / heights)
        yield from super().histograms()

    def preview(self, train: SplitData[ImageData]) -> str:
        rows = train.rows.take(np.arange(min(_PREVIEWED_IMAGES, len(train.rows)))).tolist()
        texts = ((train.data.samples.paths.short[row], train.data.target.text(row)) for row in rows)
        return "\n".join(printable(f"{name}: {text:.200}") for name, text in texts if text)

    @property
    def _main(self) -> SplitData[ImageData]:
        return next(iter(self.items.values()))
