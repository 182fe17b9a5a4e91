"""Timing in turns, so that a noisy machine slows all contenders alike, and keeping the results."""

import importlib.metadata
import json
import multiprocessing
import platform
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

from benchmarks import page
from datamodules.loading.machine import usable_cores

Contenders = Mapping[Any, Callable[[], Any]]
_versions: dict[str, str] = {}


def take_turns(contenders: Contenders, rounds: int, warm_up: bool = False) -> dict[Any, list]:
    """What each contender returns in each round, without the round that warms up."""
    samples = {name: [] for name in contenders}
    for _ in range(rounds + warm_up):
        for name, measure in contenders.items():
            samples[name].append(measure())
    return {name: values[warm_up:] for name, values in samples.items()}


def seconds_of(work: Callable, *arguments: Any) -> float:
    start = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - start


def rate_of(work: Callable[[], float]) -> float:
    """Units a second, where `work` returns the units that it did."""
    start = time.perf_counter()
    units = work()
    return units / (time.perf_counter() - start)


def sample_rates(contenders: Contenders, rounds: int = 5, warm_up: bool = True) -> dict[Any, list]:
    """Each contender's rate in each round. A contender does its work and returns the units."""
    timed = {name: partial(rate_of, work) for name, work in contenders.items()}
    return take_turns(timed, rounds, warm_up)


def median_rates(contenders: Contenders, rounds: int = 5, warm_up: bool = True) -> dict[Any, float]:
    rates = sample_rates(contenders, rounds, warm_up)
    return {name: statistics.median(values) for name, values in rates.items()}


def epoch_of(loader: Iterable, key: int | str = 0) -> Callable[[], int]:
    """A contender that takes one whole epoch, and counts the samples in each `batch[key]`."""
    return lambda: sum(len(batch[key]) for batch in loader)


def in_a_child(work: Callable, *arguments: Any) -> Any:
    """What `work` returns in a forked process, which leaves no threads or settings behind."""
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    child = context.Process(target=lambda: sender.send(work(*arguments)))
    child.start()
    sender.close()
    try:
        return receiver.recv()
    except EOFError:
        raise RuntimeError("A contender failed; its error is above.") from None
    finally:
        child.join()


def only(samples: Mapping[str, list], names: Iterable[str]) -> dict[str, list]:
    return {name: samples[name] for name in names}


def record(
    work: str, unit: str, ours: Sequence[float], peers: Mapping[str, Sequence[float]] | None = None
) -> None:
    """Prints a comparison, and puts it into the running benchmark's file in `results/`.

    It replaces an earlier result for the same work. More is better if the unit ends in "/s", and
    less otherwise. Peers whose names agree up to the first comma are settings of one library.
    """

    def rounded(samples):
        return [float(f"{sample:.5g}") for sample in samples]

    benchmark = Path(sys.argv[0]).stem
    result = {
        "work": work,
        "unit": unit,
        "ours": rounded(ours),
        "peers": {name: rounded(samples) for name, samples in (peers or {}).items()},
        "command": " ".join([f"python -m benchmarks.{benchmark}", *map(_no_folder, sys.argv[1:])]),
        "hardware": f"{usable_cores()} cores of {_processor()}",
        "commit": _commit(),
        "versions": _versions,
    }
    print(page.line_of(page.cells_of(result)), flush=True)
    by_work = {one["work"]: one for one in [*page.read_results(benchmark), result]}
    lines = ",\n".join(map(json.dumps, by_work.values()))
    page.RESULTS.mkdir(exist_ok=True)
    (page.RESULTS / f"{benchmark}.json").write_text(f"[\n{lines}\n]\n", encoding="utf-8")


def _no_folder(argument: str) -> str:
    """Of a path on this machine, only the last name is kept."""
    option, equals, value = argument.rpartition("=")
    path = Path(value)
    return option + equals + (path.name if path.is_absolute() or path.exists() else value)


def _processor() -> str:
    path = Path("/proc/cpuinfo")
    found = path.exists() and re.search(r"model name\s*: (.+)", path.read_text(encoding="utf-8"))
    return found[1] if found else platform.machine()


def _commit() -> str:
    """The last commit that changed the code that is measured."""

    def git(*arguments):
        command = ["git", *arguments, "--", "datamodules", "augment", "recipes"]
        return subprocess.check_output(command, cwd=Path(__file__).parents[1], text=True).strip()

    commit = git("log", "-1", "--format=%h")
    return f"{commit} with changes" if git("status", "--porcelain") else commit


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    for row in chain([header, ["---"] * len(header)], rows):
        print(page.line_of(row), flush=True)
    print()


def print_setting(*packages: str) -> None:
    """The versions also go into each result that is recorded afterwards."""
    _versions["python"] = platform.python_version()
    _versions.update({name: importlib.metadata.version(name) for name in packages})
    print(f"{usable_cores()} cores of {_processor()}")
    print(", ".join(map(" ".join, _versions.items())), end="\n\n", flush=True)
