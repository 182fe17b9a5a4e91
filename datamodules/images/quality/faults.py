"""Flags the faults that an image has by itself, from the scores in the cache."""

import math
from collections.abc import Collection, Mapping
from functools import partial

import numpy as np

from datamodules.images.quality.layout import PIXEL_KINDS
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
    shapes = records["original_shape"]
    thresholds, main = dict(thresholds), next(iter(parts.values())).rows.array()
    scores = _scores(records, main, side, thresholds)
    for kind in _TRAITS:
        if kind not in exact:
            thresholds[kind] = _threshold_for_set(
                kind, scores[kind][main], thresholds[kind], report
            )
    counts = np.zeros(len(records), np.int64)
    for split, part in parts.items():
        rows = part.rows.array()
        # Passing issues.csv as `exclude` must not cost an image its prediction.
        action: Action = "noted" if split == "predict" else "flagged"
        for kind, values in scores.items():
            if (threshold := thresholds[kind]) == math.inf:
                continue
            own = values[rows]
            report.scores.setdefault(kind, Scores(part.names_of(rows), own, threshold))
            bad = rows[own >= threshold]
            bad = bad[np.argsort(-values[bad], kind="stable")]
            counts[bad] += 1
            reasons = Described(bad, partial(_reason, kind, values, shapes))
            names = part.names_of(bad)
            report.add(kind, action, split, names, reasons, scores=values[bad], rows=bad)
    return (counts << 32) - shapes.prod(1, np.int64)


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


def _scores(
    records: np.ndarray, main: np.ndarray, side: int, thresholds: Mapping[str, float]
) -> dict[str, np.ndarray]:
    heights, widths = np.maximum(records["original_shape"], 1).T.astype(np.float64)
    sides = np.sqrt(heights * widths)
    # Small is relative: a set of thumbnails is as it should be, and so is a photo among posters.
    usual = min(np.median(sides[main]) if len(main) else 0, max(side, AMPLE_SIDE))
    from_pixels = dict(zip(PIXEL_KINDS, records["measures"]["scores"].T.copy(), strict=True))
    from_pixels["blurry"][from_pixels["blank"] >= thresholds["blank"]] = 0
    return {
        "low_resolution": usual / sides,
        **from_pixels,
        "odd_aspect_ratio": np.maximum(heights / widths, widths / heights),
    }


def _reason(kind: str, scores: np.ndarray, shapes: np.ndarray, row: int) -> str:
    height, width = shapes[row]
    return _REASONS[kind].format(score=scores[row], height=height, width=width)
