"""Accounts for what the data holds besides its inputs, labels and groups."""

import re
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from datamodules.arrays.column import Column
from datamodules.arrays.files import open_npz, split_member
from datamodules.arrays.targets import as_text
from datamodules.common.names import split_named
from datamodules.sources.files import File, absolute
from datamodules.sources.ledger import Ledger
from datamodules.sources.splits import SPLIT_WORDS, split_mentioned

_SPLIT_WORDS = "|".join([*SPLIT_WORDS["train"], *SPLIT_WORDS["val"], *SPLIT_WORDS["test"]])
_SPLIT_MARK = re.compile(
    rf"(data_?|cv_?|k_?)?(split|fold)(_?id)?|(is|in)_?({_SPLIT_WORDS})|({_SPLIT_WORDS})_?mask"
)
_SAMPLE_MARK = re.compile(r"(sample|loss|row)_?(weights?|mask)|mask")
_MOST_SPLITS = 20
_SAMPLED_VALUES = 1000


def object_to_marks(name: str, inputs: Mapping[Any, Any], is_frame: bool) -> str | None:
    """The error's text, if a column that would be fed to the model says how to use its rows.

    Args:
        name: The argument that holds the data.
        inputs: Each a `Column` or a pandas Series, by name.
        is_frame: The inputs are joined into one array, where the model cannot tell them apart.
    """
    sort = "column" if is_frame else "array"
    for key, values in inputs.items():
        if is_frame and _SAMPLE_MARK.fullmatch(_snake_case(key)):
            meaning = "says how much each row counts"
            advice = "Pass a dict, in which it keeps its own key"
        elif _marks_splits(key, values):
            meaning = "says which split each row is in"
            advice = "Pass those rows as val and test"
        else:
            continue
        return (
            f"The {sort} {key!r} of {name} {meaning}, but would be fed to the model. {advice}, "
            f"or leave it out with ignore=[{str(key)!r}]. If it is a feature, rename it."
        )
    return None if is_frame else _object_to_several_splits(name, inputs)


def names_a_split_column(name: Any) -> bool:
    """As "split", "fold", "is_valid" and "test_mask" do."""
    return bool(_SPLIT_MARK.fullmatch(_snake_case(name)))


def name_unused(columns: Collection[Column], ledger: Ledger) -> None:
    """Name the empty shards, and the arrays of .npz files that none of the columns reads."""
    members: dict[str, set[str | None]] = {}
    for column in columns:
        ledger.close(column.empty_shards, "empty shard", column.name)
    for shard in (shard for column in columns for shard in column.shards if shard.file is not None):
        path, member = split_member(re.sub(r"\['.*'\]$", "", shard.name))  # Without its field.
        members.setdefault(absolute(path), set()).add(member)
    for path, used in members.items():
        if None not in used:
            with open_npz(File(path)) as archive:
                held = {name.removesuffix(".npy"): None for name in archive.namelist()}
            ledger.close((name for name in ledger.open(held) if name not in used), "array", path)


def name_index(name: str, frame: Any, ledger: Ledger) -> None:
    """A DataFrame's index is never read, though it may be a column that was moved there."""
    levels = {str(level): None for level in frame.index.names if level is not None}
    ledger.close(ledger.open(levels), "index", name)


def _snake_case(name: Any) -> str:
    return re.sub(r"[\s-]+", "_", str(name).strip().lower())


def _marks_splits(name: Any, column: Any) -> bool:
    is_numbers = getattr(column.dtype, "kind", "O") in "biufc"
    row_shape = getattr(column, "row_shape", ())
    if row_shape or (is_numbers and not names_a_split_column(name)):
        return False
    count = min(len(column), _SAMPLED_VALUES)
    values = (
        column.span(0, count) if isinstance(column, Column) else np.asarray(column.iloc[:count])
    )
    if values.dtype.kind in "US":
        values = as_text(values, column.name)
    if values.dtype.kind in "UO":
        return all(split_named(str(text)) for text in values.tolist())
    if not names_a_split_column(name) or values.dtype.kind not in "biuf":
        return False
    distinct = np.unique(np.nan_to_num(values.astype(np.float64)))
    return len(distinct) <= _MOST_SPLITS and not (distinct % 1).any()


def _object_to_several_splits(name: str, keys: Collection[Any]) -> str | None:
    by_split = {split: key for key in keys if (split := split_mentioned(str(key)))}
    if "train" in by_split and len(by_split) > 1:
        return (
            f"{name} holds arrays of several splits, such as {list(by_split.values())}. Name each, "
            f"as in data='file.npz:{by_split['train']}', with labels, val, test and test_labels."
        )
    return None
