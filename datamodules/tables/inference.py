"""Decides from the first rows of a table what each of its columns is."""

import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from datamodules.common.names import column_key
from datamodules.errors import DataError
from datamodules.readers.table import TableReader as Reader
from datamodules.tables import cells
from datamodules.tables.cells import Spellings
from datamodules.tables.schema import LabelType, Request, Schema, category_of, two_readings

SAMPLED_CELLS = 5_000
_ALL_SAMPLED_CELLS, _FEWEST_SAMPLED_CELLS = 100_000, 200
STRAY_SHARE = 0.2  # Up to this share of cells may be of another sort than their column.
_FEW_VALUES = 20
_FEWEST_IDS = 10
_WORDS_OF_FREE_TEXT = 6
_SHORTEST_NUMERIC_ID = 1e8

_ID_NAME = re.compile(
    r"(?i:(.*[\W_])?(id|uuid|guid)|index|row[\W_]?(number|num|no)|unnamed: \d+|__index.*)"
    r"|.*[a-z]I[dD]"
)
_TIME_NAME = re.compile(r"(.*[\W_])?(date|datetime|timestamp)", re.IGNORECASE)
_PLAIN_TIME_NAMES = ("date", "time", "datetime", "timestamp")
_MONTH = "(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
_DATE = (
    r"(?i)^(\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?[-/.]\d{2,4}|\d{4}-(\d\d|q\d)$|\d\d?:\d\d"
    rf"|\d\d?[-. ]+{_MONTH}[-., ]+\d\d|{_MONTH}[-. ]+\d\d)"
)
_AMOUNT = r"^[-+]?[$€£¥] ?[-+]?\d[\d., ]*$|^[-+]?\d[\d., \x{a0}]*[$€£¥%]$"
_WITH_UNIT = r"^[-+]?\d[\d.,]* ?[\pL°/]{1,6}$"


