"""Tells token files from text, in whatever was given as data."""

import os
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from datamodules.arrays.files import is_npy
from datamodules.arrays.inputs import as_array, checked
from datamodules.arrays.shard import Shard
from datamodules.errors import DataError, MissingFileError
from datamodules.readers.origins import Origin, find_origins
from datamodules.sources.files import File
from datamodules.sources.finding import Address, is_address
from datamodules.sources.ledger import Ledger
from datamodules.text.inputs import Found
from datamodules.text.pretraining import documents, files

_SUFFIXES = "|".join(map(re.escape, (*files.SUFFIXES, *documents.SUFFIXES, ".idx")))
# One line that ends as a data file does, even a compressed one, or as a folder or a glob.
_PATH = re.compile(rf".*(({_SUFFIXES})(\.\w+)?|/|/\*[*.\w]*)", re.IGNORECASE)


@dataclass(frozen=True)
class ArrayOrigin(Origin):
    """Token ids that the user holds. It has no rows to read."""

    shard: Any = None


def checked_data(data: Any, text_column: str | None) -> Any:
    """`data` in a form that `find` takes, once its files are known to exist."""
    column = text_column or "text"
    items = list(data) if isinstance(data, list | tuple) else [data]
    if items and all(map(_is_ids, items)):
        return [checked(item) if isinstance(item, np.memmap) else _shard(item) for item in items]
    if items and isinstance(items[0], int | np.integer):
        return [_shard(items)]
    if hasattr(data, "source") and hasattr(data, "column_name"):  # As `dataset["text"]` gives.
        if not hasattr(data.source, "select_columns"):  # It is a field within another column.
            return _rows(data, column)
        alone = data.source.select_columns([data.column_name])
        return alone.rename_columns({data.column_name: column})
    if getattr(data, "ndim", None) == 1 or _are_texts(data):
        return _rows(data, column)
    if items and all(map(is_address, items)):
        data = [_data_file(item) for item in items]
    return data


def find(
    data: Any, split: str, ledger: Ledger, column_names: Sequence[str] | None
) -> dict[str, list[Origin]]:
    """For each split, its token files and arrays, or else its origins of text."""
    if isinstance(data, list) and data and isinstance(data[0], Shard):
        return {split: list(map(_array_origin, data))}

    def origins_among(formats: Sequence[str]) -> tuple[dict[str, list[Origin]], Ledger]:
        own, is_list = Ledger(), isinstance(data, list) and len(data) > 1
        return find_origins(data, split, formats, own, not is_list, column_names), own

    try:  # A folder of token files often holds the text that they came from, too.
        found, noticed = origins_among(files.SUFFIXES)
    except MissingFileError:
        try:
            found, noticed = origins_among(documents.SUFFIXES)
        except MissingFileError as error:
            raise MissingFileError(str(error).replace(".txt,", ".bin, .npy, .txt,")) from None
    for origin in (origin for origins in found.values() for origin in origins if origin.file):
        noticed.unused.get("file", {}).pop(File(origin.name).with_suffix(".idx").path, None)
    ledger.merge(noticed.state())
    return {
        side: [one for one in origins if one.file is None or one.file.suffix != ".idx"] or origins
        for side, origins in found.items()
    }


def hold_ids(origins: list[Origin], is_binary: bool) -> bool:
    """Whether they are token ids, or else text. `is_binary` says so of an unknown suffix."""
    are_ids = [_holds_ids(origin, is_binary) for origin in origins]
    if any(are_ids) and not all(are_ids):
        ids, text = origins[are_ids.index(True)], origins[are_ids.index(False)]
        raise DataError(f"{ids.name} holds token ids, but {text.name} holds text. Give one kind.")
    return any(are_ids)


def file_or_array(origin: Any) -> File | Shard:
    return origin.shard if isinstance(origin, ArrayOrigin) else origin.file


def refuse_partial_validation(train: Found, validated: Collection[int]) -> None:
    """`validated` are the corpora that bring their own validation data."""
    for origin, source in zip(train.origins, train.sources, strict=True):
        if source not in validated:
            raise DataError(
                f"Another corpus has its own validation data, but {origin.name} has none. Pass "
                "val=, or give only training data, so that some of every corpus is held out."
            )


def _array_origin(shard: Shard) -> ArrayOrigin:
    return ArrayOrigin(shard.name, f"array {id(shard)}", None, lambda _: iter(()), shard=shard)


def _holds_ids(origin: Origin, is_binary: bool) -> bool:
    if (file := origin.file) is None:
        return isinstance(origin, ArrayOrigin)
    if file.format in files.SUFFIXES:
        if file.compression:
            raise DataError(f"{file} is compressed, so it cannot be mapped. Unpack it first.")
        return True
    if file.format in documents.SUFFIXES:
        return False
    return is_binary or is_npy(file)


def _data_file(given: Address) -> str:
    """Megatron data goes by its index, or by the prefix of both files."""
    file = File.at(given)
    if file.suffix == ".idx":
        return file.with_suffix(".bin").path
    is_prefix = not file.exists() and File(f"{file}.bin").is_file()
    return f"{file}.bin" if is_prefix else file.path


def _are_texts(data: Any) -> bool:
    """A list of strings holds documents unless they look like paths or Hub names."""
    if not isinstance(data, list | tuple) or not all(isinstance(item, str) for item in data):
        return False
    is_prose = any(len(item.split(None, 1)) > 1 or not item.isascii() for item in data)
    return is_prose and not (
        all(map(_PATH.fullmatch, data)) or os.path.exists(os.path.expanduser(data[0]))
    )


def _is_ids(item: Any) -> bool:
    is_array = isinstance(item, np.ndarray) and item.dtype.kind not in "UOT"
    return is_array or isinstance(item, torch.Tensor)


def _shard(ids: Any) -> Shard:
    return Shard.of(as_array(ids, "data"), "the token array")


def _rows(texts: Any, column: str) -> list[dict[str, Any]]:
    return [{column: item if isinstance(item, str) else None} for item in texts]
