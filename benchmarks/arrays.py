"""Shuffled epochs of memory-mapped rows, beside a per-row Dataset, NumPy, datasets and litdata.

python -m benchmarks.arrays SCRATCH_DIR [--cases ...] [--without datasets litdata]

The first run writes about 13 GB there. `--cases beyond` writes 1.3 times the machine's memory.
"""

import argparse
import gc
import itertools
import mmap
import os
import time
import warnings
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil

from benchmarks import arrays_peers as peers
from benchmarks.harness import (
    epoch_of,
    median_rates,
    print_setting,
    rate_of,
    record,
    sample_rates,
    take_turns,
)
from datamodules import MemmapDataModule
from datamodules.loading.machine import usable_cores


class Case(NamedTuple):
    title: str
    folder: str
    shape: tuple
    dtype: str
    batch_size: int
    cold: bool = False
    subset: int | None = None
    beyond_memory: bool = False


ROWS_BEYOND_MEMORY = int(1.3 * psutil.virtual_memory().total) // 4096
CASES = {
    "256B": Case("Shuffled 256 B rows", "256B", (1 << 21, 64), "float32", 1024),
    "4KB": Case("Shuffled 4 KB rows", "4KB", (1 << 18, 1024), "float32", 64),
    "150KB": Case("Shuffled 150 KB rows", "150KB", (8192, 3, 224, 224), "uint8", 64),
    "cold": Case(
        "4 KB rows that are not in the page cache", "4KB", (1 << 18, 1024), "float32", 64, True
    ),
    # The page cache is of as little use here as for a file far larger than memory.
    "sparse": Case(
        "1% of the rows of a 4 GB file", "4GB", (1 << 20, 1024), "float32", 64, True, 10_000
    ),
    "beyond": Case(
        "4 KB rows of a file larger than memory",
        "beyond",
        (ROWS_BEYOND_MEMORY, 1024),
        "float32",
        64,
        beyond_memory=True,
    ),
}
NUMPY = "NumPy loop"
LOADERS = {"Dataset": peers.per_row, "datasets": peers.hugging_face, "litdata": peers.lit}
WRITERS = {"datasets": peers.write_datasets, "litdata": peers.write_litdata}


def write(case, folder, formats):
    if not (folder / "y.npy").exists():
        folder.mkdir(parents=True, exist_ok=True)
        rng = np.random.default_rng(0)
        x = np.lib.format.open_memmap(folder / "x.npy", "w+", case.dtype, case.shape)
        for piece in np.array_split(x, x.nbytes >> 26):
            piece[:] = rng.integers(256, size=piece.shape, dtype="u1")
        x.flush()
        np.save(folder / "y.npy", rng.integers(10, size=case.shape[0]))
    for name in formats:
        if name in WRITERS and not (folder / name).exists():
            WRITERS[name](folder)
    ours(case, folder)


def ours(case, folder):
    options = {"batch_size": case.batch_size, "subset": case.subset, "cache_dir": folder / "cache"}
    data = MemmapDataModule(folder / "x.npy", folder / "y.npy", **options)
    data.prepare_data()
    return data.train_dataloader()


def evict(folder):
    """Drop these files from the page cache. Pages that are still mapped would stay."""
    gc.collect()
    for path in filter(Path.is_file, folder.rglob("*")):
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def load(folder):
    """Bring these files into the page cache."""
    buffer = bytearray(1 << 22)
    for path in filter(Path.is_file, folder.rglob("*")):
        with path.open("rb") as file:
            while file.readinto(buffer):
                pass


def rest():
    """Let a peer's workers finish reading ahead, or they would slow the next contender."""
    time.sleep(0.3)
    return 1


def best_workers(make):
    counts = sorted({0, min(usable_cores(), 4), usable_cores()})
    rates = {n: median_rates({"": peers.Stretches(make(n), 0.4)}, rounds=3)[""] for n in counts}
    return max(rates, key=rates.get)


def warm_rates(case, folder, names, rounds):
    load(folder)
    contenders = {
        "ours": epoch_of(ours(case, folder)),
        NUMPY: epoch_of(peers.Bare(folder, case.batch_size)),
    }
    rests = {}
    for name in names:
        make = partial(LOADERS[name], folder, case.batch_size)
        workers = best_workers(make)
        contenders[f"{name}, {workers} workers"] = peers.Stretches(make(workers), 0.5)
        if workers:
            contenders[f"rest after {name}"] = rests[f"rest after {name}"] = rest
    rates = sample_rates(contenders, rounds)
    return {name: samples for name, samples in rates.items() if name not in rests}


def beyond_memory_rates(case, folder, names, rounds):
    """Five seconds at a turn, from a page cache that is as full of the file as it can be."""
    load(folder)
    loaders = {"ours": ours(case, folder), NUMPY: peers.Bare(folder, case.batch_size)}
    loaders[f"{NUMPY}, MADV_RANDOM"] = advised = peers.Bare(folder, case.batch_size)
    advised.x.base.base.madvise(mmap.MADV_RANDOM)
    for name, workers in itertools.product(names, (0, usable_cores(), 4 * usable_cores())):
        loaders[f"{name}, {workers} workers"] = LOADERS[name](folder, case.batch_size, workers)
    contenders = {name: peers.Stretches(loader, 5) for name, loader in loaders.items()}
    return sample_rates(contenders, rounds)


def cold_rates(case, folder, names, rounds):
    """Whole epochs, each from files that were just evicted. Opening them is not timed."""
    rows = ours(case, folder).dataset.rows.array() if case.subset else None
    makers = {"ours": partial(ours, case, folder)}
    makers[NUMPY] = partial(peers.Bare, folder, case.batch_size, rows)
    subset = {"rows": rows} if case.subset else {}
    for name, workers in itertools.product(names, (0, usable_cores())):
        make = partial(LOADERS[name], folder, case.batch_size, workers, **subset)
        makers[f"{name}, {workers} workers"] = make

    def cold_rate(make):
        evict(folder)
        return rate_of(epoch_of(make()))

    return take_turns({name: partial(cold_rate, make) for name, make in makers.items()}, rounds)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scratch", type=Path)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES)[:-1])
    parser.add_argument("--without", nargs="*", choices=LOADERS, default=[])
    parser.add_argument("--rounds", type=int, default=5, help="0 only writes the data")
    args = parser.parse_args()
    warnings.simplefilter("ignore", UserWarning)
    print_setting("numpy", "torch", *(name for name in WRITERS if name not in args.without))
    for case in map(CASES.get, args.cases):
        folder = args.scratch / case.folder
        left_out = [*args.without, *(WRITERS if case.subset or case.beyond_memory else ())]
        names = [name for name in LOADERS if name not in left_out]
        write(case, folder, names)
        if not args.rounds:
            continue
        timed = (
            cold_rates if case.cold else beyond_memory_rates if case.beyond_memory else warm_rates
        )
        rates = timed(case, folder, names, args.rounds)
        record(case.title, "rows/s", rates.pop("ours"), rates)


if __name__ == "__main__":
    main()
