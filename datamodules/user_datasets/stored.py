"""What a `Dataset` tells without running its code: its parts, labels, classes and copies."""

from collections import defaultdict
from collections.abc import Callable, Iterator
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
from datamodules.errors import DataError
from datamodules.loading.augmented import LABEL_KEYS
from datamodules.loading.hashing import derive_key, hash_names, hash_numbers
from datamodules.preparing.report import Report
from datamodules.preparing.split_data import Copies, Identities, Splits
from datamodules.sources.hub import dataset_identity, dataset_stamp, is_instance
from datamodules.targets.classes import UNLABELLED, are_class_numbers, label_array

_ROWS_AT_ONCE = 256
_MEDIA_FEATURES = ("Image", "Audio", "Video")
# Copies of a row usually differ in these columns.
_ID_COLUMNS = ("id", "idx", "index", "uid", "uuid", "__index_level_0__")


def unwrapped(dataset: Any) -> Iterator[Any]:
    """The data sets that really hold the samples."""
    if isinstance(dataset, Subset):
        yield from unwrapped(dataset.dataset)
    elif isinstance(dataset, ConcatDataset):
        for inner in dataset.datasets:
            yield from unwrapped(inner)
    else:
        yield dataset


def _per_sample(dataset: Any, values_of: Callable[[Any], np.ndarray | None]) -> np.ndarray | None:
    """A value for each sample, from those that `values_of` gives for each unwrapped data set."""
    if isinstance(dataset, Subset):
        whole = _per_sample(dataset.dataset, values_of)
        return None if whole is None else whole[np.asarray(dataset.indices, np.int64)]
    if isinstance(dataset, ConcatDataset):
        found = [_per_sample(inner, values_of) for inner in dataset.datasets]
        known = [values for values in found if values is not None]
        return np.concatenate(known) if len(known) == len(found) else None
    return values_of(dataset)


def stored_labels(dataset: Any) -> np.ndarray | None:
    """Class numbers from where data sets usually keep them, or None."""
    return _per_sample(dataset, _stored_labels)


def unlabelled_rows(dataset: Any) -> np.ndarray:
    """The rows whose `ClassLabel` is -1 or missing, which is how `datasets` says "no label"."""

    def is_unlabelled(inner: Any) -> np.ndarray:
        column = _class_label_column(inner)
        return np.zeros(len(inner), bool) if column is None else _class_numbers(inner, column) < 0

    has_column = any(map(_class_label_column, unwrapped(dataset)))
    marks = _per_sample(dataset, is_unlabelled) if has_column else None
    return np.empty(0, np.int64) if marks is None else np.flatnonzero(marks)


def _class_label_column(dataset: Any) -> str | None:
    if not is_instance(dataset, "datasets", "Dataset"):
        return None
    typed = [name for name, kind in dataset.features.items() if hasattr(kind, "int2str")]
    usual = [name for name in LABEL_KEYS if name in dataset.features]
    if usual:
        return usual[0] if usual[0] in typed else None
    return typed[0] if len(typed) == 1 else None


def _column(dataset: Any, name: str) -> Any:
    return dataset.with_format("arrow").select_columns([name])[:][name]


def _class_numbers(dataset: Any, column: str) -> np.ndarray:
    return _column(dataset, column).fill_null(UNLABELLED).to_numpy()


def _stored_labels(dataset: Any) -> np.ndarray | None:
    if _class_label_column(dataset) == "label":
        labels = _class_numbers(dataset, "label")
        return labels if (labels != UNLABELLED).any() else None
    if getattr(dataset, "target_transform", None) is not None:
        return None  # What is stored is not what comes out.
    if isinstance(dataset, TensorDataset):
        stored = dataset.tensors[1] if len(dataset.tensors) == 2 else None
    elif hasattr(dataset, "select_columns") and "label" in dataset.column_names:
        stored = _column(dataset, "label").to_numpy()
    else:
        stored = getattr(dataset, "targets", getattr(dataset, "labels", None))
    try:
        labels = label_array(stored)
    except (DataError, ValueError, TypeError):
        return None
    return labels if len(labels) == len(dataset) and are_class_numbers(labels) else None


def stored_class_names(dataset: Any) -> list[str]:
    while isinstance(dataset, Subset):
        dataset = dataset.dataset
    features = getattr(dataset, "features", None)
    label = features.get("label") if isinstance(features, dict) else None
    names = getattr(dataset, "classes", getattr(label, "names", None))
    return [str(name) for name in names] if isinstance(names, list | tuple | np.ndarray) else []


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
    return [_per_sample(dataset, lambda one: numbers[id(one)]) for dataset in datasets]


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
