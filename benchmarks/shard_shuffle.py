"""The shard shuffle: its accuracy on CIFAR-10 sorted by class, and its cost at a billion rows.

python -m benchmarks.shard_shuffle [CIFAR_DIR]
"""

import argparse
import statistics
import time
import tracemalloc
from itertools import islice

import numpy as np
import torch
from torch import nn

from benchmarks.harness import print_table
from datamodules import CIFAR10DataModule
from datamodules.loading.order import EveryRow
from datamodules.loading.plan import Plan
from datamodules.loading.rows import Rows
from datamodules.loading.shard_shuffle import ShardShuffle

PHOTOS_IN_A_SHARD = 36  # At 110 KB each.
BATCH_SIZE, EPOCHS, SEEDS = 128, 3, 4


def sorted_by_class(loader):
    """At half the size, which is enough for a small MLP."""
    halved = ((nn.functional.avg_pool2d(x, 2).flatten(1), y) for x, y in loader)
    x, y = map(torch.cat, zip(*halved, strict=True))
    order = y.argsort(stable=True)
    return x[order], y[order]


def accuracy(order, train, test, seed):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(768, 128), nn.BatchNorm1d(128), nn.ReLU(), nn.Linear(128, 10))
    plan = Plan(order, "train", BATCH_SIZE, seed)
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9, weight_decay=5e-4)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, EPOCHS * len(plan))
    for step in (step for epoch in range(EPOCHS) for step in plan.steps(epoch)):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(train[0][step.rows]), train[1][step.rows]).backward()
        optimizer.step()
        schedule.step()
    with torch.no_grad():
        return 100 * (model.eval()(test[0]).argmax(1) == test[1]).float().mean().item()


def compare_accuracy(folder):
    torch.set_num_threads(1)
    data = CIFAR10DataModule(folder, batch_size=1000, val_split=0, crop=False, flip=False)
    data.prepare_data()
    data.setup()
    train, test = map(sorted_by_class, (data.train_dataloader(), data.test_dataloader()))
    full = EveryRow(Rows(len(train[1])), shuffle=True)
    orders = {
        "Full shuffle": full,
        "Shard shuffle": ShardShuffle(full, PHOTOS_IN_A_SHARD),
        "Shard shuffle, four times as many rows a shard": ShardShuffle(full, 4 * PHOTOS_IN_A_SHARD),
    }
    rows = []
    for name, order in orders.items():
        found = [accuracy(order, train, test, seed) for seed in range(SEEDS)]
        rows.append([name, f"{statistics.mean(found):.2f}", f"{statistics.stdev(found):.2f}"])
    print_table(["Order", f"Test accuracy over {SEEDS} seeds, %", "Standard deviation"], rows)


def plan_at_scale(count=10**9, nodes=256, ranks_on_node=8, batch_size=32):
    order = ShardShuffle(EveryRow(Rows(count), shuffle=True), PHOTOS_IN_A_SHARD)
    ranks = nodes * ranks_on_node
    plans = [
        Plan(order, "train", batch_size, rank=rank, world_size=ranks)
        for rank in range(ranks_on_node)
    ]
    start = time.process_time()
    steps = plans[0].steps(epoch=0)
    next(steps)
    first = time.process_time() - start
    count_of_steps = 1 + sum(1 for _ in steps)
    whole = time.process_time() - start
    tracemalloc.start()
    sum(1 for _ in islice(plans[0].steps(epoch=0), 100))
    memory = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    # Over the first 100 pools: a shard that a node has only a part of is a request all the same.
    stop = plans[0].pool_starts[100] // (batch_size * ranks)
    by_rank = [np.concatenate([s.rows for s in islice(plan.steps(0), stop)]) for plan in plans]
    requests = sum(len(np.unique(rows // PHOTOS_IN_A_SHARD)) for rows in by_rank)
    print_table(
        [f"{count:,} rows on {ranks:,} ranks", "For each rank"],
        [
            ["Steps, pools", f"{count_of_steps:,}, {len(plans[0].pool_starts):,}"],
            ["CPU seconds to the first step", f"{first:.2f}"],
            ["CPU seconds for an epoch", f"{whole:.2f}"],
            ["Peak memory, MB", f"{memory / 1e6:.1f}"],
            ["Rows for each request", f"{sum(map(len, by_rank)) / requests:.1f}"],
        ],
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cifar", nargs="?", help="without it, only the plan is measured")
    cifar = parser.parse_args().cifar
    plan_at_scale()
    if cifar:
        compare_accuracy(cifar)
