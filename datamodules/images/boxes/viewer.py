"""Shows images with their boxes."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from datamodules.images.boxes.formats import plain_objects
from datamodules.images.folder_data import Images
from datamodules.images.viewer import FolderViewer
from datamodules.preparing.split_data import SplitData
from datamodules.preparing.viewer import Annotated, Histogram, Overlay, sample_rows


class BoxViewer(FolderViewer):
    def label(self, split: SplitData[Images], row: int) -> Any:
        """The names of the classes in the image."""
        objects = split.data.targets
        if objects is None:
            return None
        return tuple(self.classes[label] for label in np.unique(objects.labels[objects.span(row)]))

    def figure(self, split: SplitData[Images], row: int, issue: str) -> Any:
        image, objects = super().figure(split, row, issue), split.data.targets
        if image is None or objects is None:
            return image
        return Annotated(image, Overlay(**objects.at_size(row, image.shape[:2])))

    def batch_overlays(self, batch: Any) -> Sequence[Overlay]:
        if not isinstance(batch, dict) and not isinstance(batch[-1], list):
            return ()
        return [Overlay(**own) for own in plain_objects(batch)]

    def histograms(self) -> Iterator[Histogram]:
        split = next(iter(self.items.values()))
        if (objects := split.data.targets) is not None:
            counts, is_shown = np.diff(objects.starts), np.zeros(len(objects.starts) - 1, bool)
            is_shown[sample_rows(split)] = True
            boxes = objects.boxes[np.repeat(is_shown, counts)]
            widths, heights = (boxes[:, 2:] - boxes[:, :2]).T
            yield Histogram("Boxes in an image", counts[is_shown])
            if len(boxes):
                yield Histogram("Box size, in pixels", np.sqrt(widths * heights))
                yield Histogram("Box width over height", widths / heights)
        yield from super().histograms()
