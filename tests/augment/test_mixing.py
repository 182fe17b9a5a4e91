"""Mixed labels say what the mixed images hold."""

import pytest
import torch
import torch.nn.functional as F

import augment as A
from augment.mixing import draw_sources
from tests.augment.batches import flat, labels, name_of, noise, rng

MIXERS = [A.MixUp(1.0), A.CutMix(), A.Mosaic(), A.OneOf([A.MixUp(), A.CutMix(), A.Flip()])]
mixers = pytest.mark.parametrize("op", MIXERS, ids=name_of)


def pixel_shares(x, num_classes):
    return F.one_hot(x.long(), num_classes).flatten(1, 3).float().mean(1)


@pytest.mark.parametrize("op", [A.CutMix(), A.CutMix(0.2, p=0.5), A.Mosaic(), A.Mosaic((0, 1))])
def test_label_weights_equal_pixel_shares(op, engine):
    draws = rng()
    for _ in range(40):
        count, height, width = draws.integers(1, 17, 3).tolist()
        x, y = flat(count, height, width, channels=int(draws.choice([1, 3])))
        out, mixed = op.with_num_classes(count)(x, y, draws)
        torch.testing.assert_close(mixed, pixel_shares(out, count))


def test_cutmix_reaches_every_row_and_column_and_the_edge_cuts_boxes(engine):
    x, y = flat(200, 8, 11)
    out, _ = A.CutMix(num_classes=200)(x, y, rng())
    pasted = (out != x)[:, 0]
    assert pasted.any(0).all()
    for near, far in [(pasted[:, 0], pasted[:, -1]), (pasted[..., 0], pasted[..., -1])]:
        assert 0.7 < far.sum() / near.sum() < 1.4


def test_cutmix_keeps_pasted_pixels_in_their_place(x):
    out, y = A.CutMix(num_classes=6)(x, labels(), rng())
    partners = y.fill_diagonal_(-1).argmax(1)
    assert ((out == x) | (out == x[partners])).all()


