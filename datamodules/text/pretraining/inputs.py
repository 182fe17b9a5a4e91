"""Tells token files from text, in whatever was given as data."""

import os
from collections.abc import Sequence
from dataclasses import replace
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
from datamodules.text.pretraining import files, reading

Found = Sequence[Origin] | Sequence[File | Shard]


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
    if items and all(map(is_address, items)):
        data = [_data_file(item) for item in items]
    return data


def find(data: Any, split: str, is_binary: bool, ledger: Ledger) -> dict[str, Found]:
    """For each split, its token files and arrays, or else its origins of text.

    Args:
        is_binary: Whether a file with an unknown suffix holds ids.
    """
    if isinstance(data, list) and data and isinstance(data[0], Shard):
        return {split: data}
    try:  # A folder of token files often holds the text that they came from, too.
        found, noticed = _origins(data, split, files.SUFFIXES)
    except MissingFileError:
        try:
            found, noticed = _origins(data, split, reading.SUFFIXES)
        except MissingFileError as error:
            raise MissingFileError(str(error).replace(".txt,", ".bin, .npy, .txt,")) from None
    for origin in (origin for origins in found.values() for origin in origins if origin.file):
        noticed.unused.get("file", {}).pop(File(origin.name).with_suffix(".idx").path, None)
    ledger.merge(noticed.state())
    return {side: _classified(origins, is_binary) for side, origins in found.items()}


def joined(corpora: Sequence[dict[str, Found]]) -> dict[str, Found]:
    """For each split, the sources of all corpora. They must be all text or all token ids."""
    found: dict[str, Any] = {}
    for number, corpus in enumerate(corpora, 1):
        for side, sources in corpus.items():
            earlier = found.setdefault(side, [])
            if earlier and isinstance(earlier[0], Origin) != isinstance(sources[0], Origin):
                raise DataError(
                    f"Of {name_of(earlier[0])} and {name_of(sources[0])}, one holds token ids and "
                    "the other text. Give only one kind."
                )
            names = set(map(name_of, earlier))
            for source in sources:
                if isinstance(source, Origin) and source.name in names:
                    source = replace(source, name=f"{source.name}({number})")
                earlier.append(source)
    return found


def refuse_partial_validation(corpora: Sequence[dict[str, Found]]) -> None:
    lacking = [corpus for corpus in corpora if "val" not in corpus]
    if 0 < len(lacking) < len(corpora):
        own = next(corpus["val"][0] for corpus in corpora if "val" in corpus)
        other = lacking[0]["train"][0]
        raise DataError(
            f"{name_of(own)} is one corpus's validation data, but {name_of(other)} has none. "
            "Pass val=, or name only the training files to hold out from every corpus."
        )


def name_of(source: Origin | File | Shard) -> str:
    return source.path if isinstance(source, File) else source.name


def source_name(data: Any, sources: Found) -> str:
    """Names the data in the cache. A folder or glob keeps its name when its files change."""
    if isinstance(data, list) and all(map(is_address, data)):
        return ", ".join(File.at(given).identity for given in data)
    return ", ".join(one.identity for one in sources if isinstance(one, Origin))


def _origins(data: Any, split: str, formats: Sequence[str]) -> tuple[dict[str, Any], Ledger]:
    ledger, is_list = Ledger(), isinstance(data, list) and len(data) > 1
    return find_origins(data, split, formats, ledger, natural=not is_list), ledger


def _classified(origins: list[Origin], is_binary: bool) -> Found:
    origins = [o for o in origins if o.file is None or o.file.suffix != ".idx"] or origins
    binary = {o.name: o.file for o in origins if o.file and _holds_ids(o.file, is_binary)}
    if not binary:
        return origins
    for origin in origins:
        if origin.name not in binary:
            raise DataError(
                f"{next(iter(binary))} holds token ids, but {origin.name} holds text. "
                "Give only one kind."
            )
    return [binary[origin.name] for origin in origins]


def _holds_ids(file: File, is_binary: bool) -> bool:
    if file.format in files.SUFFIXES:
        if file.compression:
            raise DataError(f"{file} is compressed, so it cannot be mapped. Unpack it first.")
        return True
    if file.format in reading.SUFFIXES:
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
    """A list of strings holds documents unless one of them looks like a file or a Hub name."""
    if not isinstance(data, list | tuple) or not all(isinstance(item, str) for item in data):
        return False
    endings = (*files.SUFFIXES, *reading.SUFFIXES, ".idx")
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
