"""Shows whole images to scorers and to the report."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from datamodules.common.plain_text import printable
from datamodules.images.storage.store import UNREADABLE
from datamodules.images.target import ImageData
from datamodules.images.transform import ReadImage
from datamodules.preparing.split_data import SplitData, Splits
from datamodules.preparing.viewer import (
    Annotated,
    Histogram,
    Overlay,
    Viewer,
    sample_rows,
)

Moments = tuple[np.ndarray, np.ndarray]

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
