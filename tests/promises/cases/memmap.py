import numpy as np

from datamodules import MemmapDataModule
from tests.promises.case import Case

TABLE_VALUES = {"time_column": "size", "missing_values": [0.5], "separator": ";"}


class ArrayShards(Case):
    other_values = TABLE_VALUES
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


class Table(Case):
    other_values = TABLE_VALUES
    augmented = {"mixup": 0.4}
    plain = {"normalize": None}

    def write(self, variant=0):
        sizes = np.random.default_rng(variant).random(self.count + 1).round(6).tolist()
        sizes[7] = "unknown"
        rows = [f"{n},{size},{'uvw'[n % 3]},{'abcde'[n % 5]}" for n, size in enumerate(sizes)]
        (self.folder / "table.csv").write_text("\n".join(["id,size,colour,kind", *rows]))

    def make(self, **options):
        options = {"normalize": "standard", **options}
        return MemmapDataModule(self.folder / "table.csv", "kind", **options)


class Windows(Case):
    other_values = TABLE_VALUES
    plain = {"normalize": None}

    def write(self, variant=0):
        np.save(
            self.folder / "series.npy", np.random.default_rng(variant).random((self.count + 3, 2))
        )

    def make(self, **options):
        options = {"normalize": "standard", "window": 3, **options}
        return MemmapDataModule(self.folder / "series.npy", **options)
