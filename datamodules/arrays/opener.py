"""Opens what was given for each split, and sorts it into inputs, labels and groups."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from datamodules.arrays import accounting, casts, inputs, stored
from datamodules.arrays.column import Column
from datamodules.arrays.files import RawFormat
from datamodules.arrays.shard import Shard
from datamodules.arrays.split_arrays import (
    ONLY,
    SplitArrays,
    refuse_other_labels,
    refuse_other_shapes,
    refuse_unusable,
)
from datamodules.arrays.table_opener import TableOpener, TablePlaces, has_text
from datamodules.cache import Cache
from datamodules.errors import DataError, MissingFileError
from datamodules.sources.finding import is_address
from datamodules.sources.ledger import Ledger
from datamodules.tables.places import places_by_split
from datamodules.tables.schema import Request, Schema
from datamodules.tables.store import TableStore

_MOST_NAMED_INPUTS = 100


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

    def of(self, key: str) -> RawFormat:
        return RawFormat.parse(inputs.for_key(self.shape, key), inputs.for_key(self.dtype, key))

    def refuse_unused(self, data: Any, train: SplitArrays) -> None:
        keys = list(data) if isinstance(data, Mapping) else []
        if unknown := [key for key in self._keys if key not in keys]:
            raise DataError(f"shape or dtype names {unknown}, but data is no dict with those keys.")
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
        objection: Why a new model should not be trained on those inputs, if it should not.
        stores: Those of the splits that are tables.
    """

    splits: dict[str, SplitArrays]
    ledger: Ledger
    objection: str | None
    stores: list[TableStore]


