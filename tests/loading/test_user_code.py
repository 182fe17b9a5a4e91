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
from torch.utils.data import (
    ConcatDataset,
    Dataset,
    DistributedSampler,
    IterableDataset,
    Sampler,
    Subset,
)

from datamodules import DatasetDataModule
from tests.training import SaveAt, Toy, quiet_trainer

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


class Rotating(Sampler):
    """Each epoch begins with the index that is its number."""

    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        return iter([*range(self.epoch, 16), *range(self.epoch)])


def test_a_sampler_is_told_the_epoch():
    sampler = Rotating()
    assert epochs(range(16), 3, sampler=sampler)[::16] == [0, 1, 2] and sampler.epoch == 2
    sampler, expected = DistributedSampler(range(16), num_replicas=1, rank=0), []
    for epoch in range(2):
        sampler.set_epoch(epoch)
        expected += sampler
    assert epochs(range(16), sampler=sampler) == expected


def test_a_sampler_is_told_the_trainers_epoch_after_a_resume_too(tmp_path):
    class Model(Toy):
        def on_train_batch_start(self, batch, batch_idx):
            rows.extend(batch.tolist())

    def fit(checkpoint=None, callbacks=None):
        data = DatasetDataModule(
            range(16), sampler=Rotating(), batch_size=8, val_split=0, num_workers=0
        )
        model = Model(lambda batch: torch.ones(2, 3), one_cycle=False)
        quiet_trainer(max_epochs=3, callbacks=callbacks).fit(model, data, ckpt_path=checkpoint)

    rows, saver = [], SaveAt(tmp_path)
    fit(callbacks=[saver])
    fit(saver.saved[2][0])
    assert rows[:48:16] == [0, 1, 2] and rows[48:] == rows[24:48]


def test_a_sampler_may_count_its_own_passes():
    class Counting(Sampler):
        passes = 0

        def __iter__(self):
            self.passes += 1
            return iter([self.passes] * 4)

    assert epochs(range(16), 3, sampler=Counting())[::4] == [1, 2, 3]


def test_a_sampler_whose_length_changes_is_warned_of():
    class Growing(Rotating):
        def __iter__(self):
            return iter(range(4 + self.epoch))

    with pytest.warns(UserWarning, match="gave 4 indices at first"):
        assert len(epochs(range(16), sampler=Growing())) == 8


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


@pytest.mark.parametrize(
    ("worker_type", "mode"), [("process", "rb"), ("thread", "rb"), ("process", "a+b")]
)
def test_workers_do_not_share_the_place_in_an_open_file(worker_type, mode, tmp_path):
    both_have_sought = multiprocessing.Barrier(2, timeout=60)
    (tmp_path / "rows").write_bytes(bytes(range(16)))
    with open(tmp_path / "rows", mode, buffering=0) as file:
        file.seek(16)

        def read(row):
            file.seek(row)
            both_have_sought.wait()
            return file.read(1)[0]

        # One trip to each worker, so that both read equally many rows.
        options = {"num_workers": 2, "worker_type": worker_type, "batch_size": 8, "shuffle": False}
        assert epochs(Calls(read), 1, **options) == list(range(16))
        assert file.tell() == 16


@pytest.mark.parametrize("mode", ["w+", "r+", "w", "a", "a+"])
def test_workers_that_write_to_one_file_lose_no_line(mode, tmp_path):
    (path := tmp_path / "log").touch()
    with open(path, mode) as log:

        def read(row):
            log.write(f"{row}\n")
            log.flush()
            return row

        epochs(Calls(read, 40), num_workers=2)
    assert sorted(map(int, path.read_text().split())) == sorted([*range(40)] * 2)


def test_by_default_no_workers_share_the_position_of_a_file_that_is_read_and_written():
    with tempfile.TemporaryFile() as file:
        file.write(bytes(range(16)))

        def read(row):
            file.seek(row)
            return file.read(1)[0]

        data = DatasetDataModule(Calls(read), val_split=0, shuffle=False, batch_size=2)
        loader = data.train_dataloader()
        assert loader.num_workers == 0 and torch.cat(list(loader)).tolist() == list(range(16))
        assert "only if you set num_workers" in data.summary()


def test_neither_a_trial_nor_tuning_gives_such_a_file_to_a_worker():
    with tempfile.TemporaryFile(buffering=16) as file:
        file.write(bytes(row for row in range(40) for _ in range(6)))
        file.seek(0)
        file.read(1)

        def read(row):
            file.seek(6 * row)
            return torch.tensor(list(file.read(6)))

        data = DatasetDataModule(Calls(read, 40), shuffle=False, batch_size=2)
        data.setup("fit")
        assert all(len(set(row)) == 1 for x in data.train_dataloader() for row in x.tolist())
        assert data.tune(out=None, seconds=0.1).best.num_workers == 0


def test_threads_are_not_used_if_a_later_part_of_the_data_draws():
    joined = ConcatDataset([Calls(float), Calls(lambda _: random.random())])
    assert epochs(joined, worker_type="thread", num_workers=2) == epochs(joined)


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
    with pytest.warns(UserWarning, match="/dev/shm is full"):
        assert epochs(Counting(), 1, num_workers=1) == list(range(8))
