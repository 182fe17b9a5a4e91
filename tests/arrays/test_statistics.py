import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from datamodules import DataError, MemmapDataModule
from datamodules.arrays import cleaning, column, statistics
from datamodules.arrays.column import Column
from datamodules.arrays.scaler import Scaler
from datamodules.arrays.shard import Shard
from datamodules.cache import Cache
from datamodules.loading.rows import Rows
from tests.arrays.reading import in_order, joined, numbered, read, saved
from tests.training import Toy, quiet_trainer


def normal(*shape):
    return np.random.default_rng(0).normal(size=shape)


@given(
    st.lists(st.integers(1, 7), max_size=3),
    st.integers(2, 300),
    st.sampled_from(["u1", "i4", "f2", "f4", ">f8"]),
    st.integers(0, 99),
)
def test_streamed_statistics_equal_numpys(row_shape, count, dtype, seed):
    rng = np.random.default_rng(seed)
    x = rng.uniform(0, 200, (count, *row_shape)).astype(dtype)
    if x.dtype.kind == "f":
        x[2:][rng.random(x[2:].shape) < 0.1] = np.nan
    rows = np.union1d([0, 1], np.flatnonzero(rng.random(count) < 0.7))
    axis = seed % len(row_shape) if row_shape and seed % 5 else None
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(column, "BLOCK_BYTES", 4000)
        found = statistics.Statistics.measure(Column([Shard(x, "x")]), Rows.of(rows), axis, Cache())
    values = x[rows].astype(np.float64)
    values = values[None] if axis is None else np.moveaxis(values, axis + 1, 0)
    values = values.reshape(len(values), -1)
    functions = {"mean": np.nanmean, "std": np.nanstd, "low": np.nanmin, "high": np.nanmax}
    for name, function in functions.items():
        assert_allclose(getattr(found, name), function(values, axis=1), atol=1e-9)
    assert_allclose(found.quantiles, np.nanquantile(values, statistics.QUANTILES, axis=1))
    scaler = found.scaler("standard", "median")
    batch = torch.from_numpy(x.astype(x.dtype.newbyteorder("=")))
    assert_allclose(scaler.finish(batch, torch.float32), scaler.transform(x), rtol=1e-6)


@pytest.mark.parametrize(
    ("shape", "dtype", "axis"),
    [
        ((64,), "f4", 0),
        ((100, 8), "f4", 1),
        ((10, 64), "f4", 1),
        ((2, 16000), "f4", 0),
        ((28, 28), "u1", None),
        ((3, 32, 32), "u1", 0),
        ((24, 32, 3), "u1", 2),
        ((3, 2, 2), "f4", 0),
        ((4, 4, 3), "f4", 2),
        ((64, 8, 8), "f4", 0),
        ((8, 8, 200), "f4", 2),
        ((1, 16, 32, 32), "f4", 0),
    ],
)
def test_the_feature_axis_is_found(shape, dtype, axis):
    assert statistics.guess_feature_axis(shape, np.dtype(dtype)) == axis


@pytest.mark.parametrize("method", ["standard", "minmax", "robust"])
def test_constant_features_and_large_offsets_come_out_right(method):
    noise = normal(500)
    x = np.stack([noise, 1.7e9 + noise, np.full(500, 0.1), np.arange(500) == 3], 1)
    data = in_order(x, normalize=method)
    out = joined(data.train_dataloader())
    center, scale = {
        "standard": (noise.mean(), noise.std()),
        "minmax": (noise.min(), np.ptp(noise)),
        "robust": (np.median(noise), np.ptp(np.quantile(noise, [0.25, 0.75]))),
    }[method]
    assert_allclose(out[:, :2].T, [(noise - center) / scale] * 2, atol=1e-5)
    assert not out[:, 2].any() and np.isfinite(out).all()
    assert_allclose(data.scaler.inverse_transform(out), x, rtol=0, atol=1e-5)


