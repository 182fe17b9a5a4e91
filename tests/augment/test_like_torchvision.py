"""With fixed parameters, each operation gives torchvision's result within rounding."""

import math

import numpy as np
import pytest
import torch
import torchvision.transforms.v2.functional as F
from torchvision.transforms import InterpolationMode, v2

import augment as A
from augment.policies.trivial import OPERATIONS
from tests.augment.batches import levels_apart, noise, rng

BILINEAR, NEAREST = InterpolationMode.BILINEAR, InterpolationMode.NEAREST


def assert_within_rounding(ours, theirs):
    assert levels_apart(ours, theirs).max() <= (1 if ours.dtype == torch.uint8 else 0.01)


def test_flips(x):
    assert torch.equal(A.Flip(1)(x)[0], F.horizontal_flip(x))
    assert torch.equal(A.Flip(1, vertical=True)(x)[0], F.vertical_flip(x))
    assert torch.equal(A.Flip(0)(x)[0], x)


@pytest.mark.parametrize("mode", ["constant", "reflect", "edge"])
@pytest.mark.parametrize("size, padding", [((13, 18), 2), ((2, 3), 5), ((16, 21), 2), ((9, 9), 0)])
def test_a_crop_is_a_window_of_the_padded_image(x, mode, size, padding):
    padded = F.pad(x, [padding], fill=1 if mode == "constant" else None, padding_mode=mode)
    windows = padded.unfold(2, size[0], 1).unfold(3, size[1], 1).permute(0, 2, 3, 1, 4, 5)
    for seed in range(4):
        out, _ = A.Crop(size, padding, mode, fill=1)(x, rng=rng(seed))
        assert (windows == out[:, None, None]).flatten(3).all(3).flatten(1).any(1).all()


def test_crops_reach_every_offset():
    x = noise(1).expand(500, -1, -1, -1)
    assert len(A.Crop(padding=2)(x, rng=rng())[0].unique(dim=0)) == 25


@pytest.mark.parametrize("angle", [0, 17, -60, 90, 180])
def test_rotation(x, angle):
    assert_within_rounding(A.Rotate((angle, angle))(x)[0], F.rotate(x, angle, BILINEAR))


def test_nearest_rotation_with_a_fill_colour(engine):
    ours, _ = A.Rotate((17, 17), "nearest", fill=(10, 20, 30))(noise())
    assert torch.equal(ours, F.rotate(noise(), 17, NEAREST, fill=[10, 20, 30]))


@pytest.mark.parametrize("angle, scale, shear", [(25, 1.3, (10, -20)), (-100, 0.6, (0, 35))])
def test_affine(x, angle, scale, shear):
    op = A.Affine((angle,) * 2, 0, (scale,) * 2, (shear[0],) * 2, (shear[1],) * 2)
    assert_within_rounding(op(x)[0], F.affine(x, angle, [0, 0], scale, list(shear), BILINEAR))


def test_affine_moves_by_whole_pixels_within_the_range(x):
    op = A.Affine(degrees=(30, 30), translate=(2 / 18, 1 / 13))
    moves = [[across, down] for across in range(-2, 3) for down in range(-1, 2)]
    options = torch.stack([F.affine(x, 30, move, 1, [0, 0], BILINEAR) for move in moves])
    gaps = levels_apart(op(x, rng=rng())[0].expand_as(options), options).flatten(2).amax(2)
    assert gaps.amin(0).max() <= 1
    assert len(gaps.argmin(0).unique()) > 1


@pytest.mark.parametrize("factor", [0.0, 0.3, 1.0, 1.7, 4.0])
def test_colour_changes(x, factor):
    fixed = (factor, factor)
    assert_within_rounding(A.Brightness(fixed)(x)[0], F.adjust_brightness(x, factor))
    assert_within_rounding(A.Contrast(fixed)(x)[0], F.adjust_contrast(x, factor))
    assert_within_rounding(A.Saturation(fixed)(x)[0], F.adjust_saturation(x, factor))


def test_color_jitter_is_the_three_changes_in_order(x):
    ours, _ = A.ColorJitter((1.25, 1.25), (0.5, 0.5), (0.75, 0.75))(x)
    theirs = F.adjust_saturation(F.adjust_contrast(F.adjust_brightness(x, 1.25), 0.5), 0.75)
    assert_within_rounding(ours, theirs)


def test_cutout_erases_a_square_that_only_the_edge_may_cut(engine):
    x = noise(200, channels_last=True).clamp(min=10)
    out, _ = A.Cutout(5, fill=(1, 2, 3))(x, rng=rng())
    for image, ours in zip(x, out, strict=True):
        rows, columns = (ours[0] == 1).nonzero().T
        top, left = int(rows.min()), int(columns.min())
        height, width = int(rows.max()) + 1 - top, int(columns.max()) + 1 - left
        assert height == 5 or top in (0, 13 - height)
        assert width == 5 or left in (0, 18 - width)
        colour = torch.tensor([1, 2, 3]).byte().view(3, 1, 1)
        assert torch.equal(ours, F.erase(image, top, left, height, width, colour))


