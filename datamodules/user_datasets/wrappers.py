"""Looks through the `Subset` and `ConcatDataset` wrappers around users' data sets."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from torch.utils.data import ConcatDataset, Subset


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
