"""Turns whatever was given as data or labels into columns."""

import math
import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from datamodules.arrays import files
from datamodules.arrays.column import Column
from datamodules.arrays.files import Named, RawFormat
from datamodules.arrays.shard import Shard
from datamodules.arrays.split_arrays import ONLY
from datamodules.arrays.stored import listed_shards
from datamodules.cache import Cache
from datamodules.errors import DataError, MissingFileError
from datamodules.sources import hub
from datamodules.sources.files import File, is_archive_name
from datamodules.sources.finding import is_address, matches_something
from datamodules.sources.ledger import Ledger


def checked(given: Any) -> Any:
    """`given`, with each `np.memmap` as a cheap `Shard`."""
    if isinstance(given, dict) and not hub.is_instance(given, "datasets", "DatasetDict"):
        return {key: checked(value) for key, value in given.items()}
    if isinstance(given, np.memmap):
        return Shard.of(given, "the np.memmap")
    if isinstance(given, list | tuple) and _shard_list(given) is given:
        return list(map(checked, given))
    return given


def refuse_missing(given: Any, may_be_key: bool = False) -> None:
    """Raise unless the files that `given` names exist. It `may_be_key` of a column instead."""
    if isinstance(given, dict):
        for value in given.values():
            refuse_missing(value)
    elif is_address(given):
        is_key = may_be_key and isinstance(given, str) and not names_files(given)
        path = files.split_member(File.at(given).path)[0]
        if not is_key and not matches_something(path):
            raise MissingFileError(f"No file matches {path}. Check the path.")
    elif isinstance(given, list | tuple) and _shard_list(given) is given:
        for item in given:
            refuse_missing(item)


def open_columns(
    given: Any, name: str, raw: RawFormat, cache: Cache, ledger: Ledger
) -> dict[str, Column]:
    """By name if the files or arrays hold several, and otherwise one under `ONLY`."""
    items = _shard_list(given)

    def look(ledger: Ledger) -> tuple[list[str], list[Shard]]:
        groups = [named for item in items for named in _open_item(item, name, raw, cache, ledger)]
        for group in groups:
            if group.keys() != groups[0].keys():
                one, other = (next(iter(named.values())).name for named in (groups[0], group))
                raise DataError(
                    f"Shards disagree: {one} is one of the arrays {list(groups[0])}, but {other} "
                    f"is one of {list(group)}. Save them alike, or leave one out."
                )
        return list(groups[0]), [group[key] for group in groups for key in groups[0]]

    if all(map(is_address, items)):
        keys, shards = listed_shards(cache, "arrays", [name, repr(raw)], ledger, look)
    else:
        keys, shards = look(ledger)
    columns = {key: Column(shards[at :: len(keys)]) for at, key in enumerate(keys)}
    if keys == [ONLY]:
        _check_format(columns[ONLY], raw)
    return columns


def open_column(given: Any, name: str, raw: RawFormat, cache: Cache, ledger: Ledger) -> Column:
    found = open_columns(given, name, raw, cache, ledger)
    if ONLY not in found:
        raise DataError(
            f"{name} must be one array, but holds {list(found)}. "
            f"Name one, as in 'file.npz:{next(iter(found))}'."
        )
    return found[ONLY]


def _open_item(item: Any, name: str, raw: RawFormat, cache: Cache, ledger: Ledger) -> list[Named]:
    """The arrays of each file that it names, or of itself."""
    if not is_address(item):
        shard = item if isinstance(item, Shard) else Shard.of(as_array(item, name), name)
        return [_fields(shard, ledger)]
    found = files.find_arrays(item, ledger)
    opened = (files.open_file(path, member, raw, cache, ledger) for path, member in found)
    return [_fields(one, ledger) if isinstance(one, Shard) else one for one in opened]


def as_array(values: Any, name: str) -> np.ndarray:
    """Without a copy, where NumPy can look into the same memory."""
    if isinstance(values, torch.Tensor):
        values = values.detach().cpu()
        return (values.float() if values.dtype == torch.bfloat16 else values).numpy()
    if np.ma.isMaskedArray(values) and values.mask.any():
        return np.ma.filled(values.astype(np.result_type(values.dtype, np.float32)), np.nan)
    if not isinstance(values, np.ndarray | Sequence) and not hasattr(values, "to_numpy"):
        raise DataError(
            f"{name} must be a path, a glob, an array, a tensor, a DataFrame, or a list or dict of "
            f"those, not a {type(values).__name__}. DatasetDataModule reads anything else."
        )
    mixed = isinstance(values, Sequence) and len(set(map(type, values))) > 1
    try:
        array = np.asarray(values, object if mixed else None)
    except ValueError:
        array = np.empty(0, object)
    return _without_objects(array, name) if array.dtype.kind in "OT" else array


