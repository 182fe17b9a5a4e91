"""Shows images with their captions to scorers and to the report."""

from collections.abc import Iterator

import numpy as np

from datamodules.common.plain_text import printable
from datamodules.images.folder_data import Images
from datamodules.images.viewer import FolderViewer
from datamodules.preparing.split_data import SplitData
from datamodules.preparing.viewer import Histogram, sample_rows

_PREVIEWED_IMAGES, _CHARTED_IMAGES = 3, 10_000


class CaptionViewer(FolderViewer):
    """A sample's label is its captions, one a line."""

    def label(self, split: SplitData[Images], row: int) -> str | None:
        captions = split.data.targets.of_image(row)
        return "\n".join(captions) if captions else None

    def histograms(self) -> Iterator[Histogram]:
        split = next(iter(self.items.values()))
        rows = sample_rows(split, _CHARTED_IMAGES).tolist()
        captions = split.data.targets
        if words := [len(text.split()) for row in rows for text in captions.of_image(row)]:
            yield Histogram("Words in a caption", np.array(words))
        yield from super().histograms()

    def preview(self, train: SplitData[Images]) -> str:
        rows = train.rows.take(np.arange(min(_PREVIEWED_IMAGES, len(train.rows)))).tolist()
        names, captions = train.data.listing.short_names, train.data.targets
        lines = (f"{names[row]}: {captions.of_image(row)[0]:.200}" for row in rows)
        return "\n".join(map(printable, lines))