def sample_size(columns: int) -> int:
    """How many cells of each column are looked at. A wide table has to do with fewer."""
    return min(SAMPLED_CELLS, max(_ALL_SAMPLED_CELLS // max(columns, 1), _FEWEST_SAMPLED_CELLS))


def sample_columns(readers: Iterable[Reader], names: Collection[str]) -> dict[str, Any]:
    """The first cells of each column that have a value. It reads on while a column has none."""
    found: dict[str, Any] = {}
    size = sample_size(len(names))
    for reader in readers:
        for block in reader.blocks():
            rows = reader.parse(block, {})
            for name in set(names) & set(reader.columns):
                before = found.get(name, ())
                if len(before) >= size:
                    continue
                more = _filled(cells.whole(rows[name]))[:size]
                if not len(before):
                    found[name] = more
                elif more.type == found[name].type:
                    found[name] = pa.concat_arrays([before, more])
            sizes = [len(found.get(name, ())) for name in names]
            if all(sizes) and max(sizes, default=size) >= size:
                return found
    return found


def infer_schema(
    columns: list[str],
    sample: Mapping[str, Any],
    request: Request,
    known: Schema | None,
    where: str,
) -> tuple[Schema, dict[str, str]]:
    """The schema, and what each column that it leaves out looks like.

    Args:
        known: That of the training data or of a checkpoint, whose inputs the table must have.
    """
    label = request.label if request.label in columns else None
    group = request.group if request.group in columns else None
    label_type = known.label_type if known and label else None
    if label and label_type is None:
        label_type = _label_type(sample[label], request.column_types.get(label), label, where)
    if known:
        time = known.time if known.time in columns else None
        return replace(known, label=label, label_type=label_type, group=group, time=time), {}
    numbers, categories, left_out = {}, [], {}
    for name in columns:
        if name in request.ignore or (name == group and name not in request.column_types):
            continue
        if name == label:
            if request.feeds_label and label_type in ("number", "whole number"):
                numbers[name] = _vector_length(sample[name])
            continue
        sort = request.column_types.get(name) or _sort_of(sample[name], name, where)
        if sort == "number":
            numbers[name] = _vector_length(sample[name])
        elif sort == "category":
            categories.append(name)
        else:
            left_out[name] = sort
    dates = [name for name, sort in left_out.items() if sort == "dates"]
    time = _time_column(dates, sample) if request.is_series else None
    return Schema(numbers, categories, label, label_type, group, time), left_out


def first_values(column: Any) -> list[str]:
    """A few of the column's different values."""
    if pa.types.is_nested(column.type):
        return []
    distinct = pc.unique(cells.as_text(column))[: _FEW_VALUES + 1]
    return [category_of(text)[:50] for text in distinct.to_pylist()]


def _time_column(dates: list[str], sample: Mapping[str, Any]) -> str | None:
    """The column that dates the steps: one called just "date" or so, or else the most varied."""
    dates = [name for name in dates if not pa.types.is_nested(sample[name].type)]
    plainly_named = [name for name in dates if name.lower() in _PLAIN_TIME_NAMES]
    return max(plainly_named or dates, key=lambda name: len(pc.unique(sample[name])), default=None)


def _filled(column: Any) -> Any:
    if cells.is_text(column.type):
        text = pc.utf8_trim_whitespace(cells.as_text(column))
        is_missing = pc.is_in(pc.utf8_lower(text), pa.array(cells.NO_NUMBER))
        return text.filter(pc.invert(is_missing)).drop_null()
    return column.drop_null()


def _vector_length(column: Any) -> int:
    return len(column[0]) if cells.is_vector(column.type) and len(column) else 0


def _label_type(column: Any, asked: str | None, name: str, where: str) -> LabelType:
    if pa.types.is_dictionary(column.type):
        column = column.dictionary_decode()
    if pa.types.is_nested(column.type):
        raise DataError(
            f"The labels {name!r} of {where} are {column.type}, not one value for each row. "
            "Pass them as an array of their own, and name the column in ignore."
        )
    if asked == "category":
        return "text"
    if cells.is_number(column.type):
        return "whole number" if pa.types.is_integer(column.type) else "number"
    text = cells.as_text(column)
    if len(text) and cells.matches(text, "(?i)^(true|false)$").all():
        return "boolean"
    spelt = Spellings.of(text)
    if asked == "number" or _are_numbers(spelt, name, where):
        numbers = spelt.text.filter(spelt.with_point | spelt.with_comma)
        return "number" if cells.matches(numbers, "[.,]").any() else "whole number"
    return "text"


def _sort_of(column: Any, name: str, where: str) -> str:
    """It is "number" or "category", or else what the column holds that no model is given."""
    kind = column.type
    if not len(column):
        return "no values"
    if pa.types.is_temporal(kind) or _TIME_NAME.fullmatch(name):
        return "dates"
    if _ID_NAME.fullmatch(name):
        return "ids"
    if pa.types.is_boolean(kind) or pa.types.is_dictionary(kind):
        return "category"
    if cells.is_vector(kind):
        lengths = pc.list_value_length(column).to_numpy()
        return "number" if lengths.min() == lengths.max() > 0 else "lists of several lengths"
    if cells.is_number(kind):
        return "ids" if _are_ids(cells.read_numbers(column, ".", where)[0], name) else "number"
    if not cells.is_text(kind):
        return f"values of the type {kind}"
    if cells.matches(column, _DATE).mean() > 1 - STRAY_SHARE:
        return "dates"
    spelt = Spellings.of(column)
    # Zeros in front make a code of a number, as in postcodes.
    is_code = cells.matches(column, r"^0\d+$").any() and cells.matches(column, r"^\d+$").all()
    if not is_code and _are_numbers(spelt, name, where):
        return "ids" if _are_ids(cells.read_numbers(column, ".", where)[0], name) else "number"
    distinct = len(pc.unique(column))
    with_unit = distinct > _FEW_VALUES and cells.matches(column, _WITH_UNIT).mean() > 0.5
    if with_unit or cells.matches(column, _AMOUNT).mean() > 0.5:
        raise DataError(
            f"The column {name!r} of {where} holds numbers with a unit, such as "
            f"{column[0].as_py()!r}. Save them without it, pass "
            f"column_types={{{name!r}: 'category'}}, or name the column in ignore."
        )
    words = pc.mean(pc.count_substring(column, " ")).as_py() + 1
    if words >= _WORDS_OF_FREE_TEXT and distinct > min(_FEW_VALUES, len(column) / 2):
        return "free text"
    if distinct > max(_FEW_VALUES, len(column) / 2) or distinct == len(column) >= _FEWEST_IDS:
        return "ids, names or free text"
    return "category"


def _are_numbers(spelt: Spellings, name: str, where: str) -> bool:
    is_number = spelt.with_point | spelt.with_comma
    numbers, others = spelt.text.filter(is_number), spelt.text.filter(~is_number)
    if len(numbers) <= STRAY_SHARE * len(is_number):
        return False
    # Many different numbers beside a word or two, such as "unknown", are measurements with gaps.
    has_placeholders = len(pc.unique(others)) <= 2 and len(pc.unique(numbers)) > _FEW_VALUES
    if has_placeholders or len(others) <= max(STRAY_SHARE * len(is_number), 1):
        return True
    examples = f"it has cells like {numbers[0].as_py()!r} and like {others[0].as_py()[:50]!r}"
    raise two_readings(name, where, examples)


def _are_ids(values: np.ndarray, name: str) -> bool:
    """Long whole numbers that all differ, or the row numbers that pandas saves without a name."""
    if not np.isfinite(values).all() or (values % 1).any() or len(np.unique(values)) < len(values):
        return False
    is_long = _SHORTEST_NUMERIC_ID <= values.min() > values.max() / 10
    return (is_long and len(values) >= _FEWEST_IDS) or column_key(name) == "column1"