@dataclass
class ArrayOpener:
    """Opens the splits once.

    Attributes:
        ledger: It is told what is taken for the inputs, and what is left unused.
        trained: The metadata of a checkpoint, whose columns and shapes the data must have.
        request: What the arguments ask of a table.
        prefers_tables: Whether a DataFrame of numbers alone is read as a table, too.
    """

    formats: RawFormats
    cache: Cache
    ledger: Ledger
    trained: Mapping[str, Any]
    request: Request
    prefers_tables: bool
    _objection: str | None = None
    _columns_by_key: dict[str, list[str]] = field(default_factory=dict)

    def open_or_recall(self, given: Mapping[str, tuple[Any, Any]], group_by: Any) -> Opened:
        """`given` has the data and the labels of each split, and "train" first."""
        listings, stores = self.cache.listings, []

        def look() -> Opened:
            opened = self._open_all(given, group_by)
            stores.extend(opened.stores)
            return replace(opened, splits=self._with_copies(opened.splits), stores=[])

        # What is stored serves any checkpoint that was trained on the data's own columns.
        if self.trained and not listings.are_recalled:
            return replace(look(), stores=stores)
        keys = [key for key in (group_by, *(y for _, y in given.values())) if isinstance(key, int)]
        options = [self.formats, self.request, self.prefers_tables, keys]
        opened = listings.get("arrays", options, look, stored.forms(self.cache))
        if self.trained and not self._was_trained_on(opened.splits["train"]):
            raise MissingFileError("The checkpoint has other columns than the cached data.")
        return replace(opened, stores=stores)

    def _was_trained_on(self, train: SplitArrays) -> bool:
        table = self.trained.get("table")
        return (
            self.trained.get("row_shapes", train.row_shapes) == train.row_shapes
            and list(self.trained.get("feature_names", train.feature_names)) == train.feature_names
            and (Schema.from_state(table["schema"]) if table else None) == train.schema
        )

    def _with_copies(self, splits: dict[str, SplitArrays]) -> dict[str, SplitArrays]:
        columns = (column for arrays in splits.values() for column in arrays.columns())
        copies = stored.Copies((shard for column in columns for shard in column.shards), self.cache)
        return {
            split: replace(
                arrays,
                inputs={key: copies.column(column) for key, column in arrays.inputs.items()},
                labels=copies.column(arrays.labels),
                groups=copies.column(arrays.groups),
            )
            for split, arrays in splits.items()
        }

    def _open_all(self, given: Mapping[str, tuple[Any, Any]], group_by: Any) -> Opened:
        schema = self.trained.get("table") and Schema.from_state(self.trained["table"]["schema"])
        self._tables = TableOpener(self.request, self.cache, self.ledger, schema)
        given = self._with_tables_found(given)
        data, labels = given["train"]
        if schema and self.request.is_series:  # A series needs them to be read at all.
            labels = schema.label if labels is None and schema.label in schema.numbers else labels
            group_by = schema.group if group_by is None else group_by
        train = self._open("data", data, labels, group_by, self.trained.get("feature_names", ()))
        self.formats.refuse_unused(data, train)
        if train.table and (self.formats.shape, self.formats.dtype) != (None, None):
            raise DataError(
                "shape and dtype describe raw files, but data is a table. See out_dtype."
            )
        if self.request.is_series:
            _give_steps_an_axis(train)
        shapes = self.trained.get("row_shapes", train.row_shapes)
        refuse_other_shapes("data", train, shapes, "the checkpoint")
        splits = {"train": train}
        for split in [*given][1:]:
            data, labels = given[split]
            arrays = self._open(split, data, labels, None, train.feature_names, train.side_names)
            if self.request.is_series:
                _give_steps_an_axis(arrays)
            refuse_other_shapes(split, arrays, train.row_shapes, "the training data")
            refuse_other_labels(split, arrays.labels, train.labels)
            if self.request.is_series and train.groups and not arrays.groups:
                raise DataError(
                    f"{split} does not say which series each row is in. Let group_by name a column "
                    "that every split has."
                )
            splits[split] = arrays if self.request.is_series else replace(arrays, groups=None)
            if split == "predict":
                splits[split].labels = None
        columns = [column for arrays in splits.values() for column in arrays.columns()]
        accounting.name_unused(columns, self.ledger)
        objection = self._objection or self._tables.objection
        return Opened(splits, self.ledger, objection, self._tables.stores)

    def _with_tables_found(self, given: Mapping[str, tuple[Any, Any]]) -> dict[str, Any]:
        """A folder, glob or `DatasetDict` of tables brings the splits that were not given."""
        found = dict(given)
        for asked, (data, labels) in given.items():
            if not inputs.is_table(data):
                continue
            for split, places in places_by_split(data, asked, self.ledger).items():
                if split == asked or split not in given:
                    found[split] = TablePlaces(places), labels if split == asked else None
                else:
                    self.ledger.close(map(str, places), "table", "data")
        return found

    def _as_table(self, name: str, data: Any, sides: Sequence[Any]) -> TablePlaces | None:
        """A DataFrame of numbers is one only if an argument or the training data calls for it."""
        if isinstance(data, TablePlaces):
            return data
        if not inputs.is_frame(data) or "[" in name:
            return None
        is_table = self._tables.schema is not None
        frame = data if hasattr(data, "iloc") else data.to_pandas()
        if name == "data" and not self.trained:
            keys = [side for side in sides if isinstance(side, str | int)]
            is_table = self.prefers_tables or has_text(frame, [*keys, *self.ledger.ignore])
        if not is_table:
            return None
        accounting.name_index(name, frame, self.ledger)
        return TablePlaces([frame])

    def _open_table(
        self,
        name: str,
        table: TablePlaces,
        sides: tuple[Any, Any],
        usual_sides: tuple[Any, Any],
        feature_names: Sequence[str],
    ) -> SplitArrays:
        """`sides` are the labels and groups as given, and `usual_sides` as `data` names them."""
        if self._tables.schema is None and feature_names:
            self._tables.schema = Schema(dict.fromkeys(feature_names, 0))
        labels, group_by = (
            usual if given is None else given
            for given, usual in zip(sides, usual_sides, strict=True)
        )
        needs_groups = name == "data" or self.request.is_series
        arrays = self._tables.open(
            name, table, None if name == "predict" else labels, group_by if needs_groups else None
        )
        assert arrays.table is not None
        named = dict(arrays.table.details["columns"])
        if arrays.labels is None:
            argument = f"{name}_labels".removeprefix("data_")
            arrays.labels = self._side_column(argument, sides[0], named, self.formats.label_dtype)
            arrays.labels_have_gaps = _has_gaps(arrays.labels, sides[0])
        if arrays.groups is None:
            arrays.groups = self._side_column("group_by", sides[1], named, None)
        refuse_unusable(arrays)
        return arrays

    def _open(
        self,
        name: str,
        data: Any,
        labels: Any = None,
        group_by: Any = None,
        feature_names: Sequence[str] = (),
        side_names: tuple[Any, Any] = (None, None),
    ) -> SplitArrays:
        """Open `data`, with labels and groups that are arrays or name one of its columns.

        Args:
            name: The argument that held `data`.
            feature_names: The columns to take from a DataFrame, in order. By default all others.
            side_names: Columns to take as labels and groups, if they exist and none are given.
        """
        if table := self._as_table(name, data, (labels, group_by)):
            return self._open_table(name, table, (labels, group_by), side_names, feature_names)
        named, is_dict = self._named(name, data), isinstance(data, Mapping)
        labels, group_by = (
            usual if given is None and _is_key(usual, named) else given
            for given, usual in zip((labels, group_by), side_names, strict=True)
        )
        label_name, group_name = (k if _is_key(k, named) else None for k in (labels, group_by))
        labels_argument = f"{name}_labels".removeprefix("data_")
        arrays = SplitArrays(
            {},
            self._side_column(labels_argument, labels, named, self.formats.label_dtype),
            self._side_column("group_by", group_by, named, None),
            label_key=label_name if is_dict else None,
            side_names=(label_name, group_name),
        )
        given = labels if label_name is None else (data if is_dict else named)[label_name]
        arrays.labels_have_gaps = _has_gaps(arrays.labels, given)
        # The numbers that a dict's rows are grouped by stay in its batches.
        keeps_groups = is_dict and group_name and named[group_name].dtype.kind not in "US"
        taken = [label_name] if keeps_groups else [label_name, group_name]
        rest = self._inputs(name, named, taken, feature_names)
        is_frame = inputs.is_frame(data)
        if name.startswith("data") and ONLY not in rest:
            self._account_for(name, rest, group_name, is_frame)
        if is_frame:
            arrays.feature_names = list(feature_names or map(str, rest))
            matrix, arrays.notes = _matrix(name, rest, arrays.feature_names)
            rest = {ONLY: matrix}
        arrays.inputs = {ONLY: rest.popitem()[1]} if len(rest) == 1 and not is_dict else rest
        refuse_unusable(arrays)
        return arrays

    def _inputs(
        self, name: str, named: dict[Any, Any], taken: Collection[Any], feature_names: Sequence[str]
    ) -> dict[Any, Any]:
        """Those that are not `taken`, and that the training data or the checkpoint had too."""
        wanted, not_inputs = set(feature_names), self.trained.get("not_inputs", ())
        rest = {key: column for key, column in named.items() if key not in taken}
        is_series = not all(isinstance(column, Column) for column in rest.values())
        unused = [
            key
            for key in rest
            if key in not_inputs or (is_series and wanted and str(key) not in wanted)
        ]
        self.ledger.close(unused, "column" if is_series else "array", name)
        for key in unused:
            del rest[key]
        if not rest and not (is_series and wanted):
            raise DataError(f"{name} holds nothing besides {list(named)}.")
        return rest

    def _account_for(self, name: str, rest: dict[Any, Any], group: Any, is_frame: bool) -> None:
        fed = {key: column for key, column in rest.items() if key != group}
        if objection := accounting.object_to_marks(name, fed, is_frame):
            self._objection = objection
            # Text, or arrays of several lengths, would get a less helpful error next.
            kinds = {getattr(column.dtype, "kind", "O") for column in rest.values()}
            if kinds & set("OUS") or len(set(map(len, rest.values()))) > 1:
                raise DataError(objection)
        names = casts.listed([repr(str(key)[:100]) for key in rest], _MOST_NAMED_INPUTS)
        self.ledger.note_choice("the inputs" if name == "data" else name, names, "ignore")

    def _named(self, name: str, data: Any) -> dict[Any, Any]:
        """The columns of a DataFrame as they are, or else each array as a `Column`."""
        if inputs.is_frame(data):
            frame = data if hasattr(data, "iloc") else data.to_pandas()
            if frame.columns.has_duplicates:
                raise DataError(f"{name} has two columns of one name. Rename or drop one.")
            accounting.name_index(name, frame, self.ledger)
            kept = self.ledger.open(dict.fromkeys(map(str, frame.columns)))
            return {key: series for key, series in frame.items() if str(key) in kept}
        if isinstance(data, Mapping):
            entries = self.ledger.open(data).items()
            return {key: self._entry(f"{name}[{key!r}]", key, given) for key, given in entries}
        found = inputs.open_columns(data, name, self._format(name, ONLY), self.cache, self.ledger)
        return found if isinstance(found, dict) else {ONLY: found}

    def _entry(self, name: str, key: str, given: Any) -> Column:
        if not isinstance(key, str) or not key:
            raise DataError(f"The key of {name} must be a name.")
        if inputs.is_frame(given):
            arrays = self._open(name, given, feature_names=self._columns_by_key.get(key, ()))
            self._columns_by_key[key] = arrays.feature_names
            return arrays.inputs[ONLY]
        is_described = isinstance(self.formats.shape, Mapping) or _is_raw(given)
        raw = self._format(name, key) if is_described else RawFormat()
        return inputs.open_column(given, name, raw, self.cache, self.ledger)

    def _format(self, name: str, key: str) -> RawFormat:
        """The row count in `shape` is that of the main data alone."""
        raw = self.formats.of(key)
        if raw.shape is None or name.startswith("data"):
            return raw
        return RawFormat((-1, *raw.shape[1:]), raw.dtype)

    def _side_column(self, name: str, given: Any, named: dict[Any, Any], dtype: Any) -> Any:
        if given is None:
            return None
        if isinstance(given, str) and given in self.ledger.ignore:
            raise DataError(f"{name} and ignore both name {given!r}. Take it out of one.")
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
            return inputs.open_column(given, name, raw, self.cache, self.ledger)
        except MissingFileError:
            if ONLY in named:
                raise
            raise MissingFileError(
                f"{name} is {given!r}, which is neither a file nor one of {list(named)[:30]}."
            ) from None


