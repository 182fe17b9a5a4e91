"""Interleaved timing: contenders take turns, so that a noisy machine slows them alike."""

import importlib.metadata
import platform
import statistics
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import chain

from datamodules.loading.machine import usable_cores


def median_rates(
    contenders: Mapping[str, Callable[[], float]], rounds: int = 5, warm_up: bool = True
) -> dict[str, float]:
    """Each contender's median units a second. A contender does its work and returns the units."""
    rates = {name: [] for name in contenders}
    for _ in range(rounds + warm_up):
        for name, work in contenders.items():
            start = time.perf_counter()
            units = work()
            rates[name].append(units / (time.perf_counter() - start))
    return {name: statistics.median(values[warm_up:]) for name, values in rates.items()}


def epoch_of(loader: Iterable) -> Callable[[], int]:
    """A contender that takes one whole epoch of `(x, y)` batches."""
    return lambda: sum(batch[0].shape[0] for batch in loader)


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    for row in chain([header, ["---"] * len(header)], rows):
        print("| " + " | ".join(map(str, row)) + " |", flush=True)
    print()


def print_setting(*packages: str) -> None:
    versions = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in packages)
    print(f"{platform.machine()}, {usable_cores()} cores, Python {platform.python_version()}")
    print(versions, end="\n\n", flush=True)