def test_outliers_are_reported_under_minmax_and_do_not_wreck_robust(monkeypatch):
    monkeypatch.setattr(statistics, "_SAMPLED_VALUES", 4000)
    x = np.sort(normal(20_000, 2), axis=0)
    assert "squash" not in str(in_order(x, normalize="minmax").report)
    x[5, 1] = 1e6
    assert "squash 98% of the values of 1 features (1)" in str(
        in_order(x, normalize="minmax").report
    )
    assert_allclose(in_order(x, normalize="robust").scaler.scale, 1.349, rtol=0.1)


def test_statistics_come_from_the_training_rows_alone():
    x = numbered(100, 1)
    data = MemmapDataModule(x, normalize="minmax", hold_out="tail", exclude=[0], val_split=0.1)
    assert (data.scaler.center, data.scaler.scale) == (1, 88)
    assert joined(data.val_dataloader()).min() > 1


def test_a_dict_has_its_measurements_normalised_and_its_ids_left_alone():
    arrays = {"x": normal(50, 2) + 9, "ids": numbered(50, 3, dtype=int), "y": normal(50) + 9}
    batch = read(arrays, "y", normalize="standard")
    assert abs(batch["x"].mean()) < 1e-6 and batch["y"].mean() > 8
    assert_array_equal(batch["ids"], arrays["ids"])
    assert read(arrays, normalize={"ids": "minmax"})["ids"].max() == 1
    with pytest.raises(DataError, match=r"normalize names \['z'\]"):
        read(arrays, normalize={"z": "minmax"})


def test_files_are_scanned_once_and_again_when_they_change(tmp_path, monkeypatch):
    x = normal(30, 2)
    path = saved(tmp_path, "x", x)
    expected = read(path, normalize="standard")
    with monkeypatch.context() as patch:
        patch.setattr(statistics, "_measure", None.__class__)
        patch.setattr(cleaning, "_scan", None.__class__)
        assert_array_equal(read(path, normalize="standard"), expected)
    saved(tmp_path, "x", x * 3 + 1)
    assert_allclose(read(path, normalize="standard"), expected, atol=1e-6)


def test_rows_that_are_not_finite_are_named_down_to_the_file_and_feature(tmp_path):
    x = normal(10, 3)
    x[1, 2], x[6, 0], x[8, 1] = np.nan, -np.inf, 1e300
    shards = [saved(tmp_path, "a", x[:5]), saved(tmp_path, "b", x[5:])]
    data = in_order(shards)
    assert_allclose(joined(data.train_dataloader()), np.delete(x, [1, 6, 8], 0), rtol=1e-6)
    assert [(issue.item, issue.reason) for issue in data.report.dropped] == [
        ("train/1", f"NaN in feature 2 of row 1 of {shards[0]}"),
        ("train/6", f"infinity in feature 0 of row 1 of {shards[1]}"),
        ("train/8", f"1e+300 in feature 1 of row 3 of {shards[1]}, too large for its output type"),
    ]
    assert np.isnan(read(x[:5], clean=False)).sum() == 1


@pytest.mark.parametrize(("fill", "value"), [("mean", 3), ("median", 2), (0, 0), (-1.5, -1.5)])
def test_losing_most_rows_is_an_error_that_filling_mends(fill, value):
    ages = pd.array([1, 2, 6, None, None, None, None], "Int64")
    frame = pd.DataFrame({"age": ages, "other": 1.0})
    with pytest.raises(DataError, match="4 of 7.*column 'age'.*fill="):
        read(frame)
    data = in_order(frame, fill=fill)
    assert joined(data.train_dataloader())[:, 0].tolist() == [1, 2, 6, *[value] * 4]
    assert "changed 4 not finite" in str(data.report)


