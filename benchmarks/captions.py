"""Captioned photos with tokens, in buckets, beside a `datasets` pipeline with the same processor.

python -m benchmarks.captions PHOTOS              (class folders of JPEGs; captions are made up)
python -m benchmarks.captions --swapped COCO      (how many swapped captions are flagged)
"""

import argparse
import json
import tempfile
from functools import partial
from pathlib import Path

import datasets
import numpy as np
import torch
from PIL import Image
from torchvision.io import decode_image
from transformers import AutoProcessor

from benchmarks.harness import epoch_of, only, print_setting, print_table, record, sample_rates
from datamodules import ImageCaptionDataModule
from datamodules.captions.shapes import Buckets, assign_buckets
from datamodules.loading.machine import usable_cores

MODEL, BATCH_SIZE, SWAPPED_SHARE = "google/siglip-base-patch16-224", 32, 0.2


def write_rows(path, rows):
    path.write_text("\n".join(map(json.dumps, rows)))
    return path


def peer_batch(processor, sizes, rows):
    """All rows are of one bucket."""
    height, width = sizes[rows["bucket"][0]]
    images = rows["image"]
    if isinstance(images[0], dict):
        images = [decode_image(image["path"], "RGB") for image in images]
    size = {"height": height, "width": width}
    pixels = processor.image_processor(images, size=size, return_tensors="pt")["pixel_values"]
    return {"pixel_values": pixels, "input_ids": torch.tensor(rows["input_ids"])}


def peer_loader(rows, shapes, processor, by_pillow, workers):
    """Captions are tokenised beforehand, and each batch is processed in one call."""
    sizes = Buckets(True).sizes_for((224, 224))
    buckets = assign_buckets(shapes, np.arange(len(rows)), sizes)
    data = datasets.Dataset.from_list(rows).add_column("bucket", buckets.tolist())
    data = data.map(lambda own: processor(text=own["text"], padding="max_length"), batched=True)
    data = data.cast_column("image", datasets.Image("RGB", decode=by_pillow))
    members = [np.flatnonzero(buckets == bucket).tolist() for bucket in np.unique(buckets)]
    batches = [
        own[at : at + BATCH_SIZE] for own in members for at in range(0, len(own), BATCH_SIZE)
    ]
    return torch.utils.data.DataLoader(
        data.with_transform(partial(peer_batch, processor, sizes)),
        batch_size=None,
        sampler=batches,
        num_workers=workers,
        persistent_workers=workers > 0,
    )


def speed(photos, work, rounds):
    processor = AutoProcessor.from_pretrained(MODEL)
    paths = sorted(photos.resolve().glob("*/*.jpg"))
    rows = [
        {"image": str(path), "text": f"a close photo of {path.parent.name}, number {number}"}
        for number, path in enumerate(paths)
    ]
    table = write_rows(work / "rows.jsonl", rows)
    options = {"batch_size": BATCH_SIZE, "val_split": 0, "clean": False, "cache_dir": work}
    own, peers = {}, {}
    for storage in ("raw", "JPEG"):
        options["storage"] = storage.lower()
        dm = ImageCaptionDataModule(photos, table, processor, True, **options)
        own[f"Captioned photos from the {storage} cache"] = epoch_of(
            dm.train_dataloader(), "input_ids"
        )
    shapes = np.array([image.size[::-1] for image in map(Image.open, paths)])
    for decoder in ("Pillow", "torchvision"):
        for workers in (0, usable_cores()):
            loader = peer_loader(rows, shapes, processor, decoder == "Pillow", workers)
            peers[f"datasets, {decoder}, {workers} workers"] = epoch_of(loader, "input_ids")
    rates = sample_rates(own | peers, rounds)
    for name in own:
        record(name, "images/s", rates[name], only(rates, peers))


def swapped(coco, work, seed):
    """Each photo has one caption, and a fifth of them hand theirs on to the next."""
    rng, rows = np.random.default_rng(seed), []
    for path in sorted(coco.glob("annotations/captions_*.json")):
        document = json.loads(path.read_text())
        for image in document["images"]:
            own = [one for one in document["annotations"] if one["image_id"] == image["id"]]
            rows.append({"image": image["file_name"], "text": rng.choice(own)["caption"]})
    chosen = rng.choice(len(rows), round(SWAPPED_SHARE * len(rows)), replace=False)
    for row, text in zip(
        chosen, [rows[other]["text"] for other in np.roll(chosen, 1)], strict=True
    ):
        rows[row]["text"] = text
    table = write_rows(work / "rows.jsonl", rows)
    report = ImageCaptionDataModule(coco, table, label_model=MODEL, cache_dir=work).report
    flagged = {Path(one.item).name for one in report.flagged if one.issue == "suspect caption"}
    wrong = {rows[row]["image"] for row in chosen}
    lines = [
        ("Swapped", len(wrong), len(flagged & wrong)),
        ("Right", len(rows) - len(wrong), len(flagged - wrong)),
    ]
    print_table(("Captions", "Count", "Flagged"), lines)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--swapped", action="store_true")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    print_setting("torch", "datasets", "transformers")
    with tempfile.TemporaryDirectory() as work:
        if arguments.swapped:
            swapped(arguments.folder, Path(work), arguments.seed)
        else:
            speed(arguments.folder, Path(work), arguments.rounds)


if __name__ == "__main__":
    main()
