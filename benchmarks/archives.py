"""Preparing photos from a folder, a zip file and WebDataset shards, and with --s3 from a bucket.

    python -m benchmarks.archives FOLDER_OF_CLASSES WORK [--s3]

Each round starts with an empty cache, so it includes the pass that lists a tar file's members.
--s3 needs Linux and rclone, and adds 30 ms to each request.
"""

import argparse
import io
import statistics
import tarfile
import tempfile
import time
import zipfile
from contextlib import nullcontext
from pathlib import Path

from benchmarks.harness import print_setting, print_table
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
        f"Folder {where}": str(folder),
        f"Zip, stored, {where}": f"{folder}-stored.zip",
        f"Zip, deflated, {where}": f"{folder}-deflated.zip",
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
        roots = {"Folder on disk": folder} | sources(f"s3://{BUCKET}/{folder.name}", "in S3")
    rates = {name: [] for name in roots}
    with server:
        photos_a_second(folder, options.work)  # It loads the kernels.
        for _ in range(options.rounds):
            for name, root in roots.items():
                rates[name].append(photos_a_second(root, options.work))
    print_setting("torch", "fsspec")
    medians = {name: statistics.median(own) for name, own in rates.items()}
    rows = [
        (
            name,
            f"{median:,.0f}",
            f"{min(own):,.0f} to {max(own):,.0f}",
            f"{median / medians['Folder on disk']:.2f}",
        )
        for (name, own), median in zip(rates.items(), medians.values(), strict=True)
    ]
    print_table(["Source", "Photos a second", "Range", "Of the folder's rate"], rows)


if __name__ == "__main__":
    main()
