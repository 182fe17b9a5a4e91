"""Opens what was given for each split, and sorts it into inputs, labels and groups."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from datamodules.arrays import inputs
from datamodules.arrays.cleaning import is_exact
from datamodules.arrays.column import Column
from datamodules.arrays.files import RawFormat, open_npz, split_member
from datamodules.arrays.shard import Shard
from datamodules.arrays.split_arrays import (
    ONLY,
    SplitArrays,
    refuse_other_labels,
    refuse_other_shapes,
    refuse_unusable,
)
from datamodules.arrays.table_opener import TableOpener, is_table
from datamodules.cache import Cache
from datamodules.cache.listings import Listed
from datamodules.common.names import splits_of_paths
from datamodules.common.plain_text import some
from datamodules.errors import DataError, MissingFileError
from datamodules.readers.origins import Origin
from datamodules.sources.files import File, absolute
from datamodules.sources.finding import is_address
from datamodules.sources.ledger import Ledger
from datamodules.tables.schema import Request, Schema, as_names, names_a_split_column

_MOST_NAMED_INPUTS = 100
_MOST_GROUP_COLUMNS = 8  # A longer list has a value for each row.


@dataclass(frozen=True)
class RawFormats:
    """The arguments that describe raw files. `shape` and `dtype` may be dicts by key."""

    shape: Any
    dtype: Any
    label_dtype: Any

    def __post_init__(self) -> None:
        for key in (ONLY, *self._keys):
            self.of(key)
        RawFormat.parse(None, self.label_dtype)

    def of(self, key: str, is_main: bool = True) -> RawFormat:
        """The row count in `shape` is that of the main data alone."""
        raw = RawFormat.parse(inputs.for_key(self.shape, key), inputs.for_key(self.dtype, key))
        return raw if is_main or raw.shape is None else RawFormat((-1, *raw.shape[1:]), raw.dtype)

    def refuse_unused(self, data: Any, train: SplitArrays) -> None:
        keys = list(data) if isinstance(data, Mapping) else []
        if unknown := [key for key in self._keys if key not in keys]:
            raise DataError(f"shape or dtype names {unknown}, but data is no dict with those keys.")
        if train.table and (self.shape, self.dtype) != (None, None):
            raise DataError(
                "shape and dtype describe raw files, but data is a table. See out_dtype."
            )
        asked = RawFormat.parse(None, self.label_dtype).dtype
        if asked is not None and train.labels and train.labels.dtype.name != asked.name:
            raise DataError(
                f"label_dtype is {asked}, but the labels are no raw file of that type. "
                "label_out_dtype chooses their type in the batches."
            )

    @property
    def _keys(self) -> list[str]:
        return [key for one in (self.shape, self.dtype) if isinstance(one, Mapping) for key in one]


@dataclass(frozen=True)
class Opened:
    """The arrays of each split.

    Attributes:
        ledger: What was taken for the inputs, and what was left unused.
        table_files: Those that tables were converted from.
    """

    splits: dict[str, SplitArrays]
    ledger: Ledger
    table_files: list[Origin]


class ArrayOpener:
    """Opens the splits once.

    Args:
        trained: The metadata of a checkpoint, whose columns and shapes the data must have.
        request: What the arguments ask of a table, apart from its labels and groups.
    """

    def __init__(
        self, formats: RawFormats, cache: Cache, trained: Mapping[str, Any], request: Request
    ) -> None:
        self._formats, self._cache, self._trained, self._request = formats, cache, trained, request
        self._ledger = Ledger(request.ignore)
        self._frame_columns: dict[str, list[Any]] = {}
        schema = None
        if "table" in trained:
            schema = Schema.from_state(trained["table"]["schema"])
        elif trained.get("feature_names"):  # An older checkpoint of a DataFrame of numbers.
            schema = Schema(dict.fromkeys(trained["feature_names"], 0))
        self._tables = TableOpener(cache, self._ledger, schema, bool(trained))

    def open(self, given: Mapping[str, tuple[Any, Any]], group_by: Any) -> Opened:
        """`given` has the data and the labels of each split, and "train" first."""
        data, labels = given["train"]
        if (
            schema := self._tables.schema
        ) and self._request.is_series:  # It cannot do without them.
            labels = schema.label if labels is None and schema.label in schema.numbers else labels
            group_by = schema.group or None if group_by is None else group_by
        splits = self._open("train", data, labels, group_by)
        train = splits["train"]
        self._formats.refuse_unused(data, train)
        for split, (data, labels) in list(given.items())[1:]:
            if split in splits:
                self._ledger.close([next(splits[split].columns()).name], "table", "data")
            splits[split] = self._open(split, data, labels, None, train)[split]
        for split, arrays in splits.items():
            self._fit_to_training_data(split, arrays, train)
        self._name_unused([column for arrays in splits.values() for column in arrays.columns()])
        return Opened(splits, self._ledger, self._tables.files)

    def _fit_to_training_data(self, split: str, arrays: SplitArrays, train: SplitArrays) -> None:
        column = arrays.inputs.get(ONLY)
        if self._request.is_series and column is not None and not column.row_shape:
            # A series of single values is one with one feature.
            arrays.inputs[ONLY] = Column([one.view(one.array[:, None]) for one in column.shards])
        refuse_unusable(arrays)
        if arrays is train:
            shapes = self._trained.get("row_shapes", train.row_shapes)
            refuse_other_shapes("data", train, shapes, "the checkpoint")
            return
        is_unlabelled = arrays.table and arrays.label_name and not arrays.table.found["has_labels"]
        if split == "predict" or (split == "test" and is_unlabelled):
            arrays.labels = None
        refuse_other_shapes(split, arrays, train.row_shapes, "the training data")
        refuse_other_labels(split, arrays.labels, train.labels)
        if self._request.is_series and train.groups and not arrays.groups:
            raise DataError(
                f"{split} does not say which series each row is in. Let group_by name a column "
                "that every split has."
            )

    def _open(
        self, split: str, data: Any, labels: Any, group_by: Any, train: SplitArrays | None = None
    ) -> dict[str, SplitArrays]:
        """Labels and groups are arrays, or name columns. By default those that `train` has."""
        name, labels_name = (split, f"{split}_labels") if train else ("data", "labels")
        label, groups = _key_in(labels), _keys_in(group_by)
        for argument, keys in ((labels_name, [label]), ("group_by", groups or ())):
            if both := [key for key in keys if key in self._ledger.ignore]:
                raise DataError(f"{argument} and ignore both name {both[0]!r}. Take it out of one.")
        if train:
            label = train.label_name if labels is None and split != "predict" else label
            groups = train.group_names
        if is_table(data, self._request.column_names is not None, self._cache.listings, split):
            by_name = groups if groups or group_by is None else []
            request = replace(self._request, label=label, group_by=by_name, is_main=not train)
            splits = self._tables.open(split, data, request)
        else:
            splits = {split: self._open_arrays(name, data, label, groups or [])}
        arrays = splits[split]
        if arrays.labels is None and labels is not None:
            arrays.labels = self._side_column(
                labels_name, labels, arrays, self._formats.label_dtype
            )
            are_floats = arrays.labels.dtype.kind == "f" and not arrays.labels.row_shape
            arrays.labels_have_gaps = are_floats and inputs.holds_whole_numbers(labels)
        if arrays.groups is None and group_by is not None:
            arrays.groups = self._side_column("group_by", group_by, arrays, None)
        return splits

    def _open_arrays(
        self, name: str, data: Any, label: str | None, groups: list[str]
    ) -> SplitArrays:
        is_dict, is_main = isinstance(data, Mapping), name == "data"
        if is_dict:
            entries = self._ledger.open(data).items()
            named = {key: self._dict_entry(name, key, given) for key, given in entries}
        else:
            raw = self._formats.of(ONLY, is_main)
            named = inputs.open_columns(data, name, raw, self._cache, self._ledger)
        label = label if label and label in named else None
        group = groups[0] if len(groups) == 1 and groups[0] in named.keys() - {ONLY} else None
        # The numbers that a dict's rows are grouped by stay in its batches.
        keeps_groups = is_dict and group and named[group].dtype.kind not in "US"
        rest = {k: one for k, one in named.items() if k != label and (k != group or keeps_groups)}
        unused = [key for key in rest if key in self._trained.get("not_inputs", ())]
        self._ledger.close(unused, "array", name)
        rest = {key: column for key, column in rest.items() if key not in unused}
        if not rest:
            raise DataError(f"{name} holds nothing besides {list(named)}.")
        if is_main and ONLY not in rest:
            if not self._trained:
                _refuse_split_arrays(name, {k: one for k, one in rest.items() if k != group})
            self._ledger.note_choice("the inputs", some(rest, _MOST_NAMED_INPUTS), "ignore")
        labels = named[label] if label else None
        are_floats = labels is not None and labels.dtype.kind == "f" and not labels.row_shape
        return SplitArrays(
            {ONLY: rest.popitem()[1]} if len(rest) == 1 and not is_dict else rest,
            labels,
            named[group] if group else None,
            label_key=label if is_dict else None,
            label_name=label,
            group_names=[group] if group else [],
            labels_have_gaps=are_floats and is_dict and inputs.holds_whole_numbers(data[label]),
            keys=list(named),
        )

    def _dict_entry(self, argument: str, key: str, given: Any) -> Column:
        name = f"{argument}[{key!r}]"
        if not isinstance(key, str) or not key:
            raise DataError(f"The key of {name} must be a name.")
        if inputs.is_frame(given):
            frame = given if hasattr(given, "iloc") else given.to_pandas()
            kept = self._ledger.open({str(column): column for column in frame.columns})
            wanted = self._frame_columns.setdefault(key, list(kept))
            self._ledger.close(kept.keys() - wanted, "column", name)
            if missing := [column for column in wanted if column not in kept]:
                raise DataError(f"{name} lacks the columns {missing}, which the training data has.")
            return _side_by_side({column: frame[kept[column]] for column in wanted}, name)
        is_described = isinstance(self._formats.shape, Mapping) or _is_raw(given)
        raw = self._formats.of(key, argument == "data") if is_described else RawFormat()
        return inputs.open_column(given, name, raw, self._cache, self._ledger)

    def _side_column(self, name: str, given: Any, arrays: SplitArrays, dtype: Any) -> Column:
        """Labels or groups that are not among the data's own columns."""
        keys = arrays.table.columns if arrays.table else [key for key in arrays.keys if key]
        if isinstance(given, list) and (listed := _keys_in(given)) and set(listed) <= set(keys):
            raise DataError(
                f"{name} lists {given}, but can name only one. For several, pass them as an array "
                "or DataFrame, and leave them out of the data."
            )
        raw = RawFormat.parse(-1, dtype) if dtype is not None and _is_raw(given) else RawFormat()
        try:
            if isinstance(given, int):
                raise MissingFileError(f"{name} is {given}, but the data has no columns.")
            values = given.to_numpy() if inputs.is_frame(given) else given
            return inputs.open_column(values, name, raw, self._cache, self._ledger)
        except MissingFileError:
            if not keys:
                raise
            advice = " If the table has no header, pass column_names=." if arrays.table else ""
            raise MissingFileError(
                f"{name} is {given!r}, which is neither a file nor one of {keys[:30]}.{advice}"
            ) from None

    def _name_unused(self, columns: Collection[Column]) -> None:
        """The empty shards, and the arrays of .npz files that none of the columns reads."""
        members: dict[str, set[str | None]] = {}
        for column in columns:
            self._ledger.close(column.empty_shards, "empty shard", column.name)
            for shard in (shard for shard in column.shards if shard.file is not None):
                path, member = split_member(re.sub(r"\['.*'\]$", "", shard.name))  # Less its field.
                members.setdefault(absolute(path), set()).add(member)
        partly_read = [path for path, used in members.items() if None not in used]

        def look() -> Listed:
            unused = []
            for path in partly_read:
                with open_npz(File(path)) as archive:
                    held = [name.removesuffix(".npy") for name in archive.namelist()]
                unused += [[name, path] for name in held if name not in members[path]]
            return Listed(unused)

        if partly_read:
            for name, path in self._cache.listings.listed("unused arrays", None, look).details:
                self._ledger.close(self._ledger.open({name: None}), "array", path)


