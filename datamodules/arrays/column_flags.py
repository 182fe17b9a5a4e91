"""Flags the columns that give the label away, never vary, or differ between the splits."""

from collections.abc import Iterator

import numpy as np

from datamodules.arrays.column import Column
from datamodules.arrays.derived import derive_json
from datamodules.arrays.split_arrays import CATEGORIES, ONLY
from datamodules.arrays.windows import rows_read_by
from datamodules.loading.hashing import Permutation
from datamodules.loading.rows import Rows
from datamodules.preparing.kind import Prepared

GIVES_AWAY, CONSTANT, SHIFTED = "gives the label away", "constant column", "shifted column"
MISSING_CODE = "missing-value code"

_SAMPLED_ROWS, _SAMPLED_VALUES = 2000, 1 << 21
_FEWEST_ROWS, _FEWEST_VALIDATION_ROWS = 40, 10
_LARGEST_ERROR = 0.02  # As a share of the error of a guess that knows nothing.
_SMALLEST_BASELINE_MISSES = 5


def flag_columns(prepared: Prepared) -> None:
    """Adds the flags to the report. The training data is a table."""
    train, val, report = prepared.splits["train"], prepared.splits.get("val"), prepared.report
    arrays, rows = train.data.arrays, rows_read_by(train)
    val_inputs, val_rows = (val.data.arrays.inputs, rows_read_by(val)) if val else ({}, Rows(0))
    names = {ONLY: arrays.feature_names, CATEGORIES: arrays.schema.categories}
    # The past of a series may well tell its future.
    field = None if "windows" in prepared.metadata else train.data.labels
    labels = [field.column] if field and not field.column.row_shape else []
    are_classes = prepared.metadata["label_form"] == "classes"

    def find() -> list[tuple[str, str, str]]:
        flags = []
        for key, column in arrays.inputs.items():
            drawn = _drawn(rows, column)
            sample = column.take_few(drawn).astype(np.float64)
            found = list(_constant(column, rows, sample))
            if labels and len(drawn) >= _FEWEST_ROWS:
                found += _giving_away(sample, labels[0].take_few(drawn), are_classes)
            if len(val_rows) >= _FEWEST_VALIDATION_ROWS and len(drawn) >= _FEWEST_ROWS:
                held_out = val_inputs[key].take_few(_drawn(val_rows, column))
                found += _shifted(sample, held_out.astype(np.float64), key == CATEGORIES)
            flags += [(kind, names[key][at], reason) for kind, at, reason in found]
        return flags

    columns = [*arrays.inputs.values(), *val_inputs.values(), *labels]
    settings = {"rows": rows.digest(), "val": val and val_rows.digest(), "classes": are_classes}
    flags = derive_json(prepared.settings.cache, "table-flags", columns, settings, find)
    for name, code in arrays.table.found["codes"].items():
        advice = f"If it means none, pass missing_values=[{code:g}]"
        reason = f"{code:g} lies far from its other values. {advice}"
        report.warn(f"In column {name!r}, {reason}.")
        flags.append((MISSING_CODE, name, reason))
    for kind in (GIVES_AWAY, CONSTANT, SHIFTED, MISSING_CODE):
        own = {f"column {name!r}": reason for one, name, reason in flags if one == kind}
        report.add(kind, "flagged", "train", list(own), list(own.values()))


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
    classes = len(np.unique(labels)) if are_classes else 0
    if baseline < _SMALLEST_BASELINE_MISSES or 4 * classes > len(labels):
        return
    for at, values in enumerate(sample.T):
        order = np.argsort(values, kind="stable")
        steps, is_same_value = np.diff(labels[order].astype(float)), np.diff(values[order]) == 0
        if not are_classes:
            error = np.square(steps).sum()
        elif is_same_value.mean() > 0.9:
            error = np.count_nonzero(steps[is_same_value])
        else:  # Neighbours must differ where one class ends and the next begins.
            error = np.count_nonzero(steps) - (classes - 1)
        if error <= _LARGEST_ERROR * baseline:
            yield (
                GIVES_AWAY,
                at,
                "it tells the label by itself. Ignore it, unless it is known first",
            )


def _shifted(
    sample: np.ndarray, held_out: np.ndarray, are_categories: bool
) -> Iterator[tuple[str, int, str]]:
    for at, (trained, validated) in enumerate(zip(sample.T, held_out.T, strict=True)):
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
