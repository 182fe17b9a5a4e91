"""Captions as the target of photos."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import xxhash

from datamodules.images.samples.table import Samples
from datamodules.images.target import Target
from datamodules.preparing.viewer import Histogram

_CHARTED_IMAGES = 10_000


class Captions(Target):
    """Captions are numbered through all images. Forked workers share arrays, but not lists.

    Attributes:
        firsts: The number of each image's first caption, and then the number of captions.
    """

    def __init__(self, by_image: Sequence[Sequence[str]]) -> None:
        encoded = [text.encode() for own in by_image for text in own]
        self.firsts = np.cumsum([0, *map(len, by_image)])
        self._bounds = np.cumsum([0, *map(len, encoded)])
        self._bytes = b"".join(encoded)

    def __len__(self) -> int:
        return len(self._bounds) - 1

    def texts(self, numbers: np.ndarray) -> list[str]:
        spans = zip(self._bounds[numbers].tolist(), self._bounds[numbers + 1].tolist(), strict=True)
        return [self._bytes[start:stop].decode() for start, stop in spans]

    def caption(self, number: int) -> str:
        return self.texts(np.array([number]))[0]

    def of_image(self, row: int) -> list[str]:
        return self.texts(np.arange(self.firsts[row], self.firsts[row + 1]))

    def counts(self, rows: np.ndarray) -> np.ndarray:
        return self.firsts[rows + 1] - self.firsts[rows]

    @cached_property
    def image_rows(self) -> np.ndarray:
        """The row of each caption's image."""
        return np.repeat(np.arange(len(self.firsts) - 1), np.diff(self.firsts))

    def numbers_of(self, rows: np.ndarray) -> np.ndarray:
        """The numbers of all captions of these images, in ascending order."""
        return np.flatnonzero(np.isin(self.image_rows, rows))

    @cached_property
    def digest(self) -> str:
        content = xxhash.xxh3_128(self._bytes)
        content.update(self._bounds.data)
        content.update(self.firsts.data)
        return content.hexdigest()

    def content(self) -> bytes:
        return self.digest.encode()

    def to_table(self, samples: Samples) -> tuple[np.ndarray, dict[str, Any]]:
        return self.image_rows, {"caption": pa.array(self.texts(np.arange(len(self))), pa.string())}

    def label(self, row: int) -> str | None:
        return "\n".join(self.of_image(row)) if self.of_image(row) else None

    def text(self, row: int) -> str:
        return self.caption(self.firsts[row])

    def histograms(self, rows: np.ndarray) -> Iterator[Histogram]:
        charted = rows[:: len(rows) // _CHARTED_IMAGES + 1].tolist()
        if words := [len(text.split()) for row in charted for text in self.of_image(row)]:
            yield Histogram("Words in a caption", np.array(words))
