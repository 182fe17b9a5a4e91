"""A GPU gives the CPU's batches, and the host never waits for it."""

from contextlib import contextmanager

import pytest
import torch

import augment as A
from tests.augment.batches import EVERY_OP, labels, levels_apart, name_of, noise, rng

pytestmark = pytest.mark.gpu


@contextmanager
def never_waiting():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def on_gpu(op, x, y, seed):
    x, y = x.cuda(), y.cuda()
    with never_waiting():
        out, y = op(x, y, rng(seed))
    assert out.is_cuda
    assert y.is_cuda
    return out.cpu(), y.cpu()


@pytest.mark.parametrize("op", EVERY_OP, ids=name_of)
@pytest.mark.parametrize(
    "form", [{}, {"channels_last": True}, {"channels": 1}, {"dtype": torch.float32}], ids=str
)
def test_one_seed_gives_the_same_batch_on_both_devices(op, form):
    for seed, count in enumerate([1, 2, 61, 61]):
        x, y = noise(count, height=24, width=31, **form), labels(count)
        expected, expected_labels = op(x, y, rng(seed))
        out, out_labels = on_gpu(op, x, y, seed)
        assert levels_apart(out, expected).max() <= (4 if isinstance(op, A.ColorJitter) else 1.001)
        assert out.is_contiguous() == x.is_contiguous()
        torch.testing.assert_close(out_labels, expected_labels)


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("mixer", [A.Cutout(), A.MixUp(1.0), A.CutMix(), A.MixUp(p=0)], ids=repr)
def test_finished_batches_match(mixer, channels_last):
    normalize = A.Normalize((0.4, 0.5, 0.6), (0.2, 0.3, 0.25), channels_last)
    op = A.Compose([mixer, normalize]).with_num_classes(10)
    x, y = noise(33, channels_last=True), labels(33)
    result = on_gpu(op, x, y, 0)
    torch.testing.assert_close(result, op(x, y, rng(0)))
    assert result[0].is_contiguous() != channels_last


def test_soft_labels_and_feature_rows_mix_alike():
    x, y = noise(dtype=torch.float32).flatten(1), torch.eye(6)
    torch.testing.assert_close(on_gpu(A.MixUp(), x, y, 0), A.MixUp()(x, y, rng(0)))


def test_autocast_and_a_side_stream_change_nothing():
    op = A.Compose([A.Rotate(30, fill=9), A.Contrast(), A.Normalize(0.5, 0.25)])
    x = noise(8, height=224, width=224)
    expected = on_gpu(op, x, labels(8), 0)
    with torch.cuda.stream(torch.cuda.Stream()), torch.autocast("cuda", torch.bfloat16):
        torch.testing.assert_close(on_gpu(op, x, labels(8), 0), expected)
