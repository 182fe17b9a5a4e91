"""The user's own rules and models as checks."""

import math
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch

from datamodules.cache import Cache, Draft
from datamodules.common import checks as argument_checks
from datamodules.common.names import column_key
from datamodules.common.plain_text import printable
from datamodules.errors import DataError
from datamodules.loading import global_random
from datamodules.preparing.report import Described, Report, Scores
from datamodules.preparing.selection import Check
from datamodules.preparing.split_data import SplitData
from datamodules.preparing.viewer import Viewer

# Scores that lie this many interquartile ranges above the third quartile are Tukey's "far out".
_FAR_OUT = 3


class Sample:
    """What a scorer is given. Nothing is read until it is asked for."""

    def __init__(self, viewer: Viewer, part: SplitData[Any], row: int) -> None:
        self._viewer, self._part, self._row = viewer, part, row

    @property
    def item(self) -> str:
        """Its name in the report: a path, "file:line" or "train/7"."""
        return self._part.names[self._row]

    @cached_property
    def data(self) -> Any:
        """A whole image as uint8 (height, width, channels); the text of a chat or document; a
        window of token ids; an array's row as stored, or a dict of them; a `Dataset`'s sample."""
        return self._viewer.data(self._part, self._row)

    @property
    def label(self) -> Any:
        """Its class by name, its target, or None."""
        return self._viewer.label(self._part, self._row)

    @cached_property
    def runs(self) -> list[tuple[str, bool]]:
        """Text in stretches, each with whether it has loss."""
        return self._viewer.runs(self._part, self._row)

    @property
    def reply(self) -> str:
        """The text that has loss: a chat's replies, each with its stop token."""
        return "\n".join(text for text, has_loss in self.runs if has_loss)


@dataclass(frozen=True)
class Scorer:
    """A rule or model that judges samples.

    Args:
        score: Takes a `Sample` and returns True for a bad one, or a number: higher is worse.
        threshold: Scores from here on are flagged. None flags those far above the rest.
        batch_size: If given, `score` takes a list of so many samples, and returns a score each.
        version: If given, the scores of images and text are cached until it or the data changes.
    """

    score: Callable
    threshold: float | None = 0.5
    batch_size: int | None = None
    version: str | None = None

    def __post_init__(self) -> None:
        if not callable(self.score):
            raise DataError(f"A scorer must be a function of a Sample, not {self.score!r}.")
        if self.threshold not in (None, math.inf):
            argument_checks.number("threshold", self.threshold, least=-np.inf)
        argument_checks.optional_whole_number("batch_size", self.batch_size)


def named_scorers(given: Any, taken: Collection[str]) -> dict[str, Scorer]:
    given = {} if given is None else given
    if not isinstance(given, Mapping) or not all(isinstance(name, str) and name for name in given):
        raise DataError("scorers must be a dict from names to functions, like {'tiny': is_tiny}.")
    spellings = [column_key(kind) for kind in (*taken, *given)]
    for name in given:
        if spellings.count(column_key(name)) > 1:
            raise DataError(f"scorers names {name!r}, which another check has. Rename it.")
    return {name: s if isinstance(s, Scorer) else Scorer(s) for name, s in given.items()}


def checks(
    scorers: Mapping[str, Scorer], viewer: Viewer, cache: Cache, report: Report
) -> list[Check]:
    """A check for each scorer, over the viewer's items."""
    return [
        Check((name,), partial(_flag, name, scorer, viewer, cache, report))
        for name, scorer in scorers.items()
    ]