def holds_whole_numbers(values: Any) -> bool:
    """Apart from missing ones, which make `as_array` give floats."""
    dtype = getattr(values, "dtype", None)
    kind = getattr(getattr(getattr(dtype, "categories", None), "dtype", dtype), "kind", None)
    if isinstance(values, list | tuple) or kind == "O":
        return all(isinstance(v, int | np.integer | np.bool_) or _is_missing(v) for v in values)
    return kind in ("b", "i", "u")


def _without_objects(array: np.ndarray, name: str) -> np.ndarray:
    """Text and numbers, as pandas holds them. What is missing becomes "" or NaN."""
    values = array.reshape(-1).tolist()
    present = [value for value in values if not _is_missing(value)]
    is_text = all(isinstance(value, str) for value in present)
    is_numbers = all(isinstance(value, int | float | np.number | np.bool_) for value in present)
    if not values or not (is_text or is_numbers):
        kinds = ", ".join(sorted({type(value).__name__ for value in present})) or "uneven rows"
        raise DataError(
            f"{name} holds Python objects ({kinds}). Give only numbers or only text, in rows of "
            "one shape."
        )
    blank = "" if is_text and present else math.nan
    return np.array([blank if _is_missing(v) else v for v in values]).reshape(array.shape)


def _is_missing(value: Any) -> bool:
    is_nan = isinstance(value, float | np.floating) and math.isnan(value)
    return value is None or is_nan or type(value).__name__ == "NAType"


def _shard_list(given: Any) -> Sequence[Any]:
    """A list holds shards if it holds arrays or file names, and otherwise is an array itself."""
    first = given[0] if isinstance(given, list | tuple) and given else None
    if isinstance(first, str):
        return given if names_files(first) else [given]
    is_shard = is_address(first) or isinstance(first, Shard) or bool(getattr(first, "ndim", None))
    return given if is_shard else [given]


def names_files(text: str) -> bool:
    """Rather than a class or a column."""
    has_ending = text.lower().endswith(files.SUFFIXES) or ".npz:" in text or is_archive_name(text)
    return has_ending or (bool({".", os.sep} & set(text)) and File.at(text).is_file())


def _fields(shard: Shard, ledger: Ledger) -> Named:
    """The fields of a structured array, or a plain array under `ONLY`."""
    names = shard.array.dtype.names
    if names is None:
        return {ONLY: shard}
    kept = ledger.open(dict.fromkeys(names))
    if not kept:
        raise DataError(f"ignore names all the fields of {shard.name}: {list(names)}.")
    return {name: shard.view(shard.array[name], f"{shard.name}[{name!r}]") for name in kept}


def _check_format(column: Column, raw: RawFormat) -> None:
    if raw.dtype is not None and raw.dtype.newbyteorder("=") != column.dtype:
        raise DataError(
            f"{column.name} holds {column.dtype}, but dtype is {raw.dtype}. dtype describes raw "
            "files; out_dtype chooses the type of the batches."
        )
    if raw.shape is None:
        return
    # The row count may be that of each shard, or of all together.
    counts = (-1, len(column), *(sizes if len(sizes := set(map(len, column.shards))) == 1 else ()))
    if raw.shape[1:] != column.row_shape or raw.shape[0] not in counts:
        raise DataError(
            f"{column.name} has {len(column) * column.row_bytes:,} bytes, of shape "
            f"{(len(column), *column.row_shape)}, but shape {raw.shape} needs "
            f"{abs(math.prod(raw.shape)) * column.dtype.itemsize:,}. Check the shape and dtype. "
            "A row count of -1 fits any file."
        )


def for_key(setting: Any, key: str) -> Any:
    """A setting that is one for all arrays, or a dict with one for each."""
    return setting.get(key) if isinstance(setting, Mapping) else setting


def class_list(classes: Any) -> list[Any]:
    names = [] if isinstance(classes, str) else as_array(classes, "classes").reshape(-1).tolist()
    if not names or len(set(names)) < len(names):
        raise DataError(f"classes must list each label once, but is {classes!r}.")
    return names
