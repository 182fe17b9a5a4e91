"""The other ways to read shuffled rows. Each function gives one epoch of `(x, y)` batches."""

import time
from functools import partial

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset


def mapped(folder):
    """Plain arrays over the maps: indexing a `np.memmap` itself is slower."""
    return [np.asarray(np.load(folder / name, mmap_mode="r")) for name in ("x.npy", "y.npy")]


class PerRow(Dataset):
    def __init__(self, folder, rows):
        (self.x, self.y), self.rows = mapped(folder), rows

    def __len__(self):
        return len(self.x if self.rows is None else self.rows)

    def __getitem__(self, row):
        row = row if self.rows is None else self.rows[row]
        return torch.from_numpy(self.x[row]), int(self.y[row])


def per_row(folder, batch_size, workers, rows=None):
    options = {"num_workers": workers, "persistent_workers": workers > 0}
    return DataLoader(PerRow(folder, rows), batch_size, shuffle=True, **options)


class Bare:
    def __init__(self, folder, batch_size, rows=None):
        (self.x, self.y), self.batch_size, self.rows = mapped(folder), batch_size, rows

    def __iter__(self):
        order = np.random.default_rng().permutation(len(self.x) if self.rows is None else self.rows)
        for start in range(0, len(order), self.batch_size):
            indices = order[start : start + self.batch_size]
            yield torch.from_numpy(self.x[indices]), torch.from_numpy(self.y[indices])


def write_datasets(folder):
    import datasets
    import pyarrow as pa

    x, y = mapped(folder)
    rows = pa.FixedSizeListArray.from_arrays(x.reshape(-1), x[0].size)
    datasets.Dataset(pa.table({"x": rows, "y": y}), fingerprint="rows").save_to_disk(
        folder / "datasets", num_shards=1
    )


class ArrowBatches(Dataset):
    """Whole batches straight from Arrow, which is much faster than the "torch" format."""

    def __init__(self, folder):
        import datasets

        self.rows = datasets.load_from_disk(folder / "datasets").with_format("arrow")

    def __len__(self):
        return len(self.rows)

    def __getitems__(self, indices):
        table = self.rows[indices]
        x = table["x"].combine_chunks().flatten().to_numpy().reshape(len(indices), -1)
        return torch.from_numpy(x), torch.from_numpy(table["y"].to_numpy())


def hugging_face(folder, batch_size, workers):
    options = {"num_workers": workers, "persistent_workers": workers > 0}
    return DataLoader(ArrowBatches(folder), batch_size, shuffle=True, collate_fn=tuple, **options)


def _samples(folder, start):
    x, y = mapped(folder)
    for row in range(start, min(start + 1024, len(x))):
        yield x[row].reshape(-1), int(y[row])


def write_litdata(folder):
    import litdata

    starts = list(range(0, len(mapped(folder)[1]), 1024))
    litdata.optimize(
        partial(_samples, folder),
        starts,
        str(folder / "litdata"),
        chunk_bytes="64MB",
        num_workers=1,
    )


def lit(folder, batch_size, workers):
    import litdata

    rows = litdata.StreamingDataset(str(folder / "litdata"), shuffle=True)
    return litdata.StreamingDataLoader(rows, batch_size=batch_size, num_workers=workers)


class Stretches:
    """A contender that goes on through its epochs for so many seconds at each turn.

    For loaders whose whole epochs would take minutes. Starting its workers is not timed.
    """

    def __init__(self, loader, seconds):
        self.loader, self.seconds, self.batches = loader, seconds, iter(loader)
        next(self.batches)

    def __call__(self):
        rows, end = 0, time.perf_counter() + self.seconds
        while time.perf_counter() < end:
            if (batch := next(self.batches, None)) is None:
                self.batches = iter(self.loader)
            else:
                rows += len(batch[0])
        return rows
