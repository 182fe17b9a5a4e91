"""Flags the columns that give the label away, never vary, or differ between the splits."""

import json
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from datamodules.arrays.column import Column
from datamodules.arrays.derived import Results, derive
from datamodules.arrays.split_arrays import CATEGORIES, ONLY, SplitArrays
from datamodules.cache import Cache
from datamodules.loading.hashing import Permutation
from datamodules.loading.rows import Rows
from datamodules.preparing.report import Report

GIVES_AWAY, CONSTANT, SHIFTED = "gives the label away", "constant column", "shifted column"
MISSING_CODE = "missing-value code"

_SAMPLED_ROWS, _SAMPLED_VALUES = 2000, 1 << 21
_FEWEST_ROWS, _FEWEST_VALIDATION_ROWS = 40, 10
_LARGEST_ERROR = 0.02  # As a share of the error of a guess that knows nothing.
_SMALLEST_BASELINE_MISSES = 5


def flag_columns(
    train: tuple[SplitArrays, Rows],
    val: tuple[SplitArrays, Rows] | None,
    labels: Column | None,
    are_classes: bool,
    cache: Cache,
    report: Report,
) -> None:
    """`labels` are those of the training data, if a column must not give them away."""
    arrays, rows = train
    names = {ONLY: arrays.feature_names, CATEGORIES: arrays.schema and arrays.schema.categories}

    def find() -> Results:
        flags: list[tuple[str, str, str]] = []
        for key, column in arrays.inputs.items():
            drawn = _drawn(rows, column)
            sample = column.take_few(drawn).astype(np.float64)
            found = list(_constant(column, rows, sample))
            if labels is not None and len(drawn) >= _FEWEST_ROWS:
                found += _giving_away(sample, labels.take_few(drawn), are_classes)
            if val and len(val[1]) >= _FEWEST_VALIDATION_ROWS and len(drawn) >= _FEWEST_ROWS:
                held_out = val[0].inputs[key].take_few(_drawn(val[1], column))
                found += _shifted(sample, held_out.astype(np.float64), key == CATEGORIES)
            of_key: Any = names[key]
            flags += [(kind, of_key[at], reason) for kind, at, reason in found]
        yield {"json": np.frombuffer(json.dumps(flags).encode(), np.uint8)}

    columns = [*arrays.inputs.values(), *(val[0].inputs.values() if val else ())]
    if labels is not None:
        columns.append(labels)
    settings = {"rows": rows.digest(), "val": val and val[1].digest(), "classes": are_classes}
    flags = json.loads(
        derive(cache, "table-flags", columns, settings, find)["json"].checked().tobytes()
    )
    for kind in (GIVES_AWAY, CONSTANT, SHIFTED):
        own = [flag for flag in flags if flag[0] == kind]
        items = [f"column {name!r}" for _, name, _ in own]
        report.add(kind, "flagged", "train", items, [reason for *_, reason in own])
    codes = arrays.table.found["codes"] if arrays.table else {}
    reasons = [
        f"{code:g} lies far from its other values. If it means none, pass missing_values=[{code:g}]"
        for code in codes.values()
    ]
    report.add(MISSING_CODE, "flagged", "train", [f"column {name!r}" for name in codes], reasons)
    for name, reason in zip(codes, reasons, strict=True):
        report.warn(f"In column {name!r}, {reason}.")


def _drawn(rows: Rows, column: Column) -> np.ndarray:
    count = min(len(rows), _SAMPLED_ROWS, max(_SAMPLED_VALUES // column.row_shape[0], 1))
    return rows.take(Permutation(0, len(rows))(np.arange(count)))


def _constant(column: Column, rows: Rows, sample: np.ndarray) -> Iterator[tuple[str, int, str]]:
    """The sample names the candidates, and all rows confirm them."""
    lowest = np.fmin.reduce(sample)
    places = np.flatnonzero(lowest == np.fmax.reduce(sample))
    for chunk in rows.chunks(column.block_rows):
        if not len(places) or len(rows) == len(sample):
            break
        values = column.take(chunk)[:, places]
        places = places[((values == lowest[places]) | np.isnan(values)).all(0)]
    for at in places.tolist() if len(rows) > 1 else ():
        yield CONSTANT, at, "it has one value in all training rows"


def _giving_away(
    sample: np.ndarray, labels: np.ndarray, are_classes: bool
) -> Iterator[tuple[str, int, str]]:
    """Each row's label is guessed from the row with the next higher value in one column."""
    if are_classes:
        baseline = len(labels) - np.unique(labels, return_counts=True)[1].max()
    else:
        labels = np.sort(labels).searchsorted(labels) / len(labels)  # Outliers do not sway ranks.
        baseline = 2 * len(labels) * labels.var()
    if baseline < _SMALLEST_BASELINE_MISSES:
        return
    for at, values in enumerate(sample.T):
        ordered = labels[np.argsort(values, kind="stable")]
        if are_classes:
            # Neighbours must differ where one class ends and the next begins.
            classes = len(np.unique(labels))
            error = np.count_nonzero(ordered[1:] != ordered[:-1]) - (classes - 1)
            is_same_value = np.diff(np.sort(values)) == 0
            within_values = np.count_nonzero((ordered[1:] != ordered[:-1]) & is_same_value)
            if is_same_value.mean() > 0.9:
                error = within_values
            is_telling = 4 * classes <= len(labels)
        else:
            error, is_telling = np.square(np.diff(ordered)).sum(), True
        if is_telling and error <= _LARGEST_ERROR * baseline:
            yield (
                GIVES_AWAY,
                at,
                "it tells the label by itself. Ignore it, unless it is known first",
            )


def _shifted(
    sample: np.ndarray, held_out: np.ndarray, are_categories: bool
) -> Iterator[tuple[str, int, str]]:
    columns: Sequence[tuple[np.ndarray, np.ndarray]] = list(zip(sample.T, held_out.T, strict=True))
    for at, (trained, validated) in enumerate(columns):
        trained, validated = trained[np.isfinite(trained)], validated[np.isfinite(validated)]
        if not len(trained) or len(validated) < _FEWEST_VALIDATION_ROWS:
            continue
        if are_categories:
            has_few = len(np.unique(trained)) <= len(trained) / 10
            share = np.isin(validated, trained, invert=True).mean() if has_few else 0
            reason = "are rare or unseen in training"
        else:
            low, high = np.quantile(trained, [0.005, 0.995])
            share = ((validated < low) | (validated > high)).mean()
            reason = f"lie outside {low:.4g} to {high:.4g}, where 99% of training's do"
        if share > 0.5:
            yield SHIFTED, at, f"{share:.0%} of its validation values {reason}"
