import albumentations as A
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torchvision import transforms
from torchvision.transforms import v2

import augment
from datamodules import DataError, MemmapDataModule, SegmentationDataModule
from datamodules.images.masks import painting, store
from datamodules.images.masks.target import MaskedCrops
from datamodules.loading.run import Run
from tests.images.masks.scenes import agreement, plain, scene, shown, write

OPERATIONS = [
    augment.Flip(),
    augment.CutMix(),
    augment.Mosaic(),
    augment.Crop(padding=12),
    augment.Affine(degrees=30, scale=(0.7, 1.4), shear=10),
]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """Wide and tall images. The cache shrinks the larger."""
    folder = tmp_path_factory.mktemp("scenes")
    write(folder, "images/a{}.png", "masks/a{}.png", [0, 1], height=150, width=201)
    return write(folder, "images/b{}.png", "masks/b{}.png", [2, 3], height=415, width=300)


def test_small_batches_that_are_made_together_equal_those_made_alone(root, monkeypatch):
    def batches():
        data = plain(root, image_size=16, batch_size=1, crop=True, flip=True, ignore_index=255)
        loader = data.train_dataloader()
        return loader.execution(Run()).merge, [[part.tolist() for part in b] for b in loader]

    merge, together = batches()
    monkeypatch.setattr(MaskedCrops, "rowwise", False)
    assert merge > 1 and batches() == (1, together)


@settings(max_examples=15, deadline=None, derandomize=True)
@given(st.lists(st.sampled_from(OPERATIONS), max_size=3), st.integers(0, 999), st.booleans())
def test_masks_stay_on_their_objects_through_any_chain(root, chain, seed, crop):
    # Each warp rounds a mask's edges to whole pixels, which would weigh too much in tiny objects.
    data = plain(root, image_size=256, crop=crop, flip=True, augment=chain, seed=seed)
    x, y = next(iter(data.train_dataloader()))
    assert y.dtype == torch.int64
    is_lit = x.amax(1).numpy() > 110
    seen, y = np.where(is_lit, shown(x), -100), y.numpy()
    for label in range(3):
        assert ((seen == label) & (y == label)).sum() >= 0.97 * (
            (seen == label) | (y == label)
        ).sum()


@settings(max_examples=30, deadline=None)
@given(st.integers(0, 2**32), st.booleans())
def test_painting_is_nearest_exact(seed, flip):
    rng = np.random.default_rng(seed)
    mask = rng.integers(0, 3, rng.integers(1, 20, 2))
    top, left = rng.integers(0, mask.shape)
    height, width = rng.integers(1, np.array(mask.shape) - (top, left) + 1)
    (runs, values), out = store.encode(mask), np.empty((1, 16, 32), np.int16)
    masks = np.array([[runs.ctypes.data, runs.nbytes, *mask.shape, 0]])
    crops = np.array([[*mask.shape, top, left, height, width, flip]])
    painting.paint(masks, values["value"].astype(np.int16), crops, np.array([[0, 0, 16, 32]]), out)
    crop = torch.tensor(mask[None, None, top : top + height, left : left + width]).float()
    expected = F.interpolate(crop, (16, 32), mode="nearest-exact")[0]
    assert np.array_equal(out, expected.flip(2) if flip else expected)


def test_evaluation_shows_the_whole_image_padded_and_can_be_undone(root):
    data = plain(root, image_size=512, val_split=0.5, ignore_index=255)
    x, y = next(iter(data.val_dataloader()))
    assert torch.equal(y == 255, x.amax(1) == 0) and (y == 255).any()
    for index, name in enumerate(data.items(range(len(y)), "val")):
        original = data.original_mask(index)
        assert original.shape == ((150, 201) if "/a" in name[-7:] else (415, 300))
        assert torch.equal(data.to_original(y[index], index), original)


@pytest.mark.parametrize(
    "pipeline",
    [
        A.Compose(
            [A.Rotate(fill_mask=255, p=1), A.RandomResizedCrop((64, 64)), A.HorizontalFlip()]
        ),
        v2.Compose([v2.ToImage(), v2.RandomResizedCrop(64), v2.RandomHorizontalFlip()]),
        v2.Compose([v2.Resize((64, 64)), v2.RandomVerticalFlip(1)]),
    ],
)
def test_a_users_pipeline_moves_the_masks(root, pipeline):
    data = plain(root, image_size=64, transform=pipeline, ignore_index=255)
    x, y = next(iter(data.train_dataloader()))
    assert y.dtype == torch.int64 and (shown(x) == y.numpy())[y != 255].mean() > 0.96
    assert torch.equal(
        y,
        next(
            iter(
                plain(root, image_size=64, transform=pipeline, ignore_index=255).train_dataloader()
            )
        )[1],
    )


def test_mixup_keeps_masks_as_class_numbers(root):
    _, unmixed = next(iter(plain(root).train_dataloader()))
    _, y = next(iter(plain(root, mixup=8.0).train_dataloader()))
    assert y.dtype == torch.int64 and not torch.equal(y, unmixed)
    assert (y[:, None] == unmixed).any(1).all()


def test_what_would_spoil_the_masks_is_refused(root):
    with pytest.raises(DataError, match="transforms.v2"):
        plain(root, transform=transforms.Compose([transforms.RandomCrop(8)]))
    with pytest.raises(Exception, match="no class"):
        agreement(plain(root, transform=lambda image, mask: (image, mask / 2)))


def test_show_batch_names_the_classes_that_it_draws(root):
    page = plain(root, classes=["sky", "<oval>", "box"]).show_batch().body
    assert "&lt;oval&gt;" in page and page.count("data:image") == 4


def test_segformer_takes_a_step(root):
    from transformers import SegformerConfig, SegformerForSemanticSegmentation

    data = SegmentationDataModule(root, image_size=32, ignore_index=255, crop=False)
    small = {"hidden_sizes": [8] * 4, "num_attention_heads": [1] * 4, "depths": [1] * 4}
    model = SegformerForSemanticSegmentation(SegformerConfig(num_labels=data.num_classes, **small))
    loss = model(*next(iter(data.train_dataloader()))).loss
    loss.backward()
    assert loss.isfinite() and model.decode_head.classifier.weight.grad.any()


def test_masks_in_arrays_follow_augmentations():
    pictures, masks = zip(*map(scene, range(8)), strict=True)
    chain = [augment.Flip(), augment.CutMix()]
    data = MemmapDataModule(np.stack(pictures), np.stack(masks), augment=chain, channels_first=True)
    x, y = next(iter(data.train_dataloader()))
    assert (shown(x) == y.numpy()).all() and not np.isin(y[:, 10, 10], 1).all()
