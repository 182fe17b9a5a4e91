"""Preparing photos from a folder, a zip file and WebDataset shards, and with --s3 from a bucket.

    python -m benchmarks.archives FOLDER_OF_CLASSES WORK [--s3]

Each round starts with an empty cache, so it includes the pass that lists a tar file's members.
--s3 needs Linux and rclone, and adds 30 ms to each request.
"""

import argparse
import io
import tarfile
import tempfile
import time
import zipfile
from contextlib import nullcontext
from functools import partial
from pathlib import Path

from benchmarks.harness import print_setting, record, take_turns
from benchmarks.image_folder_data import distinct_photos
from datamodules import ImageFolderDataModule

BUCKET, SHARDS = "data", 4


def write_archives(folder):
    """They go beside the folder."""
    photos = sorted(folder.glob("*/*.jpg"))
    classes = sorted({photo.parent.name for photo in photos})
    for name, method in (("stored", zipfile.ZIP_STORED), ("deflated", zipfile.ZIP_DEFLATED)):
        with zipfile.ZipFile(f"{folder}-{name}.zip", "w", method) as archive:
            for photo in photos:
                archive.write(photo, photo.relative_to(folder))
    for shard in range(SHARDS):
        with tarfile.open(f"{folder}-{shard}.tar", "w", format=tarfile.USTAR_FORMAT) as archive:
            for number, photo in list(enumerate(photos))[shard::SHARDS]:
                keys = {"jpg": photo.read_bytes(), "cls": b"%d" % classes.index(photo.parent.name)}
                for key, content in keys.items():
                    member = tarfile.TarInfo(f"{number:08}.{key}")
                    member.size = len(content)
                    archive.addfile(member, io.BytesIO(content))


def sources(folder, where):
    return {
        f"a folder {where}": str(folder),
        f"a stored zip {where}": f"{folder}-stored.zip",
        f"a deflated zip {where}": f"{folder}-deflated.zip",
        f"WebDataset tars {where}": f"{folder}-{{0..{SHARDS - 1}}}.tar",
    }


def photos_a_second(root, work):
    with tempfile.TemporaryDirectory(dir=work) as cache:
        start = time.perf_counter()
        module = ImageFolderDataModule(root, cache_dir=cache, val_split=0)
        module.prepare_data()
        return module.report.counts["train"] / (time.perf_counter() - start)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("--count", type=int, default=1200)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--s3", action="store_true")
    options = parser.parse_args()
    folder = distinct_photos(options.photos, options.work / "s3" / BUCKET, options.count)
    if not Path(f"{folder}-{SHARDS - 1}.tar").exists():
        write_archives(folder)
    roots, server = sources(folder, "on disk"), nullcontext()
    if options.s3:
        from benchmarks.remote_server import serving  # It needs Linux.

        server = serving(options.work / "s3")
        roots = {"a folder on disk": folder} | sources(f"s3://{BUCKET}/{folder.name}", "in S3")
    print_setting("torch", "fsspec")
    contenders = {
        name: partial(photos_a_second, root, options.work) for name, root in roots.items()
    }
    with server:
        photos_a_second(folder, options.work)  # It loads the kernels.
        rates = take_turns(contenders, options.rounds)
    from_a_folder = {"Ours from a folder": rates.pop("a folder on disk")}
    for name, samples in rates.items():
        record(f"Preparing photos from {name}", "images/s", samples, from_a_folder)


if __name__ == "__main__":
    main()
