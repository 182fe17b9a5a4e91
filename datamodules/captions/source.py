"""Batches of images, each with one of its captions."""

from typing import Any

import numpy as np

from datamodules.captions.processor import CaptionTokens
from datamodules.captions.target import Captions
from datamodules.loading.source import Source, Step


class CaptionedImages(Source):
    """Batches of `(x, captions)`, or a dict for a model. Predict batches have no captions.

    Args:
        images: Gives `x`.
        constants: Further entries of each dict, or None for batches that are no dicts.
    """

    def __init__(
        self,
        images: Source,
        captions: Captions,
        tokens: CaptionTokens | None,
        constants: dict[str, Any] | None,
    ) -> None:
        self.images, self.captions = images, captions
        self.tokens, self.constants = tokens, constants
        self.row_bytes, self.work = images.row_bytes, images.work
        self.thread_safe = images.thread_safe

    def read(self, step: Step) -> Any:
        x = self.images.read(step)
        if self.constants is None:
            return x if step.split == "predict" else (x, self.captions.texts(self._draw(step)))
        if step.split == "predict":
            return {"pixel_values": x, **self.constants}
        assert self.tokens is not None
        return {"pixel_values": x, **self.tokens.padded(self._draw(step)), **self.constants}

    def _draw(self, step: Step) -> np.ndarray:
        """A random caption of each image in training, and otherwise its first."""
        firsts = self.captions.firsts[step.rows]
        if not step.training:
            return firsts
        counts = self.captions.counts(step.rows).astype(np.uint64)
        return firsts + (step.row_bits("caption") % counts).astype(np.int64)
