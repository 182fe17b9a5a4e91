import multiprocessing

import numpy as np
import pytest
import torch
from torch.utils.data import Dataset, Subset, TensorDataset, WeightedRandomSampler

from augment import Compose, Normalize
from datamodules import DataError, DatasetDataModule
from tests.training import ready

LABELS = torch.tensor([0] * 900 + [1] * 100)
NUMBERED = TensorDataset(torch.arange(1000.0)[:, None], LABELS)


class Calls(Dataset):
    def __init__(self, read, count=20, transform=None):
        self.read, self.count, self.transform = read, count, transform

    def __len__(self):
        return self.count

    def __getitem__(self, row):
        sample = self.read(row)
        return (self.transform(image=sample[0])["image"], sample[1]) if self.transform else sample


def column(loader, which):
    return torch.cat([batch[which] for batch in loader]).flatten().long()


@pytest.mark.parametrize(
    ("balance", "counts", "weights"),
    [
        ("none", [900, 100], [5 / 9, 5]),
        ("oversample", [500, 500], [1, 1]),
        ("sqrt", [750, 250], [2 / 3, 2]),
        ("undersample", [100, 100], [1, 1]),
    ],
)
def test_class_weights_correct_only_what_balancing_leaves(balance, counts, weights):
    data = DatasetDataModule(NUMBERED, balance=balance, val_split=0)
    assert data.num_classes == 2 and data.class_weights.tolist() == pytest.approx(weights)
    assert column(data.train_dataloader(), 1).bincount().tolist() == counts


def test_validation_is_stratified_and_neither_balanced_nor_mixed():
    data = ready(
        DatasetDataModule(Subset(NUMBERED, range(500, 1000)), balance="oversample", mixup=1)
    )
    assert column(data.val_dataloader(), 1).bincount().tolist() == [40, 10]
    _, y = next(iter(data.train_dataloader()))
    assert y.shape == (32, 2) and torch.allclose(y.sum(1), torch.ones(32))
    assert "y.argmax(1)" in str(data.report)


def test_labels_are_read_from_the_samples_when_nothing_else_has_them():
    samples = Calls(lambda row: (torch.zeros(2), int(row > 15)))
    data = DatasetDataModule(samples, balance="oversample", val_split=0, num_workers=0)
    assert column(data.train_dataloader(), 1).bincount().tolist() == [10, 10]
    with pytest.raises(DataError, match="labels"):
        ready(DatasetDataModule(Calls(float), balance="sqrt", num_workers=0))


def test_a_users_sampler_is_seeded_and_never_draws_validation_samples():
    def make():
        sampler = WeightedRandomSampler((LABELS * 8 + 1).tolist(), 1000)
        return ready(DatasetDataModule(NUMBERED, sampler=sampler))

    data = make()
    loader = data.train_dataloader()
    first, second = column(loader, 0), column(loader, 0)
    assert len(first) == len(second) and not first.equal(second)
    assert first.equal(column(make().train_dataloader(), 0))
    assert not set(first.tolist()) & set(column(data.val_dataloader(), 0).tolist())
    assert (first >= 900).float().mean() == pytest.approx(0.5, abs=0.06)


def test_albumentations_draws_differ_by_sample_and_epoch_but_not_by_workers():
    import albumentations as A

    def epochs(num_workers):
        noise = A.Compose([A.GaussNoise(p=1)])
        same = Calls(lambda row: (np.full((4, 4, 3), 128, np.uint8), int(row > 89)), 100, noise)
        options = {"balance": "oversample", "val_split": 0, "batch_size": 10}
        loader = DatasetDataModule(same, num_workers=num_workers, **options).train_dataloader()
        return [image.numpy().tobytes() for _ in range(2) for x, _ in loader for image in x]

    assert len(set(inline := epochs(0))) == 200 and epochs(2) == inline


@pytest.mark.parametrize(
    "workers", [{"num_workers": 0}, {"worker_type": "thread"}, {"worker_type": "process"}]
)
def test_an_error_in_a_worker_reaches_the_caller_and_names_the_sample(workers):
    data = DatasetDataModule(
        Calls(lambda row: 1 / (row - 13)), val_split=0, batch_size=2, **workers
    )
    with pytest.raises(DataError, match="^Sample train/13 failed with ZeroDivisionError"):
        list(data.train_dataloader())
    assert not multiprocessing.active_children()


def test_ragged_samples_ask_for_a_collate_fn_and_get_it():
    ragged = Calls(lambda row: torch.ones(row + 1))
    with pytest.raises(DataError, match="collate_fn"):
        list(DatasetDataModule(ragged, num_workers=0).train_dataloader())
    pad = torch.nn.utils.rnn.pad_sequence
    (batch,) = DatasetDataModule(ragged, collate_fn=pad, val_split=0).train_dataloader()
    assert batch.shape == (20, 20)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"train": "photos/"}, "train must be a Dataset"),
        ({"labels": [0, 1]}, "2 values for 1,000 samples"),
        ({"sampler": [0], "balance": "sqrt"}, "sampler and balance"),
        ({"balance": "even"}, "balance must be one of"),
        ({"augment": [Compose([Normalize([0.5], [0.2])])]}, "augment holds a Normalize"),
        ({"eval_transform": "resize"}, "eval_transform must be"),
        ({"mixup": -1}, "mixup"),
        ({"train": {"train": NUMBERED}}, "Pick one split"),
        ({"sampler": iter([0])}, "anew in each epoch"),
        ({"collate_fn": 3}, "collate_fn"),
        ({"cache_dir": 3}, "cache_dir"),
        ({"device": "cpu:x"}, "device"),
    ],
)
def test_wrong_arguments_are_named(options, message):
    with pytest.raises(DataError, match=message):
        DatasetDataModule(**{"train": NUMBERED, **options})
