import random

import numpy as np
import torch

from datamodules import DatasetDataModule
from tests.promises.case import Case


class Noisy(torch.utils.data.Dataset):
    """Draws from all three global generators, as users' data sets do."""

    def __init__(self, values, noise):
        self.values, self.noise, self.transform = values, noise, self.add_noise
        self.targets = [row % 5 for row in range(len(values))]

    def __len__(self):
        return len(self.values)

    def __getitem__(self, row):
        return self.transform(self.values[row]), self.targets[row]

    def add_noise(self, values):
        return values + self.noise * (random.random() + np.random.rand() + torch.rand(()))


class UserDataset(Case):
    reads_addresses = False
    augmented = {"mixup": 0.4, "noise": 1}
    caches = False
    runs_user_code = True

    def write(self, variant=0):
        values = np.random.default_rng(variant).random((self.count - variant, 4), np.float32)
        np.save(self.folder / "values.npy", values)

    def make(self, noise=0, **options):
        values = torch.from_numpy(np.load(self.folder / "values.npy"))
        options = {"num_workers": 0, "eval_transform": torch.clone, **options}
        return DatasetDataModule(Noisy(values, noise), **options)
