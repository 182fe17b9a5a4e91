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
from benchmarks.harness import epoch_of, median_rates, print_setting, print_table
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
    "256B": Case("256 B, batch 1,024", "256B", (1 << 21, 64), "float32", 1024),
    "4KB": Case("4 KB, batch 64", "4KB", (1 << 18, 1024), "float32", 64),
    "150KB": Case("150 KB, batch 64", "150KB", (8192, 3, 224, 224), "uint8", 64),
    "cold": Case("4 KB, not in the page cache", "4KB", (1 << 18, 1024), "float32", 64, True),
    # The page cache is of as little use here as for a file far larger than memory.
    "sparse": Case("The same, 1% of 4 GB", "4GB", (1 << 20, 1024), "float32", 64, True, 10_000),
    "beyond": Case(
        "4 KB, beyond memory",
        "beyond",
        (ROWS_BEYOND_MEMORY, 1024),
        "float32",
        64,
        beyond_memory=True,
    ),
}
LOADERS = {"per-row": peers.per_row, "datasets": peers.hugging_face, "litdata": peers.lit}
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


def copy_all(x, batch):
    """All rows in order into one reused batch, on one thread."""
    for start in range(0, len(x), len(batch)):
        rows = x[start : start + len(batch)]
        batch[: len(rows)] = rows
    return len(x)


def warm_rates(case, folder, names, rounds):
    load(folder)
    x = peers.mapped(folder)[0]
    contenders = {
        "ours": epoch_of(ours(case, folder)),
        "bare": epoch_of(peers.Bare(folder, case.batch_size)),
        "copy": partial(copy_all, x, np.empty_like(x[: case.batch_size])),
    }
    workers = {}
    for name in names:
        make = partial(LOADERS[name], folder, case.batch_size)
        workers[name] = best_workers(make)
        contenders[name] = peers.Stretches(make(workers[name]), 0.5)
        if workers[name]:
            contenders[f"rest after {name}"] = rest
    return median_rates(contenders, rounds), workers


def beyond_memory_rates(case, folder, names, rounds):
    """Five seconds at a turn, from a page cache that is as full of the file as it can be."""
    x = peers.mapped(folder)[0]
    copy = partial(copy_all, x, np.empty_like(x[: case.batch_size]))
    copy_rate = median_rates({"copy": copy}, rounds=1, warm_up=False)
    loaders = {"ours": ours(case, folder), "bare": peers.Bare(folder, case.batch_size)}
    loaders["bare, MADV_RANDOM"] = advised = peers.Bare(folder, case.batch_size)
    advised.x.base.base.madvise(mmap.MADV_RANDOM)
    for name, workers in itertools.product(names, (0, usable_cores(), 4 * usable_cores())):
        loaders[name, workers] = LOADERS[name](folder, case.batch_size, workers)
    contenders = {name: peers.Stretches(loader, 5) for name, loader in loaders.items()}
    return with_best_workers(median_rates(contenders, rounds) | copy_rate)


def with_best_workers(rates):
    """Rates by `(name, workers)` become each name's best, and the workers that it took."""
    tried = sorted((key for key in rates if isinstance(key, tuple)), key=rates.get)
    return rates | {key[0]: rates[key] for key in tried}, dict(tried)


def cold_rates(case, folder, names, rounds):
    """Whole epochs, each from files that were just evicted. Opening them is not timed."""
    rows = ours(case, folder).dataset.rows.array() if case.subset else None
    makers = {"ours": partial(ours, case, folder)}
    makers["bare"] = partial(peers.Bare, folder, case.batch_size, rows)
    for name in names:
        for workers in sorted({0, usable_cores()}):
            subset = {"rows": rows} if case.subset else {}
            makers[name, workers] = partial(
                LOADERS[name], folder, case.batch_size, workers, **subset
            )
    makers["copy"] = lambda: peers.mapped(folder)[0]
    rates = {name: [] for name in makers}
    for _ in range(rounds):
        for name, make in makers.items():
            evict(folder)
            loader = make()
            start = time.perf_counter()
            if name == "copy":
                count = copy_all(loader, np.empty_like(loader[: case.batch_size]))
            else:
                count = epoch_of(loader)()
            rates[name].append(count / (time.perf_counter() - start))
            del loader
    return with_best_workers({name: np.median(values) for name, values in rates.items()})


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scratch", type=Path)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES)[:-1])
    parser.add_argument("--without", nargs="*", choices=LOADERS, default=[])
    parser.add_argument("--rounds", type=int, default=5, help="0 only writes the data")
    args = parser.parse_args()
    warnings.simplefilter("ignore", UserWarning)
    print_setting("numpy", "torch", *(name for name in WRITERS if name not in args.without))
    table = []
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
        rates, workers = timed(case, folder, names, args.rounds)
        for name in filter(rates.get, ("ours", "bare", "bare, MADV_RANDOM", *names)):
            rate, label = rates[name], f"{name}, {workers[name]} workers" if name in names else name
            shares = f"{rates['ours'] / rate:.2f}x", f"{rate / rates['copy']:.1%}"
            table.append([case.title, label, f"{rate:,.0f}", *shares])
    print_table(["Rows", "Loader", "Rows/s", "Ours against it", "Share of a plain copy"], table)


if __name__ == "__main__":
    main()
