"""Layouts whose files name each other are read alike in a folder, an archive and a bucket."""

import json
import shutil

import datasets
import pytest
import torch

from datamodules import (
    DetectionDataModule,
    ImageCaptionDataModule,
    MemmapDataModule,
    SegmentationDataModule,
)
from tests.promises.test_sources import batches_of
from tests.sources.packing import picture

NUMBERS = range(4)
IMAGES = {f"images/{'train' if n else 'val'}/{n}.png": picture(n) for n in NUMBERS}
COCO = {
    "images": [{"id": n, "file_name": f"{n}.png", "width": 16, "height": 16} for n in NUMBERS],
    "categories": [{"id": 1, "name": "cat"}],
    "annotations": [
        {
            "image_id": n,
            "category_id": 1,
            "bbox": [n, 1, 8, 8],
            "segmentation": [[n, 1, 9, 1, 9, 9]],
        }
        for n in NUMBERS
    ],
}
YOLO = {f"labels/{name[7:-4]}.txt": "0 .5 .5 .4 .4" for name in IMAGES}
YOLO["data.yaml"] = "train: ../images/train\nval: images/val\nnames: [cat]"
METADATA = "\n".join(json.dumps({"file_name": name, "text": f"at {name}"}) for name in IMAGES)
LAYOUTS = {
    "coco": (DetectionDataModule, {"a/b.json": json.dumps(COCO)}, {"annotations": "a/b.json"}),
    "polygons": (SegmentationDataModule, {"a/b.json": json.dumps(COCO)}, {}),
    "yolo": (DetectionDataModule, YOLO, {}),
    "metadata": (ImageCaptionDataModule, {"metadata.jsonl": METADATA}, {}),
}


def assert_same_everywhere(make, folder, s3):
    archive = shutil.make_archive(folder.with_name("a"), "zip", folder.parent, folder.name)
    expected = batches_of(make(folder))
    for place in (archive, s3.upload(folder), s3.upload(archive)):
        torch.testing.assert_close(batches_of(make(place)), expected, rtol=0, atol=0)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_annotations_find_their_images(layout, tmp_path, s3):
    module, files, options = LAYOUTS[layout]
    for name, content in (IMAGES | files).items():
        (path := tmp_path / "set" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
    options = {"image_size": 16, "num_workers": 0, **options}
    assert_same_everywhere(lambda root: module(root, **options), tmp_path / "set", s3)


@pytest.mark.parametrize("form", ["saved", "parquet"])
def test_data_sets(form, tmp_path, s3):
    rows = datasets.Dataset.from_dict({"x": [n / 7 for n in range(8)], "y": ["a", "b"] * 4})
    splits = datasets.DatasetDict(train=rows.select(range(6)), validation=rows.select([6, 7]))
    if form == "saved":
        splits.save_to_disk(tmp_path / "set")
    for name, split in splits.items() if form == "parquet" else ():
        split.to_parquet(tmp_path / "set" / f"{name}.parquet")
    assert_same_everywhere(lambda data: MemmapDataModule(data, "y"), tmp_path / "set", s3)
