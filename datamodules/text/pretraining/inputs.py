"""Tells token files from text, in whatever was given as data."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from datamodules.arrays.files import is_npy, natural_key
from datamodules.arrays.inputs import as_array, checked, is_path
from datamodules.arrays.shard import Shard
from datamodules.errors import DataError, MissingFileError
from datamodules.preparing.report import Report
from datamodules.sources.origins import Origin, files_inside, find_origins, refuse_missing
from datamodules.sources.records import format_of
from datamodules.text.pretraining import files, text

Found = Sequence[Origin] | Sequence[Path | Shard]


def checked_data(data: Any, text_column: str | None) -> Any:
    """`data` in a form that `find` takes, once its files are known to exist."""
    column = text_column or "text"
    items = list(data) if isinstance(data, list | tuple) else [data]
    if items and all(isinstance(item, np.ndarray | torch.Tensor) for item in items):
        if all(_is_ids(item) for item in items):
            return [
                checked(item) if isinstance(item, np.memmap) else _shard(item) for item in items
            ]
        data = items = np.concatenate(items).tolist()
    if items and isinstance(items[0], int | np.integer):
        return [_shard(items)]
    if hasattr(data, "source") and hasattr(data, "column_name"):  # As `dataset["text"]` gives.
        if not hasattr(data.source, "select_columns"):
            return _rows(data, column)
        alone = data.source.select_columns([data.column_name])
        return alone.rename_columns({data.column_name: column})
    if getattr(data, "ndim", None) == 1 or _are_texts(data):
        return _rows(data, column)
    if items and all(map(is_path, items)):
        data = [_data_file(item) for item in items]
    refuse_missing(data)
    return data


def find(data: Any, split: str, is_binary: bool) -> dict[str, Found]:
    """For each split, its token files and arrays, or else its origins of text."""
    if isinstance(data, list) and data and isinstance(data[0], Shard):
        return {split: data}
    try:  # A folder of token files often holds the text that they came from, too.
        found = find_origins(data, split, files.SUFFIXES)
    except MissingFileError:
        try:
            found = find_origins(data, split, text.SUFFIXES)
        except MissingFileError as error:
            raise MissingFileError(str(error).replace(".txt,", ".bin, .npy, .txt,")) from None
    is_list = isinstance(data, list) and len(data) > 1
    return {side: _classified(some, is_binary, not is_list) for side, some in found.items()}


def report_other_files(data: Any, found: dict[str, Found], split: str, report: Report) -> None:
    """Names what a folder of text holds besides the files that are read."""
    read = {item.path for some in found.values() for item in some if isinstance(item, Origin)}
    given = data if isinstance(data, list) and read - {None} else ()
    folders = [path for item in given if is_path(item) and (path := Path(item)).is_dir()]
    paths = (folder / file for folder in folders for file in files_inside(folder))
    others = [str(path) for path in paths if path not in read]
    report.add("other file", "skipped", split, others, "it is read only if a glob or list names it")


def _classified(origins: list[Origin], is_binary: bool, reorder: bool) -> Found:
    if reorder:
        origins = sorted(origins, key=lambda origin: natural_key(origin.name))
    origins = [o for o in origins if o.path is None or o.path.suffix != ".idx"] or origins
    binary = [o.path for o in origins if o.path and _holds_ids(o.path, is_binary)]
    if binary and len(binary) < len(origins):
        other = next(origin.name for origin in origins if origin.path not in binary)
        raise DataError(f"{binary[0]} holds token ids, but {other} holds text. Give only one kind.")
    return binary or origins


def _holds_ids(path: Path, is_binary: bool) -> bool:
    if format_of(path) in files.SUFFIXES and path.suffix.lower() not in files.SUFFIXES:
        raise DataError(f"{path} is compressed, so it cannot be mapped. Unpack it first.")
    is_text = format_of(path) in text.SUFFIXES
    return path.suffix.lower() in files.SUFFIXES or (not is_text and (is_binary or is_npy(path)))


def _data_file(given: str | os.PathLike[str]) -> str:
    """Megatron data goes by its index, or by the prefix of both files."""
    name = os.path.expanduser(given)
    prefix = name.removesuffix(".idx")
    if name.lower().endswith(files.SUFFIXES):
        checked(name)
    is_megatron = prefix != name or (not os.path.exists(name) and os.path.isfile(f"{name}.bin"))
    return f"{prefix}.bin" if is_megatron else name


def _are_texts(data: Any) -> bool:
    """A list of strings holds documents unless one of them looks like a file or a Hub name."""
    if not isinstance(data, list | tuple) or not all(isinstance(item, str) for item in data):
        return False
    endings = (*files.SUFFIXES, *text.SUFFIXES, ".idx")
    is_prose = any(len(item.split(None, 1)) > 1 or not item.isascii() for item in data)
    return is_prose and not (
        all(item.lower().endswith(endings) for item in data) or os.path.exists(data[0])
    )


def _is_ids(array: Any) -> bool:
    return isinstance(array, torch.Tensor) or array.dtype.kind not in "UOT"


def _shard(ids: Any) -> Shard:
    return Shard.of(as_array(ids, "data"), "the token array")


def _rows(texts: Any, column: str) -> list[dict[str, Any]]:
    return [{column: item if isinstance(item, str) else None} for item in texts]
