"""Recognising the fields of users' tuples and dicts."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from augment import AugmentError, Brightness, CutMix, Flip, MixUp
from datamodules import DataError, DatasetDataModule
from datamodules.loading.augmented import BatchAugmenter
from datamodules.loading.source import Step
from datamodules.user_datasets.kind import UserDatasets
from tests.augment.batches import labels, noise
from tests.training import ready

X, Y = noise(), labels()
MASKS = X[:, 0].long()


def augmented(batch, *ops):
    return BatchAugmenter(ops)(batch, Step(np.arange(6), np.arange(6), "train"))


def test_the_masks_of_a_dataset_are_flipped_with_its_images():
    samples = [(image, image[0].long()) for image in noise(16)]
    data = ready(DatasetDataModule(samples, augment=[Flip(1)], val_split=0, batch_size=16))
    x, masks = next(iter(data.train_dataloader()))
    assert torch.equal(x[:, 0].long(), masks)
    assert torch.equal(x.sum(0), noise(16).flip(3).sum(0))


@pytest.mark.parametrize("augment", [None, [Flip()]])
def test_a_kinds_batches_are_arranged_in_every_split(augment, monkeypatch):
    def batches(*arguments, usual=UserDatasets.batches):
        return replace(usual(*arguments), arrange=lambda x: {"pixels": x})

    monkeypatch.setattr(UserDatasets, "batches", batches)
    data = DatasetDataModule(list(noise(16)), augment=augment, num_workers=0)
    for loader in data.train_dataloader(), data.val_dataloader():
        assert next(iter(loader)).keys() == {"pixels"}


def test_masks_follow_under_any_key_and_the_rest_stays():
    rest = {"id": Y + 7, "path": list("abcdef"), "attention_mask": torch.ones(6, 9)}
    batch = {"annotation": MASKS, "image": X, "label": Y, **rest}
    out = augmented(batch, Flip(), CutMix(num_classes=10))
    assert list(out) == list(batch) and all(out[key] is rest[key] for key in rest)
    assert torch.equal(out["annotation"], out["image"][:, 0].long())
    assert not torch.equal(out["image"], X) and out["label"].shape == (6, 10)


def test_a_triple_has_its_mask_and_its_label_in_either_order():
    mix = CutMix(num_classes=10)
    x, masks, y = augmented((X, MASKS, Y), mix)
    assert torch.equal(masks, x[:, 0].long()) and torch.equal(y, augmented((X, Y), mix)[1])
    assert torch.equal(augmented((X, Y, MASKS), mix)[2], masks)
    assert augmented((X, Y, Y), Flip())[2] is Y


@pytest.mark.parametrize(
    "batch, op, named",
    [
        ({"image": X, "label": Y, "bbox": torch.ones(6, 4)}, Flip(), "boxes in 'bbox'"),
        ({"image": X, "objects": {"bbox": [[[1, 2, 3, 4]]] * 6}}, Flip(), "boxes in 'objects'"),
        ({"image": X, "keypoints": torch.ones(6, 17, 3)}, Flip(), "'keypoints'"),
        ({"pixel_values": X, "labels": MASKS[:, ::2, ::2]}, Flip(), "does not fit"),
        ({"image": X, "masks": list(MASKS)}, Flip(), "not a list"),
        ({"image": X, "label": Y, "coarse_label": Y}, MixUp(), "'coarse_label' unmixed"),
        ((X, Y, Y), MixUp(), r"batch\[1\] and batch\[2\]"),
        ((X, torch.ones(6, 5, 4), Y), Flip(), r"boxes in 'batch\[1\]'"),
    ],
)
def test_what_would_be_left_behind_is_named(batch, op, named):
    with pytest.raises((AugmentError, DataError), match=named):
        augmented(batch, op)
    augmented(batch, Brightness())