def test_a_mosaic_joins_unbroken_crops_of_four_images(engine):
    x = torch.arange(8 * 6 * 10.0).view(8, 1, 6, 10)
    out, y = A.Mosaic((0.5, 0.5), num_classes=8)(x, labels(8), rng())
    assert (y.sort().values[:, 4:] == 0.25).all()
    for tile in out.view(8, 2, 3, 2, 5).transpose(2, 3).reshape(-1, 3, 5):
        assert torch.equal(tile - tile[0, 0], x[0, 0, :3, :5])
        assert tile[0, 0] % 10 <= 5
    assert torch.equal(out[:, 0, 0, 0] // 60, torch.arange(8.0))


def test_mixup_blends_images_with_the_weights_of_the_labels(x):
    out, y = A.MixUp(1.0, num_classes=6)(x, labels(), rng())
    expected = torch.einsum("ij,jchw->ichw", y, x.float())
    assert (out - expected).abs().max() <= (0.501 if x.dtype == torch.uint8 else 1e-6)
    assert len(y.diagonal().unique()) == 6


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("mixer", [A.MixUp(1), A.OneOf([A.MixUp(1)]), A.Compose([A.MixUp(1)])])
def test_mixup_before_normalize_is_not_rounded(x, mixer, channels_last):
    normalize = A.Normalize(0.5, 0.25, channels_last)
    out, y = A.Compose([mixer, normalize]).with_num_classes(6)(x, labels(), rng())
    torch.testing.assert_close(out, torch.einsum("ij,jchw->ichw", y, normalize(x)[0]))


@pytest.mark.parametrize("shape", [(7,), (7, 5), (7, 2, 5), (7, 30, 30, 3), (7, 2, 3, 4, 5)])
def test_mixup_takes_batches_of_any_rank(shape, engine):
    x = torch.from_numpy(rng().normal(size=shape)).float()
    out, y = A.MixUp(1.0, num_classes=7)(x, labels(7), rng())
    torch.testing.assert_close(out, torch.tensordot(y, x, 1))


def test_labels_equal_pixel_shares_through_any_stack_of_mixes(engine):
    ops = [A.MixUp(1.0), A.CutMix(), A.Mosaic(), A.Mosaic(p=0.5), A.Normalize(0, 1)]
    ops.append(A.OneOf([A.Compose([A.CutMix()]), A.MixUp(p=0)]))
    draws = rng()
    for _ in range(60):
        stack = [ops[index] for index in draws.integers(len(ops), size=draws.integers(4))]
        pipeline = A.Compose([A.Crop(padding_mode="edge"), A.CutMix(), *stack, A.Flip()])
        # Channel k shows how much of a pixel comes from class k.
        x = torch.eye(9).view(9, 9, 1, 1).repeat(1, 1, 12, 10)
        out, y = pipeline.with_num_classes(9)(x, labels(9), draws)
        torch.testing.assert_close(y, out.mean((2, 3)))


def test_mixing_one_class_gives_exactly_one_hot_labels():
    for op in (A.MixUp(), A.CutMix(), A.Mosaic(), A.Compose([A.Mosaic(), A.CutMix()])):
        _, y = op.with_num_classes(2)(noise(99), torch.ones(99, dtype=torch.long), rng())
        assert y.tolist() == [[0, 1]] * 99


def test_a_long_stack_of_mixes_keeps_label_rows_summing_to_one():
    _, y = A.Compose([A.CutMix(), A.Mosaic()] * 10).with_num_classes(6)(noise(), labels(), rng())
    torch.testing.assert_close(y.sum(1), torch.ones(6))


@mixers
def test_33_samples_in_batches_of_32_with_pairs_of_one_class(op):
    x, y = noise(33), labels(33) % 2
    for seed in range(5):
        for images, classes in zip(x.split(32), y.split(32), strict=True):
            out, mixed = op.with_num_classes(3)(images, classes, rng(seed))
            assert (out.shape, mixed.shape) == (images.shape, (len(images), 3))
            torch.testing.assert_close(mixed.sum(1), torch.ones(len(images)))


def test_no_sample_is_its_own_partner_and_all_are_used_equally():
    for count in range(2, 20):
        sources = torch.from_numpy(draw_sources(rng(count), count, 4)).T
        assert (sources[:, 1:] != sources[:, :1]).all()
        assert (sources.flatten().bincount() == 4).all()
        assert all(len(row.unique()) == min(4, count) for row in sources)


@mixers
@pytest.mark.parametrize("shape", [(6,), (6, 1), (6, 4)])
def test_float_labels_are_mixed_linearly(op, shape):
    targets = torch.from_numpy(rng().normal(size=shape))
    for seed in range(4):
        _, weights = op.with_num_classes(6)(noise(), labels(), rng(seed))
        _, mixed = op(noise(), targets, rng(seed))
        torch.testing.assert_close(mixed, weights @ targets.float())


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int32, torch.bool])
def test_indices_and_multi_hot_rows_of_any_integer_type_mix_alike(dtype):
    op, y = A.CutMix(num_classes=2), labels() % 2
    _, expected = op(noise(), y, rng())
    torch.testing.assert_close(op(noise(), y.to(dtype), rng())[1], expected)
    torch.testing.assert_close(op(noise(), F.one_hot(y).to(dtype), rng())[1], expected)


@mixers
def test_images_mix_the_same_without_labels(op):
    out, y = op(noise(), None, rng())
    assert y is None
    assert torch.equal(out, op.with_num_classes(6)(noise(), labels(), rng())[0])


def test_one_of_draws_by_weight_for_each_batch_and_always_gives_soft_labels():
    op, draws = A.OneOf([A.MixUp(num_classes=6), A.Flip(1), A.Cutout()], [1, 3, 0]), rng()
    results = [op(noise(), labels(), draws) for _ in range(200)]
    assert all(y.shape == (6, 6) and y.dtype == torch.float32 for _, y in results)
    assert 130 < sum(torch.equal(out, noise().flip(3)) for out, _ in results) < 170


def test_without_mixing_leaves_images_alone_and_labels_one_hot():
    op = A.Compose([A.Flip(1), A.OneOf([A.MixUp(), A.CutMix()]), A.Mosaic(), A.Normalize(0, 1)])
    op = op.with_num_classes(6)
    for seed in range(4):
        out, y = op.without_mixing()(noise(), labels(), rng(seed))
        torch.testing.assert_close(out, noise().flip(3) / 255)
        assert torch.equal(y, torch.eye(6))
    assert op.without_mixing().mixes_labels
    assert not torch.equal(op(noise(), labels(), rng())[1], torch.eye(6))


def test_with_num_classes_fills_only_gaps_and_leaves_the_original():
    op = A.Compose([A.MixUp(), A.CutMix(num_classes=3), A.Flip()])
    assert op.with_num_classes(5).ops[:2] == [A.MixUp(num_classes=5), A.CutMix(num_classes=3)]
    assert op.ops[0].num_classes is None
    assert not A.Compose([A.Flip()]).mixes_labels
