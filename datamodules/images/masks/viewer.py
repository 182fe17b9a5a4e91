"""Shows images with their masks."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from augment.fields import VOID
from datamodules.images.folder_data import Images
from datamodules.images.viewer import FolderViewer
from datamodules.preparing.split_data import SplitData
from datamodules.preparing.viewer import Annotated, Histogram, Overlay, sample_rows


class MaskViewer(FolderViewer):
    """A sample's label is the names of the classes in its mask."""

    def label(self, split: SplitData[Images], row: int) -> Any:
        masks = split.data.targets
        if masks is None or not masks.has_mask(row):
            return None
        first, count = masks.store.first_values[row], masks.store.records["num_values"][row]
        labels = np.unique(masks.labels[first : first + count])
        return tuple(self.classes[label] for label in labels if label != VOID)

    def figure(self, split: SplitData[Images], row: int, issue: str) -> Any:
        image, masks = super().figure(split, row, issue), split.data.targets
        if image is None or masks is None or not masks.has_mask(row):
            return image
        return Annotated(image, Overlay(masks.whole(row, image.shape[:2])))

    def batch_overlays(self, batch: Any) -> Sequence[Overlay]:
        return [Overlay(mask) for mask in batch[1].cpu().numpy()]

    def histograms(self) -> Iterator[Histogram]:
        split = next(iter(self.items.values()))
        if (amounts := split.amounts) is not None:
            rows, is_object = sample_rows(split), amounts.classes > 0
            pixels = np.bincount(amounts.rows, amounts.amounts * is_object, amounts.num_rows)
            areas = split.data.targets.store.records["shape"][rows].prod(1)
            title = f"Share of each mask that is a class other than {self.classes[0]}"
            yield Histogram(title, pixels[rows] / areas)
        yield from super().histograms()
