"""Class names, their order, and the numbers that labels get from it."""

import math
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch

from datamodules.common.missing import is_present
from datamodules.common.plain_text import some
from datamodules.errors import DataError

UNLABELLED = -1  # The class number of a sample that has no class.

_LARGEST_COUNTED_VALUE = 1 << 20
_LARGEST_CLASS_NUMBER = 100_000
_LONGEST_SYMBOL = 2  # "A" and "a", or "CO" and "Co", are different things.


def check_class_names(classes: Any) -> list[str] | None:
    """The `classes` argument as a list of distinct names."""
    if classes is None:
        return None
    is_ordered = isinstance(classes, Iterable) and not isinstance(classes, str | set | dict)
    names = list(map(str, classes)) if is_ordered else []
    if not names:
        raise DataError(f"classes must be a list of class names in label order, not {classes!r}.")
    name, count = Counter(names).most_common(1)[0]
    if count > 1:
        raise DataError(f"classes names {name!r} {count} times. Name each class once.")
    return names


def in_numeric_order(names: Iterable[str]) -> list[str]:
    """Whole numbers by their value, and then all other names by their spelling."""

    def rank(name: str) -> tuple[float, str]:
        return int(name) if re.fullmatch(r"-?\d{1,30}", name) else math.inf, name

    return sorted(names, key=rank)


def without_gaps(labels: list[Any]) -> list[Any]:
    """The classes of sorted labels. 0, 1 and 3 lack only a sample of 2, but 0, 4 and 9 are ids."""
    counts_from_zero = bool(labels) and type(labels[0]) is int and labels[0] == 0
    if counts_from_zero and labels[-1] + 1 < 2 * len(labels):
        return list(range(labels[-1] + 1))
    return labels


def are_class_numbers(labels: np.ndarray) -> bool:
    """Whether labels can be used as they are. Far larger numbers are ids or values."""
    if labels.dtype.kind not in "iu":
        return False
    return bool(labels.min() >= 0 and labels.max() < max(len(labels), _LARGEST_CLASS_NUMBER))


def plain_labels(labels: np.ndarray) -> list[Any]:
    """Python values, in which whole numbers that were stored as floats are whole again."""
    return [
        int(label) if isinstance(label, float) and label.is_integer() else label
        for label in labels.tolist()
    ]


def distinct_labels(labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The distinct labels in order, and each label's place among them."""
    is_whole = labels.dtype.kind in "iu" and len(labels)
    if is_whole and labels.min() >= 0 and labels.max() < _LARGEST_COUNTED_VALUE:
        indices = labels.astype(np.intp, copy=False)
        seen = np.bincount(indices) > 0  # Counting is much faster than sorting.
        return np.flatnonzero(seen).astype(labels.dtype), (np.cumsum(seen) - 1)[indices]
    distinct, places = np.unique(labels, return_inverse=True)
    return distinct, places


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
        missing = np.flatnonzero(~is_present(array))
        if len(missing):
            raise DataError(f"labels has no value for sample {missing[0]}. Fill or remove it.")
    if array.dtype.kind == "O":
        return np.array(array.tolist())
    return np.char.decode(array, "utf-8") if array.dtype.kind == "S" else array


def encode_labels(
    labels: Any, classes: Sequence[Any] | None = None
) -> tuple[list[Any], np.ndarray]:
    """The classes, by default the distinct labels in order, and each label's place among them."""
    distinct, places = distinct_labels(label_array(labels))
    if classes is None:
        return distinct.tolist(), places
    names = plain_labels(distinct)
    numbers = class_numbers(names, classes)
    for position in np.flatnonzero(numbers == UNLABELLED)[:1]:
        raise DataError(f"The label {names[position]!r} is not among the {len(classes):,} classes.")
    return list(classes), numbers[places]


def class_numbers(labels: Iterable[Any], classes: Sequence[Any]) -> np.ndarray:
    """Each label's place in `classes` as int64, or `UNLABELLED` if it has none."""
    place_of = {name: place for place, name in enumerate(classes)}
    return np.fromiter((place_of.get(label, UNLABELLED) for label in labels), np.int64)


def notes_on_odd_classes(classes: Sequence[str]) -> Iterator[str]:
    """Points out names that differ only as hands slip, such as "cat", "Cat" and "cat."."""
    firsts: dict[str, str] = {}
    variants = {}
    for name in classes:
        key = re.sub(r"[\x00-\x20.]+$", "", unicodedata.normalize("NFKC", name)).casefold()
        if len(key) > _LONGEST_SYMBOL and firsts.setdefault(key, name) != name:
            variants[name] = firsts[key]
    if variants:
        yield f"{some(variants)} and {some(variants.values())} are separate classes."
