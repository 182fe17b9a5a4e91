"""Opens what was given for each split, and sorts it into inputs, labels and groups."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from datamodules.arrays import files, inputs
from datamodules.arrays.arguments import ArrayArguments
from datamodules.arrays.column import Column
from datamodules.arrays.files import RawFormat
from datamodules.arrays.split_arrays import ONLY, SplitArrays
from datamodules.cache import Cache
from datamodules.cache.listings import Listed, Listings
from datamodules.common.names import COLUMNS, find_columns, splits_of_paths
from datamodules.common.plain_text import some
from datamodules.errors import DataError, MissingFileError
from datamodules.preparing.split_columns import SplitArguments, SplitColumns
from datamodules.readers.json_rows import JSON_FORMATS
from datamodules.sources import hub
from datamodules.sources.files import File
from datamodules.sources.finding import find_files
from datamodules.sources.folders import without_wrapper
from datamodules.sources.ledger import Ledger
from datamodules.tables import store
from datamodules.tables.schema import Request, Schema, as_names

_MOST_NAMED_INPUTS = 100
_MOST_GROUP_COLUMNS = 8  # A longer list has a value for each row.


def given_splits(given: ArrayArguments) -> dict[str, tuple[Any, Any]]:
    """The data and the labels of each split, with "train" first."""
    splits = {
        "train": (given.data, given.labels),
        "val": (given.val, given.val_labels),
        "test": (given.test, given.test_labels),
        "predict": (given.predict, None),
    }
    return {
        split: pair for split, pair in splits.items() if split == "train" or pair[0] is not None
    }


def is_table(given: Any, has_column_names: bool, listings: Listings, split: str) -> bool:
    """Whether it is a table in memory, or names table files. A folder with arrays does not."""
    if (address := store.first_address(given)) is None:
        return hub.is_frame(given) or hub.is_dataset(given)
    place = File.at(address)
    if files.split_member(place.path)[0].lower().endswith((".npy", ".npz")):
        return False
    if has_column_names or place.format in (*store.FORMATS, *JSON_FORMATS):
        return True
    if place.suffix in files.SUFFIXES:
        return False
    return listings.listed("is a table", split, lambda: Listed(_holds_tables(place))).details


def _holds_tables(place: File) -> bool:
    if place.is_folder() and hub.is_saved_dataset(without_wrapper(place)):
        return True
    try:
        found = find_files(place, [*store.FORMATS, *files.SUFFIXES]).files
    except MissingFileError:
        return False
    return all(file.format in store.FORMATS for file in found)


@dataclass
class Opener:
    """Opens the splits once.

    Attributes:
        request: What the arguments ask of a table, apart from its labels and groups.
        trained: The metadata of a checkpoint, whose columns and shapes the data must have.
        ledger: It is told what was taken for the inputs, and what was left unused.
    """

    given: ArrayArguments
    request: Request
    trained: Mapping[str, Any]
    cache: Cache
    ledger: Ledger
    _frame_columns: dict[str, list[str]] = field(default_factory=dict)

    def open(self) -> dict[str, SplitArrays]:
        (_, (data, labels)), *others = given_splits(self.given).items()
        schema, group_by = self._trained_schema(), self.given.group_by
        if schema and self.request.is_series:  # It cannot do without these.
            labels = schema.label if labels is None and schema.label in schema.numbers else labels
            group_by = schema.group or None if group_by is None else group_by
        splits = self._open("train", data, labels, group_by, None)
        train = splits["train"]
        for split, (data, labels) in others:
            if split in splits:
                self.ledger.close([next(splits[split].columns()).name], "table", "data")
            splits[split] = self._open(split, data, labels, None, train)[split]
        for split, arrays in splits.items():
            self._fit_to_training_data(split, arrays, train)
        self._name_unused(column for arrays in splits.values() for column in arrays.columns())
        if self.request.is_series and train.labels is None:
            if ONLY not in train.inputs:
                raise DataError("window needs values to forecast. Name them in labels.")
            for split in splits.keys() - {"predict"}:  # All numeric features are forecast.
                splits[split].labels = splits[split].inputs[ONLY]
        return splits

    def _trained_schema(self) -> Schema | None:
        if "table" in self.trained:
            return Schema.from_state(self.trained["table"]["schema"])
        names = self.trained.get("feature_names")  # An older checkpoint of a DataFrame of numbers.
        return Schema(dict.fromkeys(names, 0)) if names else None

    def _open(
        self, split: str, data: Any, labels: Any, group_by: Any, train: SplitArrays | None
    ) -> dict[str, SplitArrays]:
        """Labels and groups are arrays, or name columns. By default those that `train` has."""
        name, labels_name = (split, f"{split}_labels") if train else ("data", "labels")
        label, groups = str(labels) if isinstance(labels, str | int) else None, _names_in(group_by)
        if train:
            label = train.label_name if labels is None and split != "predict" else label
            groups = train.group_names
        if is_table(data, self.request.column_names is not None, self.cache.listings, split):
            by_name = groups if groups or group_by is None else []
            request = replace(self.request, label=label, group_by=by_name, is_main=not train)
            known = (train.schema if train else None) or self._trained_schema()
            # What is stored serves any checkpoint that was trained on the data's own columns.
            is_listed = store.first_address(data) and (
                self.cache.listings.are_recalled or not self.trained
            )
            open_tables = store.open_listed_tables if is_listed else store.open_tables
            tables = open_tables(split, data, request, known, self.cache, self.ledger)
            splits = {side: SplitArrays.of_table(table) for side, table in tables.items()}
        else:
            splits = {split: self._open_arrays(name, data, label, groups or [])}
        arrays = splits[split]
        if arrays.labels is None and labels is not None:
            arrays.labels = self._side_column(labels_name, labels, arrays, self.given.label_dtype)
            arrays.has_whole_labels = inputs.holds_whole_numbers(labels)
        if arrays.groups is None and group_by is not None:
            arrays.groups = self._side_column("group_by", group_by, arrays, None)
        return splits

    def _open_arrays(
        self, name: str, data: Any, label: str | None, groups: list[str]
    ) -> SplitArrays:
        is_dict = isinstance(data, Mapping)
        if is_dict:
            entries = self.ledger.open(data).items()
            named = {key: self._dict_entry(name, key, given) for key, given in entries}
        else:
            raw = self._raw_format(name, ONLY)
            named = inputs.open_columns(data, name, raw, self.cache, self.ledger)
        label = label if label and label in named else None
        group = groups[0] if len(groups) == 1 and groups[0] in named.keys() - {ONLY} else None
        # The numbers that a dict's rows are grouped by stay in its batches.
        keeps_groups = is_dict and group and named[group].dtype.kind not in "US"
        keys = [key for key in named if key != label and (key != group or keeps_groups)]
        unused = [key for key in keys if key in self.trained.get("not_inputs", ())]
        self.ledger.close(unused, "array", name)
        rest = {key: named[key] for key in keys if key not in unused}
        if not rest:
            raise DataError(f"{name} holds nothing besides {list(named)}.")
        if name == "data" and ONLY not in rest:
            if not self.trained:
                _refuse_split_arrays({key: one for key, one in rest.items() if key != group})
            self.ledger.note_choice("the inputs", some(rest, _MOST_NAMED_INPUTS), "ignore")
        return SplitArrays(
            {ONLY: rest.popitem()[1]} if len(rest) == 1 and not is_dict else rest,
            named[label] if label else None,
            named[group] if group else None,
            label,
            [group] if group else [],
            [key for key in named if key],
            label_key=label if is_dict else None,
            has_whole_labels=is_dict and inputs.holds_whole_numbers(data.get(label)),
        )

    def _raw_format(self, argument: str, key: str) -> RawFormat:
        """The row count in `shape` is that of the main data alone."""
        given = self.given
        raw = RawFormat.parse(inputs.for_key(given.shape, key), inputs.for_key(given.dtype, key))
        return replace(raw, shape=(-1, *raw.shape[1:])) if raw.shape and argument != "data" else raw

    def _dict_entry(self, argument: str, key: str, given: Any) -> Column:
        name = f"{argument}[{key!r}]"
        if not isinstance(key, str) or not key:
            raise DataError(f"The key of {name} must be a name.")
        if hub.is_frame(given):
            kept = self.ledger.open({str(column): column for column in given.columns})
            wanted = self._frame_columns.setdefault(key, list(kept))
            self.ledger.close(kept.keys() - wanted, "column", name)
            if missing := [column for column in wanted if column not in kept]:
                raise DataError(f"{name} lacks the columns {missing}, which the training data has.")
            given = np.stack([inputs.as_array(given[kept[one]], name) for one in wanted], 1)
        is_described = isinstance(self.given.shape, Mapping) or _is_raw(given)
        raw = self._raw_format(argument, key) if is_described else RawFormat()
        return inputs.open_column(given, name, raw, self.cache, self.ledger)

    def _side_column(self, name: str, given: Any, arrays: SplitArrays, dtype: Any) -> Column:
        """Labels or groups that are not among the data's own columns."""
        if isinstance(given, list) and set(_names_in(given) or ()) & set(arrays.names):
            raise DataError(
                f"{name} lists {given}, but can name only one. For several, pass them as an array "
                "or DataFrame, and leave them out of the data."
            )
        raw = RawFormat.parse(-1, dtype) if dtype is not None and _is_raw(given) else RawFormat()
        try:
            if isinstance(given, int):
                raise MissingFileError(f"{name} is {given}, but the data has no columns.")
            values = given.to_numpy() if hub.is_frame(given) else given
            return inputs.open_column(values, name, raw, self.cache, self.ledger)
        except MissingFileError:
            if not arrays.names:
                raise
            advice = " If the table has no header, pass column_names=." if arrays.table else ""
            raise MissingFileError(
                f"{name} is {given!r}, which is neither a file nor one of "
                f"{arrays.names[:30]}.{advice}"
            ) from None

    def _fit_to_training_data(self, split: str, arrays: SplitArrays, train: SplitArrays) -> None:
        column = arrays.inputs.get(ONLY)
        if self.request.is_series and column is not None and not column.row_shape:
            # A series of single values is one with one feature.
            arrays.inputs[ONLY] = Column([one.view(one.array[:, None]) for one in column.shards])
        _refuse_unusable(arrays)
        shapes = self.trained.get("row_shapes", train.row_shapes)
        if arrays.row_shapes != shapes:
            raise DataError(
                f"The {split} data has rows of shape {_worded(arrays.row_shapes)}, but the "
                f"{'checkpoint' if self.trained else 'training data'} has {_worded(shapes)}. Give "
                "data of the same kind."
            )
        is_unlabelled = arrays.table and arrays.label_name and not arrays.table.found["has_labels"]
        if split == "predict" or (split == "test" and is_unlabelled):
            arrays.labels = None
        _refuse_other_labels(split, arrays.labels, train.labels)
        if self.request.is_series and train.groups and not arrays.groups:
            raise DataError(
                f"{split} does not say which series each row is in. Let group_by name a column "
                "that every split has."
            )

    def _name_unused(self, columns: Iterable[Column]) -> None:
        """The empty shards count as unused. An array of an .npz file does not, if it is read."""
        for column in columns:
            self.ledger.close(column.empty_shards, "empty shard", column.name)
            for shard in column.shards:
                member = os.path.basename(shard.name).partition("['")[0]  # Without its field.
                self.ledger.unused.get("array", {}).pop(member, None)


