"""What a torch `Dataset` tells without reading its samples: its parts, labels and class names."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
from torch.utils.data import ConcatDataset, Subset, TensorDataset

from datamodules.errors import DataError
from datamodules.loading.augmented import LABEL_KEYS
from datamodules.sources.hub import is_instance
from datamodules.targets.classes import UNLABELLED, are_class_numbers, label_array


def unwrapped(dataset: Any) -> Iterator[Any]:
    """The data sets that really hold the samples."""
    if isinstance(dataset, Subset):
        yield from unwrapped(dataset.dataset)
    elif isinstance(dataset, ConcatDataset):
        for inner in dataset.datasets:
            yield from unwrapped(inner)
    else:
        yield dataset


def per_sample(dataset: Any, values_of: Callable[[Any], np.ndarray | None]) -> np.ndarray | None:
    """A value for each sample, from those that `values_of` gives for each unwrapped data set."""
    if isinstance(dataset, Subset):
        whole = per_sample(dataset.dataset, values_of)
        return None if whole is None else whole[np.asarray(dataset.indices, np.int64)]
    if isinstance(dataset, ConcatDataset):
        found = [per_sample(inner, values_of) for inner in dataset.datasets]
        known = [values for values in found if values is not None]
        return np.concatenate(known) if len(known) == len(found) else None
    return values_of(dataset)


def stored_labels(dataset: Any) -> np.ndarray | None:
    """Class numbers from where data sets usually keep them, or None."""
    return per_sample(dataset, _stored_labels)


def unlabelled_rows(dataset: Any) -> np.ndarray:
    """The rows whose `ClassLabel` is -1 or missing, which is how `datasets` says "no label"."""

    def is_unlabelled(inner: Any) -> np.ndarray:
        column = _class_label_column(inner)
        return np.zeros(len(inner), bool) if column is None else _class_numbers(inner, column) < 0

    has_column = any(map(_class_label_column, unwrapped(dataset)))
    marks = per_sample(dataset, is_unlabelled) if has_column else None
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


def labels_of(samples: list[Any]) -> list[Any]:
    """A `collate_fn` that keeps only each sample's class, or None where it has no single one."""
    return [_label_of(sample) for sample in samples]


def _label_of(sample: Any) -> int | str | None:
    label: Any = None
    if isinstance(sample, Mapping):
        label = next((sample[key] for key in LABEL_KEYS if key in sample), None)
    elif isinstance(sample, tuple | list) and len(sample) > 1:
        label = sample[1]
    if getattr(label, "shape", None) in ((), (1,)):
        label = label.item()
    return label if isinstance(label, int | str) else None
