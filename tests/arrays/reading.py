import numpy as np
import torch
from torch.utils._pytree import tree_map

from datamodules import MemmapDataModule


def in_order(data, labels=None, **options):
    """A DataModule that gives all its rows as they come."""
    return MemmapDataModule(data, labels, **{"val_split": 0, "shuffle": False, **options})


def joined(loader):
    """A whole epoch as one batch of NumPy arrays."""
    return tree_map(lambda *parts: torch.cat(parts).numpy(), *loader)


def read(data, labels=None, **options):
    return joined(in_order(data, labels, **options).train_dataloader())


def numbered(*shape, dtype=np.float32):
    return np.arange(np.prod(shape)).reshape(shape).astype(dtype)


def saved(folder, name, array):
    np.save(folder / name, array)
    return folder / f"{name}.npy"
