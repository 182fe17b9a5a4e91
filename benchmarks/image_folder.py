"""Image folders on a CPU, beside FFCV, torchvision, albumentations and DALI.

python -m benchmarks.image_folder PHOTOS [--only cached originals build camera start quality memory]
"""

import argparse
import logging
import shutil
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
from benchmarks.harness import epoch_of, median_rates, print_setting, print_table
from datamodules import ImageFolderDataModule
from datamodules.images.crops.boxes import random_boxes, whole_boxes
from datamodules.loading.machine import usable_cores

SIZE, BATCH, CORES = 224, 64, usable_cores()
FFCV_MODES = {"raw": "raw", "jpeg": "jpg"}


def ours(folder, cache, **options):
    """`max_size` is above every photo's size, so both sides store the full resolution."""
    options = {"max_size": 512, "channels_last": True, "normalize": "raw", **options}
    return ImageFolderDataModule(folder, batch_size=BATCH, val_split=0, cache_dir=cache, **options)


def print_ratios(rates, own, title):
    rows = [(name, f"{rate:,.0f}", f"{rates[own] / rate:.2f}x") for name, rate in rates.items()]
    print_table((title, "images/s", "Ours against it"), rows)


def cached(args, photos):
    contenders = {}
    for storage, mode in FFCV_MODES.items():
        beton = photos.with_suffix(f".{mode}.beton")
        if not beton.exists():
            peers.write_ffcv(photos, beton, mode, CORES)
        for dtype, normalize in (("uint8", "raw"), ("float32", "imagenet")):
            make = partial(ours, photos, args.work / "cache", storage=storage, normalize=normalize)
            loaders = {
                "FFCV": peers.ffcv_loader(beton, SIZE, BATCH, CORES, dtype == "float32"),
                "last": make().train_dataloader(),
                "default": make(channels_last=False).train_dataloader(),
            }
            contenders |= {(storage, dtype, who): epoch_of(one) for who, one in loaders.items()}
    rates = median_rates(contenders, args.rounds)
    rows = []
    for storage, dtype in dict.fromkeys(key[:2] for key in rates):
        ffcv, last, default = (rates[storage, dtype, who] for who in ("FFCV", "last", "default"))
        figures = f"{ffcv:,.0f}", f"{last:,.0f}", f"{last / ffcv:.2f}x", f"{default / last:.0%}"
        rows.append((storage, dtype, *figures))
    print_table(("Storage", "Type", "FFCV", "Ours", "Ratio", "Default layout"), rows)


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
    print_ratios(median_rates(contenders, args.rounds), "ours", "From the original files")


def from_scratch(args, folder, builders):
    """Rates of builders that each write into an empty folder. Emptying it is not timed."""
    target, count = args.work / "scratch", len(list(folder.glob("*/*")))

    def empty():
        shutil.rmtree(target, ignore_errors=True)
        target.mkdir()
        return 0

    def run(builder):
        builder(target)
        return count

    contenders = {}
    for name, builder in builders.items():
        contenders |= {f"before {name}": empty, name: partial(run, builder)}
    rates = median_rates(contenders, args.rounds, warm_up=False)
    shutil.rmtree(target)
    return {name: rates[name] for name in builders}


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
        print_ratios(from_scratch(args, photos, builders), "ours", f"Building a {storage} cache")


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
    print_ratios(from_scratch(args, folder, builders), "ours", "12-megapixel JPEGs")


def start(args, photos):
    folder = data.thumbnails(args.work, 25 * args.count)

    table = args.work / "labels.csv"
    table.write_text("id,label\n" + "".join(f"{n},class{n % 7}\n" for n in range(25 * args.count)))

    def first_batch(labels):
        dm = ImageFolderDataModule(folder, labels, cache_dir=args.work / "cache")
        dm.prepare_data()
        dm.setup("fit")
        next(iter(dm.train_dataloader()))
        return 1

    layouts = {"class folders": partial(first_batch, None), "a CSV": partial(first_batch, table)}
    rows = [(name, f"{1 / rate:.2f}") for name, rate in median_rates(layouts, args.rounds).items()]
    print_table((f"Warm start, {25 * args.count:,} files", "Seconds to the first batch"), rows)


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
    parts = {f.__name__: f for f in (cached, originals, build, camera, start, quality, memory)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path, help="class folders of ImageNet-size JPEGs")
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--count", type=int, default=4000, help="distinct files to make")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--work", type=Path, help="keep the made files here for the next run")
    args = parser.parse_args()
    logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)
    print_setting("torch", "torchvision", "pillow", "ffcv", "albumentations")
    with tempfile.TemporaryDirectory() as temporary:
        args.work = args.work or Path(temporary)
        photos = data.distinct_photos(args.photos, args.work, args.count)
        for name in args.only:
            parts[name](args, photos)


if __name__ == "__main__":
    main()
