import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torchvision.transforms import RandomResizedCrop

from datamodules import ImageFolderDataModule
from datamodules.images.crops.boxes import random_boxes
from datamodules.images.crops.precise import resize
from datamodules.images.crops.source import Crops
from datamodules.loading.run import Run
from tests.images.photos import decibels, encoded, picture, pixels_of, plain, put

SIDES = st.integers(1, 90)


def noise(height, width, channels=3):
    return np.random.default_rng(height).integers(0, 256, (height, width, channels), np.uint8)


def by_pillow(pixels, height, width):
    image = Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)
    return np.atleast_3d(image.resize((width, height), Image.Resampling.BILINEAR))


@given(SIDES, SIDES, SIDES, SIDES, st.sampled_from([1, 3]))
def test_resizing_equals_pillows_bilinear_within_rounding(
    height, width, to_height, to_width, channels
):
    pixels = noise(height, width, channels)
    error = resize(pixels, to_height, to_width).astype(int) - by_pillow(pixels, to_height, to_width)
    assert abs(error).max() <= 3


def test_a_thousandfold_shrink_keeps_the_mean():
    assert abs(resize(noise(4000, 3), 3, 3).mean() - 127.5) < 4


@given(st.integers(1, 5000), st.integers(1, 5000), st.floats(0.001, 1), st.integers(0, 99))
def test_a_random_box_lies_inside_its_image(height, width, least, seed):
    shapes = np.tile((height, width), (20, 1))
    boxes = random_boxes(shapes, (8, 12), (least, 1), np.random.default_rng(seed))
    assert (boxes[:, :2] >= 0).all()
    assert (boxes[:, 2:] >= 1).all()
    assert (boxes[:, :2] + boxes[:, 2:] <= shapes).all()


def test_random_boxes_are_distributed_as_torchvisions():
    torch.manual_seed(0)
    image = torch.empty(3, 375, 500)
    theirs = np.array(
        [RandomResizedCrop.get_params(image, (0.08, 1), (3 / 4, 4 / 3)) for _ in range(3000)]
    )
    ours = random_boxes(
        np.tile((375, 500), (3000, 1)), (224, 224), (0.08, 1), np.random.default_rng(0)
    )
    assert (
        abs(np.quantile(ours, (0.1, 0.5, 0.9), 0) - np.quantile(theirs, (0.1, 0.5, 0.9), 0)).max()
        < 12
    )


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    root = tmp_path_factory.mktemp("mixed")
    for number in range(12):
        image = picture(number, 70 + number, 101 - number).convert(
            "L" if number % 3 == 0 else "RGB"
        )
        options = {"subsampling": number % 2 * 2, "progressive": number % 4 == 1, "quality": 95}
        put(root / f"{number}.jpg", encoded(image, "JPEG", **options))
    large = encoded(picture(50, 200, 300), "JPEG")
    put(root / "large.jpg", picture(51, 200, 300))
    put(root / "flawed.jpg", large[:-2] + bytes(40) + large[-2:])
    put(root / "lossless.png", picture(99, 60, 60))
    return root


@pytest.mark.parametrize(("storage", "least"), [("jpeg", 38), ("none", 90)])
def test_every_storage_gives_the_same_random_crops(mixed, storage, least):
    options = {"image_size": 48, "crop": True, "flip": True}
    loaders = [
        plain(mixed, storage=kind, **options).train_dataloader() for kind in ("raw", storage)
    ]
    for _ in range(3):
        (wanted,), (found,) = loaders
        scores = list(map(decibels, wanted, found))
        assert min(scores) > 35  # Large originals are cropped at another resolution.
        assert np.median(scores) > least


@pytest.mark.parametrize("resize", ["crop", "pad"])
def test_both_memory_layouts_hold_the_same_values(mixed, resize):
    (last,), (default,) = (
        plain(mixed, resize=resize, channels_last=on).train_dataloader() for on in (True, False)
    )
    assert last.is_contiguous(memory_format=torch.channels_last)
    assert default.is_contiguous()
    assert torch.equal(last, default)


def test_flips_mirror_about_half(tmp_path):
    pixels = noise(8, 8)
    put(tmp_path / "a.png", Image.fromarray(pixels))
    loader = plain(tmp_path, flip=True).train_dataloader()
    seen = [x[0].permute(1, 2, 0).numpy() for _ in range(60) for x in loader]
    mirrored = sum(np.array_equal(view, pixels[:, ::-1]) for view in seen)
    assert 18 < mirrored < 42
    assert mirrored + sum(np.array_equal(view, pixels) for view in seen) == 60


def test_the_evaluation_view_is_the_centre_or_padded_or_stretched(tmp_path):
    pixels = noise(16, 32)
    put(tmp_path / "a.png", Image.fromarray(pixels))
    wanted = {
        "crop": by_pillow(pixels, 8, 16)[:, 4:12],
        "pad": np.pad(by_pillow(pixels, 4, 8), ((2, 2), (0, 0), (0, 0))),
        "stretch": by_pillow(pixels, 8, 8),
    }
    for view, expected in wanted.items():
        assert decibels(pixels_of(plain(tmp_path, resize=view))["a.png"], expected) > 50


@pytest.mark.parametrize(("storage", "least"), [("raw", 45), ("jpeg", 40), ("none", 45)])
def test_real_photos_keep_their_quality(real_data, storage, least):
    root = real_data / "flowers/tulips"
    seen = pixels_of(plain(root, image_size=224, resize="stretch", storage=storage))
    originals = (np.asarray(Image.open(root / name)) for name in seen)
    scores = [
        decibels(view, by_pillow(own, 224, 224))
        for view, own in zip(seen.values(), originals, strict=True)
    ]
    assert np.mean(scores) > least


@pytest.mark.parametrize("batch_size", [1, 3])
@pytest.mark.parametrize("split", ["train", "val"])
def test_small_batches_that_are_made_together_equal_those_made_alone(
    tmp_path, monkeypatch, batch_size, split
):
    for number in range(20):
        put(tmp_path / "ab"[number % 2] / f"{number}.png", encoded(picture(number, 12 + number)))

    def batches():
        data = ImageFolderDataModule(tmp_path, image_size=8, batch_size=batch_size, val_split=0.4)
        loader = getattr(data, f"{split}_dataloader")()
        return loader.execution(Run()).merge, [[part.tolist() for part in b] for b in loader]

    merge, together = batches()
    monkeypatch.setattr(Crops, "rowwise", False)
    assert merge > 1 and batches() == (1, together)
