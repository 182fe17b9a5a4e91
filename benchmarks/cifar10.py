"""CIFAR-10 epochs beside FFCV and torchvision: pad-4 crop, flip, finished float32, batch 512.

python -m benchmarks.cifar10 DATA_DIR
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from benchmarks.harness import epoch_of, median_rates, only, print_setting, record, sample_rates
from datamodules import CIFAR10DataModule
from datamodules.loading.machine import usable_cores

BATCH_SIZE = 512
OURS = {
    "CIFAR-10 batches": {},
    "CIFAR-10 batches, channels last": {"channels_last": True},
    "CIFAR-10 batches with mixup": {"mixup": 0.2},
    "CIFAR-10 batches with cutmix": {"cutmix": 1.0},
}

FRESH_PROCESS = """
import json, sys, time, psutil
from datamodules import CIFAR10DataModule
memory = lambda: psutil.Process().memory_info().rss
before, start = memory(), time.perf_counter()
data = CIFAR10DataModule(sys.argv[1], batch_size=512)
data.prepare_data()
data.setup("fit")
loader = data.train_dataloader()
next(iter(loader))
seconds = time.perf_counter() - start
print(json.dumps([seconds, max(memory() for _ in range(5) for _ in loader) - before]))
"""


class Samples(torch.utils.data.Dataset):
    """Reads as `torchvision.datasets.CIFAR10` does, which insists on the official checksums."""

    def __init__(self, images, labels, transform=None):
        self.images, self.labels, self.transform = images, labels, transform

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, row):
        image = self.images[row]
        return self.transform(Image.fromarray(image)) if self.transform else image, self.labels[row]


def torchvision_loader(images, labels, data, workers):
    from torchvision import transforms as T

    steps = [T.RandomCrop(32, padding=4), T.RandomHorizontalFlip(), T.ToTensor()]
    samples = Samples(images, labels, T.Compose([*steps, T.Normalize(data.mean, data.std)]))
    return torch.utils.data.DataLoader(
        samples, BATCH_SIZE, shuffle=True, num_workers=workers, persistent_workers=workers > 0
    )


def ffcv_loaders(images, labels, data, folder):
    from ffcv import transforms as T
    from ffcv.fields import IntField, RGBImageField
    from ffcv.fields.decoders import IntDecoder, SimpleRGBImageDecoder
    from ffcv.loader import Loader, OrderOption
    from ffcv.writer import DatasetWriter

    path, fields = str(folder / "cifar.beton"), {"image": RGBImageField(), "label": IntField()}
    DatasetWriter(path, fields, num_workers=1).from_indexed_dataset(Samples(images, labels))
    mean, std = np.array(data.mean) * 255, np.array(data.std) * 255
    for workers in sorted({1, usable_cores()}):
        image = [SimpleRGBImageDecoder(), T.RandomHorizontalFlip(), T.RandomTranslate(4)]
        image += [T.NormalizeImage(mean, std, np.float32), T.ToTensor(), T.ToTorchImage()]
        pipelines = {"image": image, "label": [IntDecoder(), T.ToTensor(), T.Squeeze()]}
        options = {"order": OrderOption.RANDOM, "drop_last": False, "pipelines": pipelines}
        yield workers, Loader(path, BATCH_SIZE, workers, os_cache=True, **options)


def best_of(contenders, rounds):
    rates = median_rates(contenders, rounds)
    return max(rates, key=rates.get)


def compare_epochs(options):
    ours = {}
    for name, settings in OURS.items():
        data = CIFAR10DataModule(options.data_dir, batch_size=BATCH_SIZE, val_split=0, **settings)
        ours[name] = epoch_of(data.train_dataloader())
    images, labels = data.parts["train"].data[0].array, data.parts["train"].labels.tolist()
    with tempfile.TemporaryDirectory() as folder:
        loaders = ffcv_loaders(images, labels, data, Path(folder))
        ffcv = {f"FFCV, {workers} workers": epoch_of(loader) for workers, loader in loaders}
        counts = range(usable_cores() + 2) if usable_cores() <= 2 else [usable_cores()]

        def vision(workers, count=None):
            return epoch_of(torchvision_loader(images[:count], labels[:count], data, workers))

        workers = best_of({count: vision(count, 6144) for count in counts}, rounds=1)
        peers = ffcv | {f"torchvision, {workers} workers": vision(workers)}
        rates = sample_rates(ours | peers, options.rounds)
    for work in ours:
        record(work, "images/s", rates[work], only(rates, peers))


def warm_start(options):
    command = [sys.executable, "-c", FRESH_PROCESS, options.data_dir]
    runs = [
        json.loads(subprocess.check_output(command, stderr=subprocess.DEVNULL))
        for _ in range(options.rounds)
    ]
    record("Warm start, to the first batch", "s", [seconds for seconds, _ in runs])
    record("Memory beyond the imports", "MB", [memory / 1e6 for _, memory in runs])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_dir")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--start", action="store_true", help="time a warm start instead")
    options = parser.parse_args()
    print_setting("torch", "torchvision", "ffcv")
    if options.start:
        warm_start(options)
    else:
        compare_epochs(options)


if __name__ == "__main__":
    main()
