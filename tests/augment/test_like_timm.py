"""On the same draw, each operation gives timm's result, and the draws are distributed as timm's."""

import random
from collections import Counter

import numpy as np
import pytest
import torch
from PIL import Image

import augment as A
from augment.fields import VOID
from augment.policies.timm_operations import OPERATIONS, Picks, is_warp
from augment.policies.timm_policies import POLICIES
from tests.augment.batches import levels_apart, noise, rng

theirs = pytest.importorskip("timm.data.auto_augment")
erasing = pytest.importorskip("timm.data.random_erasing")

MAGNITUDES = np.array([0, 2.7, 5.1, 8.9, 10, 13.3])
UNIFORMS = np.array([0.2, 0.9, 0.3, 0.8, 0.1, 0.7])


def by_timm(image, name, magnitude, uniform, resample, monkeypatch):
    monkeypatch.setattr(random, "random", lambda: uniform)
    monkeypatch.setattr(random, "uniform", lambda low, high: low + uniform * (high - low))
    fill = 128 if len(image) == 1 else (128,) * 3
    settings = {"interpolation": resample, "img_mean": fill, "magnitude_max": 20}
    pillow = Image.fromarray(image.permute(1, 2, 0).squeeze(2).numpy())
    result = theirs.AugmentOp(name, 1, magnitude, settings)(pillow)
    return torch.from_numpy(np.atleast_3d(np.array(result))).permute(2, 0, 1)


def distances(x, name, interpolation, monkeypatch):
    """In levels, for each image."""
    levels = x if x.dtype == torch.uint8 else (x * 255).round().byte()
    picks = Picks(np.array([name] * len(x)), MAGNITUDES, UNIFORMS)
    ours = A.RandAugment(interpolation=interpolation).change_images(x, [picks])
    resample = Image.Resampling[interpolation.upper()]
    draws = zip(levels, MAGNITUDES.tolist(), UNIFORMS.tolist(), strict=True)
    wanted = torch.stack([by_timm(i, name, m, u, resample, monkeypatch) for i, m, u in draws])
    return levels_apart(ours, wanted / 255 if x.is_floating_point() else wanted)


def test_each_operation_is_within_its_tolerance_of_timms(x, monkeypatch):
    for name, (operation, _) in OPERATIONS.items():
        if operation in ("posterize", "solarize", "lift_shadows", "equalize"):
            assert distances(x, name, "bicubic", monkeypatch).max() < 0.001, name
        elif operation in ("warp", "brightness", "autocontrast"):
            assert distances(x, name, "bicubic", monkeypatch).max() < 1.01, name
        elif operation in ("contrast", "saturation", "sharpness"):
            assert distances(x, name, "bicubic", monkeypatch).max() < 2.01, name
        elif operation == "blur":  # Pillow repeats the edge anew for each of its three boxes.
            assert distances(x, name, "bicubic", monkeypatch)[..., 4:-4, 4:-4].max() < 3.01, name


def test_warps_with_the_other_filters(x, monkeypatch):
    for name in filter(is_warp, OPERATIONS):
        assert distances(x, name, "bilinear", monkeypatch).max() < 1.01, name
        assert (distances(x, name, "nearest", monkeypatch) > 0.01).float().mean() < 0.02, name


@pytest.mark.parametrize(
    "config",
    [
        "rand-m9-mstd0.5-inc1",
        "rand-n3-p0.8-m12-mmax15-mstd3",
        "rand-m7-mstd101-t3aw",
        "rand-tweights",
        "rand-t3a-n1",
        "v0-mstd1",
        *POLICIES,
    ],
)
def test_config_strings_draw_as_timms_do(config):
    count, seen = 4000, []
    is_rand = config.startswith("rand")
    transform = (theirs.rand_augment_transform if is_rand else theirs.auto_augment_transform)(
        config
    )
    for op in transform.ops if is_rand else [op for pair in transform.policy for op in pair]:
        op.level_fn = lambda magnitude, _: (magnitude,)
        op.aug_fn = lambda _, magnitude, name=op.name, **__: seen.append((name, magnitude))
    random.seed(0)
    np.random.seed(0)
    for _ in range(count):
        transform(None)
    drawn = (A.RandAugment if is_rand else A.AutoAugment)(config).draw(torch.empty(count), rng())
    names, magnitudes, _ = np.concatenate(np.array(drawn, object), 1)
    ours, wanted = Counter(names[names != "Identity"]), Counter(name for name, _ in seen)
    assert ours.keys() == wanted.keys()
    assert all(abs(ours[name] - n) < 5 * (2 * n) ** 0.5 for name, n in wanted.items())
    magnitudes, other = magnitudes[names != "Identity"].astype(float), [m for _, m in seen]
    assert abs(magnitudes.mean() - np.mean(other)) < 0.2
    assert abs(magnitudes.std() - np.std(other)) < 0.15


@pytest.mark.parametrize(
    "config", ["m9", "rand-x3", "rand-m", "rand-m9-m8", "rand-tfoo", "rand-p2", "rand-n1.5", 9]
)
def test_a_config_that_is_not_understood_is_refused(config):
    with pytest.raises(A.AugmentError, match=str(config)):
        A.RandAugment(config)


@pytest.mark.parametrize("kind", [A.RandAugment, A.AutoAugment])
def test_masks_follow_every_layer(kind, engine):
    masks = noise(60, 1)[:, 0] % 100 + 1
    op = kind(interpolation="nearest", fill=0)
    drawn = op.draw(masks, rng())
    _, moved = op(masks[:, None], masks, rng())
    for picks in drawn:
        picks.names[[not is_warp(name) for name in picks.names]] = "Identity"
    pixels = op.change_images(masks[:, None], drawn)[:, 0].long()
    assert (moved == VOID).any()
    assert (torch.where(pixels == 0, VOID, pixels) != moved).float().mean() < 0.002


@pytest.mark.parametrize(("mode", "count"), [("pixel", 1), ("rand", 1), ("const", 3)])
def test_erasing_is_distributed_as_timms(mode, count, engine):
    random.seed(0)
    torch.manual_seed(0)
    x = torch.full((1500, 2, 20, 30), 9.0)
    ours, _ = A.RandomErasing(0.6, mode, count)(x, rng=rng())
    wanted = erasing.RandomErasing(0.6, mode=mode, max_count=count, min_count=count, device="cpu")

    def figures(out):
        erased = out != 9
        steps = (out[..., 1:] - out[..., :-1])[erased[..., 1:] & erased[..., :-1]]
        shares = [erased.flatten(1).any(1), erased, erased.any(2), erased.any(3), erased[..., 0]]
        return [*(s.float().mean() for s in shares), out[erased].std() / 3, steps.std() / 3]

    assert np.allclose(figures(ours), figures(wanted(x.clone())), rtol=0.12, atol=0.004)


def test_erasing_waits_for_normalize_and_leaves_its_input_alone(engine):
    erase, normalize, x = A.RandomErasing(1), A.Normalize(0.5, 0.01), noise(dtype=torch.float32)
    wanted, _ = erase(normalize(x)[0], rng=rng())
    for ops in ([erase, normalize], [normalize, erase], [A.Compose([erase]), normalize]):
        assert torch.equal(A.Compose(ops)(x, rng=rng())[0], wanted)
    assert torch.equal(x, noise(dtype=torch.float32))
