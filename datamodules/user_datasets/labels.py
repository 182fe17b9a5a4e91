"""Finding the labels of a torch `Dataset` without reading its samples."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from torch.utils.data import ConcatDataset, Subset, TensorDataset

from datamodules.errors import DataError
from datamodules.loading.augmented import LABEL_KEYS
from datamodules.targets.classes import label_array


def stored_labels(dataset: Any) -> np.ndarray | None:
    """Class numbers from where data sets usually keep them, or None."""
    if isinstance(dataset, Subset):
        whole = stored_labels(dataset.dataset)
        return None if whole is None else whole[np.asarray(dataset.indices)]
    if isinstance(dataset, ConcatDataset):
        found = [labels for d in dataset.datasets if (labels := stored_labels(d)) is not None]
        return np.concatenate(found) if len(found) == len(dataset.datasets) else None
    if getattr(dataset, "target_transform", None) is not None:
        return None  # What is stored is not what comes out.
    if isinstance(dataset, TensorDataset):
        stored = dataset.tensors[1] if len(dataset.tensors) == 2 else None
    elif hasattr(dataset, "select_columns") and "label" in dataset.column_names:
        stored = dataset.with_format("arrow").select_columns(["label"])[:]["label"].to_numpy()
    else:
        stored = getattr(dataset, "targets", getattr(dataset, "labels", None))
    try:
        labels = label_array(stored)
    except (DataError, ValueError, TypeError):
        return None
    return labels if len(labels) == len(dataset) and are_class_numbers(labels) else None


def are_class_numbers(labels: np.ndarray) -> bool:
    # Far larger numbers are ids or regression targets.
    return labels.dtype.kind in "iu" and labels.min() >= 0 and labels.max() < max(len(labels), 1e5)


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