def _flag(name: str, scorer: Scorer, viewer: Viewer, cache: Cache, report: Report) -> None:
    parts, threshold = viewer.items, scorer.threshold
    # All splits are scored before any is reported, so a scorer that fails leaves no trace.
    scored = {
        split: _cached_scores(cache, viewer, name, scorer, split, part)
        for split, part in parts.items()
        if split != "predict"
    }
    for split, scores in scored.items():
        part, rows = parts[split], parts[split].rows.array()
        threshold = _far_out(scores) if threshold is None else threshold
        report.scores.setdefault(name, Scores(part.names_of(rows), scores, threshold))
        bad = np.flatnonzero(scores >= threshold)
        reasons: Any = Described(bad, partial(_reason, scores, threshold))
        reasons = "the rule applies" if np.isin(scores, (0, 1)).all() else reasons
        items = part.names_of(rows[bad])
        report.add(name, "flagged", split, items, reasons, scores=scores[bad], rows=rows[bad])


def _reason(scores: np.ndarray, threshold: float, position: int) -> str:
    return f"score {scores[position]:.3g}, threshold {threshold:.3g}"


def _far_out(scores: np.ndarray) -> float:
    if not len(known := scores[np.isfinite(scores)]):
        return np.inf
    low, high = np.percentile(known, [25, 75])
    return float(np.nextafter(high + _FAR_OUT * (high - low), np.inf))


def _cached_scores(
    cache: Cache, viewer: Viewer, name: str, scorer: Scorer, split: str, part: SplitData[Any]
) -> np.ndarray:
    rows, stamp = part.rows.array(), viewer.stamp(part)
    if scorer.version is None or stamp is None:
        return _scores(viewer, name, scorer, part, rows)

    def build(draft: Draft) -> dict[str, Any]:
        scores, is_new = np.empty(len(rows)), np.ones(len(rows), bool)
        if draft.previous and draft.previous.details["data"] == stamp:  # Only `exclude` changed.
            old_rows, old_scores = draft.previous.mapped("scores.npy").array
            is_new = ~np.isin(rows, old_rows)
            scores[~is_new] = old_scores[old_rows.searchsorted(rows[~is_new])]
        scores[is_new] = _scores(viewer, name, scorer, part, rows[is_new])
        np.save(draft.folder / "scores.npy", np.stack([rows, scores]))
        return {"data": stamp}

    settings = {"scorer": name, "version": scorer.version, "split": split}
    stamps = [stamp, part.rows.digest()]
    return cache.entry("scores", part.names[0], settings, stamps, build).mapped("scores.npy")[1]


def _scores(
    viewer: Viewer, name: str, scorer: Scorer, part: SplitData[Any], rows: np.ndarray
) -> np.ndarray:
    from tqdm.auto import tqdm

    scores, size = np.empty(len(rows)), scorer.batch_size or 1
    starts = tqdm(range(0, len(rows), size), f"Scoring {printable(name)}", delay=2, disable=None)
    # Seeded, so that every rank drops the same samples and training's random state is untouched.
    with torch.no_grad(), global_random.seeded(0):
        for start in starts:
            samples = [Sample(viewer, part, row) for row in rows[start : start + size].tolist()]
            try:
                result = scorer.score(samples) if scorer.batch_size else [scorer.score(samples[0])]
                values = _numbers(result, len(samples))
            except DataError:
                raise
            except Exception as error:
                where = f"the batch from {samples[0].item}" if size > 1 else samples[0].item
                cause = f"{type(error).__name__}: {error}"
                raise DataError(
                    printable(f"The scorer {name!r} failed on {where}. {cause}")
                ) from error
            scores[start : start + size] = values
    return scores


def _numbers(result: Any, count: int) -> list[float]:
    """None counts as 0, so that a rule may return what `re.search` does."""
    values = result.reshape(-1).tolist() if hasattr(result, "reshape") else list(result)
    if len(values) != count:
        raise ValueError(f"it returned {len(values)} scores for {count} samples")
    return [_number(value) for value in values]


def _number(value: Any) -> float:
    if value is None or isinstance(value, re.Match):
        return float(value is not None)
    if isinstance(value, str | list | tuple) or math.prod(getattr(value, "shape", ())) != 1:
        raise TypeError(f"it must return True, False or one number, not {value!r:.80}")
    return float(value.item() if hasattr(value, "item") else value)
