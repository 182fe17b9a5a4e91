"""What holds for every batch augmentation."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import augment as A
from augment.pixels import engines
from tests.augment.batches import EVERY_OP, labels, levels_apart, name_of, noise, rng

every_op = pytest.mark.parametrize("op", EVERY_OP, ids=name_of)


@every_op
@pytest.mark.parametrize("dtype", [torch.uint8, torch.float32, torch.bfloat16, torch.float64])
def test_inputs_stay_unchanged_and_outputs_keep_dtype_and_layout(op, dtype, engine):
    for layout in (torch.contiguous_format, torch.channels_last):
        x, y = noise(30, dtype=dtype).contiguous(memory_format=layout), labels(30)
        out, _ = op(x, y, rng())
        assert out.dtype == dtype
        assert out.is_contiguous(memory_format=layout)
        assert torch.equal(x, noise(30, dtype=dtype))
        assert torch.equal(y, labels(30))


@every_op
def test_both_engines_agree_on_batches_of_any_shape(op, monkeypatch):
    draws = rng(1)
    for seed in range(12):
        count, (height, width) = [1, 2, 3, 33][seed % 4], draws.integers(4, [45, 150]).tolist()
        x = noise(count, [3, 3, 1][seed % 3], height, width, channels_last=seed % 3 == 1)
        fast, fast_labels = op(x, labels(count), rng(seed))
        with monkeypatch.context() as patch:
            patch.setattr(engines, "COMPILED_DTYPES", ())
            plain, plain_labels = op(x, labels(count), rng(seed))
        if isinstance(op, A.RandAugment):  # A second layer may turn one level into many.
            assert (levels_apart(fast, plain) > 2).float().mean() < 0.01
            continue
        assert levels_apart(fast, plain).max() <= (3 if isinstance(op, A.ColorJitter) else 1)
        assert torch.equal(fast_labels, plain_labels)


@pytest.mark.parametrize("op", [A.MixUp(1.0), A.CutMix(), A.Mosaic(), A.Cutout()], ids=name_of)
@pytest.mark.parametrize("channels_last", [False, True])
def test_editing_while_normalising_equals_one_after_the_other(op, channels_last, engine):
    normalize = A.Normalize(0.5, 0.25, channels_last)
    for channels, given_channels_last in [(3, False), (3, True), (1, False), (4, True)]:
        x = noise(5, channels, 37, 301, channels_last=given_channels_last)
        together, _ = A.Compose([op, normalize])(x, rng=rng())
        torch.testing.assert_close(together, normalize(op(x / 255, rng=rng())[0])[0])


@pytest.mark.parametrize("channels_last", [False, True])
def test_a_cutout_before_normalize_has_the_normalised_fill_colour(channels_last, engine):
    cutout = A.Cutout(fill=(9, 120, 255))
    normalize = A.Normalize((0.4, 0.5, 0.6), (0.2, 0.3, 0.25), channels_last)
    together, _ = A.Compose([cutout, normalize])(noise(), rng=rng())
    assert torch.equal(together, normalize(cutout(noise(), rng=rng())[0])[0])


@every_op
def test_the_gpu_code_never_reads_a_value_back(op):
    # Tensors on the meta device hold no values, so anything that would stall a GPU raises.
    pipeline = A.Compose([op, A.Normalize(0.5, 0.25)])
    for seed in range(3):
        out, y = pipeline(noise(60).to("meta"), labels(60).to("meta"), rng(seed))
        assert out.is_meta
        assert y.shape == ((60, 10) if op.mixes_labels else (60,))


@every_op
def test_strided_views_give_the_result_of_their_copies(op):
    for x in (noise(12, channels_last=True), noise(12)):
        for view in (x[::2, :, 1:, ::2], x[:, :1], x[:1].expand(4, -1, -1, -1), x.transpose(2, 3)):
            assert torch.equal(op(view, rng=rng())[0], op(view.contiguous(), rng=rng())[0])


@every_op
def test_each_sample_gets_its_own_draw(op):
    x = noise(2).repeat(16, 1, 1, 1)
    out, _ = op(x, rng=rng(2))
    assert len(out[::2].unique(dim=0)) > 1


@every_op
def test_the_torch_seed_governs_without_a_generator(op):
    def run(seed):
        torch.manual_seed(seed)
        return op(noise(20))[0]

    assert torch.equal(run(1), run(1))
    assert not torch.equal(run(1), run(2))


@every_op
def test_ops_survive_pickling_and_can_be_rebuilt_from_their_repr(op):
    for twin in (pickle.loads(pickle.dumps(op)), eval(repr(op), vars(A).copy())):
        assert twin == op
        assert torch.equal(twin(noise(), rng=rng())[0], op(noise(), rng=rng())[0])


def test_threads_can_share_one_pipeline():
    op = A.Compose([A.TrivialAugment(), EVERY_OP[-1], A.Normalize(0.5, 0.25)])
    x = noise(64, height=32, width=48, channels_last=True)

    def run(seed):
        return op(x, rng=rng(seed))[0]

    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(run, range(12)))
    assert all(torch.equal(out, run(seed)) for seed, out in enumerate(together))


@pytest.mark.parametrize("channels", [2, 4])
@pytest.mark.parametrize("op", [*EVERY_OP[:8], *EVERY_OP[11:15]], ids=name_of)
def test_other_channel_counts_work_where_colour_does_not_matter(op, channels):
    x = noise(channels=channels, channels_last=True)
    out, _ = op(x, rng=rng())
    for channel in range(channels):
        alone, _ = op(x[:, channel, None], rng=rng())
        assert levels_apart(out[:, channel, None], alone).max() <= 1


@every_op
def test_gradients_flow_through_float_batches(op):
    x = noise(dtype=torch.float32).requires_grad_()
    A.Compose([op, A.Normalize(0.5, 0.25)])(x, rng=rng())[0].sum().backward()
    assert x.grad.abs().sum() > 0


def test_one_seed_gives_these_draws():
    op = A.Compose([A.Crop(padding=1), A.Flip(), A.CutMix(num_classes=3)])
    out, y = op(torch.arange(1, 28).byte().view(3, 1, 3, 3), labels(3), rng(0))
    assert out[:, 0, 1].tolist() == [[8, 7, 0], [0, 13, 14], [8, 7, 0]]
    assert (y * 9).round().tolist() == [[8, 1, 0], [0, 8, 1], [6, 0, 3]]
