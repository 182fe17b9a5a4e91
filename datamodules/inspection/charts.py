"""The numbers behind the bar charts and histograms."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from datamodules.inspection.figures import number
from datamodules.preparing.viewer import Histogram

_BINS = 36
_LARGEST_CLASSES, _SMALLEST_CLASSES = 20, 10
_SKEW_FOR_A_LOG_AXIS = 12
_LOWEST_BAR = 0.02


class Bar(NamedTuple):
    start: float
    stop: float
    samples: int
    height: float
    is_beyond: bool


class Chart(NamedTuple):
    """A histogram. It has no bars if all values are the same."""

    title: str
    low: float
    high: float
    facts: list[str]
    bars: list[Bar]


class ClassChart(NamedTuple):
    """Each line is a class's name, with its count before and, if there is any, after balancing."""

    largest: list[tuple[Any, list[int]]]
    hidden: int
    smallest: list[tuple[Any, list[int]]]
    most: int
    is_balanced: bool


def binned(histogram: Histogram) -> Chart | None:
    """The chart of the finite values, if there are any."""
    title, values, mark = histogram
    values = np.asarray(values, np.float64).reshape(-1)
    if not len(values := values[np.isfinite(values)]):
        return None
    low, median, high = np.percentile(values, [0, 50, 100], method="lower")
    if low == high:
        return Chart(title, low, high, [], [])
    facts = [f"median {number(median)}"]
    if low > 0 and high > _SKEW_FOR_A_LOG_AXIS * median:
        edges = np.geomspace(low, high, _BINS + 1)
        facts.append("log scale")
    elif (values == values.round()).all():  # Each bin takes equally many whole numbers.
        width = np.ceil((high - low + 1) / _BINS)
        edges = low + width * np.arange(np.ceil((high - low + 1) / width) + 1)
    else:
        edges = np.linspace(low, high, _BINS + 1)
    if mark:
        facts.append(f"{mark[0]} {number(mark[1])}")
    limit = mark[1] if mark and high >= mark[1] else np.inf
    counts = np.histogram(values, edges)[0]
    heights = np.where(counts > 0, np.maximum(counts / counts.max(), _LOWEST_BAR), 0)
    bars = list(map(Bar, edges, edges[1:], counts, heights, (edges[:-1] + edges[1:]) / 2 >= limit))
    return Chart(title, low, high, facts, bars)


def class_chart(classes: Sequence[Any], before: np.ndarray, after: np.ndarray | None) -> ClassChart:
    """Samples of each class, largest first. `after` is an epoch's, if classes are balanced."""
    counts = np.stack([before] if after is None else [before, after], axis=1)
    lines = [(classes[at], counts[at].tolist()) for at in np.argsort(-before, kind="stable")]
    most, is_balanced = max(counts.max(), 1), after is not None
    hidden = len(lines) - _LARGEST_CLASSES - _SMALLEST_CLASSES
    if hidden < 2:
        return ClassChart(lines, 0, [], most, is_balanced)
    largest, smallest = lines[:_LARGEST_CLASSES], lines[-_SMALLEST_CLASSES:]
    return ClassChart(largest, hidden, smallest, most, is_balanced)
