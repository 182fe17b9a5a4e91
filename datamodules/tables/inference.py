"""Decides what each column of a table is: its role by its name, and its type by its first rows."""

import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from datamodules.common import names as conventional
from datamodules.common.names import COLUMNS, column_key, find_column, find_columns
from datamodules.common.plain_text import some
from datamodules.errors import DataError
from datamodules.preparing.split_columns import SplitArguments, SplitColumns, refuse_row_filters
from datamodules.readers import cells
from datamodules.readers.cells import Spellings
from datamodules.readers.table import TableReader
from datamodules.sources.ledger import Ledger
from datamodules.tables.schema import LabelType, Request, Schema, are_typos, mixed_column_error

SAMPLED_CELLS = 5_000
_ALL_SAMPLED_CELLS, _FEWEST_SAMPLED_CELLS = 100_000, 200
_FEW_VALUES = 20
_FEWEST_IDS = 10
_MOST_SHOWN_COLUMNS = 100
_WORDS_OF_FREE_TEXT = 6
_MINORITY = 0.2  # Up to this share of the cells of a column of dates or words may be otherwise.

_ENDS_IN_ID = re.compile(r"(?i:.*[\W_](id|uuid|guid))|.*[a-z]I[dD]")
_ENDS_IN_DATE = re.compile(r"(.*[\W_])?(date|datetime|timestamp)", re.IGNORECASE)
_AMOUNT = r"^[-+]?[$€£¥] ?[-+]?\d[\d., ]*$|^[-+]?\d[\d., \x{a0}]*[$€£¥%]$"
_WITH_UNIT = r"^[-+]?\d[\d.,]* ?[\pL°/]{1,6}$"
_IF_A_FEATURE = "If it is a feature, give its type in column_types."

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
        sample: The first values of the columns whose types are not known yet.
        ledger: It is told what was decided.
        where: What messages call the table.
    """

    columns: list[str]
    sample: Mapping[str, Any]
    request: Request
    ledger: Ledger
    where: str

    def new_schema(self) -> Schema:
        """For training data."""
        for name in self.request.column_types:
            conventional.require_column(self.columns, name, "column_types", self.where)
        schema = self._with_roles(Schema({}, missing_values=self.request.missing_values))
        by_kind: dict[str | None, list[str]] = {_NUMBER: [], _CATEGORY: [], _IDS: [], _DATES: []}
        for name in self.columns:
            by_kind.setdefault(self._kind_of(name, schema), []).append(name)
        if self.request.is_series and self.request.time_column is None:
            schema = replace(schema, time=self._time_columns(by_kind[_DATES], by_kind[_NUMBER]))
        numbers = {name: _vector_length(self.sample[name]) for name in by_kind[_NUMBER]}
        schema = replace(schema, numbers=numbers, categories=by_kind[_CATEGORY], ids=by_kind[_IDS])
        self._refuse_unusable(schema)
        if long := [name for name in numbers if _has_long_numbers(self.sample[name])]:
            self.ledger.note_choice("digits are lost, even as float64, in", some(long), "ignore=")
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
            schema = replace(schema, time=self._if_present(known.time))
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
            and Spellings.of(pc.unique(self.sample[name])).is_number.mean() <= _MINORITY
        ]

    def _with_roles(self, known: Schema) -> Schema:
        """With this table's label, and its columns of splits, groups, folds and times."""
        request = self.request
        label = request.label if request.label in self.columns else None
        found = SplitColumns(group=self._if_present(request.group_by or []))
        if request.is_main:
            found = self._split_columns(known)
            for name in request.time_column or ():
                conventional.require_column(self.columns, name, "time_column", self.where)
        return replace(
            known,
            label=label,
            label_type=(known.label_type or self._label_type(label)) if label else None,
            group=found.group,
            split=found.split,
            fold=found.fold,
            time=self._if_present(request.time_column or []),
        )

    def _split_columns(self, known: Schema) -> SplitColumns:
        request = self.request
        named = {*(request.group_by or ()), request.split_column, request.fold_column, *known.group}
        # In a table of features, names such as "usage" and "phase" seldom mean the split.
        features = find_columns(self.columns, COLUMNS["split"][1:])
        taken = {request.label, *request.column_types, *known.inputs, *features} - named
        given = SplitArguments(
            split_column=request.split_column,
            group_by=request.group_by,
            fold_column=request.fold_column,
        )
        free = [name for name in self.columns if name not in taken]
        found = SplitColumns.find(free, given, self.ledger, self.where)
        try:
            for name in found.split:
                replace(found, split=[name]).splits(pa.table({name: self.sample[name]}), self.where)
        except DataError as error:
            raise DataError(f"{error} {_IF_A_FEATURE}") from None
        return found

    def _if_present(self, names: list[str]) -> list[str]:
        return names if set(names) <= set(self.columns) else []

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
        if asked := request.column_types.get(name):
            return _IDS if asked == "id" else asked
        is_group_id = name in roles.group and _ENDS_IN_ID.fullmatch(name)
        if is_group_id or name in (*roles.split, roles.fold, *(request.group_by or ())):
            return None
        if not len(column):
            return "no values"
        has_name_of_date = _ENDS_IN_DATE.fullmatch(name) or roles.time == [name]
        if has_name_of_date or pa.types.is_temporal(column.type):
            return _DATES
        if column_key(name) in map(column_key, COLUMNS["id"]):
            return _IDS
        kind = self._type_of(column, name)
        if kind == _DATES or (name in roles.time and kind != _NUMBER):
            return _DATES
        if name in request.index or (name == "column 1" and _are_row_numbers(column)):
            return _IDS
        if _ENDS_IN_ID.fullmatch(name) and _mostly_differ(column):
            if kind != _NUMBER:
                return _IDS
            raise DataError(
                f"The column {name!r} of {self.where} seems to hold ids, but would be fed to the "
                f"model. Pass column_types={{{name!r}: 'id'}}, or another type to feed it."
            )
        return kind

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
        raise mixed_column_error(name, self.where, examples)

    def _time_columns(self, dates: list[str], numbers: list[str]) -> list[str]:
        """Those with conventional names, a DataFrame's index, or the only column of dates."""
        dates = [name for name in dates if not pa.types.is_nested(self.sample[name].type)]
        time = find_columns(dates, [*COLUMNS["time"], *self.request.index])[:1]
        clock, parts = (
            find_column(dates, ["time"]),
            find_columns(self.columns, COLUMNS["time parts"]),
        )
        if find_column(time, ["date"]) and clock and cells.is_time_of_day(self.sample[clock]):
            time.append(clock)
        elif not time and list(map(column_key, parts[:2])) == ["year", "month"]:
            time = parts
        elif not time and len(time := dates) > 1:
            raise DataError(
                f"{self.where} has several columns of dates: {some(dates)}. Pass the one that "
                "orders the rows as time_column."
            )
        if time := time or find_columns(set(numbers) - {str(self.request.label)}, ["time"]):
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
        masks = [
            "mask",
            *(f"{word}_mask" for words in conventional.SPLITS.values() for word in words),
        ]
        for name in find_columns(by_default, [*COLUMNS["weight"], *masks]):
            raise DataError(
                f"The column {name!r} of {self.where} says how to use each row, but would be fed "
                f"to the model. Leave it out with ignore={[name]}. {_IF_A_FEATURE}"
            )
        flags = [name for name in by_default if _count_distinct(self.sample[name]) < _FEW_VALUES]
        refuse_row_filters(self.sample, flags, self.where)


