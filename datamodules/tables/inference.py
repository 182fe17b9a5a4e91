"""Decides what each column of a table is: its role by its name, and its type by its first rows."""

import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from datamodules.common.names import (
    COLUMNS,
    column_key,
    find_column,
    find_columns,
    require_column,
    split_named,
)
from datamodules.common.plain_text import some
from datamodules.errors import DataError
from datamodules.preparing.split_columns import SplitArguments, SplitColumns, refuse_row_filters
from datamodules.readers import cells
from datamodules.readers.cells import Spellings
from datamodules.readers.table import TableReader
from datamodules.sources.ledger import Ledger
from datamodules.tables.schema import LabelType, Request, Schema, are_typos, row_mark, two_readings

SAMPLED_CELLS = 5_000
_ALL_SAMPLED_CELLS, _FEWEST_SAMPLED_CELLS = 100_000, 200
_FEW_VALUES = 20
_FEWEST_IDS = 10
_MOST_SHOWN_COLUMNS = 100
_WORDS_OF_FREE_TEXT = 6
_MINORITY = 0.2  # Up to this share of the cells of a column of dates or words may be otherwise.

# Patterns around the conventional names, as in "house_id", "HouseID" and "order_date".
_ENDS_IN_ID = re.compile(r"(?i:.*[\W_](id|uuid|guid))|.*[a-z]I[dD]")
_ENDS_IN_DATE = re.compile(r"(.*[\W_])?(date|datetime|timestamp)", re.IGNORECASE)
_ID_KEYS, _SPLIT_KEYS = (set(map(column_key, COLUMNS[role])) for role in ("id", "split"))
_AMOUNT = r"^[-+]?[$€£¥] ?[-+]?\d[\d., ]*$|^[-+]?\d[\d., \x{a0}]*[$€£¥%]$"
_WITH_UNIT = r"^[-+]?\d[\d.,]* ?[\pL°/]{1,6}$"

_NUMBER, _CATEGORY, _IDS, _DATES = "number", "category", "ids", "dates"


