"""Every DataModule on inputs that nothing was tuned to, and the time that the command takes.

python -m benchmarks.survey CIFAR_DIR PHOTOS
"""

import argparse
import logging
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import torch
import transformers
from PIL import Image

import datamodules as dm
from benchmarks import chat_data, image_folder_data
from benchmarks.harness import print_setting, print_table
from datamodules.loading.transfer import tensors_in


class Pairs(torch.utils.data.Dataset):
    def __init__(self):
        self.x = torch.rand(50_000, 64)

    def __len__(self):
        return len(self.x)

    def __getitem__(self, row):
        return self.x[row], row % 10


def many_classes(work, rng):
    for number in range(20_000):
        folder = work / "classes" / str(number // 2)
        folder.mkdir(parents=True, exist_ok=True)
        Image.fromarray(rng.integers(256, size=(8, 8, 3), dtype=np.uint8)).save(
            folder / f"{number}.png"
        )
    return work / "classes"


def shards(work, name, make):
    (work / name).mkdir()
    for number in range(1000):
        np.save(work / name / f"{number}.npy", make())
    return work / name


def chats(work, name, count, words, rng):
    sentence = "the of a model data batch waits for its rows and then it learns"
    vocabulary = np.array(sentence.split())
    texts = (" ".join(rng.choice(vocabulary, words)) for _ in range(count))
    rows = [{"prompt": f"Say {number}.", "completion": text} for number, text in enumerate(texts)]
    chat_data.write_rows(work / f"{name}.jsonl", rows)
    return work / f"{name}.jsonl"


def cases(options, work):
    rng, tokenizer = (
        np.random.default_rng(0),
        transformers.AutoTokenizer.from_pretrained(chat_data.MODEL),
    )
    cifar = partial(dm.CIFAR10DataModule, options.cifar10)
    yield "CIFAR-10, batch 1", partial(cifar, 1)
    yield "CIFAR-10, batch 4,096", partial(cifar, 4096)
    pngs = partial(
        dm.ImageFolderDataModule, image_folder_data.thumbnails(work, 10_000, "png"), None, 32
    )
    yield "10,000 PNGs of 32 px, batch 1", partial(pngs, 1)
    yield "The same, batch 4,096", partial(pngs, 4096)
    photos = image_folder_data.camera_photos(options.photos, work, 20)
    yield "20 photos of 12 MP", partial(dm.ImageFolderDataModule, photos)
    tiny = partial(dm.ImageFolderDataModule, many_classes(work, rng), image_size=8, batch_size=256)
    yield "10,000 classes at 8 px, balanced, mixup", partial(tiny, balance="oversample", mixup=0.2)
    rows = shards(work, "rows", lambda: rng.random((500, 64), np.float32))
    arrays = partial(
        dm.MemmapDataModule, rows, rng.integers(10, size=500_000), normalize="standard"
    )
    yield "1,000 array shards, batch 1", partial(arrays, batch_size=1)
    yield "The same, batch 4,096", partial(arrays, batch_size=4096)
    tokens = shards(work, "tokens", lambda: rng.integers(50_000, size=20_000, dtype=np.uint16))
    yield (
        "1,000 token shards, 1,024 a row",
        partial(dm.TokenDataModule, tokens, 1024, vocab_size=50_000),
    )
    chat = partial(dm.ChatSFTDataModule, tokenizer=tokenizer)
    yield "30,000 chats of 2 words", partial(chat, chats(work, "short", 30_000, 2, rng))
    yield (
        "100 chats of 30,000 words",
        partial(chat, chats(work, "long", 100, 30_000, rng), max_length=32_768),
    )
    yield "A Dataset of 256 B rows, batch 32", partial(dm.DatasetDataModule, Pairs())


def seconds(work):
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def rate(loader):
    """Samples a second over passes of 0.3 s in all, the start of each included."""
    next(iter(loader))
    count, start = 0, time.perf_counter()
    while (spent := time.perf_counter() - start) < 0.3:
        for batch in loader:
            count += len(next(tensors_in(batch)))
            if time.perf_counter() - start > 0.3:
                break
    return f"{count / spent:,.0f}"


def survey(name, make, cache_dir):
    def first_batch():
        next(iter(make(cache_dir=cache_dir).train_dataloader()))

    starts = [f"{seconds(first_batch):.2f}" for _ in range(2)]
    data = make(cache_dir=cache_dir)
    loaders = data.train_dataloader(), data.val_dataloader(), data.predict_dataloader()
    return [name, *starts, *map(rate, loaders)]


def start_up(cifar10, rounds):
    after_lightning = (
        "import lightning, time; start = time.perf_counter(); from datamodules import *; "
        "print(time.perf_counter() - start)"
    )
    extra = (
        float(subprocess.check_output([sys.executable, "-c", after_lightning]))
        for _ in range(rounds)
    )
    yield [
        "`from datamodules import *`, after `import lightning`",
        f"{statistics.median(extra):.2f}",
    ]
    data = ["--data=CIFAR10DataModule", f"--data.data_dir={cifar10}"]
    commands = {
        "`import lightning`": ["-c", "import lightning"],
        "`datamodules --help`": ["-m", "recipes.command", "--help"],
        "`datamodules prepare`, warm": ["-m", "recipes.command", "prepare", *data],
        "`recipes/cifar10.py fit`, one step": [
            *("-m", "recipes.cifar10", "fit", data[1], "--trainer.fast_dev_run=true")
        ],
    }
    for name, command in commands.items():
        run = partial(subprocess.run, [sys.executable, *command], check=True, capture_output=True)
        yield [name, f"{statistics.median(seconds(run) for _ in range(rounds)):.2f}"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cifar10")
    parser.add_argument("photos", help="class folders of ImageNet-size JPEGs")
    parser.add_argument(
        "--rounds", type=int, default=3, help="for the start-up times; 0 skips them"
    )
    options = parser.parse_args()
    logging.disable(logging.INFO)
    print_setting("torch", "lightning")
    with tempfile.TemporaryDirectory() as work:
        rows = (
            survey(name, make, f"{work}/cache{number}")
            for number, (name, make) in enumerate(cases(options, Path(work)))
        )
        print_table(
            ["Data", "Cold start, s", "Warm start, s", "Train", "Validation", "Predict"], rows
        )
    if options.rounds:
        print_table(["Start-up", "Seconds"], start_up(options.cifar10, options.rounds))


if __name__ == "__main__":
    main()
