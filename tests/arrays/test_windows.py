import numpy as np
import pandas as pd
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from datamodules import DataError, MemmapDataModule
from datamodules.arrays import windows as windows_module
from tests.arrays.reading import in_order, joined, numbered, read, saved
from tests.training import ready


@pytest.fixture(params=["small", "large"])
def any_size(request, monkeypatch):
    """A large series is read in place, and a small one from a normalised copy."""
    if request.param == "large":
        monkeypatch.setattr(windows_module, "MOST_FINISHED_BYTES", 0)


def test_windows_of_an_array(tmp_path, any_size):
    series = numbered(9, 2)
    shards = [saved(tmp_path, f"x_{n}", some) for n, some in enumerate(np.split(series, 3))]
    for data in (series, series.astype(np.float64), np.asfortranarray(series), shards):
        x, y = read(data, window=3, horizon=2, stride=2)
        assert x.tolist() == [series[at : at + 3].tolist() for at in (0, 2, 4)]
        assert y.tolist() == [series[at + 3 : at + 5].tolist() for at in (0, 2, 4)]
    scaled = (series - series.mean(0)) / series.std(0)
    assert np.allclose(read(series, window=3, normalize="standard")[0][2], scaled[2:5])
    assert read(numbered(9), window=3)[0].shape == (6, 3, 1)