def _first_filled(column: Any, count: int) -> Any:
    """Only as many cells are searched as it takes."""
    for part in (column[: 2 * count], column):
        if cells.is_text(part.type):
            part = pc.utf8_trim_whitespace(cells.as_text(part))
            part = part.filter(~cells.is_missing(part))
        if len(filled := part.drop_null()) >= count or len(column) <= 2 * count:
            break
    return filled[:count]


def _vector_length(column: Any) -> int:
    return len(column[0]) if cells.is_vector(column.type) and len(column) else 0


def _has_long_numbers(column: Any) -> bool:
    is_whole = pa.types.is_integer(column.type) or cells.is_text(column.type)
    return is_whole and bool(cells.matches(cells.as_text(column), r"^-?\d{17,}$").any())


def _count_distinct(column: Any) -> int:
    try:
        return len(pc.unique(column))
    except pa.ArrowException:
        return 0


def _mostly_differ(column: Any) -> bool:
    distinct = _count_distinct(column)
    return distinct > max(_FEW_VALUES, len(column) / 2) or distinct == len(column) >= _FEWEST_IDS


def _are_row_numbers(column: Any) -> bool:
    """pandas and R save them in a first column without a name."""
    values = cells.plain_floats(column)
    return values is not None and not (values % 1).any() and len(np.unique(values)) == len(values)
