"""Every DataModule on inputs that nothing was tuned to, and the time that the command takes.

python -m benchmarks.survey CIFAR_DIR PHOTOS
python -m benchmarks.survey CIFAR_DIR PHOTOS --only masks --rounds 0

Each DataModule gets a row: the seconds to its first batch without and with a cache, and the
samples a second of each loader. The cold start includes compiling, if Numba has not done so yet.
"""

import argparse
import gc
import json
import logging
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from functools import cache, partial
from pathlib import Path

import numpy as np
import torch
import transformers
from PIL import Image

import datamodules as dm
from benchmarks import chat_data, image_folder_data
from benchmarks.harness import epoch_of, median_rates, print_setting, print_table
from datamodules.loading.transfer import tensors_in


class Pairs(torch.utils.data.Dataset):
    def __init__(self, count=50_000):
        self.x = torch.rand(count, 64)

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


def scenes(work, count, height, width):
    """Blocky pictures, with a mask, COCO boxes and a caption for each."""
    root, rng = work / f"scenes-{count}", np.random.default_rng(count)
    if root.exists():
        return root
    for folder in ("images", "masks"):
        (root / folder).mkdir(parents=True)
    images, objects, captions = [], [], []
    for number in range(count):
        colours = Image.fromarray(rng.integers(256, size=(6, 8, 3), dtype=np.uint8))
        colours.resize((width, height)).save(root / "images" / f"{number}.jpg")
        classes = Image.fromarray(rng.integers(20, size=(6, 8), dtype=np.uint8))
        classes.resize((width, height), Image.NEAREST).save(root / "masks" / f"{number}.png")
        images.append(
            {"id": number, "file_name": f"{number}.jpg", "height": height, "width": width}
        )
        captions.append({"image": f"{number}.jpg", "caption": f"Scene number {number}."})
        for box in (rng.uniform(0.1, 0.45, (8, 4)) * (width, height, width, height)).tolist():
            one = {"image_id": number, "category_id": len(objects) % 20, "bbox": box}
            objects.append({"id": len(objects), **one})
    categories = [{"id": number, "name": f"thing {number}"} for number in range(20)]
    coco = {"images": images, "annotations": objects, "categories": categories}
    (root / "boxes.json").write_text(json.dumps(coco))
    chat_data.write_rows(root / "captions.jsonl", captions)
    return root


def table(work, rows, columns, rng):
    """A CSV file in which every fourth column is a category."""
    path = work / f"table-{rows}.csv"
    cells = rng.integers(1000, size=(rows, columns))
    cells[:, 0] %= 2
    formats = ["c%d" if column % 4 == 0 else "%d.5" for column in range(columns)]
    header = ",".join(["label", *(f"x{column}" for column in range(1, columns))])
    np.savetxt(path, cells, formats, ",", header=header, comments="")
    return path