def _names_in(given: Any) -> list[str] | None:
    """The columns or keys that an argument names, unless it gives files or values."""
    listed: Sequence[Any] = given if isinstance(given, list | tuple) else [given]
    are_names = isinstance(given, int) or all(
        isinstance(one, str) and not inputs.names_files(one) for one in listed
    )
    is_short = are_names and len(set(listed)) == len(listed) <= _MOST_GROUP_COLUMNS
    return as_names(given) if is_short else None


def _is_raw(given: Any) -> bool:
    first = store.first_address(given)
    return first is not None and ".np" not in str(first)[-4:] and ".npz:" not in str(first)


def _worded(shapes: Mapping[str, list[int]]) -> str:
    return ", ".join(f"{key} {tuple(shape)}".strip() for key, shape in shapes.items())


def _refuse_split_arrays(columns: Mapping[str, Column]) -> None:
    """An array that says which split a row is in must not be fed to the model."""
    features = find_columns(columns, COLUMNS["split"][1:])  # As in a table.
    keys = [key for key, column in columns.items() if not column.row_shape and key not in features]
    found = SplitColumns.find(keys, SplitArguments(), Ledger(), "data")
    for key in filter(None, [*found.split, found.fold]):
        raise DataError(
            f"The array {key!r} of data says which split each row is in, but would be fed to the "
            f"model. Pass those rows as val and test, or leave it out with ignore={[key]}. If it "
            "is a feature, rename it."
        )
    by_split = dict(zip(splits_of_paths(list(columns)), columns, strict=True))
    if "train" in by_split and by_split.keys() & {"val", "test"}:
        raise DataError(
            f"data holds arrays of several splits, such as {some(columns)}. Name each, as in "
            f"data='file.npz:{by_split['train']}', with labels, val, test and test_labels."
        )


