"""Flags the faults that an image has by itself, from the scores in the cache."""

import math
from collections.abc import Collection, Mapping
from functools import partial

import numpy as np

from datamodules.images.quality.layout import BLANK, PIXEL_KINDS
from datamodules.preparing.report import Action, Described, Report, Scores, kind_title
from datamodules.preparing.split_data import Splits

AMPLE_SIDE = 224
# A trait that most of so many images have is the nature of the set, and no fault.
_FEWEST_TO_COMPARE = 20
_TRAITS = ("blurry", "noisy", "overexposed", "dark", "odd_aspect_ratio")

_REASONS = {
    "low_resolution": "{width} x {height}, where most are at least {score:.1f} times as large",
    "blurry": "even its sharpest edges are soft: it scores {score:.2f}",
    "noisy": "even its calmest parts are grainy: it scores {score:.1f}",
    "overexposed": "it is clipped or washed out: it scores {score:.2f}",
    "dark": "its highlights are {score:.0%} below white",
    "blank": "it is nearly one flat colour",
    "odd_aspect_ratio": "{width} x {height}, or {score:.1f} to 1",
}


def flag_faults(
    parts: Splits,
    records: np.ndarray,
    side: int,
    thresholds: Mapping[str, float],
    report: Report,
    exact: Collection[str] = _TRAITS,
) -> np.ndarray:
    """Reports them. `side` is that of the model's input.

    The thresholds of the kinds in `exact` are never raised to suit the set.

    Returns:
        For each record, a number that is lowest for the fewest faults, then the most pixels.
    """
    main = next(iter(parts.values())).rows.array()
    measured = _Measured(records, main, side, thresholds["blank"])
    ranks = -measured.shapes.prod(1, np.int64)
    for kind in _REASONS:
        if (threshold := thresholds[kind]) == math.inf:
            continue
        if kind in _TRAITS and kind not in exact:
            threshold = _threshold_for_set(kind, measured.scores(kind, main), threshold, report)
        for split, part in parts.items():
            rows = part.rows.array()
            look_up = partial(measured.scores, kind, rows)
            report.scores.setdefault(kind, Scores(part.names_of(rows), look_up, threshold))
            bad = rows[look_up() >= threshold]
            bad = bad[np.argsort(-measured.scores(kind, bad), kind="stable")]
            ranks[bad] += 1 << 32
            # Passing issues.csv as `exclude` must not cost an image its prediction.
            action: Action = "noted" if split == "predict" else "flagged"
            reasons, scores = (
                Described(bad, partial(measured.reason, kind)),
                measured.scores(kind, bad),
            )
            report.add(kind, action, split, part.names_of(bad), reasons, scores=scores, rows=bad)
    return ranks


def _threshold_for_set(kind: str, scores: np.ndarray, for_photos: float, report: Report) -> float:
    """Where most images would be flagged, only those far worse than the others are."""
    if len(scores) < _FEWEST_TO_COMPARE or np.mean(scores >= for_photos) <= 0.5:
        return for_photos
    lower, upper = np.quantile(scores, [0.25, 0.75])
    threshold = float(upper + max(3 * (upper - lower), upper / 10))
    report.note(
        f"Most images would be flagged as {kind_title(kind)!r}, so that check starts at "
        f"{threshold:.3g} here. To flag them, pass thresholds={{{kind!r}: {for_photos:g}}}."
    )
    return threshold


class _Measured:
    """Reads scores from the cache's records. `main` are the rows of the main data."""

    def __init__(self, records: np.ndarray, main: np.ndarray, side: int, blank_from: float) -> None:
        self.shapes, self.from_pixels = records["original_shape"], records["measures"]["scores"]
        self.blank_from = blank_from
        # Small is relative: thumbnails among thumbnails are fine, as is a photo among posters.
        median = np.median(self._sides(main)) if len(main) else 0
        self.usual_side = min(median, max(side, AMPLE_SIDE))

    def scores(self, kind: str, rows: np.ndarray) -> np.ndarray:
        if kind == "low_resolution":
            return self.usual_side / self._sides(rows)
        if kind == "odd_aspect_ratio":
            shapes = self.shapes[rows].clip(1)
            return shapes.max(1) / shapes.min(1)
        scores = self.from_pixels[rows, PIXEL_KINDS.index(kind)]
        if kind == "blurry":
            scores[self.from_pixels[rows, BLANK] >= self.blank_from] = 0
        return scores

    def reason(self, kind: str, row: int) -> str:
        (height, width), (score,) = self.shapes[row], self.scores(kind, np.array([row]))
        return _REASONS[kind].format(score=score, height=height, width=width)

    def _sides(self, rows: np.ndarray) -> np.ndarray:
        return np.sqrt(self.shapes[rows].clip(1).prod(1, np.float64))
