"""How a kind of data shows its samples to scorers and to the report. It deals in plain values."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from datamodules.errors import DataError
from datamodules.preparing.split_data import SplitData, Splits

Runs = list[tuple[str, bool]]  # Stretches of text, each with whether it has loss.


class Histogram(NamedTuple):
    """Values to chart. `mark` is a name and a value, beyond which the bars stand out."""

    title: str
    values: np.ndarray
    mark: tuple[str, float] | None = None


class Overlay(NamedTuple):
    """What lies on one picture.

    Attributes:
        mask: (height, width) class numbers. Any other value is a pixel that the loss ignores.
        boxes: Rows of left, top, right and bottom, in the picture's pixels.
        labels: The class number of each box.
        masks: (boxes, height, width), which is not 0 on each box's object.
        keypoints: (boxes, keypoints, 3): x, y and visibility.
    """

    mask: np.ndarray | None = None
    boxes: np.ndarray | None = None
    labels: np.ndarray | None = None
    masks: np.ndarray | None = None
    keypoints: np.ndarray | None = None


class Annotated(NamedTuple):
    """A figure: uint8 (height, width, channels), and what to draw over it."""

    image: np.ndarray
    overlay: Overlay


class Viewer:
    """This default suits data whose samples are `SplitData.data[row]`.

    Attributes:
        items: The splits as they were opened, before any was carved or cut into rows.
        classes: The class names, in label order.
        noun: What the items are called.
        is_text: Whether the items have `runs`, and batches are token ids.
        highlights_loss: Whether only some of a text has loss.
        feature_names: The names of the columns of `x`, if it has any.
    """

    noun = "samples"
    is_text = False
    highlights_loss = False
    feature_names: Sequence[str] = ()

    def __init__(self, items: Splits, classes: Sequence[Any] = ()) -> None:
        self.items, self.classes = items, classes

    def data(self, split: SplitData[Any], row: int) -> Any:
        """A row for a scorer, with no augmentation."""
        return split.data[row]

    def label(self, split: SplitData[Any], row: int) -> Any:
        if split.labels is None or split.labels[row] < 0:
            return None
        return self.classes[split.labels[row]]

    def runs(self, split: SplitData[Any], row: int) -> Runs:
        raise DataError("A Sample has runs and a reply only if it is text. Use its data.")

    def pictures(self, split: SplitData[Any], row: int) -> list[np.ndarray]:
        """The pictures in a text, as uint8 (height, width, channels)."""
        return []

    def decode(self, ids: np.ndarray, has_loss: np.ndarray) -> Runs:
        """Token ids from a batch, as text."""
        return [(" ".join(map(str, ids.tolist())), True)]

    def stamp(self, split: SplitData[Any]) -> Any:
        """A JSON value that changes whenever `data` or `label` could, or None if none is sure."""
        return None

    def figure(self, split: SplitData[Any], row: int, issue: str) -> Any:
        """What to draw for a row that has this issue, or None if there is nothing to see."""
        return self.data(split, row)

    def batch_overlays(self, batch: Any) -> Sequence[Overlay]:
        """What to draw over each picture of a finished batch, if anything."""
        return ()

    def class_counts(self, train: SplitData[Any]) -> np.ndarray | None:
        return None if train.labels is None else train.class_totals(len(self.classes))

    def histograms(self) -> Iterator[Histogram]:
        """Charts of the main data. Without any, the report charts one batch."""
        return iter(())

    def preview(self, train: SplitData[Any]) -> str:
        """A few training rows as text for a terminal."""
        return ""


def sample_rows(split: SplitData[Any], most: int = 100_000) -> np.ndarray:
    """All rows in use or, if they are many, a fixed random sample."""
    if len(split.rows) <= most:
        return split.rows.array()
    return split.rows.take(np.sort(np.random.default_rng(0).integers(0, len(split.rows), most)))


def count_ones(read: Callable[[np.ndarray], np.ndarray], split: SplitData[Any]) -> np.ndarray:
    """The samples of each class, where labels are rows of zeros and ones."""
    return np.array([np.count_nonzero(read(rows), axis=0) for rows in split.rows.chunks()]).sum(0)
