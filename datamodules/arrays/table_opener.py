"""Opens a table as a split's arrays, and says what became of each of its columns."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from datamodules.arrays import accounting, casts, inputs
from datamodules.arrays.column import Column
from datamodules.arrays.shard import Shard
from datamodules.arrays.split_arrays import CATEGORIES, ONLY, SplitArrays
from datamodules.cache import Cache
from datamodules.errors import DataError
from datamodules.sources.ledger import Ledger
from datamodules.tables.schema import Request, Schema, describe_lookalikes, two_readings
from datamodules.tables.store import StoredTable, TableStore

_MOST_NAMED_COLUMNS = 100
_SAMPLED_CELLS = 1000


@dataclass(frozen=True)
class TablePlaces:
    """The files, data sets or DataFrame of one split."""

    places: list[Any]


def has_text(frame: Any, besides: Sequence[Any]) -> bool:
    """Whether a pandas DataFrame has a column of anything but numbers."""
    for key, series in frame.items():
        if key in besides or str(key) in besides or getattr(series.dtype, "kind", "O") in "biuf":
            continue
        for values in (series.iloc[:_SAMPLED_CELLS], series):
            try:
                if inputs.as_array(values, str(key)).dtype.kind not in "biuf":
                    return True
            except DataError:
                return not inputs.holds_whole_numbers(values)  # The DataFrame's reader names those.
    return False


@dataclass
class TableOpener:
    """Opens the tables of all splits. The first decides the columns, unless a checkpoint does.

    Attributes:
        request: What the arguments ask, apart from the labels and groups of each table.
        schema: The columns that a table must have, once they are known.
        objection: Why a new model should not be trained on the inputs, if it should not.
    """

    request: Request
    cache: Cache
    ledger: Ledger
    schema: Schema | None
    objection: str | None = None
    stores: list[TableStore] = field(default_factory=list)

    def open(self, name: str, table: TablePlaces, label: Any, group: Any) -> SplitArrays:
        """`label` and `group` are taken as columns' names if the table has such columns."""
        label, group = (str(key) if isinstance(key, str | int) else None for key in (label, group))
        for argument, key in (("labels", label), ("group_by", group)):
            if key in self.ledger.ignore:
                raise DataError(f"{argument} and ignore both name {key!r}. Take it out of one.")
        store = TableStore(table.places, name, self.cache)
        self.stores.append(store)
        request = replace(self.request, label=label, group=group)
        found = store.describe(request, self.schema)
        schema = Schema.from_state(found["schema"])
        if self.schema is None:
            self._account_for(store.names[0], schema, found)
            self.schema = schema
        stored = store.convert(schema, request)
        for column in found["taken_for_words"]:
            if 2 * stored.details["numeric_cells"][column] > sum(stored.details["rows"]):
                evidence = "it starts with words, but most of its cells are numbers"
                raise two_readings(column, store.names[0], evidence)
        used = {*schema.inputs, schema.label, schema.group, *found["left_out"]}
        for column, file in self.ledger.open(dict(stored.details["columns"])).items():
            if column not in used:
                self.ledger.close([column], "column", store.names[file])
        return _arrays(stored, schema, store.names)

    def _account_for(self, where: str, schema: Schema, found: Mapping[str, Any]) -> None:
        asked = self.request.column_types
        if unknown := [n for n in asked if n not in found["columns"] or n in self.ledger.ignore]:
            raise DataError(
                f"column_types names {unknown}, which {where} lacks or ignore leaves out. "
                f"Its columns are {_listed(found['columns'])}."
            )
        if not schema.inputs:
            raise DataError(
                f"{where} has no column that a model could be given, only "
                f"{_listed(found['columns'])}. To feed one anyway, name it in column_types."
            )
        examples = {
            name: Column([Shard(_as_array(values, name in schema.numbers), name)])
            for name, values in found["first"].items()
            if values and name not in asked
        }
        self.objection = accounting.object_to_marks(where, examples, is_frame=True)
        for what, names in (("numbers", list(schema.numbers)), ("categories", schema.categories)):
            if names:
                self.ledger.note_choice(what, _listed(names), "column_types or ignore")
        for sort in dict.fromkeys(found["left_out"].values()):
            names = [name for name, its_sort in found["left_out"].items() if its_sort == sort]
            what = f"columns with {sort}, which the model is not given"
            self.ledger.note_choice(what, _listed(names), "column_types")


def _listed(names: Sequence[str]) -> str:
    return casts.listed([repr(name[:100]) for name in names], _MOST_NAMED_COLUMNS)


def _as_array(texts: list[str], are_numbers: bool) -> np.ndarray:
    if are_numbers:  # Only whether they are a few whole numbers matters.
        return np.array([float(text) if text.isdecimal() else 0.5 for text in texts])
    if set(texts) <= {"true", "false"}:
        return np.array(texts) == "true"
    return np.array(texts)


def _arrays(stored: StoredTable, schema: Schema, names: list[str]) -> SplitArrays:
    def column(file_name: str) -> Column:
        if stored.entry:
            whole = Shard.in_entry(stored.entry, file_name, names[0])
        else:
            assert stored.arrays is not None
            whole = Shard(stored.arrays[file_name], names[0])
        by_file = np.split(whole.array, np.cumsum(stored.details["rows"])[:-1])
        return Column([whole.view(*named) for named in zip(by_file, names, strict=True)])

    columns = {}
    if schema.numbers:
        columns[ONLY] = column("numbers.npy")
    if schema.categories:
        columns[CATEGORIES] = column("categories.npy")
    is_whole = schema.label_type == "whole number" and not stored.details["has_fractions"]
    lookalikes = describe_lookalikes(str(schema.label), stored.details["labels"])
    return SplitArrays(
        columns,
        column("labels.npy") if schema.label else None,
        column("groups.npy") if schema.group else None,
        feature_names=schema.number_names,
        side_names=(schema.label, schema.group),
        labels_have_gaps=is_whole,
        notes=[lookalikes] if lookalikes else [],
        schema=schema,
        table=stored,
        times=column("times.npy") if schema.time else None,
    )
