import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import Dataset

import augment as A
from datamodules import DatasetDataModule, MemmapDataModule

TIGHT = [A.Flip(), A.Flip(vertical=True), A.Crop(padding=20), A.Mosaic(), A.Affine(translate=0.2)]
LOOSE = [A.CutMix(), A.Affine(20, 0.1, 0.3, 10, interpolation="nearest"), A.Rotate(40, "nearest")]


def drawn(seed, count=4):
    """Each image has one rectangle, whose brightness is its label."""
    rng = np.random.default_rng(seed)
    x, targets = torch.zeros(count, 1, 96, 128, dtype=torch.uint8), []
    for n in range(count):
        left, top = rng.integers(0, 40, 2).tolist()
        right, bottom = left + int(rng.integers(30, 80)), top + int(rng.integers(30, 56))
        x[n, 0, top:bottom, left:right] = n + 1
        points = [[left + 3.5, top + 3.5, 2], [right - 3.5, top + 3.5, 1]]
        own = {"boxes": torch.tensor([[left, top, right, bottom]]).float()}
        own |= {"labels": torch.tensor([n + 1]), "masks": (x[n] > 0).byte()}
        targets.append(own | {"keypoints": torch.tensor([points]), "flip_order": [1, 0]})
    return x, targets


@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.lists(st.sampled_from(TIGHT + LOOSE), min_size=1, max_size=3), st.integers(0, 999))
def test_objects_stay_on_their_shapes(ops, seed):
    x, targets = A.Compose(ops)(*drawn(seed), np.random.default_rng(seed))
    for image, own in zip(x[:, 0], targets, strict=True):
        for box, label, mask in zip(own["boxes"], own["labels"], own["masks"], strict=True):
            rows, columns = torch.nonzero(mask).T
            if len(rows) > 100:
                assert (image[rows, columns] == label).float().mean() >= 0.97
                around = torch.stack([columns.min(), rows.min(), columns.max() + 1, rows.max() + 1])
                slack = (around - box) * torch.tensor([1, 1, -1, -1])
                assert slack.min() >= -1
                assert slack.max() <= 1 or any(op in LOOSE for op in ops)
        for label, points in zip(own["labels"], own["keypoints"], strict=True):
            for column, row, _ in points[points[:, 2] > 0].long().tolist():
                assert label in image[max(row - 1, 0) : row + 2, max(column - 1, 0) : column + 2]


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.lists(st.sampled_from(TIGHT + LOOSE), min_size=1, max_size=3), st.integers(0, 999))
def test_instance_masks_overlap_their_objects(ops, seed):
    x, targets = A.Compose(ops)(*drawn(seed), np.random.default_rng(seed))
    # A later mix may bring in pieces of an object that were too small to keep.
    may_lose_pieces = sum(op.mixes_labels for op in ops) > 1
    for image, own in zip(x[:, 0], targets, strict=True):
        for label in own["labels"].unique():
            mask, shape = own["masks"][own["labels"] == label].bool().any(0), image == label
            union = mask if may_lose_pieces else mask | shape
            assert (mask & shape).sum() >= 0.97 * union.sum() - 4


@pytest.mark.parametrize("policy", [A.RandAugment, A.AutoAugment, A.TrivialAugment])
def test_objects_follow_a_policy_as_a_mask_does(policy):
    x, targets = drawn(1, 48)
    _, masks = policy()(x, (x[:, 0] > 0).long(), np.random.default_rng(0))
    _, moved = policy()(x, targets, np.random.default_rng(0))
    assert sum(not torch.equal(mask == 1, x[n, 0] > 0) for n, mask in enumerate(masks)) > 3
    for mask, own in zip(masks == 1, moved, strict=True):
        for box, instance in zip(own["boxes"], own["masks"].bool(), strict=True):
            assert (mask & instance).sum() >= 0.97 * (mask | instance).sum()
            rows, columns = torch.nonzero(mask).T
            assert box[0] - 1 <= columns.min() and columns.max() <= box[2]
            assert box[1] - 1 <= rows.min() and rows.max() <= box[3]


def padded_rows(targets, filler=0):
    rows = torch.full((len(targets), 2, 5), float(filler))
    for row, own in zip(rows, targets, strict=True):
        row[0] = torch.cat([own["boxes"][0], own["labels"]])
    return rows


