"""Class labels as users hold them, turned into class numbers."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from datamodules.errors import DataError


def label_array(labels: Any) -> np.ndarray:
    """One label for each sample, from a list, array, tensor or column."""
    if isinstance(labels, torch.Tensor):
        labels = labels.detach().cpu().numpy()
    array = np.asarray(labels)
    if array.ndim == 2 and array.shape[1] == 1:
        array = array[:, 0]
    if array.ndim != 1 or not len(array):
        raise DataError(f"labels must hold one label for each sample, not shape {array.shape}.")
    if array.dtype.kind in "fO":
        missing = np.flatnonzero((array != array) | (array == None))  # noqa: E711
        if len(missing):
            raise DataError(f"labels has no value for sample {missing[0]}. Fill or remove it.")
    if array.dtype.kind == "O":
        return np.array(array.tolist())
    return np.char.decode(array, "utf-8") if array.dtype.kind == "S" else array


def encode_labels(
    labels: Any, classes: Sequence[Any] | None = None
) -> tuple[list[Any], np.ndarray]:
    """The classes, by default the distinct labels in order, and each label's place among them."""
    found, numbers = np.unique(label_array(labels), return_inverse=True)
    if classes is None:
        return found.tolist(), numbers
    places = {name: place for place, name in enumerate(classes)}
    for name in found.tolist():
        if name not in places:
            raise DataError(f"The label {name!r} is not among the {len(classes):,} classes.")
    return list(classes), np.array([places[name] for name in found.tolist()])[numbers]
