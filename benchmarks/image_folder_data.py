"""Benchmark folders made from a small folder of real photos. Each is made once and then reused."""

import argparse
import io
import logging
import math
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from PIL import Image


def _photos(source):
    return sorted(Path(source).glob("*/*.jpg"))


def _made(folder, jobs, make):
    done = folder.with_suffix(".done")
    if not done.exists():
        folder.mkdir(parents=True, exist_ok=True)
        with ThreadPoolExecutor() as pool:
            list(pool.map(make, jobs))
        done.touch()
    return folder


def distinct_photos(source, work, count):
    """At least `count` files: each photo less a few rows and columns, at its own JPEG quality."""
    photos = _photos(source)[:: max(len(_photos(source)) // count, 1)]
    folder = Path(work) / f"photos-{count}"

    def make(job):
        number, path = job
        (folder / path.parent.name).mkdir(exist_ok=True)
        with Image.open(path) as photo:
            for cut in range(math.ceil(count / len(photos))):
                copy = photo.crop((cut, cut, *photo.size))
                copy.paste((number % 256, number // 256, 0), (0, 0, 4, 4))  # The set has repeats.
                target = folder / path.parent.name / f"{path.stem}-{cut}.jpg"
                copy.save(target, qtables=photo.quantization, subsampling="4:4:4")

    return _made(folder, enumerate(photos), make)


def camera_photos(source, work, count):
    """12-megapixel JPEGs tiled from the photos, saved as phones save them."""
    photos, folder = _photos(source), Path(work) / f"camera-{count}"

    def make(number):
        sheet = Image.new("RGB", (4000, 3000))
        for place, pick in enumerate(np.random.default_rng(number).choice(len(photos), 64)):
            with Image.open(photos[pick]) as photo:
                sheet.paste(photo.resize((500, 375)), (place % 8 * 500, place // 8 * 375))
        (folder / f"class{number % 2}").mkdir(exist_ok=True)
        sheet.save(folder / f"class{number % 2}" / f"{number}.jpg", quality=90)

    return _made(folder, range(count), make)


def thumbnails(work, count, suffix="jpg"):
    """Distinct 32-pixel images in 100 classes."""
    folder = Path(work) / f"thumbnails-{suffix}-{count}"

    def make(label):
        rng = np.random.default_rng(label)
        (folder / f"class{label}").mkdir(exist_ok=True)
        for number in range(label, count, 100):
            image = Image.fromarray(rng.integers(0, 256, (8, 8, 3), np.uint8)).resize((32, 32))
            encoded = io.BytesIO()
            image.save(encoded, Image.registered_extensions()[f".{suffix}"])
            (folder / f"class{label}" / f"{number}.{suffix}").write_bytes(encoded.getvalue())

    return _made(folder, range(min(count, 100)), make)


def run_on_photos(description, parts, count, rounds):
    """The command line of a benchmark whose parts each take the arguments and a photo folder."""
    parts = {part.__name__: part for part in parts}
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("photos", type=Path, help="class folders of ImageNet-size JPEGs")
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--count", type=int, default=count, help="distinct files to make")
    parser.add_argument("--rounds", type=int, default=rounds)
    parser.add_argument("--work", type=Path, help="keep the made files here for the next run")
    args = parser.parse_args()
    logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)
    with tempfile.TemporaryDirectory() as temporary:
        args.work = args.work or Path(temporary)
        photos = distinct_photos(args.photos, args.work, args.count)
        for name, part in parts.items():
            if name in args.only:
                part(args, photos)
