"""Users' data sets as they are really written: with open files and generators of their own."""

import errno
import functools
import multiprocessing.synchronize
import pickle
import random
import tempfile
import zipfile

import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset, Dataset, IterableDataset, Sampler, Subset

from datamodules import DataError, DatasetDataModule

GLOBAL_GENERATOR = np.random.default_rng(0)


class Calls(Dataset):
    def __init__(self, read, count=16):
        self.read, self.count = read, count

    def __len__(self):
        return self.count

    def __getitem__(self, row):
        return self.read(row)


class Draws:
    def __init__(self, generator):
        self.held = {"generator": generator}

    def __call__(self, _):
        generator = self.held["generator"]
        if isinstance(generator, torch.Generator):
            return torch.rand((), dtype=torch.float64, generator=generator)
        return generator.random()


def draws_globally(_):
    return GLOBAL_GENERATOR.random()


def epochs(train, count=2, **options):
    options = {"batch_size": 4, "val_split": 0, "num_workers": 0, **options}
    loader = DatasetDataModule(train, **options).train_dataloader()
    return [value for _ in range(count) for batch in loader for value in batch.tolist()]


@pytest.mark.parametrize(
    "make",
    [
        lambda: Draws(np.random.default_rng()),
        lambda: Draws(np.random.Generator(np.random.Philox(1))),
        lambda: Draws(np.random.RandomState(1)),
        lambda: Draws(random.Random(1)),
        lambda: functools.partial(Draws(torch.Generator())),
        lambda: draws_globally,
    ],
    ids=["Generator", "Philox", "RandomState", "Random", "torch", "global variable"],
)
def test_a_data_sets_own_generator_is_seeded_for_each_batch(make):
    def wrapped():
        return Subset(ConcatDataset([Calls(make(), 8), Calls(make(), 8)]), range(16))

    inline = epochs(wrapped())
    assert len(set(inline)) == 32 and epochs(wrapped(), num_workers=2) == inline
    assert not set(epochs(wrapped(), seed=1)) & set(inline)


def test_a_generator_is_found_again_after_pickling_and_is_left_as_it_was():
    state = GLOBAL_GENERATOR.bit_generator.state
    loader = DatasetDataModule(Calls(draws_globally), val_split=0, num_workers=0).train_dataloader()
    twin = pickle.loads(pickle.dumps(loader))
    assert next(iter(twin)).equal(next(iter(loader)))
    assert GLOBAL_GENERATOR.bit_generator.state == state


def test_a_samplers_own_generator_gives_every_rank_one_order():
    class Unseeded(Sampler):
        def __init__(self):
            self.rng = np.random.default_rng()

        def __iter__(self):
            return iter(self.rng.permutation(16).tolist())

    first = epochs(range(16), sampler=Unseeded())
    assert first == epochs(range(16), sampler=Unseeded()) and first[:16] != first[16:]


def test_a_streams_own_generator_moves_on_with_the_epoch_alike_in_every_worker():
    class ShardsItself(IterableDataset):
        def __init__(self):
            self.rng = random.Random(1)

        def __iter__(self):
            worker = torch.utils.data.get_worker_info()
            return iter(self.rng.sample(range(16), 16)[worker.id :: worker.num_workers])

    seen = epochs(ShardsItself(), num_workers=2, shard_streams=False)
    assert seen[:16] != seen[16:] and sorted(seen[:16]) == sorted(seen[16:]) == list(range(16))


def test_evaluation_draws_are_fixed_for_a_seed_and_its_order_for_all():
    def evaluate(seed):
        val = Calls(lambda row: (row, random.random()))
        loader = DatasetDataModule(val, val, seed=seed, num_workers=0).val_dataloader()
        return [[column.tolist() for column in batch] for _ in range(2) for batch in loader]

    (first, again), (other, _) = evaluate(0), evaluate(1)
    assert first == again and first[0] == other[0] and not set(first[1]) & set(other[1])


@pytest.mark.parametrize("worker_type", ["process", "thread"])
def test_workers_do_not_share_the_place_in_an_open_file(worker_type):
    both_have_sought = multiprocessing.Barrier(2, timeout=60)
    with tempfile.TemporaryFile(buffering=0) as file:
        file.write(bytes(range(16)))

        def read(row):
            file.seek(row)
            both_have_sought.wait()
            return file.read(1)[0]

        # One trip to each worker, so that both read equally many rows.
        options = {"num_workers": 2, "worker_type": worker_type, "batch_size": 8, "shuffle": False}
        assert epochs(Calls(read), 1, **options) == list(range(16))
        assert file.tell() == 16


def test_a_zip_file_that_was_read_before_the_fork_gives_the_right_rows(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        for row in range(64):
            archive.writestr(str(row), bytes([row]) * 3000)
    with zipfile.ZipFile(tmp_path / "a.zip") as archive:
        rows = Calls(lambda row: archive.read(str(row))[0], 64)
        assert epochs(rows) == epochs(rows, num_workers=2)


def test_without_any_shared_memory_batches_are_read_without_workers(monkeypatch):
    def full(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    class Counting(IterableDataset):
        def __iter__(self):
            return iter(range(8))

    monkeypatch.setattr(multiprocessing.synchronize.SemLock, "__init__", full)
    with pytest.warns(UserWarning, match="/dev/shm is full"):
        assert epochs(range(16), num_workers=2) == epochs(range(16))
    with pytest.raises(DataError, match="/dev/shm is full.*num_workers=0"):
        epochs(Counting(), num_workers=1)
