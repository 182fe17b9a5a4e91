"""Aspect-ratio buckets: the sizes that batches may have, and the size that each image gets."""

import math
from collections.abc import Sequence
from numbers import Real
from typing import Any

import numpy as np

from datamodules.errors import DataError
from datamodules.images.folder_arguments import height_and_width
from datamodules.loading.source import Source, Split, Step
from datamodules.preparing.kind import Prepared

Size = tuple[int, int]

USUAL_RATIOS = (1 / 2, 9 / 16, 2 / 3, 3 / 4, 1, 4 / 3, 3 / 2, 16 / 9, 2)
MOST_BUCKETS, MOST_EXTREME_RATIO = 256, 16


class Buckets:
    """The `buckets` argument, checked. It gives either `sizes` or `ratios` of width to height."""

    def __init__(self, given: Any) -> None:
        self.sizes: list[Any] = []
        self.ratios: list[float] = []
        is_list = isinstance(given, list | tuple) and 0 < len(given) <= MOST_BUCKETS
        if given is True:
            self.ratios = list(USUAL_RATIOS)
        elif isinstance(given, int) and 0 < given <= MOST_BUCKETS:
            self.ratios = np.geomspace(1 / 2, 2, given).tolist() if given > 1 else [1]
        elif is_list and all(isinstance(one, list | tuple) and len(one) == 2 for one in given):
            self.sizes = [height_and_width(one, "Each side in buckets") for one in given]
        elif is_list and all(map(_is_ratio, given)):
            self.ratios = list(map(float, given))
        else:
            raise DataError(
                f"buckets must be True, a number up to {MOST_BUCKETS}, a list of (height, width), "
                f"or a list of aspect ratios such as [0.75, 1, 1.5], not {given!r:.80}."
            )

    def sizes_for(self, image_size: Size) -> list[Size]:
        """From ratios come sizes of about the area of `image_size`, whose sides halve well."""
        side = math.sqrt(math.prod(image_size))
        step = min(2 ** max(int(math.log2(side / 7)), 0), 64)
        sizes = list(self.sizes)
        for ratio in self.ratios:
            height, width = (max(round(side * ratio**power / step), 1) for power in (-0.5, 0.5))
            sizes.append((height * step, width * step))
        return list(dict.fromkeys(sizes))

    def assign(self, split: Split, prepared: Prepared) -> tuple[list[Size], np.ndarray]:
        """The sizes, and each row's bucket. Training needs enough rows in each to fill a batch."""
        data, settings, least = prepared.split(split), prepared.settings, 1
        if split == "train":
            least = settings.batch_size if settings.drop_last else min(2, settings.batch_size)
        sizes = self.sizes_for(prepared.metadata["image_size"])
        shapes = data.data.store.records["original_shape"]
        return sizes, assign_buckets(shapes, data.rows.array(), sizes, least)

    @property
    def largest_square(self) -> Size:
        """A square with the area of the largest of `sizes`."""
        side = round(math.sqrt(max(map(math.prod, self.sizes))))
        return side, side


def _is_ratio(value: Any) -> bool:
    return isinstance(value, Real) and 1 / MOST_EXTREME_RATIO <= float(value) <= MOST_EXTREME_RATIO


def assign_buckets(
    shapes: np.ndarray, rows: np.ndarray, sizes: list[Size], least: int = 1
) -> np.ndarray:
    """For every row, the bucket with the nearest aspect ratio, as an index into `sizes`.

    Of sizes with the same ratio, an image takes the one nearest to its own area.

    Args:
        shapes: The height and width of every image.
        rows: Those that are in use. Others get bucket 0.
        sizes: The height and width of each bucket.
        least: A bucket with fewer of `rows` is given up, and its images go to their next best.
    """
    distinct, shape_of_row = np.unique(shapes[rows], axis=0, return_inverse=True)
    own, offered = np.log(distinct)[:, None], np.log(sizes)[None]
    distances = np.abs(np.diff(own) - np.diff(offered))[..., 0]
    distances += 1e-6 * np.abs(own.sum(2) - offered.sum(2))
    images = np.bincount(shape_of_row)
    while True:
        nearest = distances.argmin(1)
        counts = np.bincount(nearest, images, len(sizes))
        used = np.flatnonzero(counts)
        if len(used) < 2 or counts[used].min() >= least:
            break
        distances[:, counts == 0] = distances[:, used[counts[used].argmin()]] = np.inf
    buckets = np.zeros(len(shapes), np.uint8)
    buckets[rows] = nearest[shape_of_row]
    return buckets


class BucketImages(Source):
    """Reads a batch with the source of its rows' bucket."""

    work = "native"

    def __init__(self, sources: Sequence[Source], buckets: np.ndarray) -> None:
        self.sources, self.buckets = sources, buckets

    def read(self, step: Step) -> Any:
        return self.sources[self.buckets[step.rows[0]]].read(step)
