"""The checks on text that chats and pretraining documents share."""

import copy
import os
from collections.abc import Callable, Collection, Mapping
from dataclasses import KW_ONLY
from pathlib import Path
from typing import Any

import numpy as np

from datamodules.errors import DataError
from datamodules.preparing import scoring
from datamodules.preparing.arguments import ArgumentGroup
from datamodules.preparing.kind import Context
from datamodules.preparing.selection import Check, chosen_thresholds
from datamodules.preparing.split_data import SplitData, Splits
from datamodules.text.quality.corpus import Corpus
from datamodules.text.quality.findings import (
    GARBAGE,
    HIGH_LOSS,
    NEAR_DUPLICATE,
    OVERLAP,
    THRESHOLDS,
    TextFindings,
)
from datamodules.text.quality.loss import loss_scorer
from datamodules.text.quality.scores import TextScores
from datamodules.text.viewer import TextViewer

FLAG_KINDS = tuple(THRESHOLDS)


class TextArguments(ArgumentGroup):
    """The arguments of DataModules that check their text.

    Args:
        thresholds: The scores from which text is flagged, by kind: "broken encoding" and "control
            characters" (1), "symbol soup" (0.35), "repetition" (0.3), "near duplicate" and
            "overlap" (0.7), and "high loss" (far above the rest). None flags nothing.
        loss_model: A causal language model's Hub name or folder. It scores each text by its loss,
            and flags "high loss".
    """

    _: KW_ONLY
    thresholds: dict[str, float | None] | None = None
    loss_model: str | Path | None = None


class TextReview:
    """`TextArguments`, checked."""

    def __init__(self, given: TextArguments, others: Mapping[str, float] | None = None) -> None:
        """`others` are the default thresholds of further checks that the data has."""
        self.thresholds = chosen_thresholds(given.thresholds, {**THRESHOLDS, **(others or {})})
        self.loss_model = given.loss_model and os.fspath(given.loss_model)

    def check_drop(self, drop: Collection[str]) -> None:
        if HIGH_LOSS in drop and not self.loss_model:
            raise DataError(f"drop names {HIGH_LOSS!r}, which needs a loss_model.")

    def checks(
        self, viewer: TextViewer, context: Context, is_held_out: Callable[[np.ndarray], np.ndarray]
    ) -> list[Check]:
        """`is_held_out` tells which items of the main data went to the validation split."""
        drop, cache, items = context.settings.drop, context.settings.cache, viewer.items
        corpora = {}
        texts: Splits = {}
        for split, data in items.items():
            if split != "predict" and (corpus := viewer.corpus(data)):
                has_text = _with_text(data, corpus)
                if len(has_text.rows):
                    corpora[split], texts[split] = corpus, has_text
        if "train" not in corpora:
            if unchecked := [kind for kind in drop if kind in THRESHOLDS]:
                raise DataError(f"drop names {unchecked[0]!r}, but only text is checked for that.")
            return []
        rows = {split: data.rows for split, data in texts.items()}
        scores = TextScores(corpora, rows, viewer.tokenizer, cache)
        findings = TextFindings(scores, texts, self.thresholds, context.report)

        def note_split_twins() -> None:
            if "val" in context.splits:
                findings.note_split_twins(is_held_out)

        waiting = [
            Check(tuple(GARBAGE), findings.garbage),
            Check((NEAR_DUPLICATE,), findings.near_duplicates),
        ]
        if scores.evaluation:
            waiting.append(Check((OVERLAP,), findings.overlap))
        if corpora["train"].is_chat and corpora["train"].has_loss is not None:
            waiting.append(Check((), findings.several_answers))
        if "val" not in items and NEAR_DUPLICATE not in drop:
            waiting.append(Check((), note_split_twins))
        if self.loss_model:
            scorer = loss_scorer(self.loss_model, viewer.tokenizer, self.thresholds[HIGH_LOSS])
            text_viewer = copy.copy(viewer)
            text_viewer.items = texts
            waiting += scoring.checks({HIGH_LOSS: scorer}, text_viewer, cache, context.report)
        return waiting


def _with_text(data: SplitData[Any], corpus: Corpus) -> SplitData[Any]:
    """The rows that are to be checked. The others would all look like one empty text."""
    return data if corpus.lengths.all() else data.without(np.flatnonzero(corpus.lengths == 0))