def test_a_float_cutout_size_is_a_share_of_the_shorter_side():
    out, _ = A.Cutout(0.25)(torch.ones(50, 1, 16, 40), rng=rng())
    assert (out == 0).sum((1, 2, 3)).max() == 16


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("channels", [1, 3, 4])
@pytest.mark.parametrize("dtype", [torch.uint8, torch.float32])
def test_normalize(engine, dtype, channels, channels_last):
    mean, std = [0.4, 0.5, 0.6, 0.1][:channels], [0.2, 0.3, 0.25, 1][:channels]
    layout = torch.channels_last if channels_last else torch.contiguous_format
    for given_channels_last in (False, True):
        x = noise(3, channels, 37, 61, dtype, given_channels_last)
        ours, _ = A.Normalize(mean, std, channels_last)(x)
        torch.testing.assert_close(ours, F.normalize(F.to_dtype(x, scale=True), mean, std))
        assert ours.is_contiguous(memory_format=layout)


@pytest.mark.parametrize("name", OPERATIONS)
def test_each_operation_of_trivial_augment(x, name):
    wide = v2.TrivialAugmentWide(interpolation=BILINEAR)
    key = {"saturation": "color"}.get(name, name).replace("_", "")
    key = next(known for known in wide._AUGMENTATION_SPACE if known.lower() == key)
    magnitudes_for, signed = wide._AUGMENTATION_SPACE[key]
    magnitudes = magnitudes_for(31, 0, 0)
    levels = noise(6, x.shape[1], 40, 50) // 3 + 70
    x = (levels if x.dtype == torch.uint8 else levels / 255).contiguous(
        memory_format=torch.contiguous_format if x.is_contiguous() else torch.channels_last
    )
    bins = np.array([0, 7, -13, 19, -23, 30])
    op = A.TrivialAugment(interpolation="bilinear")
    ours = op.change_images(x, (np.array([name] * 6), bins / 30))
    for image, result, step in zip(x, ours, bins, strict=True):
        magnitude = 0.0 if magnitudes is None else float(magnitudes[abs(step)])
        magnitude = math.copysign(magnitude, step) if signed else magnitude
        theirs = wide._apply_image_or_video_transform(
            image, key, magnitude, BILINEAR, {"others": None}
        )
        assert levels_apart(result, theirs).max() <= 1.001


def test_trivial_augment_draws_its_operations_evenly():
    seen = A.TrivialAugment().draw(torch.zeros(14_000, 1, 1, 1), rng())
    names, counts = np.unique(seen[0], return_counts=True)
    assert set(names) == set(OPERATIONS)
    assert 900 < counts.min() < counts.max() < 1100
    assert set(np.rint(seen[1] * 30)) == set(range(-30, 31))


@pytest.mark.parametrize(
    "kind", [A.Rotate, A.Brightness, A.Contrast, A.Saturation, A.ColorJitter, A.Cutout, A.CutMix]
)
def test_p_is_the_share_of_samples_that_change(kind, engine):
    x = noise(400)
    changed = (kind(p=0.25)(x, rng=rng())[0] != x).flatten(1).any(1)
    assert 70 < changed.sum() < 130


def test_hue(x):
    shifts = np.array([0, 0.03, -0.1, 0.27, 0.5, -0.5], np.float32)
    for ours, image, shift in zip(A.Hue().change_images(x, shifts), x, shifts, strict=True):
        assert_within_rounding(ours, F.adjust_hue(image, float(shift)))
    jitter = A.ColorJitter(0, 0, 0, hue=(0.2, 0.2))
    assert_within_rounding(jitter(x)[0], F.adjust_hue(x, 0.2))


def test_a_jitter_without_hue_is_described_as_checkpoints_know_it():
    assert repr(A.ColorJitter(0, 0, 0, 0.8)).endswith("saturation=(1.0, 1.0), p=0.8)")


def test_greyscale(x):
    assert_within_rounding(A.Grayscale(1)(x)[0], F.rgb_to_grayscale(x, x.shape[1]))


@pytest.mark.parametrize(("threshold", "level"), [(128, 128), (0.5, 127.5), (192.0, 192), (0, 0)])
def test_solarizing(x, threshold, level):
    theirs = F.solarize(x, level / 255 if x.is_floating_point() else level)
    assert torch.equal(A.Solarize(threshold, p=1)(x)[0], theirs)


@pytest.mark.parametrize("kernel_size", [None, 3, 9])
def test_blur(x, kernel_size):
    sigmas = np.array([0.1, 0.4, 0.8, 1.3, 2.0, 3.0])
    blurred = A.GaussianBlur(kernel_size).change_images(x, sigmas)
    for ours, image, sigma in zip(blurred, x, sigmas, strict=True):
        theirs = F.gaussian_blur(image, [kernel_size or 25] * 2, [float(sigma)] * 2)
        assert levels_apart(ours, theirs).max() <= (1 if x.dtype == torch.uint8 else 0.2)
