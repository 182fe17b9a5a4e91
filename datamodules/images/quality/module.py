"""The arguments and checks that the image DataModules with a report on quality share."""

import math
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from datamodules.errors import DataError
from datamodules.image_base import ImageDataModule
from datamodules.images.quality import suspects
from datamodules.images.quality.kinds import SUSPECT_LABEL, THRESHOLDS
from datamodules.preparing.report import Report
from datamodules.preparing.selection import Check, chosen_thresholds
from datamodules.preparing.split_data import SplitData, Splits

DEFAULT_LABEL_MODEL = "facebook/dinov2-small"


class ReviewedImageDataModule(ImageDataModule):
    """Adds thresholds for the kinds in `flag_kinds`, and the search for suspect labels.

    Args:
        thresholds: The scores from which images are flagged, by kind, or None for no check:
            "suspect_label" (0.6) and, for folders, "low_resolution" (2), "blurry" (2.1), "noisy"
            (2.75), "overexposed" (0.39), "dark" (0.7), "blank" (0.35), "odd_aspect_ratio" (3) and
            "near_duplicate" (0.5).
        label_model: Flag "suspect_label" with this pretrained model: a timm name, or the Hub name
            or folder of a transformers model. True means "facebook/dinov2-small".
    """

    flag_kinds: ClassVar[tuple[str, ...]] = (SUSPECT_LABEL,)

    def __init__(
        self,
        thresholds: dict[str, float | None] | None = None,
        label_model: bool | str | Path | None = None,
        **options: Any,
    ) -> None:
        super().__init__(**options)
        defaults = {kind: value for kind, value in THRESHOLDS.items() if kind in self.flag_kinds}
        self.thresholds = chosen_thresholds(thresholds, defaults)
        if label_model is True or (label_model is None and SUSPECT_LABEL in self.drop):
            label_model = DEFAULT_LABEL_MODEL
        if not isinstance(label_model, bool | str | Path | None):
            raise DataError(f"label_model must be a model's name or folder, not {label_model!r}.")
        self.label_model = str(label_model) if label_model else None
        for kind in self.drop:
            if self.thresholds.get(kind) == math.inf or (kind == SUSPECT_LABEL and not label_model):
                raise DataError(f"drop names {kind!r}, but its check is turned off.")

    def _pixel_versions(self, part: SplitData[Any]) -> tuple[str, np.ndarray]:
        """A name for the part's images, and a number for each that changes with its pixels."""
        return part.fingerprint, np.arange(len(part.names), dtype=np.uint64)

    def _checks(self, parts: Splits, report: Report) -> list[Check]:
        waiting = super()._checks(parts, report)
        threshold = self.thresholds[SUSPECT_LABEL]
        if self.label_model is None or "train" not in parts or threshold == math.inf:
            return waiting
        if parts["train"].labels is None:
            raise DataError("Suspect labels need one class for each image. Leave out label_model.")
        search = suspects.Search(
            self.cache, self.label_model, self._image_reader, self._pixel_versions
        )
        run = partial(search.flag, parts, self.classes, threshold, report)
        return [*waiting, Check((SUSPECT_LABEL,), run)]
