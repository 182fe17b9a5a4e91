import numpy as np
from PIL import Image
from torchvision.transforms import v2

from augment import ColorJitter
from datamodules import ImageFolderDataModule
from tests.promises.case import Case


class ImageFolder(Case):
    augmented = {"mixup": 0.4, "cutmix": 1.0}
    plain = {"crop": False, "flip": False, "normalize": "unit"}
    options = {}

    def write(self, variant=0):
        rng = np.random.default_rng(variant)
        for number in range(self.count):
            path = self.folder / "abc"[number % 5 % 3] / f"{number}.{('png', 'jpg')[number % 2]}"
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(rng.integers(0, 256, (*rng.integers(12, 40, 2), 3), np.uint8)).save(
                path
            )

    def make(self, **options):
        return ImageFolderDataModule(self.folder, **{"image_size": 16, **self.options, **options})


class ImageFolderAsJpegInViews(ImageFolder):
    """Repeats are among the augmentations, since the other promises count each sample once."""

    options = {"storage": "jpeg", "views": [{"count": 2}, {"size": 8}]}
    augmented = {"repeats": 2, "augment": [ColorJitter()]}

    def ids(self, batch):
        x = batch[0]
        return super().ids(x if isinstance(x, list) else [x])


class ImageFolderWithTransform(ImageFolder):
    options = {"storage": "none", "transform": v2.RandomResizedCrop(16)}
    plain = {
        "transform": v2.Resize((16, 16)),
        "eval_transform": v2.Resize((16, 16)),
        "normalize": "unit",
    }
    runs_user_code = True
