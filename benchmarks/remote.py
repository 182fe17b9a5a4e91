"""Training from a cache in S3, with 30 ms added to each request. It needs Linux and rclone.

    python -m benchmarks.remote WORK photos tokens start limit --photos FOLDER_OF_CLASSES

WORK gets about 15 GB of data, which is made once. Each contender runs in a process of its own, with
an empty local cache, and its first epoch includes opening the data.
"""

import argparse
import gc
import importlib
import os
import tempfile
import time
import zipfile
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks import remote_peers as peers
from benchmarks.harness import (
    in_a_child,
    print_setting,
    print_table,
    record,
    seconds_of,
    take_turns,
)
from benchmarks.remote_server import serving
from datamodules import ImageFolderDataModule, TokenDataModule
from datamodules.loading import run
from datamodules.loading.machine import usable_cores
from datamodules.loading.transfer import tensors_in

SIZE, PHOTO_BATCH = 224, 128
SEQ_LEN, TOKEN_BATCH = 2048, 32
PHOTO_COUNTS = {"small": 2540, "medium": 7620, "large": 25_400}
TOKEN_COUNTS = {"small": 10 << 24, "medium": 30 << 24, "large": 100 << 24}
BUCKET = "data"


def photo_folder(work, source, count):
    """Copies of the photos, each with other bytes after its end."""
    folder, photos = work / f"photos-{count}", sorted(Path(source).glob("*/*.jpg"))
    for number in range(0 if folder.exists() else count):
        photo = photos[number % len(photos)]
        (folder / photo.parent.name).mkdir(parents=True, exist_ok=True)
        (folder / photo.parent.name / f"{number}.jpg").write_bytes(
            photo.read_bytes() + str(number).encode()
        )
    return folder


def token_pieces(count):
    rng = np.random.default_rng(0)
    return (rng.integers(0, 50_000, 1 << 20, np.uint16) for _ in range(count >> 20))


def token_file(work, count):
    """A compressed .npz, whose tokens go into the cache as those of tokenised text do."""
    path = work / f"tokens-{count}.npz"
    if not path.exists():
        with (
            zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=0) as archive,
            archive.open("tokens.npy", "w", force_zip64=True) as file,
        ):
            header = {"descr": "<u2", "fortran_order": False, "shape": (count,)}
            np.lib.format.write_array_header_1_0(file, header)
            file.writelines(piece.tobytes() for piece in token_pieces(count))
    return path


def ours(kind, data, url, local, **options):
    os.environ["DATAMODULES_CACHE"] = str(local)
    options |= {"cache_dir": url, "val_split": 0}
    if kind == "photos":
        options |= {"image_size": SIZE, "storage": "jpeg", "normalize": "raw", "clean": False}
        module = ImageFolderDataModule(data, batch_size=PHOTO_BATCH, **options)
    else:
        module = TokenDataModule(data, SEQ_LEN, batch_size=TOKEN_BATCH, **options)
    module.prepare_data()
    module.setup("fit")
    return module.train_dataloader()


def alone(work, measure):
    """What `measure` returns in a new process, given an empty local folder."""
    gc.collect()  # Or a full collection may fall due in one contender, and cost it 0.4 s.
    with tempfile.TemporaryDirectory(dir=work) as local:
        return in_a_child(measure, Path(local))


def uploaded(options, kind, size):
    """Prepares a set into the server's folder, and returns a function that makes its loader."""
    work = options.work
    if kind == "photos":
        data = photo_folder(work, options.photos, PHOTO_COUNTS[size])
    else:
        data = token_file(work, TOKEN_COUNTS[size])
    folder = work / "s3" / BUCKET / f"{kind}-{size}"
    if not folder.exists():
        alone(work, lambda local: len(ours(kind, data, f"file://{folder}", local)))
    return partial(ours, kind, data, f"s3://{BUCKET}/{folder.name}")


def two_epochs(make_loader, local):
    start, rates = time.perf_counter(), []
    loader = make_loader(local)
    for _ in range(2):
        samples = sum(len(next(tensors_in(batch))) for batch in loader)
        rates.append(samples / (time.perf_counter() - start))
        start = time.perf_counter()
    return rates


def race(options, work, unit, loaders):
    contenders = {
        name: partial(alone, options.work, partial(two_epochs, make_loader))
        for name, make_loader in loaders.items()
    }
    runs = take_turns(contenders, options.rounds)
    for epoch, ordinal in enumerate(("first", "second")):
        rates = {name: [both[epoch] for both in own] for name, own in runs.items()}
        record(f"{work} from S3, {ordinal} epoch", unit, rates.pop("datamodules"), rates)


