"""Resized crop and flip with masks, 512 px, float32: SegmentationDataModule and albumentations.

python -m benchmarks.segmentation [--images 320] [--rounds 3]

Both hold the decoded set in memory, and give normalised float32 images and int64 masks. The photos
are drawn, at COCO's usual 640 x 480, with a dozen objects each.
"""

import argparse
import tempfile
from pathlib import Path

import albumentations as A
import cv2
import numpy as np
import torch
from albumentations.pytorch import ToTensorV2
from PIL import Image, ImageDraw
from torch.utils.data import DataLoader, Dataset

from benchmarks.harness import epoch_of, only, print_setting, record, sample_rates
from datamodules import SegmentationDataModule
from datamodules.loading.machine import usable_cores

SIZE, BATCH_SIZE, CROP_SCALE, CLASSES, OBJECTS = 512, 16, (0.25, 1.0), 21, 12


def draw_set(root, count):
    for folder in ("images", "masks"):
        (root / folder).mkdir()
    for number in range(count):
        rng, mask = np.random.default_rng(number), Image.new("L", (640, 480))
        angles = np.linspace(0, 2 * np.pi, 24, endpoint=False)
        for _ in range(OBJECTS):
            radii = rng.uniform(20, 130) * rng.uniform(0.7, 1, len(angles))
            corners = rng.uniform(0, mask.size) + (radii * [np.cos(angles), np.sin(angles)]).T
            ImageDraw.Draw(mask).polygon(corners.ravel().tolist(), int(rng.integers(1, CLASSES)))
        texture = cv2.resize(rng.integers(0, 64, (60, 80, 3), np.uint8), mask.size)
        photo = rng.integers(0, 192, (CLASSES, 3), np.uint8)[np.asarray(mask)] + texture
        Image.fromarray(photo).save(root / "images" / f"{number}.jpg", quality=90)
        mask.save(root / "masks" / f"{number}.png", compress_level=1)


class InMemory(Dataset):
    """Masks stay uint8 until they are batched, which is quicker than widening each."""

    def __init__(self, root, count):
        self.images = [np.array(Image.open(root / "images" / f"{n}.jpg")) for n in range(count)]
        self.masks = [np.array(Image.open(root / "masks" / f"{n}.png")) for n in range(count)]
        crop = A.RandomResizedCrop(
            (SIZE, SIZE), CROP_SCALE, mask_interpolation=cv2.INTER_NEAREST_EXACT
        )
        self.pipeline = A.Compose([crop, A.HorizontalFlip(), A.Normalize(), ToTensorV2()])

    def __len__(self):
        return len(self.images)

    def __getitem__(self, index):
        sample = self.pipeline(image=self.images[index], mask=self.masks[index])
        return sample["image"], sample["mask"]


def albumentations_epoch(dataset, workers):
    loader = DataLoader(
        dataset, BATCH_SIZE, shuffle=True, num_workers=workers, persistent_workers=workers > 0
    )
    return lambda: sum(len(y.long()) for _, y in loader)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=320)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    print_setting("torch", "albumentations", "opencv-python-headless")
    cv2.setNumThreads(0)  # As albumentations advises beside a DataLoader's workers.
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        root = Path(folder, "set")
        root.mkdir()
        draw_set(root, args.images)
        dataset = InMemory(root, args.images)
        peers = {
            f"albumentations, {workers} workers": albumentations_epoch(dataset, workers)
            for workers in (0, usable_cores(), usable_cores() + 1)
        }
        own = {}
        for name, options in {"": {}, ", channels last": {"channels_last": True}}.items():
            data = SegmentationDataModule(
                root,
                image_size=SIZE,
                batch_size=BATCH_SIZE,
                crop_scale=CROP_SCALE,
                val_split=0,
                cache_dir=Path(folder, "cache"),
                **options,
            )
            own[f"Masks: crop and flip, {SIZE} px{name}"] = epoch_of(data.train_dataloader())
        rates = sample_rates(peers | own, args.rounds)
    for work in own:
        record(work, "images/s", rates[work], only(rates, peers))


if __name__ == "__main__":
    main()
