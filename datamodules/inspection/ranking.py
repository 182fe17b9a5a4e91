"""Where a flagged item stands among all that a check has scored."""

from collections.abc import Sequence

import numpy as np

from datamodules.inspection.figures import number
from datamodules.preparing.report import Finding, Scores


class Ranking:
    """The scores of one kind of issue. Rank 1 is the worst, and equal scores share a rank.

    Args:
        findings: Those of this kind that have scores.
        scores: Those of all of the main data, if the check keeps them. Otherwise the flagged
            items are ranked among themselves.

    Attributes:
        threshold: The score from which items are flagged, if it is known.
    """

    def __init__(self, findings: Sequence[Finding], scores: Scores | None) -> None:
        self._scores = scores
        self.threshold = None if scores is None else float(scores.threshold)
        values = [scores.values] if scores else [np.asarray(f.scores) for f in findings]
        joined = np.concatenate(values, dtype=np.float64)
        self._ascending = np.sort(joined[~np.isnan(joined)])

    @property
    def is_graded(self) -> bool:
        """Whether the scores say more than yes and no."""
        values = self._ascending
        return bool(len(values) and values[0] != values[-1] and not np.isin(values, (0, 1)).all())

    def ranks(self, scores: Sequence[float] | np.ndarray) -> np.ndarray:
        return 1 + len(self._ascending) - self._ascending.searchsorted(scores, side="right")

    def place(self, score: float) -> str:
        return f"rank {self.ranks([score])[0]:,} of {len(self._ascending):,}, score {number(score)}"

    def nearest_unflagged(self, kind: str, count: int) -> Finding | None:
        """The items just below the threshold, the worst first. A score of 0 is no near miss."""
        if self._scores is None:
            return None
        items, values = self._scores.items, self._scores.values
        below = np.flatnonzero((values < self._scores.threshold) & (values != 0))
        nearest = below[np.argsort(-values[below], kind="stable")[:count]]
        return Finding(kind, "noted", "train", items, "", values).only(nearest)
