"""Opens what was given for each split as a table."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from datamodules.arrays import inputs
from datamodules.arrays.column import Column
from datamodules.arrays.files import RawFormat
from datamodules.arrays.shard import Shard
from datamodules.arrays.table import (
    ONLY,
    Table,
    refuse_other_labels,
    refuse_other_shapes,
    refuse_unusable,
)
from datamodules.cache import Cache
from datamodules.errors import DataError, MissingFileError


class TableOpener:
    """Opens each split's `(data, labels)`. `shape` and `dtype` may be dicts by key."""

    def __init__(
        self,
        cache: Cache,
        given: Mapping[str, tuple[Any, Any]],
        group_by: Any,
        shape: Any,
        dtype: Any,
        label_dtype: Any,
    ) -> None:
        self.cache, self.shape, self.dtype, self.label_dtype = cache, shape, dtype, label_dtype
        self.group_by = inputs.checked(group_by, may_be_key=True)
        self.given, self._columns_by_key = {}, dict[str, list[str]]()
        for split, (data, labels) in given.items():
            if data is not None or split == "train":
                self.given[split] = inputs.checked(data), inputs.checked(labels, may_be_key=True)
            elif labels is not None:
                raise DataError(f"{split}_labels was given without {split}.")
        self.raw_format()

    def open_all(
        self,
        feature_names: Sequence[str],
        row_shapes: Mapping[str, list[int]] | None,
        not_inputs: Collection[str],
    ) -> dict[str, Table]:
        """The arguments are those of a checkpoint, if one is loaded."""
        train = self.open(
            "data", *self.given["train"], self.group_by, feature_names, (None, None), not_inputs
        )
        refuse_other_shapes("data", train, row_shapes or train.row_shapes, "the checkpoint")
        tables = {"train": train}
        for split in [*self.given][1:]:
            table = self.open(
                split, *self.given[split], None, train.feature_names, train.side_names, not_inputs
            )
            refuse_other_shapes(split, table, train.row_shapes, "the training data")
            refuse_other_labels(split, table.labels, train.labels)
            unused = {"groups": None} | ({"labels": None} if split == "predict" else {})
            tables[split] = replace(table, **unused)  # type: ignore[arg-type]
        return tables

    def raw_format(self, key: str = ONLY) -> RawFormat:
        return RawFormat.parse(inputs.for_key(self.shape, key), inputs.for_key(self.dtype, key))

    def open(
        self,
        name: str,
        data: Any,
        labels: Any = None,
        group_by: Any = None,
        feature_names: Sequence[str] = (),
        side_names: tuple[Any, Any] = (None, None),
        not_inputs: Collection[str] = (),
    ) -> Table:
        """Open `data`, with labels and groups that are arrays or name one of its columns.

        Args:
            name: The argument that held `data`.
            feature_names: The columns to take from a DataFrame, in order. By default all others.
            side_names: Columns to take as labels and groups, if they exist and none are given.
            not_inputs: Columns that are no inputs, even if nothing else takes them.
        """
        named = self._named(name, data)
        labels, group_by = (
            usual if given is None and _is_key(usual, named) else given
            for given, usual in zip((labels, group_by), side_names, strict=True)
        )
        is_dict = isinstance(data, Mapping)
        label_key = labels if is_dict and _is_key(labels, named) else None
        labels_name = f"{name}_labels".removeprefix("data_")
        table = Table(
            {},
            self._side_column(labels_name, labels, named, self.label_dtype),
            self._side_column("group_by", group_by, named, None),
            label_key,
        )
        label_name, group_name = (
            key if _is_key(key, named) else None for key in (labels, group_by)
        )
        table.side_names = label_name, group_name
        if table.labels and table.labels.dtype.kind == "f" and not table.labels.row_shape:
            given = labels if label_name is None else (data if is_dict else named)[label_name]
            table.labels_have_gaps = inputs.holds_whole_numbers(given)
        left_out = [key for key in (*table.side_names, *not_inputs) if key in named]
        if is_dict and _is_key(group_by, named) and named[group_by].dtype.kind not in "US":
            left_out.remove(group_by)
        rest = {key: column for key, column in named.items() if key not in left_out}
        if not rest:
            raise DataError(f"{name} holds nothing besides {left_out}.")
        if inputs.is_frame(data):
            table.feature_names = list(feature_names or map(str, rest))
            rest = {ONLY: _matrix(name, rest, table.feature_names)}
        table.inputs = {ONLY: rest.popitem()[1]} if len(rest) == 1 and not is_dict else rest
        refuse_unusable(table)
        return table

    def _named(self, name: str, data: Any) -> dict[Any, Any]:
        if inputs.is_frame(data):
            frame = data if hasattr(data, "iloc") else data.to_pandas()
            if frame.columns.has_duplicates:
                raise DataError(f"{name} has two columns of one name. Rename or drop one.")
            return dict(frame.items())
        if isinstance(data, Mapping):
            return {key: self._entry(f"{name}[{key!r}]", key, data[key]) for key in data}
        found = inputs.open_columns(data, name, self._format_of(name, ONLY), self.cache)
        return found if isinstance(found, dict) else {ONLY: found}

    def _entry(self, name: str, key: str, given: Any) -> Column:
        if not isinstance(key, str) or not key:
            raise DataError(f"The key of {name} must be a name.")
        if inputs.is_frame(given):
            table = self.open(name, given, feature_names=self._columns_by_key.get(key, ()))
            self._columns_by_key[key] = table.feature_names
            return table.inputs[ONLY]
        described = isinstance(self.shape, Mapping) or _is_raw(given)
        raw = self._format_of(name, key) if described else RawFormat()
        return inputs.open_column(given, name, raw, self.cache)

    def _format_of(self, name: str, key: str) -> RawFormat:
        """The row count in `shape` is that of the main data alone."""
        raw = self.raw_format(key)
        if raw.shape is None or name.startswith("data"):
            return raw
        return RawFormat((-1, *raw.shape[1:]), raw.dtype)

    def _side_column(self, name: str, given: Any, named: dict[Any, Any], dtype: Any) -> Any:
        if given is None:
            return None
        if _is_key(given, named):
            if isinstance(named[given], Column):
                return named[given]
            given, name = named[given], f"the column {given!r}"
        elif inputs.is_frame(given):
            given = given.to_numpy()
        elif _are_keys(given, named):
            raise DataError(
                f"{name} lists the columns {given}, but can name only one. For several, pass "
                "them as an array or DataFrame, and drop them from the data."
            )
        raw = RawFormat.parse(-1, dtype) if dtype is not None and _is_raw(given) else RawFormat()
        try:
            return inputs.open_column(given, name, raw, self.cache)
        except MissingFileError:
            if ONLY in named:
                raise
            raise MissingFileError(
                f"{name} is {given!r}, which is neither a file nor one of {list(named)[:30]}."
            ) from None


