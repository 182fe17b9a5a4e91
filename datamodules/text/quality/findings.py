"""Applies the thresholds to the scores, and tells the report."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from datamodules.preparing.report import Action, Described, Report, Scores
from datamodules.preparing.split_data import SplitData, Splits
from datamodules.text.quality.scores import TextScores

NEAR_DUPLICATE, OVERLAP, HIGH_LOSS = "near duplicate", "overlap", "high loss"
SEVERAL_ANSWERS = "several answers"
# In the order of `TextScores.garbage`.
GARBAGE = {
    "broken encoding": "it has wrongly decoded characters",
    "control characters": "it has control characters",
    "symbol soup": "{:.0%} of a passage is jumbled symbols",
    "repetition": "{:.0%} of a passage repeats itself",
}
THRESHOLDS: dict[str, float | None] = {
    **dict(zip(GARBAGE, (1, 1, 0.35, 0.3), strict=True)),
    NEAR_DUPLICATE: 0.7,
    OVERLAP: 0.7,
    HIGH_LOSS: None,
}


@dataclass(frozen=True)
class TextFindings:
    """Each public method is one check."""

    scores: TextScores
    parts: Splits
    thresholds: Mapping[str, Any]
    report: Report

    def garbage(self) -> None:
        for split, part in self.parts.items():
            rows = part.rows.array()
            for kind, scores in zip(GARBAGE, self.scores.garbage(split)[rows].T, strict=True):
                self._record(kind, split, scores)
                bad = self._reaches(kind, scores)
                self._add(kind, split, rows[bad], scores[bad], GARBAGE[kind].format)

    def near_duplicates(self) -> None:
        rows, twins, scores = self._near_duplicates()
        names = self.parts["train"].names_of(twins)
        reason = "it shares {:.0%} of its phrases with {}".format
        self._add(NEAR_DUPLICATE, "train", rows, scores, reason, names)

    def overlap(self) -> None:
        if not self.scores.evaluation:
            return
        rows = self.parts["train"].rows.array()
        for finding in self.report.findings:  # Exact copies may have been flagged already.
            if finding.kind == OVERLAP and finding.rows is not None:
                rows = rows[~np.isin(rows, finding.rows)]
        twins, shares = (column[rows] for column in self.scores.overlaps())
        for split in self.scores.evaluation:
            theirs: SplitData[Any] = self.parts[split]
            bad = self._reaches(OVERLAP, shares) & (twins >= 0) & (twins < len(theirs.rows))
            names = theirs.names_of(theirs.rows.take(twins[bad]))
            reason = f"it holds {{:.0%}} of {{}}, or of its prompt, from the {split} data".format
            self._add(OVERLAP, "train", rows[bad], shares[bad], reason, names)
            twins = twins - len(theirs.rows)

    def several_answers(self) -> None:
        rows = self.parts["train"].rows.array()
        prompts, replies = self.scores.exact_hashes()[rows].T
        _, firsts, groups = np.unique(prompts, return_index=True, return_inverse=True)
        differs = replies != replies[firsts[groups]]
        answers = 1 + np.bincount(groups, differs)[groups[differs]]
        names = self.parts["train"].names_of(rows[firsts[groups[differs]]])
        reason = "one of {:.0f} answers to the prompt of {}".format
        self._add(SEVERAL_ANSWERS, "train", rows[differs], answers, reason, names, "noted")

    def note_split_twins(self, is_held_out: Callable[[np.ndarray], np.ndarray]) -> None:
        """Near-duplicates on both sides of a validation split that was carved from the data."""
        rows, twins, _ = self._near_duplicates()
        if count := np.count_nonzero(is_held_out(rows) != is_held_out(twins)):
            self.report.note(
                f"Pairs of near duplicates with one side in the validation split: {count:,}. They "
                f"flatter its scores; drop=[{NEAR_DUPLICATE!r}] keeps one of each."
            )

    def _near_duplicates(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        twins, scores = self.scores.near_duplicates()
        self._record(NEAR_DUPLICATE, "train", scores)
        bad = self._reaches(NEAR_DUPLICATE, scores)
        return self.parts["train"].rows.array()[bad], twins[bad], scores[bad]

    def _record(self, kind: str, split: Any, scores: np.ndarray) -> None:
        """Keep the scores of all of the main data, for the report's ranking."""
        part = self.parts[split]
        names = part.names_of(part.rows.array())
        self.report.scores.setdefault(kind, Scores(names, scores, self.thresholds[kind]))

    def _reaches(self, kind: str, scores: np.ndarray) -> np.ndarray:
        return (scores >= self.thresholds[kind]) & (scores > 0)

    def _add(
        self,
        kind: str,
        split: Any,
        rows: np.ndarray,
        scores: np.ndarray,
        reason: Callable[..., str],
        twins: Sequence[str] | None = None,
        action: Action = "flagged",
    ) -> None:
        """`reason` takes the score and the twin."""
        reasons = Described(np.arange(len(rows)), lambda i: reason(scores[i], twins and twins[i]))
        items = self.parts[split].names_of(rows)
        self.report.add(kind, action, split, items, reasons, scores=scores, rows=rows, twins=twins)
