"""Names and arguments decide what a column is for, and its own cells decide its type."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from datamodules import DataError, MemmapDataModule
from datamodules.tables import store
from tests.arrays.reading import in_order, joined, read
from tests.tables.test_reading import written
from tests.training import ready

COUNT = 60
ROW = np.arange(COUNT)
SIZES = np.random.default_rng(0).random(COUNT).round(6)


def saved(folder, columns, name="table.csv"):
    pd.DataFrame(columns).to_csv(folder / name, index=False)
    return folder / name


def rows_of(data, split):
    return data.parts[split].rows.array()


def test_one_columns_decimal_comma_does_not_change_anothers_point(tmp_path):
    path = written(tmp_path, 'a,b\n"1,2",1.250\n"3,4",2.500\n')
    assert np.allclose(read(path), [[1.2, 1.25], [3.4, 2.5]])
    with pytest.raises(DataError, match="'b'.*'1.250'.*decimal="):
        read(written(tmp_path, "a;b\n1,2;1.250\n3,4;2.500\n"))


def test_a_new_format_version_converts_the_table_again(tmp_path, monkeypatch):
    def folder():
        return ready(in_order(path)).parts["train"].data.arrays.table.arrays.folder

    path = saved(tmp_path, {"size": SIZES})
    before = folder()
    assert folder() == before
    monkeypatch.setattr(store, "FORMAT_VERSION", store.FORMAT_VERSION + 1)
    assert folder() != before


def test_large_numbers_and_ids_that_repeat_are_features(tmp_path):
    columns = {"Id": ROW, "sale_id": ROW, "price": 150_000_000 + 12_000_000 * ROW}
    path = saved(tmp_path, columns | {"store_id": ROW % 3})
    with pytest.raises(DataError, match="'sale_id'.*column_types={'sale_id': 'id'}"):
        read(path)
    data = in_order(path, column_types={"sale_id": "id"})
    assert data.feature_names == ["price", "store_id"]
    assert data.keys_of([7]).to_pydict() == {"Id": ["7"], "sale_id": ["7"]}


def test_long_whole_numbers_are_not_merged_into_one_class(tmp_path):
    path = saved(tmp_path, {"size": SIZES, "y": 2**60 + ROW % 2})
    with pytest.raises(DataError, match="too many digits.*column_types"):
        read(path, "y")
    assert read(path, "y", column_types={"y": "category"})[1].tolist() == (ROW % 2).tolist()


def test_several_columns_of_dates_need_time_column():
    frame = pd.DataFrame({"level": ROW, "seen": HOURS, "paid": HOURS[::-1]})
    with pytest.raises(DataError, match="several columns of dates.*time_column"):
        read(frame, "level", window=2)
    assert len(read(frame, "level", window=2, time_column="seen")[0]) == COUNT - 2


@pytest.mark.parametrize("count", [4, 12_000])
def test_a_word_among_a_few_numbers_costs_no_row(tmp_path, count):
    cells = np.array(list("012"), object)[np.arange(count) % 3]
    cells[-1 - count // 4000 :] = "3+"
    path = saved(tmp_path, {"children": cells, "size": np.arange(count)})
    with pytest.raises(DataError, match=r"'children'.*'3\+'.*column_types"):
        read(path)
    assert len(read(path, column_types={"children": "category"})) == count


def test_a_header_of_years_needs_column_names(tmp_path):
    path = written(tmp_path, "2000,2005,2010\n1,5,3\n4,2,6\n")
    with pytest.raises(DataError, match="header or a sample.*column_names"):
        read(path)
    assert read(path, column_names=["2000", "2005", "2010"]).tolist() == [[1, 5, 3], [4, 2, 6]]
    assert read(path, "2010", task="regression")[0].tolist() == [[1, 5], [4, 2]]


@pytest.mark.parametrize("rows", [["39,clerk", "50,cook", "38,clerk"], ["x,s", "x,t", "b,s"]])
def test_a_first_row_of_words_and_whole_numbers_is_not_lost(tmp_path, rows):
    path = written(tmp_path, "\n".join(rows))
    with pytest.raises(DataError, match="column_names"):
        read(path)
    assert len(read(path, column_names=["a", "b"])) == 3


def test_a_first_row_with_decimals_is_a_sample(tmp_path):
    x, y = read(written(tmp_path, "1.5,2,a\n2.5,3,b\n"), "column 3")
    assert (x.tolist(), y.tolist()) == ([[1.5, 2], [2.5, 3]], [0, 1])


def test_a_header_of_wavelengths_is_not_taken_for_a_sample(tmp_path):
    names = [f"{400.5 + at}" for at in range(12)]
    path = saved(tmp_path, dict.fromkeys(names, SIZES))
    with pytest.raises(DataError, match="header or a sample.*column_names"):
        read(path)
    assert np.allclose(read(path, column_names=names), SIZES[:, None])


def test_hive_partitions_are_columns(tmp_path):
    frame = pd.DataFrame({"size": [1.0, 2, 3], "region": ["north", "north", "south"]})
    frame.to_parquet(tmp_path / "parts", partition_cols=["region"])
    assert read(tmp_path / "parts").tolist() == read(pd.read_parquet(tmp_path / "parts")).tolist()
    assert read(tmp_path / "parts", "region")[1].tolist() == [0, 0, 1]


def test_a_frame_of_numbers_gives_the_batches_of_its_file(tmp_path):
    frame = pd.DataFrame({"id": ROW, "count": ROW % 7, "member": ROW % 2 == 0, "y": ROW % 3})
    frame.to_json(tmp_path / "table.jsonl", orient="records", lines=True)
    expected = read(saved(tmp_path, frame), "y")
    for data in (frame, pa.Table.from_pandas(frame), tmp_path / "table.jsonl"):
        np.testing.assert_equal(read(data, "y"), expected)


def test_the_empty_cells_of_a_single_column_are_missing_values(tmp_path):
    path = written(tmp_path, "level\n1\n2\n\n4\n5\n\n")
    assert read(path, fill=-1)[:, 0].tolist() == [1, 2, -1, 4, 5]
    assert np.hstack(read(path, window=1))[..., 0].tolist() == [[1, 2], [4, 5]]


def test_a_code_for_missing_values_is_flagged(tmp_path):
    path = saved(tmp_path, {"level": np.where(ROW == 9, -9999, SIZES)})
    assert "missing_values=[-9999]" in in_order(path).summary()
    data = in_order(path, missing_values=[-9999], fill=0.5)
    assert joined(data.train_dataloader())[9] == 0.5 and not data.report.flagged
    assert data.scaler.transform({"level": -9999}) == 0.5


def test_a_code_for_missing_values_is_found_in_float32():
    frame = pd.DataFrame({"level": np.array([1, -999.9, 2], np.float32)})
    assert read(frame, missing_values=[-999.9]).tolist() == [[1], [2]]


def test_a_number_called_time_orders_a_series_and_stays_a_feature():
    frame = pd.DataFrame({"level": SIZES, "time": ROW})
    assert read(frame, "level", window=2)[0].shape == (COUNT - 2, 2, 2)
    with pytest.raises(DataError, match="'time' goes back in time"):
        read(frame[::-1], "level", window=2)


HOURS = pd.date_range("2023-12-31", periods=COUNT, freq="h")
TIMES = {
    "index": lambda frame: frame.set_index(HOURS),
    "parts": lambda frame: frame.assign(
        year=HOURS.year, month=HOURS.month, day=HOURS.day, hour=HOURS.hour
    ),
    "clock": lambda frame: frame.assign(
        Date=HOURS.strftime("%d/%m/%Y"), Time=HOURS.strftime("%H.%M.%S")
    ),
}


@pytest.mark.parametrize("with_times", TIMES.values(), ids=TIMES)
def test_the_order_of_a_series_is_checked_however_it_is_dated(with_times):
    frame = with_times(pd.DataFrame({"level": ROW}))
    x, y = read(frame.iloc[ROW != 30], "level", window=2)
    assert len(x) == COUNT - 5 and (y[:, 0] - x[:, 0, 0] == 2).all()
    with pytest.raises(DataError, match="goes back in time"):
        read(frame[::-1], "level", window=2)
    assert len(read(frame[::-1], "level", window=2, time_column=[])[0]) == COUNT - 2


def test_time_column_lists_columns_of_any_names():
    frame = pd.DataFrame({"level": ROW, "yr": 2000 + ROW // 12, "mo": ROW % 12 + 1})
    assert len(read(frame, "level", window=2, time_column=["yr", "mo"])[0]) == COUNT - 2
    with pytest.raises(DataError, match="'yr', 'mo' goes back in time"):
        read(frame[::-1], "level", window=2, time_column=["yr", "mo"])


@pytest.mark.parametrize("as_file", [False, True])
def test_a_column_gives_the_splits(tmp_path, as_file):
    splits = np.array(["train", "Valid", "test"])[np.maximum(ROW % 5 - 2, 0)]
    frame = pd.DataFrame(
        {"row": ROW, "split": splits, "y": np.where(splits == "test", "", ROW % 2)}
    )
    renamed = frame.rename(columns={"split": "side"})
    for table, options in ((frame, {}), (renamed, {"split_column": "side"})):
        data = MemmapDataModule(saved(tmp_path, table) if as_file else table, "y", **options)
        assert data.feature_names == ["row"]
        assert sorted(joined(data.train_dataloader())[0][:, 0]) == ROW[ROW % 5 < 3].tolist()
        assert joined(data.val_dataloader())[0][:, 0].tolist() == ROW[3::5].tolist()
        assert joined(data.predict_dataloader())[0][:, 0].tolist() == ROW[4::5].tolist()


def test_a_column_that_holds_out_every_row_is_an_error():
    with pytest.raises(DataError, match="holds out every row"):
        read(pd.DataFrame({"size": SIZES, "split": ["val", "test"] * 30}))


def test_the_bins_of_pandas_are_categories():
    x = read(pd.DataFrame({"band": pd.cut([1, 7, 2], [0, 5, 9])}))
    assert x.tolist() == [[1, 0, 0], [0, 1, 0], [1, 0, 0]]


def test_columns_give_groups_and_folds(tmp_path):
    columns = {"size": SIZES, "site": ROW % 4, "bed": ROW % 5, "part": ROW % 3}
    data = ready(MemmapDataModule(saved(tmp_path, columns), group_by=["site", "bed"]))
    assert data.feature_names == ["size", "part"] and len(rows_of(data, "val")) == 6
    assert not set(rows_of(data, "val") % 20) & set(rows_of(data, "train") % 20)
    data = ready(MemmapDataModule(saved(tmp_path, columns), fold_column="part", fold=2))
    assert rows_of(data, "val").tolist() == ROW[2::3].tolist()
    data = ready(MemmapDataModule(saved(tmp_path, {"size": SIZES, "Patient ID": ROW % 20})))
    assert data.feature_names == ["size"] and len(set(rows_of(data, "val") % 20)) == 2


def test_a_feature_may_have_the_name_of_a_role():
    frame = pd.DataFrame({"usage": SIZES, "phase": ["I", "II"] * 30, "group": ["a", "b", "c"] * 20})
    with pytest.raises(DataError, match="'group' has the name of a group.*column_types"):
        ready(MemmapDataModule(frame))
    val = frame.assign(subset="val")
    data = ready(MemmapDataModule(frame, val=val, column_types={"group": "category"}))
    assert data.num_features == 1 + 3 + 4


def test_each_predicted_window_has_its_series_and_time():
    frame = pd.DataFrame({"date": ["2024-01-01"] * 2 + ["2024-01-02"] * 2 + ["2024-01-03"] * 2})
    frame = frame.assign(shop=["a", "b"] * 3, sales=range(6))
    data = in_order(frame, "sales", group_by="shop", window=2)
    keys = data.keys_of(joined(data.predict_dataloader())[1]).to_pydict()
    assert keys == {"shop": list("aabb"), "date": ["2024-01-02", "2024-01-03"] * 2}
