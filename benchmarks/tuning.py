"""Untuned defaults and `tune` against a full grid of worker settings, and the monitor's cost.

python -m benchmarks.tuning CIFAR_DIR PHOTOS
"""

import argparse
import contextlib
import io
import itertools
import logging
import math
import os
import tempfile
import time
import warnings

import lightning as L
import torch
import transformers
from PIL import Image
from torchvision.transforms import v2

from benchmarks import chat_data, image_folder_data
from benchmarks.harness import median_rates, print_setting, print_table
from datamodules import (
    ChatSFTDataModule,
    CIFAR10DataModule,
    DatasetDataModule,
    DataWaitMonitor,
    ImageFolderDataModule,
)
from datamodules.loading.machine import usable_cores

os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"


def heavy_pipeline():
    import albumentations as A

    warps = [A.RandomResizedCrop((224, 224)), A.Affine(rotate=(-20, 20), p=1)]
    return A.Compose([*warps, A.ColorJitter(p=1), A.GaussianBlur(p=1), A.GaussNoise(p=0.5)])


def workloads(options, work):
    photos = image_folder_data.distinct_photos(options.photos, work, options.count)
    chats, _ = chat_data.training_chats(1500)
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.tokenizer)
    folder = {"root": photos, "batch_size": 64}
    return {
        "CIFAR-10": (CIFAR10DataModule, {"data_dir": options.cifar10, "batch_size": 512}),
        "cached folder": (ImageFolderDataModule, folder),
        "heavy albumentations": (ImageFolderDataModule, {**folder, "transform": heavy_pipeline()}),
        "chat": (ChatSFTDataModule, {"data": chats, "tokenizer": tokenizer, "batch_size": 8}),
    }


def grid():
    cores = usable_cores()
    counts = sorted({1, max(cores // 4, 1), max(cores // 2, 1), cores, 2 * cores})
    yield {"num_workers": 0}
    for kind, count, depth in itertools.product(("thread", "process"), counts, (1, 2, 4)):
        yield {"worker_type": kind, "num_workers": count, "prefetch_factor": depth}


def whole_epochs(data, setting, seconds, give_up=math.inf):
    defaults = {"worker_type": "auto", "num_workers": None, "prefetch_factor": None}
    vars(data).update(defaults | setting)
    loader = data.train_dataloader()

    def work():
        batches, end = 0, time.perf_counter() + seconds
        while not batches or time.perf_counter() < end:
            for _ in loader:
                batches += 1
                if time.perf_counter() > end + give_up:
                    break
        if data.device.type == "cuda":
            torch.cuda.synchronize()
        return batches

    return work


def compare(data, options):
    """The grid is timed once. Its best three then take turns with the default and the tuned."""
    with contextlib.redirect_stdout(io.StringIO()):
        data.prepare_data()
        start = time.perf_counter()
        tuned = data.tune(out=None, seconds=options.tune_seconds).settings
        tuning_seconds = time.perf_counter() - start
    threads_run = data.train_dataloader().source.thread_safe  # If not, they mean processes.
    points = [point for point in grid() if threads_run or point.get("worker_type") != "thread"]
    contenders = {str(point): whole_epochs(data, point, 0.1, give_up=1.5) for point in points}
    first = median_rates(contenders, rounds=1, warm_up=False)
    finalists = sorted(points, key=lambda point: -first[str(point)])[:3]
    named = {str(list(point.values())): point for point in finalists} | {
        "default": {},
        "tuned": tuned,
    }
    contenders = {name: whole_epochs(data, point, 0.3) for name, point in named.items()}
    rates = median_rates(contenders, options.rounds, warm_up=False)
    best = max(list(named)[:3], key=rates.get)
    shares = (f"{rates[name] / rates[best]:.0%}" for name in ("default", "tuned"))
    return [
        best,
        f"{rates[best] * data.batch_size:,.0f}",
        *shares,
        list(tuned.values()),
        f"{tuning_seconds:.0f}",
    ]


class Stopwatch(DataWaitMonitor):
    """Adds up the time in the monitor's own hooks, which is too little to show in whole runs."""

    spent = 0.0

    def __init__(self):
        super().__init__()
        for name in ("_before_fetch", "_after_fetch", "on_train_batch_start", "on_train_batch_end"):
            setattr(self, name, self.timed(getattr(self, name)))

    def timed(self, hook):
        def call(*arguments):
            start = time.perf_counter()
            hook(*arguments)
            self.spent += time.perf_counter() - start

        return call


class Tiny(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(3072, 256)

    def training_step(self, batch, batch_idx):
        return torch.nn.functional.cross_entropy(self.layer(batch[0].flatten(1)), batch[1])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)


def watched(monitor, steps, work):
    quiet = {f"enable_{part}": False for part in ("progress_bar", "model_summary", "checkpointing")}
    return L.Trainer(
        max_steps=steps, callbacks=[monitor], default_root_dir=work, devices=1, **quiet
    )


class Planted(torch.utils.data.Dataset):
    def __init__(self, cause):
        self.cause = cause
        self.transform = v2.GaussianBlur(31) if cause == "transform" else torch.clone
        Image.effect_noise((700, 700), 60).save(file := io.BytesIO(), "JPEG")
        self.jpeg = file.getvalue()

    def __len__(self):
        return 1000

    def __getitem__(self, row):
        if self.cause == "disk":
            time.sleep(0.005)
        if self.cause == "decoding":
            Image.open(io.BytesIO(self.jpeg)).load()
        return self.transform(torch.ones(3, 32, 32)), 0


def planted_causes(work):
    warnings.filterwarnings("ignore", "The model waits")
    rows = []
    for cause in ("disk", "decoding", "transform"):
        monitor = DataWaitMonitor(patience=0)
        watched(monitor, 20, work).fit(Tiny(), DatasetDataModule(Planted(cause), val_split=0))
        rows.append((cause, monitor.cause, f"{monitor.share:.0%}"))
    print_table(("Planted", "Named", "Waiting"), rows)


def monitor_cost(cifar10, work):
    monitor, steps = Stopwatch(), 700
    trainer = watched(monitor, steps, work)
    start = time.perf_counter()
    trainer.fit(Tiny(), CIFAR10DataModule(cifar10, val_split=0))
    seconds = time.perf_counter() - start
    print(
        f"The monitor takes {monitor.spent / steps * 1e6:.0f} µs of a "
        f"{seconds / steps * 1e3:.1f} ms "
        f"step: {monitor.spent / seconds:.2%}."
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cifar10")
    parser.add_argument("photos", help="class folders of ImageNet-size JPEGs")
    parser.add_argument("--tokenizer", default=chat_data.MODEL)
    parser.add_argument("--count", type=int, default=4000, help="distinct photos to make")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--tune_seconds", type=float, default=40)
    parser.add_argument("--device", default="cpu", help="where the batches go")
    parser.add_argument("--only", nargs="+", help="names of workloads")
    options = parser.parse_args()
    logging.disable(logging.INFO)
    print_setting("torch", "albumentations")
    with tempfile.TemporaryDirectory() as work:
        rows = (
            [
                name,
                *compare(
                    kind(cache_dir=f"{work}/cache", device=options.device, **arguments), options
                ),
            ]
            for name, (kind, arguments) in workloads(options, work).items()
            if name in (options.only or [name])
        )
        header = ["Best of the grid", "Samples/s", "Default", "Tuned", "tune chose", "in s"]
        print_table(["Workload", *header], rows)
        monitor_cost(options.cifar10, work)
        planted_causes(work)


if __name__ == "__main__":
    main()
