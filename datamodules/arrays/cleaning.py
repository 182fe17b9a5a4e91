"""Finds the rows that a model cannot learn from, and the values that lose digits on their way."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from datamodules.arrays import targets
from datamodules.arrays.column import Column
from datamodules.arrays.derived import Results, derive
from datamodules.arrays.features import features_of
from datamodules.arrays.scaler import largest_in, within
from datamodules.arrays.source import CleanedArrays, Field
from datamodules.arrays.split_arrays import ONLY, SplitArrays
from datamodules.cache import digest
from datamodules.errors import DataError
from datamodules.loading.rows import Rows
from datamodules.loading.threads import map_on_cores
from datamodules.preparing.kind import Context
from datamodules.preparing.report import Described, Report
from datamodules.preparing.split_data import Numbered, Selection, SplitData
from datamodules.targets.forms import LabelForm

_FILL = "Set fill='mean' (or 'median', or a number), or name those features in ignore."
_MOST_NAMED_FEATURES = 20
_SAMPLED_ROWS = 512
_KEPT_SHARE_OF_VALUES = 0.9
_NO_ROWS = np.empty(0, np.int64)


def clean_rows(
    split: str, arrays: SplitArrays, form: LabelForm | None, reads_all: bool, context: Context
) -> SplitData[CleanedArrays]:
    """Numbers the labels, and leaves out the rows without a label or with a missing value.

    Unless it `reads_all` of the values, it only checks a sample of them for lost digits.
    """
    names, report = Numbered(split, len(arrays)), context.report
    labels, numbers, unlabelled = _labels(arrays, form, names, reads_all, context)
    _report_cells(arrays, names, report)
    # A table's rows are all predicted, with medians for what they lack.
    predicts_all = arrays.table is not None and "windows" not in context.metadata
    is_predicted = predicts_all and (split == "predict" or context.only_predicts)
    unusable = _NO_ROWS
    for key, feature in features_of(arrays, context.metadata).items():
        dtype = feature.narrowest_dtype(context.settings.classes.mixes_labels)
        columns = arrays.feature_names if key == ONLY else []
        cast = _Cast(feature.column, dtype, feature.limit, "out_dtype", columns)
        rows = cast.check(reads_all, context)
        new = rows[~np.isin(rows, np.concatenate([unlabelled, unusable]))]
        reasons = Described(new, cast.describe_fault)
        action: Any = "changed" if is_predicted or feature.fill is not None else "dropped"
        report.add("not finite", action, split, Selection(names, new), reasons, remedy=_FILL)
        if action == "dropped":
            unusable = np.concatenate([unusable, rows])
    if split == "train" and len(unusable):
        report.note(f"Rows with missing values are left out. To keep them: {_FILL}")
    to_predict = Rows(len(arrays)).without(_NO_ROWS if predicts_all else unusable)
    return SplitData(
        CleanedArrays(arrays, labels),
        Rows(len(arrays)).without(np.concatenate([unlabelled, unusable])),
        names,
        numbers,
        split_keys=targets.group_keys(arrays, context.settings.cache),
        folds=targets.fold_numbers_of(arrays),
        target_values=labels.column.take_few if labels and form and form.form == "values" else None,
        fingerprint=digest([column.fingerprint for column in arrays.columns()]),
        rows_to_predict=to_predict if len(unlabelled) or predicts_all else None,
    )


def _labels(
    arrays: SplitArrays, form: LabelForm | None, names: Numbered, reads_all: bool, context: Context
) -> tuple[Field | None, np.ndarray | None, np.ndarray]:
    """The labels' field, each row's class number, and the rows that have no label."""
    column, numbers = arrays.labels, None
    if column is None or form is None:
        return None, None, _NO_ROWS
    usual = np.int64 if form.is_numbered or form.form == "ids" else np.float32
    dtype = np.dtype(context.metadata["label_out_dtype"] or usual)
    if form.is_numbered:
        if _altered(np.arange(len(form.classes))[-2:], dtype).any():
            raise DataError(
                f"label_out_dtype is {dtype}, which cannot number {len(form.classes):,} classes. "
                "Leave it out."
            )
        reasons: str | Described = f"no label in {column.name}"
        shard, lost = targets.number_labels(arrays, form.classes, context.settings.cache)
        column, numbers = Column([shard]), shard.checked()
    else:
        cast = _Cast(column, dtype, largest_in(dtype), "label_out_dtype")
        lost = cast.check(reads_all, context)
        reasons = Described(lost, cast.describe_fault)
    items, remedy = Selection(names, lost), "Label them, or leave them out."
    context.report.add("unlabelled", "dropped", names.prefix, items, reasons, remedy=remedy)
    return Field(column, dtype), numbers, lost


def _report_cells(arrays: SplitArrays, names: Numbered, report: Report) -> None:
    """Cells that are no numbers are stored as NaN, so their rows are then dropped or filled."""
    cells = arrays.table.found["bad_cells"] if arrays.table else []
    reasons = Described(np.arange(len(cells)), partial(_bad_cell, next(arrays.columns()), cells))
    items = Selection(names, np.array([row for row, *_ in cells], np.int64))
    report.add("not a number", "noted", names.prefix, items, reasons)


def _bad_cell(column: Column, cells: list[Any], position: int) -> str:
    row, name, text = cells[position]
    return f"{text!r} in column {name!r} of {column.describe_row(row)}"


@dataclass(frozen=True)
class _Cast:
    """The conversion of a column to `dtype`.

    Attributes:
        limit: Values of a larger magnitude count as infinite.
        argument: The one that chooses `dtype`.
        names: That of each value in a row, if they are a table's columns.
    """

    column: Column
    dtype: np.dtype
    limit: float
    argument: str
    names: Sequence[str] = ()

    def check(self, reads_all: bool, context: Context) -> np.ndarray:
        """The rows that would not arrive as finite numbers. The report is told of lost digits."""
        column, dtype, cache = self.column, self.dtype, context.settings.cache
        if column.dtype.kind == "c" and dtype.kind != "c":
            raise DataError(
                f"{column.name} is complex, which {dtype} cannot hold. Leave {self.argument} out, "
                "or pass the real and imaginary parts."
            )
        is_exact = _is_exact(column.dtype, dtype)
        rows, suspects = _NO_ROWS, column.spread_rows(_SAMPLED_ROWS)
        # Whole numbers that are too long for float64 are so throughout, and are not worth a pass.
        if reads_all and (column.dtype.kind in "fc" or not (is_exact or dtype == np.float64)):
            settings = {"limit": self.limit, "dtype": dtype.name}
            scan = partial(_scan, column, dtype, self.limit)
            found = derive(cache, "array-scan", [column], settings, scan)
            rows = found["rows"].checked()
            firsts = np.unique(found["altered_features"].checked(), return_index=True)[1]
            suspects = np.union1d(suspects, found["altered_rows"].checked()[firsts[:_SAMPLED_ROWS]])
        if not is_exact:
            self._report_lost_digits(suspects, context.report)
        return rows

    def describe_fault(self, row: int) -> str:
        values = self.column.take_few(np.array([row])).reshape(-1)
        position = int(within(values, self.limit).argmin())
        value, where = values[position], self._describe_place(row, position)
        if np.isfinite(value):
            return f"{value:g} in {where}, too large for its output type"
        return f"{'NaN' if np.isnan(value) else 'infinity'} in {where}"

    def _describe_place(self, row: int, position: int) -> str:
        where = self.column.describe_row(row)
        return f"{self._feature_name(position)} of {where}" if self.column.row_shape else where

    def _feature_name(self, position: int) -> str:
        if self.names:
            return f"column {self.names[position]!r}"
        index = tuple(map(int, np.unravel_index(position, self.column.row_shape or 1)))
        return f"feature {index[0]}" if len(index) == 1 else f"position {index}"

    def _report_lost_digits(self, rows: np.ndarray, report: Report) -> None:
        """Notes what the cast does to these rows. Whole numbers that wrap around are an error."""
        column, dtype = self.column, self.dtype
        values = column.take_few(rows).reshape(len(rows), -1)
        marks = _altered(values, dtype)
        remedy = f"Pass {self.argument}={column.dtype.name!r} to keep them."
        if dtype.kind in "iu":
            is_outside = (values < np.iinfo(dtype).min) | (values > np.iinfo(dtype).max)
            for at, position in np.argwhere(marks & is_outside)[:1].tolist():
                where = self._describe_place(rows[at], position)
                raise DataError(
                    f"{values[at, position]} in {where} does not fit in {dtype}. {remedy}"
                )
        if values.dtype.kind == dtype.kind == "f":
            marks |= _merged(values, dtype)
        if not (positions := np.flatnonzero(marks.any(0)).tolist()):
            return
        if dtype == np.float64:
            remedy = "If they are ids, pass them as an array of their own, and do not normalise it."
        shown = ", ".join(map(self._feature_name, positions[:_MOST_NAMED_FEATURES]))
        more = " and more" if len(positions) > _MOST_NAMED_FEATURES else ""
        at = marks[:, positions[0]].argmax()
        example = values[at, positions[:1]]
        report.note(
            f"Digits are lost as {dtype} in {shown}{more}: {example.item()} in "
            f"{column.describe_row(rows[at])} arrives as {example.astype(dtype).item()}. {remedy}"
        )


def _scan(column: Column, dtype: np.dtype, limit: float) -> Results:
    """For each block: the rows that are not finite, and each feature's first altered row."""
    is_exact, harmless = _is_exact(column.dtype, dtype), limit
    if not is_exact and dtype.kind in "fc":
        harmless = min(harmless, _largest_exact_whole_number(dtype))

    def scan_block(numbered: tuple[int, np.ndarray]) -> dict[str, np.ndarray]:
        start, block = numbered
        found = dict.fromkeys(("rows", "altered_rows", "altered_features"), _NO_ROWS)
        if (is_exact or dtype.kind in "fc") and _all_within(block, harmless):
            return found
        is_finite = within(block, limit).reshape(len(block), -1)
        found["rows"] = start + np.flatnonzero(~is_finite.all(1))
        if not is_exact:
            marks = _altered(block, dtype).reshape(len(block), -1)
            features = np.flatnonzero(marks.any(0))[: _MOST_NAMED_FEATURES + 1]
            found["altered_rows"] = start + marks[:, features].argmax(0)
            found["altered_features"] = features
        return found

    return map_on_cores(scan_block, column.blocks())