def pairs(work, count, words):
    path = work / f"pairs-{count}.jsonl"
    replies = {"chosen": "It is so. " * (words // 3), "rejected": "It is not. " * (words // 3)}
    chat_data.write_rows(path, [{"prompt": f"Is it {n}?", **replies} for n in range(count)])
    return path


def cases(options, work):
    """By name, a function that writes the data and gives a function that makes the DataModule."""
    rng = np.random.default_rng(0)
    tokenizer = cache(lambda: transformers.AutoTokenizer.from_pretrained(chat_data.MODEL))
    pngs = cache(lambda: image_folder_data.thumbnails(work, 10_000, "png"))
    rows = cache(lambda: shards(work, "rows", lambda: rng.random((500, 64), np.float32)))
    folder = dm.ImageFolderDataModule

    def arrays(batch_size):
        labels = rng.integers(10, size=500_000)
        return partial(
            dm.MemmapDataModule, rows(), labels, normalize="standard", batch_size=batch_size
        )

    def masks(count, height, width, **more):
        root = scenes(work, count, height, width)
        return partial(dm.SegmentationDataModule, root / "images", masks=root / "masks", **more)

    def boxes(count, height, width, **more):
        root = scenes(work, count, height, width)
        return partial(
            dm.DetectionDataModule, root / "images", annotations=root / "boxes.json", **more
        )

    def captions(count, height, width, **more):
        root = scenes(work, count, height, width)
        return partial(
            dm.ImageCaptionDataModule, root / "images", captions=root / "captions.jsonl", **more
        )

    def chat(name, count, words, **more):
        path = chats(work, name, count, words, rng)
        return partial(dm.ChatSFTDataModule, path, tokenizer=tokenizer(), **more)

    def preferences(count, words):
        return partial(dm.PreferenceDataModule, pairs(work, count, words), tokenizer=tokenizer())

    def csv(count, columns):
        path = table(work, count, columns, rng)
        return partial(dm.MemmapDataModule, path, "label", batch_size=256)

    def tokens():
        ids = shards(work, "tokens", lambda: rng.integers(50_000, size=20_000, dtype=np.uint16))
        return partial(dm.TokenDataModule, ids, 1024, vocab_size=50_000)

    small, large = {"image_size": 32, "batch_size": 2}, {"image_size": 512, "batch_size": 4}
    return {
        "CIFAR-10, batch 1": lambda: partial(dm.CIFAR10DataModule, options.cifar10, batch_size=1),
        "CIFAR-10, batch 4,096": lambda: partial(
            dm.CIFAR10DataModule, options.cifar10, batch_size=4096
        ),
        "10,000 PNGs of 32 px, batch 1": lambda: partial(
            folder, pngs(), image_size=32, batch_size=1
        ),
        "10,000 PNGs of 32 px, batch 4,096": lambda: partial(
            folder, pngs(), image_size=32, batch_size=4096
        ),
        "10,000 PNGs of 32 px in a zip file, batch 32": lambda: partial(
            folder, shutil.make_archive(work / "pngs", "zip", pngs()), image_size=32, batch_size=32
        ),
        "20 photos of 12 MP": lambda: partial(
            folder, image_folder_data.camera_photos(options.photos, work, 20)
        ),
        "10,000 classes at 8 px, balanced, mixup": lambda: partial(
            folder,
            many_classes(work, rng),
            image_size=8,
            batch_size=256,
            balance="oversample",
            mixup=0.2,
        ),
        "1,000 masks at 32 px, batch 2": lambda: masks(1000, 36, 48, **small),
        "20 masks of 3 MP at 512 px, batch 4": lambda: masks(20, 1500, 2000, **large),
        "1,000 scenes with boxes at 32 px, batch 2": lambda: boxes(1000, 36, 48, **small),
        "20 scenes with boxes, 3 MP at 512 px, batch 4": lambda: boxes(20, 1500, 2000, **large),
        "1,000 captions at 32 px, batch 2": lambda: captions(1000, 36, 48, **small),
        "20 captions of 3 MP at 512 px, batch 4": lambda: captions(20, 1500, 2000, **large),
        "1,000 array shards, batch 1": lambda: arrays(1),
        "1,000 array shards, batch 4,096": lambda: arrays(4096),
        "A table of 200,000 rows and 8 columns": lambda: csv(200_000, 8),
        "A table of 500 rows and 2,000 columns": lambda: csv(500, 2000),
        "1,000 token shards, 1,024 a row": tokens,
        "30,000 chats of 2 words": lambda: chat("short", 30_000, 2),
        "100 chats of 30,000 words": lambda: chat("long", 100, 30_000, max_length=32_768),
        "5,000 preference pairs of 3 words": lambda: preferences(5000, 3),
        "200 preference pairs of 600 words": lambda: preferences(200, 600),
        "A Dataset of 256 B rows, batch 32": lambda: partial(dm.DatasetDataModule, Pairs()),
    }


def seconds(work, clock=time.perf_counter):
    start = clock()
    work()
    return clock() - start


def rate(loader, clock):
    """Samples a second over passes of 0.3 s in all, the start of each included."""
    next(iter(loader))
    gc.collect()  # One full collection takes about as long as the whole timing.
    count, start = 0, clock()
    while (spent := clock() - start) < 0.3:
        for batch in loader:
            count += len(next(tensors_in(batch)))
            if clock() - start > 0.3:
                break
    return f"{count / spent:,.0f}"


def survey(name, make, cache_dir, clock):
    def first_batch():
        next(iter(make(cache_dir=cache_dir).train_dataloader()))

    starts = [f"{seconds(first_batch, clock):.2f}" for _ in range(2)]
    data = make(cache_dir=cache_dir)
    loaders = data.train_dataloader(), data.val_dataloader(), data.predict_dataloader()
    return [name, *starts, *(rate(loader, clock) for loader in loaders)]


def cheap_dataset(rounds):
    """Without workers, the cost of seeding each batch shows most."""
    for batch_size in (1, 32, 256):
        dataset = Pairs(min(batch_size * 500, 20_000))
        ours = dm.DatasetDataModule(dataset, batch_size=batch_size, num_workers=0, val_split=0)
        plain = torch.utils.data.DataLoader(dataset, batch_size, shuffle=True)
        contenders = {"ours": epoch_of(ours.train_dataloader()), "plain": epoch_of(plain)}
        ours, plain = median_rates(contenders, rounds).values()
        yield [batch_size, f"{ours:,.0f}", f"{plain:,.0f}", f"{ours / plain:.2f}"]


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
    parser.add_argument("--only", default="", help="a pattern for the names of the rows to time")
    parser.add_argument(
        "--cpu-time",
        action="store_true",
        help="for a busy machine: time the rows in CPU seconds, which leaves out worker processes",
    )
    parser.add_argument(
        "--rounds", type=int, default=3, help="for the last two tables; 0 skips them"
    )
    options = parser.parse_args()
    clock = time.process_time if options.cpu_time else time.perf_counter
    logging.disable(logging.INFO)
    print_setting("torch", "lightning")
    with tempfile.TemporaryDirectory() as work:
        rows = (
            survey(name, write(), f"{work}/cache{number}", clock)
            for number, (name, write) in enumerate(cases(options, Path(work)).items())
            if re.search(options.only, name)
        )
        print_table(
            ["Data", "Cold start, s", "Warm start, s", "Train", "Validation", "Predict"], rows
        )
    if options.rounds:
        header = ["Batch size, no workers", "DatasetDataModule", "DataLoader", "Ratio"]
        print_table(header, cheap_dataset(options.rounds))
        print_table(["Start-up", "Seconds"], start_up(options.cifar10, options.rounds))


if __name__ == "__main__":
    main()
