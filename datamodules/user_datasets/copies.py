"""Finds the samples that a data set holds more than once, without running its code."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import msgspec
import numpy as np
import pyarrow
import torch
import xxhash
from torch.utils.data import ConcatDataset, Subset, TensorDataset

from datamodules.arrays.column import Column
from datamodules.arrays.copies import OVERLAP, find_copies
from datamodules.arrays.derived import cached_results
from datamodules.arrays.inputs import as_array
from datamodules.arrays.overlap import window_gap
from datamodules.arrays.shard import Shard
from datamodules.cache import Cache
from datamodules.loading.augmented import LABEL_KEYS
from datamodules.loading.hashing import derive_key, hash_names, hash_numbers
from datamodules.preparing.report import Report
from datamodules.preparing.split_data import Copies, Identities, Splits
from datamodules.sources.hub import dataset_identity, dataset_stamp, is_instance
from datamodules.user_datasets.labels import per_sample, unwrapped

_ROWS_AT_ONCE = 256
_MEDIA_FEATURES = ("Image", "Audio", "Video")
# Copies of a row usually differ in these columns.
_ID_COLUMNS = ("id", "idx", "index", "uid", "uuid", "__index_level_0__")


def with_identities(splits: Splits, holds_out: bool, cache: Cache, report: Report) -> Splits:
    """Marks the copies within the training data, and those that val or test takes from it."""
    train = splits["train"]
    inputs = _input_columns(train.data) if holds_out else []
    if inputs and (gap := window_gap(inputs, None)):
        report.note("The samples are overlapping windows, so the last ones are held out.")
        train, compares_content = replace(train, hold_out="tail", gap=gap + 1), False
    else:
        is_wrapper = isinstance(train.data, Subset | ConcatDataset)
        is_table = is_instance(train.data, "datasets", "Dataset")
        compares_content = holds_out and (bool(inputs) or is_wrapper or is_table)

    parts: Splits = {"train": train}
    own = set(map(id, unwrapped(train.data)))
    for name in ("val", "test"):
        if name in splits and own & set(map(id, unwrapped(splits[name].data))):
            parts[name] = splits[name]
    if len(parts) == 1 and not compares_content:
        return splits | parts

    datasets = [part.data for part in parts.values()]
    hashes = np.concatenate(_sample_hashes(datasets, cache if compares_content else None))
    _, firsts, groups = np.unique(hashes, return_index=True, return_inverse=True)
    rows = np.flatnonzero(firsts[groups] != np.arange(len(hashes)))
    if compares_content and (count := np.count_nonzero(rows < len(train.data))):
        report.note(f"{count:,} samples are copies of others. They stay on one side of the split.")
    start = 0
    for split, part in parts.items():
        copies = Copies(rows, firsts[groups[rows]], start)
        identities = Identities(copies, drop_copies=False, noun="sample", leak_flag=OVERLAP)
        parts[split] = replace(part, identities=identities)
        start += len(part.data)
    return splits | parts


def _sample_hashes(datasets: list[Any], cache: Cache | None) -> list[Any]:
    """For each data set, a number for each sample that its copies share. No sample is read.

    Stored content is compared only if there is a cache for that to work in.
    """
    inner = {id(one): one for dataset in datasets for one in unwrapped(dataset)}
    numbers: dict[int, np.ndarray] = {}
    by_shape: dict[Any, dict[int, list[Column]]] = defaultdict(dict)
    for position, (key, one) in enumerate(inner.items()):
        if hasattr(one, "make_dataset") and len(getattr(one, "samples", ())) == len(one):
            numbers[key] = hash_names(str(path) for path, *_ in one.samples)  # An `ImageFolder`.
        else:
            numbers[key] = hash_numbers(derive_key(position), np.arange(len(one)))
        if cache is None:
            continue
        if columns := _input_columns(one):
            by_shape[tuple(column.row_shape for column in columns)][key] = columns
        elif is_instance(one, "datasets", "Dataset"):
            hashes = _row_hashes(one, cache)
            numbers[key] = numbers[key] if hashes is None else hashes
    for alike in by_shape.values():
        assert cache is not None
        copies = find_copies(list(alike.values()), cache)
        joined = np.concatenate([numbers[key] for key in alike])
        joined[copies.rows] = joined[copies.firsts]
        ends = np.cumsum([len(numbers[key]) for key in alike])
        numbers.update(zip(alike, np.split(joined, ends[:-1]), strict=True))
    return [per_sample(dataset, lambda one: numbers[id(one)]) for dataset in datasets]


def _input_columns(dataset: Any) -> list[Column]:
    """The tensors of a `TensorDataset` on the CPU. The last of several holds the labels."""
    if type(dataset) is not TensorDataset:
        return []
    tensors = dataset.tensors[:-1] or dataset.tensors
    if not all(t.is_cpu and t.layout == torch.strided and t.numel() for t in tensors):
        return []
    return [Column([Shard.of(as_array(tensor, "train"), "train")]) for tensor in tensors]


def _row_hashes(dataset: Any, cache: Cache) -> np.ndarray | None:
    """A hash of the stored inputs in each row of a `datasets.Dataset`, if it has any."""
    media = [n for n, kind in dataset.features.items() if type(kind).__name__ in _MEDIA_FEATURES]
    others = [n for n in dataset.column_names if n.lower() not in (*LABEL_KEYS, *_ID_COLUMNS)]
    names = media or others
    if not names or not len(dataset):
        return None

    def hash_all() -> Iterator[dict[str, np.ndarray]]:
        encode = msgspec.msgpack.Encoder(enc_hook=_plain).encode
        for table in dataset.with_format("arrow").select_columns(names).iter(_ROWS_AT_ONCE):
            rows = zip(*(_cells(table[name], name in media) for name in names), strict=True)
            hashes = [xxhash.xxh3_64_intdigest(encode(row)) for row in rows]
            yield {"hashes": np.array(hashes, np.uint64)}

    if not dataset.cache_files:  # It lies in memory, so it is small.
        return np.concatenate([result["hashes"] for result in hash_all()])
    source, stamp = dataset_identity(dataset), dataset_stamp(dataset)
    cached = cached_results(cache, "row-hashes", source, {}, stamp, hash_all)
    return np.array(cached["hashes"].array)


def _cells(column: pyarrow.ChunkedArray, is_media: bool) -> list[Any]:
    if is_media:  # A file is known by its content, whatever it was called.
        return [cell and (cell["bytes"] or cell["path"]) for cell in column.to_pylist()]
    if pyarrow.types.is_list(column.type) and not column.combine_chunks().flatten().null_count:
        return column.to_numpy().tolist()  # This makes no Python object of each token.
    return column.to_pylist()


def _plain(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return value.tolist() if value.dtype == object else value.tobytes()
    return str(value)
