"""Images, as thumbnails."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from datamodules.images.folder_part import Images
from datamodules.images.storage.store import UNREADABLE
from datamodules.images.transform import ReadImage
from datamodules.inspection.charts import histogram
from datamodules.inspection.markup import Html, thumbnail
from datamodules.inspection.viewers.viewer import Viewer, as_array, count_ones, spread, to_bytes
from datamodules.loading.source import Split
from datamodules.preparing.split_data import SplitData, Splits


class ImageViewer(Viewer):
    noun, layout = "images", "cases"

    def __init__(self, datamodule: Any, parts: Splits) -> None:
        super().__init__(datamodule, parts)
        self._readers: dict[int, ReadImage] = {}

    def data(self, part: SplitData[Any], row: int) -> np.ndarray:
        if id(part.data) not in self._readers:
            self._readers[id(part.data)] = self.datamodule._image_reader(part)
        return np.array(self._readers[id(part.data)](row))

    def label(self, part: SplitData[Any], row: int) -> Any:
        if isinstance(part.data, Images):  # Dropped images too, and those with several labels.
            return part.data.listing.labels[row]
        return super().label(part, row)

    def stamp(self, part: SplitData[Any]) -> Any:
        cached = part.data.store.entry.folder if isinstance(part.data, Images) else None
        return str([part.fingerprint, cached, self.datamodule.classes])

    def figure(self, part: SplitData[Any], row: int, kind: str) -> Html | None:
        if isinstance(part.data, Images) and part.data.store.records[row]["encoding"] == UNREADABLE:
            return None
        return thumbnail(self.data(part, row))

    def class_counts(self, train: SplitData[Any]) -> np.ndarray | None:
        targets = self.datamodule._targets(train)
        if targets is None or targets.ndim == 1:
            return super().class_counts(train)
        return count_ones(targets.__getitem__, train)

    def histograms(self, batch: Any) -> Iterator[Html | None]:
        part = next(iter(self.parts.values()))
        rows = spread(part)
        if isinstance(part.data, Images):
            heights, widths = part.data.store.records["original_shape"][rows].T
            yield histogram("Shorter side, in pixels", np.minimum(heights, widths))
            yield histogram("Width over height", widths / heights)
        means, squares = self.datamodule._channel_moments(part.only(rows))
        yield histogram("Brightness, from 0 to 1", means.mean(1))
        if not isinstance(part.data, Images):
            deviations = np.sqrt((squares - means**2).clip(0))
            yield histogram("Contrast, as a standard deviation", deviations.mean(1))

    def pictures(self, values: Any, split: Split, count: int) -> np.ndarray | None:
        scale = self.datamodule._view(split == "train", self.datamodule.parts[split]).scale
        if scale is None or getattr(values, "ndim", 0) != 4:
            return super().pictures(values, split, count)
        mean, std = (np.asarray(some, np.float32) for some in scale)
        return to_bytes(np.moveaxis(as_array(values[:count]), 1, -1) * std + mean)
