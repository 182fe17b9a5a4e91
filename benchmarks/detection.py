"""Batches with boxes beside ultralytics, and opening COCO-sized annotations beside pycocotools.

    python -m benchmarks.detection PHOTOS [--images 120000] [--only batches|opening|memory]

PHOTOS is any folder with a few hundred photos. Their boxes are made up.
"""

import argparse
import contextlib
import io
import json
import os
import tempfile
from pathlib import Path

import numpy as np
import psutil
from PIL import Image

import augment
from benchmarks.harness import (
    epoch_of,
    print_setting,
    print_table,
    record,
    sample_rates,
    seconds_of,
    take_turns,
)
from datamodules import DetectionDataModule
from datamodules.cache import Cache
from datamodules.images.annotations.finding import find_objects
from datamodules.images.annotations.objects import ObjectOptions, Objects
from datamodules.images.samples.reading import ColumnOptions
from datamodules.images.samples.roots import list_roots
from datamodules.images.samples.table import open_samples
from datamodules.loading.machine import usable_cores
from datamodules.preparing.report import Report
from datamodules.sources.files import File

SIZE, BATCH_SIZE = 640, 16


def write_yolo(photos, root, count):
    """As in COCO, the longer side is 640 pixels."""
    rng = np.random.default_rng(0)
    for folder in ("images", "labels"):
        (root / folder).mkdir(parents=True)
    for number, path in enumerate(sorted(photos.rglob("*.jpg"))[:count]):
        image = Image.open(path).convert("RGB")
        sides = [round(side * SIZE / max(image.size)) for side in image.size]
        image.resize(sides).save(root / "images" / f"{number}.jpg", quality=90)
        boxes = np.hstack([rng.uniform(0.25, 0.75, (7, 2)), rng.uniform(0.05, 0.5, (7, 2))])
        lines = [f"{n % 3} {' '.join(map(str, box.round(4)))}" for n, box in enumerate(boxes)]
        (root / "labels" / f"{number}.txt").write_text("\n".join(lines))


def ours(root, cache, workers):
    colour = augment.ColorJitter(brightness=0.4, contrast=0, saturation=0.7, hue=0.015)
    options = {"mosaic": 1.0, "augment": [colour], "normalize": "raw", "channels_last": True}
    options |= {"batch_size": BATCH_SIZE, "val_split": 0, "cache_dir": cache, "clean": False}
    return epoch_of(DetectionDataModule(root, **options, num_workers=workers).train_dataloader())


def ultralytics(root, workers):
    """Its defaults: mosaic, scale and translation, HSV and flip."""
    os.environ |= {"YOLO_OFFLINE": "true", "NO_ALBUMENTATIONS_UPDATE": "1"}
    from ultralytics.cfg import get_cfg
    from ultralytics.data import build_dataloader, build_yolo_dataset

    data = {"names": {0: "a", 1: "b", 2: "c"}, "nc": 3, "channels": 3}
    settings = get_cfg(overrides={"imgsz": SIZE, "cache": "ram"})
    dataset = build_yolo_dataset(settings, str(root / "images"), BATCH_SIZE, data)
    steps = dataset.transforms.transforms  # It adds blurs if albumentations is installed.
    steps[:] = [step for step in steps if type(step).__name__ != "Albumentations"]
    loader = build_dataloader(dataset, BATCH_SIZE, workers)
    return lambda: sum(len(batch["img"]) for batch in loader)


def write_coco(root, count, objects, photo=b""):
    """Every image is `photo`, which may be empty if they are listed but never decoded."""
    rng = np.random.default_rng(0)
    (root / "images").mkdir(parents=True)
    images = [
        {"id": n, "file_name": f"{n:012}.jpg", "height": 480, "width": 640} for n in range(count)
    ]
    for image in images:
        (root / "images" / image["file_name"]).write_bytes(photo)
    bodies = []
    for number in range(1000):
        box, polygon = (rng.uniform(1, 240, size).round(2).tolist() for size in (4, 56))
        own = {"segmentation": [polygon], "area": 99.5, "iscrowd": 0, "bbox": box}
        bodies.append(json.dumps({**own, "category_id": number % 80})[:-1])
    categories = [{"id": n, "name": f"class {n}"} for n in range(80)]
    with (root / "instances.json").open("w") as file:
        file.write(f'{{"images": {json.dumps(images)}, "annotations": [')
        for n, image in enumerate(rng.integers(count, size=objects)):
            file.write(f'{"," if n else ""}{bodies[n % 1000]}, "image_id": {image}, "id": {n}}}')
        file.write(f'], "categories": {json.dumps(categories)}}}')


