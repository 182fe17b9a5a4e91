"""What a DataModule supplies to join the promise suite: one subclass, in a file under cases/."""

import importlib
import pkgutil

import torch

from datamodules.loading.transfer import tensors_in
from tests.promises import cases


class Case:
    """Small data in which every sample can be told from every other.

    The defaults suit batches of `(x, y)`.
    """

    # Samples that `write` leaves for training and validation together, after cleaning.
    count = 50
    # Arguments that switch on every random augmentation, and that switch all of them off.
    augmented = {}
    plain = {}
    # Whether uneven steps are evened with rows that have no loss, rather than with repeats.
    fills_without_loss = False
    # Whether preparing writes a cache.
    caches = True
    # Whether batches go through the user's Python code, in worker processes.
    runs_user_code = False
    # Whether an unshuffled loader gives the rows in ascending order.
    keeps_order = True
    # Whether `make` only hands addresses below `folder` to the DataModule.
    reads_addresses = True
    # For the arguments that only this DataModule has, a value that `make` does not pass.
    other_values = {}

    def __init__(self, folder):
        self.folder = folder

    def write(self, variant=0):
        """Write `count` samples under `self.folder`. Another variant overwrites their content."""
        raise NotImplementedError

    def make(self, **options):
        """The DataModule on that data. `options` take precedence over the case's own."""
        raise NotImplementedError

    def ids(self, batch):
        """A hashable identity for each real sample of a batch made with `plain`."""
        return [row.numpy().tobytes() for row in batch[0].cpu()]

    def size(self, batch):
        """How many samples a batch has, fillers included."""
        return len(next(tensors_in(batch)))

    def features(self, batch):
        """A few floats for each row, that change if the batch does. A toy model trains on them."""
        columns = [t.reshape(len(t), -1).float() for t in tensors_in(batch) if t.ndim]
        rows = max(len(column) for column in columns)
        ramps = [
            (column * torch.linspace(0.5, 1.5, column.shape[1], device=column.device)).mean(1)
            for column in columns
            if len(column) == rows
        ]
        return torch.stack([ramps[0].sin(), ramps[-1].cos(), sum(ramps).sin()], 1)


def all_cases():
    for module in pkgutil.iter_modules(cases.__path__):
        importlib.import_module(f"{cases.__name__}.{module.name}")
    found, waiting = [], Case.__subclasses__()
    while waiting:
        found.append(waiting.pop())
        waiting += found[-1].__subclasses__()
    return sorted(found, key=lambda case: case.__name__)