def test_a_checkpoint_normalises_new_data_as_the_training_data_was(tmp_path):
    frame = pd.DataFrame({"a": normal(40) * 5, "b": np.arange(40), "kind": list("uv") * 20})
    data, trainer = in_order(frame, "kind", normalize="robust"), quiet_trainer(max_steps=1)
    model, path = Toy(lambda batch: batch[0][:, [0, 1, 1]]), tmp_path / "model.ckpt"
    trainer.fit(model, data)
    trainer.save_checkpoint(path)
    expected = joined(data.train_dataloader())[0][:1]
    assert_allclose(Scaler.from_checkpoint(path).transform(frame[["a", "b"]][:1]), expected)
    new = MemmapDataModule(frame[["b", "a"]][:1])
    ((x, _),) = quiet_trainer().predict(model, new, ckpt_path=path)
    assert_array_equal(x, expected)
    assert new.classes == ["u", "v"]
    with pytest.raises(DataError, match=r"\(3,\), but the checkpoint has \(2,\)"):
        quiet_trainer().predict(model, MemmapDataModule(normal(4, 3)), ckpt_path=path)


@pytest.mark.parametrize("huge", [-1e39, np.finfo(float).max])
@pytest.mark.parametrize("normalize", [None, "standard", "robust"])
@pytest.mark.parametrize("fill", [None, "mean", "median"])
def test_a_stray_value_beyond_float32_is_treated_as_infinity(huge, normalize, fill):
    x = np.arange(20.0).reshape(10, 2)
    infinite = x.copy()
    x[3, 1], infinite[3, 1] = huge, np.inf
    data = in_order(x, normalize=normalize, fill=fill)
    expected = read(infinite, normalize=normalize, fill=fill)
    assert_array_equal(joined(data.train_dataloader()), expected)
    assert [issue.item for issue in data.report] == ["train/3"]
    if fill:
        assert_allclose(data.scaler.transform(x), expected, atol=1e-6)


def test_a_feature_that_is_huge_throughout_is_normalised():
    x = np.arange(20.0).reshape(10, 2)
    assert_allclose(read(x * [1, 1e44], normalize="standard"), read(x, normalize="standard"))


def test_a_checkpoint_fills_and_lays_out_new_data_as_in_training():
    x = numbered(4, 5, 5, 3)
    x[1, 0, 0, 0] = np.nan
    trained, new = in_order(x, fill="mean", channels_first=True), in_order(x)
    new.load_state_dict(trained.state_dict())
    assert_array_equal(joined(new.train_dataloader()), joined(trained.train_dataloader()))
    filling = in_order(x, fill="mean")
    with pytest.raises(DataError, match="trained without fill"):
        filling.load_state_dict(in_order(x).state_dict())
        filling.setup()


def test_validation_is_treated_like_training_whatever_its_type_or_column_order():
    def val(data, other, **options):
        return joined(in_order(data, val=other, **options).val_dataloader())

    whole, gap = np.array([[1, 2], [3, 6]]), np.array([[1, np.nan], [3, 6]])
    assert val(whole, gap, fill="mean").tolist() == [[1, 4], [3, 6]]
    assert val({"ids": whole}, {"ids": gap}, fill="mean")["ids"].tolist() == [[3, 6]]
    assert val(whole / 2, whole).dtype == np.float32
    frame = pd.DataFrame(whole, columns=["a", "b"])
    assert_array_equal(val({"t": frame}, {"t": frame[["b", "a"]]})["t"], whole)


@pytest.mark.gpu
@pytest.mark.parametrize("resident", [True, False])
@pytest.mark.parametrize("dtype", ["u1", "u2", "f2", "f8"])
def test_a_gpu_gets_the_same_values(dtype, resident, monkeypatch):
    monkeypatch.setattr("datamodules.loading.transfer.fits_on", lambda *_: resident)
    for options in ({}, {"normalize": "standard", "channels_first": True}):
        arguments = numbered(10, 3, 3, 2, dtype=dtype), np.arange(10) % 3
        (expected,) = in_order(*arguments, **options).train_dataloader()
        (batch,) = in_order(*arguments, device="cuda", **options).train_dataloader()
        torch.testing.assert_close(batch, tuple(tensor.cuda() for tensor in expected))