def compare_opening(folder, count, objects, rounds):
    """pycocotools does not look at the images, so listing them is timed apart."""
    from pycocotools.coco import COCO

    root, columns = folder / "coco", ColumnOptions("annotations")
    write_coco(root, count, objects)

    def list_images(cache):
        return list_roots({"train": [File.at(root)]}, columns, cache, Report())

    def open_ours(listing, cache):
        reading = find_objects(listing, None, ObjectOptions(), columns)
        Objects(open_samples(cache, listing, reading, lambda own, _: own.selected, columns, None))

    def cold_warm_and_listing():
        with tempfile.TemporaryDirectory(dir=folder) as empty:
            cache = Cache(empty)
            opened = [seconds_of(open_ours, list_images(cache), cache) for _ in range(2)]
            return *opened, seconds_of(list_images, cache)

    def pycocotools():
        with contextlib.redirect_stdout(io.StringIO()):
            return seconds_of(COCO, root / "instances.json")

    seconds = take_turns({"ours": cold_warm_and_listing, "pycocotools": pycocotools}, rounds)
    cold, warm, listing = zip(*seconds.pop("ours"), strict=True)
    record(f"Opening the annotations of {count:,} images", "s", cold, seconds)
    record(f"Opening the annotations of {count:,} images again", "s", warm)
    record(f"Listing {count:,} images", "s", listing)


def unchanged(image, target):
    return image, target


def measure_memory(folder, count, objects):
    """A transform makes the workers processes, in which copies of the annotations would show."""
    root, photo = folder / "small", io.BytesIO()
    Image.new("RGB", (32, 24)).save(photo, "JPEG")
    write_coco(root, count, objects, photo.getvalue())
    options = {"transform": unchanged, "num_workers": 2, "batch_size": 64, "normalize": "raw"}
    options |= {"val_split": 0, "cache_dir": folder / "cache", "clean": False}
    loader = DetectionDataModule(root, image_size=(24, 32), **options).train_dataloader()
    rows = []
    for step, _ in enumerate(loader):
        if step % (len(loader) // 5) == 8:
            workers = psutil.Process().children(recursive=True)
            sizes = [f"{worker.memory_full_info().uss / 2**20:.0f}" for worker in workers]
            rows.append((f"{step / len(loader):.0%}", ", ".join(sizes)))
    print_table([f"Epoch of {objects:,} objects", "Each worker's own MiB"], rows)


def compare_batches(folder, photos, count, rounds):
    root, cores = folder / "yolo", usable_cores()
    write_yolo(photos, root, count)
    contenders = {"datamodules": ours(root, folder / "cache", cores)}
    peers = {
        f"ultralytics, {workers} workers": ultralytics(root, workers) for workers in (cores, 0)
    }
    rates = sample_rates(contenders | peers, rounds)
    work = f"Boxes: mosaic, scale, colour and flip, {SIZE} px"
    record(work, "images/s", rates.pop("datamodules"), rates)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path)
    parser.add_argument("--count", type=int, default=480, help="The photos to use.")
    parser.add_argument("--images", type=int, default=120_000, help="The annotated images.")
    parser.add_argument("--objects", type=int, default=860_000, help="The objects in them.")
    parser.add_argument("--only", choices=["batches", "opening", "memory"])
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    print_setting("torch", "ultralytics", "pycocotools")
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        if arguments.only in (None, "opening"):
            compare_opening(folder, arguments.images, arguments.objects, arguments.rounds)
        if arguments.only in (None, "memory"):
            measure_memory(folder, arguments.images, arguments.objects)
        if arguments.only in (None, "batches"):
            compare_batches(folder, arguments.photos, arguments.count, arguments.rounds)
