"""Finding the labels of a torch `Dataset` without reading its samples."""

from typing import Any

import numpy as np
from torch.utils.data import ConcatDataset, Subset, TensorDataset

from datamodules.errors import DataError
from datamodules.labels import label_array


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
    elif "label" in getattr(dataset, "column_names", ()):
        stored = dataset.with_format(None)["label"]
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
    """A `collate_fn` that keeps only the labels of `(x, y)` samples."""
    if not all(isinstance(sample, tuple | list) and len(sample) > 1 for sample in samples):
        return [None] * len(samples)
    return [np.asarray(sample[1]).tolist() for sample in samples]