def _give_steps_an_axis(arrays: SplitArrays) -> None:
    """A series of single values is one with one feature."""
    column = arrays.inputs.get(ONLY)
    if column is not None and not column.row_shape:
        arrays.inputs[ONLY] = Column([shard.view(shard.array[:, None]) for shard in column.shards])


def _has_gaps(labels: Column | None, given: Any) -> bool:
    are_floats = labels is not None and labels.dtype.kind == "f" and not labels.row_shape
    return are_floats and inputs.holds_whole_numbers(given)


def _is_key(given: Any, named: Mapping[Any, Any]) -> bool:
    return isinstance(given, str | int) and given != ONLY and given in named


def _are_keys(given: Any, named: Mapping[Any, Any]) -> bool:
    are_names = isinstance(given, list) and all(isinstance(v, str) and v in named for v in given)
    return are_names and 0 < len(given) == len(set(given))


def _is_raw(given: Any) -> bool:
    first = given[0] if isinstance(given, list | tuple) and given else given
    return is_address(first) and ".np" not in str(first)[-4:] and ".npz:" not in str(first)


def _matrix(
    name: str, series: Mapping[Any, Any], wanted: Sequence[str]
) -> tuple[Column, list[str]]:
    """A DataFrame's columns side by side, and a sentence for each that loses digits by it."""
    by_name = {str(key): values for key, values in series.items()}
    if missing := [key for key in wanted if key not in by_name]:
        raise DataError(f"{name} lacks the columns {missing}, which the training data has.")
    arrays = {key: inputs.as_array(by_name[key], f"The column {key!r}") for key in wanted}
    if others := [key for key, array in arrays.items() if array.dtype.kind not in "biuf"]:
        raise DataError(
            f"The columns {others} of {name} are not numbers. Name one as labels or group_by, "
            "encode it (see pandas.get_dummies), or name it in ignore."
        )
    dtype = np.result_type(*{array.dtype for array in arrays.values()})
    notes = [
        f"Digits are lost in column {key!r} of {name}, whose whole numbers are too long to lie "
        "beside floats. If they are ids, pass a dict, with them under a key of their own."
        for key, array in arrays.items()
        if not casts.is_exact(array.dtype, dtype) and casts.altered(array, dtype).any()
    ]
    matrix = np.empty((len(arrays[wanted[0]]), len(wanted)), dtype)
    return Column([Shard(np.stack(list(arrays.values()), axis=1, out=matrix), name)]), notes
