"""The accuracy of a small MLP on CIFAR-10 sorted by class, under the shard shuffle.

python -m benchmarks.shard_shuffle CIFAR_DIR
"""

import argparse
import statistics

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


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cifar")
    compare_accuracy(parser.parse_args().cifar)
