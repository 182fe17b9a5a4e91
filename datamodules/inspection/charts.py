"""Bar charts and histograms in plain HTML, so that they fit any width without a script."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from datamodules.inspection.markup import Html, number, shortened, tag

_BINS = 36
_LARGEST_CLASSES, _SMALLEST_CLASSES = 20, 10
_SKEW_FOR_A_LOG_AXIS = 12


def histogram(title: str, values: np.ndarray, mark: tuple[str, float] | None = None) -> Html | None:
    """`mark` is a name and a value. The bars beyond it stand out."""
    values = np.asarray(values, np.float64).reshape(-1)
    if not len(values := values[np.isfinite(values)]):
        return None
    low, median, high = np.percentile(values, [0, 50, 100], method="lower")
    if low == high:
        return tag("figure.chart", tag("h3", title), tag("p.constant", f"All {number(low)}"))
    is_log = low > 0 and high > _SKEW_FOR_A_LOG_AXIS * median
    edges = (np.geomspace if is_log else np.linspace)(low, high, _BINS + 1)
    if not is_log and (values == values.round()).all():  # Bins of equally many whole numbers.
        width = np.ceil((high - low + 1) / _BINS)
        edges = low + width * np.arange(np.ceil((high - low + 1) / width) + 1)
    counts = np.histogram(values, edges)[0]
    bars = (
        tag(
            "i.beyond" if mark and (start + stop) / 2 >= mark[1] and high >= mark[1] else "i",
            style=f"height:{max(count / counts.max(), 0.02 * bool(count)):.1%}",
            title=f"{number(start)} to {number(stop)}: {count:,}",
        )
        for start, stop, count in zip(edges, edges[1:], counts, strict=False)
    )
    facts = [f"median {number(median)}", *(["log scale"] * bool(is_log))]
    facts += [f"{mark[0]} {number(mark[1])}"] if mark else []
    ticks = (number(low), number(edges[len(edges) // 2]) if len(counts) > 9 else "", number(high))
    return tag(
        "figure.chart",
        tag("h3", title),
        tag("p.muted", " · ".join(facts)),
        tag("div.bins", bars),
        tag("div.axis", (tag("span", tick) for tick in ticks)),
    )


def class_bars(classes: Sequence[Any], before: np.ndarray, after: np.ndarray | None) -> Html:
    """Samples of each class, largest first. `after` is an epoch's, if classes are balanced."""
    series = [("before", before)] + ([] if after is None else [("after", after)])
    most = max(max(counts.max() for _, counts in series), 1)

    def bar(kind: str, count: int) -> Html:
        width = f"width:calc((100% - 5.5em)*{count / most:.4f})"
        return tag(f"div.bar.{kind}", tag("i", style=width), f"{count:,}")

    def line(label: int) -> list[Html]:
        bars = (bar(kind, int(counts[label])) for kind, counts in series)
        return [tag("div.name", shortened(classes[label], 60)), tag("div", bars)]

    order = np.argsort(-before, kind="stable").tolist()
    hidden = len(order) - _LARGEST_CLASSES - _SMALLEST_CLASSES
    lines: list[Any] = list(map(line, order if hidden < 2 else order[:_LARGEST_CLASSES]))
    if hidden >= 2:
        lines.append([tag("div"), tag("div.muted", f"{hidden:,} more classes")])
        lines += map(line, order[-_SMALLEST_CLASSES:])
    keys = {"before": "in the training split", "after": "in each epoch, after balancing"}
    legend = (tag(f"span.key.{kind}", keys[kind]) for kind, _ in series)
    return tag("figure.chart", tag("p.legend", legend), tag("div.classes", lines))
