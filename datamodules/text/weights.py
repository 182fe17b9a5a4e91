"""The `weights` argument, which gives each source of text its share of an epoch."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from datamodules.common import checks
from datamodules.errors import DataError


def weighted_sources(data: Any, weights: Any) -> tuple[list[Any], np.ndarray | None]:
    """The sources in `data`, and their weights. Without weights, all of it is one source."""
    if weights is None:
        return [data], None
    if not isinstance(weights, Iterable) or isinstance(weights, str | Mapping):
        raise DataError(f"weights must list a number for each source, not {weights!r}.")
    checked = np.array([checks.number("weights", weight) for weight in weights])
    if not isinstance(data, list | tuple) or len(data) != len(checked):
        count = len(data) if isinstance(data, list | tuple) else 1
        raise DataError(
            f"data must list as many sources as there are weights, but it has {count:,} for "
            f"{len(checked):,}."
        )
    if not checked.any():
        raise DataError("weights must not all be 0.")
    return list(data), checked
