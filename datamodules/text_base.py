"""What the chat and pretraining DataModules share: the checks on their text."""

import os
from abc import abstractmethod
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from datamodules.base import BaseDataModule
from datamodules.errors import DataError
from datamodules.preparing import scoring
from datamodules.preparing.report import Report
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
from datamodules.text.quality.scan import Scan


class TextDataModule(BaseDataModule):
    """A subclass has a `tokenizer`, and shows its texts as a `Corpus`.

    Args:
        thresholds: The scores from which text is flagged, by kind: "broken encoding" and "control
            characters" (1), "symbol soup" (0.35), "repetition" (0.3), "near duplicate" and
            "overlap" (0.7), and "high loss" (far above the rest). None flags nothing.
        loss_model: A causal language model's Hub name or folder. It scores each text by its loss,
            and flags "high loss".
    """

    flag_kinds: ClassVar[tuple[str, ...]] = tuple(THRESHOLDS)
    tokenizer: Any

    def __init__(
        self,
        thresholds: dict[str, float | None] | None = None,
        loss_model: str | Path | None = None,
        **options: Any,
    ) -> None:
        super().__init__(**options)
        self.thresholds = chosen_thresholds(thresholds, THRESHOLDS)
        self.loss_model = loss_model and os.fspath(loss_model)
        if HIGH_LOSS in self.drop and not loss_model:
            raise DataError(f"drop names {HIGH_LOSS!r}, which needs a loss_model.")

    @abstractmethod
    def _corpus(self, part: SplitData[Any]) -> Corpus | None:
        """The texts of a part from `_open`; None if it holds bare token ids."""

    def _is_held_out(self, rows: np.ndarray) -> np.ndarray:
        """Whether these rows of the main data went to the validation split."""
        return np.isin(rows, self.parts["val"].rows.array())

    def _checks(self, parts: Splits, report: Report) -> list[Check]:
        waiting = super()._checks(parts, report)
        corpora = {split: c for split, part in parts.items() if (c := self._corpus(part))}
        if "train" not in corpora:
            if unchecked := [kind for kind in self.drop if kind in THRESHOLDS]:
                raise DataError(f"drop names {unchecked[0]!r}, but only text is checked for that.")
            return waiting
        texts = {split: parts[split] for split in corpora}
        rows = {split: part.rows for split, part in texts.items()}
        scan = Scan(corpora, rows, self.tokenizer, self.cache)
        findings = TextFindings(scan, texts, self.thresholds, report)
        waiting.append(Check(tuple(GARBAGE), findings.garbage))
        waiting.append(Check((NEAR_DUPLICATE,), findings.near_duplicates))
        if scan.evaluation:
            waiting.append(Check((OVERLAP,), findings.overlap))
        if corpora["train"].is_chat and corpora["train"].has_loss is not None:
            waiting.append(Check((), findings.several_answers))
        if "val" not in parts and NEAR_DUPLICATE not in self.drop:
            waiting.append(Check((), lambda: self._note_split_twins(findings)))
        if self.loss_model:
            scorer = loss_scorer(self.loss_model, self.tokenizer, self.thresholds[HIGH_LOSS])
            waiting += scoring.checks(self, {HIGH_LOSS: scorer}, texts, report)
        return waiting

    def _note_split_twins(self, findings: TextFindings) -> None:
        if "val" in self.parts:
            findings.note_split_twins(self._is_held_out)
