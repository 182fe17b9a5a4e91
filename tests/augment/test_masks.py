"""Masks follow the images, and what cannot follow is refused by name."""

import numpy as np
import pytest
import torch

import augment as A
from augment.fields import Fields
from tests.augment.batches import labels, name_of, noise, rng

MOVING = [
    A.Flip(),
    A.Flip(vertical=True),
    A.Crop(padding=3),
    A.Crop((5, 6), padding=2, padding_mode="reflect"),
    A.Affine(30, 0.2, 0.3, 10, interpolation="nearest"),
    A.Rotate(40, "nearest"),
    A.TrivialAugment(operations=["rotate", "translate_x", "identity"]),
    A.CutMix(),
    A.Mosaic(),
    A.Compose([A.Crop(), A.OneOf([A.Flip(1), A.Mosaic()]), A.CutMix()]),
]


def images_and_masks():
    """The masks say what each pixel is, and no pixel is black, as the padding is."""
    x = noise(channels=1).clamp(min=1)
    return x, x[:, 0].long() + 2**40


@pytest.mark.parametrize("op", MOVING, ids=name_of)
def test_a_mask_goes_where_its_pixels_go(op, engine):
    x, masks = images_and_masks()
    moved, followed = op(x, masks, rng(3))
    assert torch.equal(moved, op(x, None, rng(3))[0])
    assert torch.equal(followed, torch.where(moved > 0, moved.long() + 2**40, -100)[:, 0])
    assert followed.shape != masks.shape or not torch.equal(followed, masks)


def test_masks_and_labels_follow_a_mix_that_shares_its_pass_with_normalize():
    x, masks = images_and_masks()
    sorts = {"image": "image", "mask": "mask", "label": "class"}
    fields = Fields({"image": x, "mask": masks, "label": labels()}, sorts, "label")
    mix = A.CutMix(num_classes=10)
    out = A.Compose([mix, A.Normalize(0, 1)]).on_fields(fields, rng()).values
    assert torch.equal((out["image"][:, 0] * 255).round().long() + 2**40, out["mask"])
    assert torch.equal(out["label"], mix(x, labels(), rng())[1])


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.int16, torch.float32])
def test_a_flip_keeps_the_type_and_channels_of_any_mask(dtype):
    masks = (noise(channels=2) % 2).to(dtype)
    flipped = A.Flip(1)(noise(), masks)[1]
    assert flipped.dtype == dtype and torch.equal(flipped, masks.flip(3))


def test_uint8_masks_become_int64_whichever_operation_is_drawn():
    op, masks = A.OneOf([A.Flip(), A.Crop()]), noise()[:, 0]
    results = [op(noise(), masks, rng(seed))[1] for seed in range(6)]
    assert {result.dtype for result in results} == {torch.int64}
    assert {bool((result == -100).any()) for result in results} == {True, False}


@pytest.mark.parametrize("dtype", [torch.int64, torch.float32])
def test_mixup_gives_each_mask_the_share_that_its_image_has(dtype):
    x = torch.eye(4)[:, :, None, None].repeat(1, 1, 48, 64)
    masks = x if dtype.is_floating_point else x.argmax(1)
    x, masks = A.MixUp(2.0)(x, masks, rng(0))
    assert masks.dtype == dtype
    shares = masks if dtype.is_floating_point else torch.eye(4)[masks].permute(0, 3, 1, 2)
    assert (torch.nn.functional.avg_pool2d(shares - x, 16).abs() < 0.03).all()


BOXES = torch.ones(6, 3, 4)


@pytest.mark.parametrize(
    "op, y, named",
    [
        (A.OneOf([A.Brightness(), A.Flip()]), BOXES, "Flip cannot change the boxes"),
        (A.Crop(), [{"bbox": boxes} for boxes in BOXES], "boxes"),
        (A.CutMix(), list(BOXES), "boxes"),
        (A.Flip(), {"mask": noise()}, "not a dict"),
        (A.Flip(), noise(height=26, width=36), "does not fit"),
        (A.Rotate(), noise(dtype=torch.float32)[:, 0], "float32"),
        (A.Mosaic(), list("abcdef"), "text"),
    ],
)
def test_what_cannot_follow_is_refused(op, y, named):
    with pytest.raises(A.AugmentError, match=named):
        op(noise(), y)
    assert A.Compose([A.Brightness(), A.Cutout()])(noise(), y)[1] is y


class Transpose(A.Augmentation):
    def apply(self, x, y, rng):
        return x.mT, None if y is None else y.mT


class FlipAndInvert(A.Flip):
    def apply(self, x, y, rng):
        x, y = super().apply(x, y, rng)
        return 255 - x, y


def test_a_users_apply_gets_the_mask_as_y_and_no_other_is_left_behind():
    x, masks = images_and_masks()
    moved, followed = A.Compose([Transpose(), FlipAndInvert(1)])(x, masks)
    assert torch.equal(moved, 255 - x.mT.flip(3)) and torch.equal(followed, masks.mT.flip(2))
    fields = Fields({"image": x, "seg": masks}, {"image": "image", "seg": "mask"})
    with pytest.raises(A.AugmentError, match="Transpose.*'seg'"):
        Transpose().on_fields(fields, np.random.default_rng(0))
