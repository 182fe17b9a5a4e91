"""Checks by their dates that the steps of each series follow one another."""

import numpy as np

from datamodules.arrays.column import Column
from datamodules.errors import DataError

_LONGEST_EVEN_STEP = 1.5  # Times the usual step. Months and days differ a little in length.
_MOST_BREAKS = 0.05  # With a larger share of uneven steps, as over weekends, they are the rule.


def find_breaks(
    times: Column, name: str, order: np.ndarray | None, series_starts: np.ndarray
) -> tuple[np.ndarray, str | None]:
    """The steps that come after missing dates or repeat one, and what the summary should say.

    Raises `DataError` if the rows are out of order.

    Args:
        times: Each row's date, in each way that it can be read.
        order: The row of each step, unless they are the same.
    """

    def describe(step: int) -> str:
        return times.describe_row(int(step if order is None else order[step]))

    readings = times.span(0, len(times)).reshape(len(times), -1).T
    if order is not None:
        readings = readings[:, order]
    values = min(readings, key=_count_faults)
    no_breaks = np.empty(0, np.int64)
    dated = np.flatnonzero(~np.isnan(values))
    if 2 * len(dated) < len(values):
        return no_breaks, f"The dates in {name!r} cannot be read, so their order is not checked."
    is_within_series = np.diff(series_starts.searchsorted(dated, side="right")) == 0
    steps = dated[1:][is_within_series]
    # Rows without a date share the time between their neighbours.
    lengths = (np.diff(values[dated]) / np.diff(dated))[is_within_series]
    if not len(steps):
        return no_breaks, None
    fault, faulty = "goes back in time", steps[lengths < 0]
    if not len(faulty) and np.mean(lengths == 0) >= 0.5:
        fault, faulty = "repeats its dates", steps[lengths == 0]
    if len(faulty):
        raise DataError(
            f"The column {name!r} {fault} at {describe(faulty[0])}. Sort the rows from the "
            f"oldest to the newest, and pass group_by if there are several series. If the order "
            f"is right, pass ignore=[{name!r}]."
        )
    uneven = steps[(lengths == 0) | (lengths > _LONGEST_EVEN_STEP * np.median(lengths))]
    if not len(uneven):
        return no_breaks, None
    found = f"{name!r} skips or repeats dates at {len(uneven):,} rows, first {describe(uneven[0])}."
    if len(uneven) > max(_MOST_BREAKS * len(steps), 1):
        return no_breaks, f"{found} That is taken to be the series' rhythm, and windows span them."
    return uneven, f"{found} No window spans them, unless you pass ignore=[{name!r}]."


def _count_faults(values: np.ndarray) -> tuple[int, int, int]:
    """The better reading has more dates, then fewer steps back, then fewer long steps."""
    lengths = np.diff(values)
    forward = lengths[lengths > 0]
    usual = np.median(forward) if len(forward) else 0
    long_steps = forward > _LONGEST_EVEN_STEP * usual
    return int(np.isnan(values).sum()), int((lengths < 0).sum()), int(long_steps.sum())