def _all_within(values: np.ndarray, limit: float) -> bool:
    """The extremes of real numbers tell, without a copy. A NaN among the values is one of them."""
    is_real = values.dtype.kind in "iuf" and values.itemsize > 2
    return bool(within(np.array([values.min(), values.max()]) if is_real else values, limit).all())


def _is_exact(stored: np.dtype, dtype: np.dtype) -> bool:
    """Whether `dtype` holds every value of `stored`. NumPy deems int64 safe in float64."""
    if stored.kind in "iu" and dtype.kind in "fc":
        return 8 * stored.itemsize <= np.finfo(dtype).nmant + 1
    return np.can_cast(stored, dtype)


def _altered(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Marks the finite values that the cast changes, apart from rounding a float's decimals."""
    with np.errstate(invalid="ignore", over="ignore"):
        cast = values.astype(dtype)
        if dtype.kind not in "fc":
            return (cast != values) & np.isfinite(values)
        is_large = np.abs(values) > _largest_exact_whole_number(dtype)
        back = cast if values.dtype.kind == "c" else cast.real.astype(values.dtype)
        return is_large & np.isfinite(cast) & (back != values)


def _merged(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Marks rounded values that then no longer differ, as close coordinates or times may not."""
    ordered = np.sort(values, axis=0)
    with np.errstate(over="ignore"):
        cast, rounded = ordered.astype(dtype), values.astype(dtype)
    before, after = ((some[1:] > some[:-1]).sum(0) for some in (ordered, cast))
    merges = (after < _KEPT_SHARE_OF_VALUES * before) & (before - after > 1)
    return merges & (rounded != values) & np.isfinite(rounded)


def _largest_exact_whole_number(dtype: np.dtype) -> float:
    return 2.0 ** (np.finfo(dtype).nmant + 1)
