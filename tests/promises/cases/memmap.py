import numpy as np

from datamodules import MemmapDataModule
from tests.promises.case import Case


class ArrayShards(Case):
    augmented = {"mixup": 0.4, "cutmix": 1.0}
    plain = {"normalize": None}

    def write(self, variant=0):
        x = np.random.default_rng(variant).random((self.count + 1, 6, 6, 3), np.float32)
        x[7, 1, 1, 1] = np.nan
        for number, shard in enumerate(np.array_split(x, 3)):
            np.save(self.folder / f"x_{number}.npy", shard)
        np.save(self.folder / "y.npy", np.array(list("abcde"))[np.arange(len(x)) % 5])

    def make(self, **options):
        options = {"normalize": "standard", **options}
        return MemmapDataModule(self.folder / "x_*.npy", self.folder / "y.npy", **options)
