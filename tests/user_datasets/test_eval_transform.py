"""Validation that is held out from a data set is never augmented by accident."""

import os
import random

import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset, Dataset, Subset, TensorDataset

from datamodules import DataError, DatasetDataModule


class Numbers(Dataset):
    def __init__(self, transform=None, count=40):
        self.transform, self.count = transform, count

    def __len__(self):
        return self.count

    def __getitem__(self, row):
        return {"x": self.transform(float(row))}


class HandsOn(Dataset):
    def __init__(self, inner):
        self.inner = inner

    def __getattr__(self, name):
        return getattr(self.inner, name)

    def __len__(self):
        return len(self.inner)

    def __getitem__(self, row):
        return self.inner[row]


class Inline(Numbers):
    def __getitem__(self, row):
        return {"x": self.transform(row + random.random())}


def jitter(x):
    return x + 0.1 + 0.8 * random.random()


def values(loader):
    return torch.cat([batch["x"] for batch in loader])


def make(train, **options):
    return DatasetDataModule(train, **{"num_workers": 0, **options})


@pytest.mark.parametrize(
    "wrap",
    [
        lambda numbers: numbers,
        lambda numbers: Subset(ConcatDataset([numbers, Numbers(jitter)]), range(10, 70)),
        lambda numbers: ConcatDataset([numbers, []]),
        HandsOn,
    ],
)
def test_eval_transform_takes_the_place_of_a_random_transform_on_a_copy(wrap):
    train = wrap(numbers := Numbers(jitter))
    with pytest.raises(DataError, match="train/.* would be augmented.*eval_transform"):
        make(train).setup("fit")
    data = make(train, eval_transform=float)
    for loader in data.val_dataloader(), data.predict_dataloader():
        batches = (batch[0] if isinstance(batch, tuple) else batch for batch in loader)
        assert not values(batches).frac().any()
    assert values(data.train_dataloader()).frac().all() and numbers.transform is jitter


@pytest.mark.parametrize(
    "transform",
    [
        lambda x: x + (torch.rand(()) < 0.1),
        lambda x, rng=np.random.default_rng(0): x + (rng.random() < 0.1),  # noqa: B008
        lambda x: x + np.random.default_rng().random(),
    ],
    ids=["rare", "own generator", "unseeded"],
)
def test_every_sort_of_randomness_is_noticed(transform):
    with pytest.raises(DataError, match="eval_transform"):
        make(Numbers(transform, 100)).val_dataloader()


def test_randomness_outside_the_transform_is_refused_unless_it_is_meant():
    with pytest.raises(DataError, match="outside its transform"):
        make(Inline(float), eval_transform=float).val_dataloader()
    assert values(make(Inline(float), eval_transform="same").val_dataloader()).frac().all()


@pytest.mark.parametrize(
    ("train", "options"),
    [
        (Numbers(jitter), {"val": Numbers(float)}),
        (Numbers(jitter), {"val_split": 0}),
        (Numbers(jitter), {"eval_transform": jitter}),
        (Numbers(lambda x: torch.full((2,), x) + 0 * torch.rand(())), {}),
    ],
)
def test_nothing_is_refused_if_validation_is_as_it_was_asked_for(train, options):
    data = make(train, **options)
    data.setup("fit")
    assert data.report.counts["train"] >= 36


def test_the_trial_opens_no_file_in_the_main_process():
    class Lazy(Numbers):
        def __getitem__(self, row):
            self.opened_in = os.getpid()
            return row

    make(lazy := Lazy(), num_workers=2).setup("fit")
    assert not hasattr(lazy, "opened_in")


def test_a_datasets_transform_is_replaced_too():
    datasets = pytest.importorskip("datasets")
    rows = datasets.Dataset.from_dict({"x": range(40)})
    train = rows.with_transform(lambda batch: {"x": list(map(jitter, batch["x"]))})
    with pytest.raises(DataError, match="eval_transform"):
        make(train).val_dataloader()
    data = make(train, eval_transform=lambda batch: {"x": [-1.0 * x for x in batch["x"]]})
    assert (values(data.val_dataloader()) <= 0).all() and train[3]["x"] > 3


def test_torchvisions_data_sets_keep_their_target_transform():
    from torchvision.datasets import VisionDataset

    class Pairs(VisionDataset):
        def __len__(self):
            return 20

        def __getitem__(self, row):
            return self.transforms(1.0, 1)

    data = make(Pairs(transform=jitter, target_transform=lambda y: -y), eval_transform=float)
    assert [column.tolist() for column in next(iter(data.val_dataloader()))] == [[1, 1], [-1, -1]]


def test_an_eval_transform_is_used_or_refused():
    tensors = TensorDataset(torch.rand(20, 2))
    data = make(Numbers(jitter), val=Numbers(jitter), test=tensors, eval_transform=float)
    assert not values(data.val_dataloader()).frac().any() and len(data.test_dataloader()) == 1
    for options in ({}, {"val": tensors}):
        with pytest.raises(DataError, match="eval_transform takes the place"):
            make(tensors, eval_transform=float, **options).setup("fit")
    (tied := Numbers(jitter)).augment = jitter
    with pytest.raises(DataError, match="'transform' or 'augment'"):
        make(tied, eval_transform=float).setup("fit")
