import numpy as np
from PIL import Image

import augment
from datamodules import ImageCaptionDataModule
from tests.captions.support import tiny_processor
from tests.promises.case import Case


class ImageCaption(Case):
    augmented = {"flip": True, "augment": [augment.Cutout(4)]}
    plain = {"crop": False, "normalize": "unit"}

    def write(self, variant=0):
        rng = np.random.default_rng(variant)
        self.folder.mkdir(exist_ok=True)
        for number in range(self.count):
            shape = [(16, 32), (24, 24), (32, 16)][number % 5 % 3]
            pixels = rng.integers(0, 256, (*shape, 3), np.uint8)
            Image.fromarray(pixels).save(self.folder / f"{number}.png")
            (self.folder / f"{number}.txt").write_text(f"number {number}\nanswer {number}")

    def make(self, **options):
        return ImageCaptionDataModule(self.folder, **{"image_size": 16, **options})


class ImageCaptionInBuckets(ImageCaption):
    plain = {**ImageCaption.plain, "split_lines": False}
    keeps_order = False

    def make(self, **options):
        return super().make(**{"buckets": 3, "processor": tiny_processor(), **options})

    def ids(self, batch):
        return [row.numpy().tobytes() for row in batch["input_ids"].cpu()]
