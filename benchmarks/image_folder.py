"""Image folders on a CPU, beside FFCV, torchvision, albumentations and DALI.

python -m benchmarks.image_folder PHOTOS [--only cached originals build camera start quality memory]
"""

import itertools
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks import image_folder_data as data
from benchmarks import image_folder_peers as peers
from benchmarks.harness import (
    epoch_of,
    only,
    print_setting,
    print_table,
    record,
    sample_rates,
    seconds_of,
    take_turns,
)
from datamodules import ImageFolderDataModule
from datamodules.images.crops.boxes import random_boxes, whole_boxes
from datamodules.loading.machine import usable_cores

SIZE, BATCH, CORES = 224, 64, usable_cores()
FFCV_MODES = {"raw": "raw", "jpeg": "jpg"}
CACHES = {"raw": "raw cache", "jpeg": "JPEG cache"}


def ours(folder, cache, **options):
    """`max_size` is above every photo's size, so both sides store the full resolution."""
    options = {"max_size": 512, "channels_last": True, "normalize": "raw", **options}
    return ImageFolderDataModule(folder, batch_size=BATCH, val_split=0, cache_dir=cache, **options)


def cached(args, photos):
    """Both sides give channels last. Our default layout is timed too, for float32.

    FFCV's loader marks Numba's type of byte arrays as read-only for the whole process. So our
    kernels are loaded before it starts, and this part runs last.
    """
    types = {"uint8": "raw", "float32": "imagenet"}
    own = {}
    for storage, dtype in itertools.product(CACHES, types):
        make = partial(ours, photos, args.work / "cache", storage=storage, normalize=types[dtype])
        work = f"Photos from the {CACHES[storage]}, {dtype}"
        modules = {work: make()}
        if dtype == "float32":
            modules[f"{work}, channels first"] = make(channels_last=False)
        own[storage, dtype] = {n: epoch_of(dm.train_dataloader()) for n, dm in modules.items()}
        take_turns(own[storage, dtype], rounds=1)
    for (storage, dtype), contenders in own.items():
        beton = photos.with_suffix(f".{FFCV_MODES[storage]}.beton")
        if not beton.exists():
            peers.write_ffcv(photos, beton, FFCV_MODES[storage], CORES)
        ffcv = epoch_of(peers.ffcv_loader(beton, SIZE, BATCH, CORES, dtype == "float32"))
        rates = sample_rates(contenders | {"FFCV": ffcv}, args.rounds)
        for work in contenders:
            record(work, "images/s", rates[work], only(rates, ["FFCV"]))


def originals(args, photos):
    contenders = {
        "ours": epoch_of(ours(photos, args.work / "cache", storage="none").train_dataloader()),
        "torchvision, Pillow": epoch_of(peers.pillow_loader(photos, SIZE, BATCH, CORES)),
        "torchvision, tensors": epoch_of(peers.torchvision_loader(photos, SIZE, BATCH, CORES)),
        "albumentations": epoch_of(peers.albumentations_loader(photos, SIZE, BATCH, CORES)),
    }
    try:
        dali = peers.DaliLoader(photos, SIZE, BATCH, CORES)
        contenders["DALI"] = lambda: sum(len(images) for images, _ in dali)
    except ModuleNotFoundError:
        print("DALI is not installed, so it is left out.")
    rates = sample_rates(contenders, args.rounds)
    record("Photos from the original files, uint8", "images/s", rates.pop("ours"), rates)


def from_scratch(args, work, folder, builders):
    """Times builders that each write into an empty folder. Removing it is not timed."""
    count = len(list(folder.glob("*/*")))

    def rate(builder):
        with tempfile.TemporaryDirectory(dir=args.work) as target:
            return count / seconds_of(builder, Path(target))

    contenders = {name: partial(rate, builder) for name, builder in builders.items()}
    rates = take_turns(contenders, args.rounds, warm_up=True)
    record(work, "images/s", rates.pop("ours"), rates)


def build(args, photos):
    def with_ours(storage, target):
        ours(photos, target, storage=storage, normalize="dataset").prepare_data()

    def with_ffcv(mode, opencv, target):
        peers.write_ffcv(photos, target / "data.beton", mode, CORES, opencv=opencv)

    for storage, mode in FFCV_MODES.items():
        builders = {
            "ours": partial(with_ours, storage),
            "FFCV, fed by Pillow": partial(with_ffcv, mode, False),
            "FFCV, fed by OpenCV": partial(with_ffcv, mode, True),
        }
        from_scratch(args, f"Building the {CACHES[storage]}", photos, builders)