def sample_size(columns: int) -> int:
    """How many cells of each column are looked at. A wide table has to do with fewer."""
    return min(SAMPLED_CELLS, max(_ALL_SAMPLED_CELLS // max(columns, 1), _FEWEST_SAMPLED_CELLS))


def sample_columns(readers: Iterable[TableReader], names: Collection[str]) -> dict[str, Any]:
    """The first cells of each column that have a value. It reads on while a column has none."""
    found: dict[str, Any] = {}
    size = sample_size(len(names))
    for reader in readers if names else ():
        for block in reader.blocks():
            rows = reader.parse(block, {})
            for name in set(names) & set(reader.columns):
                before = found.get(name, ())
                if len(before) >= size:
                    continue
                more = _first_filled(cells.whole(rows[name]), size)
                if not len(before):
                    found[name] = more
                elif more.type == found[name].type:
                    found[name] = pa.concat_arrays([before, more])
            sizes = [len(found.get(name, ())) for name in names]
            if all(sizes) and max(sizes) >= size:
                return found
    return found


@dataclass(frozen=True)
class Inference:
    """Gives one table's schema.

    Attributes:
        columns: Its columns, without those that are ignored.
        index: Those of them that are a DataFrame's index.
        sample: The first values of the columns whose types are not known yet.
        ledger: It is told what was decided.
        where: What messages call the table.
    """

    columns: list[str]
    index: list[str]
    sample: Mapping[str, Any]
    request: Request
    ledger: Ledger
    where: str

    def new_schema(self) -> Schema:
        """For training data."""
        asked = self.request.column_types
        if unknown := [name for name in asked if name not in self.columns]:
            raise DataError(
                f"column_types names {unknown}, which {self.where} lacks or ignore leaves out. "
                f"Its columns are {some(self.columns, _MOST_SHOWN_COLUMNS)}."
            )
        schema = self._with_roles(Schema({}, missing_values=self.request.missing_values))
        kinds = {name: self._kind_of(name, schema) for name in self.columns}
        by_kind: dict[str | None, list[str]] = {_NUMBER: [], _CATEGORY: []}
        for name, kind in kinds.items():
            by_kind.setdefault(kind, []).append(name)
        schema = replace(
            schema,
            numbers={name: _vector_length(self.sample[name]) for name in by_kind[_NUMBER]},
            categories=by_kind[_CATEGORY],
            ids=by_kind.get(_IDS, []),
            time=self._time_columns(by_kind.get(_DATES, []), schema),
        )
        self._refuse_unusable(schema)
        for kind, names in by_kind.items():
            if kind and names:
                role = {_NUMBER: "numbers", _CATEGORY: "categories"}.get(kind)
                role = role or f"columns with {kind}, which the model is not given"
                shown = some(names, _MOST_SHOWN_COLUMNS)
                self.ledger.note_choice(role, shown, "column_types= or ignore=")
        return schema

    def schema_like(self, known: Schema) -> Schema:
        """For a table that must have the inputs of the training data, or of a checkpoint."""
        schema = self._with_roles(known)
        if self.request.time_column is None:
            schema = replace(schema, time=known.time if self._has(known.time) else [])
        inputs = set(known.inputs)
        others = [name for name in self.columns if name not in inputs]
        return replace(schema, ids=find_columns(others, [*known.ids, *COLUMNS["id"]]))

    def start_with_words(self, categories: Iterable[str]) -> list[str]:
        """Those that are categories only because their first cells are no numbers."""
        return [
            name
            for name in categories
            if name not in self.request.column_types
            and cells.is_text(self.sample[name].type)
            and Spellings.of(self.sample[name]).is_number.mean() <= _MINORITY
        ]

    def _with_roles(self, known: Schema) -> Schema:
        """With this table's label, and its columns of splits, groups, folds and times."""
        request = self.request
        label = request.label if request.label in self.columns else None
        label_type = (known.label_type or self._label_type(label)) if label else None
        groups, times = request.group_by or [], request.time_column or []
        if request.is_main:
            found = self._split_columns(known, label)
            times = [
                require_column(self.columns, name, "time_column", self.where) for name in times
            ]
        else:
            found = SplitColumns(group=groups if self._has(groups) else [])
        return replace(
            known,
            label=label,
            label_type=label_type,
            group=found.group,
            split=found.split,
            fold=found.fold,
            time=times if self._has(times) else [],
        )

    def _split_columns(self, known: Schema, label: str | None) -> SplitColumns:
        request = self.request
        named = {*(request.group_by or ()), request.split_column, request.fold_column}
        taken = {label, *request.column_types, *known.inputs} - named - set(known.group)
        free = [name for name in self.columns if name not in taken and not self._is_feature(name)]
        given = SplitArguments(
            split_column=request.split_column,
            group_by=request.group_by,
            fold_column=request.fold_column,
        )
        found = SplitColumns.find(free, given, self.ledger, self.where)
        for name in found.split:  # It refuses cells that leave the column's meaning open.
            replace(found, split=[name]).splits(pa.table({name: self.sample[name]}), self.where)
        return found

    def _has(self, names: Iterable[str]) -> bool:
        return set(names) <= set(self.columns)

    def _is_feature(self, name: str) -> bool:
        """Tables often have features called "usage" or "phase", in which no cell names a split."""
        if column_key(name) not in _SPLIT_KEYS or name in self.request.named:
            return False
        values = _first_values(self.sample[name])
        if column_key(name) == "split":  # Whole numbers may well number splits.
            return any("." in value for value in values)
        return bool(values) and not any(map(split_named, values))

    def _label_type(self, name: str) -> LabelType:
        column, asked = self.sample[name], self.request.column_types.get(name)
        if pa.types.is_dictionary(column.type):
            column = column.dictionary_decode()
        if pa.types.is_nested(column.type):
            raise DataError(
                f"The labels {name!r} of {self.where} are {column.type}, not one value for each "
                "row. Pass them as an array of their own, and name the column in ignore."
            )
        if asked == _CATEGORY:
            return "text"
        if cells.is_number(column.type):
            return "whole number" if pa.types.is_integer(column.type) else "number"
        text = cells.as_text(column)
        if len(text) and cells.matches(text, "(?i)^(true|false)$").all():
            return "boolean"
        if asked == _NUMBER or self._are_numbers(text, name):
            spelt = Spellings.of(text)
            has_marks = cells.matches(spelt.text.filter(spelt.is_number), "[.,]").any()
            return "number" if has_marks else "whole number"
        return "text"

    def _kind_of(self, name: str, roles: Schema) -> str | None:
        """The type of an input, or what else the column holds. None if it has another role."""
        column, request = self.sample[name], self.request
        if name == roles.label:
            return _NUMBER if request.feeds_label and not roles.has_text_labels else None
        if name in request.column_types:
            return request.column_types[name]
        if name in (*roles.split, roles.fold, *(request.group_by or ())):
            return None
        if not len(column):
            return "no values"
        if (
            pa.types.is_temporal(column.type)
            or _ENDS_IN_DATE.fullmatch(name)
            or roles.time == [name]
        ):
            return _DATES
        ends_in_id = _ENDS_IN_ID.fullmatch(name)
        if name in roles.group and ends_in_id:
            return None
        if column_key(name) in _ID_KEYS or (ends_in_id and _mostly_differ(column)):
            return _IDS
        kind = self._type_of(column, name)
        if kind == _DATES or (name in roles.time and kind != _NUMBER):
            return _DATES
        is_row_number = name == "column 1" and kind == _NUMBER and _count_rows(column)
        return _IDS if is_row_number or name in self.index else kind

    def _type_of(self, column: Any, name: str) -> str:
        kind = column.type
        if pa.types.is_boolean(kind) or pa.types.is_dictionary(kind):
            return _CATEGORY
        if cells.is_vector(kind):
            lengths = pc.list_value_length(column).to_numpy()
            return _NUMBER if lengths.min() == lengths.max() > 0 else "lists of several lengths"
        if not cells.is_text(kind):
            return _NUMBER if cells.is_number(kind) else f"values of the type {kind}"
        # Zeros in front make a code of a number, as in postcodes.
        is_code = cells.matches(column, r"^0\d+$").any() and cells.matches(column, r"^\d+$").all()
        if not is_code and cells.plain_floats(column) is not None:
            return _NUMBER
        if cells.matches(column, cells.DATE_OR_CLOCK).mean() > 1 - _MINORITY:
            return _DATES
        if not is_code and self._are_numbers(column, name):
            return _NUMBER
        distinct = len(pc.unique(column))
        with_unit = distinct > _FEW_VALUES and cells.matches(column, _WITH_UNIT).mean() > 0.5
        if with_unit or cells.matches(column, _AMOUNT).mean() > 0.5:
            raise DataError(
                f"The column {name!r} of {self.where} holds numbers with a unit, such as "
                f"{column[0].as_py()!r}. Save them without it, pass "
                f"column_types={{{name!r}: 'category'}}, or name the column in ignore."
            )
        words = pc.mean(pc.count_substring(column, " ")).as_py() + 1
        is_prose = words >= _WORDS_OF_FREE_TEXT and distinct > min(_FEW_VALUES, len(column) / 2)
        return "names or free text" if is_prose or _mostly_differ(column) else _CATEGORY

    def _are_numbers(self, text: Any, name: str) -> bool:
        """A column with both is an error, unless its words are typos or its numbers are codes."""
        spelt = Spellings.of(text)
        numbers, words = (spelt.text.filter(marks) for marks in (spelt.is_number, ~spelt.is_number))
        if len(numbers) <= _MINORITY * len(text):
            return False
        has_many_values = len(pc.unique(numbers)) > _FEW_VALUES
        if not len(words) or (has_many_values and are_typos(words.to_pylist(), len(text))):
            return True
        words_differ = len(pc.unique(words)) > max(2, len(words) / 2)
        if words_differ and _mostly_differ(text) and cells.matches(numbers, r"^\d+$").all():
            return False  # Such as the numbers of tickets, of which some have letters.
        examples = f"it has cells like {numbers[0].as_py()!r} and like {words[0].as_py()[:50]!r}"
        raise two_readings(name, self.where, examples)

    def _time_columns(self, dates: list[str], roles: Schema) -> list[str]:
        """Those that were named, or for a series those with conventional names, or its dates."""
        if self.request.time_column is not None or not self.request.is_series:
            return roles.time
        dates = [name for name in dates if not pa.types.is_nested(self.sample[name].type)]
        named = find_columns(dates, COLUMNS["time"]) or [n for n in dates if n in self.index]
        date, clock = (find_column(named, [role]) for role in ("date", "time"))
        parts = find_columns(self.columns, COLUMNS["time parts"])
        if date and clock and cells.is_time_of_day(self.sample[clock]):
            time = [date, clock]
        elif not named and list(map(column_key, parts[:2])) == ["year", "month"]:
            time = parts
        else:
            time = sorted(named or dates, key=lambda name: -len(pc.unique(self.sample[name])))[:1]
        if time:
            self.ledger.note_choice("time column", some(time, 6), "time_column=")
        return time

    def _refuse_unusable(self, schema: Schema) -> None:
        if not schema.inputs:
            raise DataError(
                f"{self.where} has no column that a model could be given, only "
                f"{some(self.columns, _MOST_SHOWN_COLUMNS)}. To feed one anyway, name it in "
                "column_types."
            )
        by_default = [name for name in schema.inputs if name not in self.request.column_types]
        flags = [name for name in by_default if len(_first_values(self.sample[name])) < _FEW_VALUES]
        refuse_row_filters(self.sample, flags, self.where)
        for name in by_default:
            if (meaning := row_mark(name)) and not self._is_feature(name):
                raise DataError(
                    f"The column {name!r} of {self.where} says {meaning}, but would be fed to the "
                    f"model. Leave it out with ignore={[name]} or, if it is a feature, give its "
                    "type in column_types. split_column and fold_column can follow it."
                )


def _first_filled(column: Any, count: int) -> Any:
    """Only as many cells are searched as it takes."""
    for part in (column[: 2 * count], column):
        if cells.is_text(part.type):
            part = pc.utf8_trim_whitespace(cells.as_text(part))
            part = part.filter(~cells.is_missing(part))
        if len(filled := part.drop_null()) >= count or len(column) <= 2 * count:
            break
    return filled[:count]


def _first_values(column: Any) -> list[str]:
    """A few of the column's different values, if they can be text."""
    try:
        return pc.unique(cells.as_text(column))[:_FEW_VALUES].to_pylist()
    except pa.ArrowException:
        return []


def _vector_length(column: Any) -> int:
    return len(column[0]) if cells.is_vector(column.type) and len(column) else 0


def _mostly_differ(column: Any) -> bool:
    distinct = 0 if pa.types.is_nested(column.type) else len(pc.unique(column))
    return distinct > max(_FEW_VALUES, len(column) / 2) or distinct == len(column) >= _FEWEST_IDS


def _count_rows(column: Any) -> bool:
    """pandas and R save their row numbers in a first column without a name."""
    values = cells.plain_floats(column)
    return values is not None and not (values % 1).any() and len(np.unique(values)) == len(values)
