import numpy as np
from PIL import Image

from datamodules import SegmentationDataModule
from tests.images.photos import put
from tests.promises.case import Case


class Segmentation(Case):
    augmented = {"cutmix": 1.0}
    plain = {"crop": False, "flip": False, "normalize": "unit"}
    other_values = {"unannotated": "background", "mask_mode": "exact", "mask_orientation": "stored"}

    def write(self, variant=0):
        rng = np.random.default_rng(variant)
        for number in range(self.count):
            shape = rng.integers(12, 24, 2)
            image = rng.integers(0, 256, (*shape, 3), np.uint8)
            mask = rng.integers(0, 2 + number % 2, shape, np.uint8)
            put(self.folder / "images" / f"{number}.png", Image.fromarray(image))
            put(self.folder / "masks" / f"{number}.png", Image.fromarray(mask))

    def make(self, **options):
        return SegmentationDataModule(self.folder, **{"image_size": 16, **options})