@pytest.mark.parametrize("filler", [0, -1])
def test_padded_boxes_move_as_lists_do(filler):
    (x, targets), op = drawn(3), A.Compose([A.Flip(), A.Mosaic(), A.Crop(padding=30), A.MixUp(9)])
    rows = padded_rows(targets, filler)
    named = {"boxes": rows[..., :4], "labels": rows[..., 4].long()}
    lists, rows, named = (op(x, y, np.random.default_rng(0))[1] for y in (targets, rows, named))
    assert torch.equal(rows, torch.cat([named["boxes"], named["labels"][..., None]], 2))
    assert rows.shape[1] > 2
    for row, own in zip(rows, lists, strict=True):
        count = len(own["boxes"])
        assert torch.equal(row[:count], torch.cat([own["boxes"], own["labels"][:, None]], 1))
        assert (row[count:] == filler).all()


@pytest.mark.parametrize("policy", [A.RandAugment, A.AutoAugment, A.TrivialAugment])
def test_padded_boxes_follow_a_policy_as_lists_do(policy):
    x, targets = drawn(1, 16)
    given = targets, padded_rows(targets)
    lists, rows = (policy()(x, y, np.random.default_rng(0))[1] for y in given)
    assert not torch.equal(rows, given[1])
    for row, own in zip(rows, lists, strict=True):
        assert torch.equal(row[: len(own["boxes"]), :4], own["boxes"])


@pytest.mark.parametrize("source", ["arrays", "dicts"])
def test_padded_boxes_follow_in_datamodules(source):
    x, targets = drawn(5, 12)
    rows = padded_rows(targets)
    options = {"batch_size": 4, "augment": [A.Flip(), A.Mosaic()], "num_workers": 0}
    if source == "arrays":
        dm = MemmapDataModule(x[:, 0].numpy(), rows.numpy(), **options)
        x, rows = next(iter(dm.train_dataloader()))
    else:
        samples = zip(x, rows[..., :4], rows[..., 4].long(), strict=True)
        dicts = [dict(zip(("image", "boxes", "labels"), own, strict=True)) for own in samples]
        batch = next(iter(DatasetDataModule(dicts, **options).train_dataloader()))
        x, rows = batch["image"][:, 0], torch.cat([batch["boxes"], batch["labels"][..., None]], 2)
    assert rows[:, 1].any()
    for image, own in zip(x, rows.long(), strict=True):
        for left, top, right, bottom, label in own.tolist():
            assert (image[top:bottom, left:right] == label).all()


def test_a_flip_swaps_left_and_right_keypoints():
    x, targets = drawn(0)
    before, after = targets[0]["keypoints"][0], A.Flip(1)(x, targets)[1][0]["keypoints"][0]
    assert after.tolist() == [[128 - a, b, seen] for a, b, seen in before.flip(0).tolist()]
    del targets[0]["flip_order"]
    with pytest.raises(A.AugmentError, match="flip_order"):
        A.Flip(1)(x, targets)


def test_mixup_keeps_the_objects_of_both_images():
    _, targets = A.MixUp(1000)(*drawn(0))
    assert [len(set(own["labels"].tolist())) for own in targets] == [2] * 4


def test_a_box_goes_when_too_little_is_left():
    boxes = torch.tensor([[-95.0, 0, 5, 9], [-5, 0, 5, 9], [3, 3, 3.5, 3.5]])
    _, (own,) = A.Flip(0)(torch.zeros(1, 1, 20, 20), [{"boxes": boxes}])
    assert own["boxes"].tolist() == [[0, 0, 5, 9], [3, 3, 3.5, 3.5]]


class Shapes(Dataset):
    def __len__(self):
        return 12

    def __getitem__(self, index):
        x, targets = drawn(index, 1)
        return x[0], targets[0]


def collate(samples):
    return torch.stack([image for image, _ in samples]), [own for _, own in samples]


def test_boxes_follow_in_a_users_dataset():
    ops = [A.Flip(1), A.Crop(padding=9)]
    dm = DatasetDataModule(Shapes(), batch_size=4, collate_fn=collate, augment=ops, num_workers=0)
    x, targets = next(iter(dm.train_dataloader()))
    for image, own in zip(x, targets, strict=True):
        left, top, right, bottom = own["boxes"][0].long().tolist()
        assert image[0, top:bottom, left:right].all()
        assert image.sum() == (right - left) * (bottom - top)
