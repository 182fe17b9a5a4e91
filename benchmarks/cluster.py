"""Preparing on Dask workers, the part of it that one process must do, and a very large plan.

python -m benchmarks.cluster workers --photos FOLDER --work DIR    One and two one-core workers
python -m benchmarks.cluster merge --work DIR                      The caller's time and memory
python -m benchmarks.cluster plan                                  A billion images on 256 nodes

FOLDER has a folder of JPEG photos for each class. `workers` needs Linux and two cores.
"""

import argparse
import multiprocessing
import os
import tempfile
import threading
import time
import tracemalloc
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import partial
from itertools import islice, takewhile
from pathlib import Path

import numpy as np
import psutil

from benchmarks import image_folder_data
from benchmarks.harness import (
    in_a_child,
    print_setting,
    print_table,
    record,
    seconds_of,
    take_turns,
)
from benchmarks.scale import own_memory
from datamodules import ImageFolderDataModule
from datamodules.cache.shards import SHARD_BYTES
from datamodules.loading.order import EveryRow
from datamodules.loading.plan import Plan
from datamodules.loading.rest_of_epoch import EpochSegment, rest_of_epoch
from datamodules.loading.rows import Rows
from datamodules.loading.shard_shuffle import ShardShuffle

IMAGES, RANKS, BATCH_SIZE, IMAGE_BYTES = 10**9, 256 * 8, 32, 50_000


def workers(options):
    import distributed

    def pin(core):
        for thread in psutil.Process().threads():
            os.sched_setaffinity(thread.id, {core})

    root = image_folder_data.distinct_photos(options.photos, options.work, options.count)
    count = len(list(root.rglob("*.jpg")))

    def rate(executor):
        with tempfile.TemporaryDirectory(dir=options.work) as cache_dir:
            data = ImageFolderDataModule(root, storage="jpeg", cache_dir=cache_dir)
            return count / seconds_of(data.prepare, executor)

    loopback = {"host": "127.0.0.1", "dashboard_address": None}
    with (
        distributed.LocalCluster(n_workers=2, threads_per_worker=1, **loopback) as cluster,
        distributed.Client(cluster) as client,
    ):
        addresses = sorted(client.nthreads())
        for address, core in zip(addresses, sorted(os.sched_getaffinity(0)), strict=False):
            client.run(pin, core, workers=[address])
        executors = {
            "two": client.get_executor(pure=False),
            "Ours on one worker": client.get_executor(pure=False, workers=addresses[:1]),
            "no executor": None,
        }
        contenders = {name: partial(rate, executor) for name, executor in executors.items()}
        rates = take_turns(contenders, options.rounds, warm_up=True)
    record("Preparing photos on threads, without an executor", "images/s", rates.pop("no executor"))
    record("Preparing photos on two one-core Dask workers", "images/s", rates.pop("two"), rates)


def _callers_share(root, cache_dir, executor):
    """This process's CPU seconds, and the most memory of its own that it gains."""
    memory, is_done = [own_memory()], threading.Event()

    def watch():
        while not is_done.wait(0.02):
            memory.append(own_memory())

    threading.Thread(target=watch).start()
    start = time.process_time()
    ImageFolderDataModule(root, image_size=32, cache_dir=cache_dir).prepare(executor)
    is_done.set()
    return time.process_time() - start, max(memory) - memory[0]


def _measure_caller(root, small, cache_dir):
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as executor:
        _callers_share(small, cache_dir, executor)  # This loads the kernels.
        return _callers_share(root, cache_dir, executor)


def merge(options):
    """The difference between two sizes leaves out what does not grow with the data."""
    counts = options.count, 4 * options.count
    small, figures = image_folder_data.thumbnails(options.work, 500), {}
    for count in counts:
        root = image_folder_data.thumbnails(options.work, count)
        with tempfile.TemporaryDirectory(dir=options.work) as cache_dir:
            for stage in ("Listing, merging and checking", "Opening the finished cache"):
                share = in_a_child(_measure_caller, root, small, cache_dir)
                figures.setdefault(stage, []).append(share)
    rows = []
    for stage, (few, many) in figures.items():
        seconds, memory = (np.array(many) - few) / (counts[1] - counts[0])
        rows.append((stage, f"{seconds * 1e6:,.0f}", f"{memory:,.0f}"))
    print_table(["For each image", "CPU microseconds", "Bytes of memory"], rows)


def plan(options):
    shard_rows = SHARD_BYTES // IMAGE_BYTES
    full = Plan(EveryRow(Rows(IMAGES), True), "train", BATCH_SIZE, rank=5, world_size=RANKS)
    by_shards = replace(full, order=ShardShuffle(full.order, shard_rows))
    halfway = EpochSegment(RANKS, BATCH_SIZE, 1, len(full) // 2)
    fewer = replace(by_shards, world_size=RANKS // 2, accumulate=2)
    plans = {
        "Full shuffle": full,
        "Shard shuffle": by_shards,
        "Second half of that, on half the ranks": rest_of_epoch(fewer, 0, [halfway]),
    }
    rows = []
    for name, one in plans.items():
        start = time.process_time()
        next(steps := one.steps(0))
        first = time.process_time() - start
        count = 1 + sum(1 for _ in steps)
        whole = time.process_time() - start
        tracemalloc.start()
        list(islice(one.steps(0), 1))
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        rows.append((name, f"{count:,}", f"{first:.3f}", f"{whole:.2f}", f"{peak / 1e6:.0f}"))
    print_table(["One rank's plan", "Batches", "CPU s to the first", "CPU s for all", "MB"], rows)

    pool = takewhile(lambda step: step.positions[0] < by_shards.pool_starts[1], by_shards.steps(0))
    read = np.sort(np.concatenate([step.rows for step in pool]))
    runs = 1 + np.count_nonzero(np.diff(read) > 1)
    print(f"In a pool, a rank reads {len(read):,} images in {runs} runs of neighbours.")


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parts = {"workers": workers, "merge": merge, "plan": plan}
    parser.add_argument("part", choices=parts)
    parser.add_argument("--photos", type=Path)
    parser.add_argument("--work", type=Path, default=Path(tempfile.gettempdir()))
    parser.add_argument("--count", type=int, default=10_000, help="the number of images")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    print_setting("numpy", "distributed")
    parts[options.part](options)


if __name__ == "__main__":
    main()