def _is_key(given: Any, named: Mapping[Any, Any]) -> bool:
    return isinstance(given, str | int) and given != ONLY and given in named


def _are_keys(given: Any, named: Mapping[Any, Any]) -> bool:
    are_names = isinstance(given, list) and all(isinstance(v, str) and v in named for v in given)
    return are_names and 0 < len(given) == len(set(given))


def _is_raw(given: Any) -> bool:
    first = given[0] if isinstance(given, list | tuple) and given else given
    return inputs.is_path(first) and ".np" not in str(first)[-4:] and ".npz:" not in str(first)


def _matrix(name: str, series: Mapping[Any, Any], wanted: Sequence[str]) -> Column:
    """A DataFrame's columns side by side, row after row in memory."""
    by_name = {str(key): values for key, values in series.items()}
    if missing := [key for key in wanted if key not in by_name]:
        raise DataError(f"{name} lacks the columns {missing}, which the training data has.")
    arrays = {key: inputs.as_array(by_name[key], f"The column {key!r}") for key in wanted}
    if others := [key for key, array in arrays.items() if array.dtype.kind not in "biuf"]:
        raise DataError(
            f"The columns {others} of {name} are not numbers. Name one as labels or group_by, "
            "encode it (see pandas.get_dummies), or drop it."
        )
    dtype = np.result_type(*{array.dtype for array in arrays.values()})
    matrix = np.empty((len(arrays[wanted[0]]), len(wanted)), dtype)
    return Column([Shard(np.stack(list(arrays.values()), axis=1, out=matrix), name)])