@settings(max_examples=30, deadline=None)
@given(
    lengths=st.lists(st.integers(1, 40), min_size=1, max_size=3),
    sizes=st.tuples(st.integers(1, 4), st.integers(1, 4), st.integers(1, 3)),
    lost=st.integers(0, 100),
    is_interleaved=st.booleans(),
    split=st.sampled_from([{"val_split": 0.3}, {"fold": 1, "num_folds": 3, "val_split": None}]),
)
def test_no_window_crosses_and_no_target_leaks(lengths, sizes, lost, is_interleaved, split):
    assume(max(lengths) > 34)
    window, horizon, stride = sizes
    steps = np.concatenate([1000 * n + np.arange(length) for n, length in enumerate(lengths)])
    steps = steps[np.argsort(steps % 1000, kind="stable")] if is_interleaved else steps
    values = np.where(steps == lost, np.nan, steps)
    options = {"window": window, "horizon": horizon, "stride": stride, **split}
    try:
        data = ready(in_order(values, group_by=steps // 1000, normalize="minmax", **options))
    except DataError as error:
        assume("No train samples" not in str(error))
        raise
    spans = {}
    for name in ("train", "val"):
        x, y = joined(getattr(data, f"{name}_dataloader")())
        spans[name] = np.hstack([data.scaler.inverse_transform(x).round(), y])[..., 0]
        assert (np.diff(spans[name]) == 1).all() and not (spans[name][:, 0] % 1000 % stride).any()
    assert not np.isin(spans["val"][:, window:], spans["train"]).any()
    assert data.scaler.center + data.scaler.scale == spans["train"].max()


@pytest.fixture
def sales():
    days = pd.date_range("2024-01-01", periods=20).repeat(2)
    columns = {"date": days, "shop": ["a", "b"] * 20, "sales": np.arange(40)}
    return pd.DataFrame(columns | {"weather": ["sun", "sun", "rain", "rain"] * 10})


def test_a_table_of_several_series(sales, tmp_path, any_size):
    sales.to_csv(tmp_path / "sales.csv", index=False)
    data = in_order(tmp_path / "sales.csv", "sales", group_by="shop", window=3, horizon=2)
    x, y = joined(data.train_dataloader())
    assert (x.shape, data.task, data.num_features, data.num_outputs) == (
        (32, 3, 4),
        "regression",
        12,
        2,
    )
    assert x[16].tolist() == [[1, 0, 1, 0], [3, 1, 0, 0], [5, 0, 1, 0]] and y[16].tolist() == [7, 9]

    latest = MemmapDataModule(sales[-6:])
    latest.load_state_dict(data.state_dict())
    latest.setup("predict")
    x, index = joined(latest.predict_dataloader())
    assert x[..., 0].tolist() == [[34, 36, 38], [35, 37, 39]]
    assert latest.items(index) == ["train/0", "train/1"]


def test_the_class_of_a_window_is_that_of_the_next_step(sales, any_size):
    data = in_order(sales, "weather", group_by="shop", window=3)
    x, y = joined(data.train_dataloader())
    assert x.shape == (34, 3, 1) and [data.classes[n] for n in y[:2]] == ["rain", "sun"]
    assert data.class_counts.tolist() == np.bincount(y).tolist()


def test_a_filled_value_is_an_input_but_never_a_target(any_size):
    x, y = read(np.array([0, 1, 2, np.nan, 4, 5]), window=2, fill=-1)
    assert x[..., 0].tolist() == [[0, 1], [2, -1], [-1, 4]] and y.ravel().tolist() == [2, 4, 5]


def test_rows_out_of_order_are_refused(sales):
    with pytest.raises(DataError, match="'date' goes back in time"):
        read(sales[::-1], "sales", group_by="shop", window=3)
    with pytest.raises(DataError, match="'date' repeats its dates.*group_by"):
        read(sales, "sales", window=3)


@pytest.mark.parametrize(
    "spelling",
    ["%Y-%m-%d", "%d.%m.%Y", "%m/%d/%Y", "%d/%m/%y %H:%M", "%Y%m%d", "%b %d, %Y", "%Y/%m/%d", "%s"],
)
def test_dates_are_checked_however_they_are_spelt(spelling, tmp_path):
    days = pd.date_range("2024-01-01", periods=70)
    dates = [int(day.timestamp()) if spelling == "%s" else day.strftime(spelling) for day in days]
    frame = pd.DataFrame({"opened": "2001-01-01", "date": dates, "sales": np.arange(70)})
    frame.loc[5, "date"] = None
    frame.drop(index=[20, 21]).to_csv(tmp_path / "gap.csv", index=False)
    x, y = read(tmp_path / "gap.csv", "sales", window=3)
    assert (np.diff(np.hstack([x[..., 0], y])) == 1).all() and len(x) == 17 + 45
    frame[::-1].to_csv(tmp_path / "reversed.csv", index=False)
    with pytest.raises(DataError, match="'date' goes back in time"):
        read(tmp_path / "reversed.csv", "sales", window=3)


@pytest.mark.parametrize("rhythm", ["B", "MS"])
def test_weekends_and_long_months_are_no_gaps(rhythm):
    dates = pd.date_range("2024-01-01", periods=30, freq=rhythm).strftime("%m/%d/%Y")
    x, _ = read(pd.DataFrame({"date": dates, "sales": np.arange(30)}), "sales", window=7)
    assert len(x) == 23


def test_a_counter_and_a_separate_clock_are_in_order():
    hours = pd.date_range("2024-01-01", periods=30, freq="h")
    counter = {"timestamp": 20240120 + np.arange(30)}
    clock = {"Date": hours.strftime("%d/%m/%Y"), "Time": hours.strftime("%H:%M:%S")}
    for columns in (counter, clock):
        assert len(read(pd.DataFrame(columns | {"v": np.arange(30)}), "v", window=3)[0]) == 27


def test_no_window_spans_a_repeated_date(sales):
    data = in_order(sales.iloc[[*range(11), *range(10, 40)]], "sales", group_by="shop", window=1)
    x, y = joined(data.train_dataloader())
    assert len(x) == 38 and (y - x[..., 0] == 2).all()
    assert "skips or repeats dates at 1 rows" in data.summary()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"horizon": 2}, "horizon needs window"),
        ({"window": 9}, "No window fits"),
        ({"window": 2, "hold_out": "random"}, "split by time"),
        ({"categorical": "codes"}, "categorical is for tables"),
    ],
)
def test_wrong_arguments_are_named(options, message):
    with pytest.raises(DataError, match=message):
        read(numbered(9, 2), **options)