def camera(args, photos):
    folder = data.camera_photos(args.photos, args.work, max(args.count // 80, 4))

    def with_pillow(resample, target):
        def shrink(path):
            with Image.open(path) as image:
                image.convert("RGB").resize((597, 448), resample)

        with ThreadPoolExecutor(CORES) as pool:
            list(pool.map(shrink, folder.glob("*/*")))

    builders = {
        "ours": lambda target: ImageFolderDataModule(folder, cache_dir=target).prepare_data(),
        "Pillow, default resize": partial(with_pillow, None),
        "Pillow, bilinear": partial(with_pillow, Image.Resampling.BILINEAR),
    }
    from_scratch(args, "Building from 12-megapixel JPEGs", folder, builders)


def start(args, photos):
    folder = data.thumbnails(args.work, 25 * args.count)

    table = args.work / "labels.csv"
    table.write_text("id,label\n" + "".join(f"{n},class{n % 7}\n" for n in range(25 * args.count)))

    def first_batch(labels):
        dm = ImageFolderDataModule(folder, labels, cache_dir=args.work / "cache")
        dm.prepare_data()
        dm.setup("fit")
        next(iter(dm.train_dataloader()))

    for layout, labels in {"class folders": None, "labels in a CSV": table}.items():
        first_batch(labels)
        seconds = [seconds_of(first_batch, labels) for _ in range(args.rounds)]
        record(f"Warm start on {25 * args.count:,} files, {layout}", "s", seconds)


def quality(args, photos):
    """Decibels against Pillow's bilinear resize of the same random crop of a full decode."""
    rows = []
    for storage in ("raw", "jpeg", "none"):
        dm = ours(photos, args.work / "cache", storage=storage)
        part = dm.parts["train"]
        picks, reader = (
            part.rows.array()[:: len(part.rows) // 200 + 1],
            dm.train_dataloader().source.source.reader,
        )
        shapes = reader.store.records["shape"][picks]
        boxes = random_boxes(shapes, (SIZE, SIZE), (0.08, 1), np.random.default_rng(0))
        crops = np.empty((len(picks), SIZE, SIZE, 3), np.uint8)
        frames = whole_boxes(np.full_like(shapes, SIZE))
        reader.crops(picks, boxes, np.zeros(len(picks), bool), frames, crops)
        decibels = []
        for row, (top, left, height, width), crop in zip(picks, boxes, crops, strict=True):
            image = Image.open(part.names[row]).convert("RGB")
            image = image.crop((left, top, left + width, top + height))
            wanted = np.asarray(image.resize((SIZE, SIZE), Image.Resampling.BILINEAR), float)
            decibels.append(10 * np.log10(255**2 / max(np.mean((crop - wanted) ** 2), 1e-4)))
        rows.append((storage, f"{np.mean(decibels):.1f}", f"{min(decibels):.1f}"))
    print_table(("Crops from", "Mean dB", "Worst dB"), rows)


_MEMORY_PROBE = """
import re, sys, tempfile, threading, time
from datamodules import ImageFolderDataModule

peak = 0
def watch():
    global peak
    while True:
        peak = max(peak, int(re.search(r"RssAnon:\\s+(\\d+)", open("/proc/self/status").read())[1]))
        time.sleep(0.01)
threading.Thread(target=watch, daemon=True).start()
with tempfile.TemporaryDirectory(dir=sys.argv[2]) as cache:
    loader = ImageFolderDataModule(sys.argv[1], cache_dir=cache).train_dataloader()
    for epoch in range(300 // len(loader)):
        for batch in loader:
            pass
print(peak // 1024)
"""


def memory(args, photos):
    rows = []
    for folder in (data.distinct_photos(args.photos, args.work, args.count // 4), photos):
        command = [sys.executable, "-c", _MEMORY_PROBE, folder, args.work]
        peak = subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()
        rows.append((len(list(folder.glob("*/*"))), peak))
    print_table(("Photos built and loaded", "Peak MB, mapped pages aside"), rows)


def main():
    print_setting("torch", "torchvision", "pillow", "ffcv", "albumentations")
    parts = originals, build, camera, start, quality, memory, cached
    data.run_on_photos(__doc__, parts, count=4000, rounds=5)


if __name__ == "__main__":
    main()
