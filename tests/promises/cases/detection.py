import numpy as np
import torch
from PIL import Image

from datamodules import DetectionDataModule
from tests.images.photos import put
from tests.promises.case import Case


class Detection(Case):
    augmented = {"cutmix": 1.0, "mosaic": 0.5}
    plain = {"crop": False, "flip": False, "normalize": "unit"}
    other_values = {"unannotated": "drop"}

    def write(self, variant=0):
        rng = np.random.default_rng(variant)
        for number in range(self.count):
            image = rng.integers(0, 256, (*rng.integers(12, 24, 2), 3), np.uint8)
            put(self.folder / f"{number}.png", Image.fromarray(image))
            lines = [f"{n} 0.5 0.5 {rng.uniform(0.3, 0.9):.3f} 0.6" for n in range(1 + number % 2)]
            (self.folder / f"{number}.txt").write_text("\n".join(lines))

    def make(self, **options):
        return DetectionDataModule(self.folder, **{"image_size": 16, **options})

    def features(self, batch):
        x, targets = batch
        return super().features((x, torch.stack([own["boxes"].sum() for own in targets])))
