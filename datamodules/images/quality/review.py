"""The arguments for checks on the quality of images, and the search for suspect labels."""

import math
from collections.abc import Collection, Mapping
from dataclasses import KW_ONLY
from functools import partial
from pathlib import Path

from datamodules.errors import DataError
from datamodules.images.quality import suspects
from datamodules.images.quality.kinds import SUSPECT_LABEL, THRESHOLDS
from datamodules.images.viewer import ImageViewer
from datamodules.preparing.arguments import ArgumentGroup
from datamodules.preparing.kind import Context
from datamodules.preparing.selection import Check, chosen_thresholds, kind_named

DEFAULT_LABEL_MODEL = "facebook/dinov2-small"


class ReviewArguments(ArgumentGroup):
    """The arguments of DataModules that check the quality of their images.

    Args:
        thresholds: The scores from which images are flagged, by kind, or None for no check:
            "suspect_label" (0.6) and, for folders, "low_resolution" (2), "blurry" (2.1), "noisy"
            (2.75), "overexposed" (0.39), "dark" (0.7), "blank" (0.35), "odd_aspect_ratio" (3) and
            "near_duplicate" (0.5).
        label_model: Flag "suspect_label" with this pretrained model: a timm name, or the Hub name
            or folder of a transformers model. True means "facebook/dinov2-small".
    """

    _: KW_ONLY
    thresholds: dict[str, float | None] | None = None
    label_model: bool | str | Path | None = None


class Review:
    """`ReviewArguments`, checked. `flag_kinds` are the kinds of issue that the data can have.

    Attributes:
        own_kinds: The kinds whose thresholds the user gave.
    """

    def __init__(
        self,
        given: ReviewArguments,
        flag_kinds: Collection[str],
        own_thresholds: Mapping[str, float] | None = None,
    ) -> None:
        defaults = {kind: value for kind, value in THRESHOLDS.items() if kind in flag_kinds}
        self.thresholds = chosen_thresholds(
            given.thresholds, {**defaults, **(own_thresholds or {})}
        )
        self.own_kinds = {
            kind_named("thresholds", name, self.thresholds) for name in given.thresholds or ()
        }
        self.label_model = given.label_model
        if not isinstance(self.label_model, bool | str | Path | None):
            raise DataError(
                f"label_model must be a model's name or folder, not {self.label_model!r}."
            )

    def check_drop(self, drop: Collection[str]) -> None:
        for kind in drop:
            lacks_model = kind == SUSPECT_LABEL and not self._model(drop)
            if lacks_model or self.thresholds.get(kind) == math.inf:
                raise DataError(f"drop names {kind!r}, but its check is turned off.")

    def checks(self, viewer: ImageViewer, context: Context) -> list[Check]:
        model, threshold = self._model(context.settings.drop), self.thresholds[SUSPECT_LABEL]
        if model is None or "train" not in viewer.items or threshold == math.inf:
            return []
        if viewer.items["train"].labels is None:
            raise DataError("Suspect labels need one class for each image. Leave out label_model.")
        search = suspects.Search(context.settings.cache, model, viewer)
        run = partial(search.flag, context.classes, threshold, context.report)
        return [Check((SUSPECT_LABEL,), run)]

    def _model(self, drop: Collection[str]) -> str | None:
        if self.label_model is True or (self.label_model is None and SUSPECT_LABEL in drop):
            return DEFAULT_LABEL_MODEL
        return str(self.label_model) if self.label_model else None