def _refuse_unusable(arrays: SplitArrays) -> None:
    first = next(arrays.columns())
    for column in arrays.columns():
        if len(column) != len(first):
            raise DataError(
                f"{first.name} has {len(first):,} rows, but {column.name} has {len(column):,}. "
                "They need one row for each sample."
                + (" 'file.npz:name' picks one array of a file." if ".npz:" in column.name else "")
            )
    for column in arrays.inputs.values():
        if column.dtype.kind not in "biufc":
            kind = "text" if column.dtype.kind in "US" else column.dtype
            raise DataError(
                f"{column.name} holds {kind}, which no tensor can. Name it as labels or group_by, "
                "turn it into numbers, or name it in ignore."
            )


def _refuse_other_labels(split: str, labels: Column | None, usual: Column | None) -> None:
    if labels is None:
        if usual is not None and split == "val":
            raise DataError("val has no labels, though data has. Give val_labels.")
    elif usual is None:
        raise DataError(f"{split}_labels was given, but labels was not.")
    elif (labels.dtype.kind in "US") != (usual.dtype.kind in "US") or (
        labels.row_shape != usual.row_shape and {labels.row_shape, usual.row_shape} != {(), (1,)}
    ):
        raise DataError(
            f"{labels.name} holds {labels.dtype} in rows of shape {labels.row_shape}, but "
            f"{usual.name} holds {usual.dtype} in {usual.row_shape}. Give all labels in one shape, "
            "and all as text or all as numbers."
        )
