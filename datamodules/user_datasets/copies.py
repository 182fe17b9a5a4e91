"""Finds the samples that a data set holds more than once, so that a split keeps them together."""

from collections import defaultdict
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch.utils.data import ConcatDataset, Subset, TensorDataset

from datamodules.arrays.column import Column
from datamodules.arrays.copies import OVERLAP, find_copies
from datamodules.arrays.inputs import as_array
from datamodules.arrays.overlap import window_gap
from datamodules.arrays.shard import Shard
from datamodules.cache import Cache
from datamodules.loading.hashing import derive_key, hash_names, hash_numbers
from datamodules.preparing.report import Report
from datamodules.preparing.split_data import SplitData, Splits
from datamodules.sources.hub import is_instance
from datamodules.user_datasets.labels import per_sample, unwrapped
from datamodules.user_datasets.row_hashes import row_hashes


def kept_together(train: SplitData[Any], cache: Cache, report: Report) -> SplitData[Any]:
    """The training data, marked so that holding out validation rows leaks nothing."""
    dataset = train.data
    inputs = _input_columns(dataset)
    if inputs and (gap := window_gap(inputs, None)):
        report.note("The samples are overlapping windows, so the last ones are held out.")
        return replace(train, hold_out="tail", gap=gap + 1)
    is_wrapper = isinstance(dataset, Subset | ConcatDataset)
    if not (inputs or is_wrapper or is_instance(dataset, "datasets", "Dataset")):
        return train
    (identities,) = _identities([dataset], cache)
    _, firsts, groups = np.unique(identities, return_index=True, return_inverse=True)
    if copies := len(dataset) - len(firsts):
        report.note(f"{copies:,} samples are copies of others. They stay on one side of the split.")
        return replace(train, split_keys=firsts[groups].astype(np.uint64))
    return train


def flag_overlap(splits: Splits, report: Report) -> None:
    """Flags the training samples that the user's val or test data takes from the same data set."""
    train = splits["train"]
    own = set(map(id, unwrapped(train.data)))
    for name in ("val", "test"):
        if name in splits and own & set(map(id, unwrapped(splits[name].data))):
            trained, held_out = _identities([train.data, splits[name].data])
            rows = train.rows.array()
            rows = rows[np.isin(trained[rows], held_out)]
            reason = f"it is in {name} too"
            report.add(OVERLAP, "flagged", "train", train.names_of(rows), reason, rows=rows)


def _identities(datasets: list[Any], cache: Cache | None = None) -> list[Any]:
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
            hashes = row_hashes(one, cache)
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