def _key_in(given: Any) -> str | None:
    """The argument as the name of a column or key, if it can be one."""
    return str(given) if isinstance(given, str | int) else None


def _keys_in(given: Any) -> list[str] | None:
    """Likewise for an argument that may list several, rather than give files or values."""
    listed: Sequence[Any] = given if isinstance(given, list | tuple) else [given]
    are_names = isinstance(given, int) or all(
        isinstance(one, str) and not inputs.names_files(one) for one in listed
    )
    is_short = are_names and len(set(listed)) == len(listed) <= _MOST_GROUP_COLUMNS
    return as_names(given) if is_short else None


def _is_raw(given: Any) -> bool:
    first = given[0] if isinstance(given, list | tuple) and given else given
    return is_address(first) and ".np" not in str(first)[-4:] and ".npz:" not in str(first)


def _side_by_side(series: Mapping[str, Any], name: str) -> Column:
    arrays = {key: inputs.as_array(values, f"The column {key!r}") for key, values in series.items()}
    if others := [
        k for k, array in arrays.items() if array.dtype.kind not in "biuf" or array.ndim > 1
    ]:
        raise DataError(
            f"The columns {others} of {name} are not numbers. Encode them (see "
            "pandas.get_dummies), or name them in ignore."
        )
    dtype = np.result_type(*{array.dtype for array in arrays.values()})
    for key, array in arrays.items():
        if not is_exact(array.dtype, dtype):
            inputs.refuse_rounding(array, f"The column {key!r} of {name}")
    return Column(
        [Shard(np.ascontiguousarray(np.stack(list(arrays.values()), 1, dtype=dtype)), name)]
    )


def _refuse_split_arrays(name: str, columns: Mapping[str, Column]) -> None:
    """An array that says which split a row is in must not be fed to the model."""
    for key, column in columns.items():
        if names_a_split_column(key) and not column.row_shape:
            raise DataError(
                f"The array {key!r} of {name} says which split each row is in, but would be fed "
                f"to the model. Pass those rows as val and test, or leave it out with "
                f"ignore={[key]}. If it is a feature, rename it."
            )
    by_split = dict(zip(splits_of_paths(list(columns)), columns, strict=True))
    if "train" in by_split and by_split.keys() & {"val", "test"}:
        raise DataError(
            f"{name} holds arrays of several splits, such as {some(columns)}. Name each, as in "
            f"data='file.npz:{by_split['train']}', with labels, val, test and test_labels."
        )