def photos(options, traffic):
    contenders, bucket = {"datamodules": uploaded(options, "photos", "medium")}, options.bucket
    folder = photo_folder(options.work, options.photos, PHOTO_COUNTS["medium"])
    peers.write_litdata(bucket / "litdata-photos", peers.shuffled_photos(folder))
    peers.write_webdataset(bucket / "webdataset", peers.shuffled_photos(folder))
    keys = [f"webdataset/{path.name}" for path in sorted((bucket / "webdataset").iterdir())]
    for workers in options.workers or [usable_cores()]:
        shared = {"batch_size": PHOTO_BATCH, "workers": workers}
        contenders[f"litdata, {workers} workers"] = partial(
            peers.litdata_loader,
            f"s3://{BUCKET}/litdata-photos",
            transform=peers.Crop(SIZE),
            **shared,
        )
        contenders[f"WebDataset, {workers} workers"] = partial(
            peers.webdataset_loader, BUCKET, keys, size=SIZE, **shared
        )
    if options.rounds:
        race(options, "Photos", "images/s", contenders)


def tokens(options, traffic):
    contenders = {"datamodules": uploaded(options, "tokens", "medium")}
    pieces = token_pieces(TOKEN_COUNTS["medium"])
    peers.write_litdata_tokens(options.bucket / "litdata-tokens", pieces)
    for workers in options.workers or [0, usable_cores()]:
        contenders[f"litdata, {workers} workers"] = partial(
            peers.litdata_tokens,
            f"s3://{BUCKET}/litdata-tokens",
            batch_size=TOKEN_BATCH,
            workers=workers,
            seq_len=SEQ_LEN,
        )
    if options.rounds:
        race(options, "Token windows", "windows/s", contenders)


def bytes_in(folder):
    total = 0
    for path in list(folder.rglob("*")):
        with suppress(FileNotFoundError):  # A shard may have been evicted since.
            total += path.stat().st_blocks * 512
    return total


def start(options, traffic):
    def first_batch(make_loader, local):
        return seconds_of(lambda: next(iter(make_loader(local))))

    # rclone caches its listings, so every set must be in place before the first request.
    sets = [(kind, size) for kind in options.kinds for size in ("small", "large")]
    loaders = [uploaded(options, kind, size) for kind, size in sets]
    for (kind, size), make_loader in zip(sets, loaders, strict=True):
        measure = partial(first_batch, make_loader)
        if seconds := [alone(options.work, measure) for _ in range(options.rounds)]:
            megabytes = bytes_in(options.bucket / f"{kind}-{size}") / 1e6
            record(f"First batch of {megabytes:,.0f} MB of {kind} in S3", "s", seconds)


def limit(options, traffic):
    def one_node(make_loader, rank, most, local):
        loader, peak = make_loader(local, local_cache_size=most), 0
        run.plain_run = lambda *_: run.Run(rank, world_size=2)
        for _ in range(2):
            for number, _ in enumerate(loader):
                if number % max(len(loader) // 100, 1) == 0:
                    peak = max(peak, bytes_in(local))
        return peak

    rows = []
    for kind in options.kinds:
        make_loader = uploaded(options, kind, "large")
        size = bytes_in(options.bucket / f"{kind}-large")
        before = traffic.bytes.value, traffic.requests.value
        nodes = [partial(one_node, make_loader, rank, size // 5) for rank in range(2)]
        peak = max(alone(options.work, node) for node in nodes)
        sent, requests = (traffic.bytes.value - before[0]) / 2, traffic.requests.value - before[1]
        sizes = (f"{value / 1e6:,.0f}" for value in (size, size // 5, peak))
        rows.append([kind, *sizes, f"{sent / size:.3f}x", requests // 2])
    header = ["Data", "MB", "Limit", "Most on a disk", "Fetched an epoch by two nodes", "Requests"]
    print_table(header, rows)


def main():
    parts = {part.__name__: part for part in (photos, tokens, start, limit)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=lambda path: Path(path).absolute())
    parser.add_argument("parts", nargs="+", choices=parts)
    parser.add_argument("--photos", help="a folder with a folder of JPEGs for each class")
    parser.add_argument("--kinds", nargs="+", default=["photos", "tokens"])
    parser.add_argument("--workers", nargs="+", type=int, help="the peers' numbers to try")
    parser.add_argument("--rounds", type=int, default=3, help="0 only makes the data")
    options = parser.parse_args()
    options.bucket = options.work / "s3" / BUCKET
    options.bucket.mkdir(parents=True, exist_ok=True)
    print_setting("s3fs", "litdata", "webdataset")
    for package in ("s3fs", "boto3", "litdata", "webdataset", "cv2", "simplejpeg", "numba"):
        importlib.import_module(package)  # So that no contender's time holds an import.
    for name in options.parts:
        with serving(options.work / "s3") as traffic:
            parts[name](options, traffic)


if __name__ == "__main__":
    main()
