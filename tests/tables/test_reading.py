import gzip
import io

import datasets
import numpy as np
import pandas as pd
import pytest

from datamodules import DataError
from datamodules.readers import delimited
from datamodules.tables import inference
from tests.arrays.reading import in_order, joined, read
from tests.training import ready

CLEAN = "size,colour,weight,kind\n1.5,red,1200.25,a\n2,blue,3,b\n,red,4,a\n-0.25,blue,5,b\n"
X = [[1.5, 1200.25, 0, 1, 0], [2, 3, 1, 0, 0], [-0.25, 5, 1, 0, 0]]


def written(folder, text, name="table.csv"):
    (folder / name).write_bytes(text.encode())
    return folder / name


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(delimited, "BLOCK_BYTES", 64)
    monkeypatch.setattr(delimited, "SAMPLE_BYTES", 100)


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace("1.5", "１.５"),
        CLEAN.replace(",", " , "),
        CLEAN.replace(",", ";").replace(".", ",").replace("1200", "1.200"),
        CLEAN.replace("1200.25", '"1,200.25"').replace("-", "−"),
        "Stock report,,,\n,,,\n" + CLEAN.replace("\n,red", "\nN/A,red") + ",,,\n",
        "\ufeff" + CLEAN.replace("b\n,red", "b\n\ufeffsize,colour,weight,kind\n,red"),
        "```csv\n" + CLEAN + "```\n",
        CLEAN.replace("b\n,red", "b,\nsize,colour,weight,kind\n,red"),
    ],
)
def test_an_export_gives_the_batches_of_a_clean_file(tmp_path, text):
    x, y = read(written(tmp_path, text), "kind")
    assert (x.tolist(), y.tolist()) == (X, [0, 1, 1])


def test_every_form_of_a_table_gives_the_same_batches(tmp_path):
    frame = pd.read_csv(io.StringIO(CLEAN))
    frame.to_parquet(tmp_path / "table.parquet")
    (tmp_path / "table.csv.gz").write_bytes(gzip.compress(CLEAN.encode()))
    (tmp_path / "parts").mkdir()
    frame[:1].to_csv(tmp_path / "parts" / "2.csv", index=False)
    frame[1:][frame.columns[::-1]].to_csv(tmp_path / "parts" / "10.csv", index=False)
    dataset = datasets.Dataset.from_pandas(frame[::-1], preserve_index=False).select([3, 2, 1, 0])
    names = ("table.parquet", "table.csv.gz", "parts", "parts/*.csv")
    for data in (frame, dataset, *(tmp_path / name for name in names)):
        assert read(data, "kind")[0].tolist() == X


def test_a_dataset_dict_brings_its_splits_and_class_labels():
    kinds = datasets.ClassLabel(names=["b", "a"])
    features = datasets.Features({"size": datasets.Value("float32"), "sort": kinds, "y": kinds})
    rows = {"size": [1.5, 2.5, 3.5], "sort": [1, 0, 0], "y": [1, 0, -1]}
    dataset = datasets.Dataset.from_dict(rows, features)
    data = in_order(datasets.DatasetDict(train=dataset, validation=dataset), "y")
    x, y = joined(data.val_dataloader())
    assert (x.tolist(), y.tolist()) == ([[1.5, 0, 1, 0], [2.5, 1, 0, 0]], [1, 0])


def test_values_that_differ_only_in_case_are_named(tmp_path):
    summary = in_order(written(tmp_path, CLEAN + "1,Red,2,Ham\n1,red,3,ham\n"), "kind").summary()
    assert "'ham' and 'Ham' are separate" in summary and "'colour': 'red' and 'Red'" in summary


def test_a_folder_is_sorted_into_splits(tmp_path):
    for name in ("train.csv", "valid.csv", "test.csv"):
        written(tmp_path, CLEAN, name)
    assert in_order(tmp_path, "kind").report.counts == dict.fromkeys(("train", "val", "test"), 3)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN + "Total,,1212.25,\n", "last row .* says 'Total'"),
        (CLEAN.replace("kind\n", "kind\ncm,,kg,\n"), "line 2: .*'cm'.* units"),
        ("size;kind\n1.200;a\n3.400;b\n", "'size'.*'1.200'.*decimal="),
        ('size,kind\n"1,200",a\n"3,400",b\n', "'size'.*'1,200'.*decimal="),
        ("size,kind\n1,a\nS,b\n2,a\nM,b\n", "'size'.*numbers or categories.*column_types"),
        ("size,kind\n$1,a\n$2,b\n", "'size'.*unit"),
        (CLEAN + "1,red,2,a,more\n", "line 6: 5 cells"),
        (CLEAN + '1,"red,2,a\n', "line 6: a quoted cell"),
        ("size,kind\n", "table.csv is empty"),
    ],
)
def test_what_cannot_be_read_in_one_way_is_named(tmp_path, text, message):
    with pytest.raises(DataError, match=message):
        read(written(tmp_path, text), "kind")


def test_arguments_settle_a_tie(tmp_path):
    path = written(tmp_path, "size;fit\n1.200;1\n3.400;S\n5.000;2\n6.000;M\n")
    x = read(path, decimal=",", column_types={"fit": "category"})
    assert x[:2].tolist() == [[1200, 1, 0, 0, 0, 0], [3400, 0, 0, 0, 1, 0]]


@pytest.mark.parametrize("place", [0, 150])
def test_a_cell_that_is_no_number_is_named_and_follows_fill(tmp_path, small_blocks, place):
    sizes = [f"{n}.5" for n in range(200)]
    sizes[place] = "1O.5"
    path = written(tmp_path, "size,other\n" + "".join(f"{size},1\n" for size in sizes))
    for _ in ("cold", "warm"):
        data = in_order(path)
        assert f"'1O.5' in column 'size' of row {place} of {path}" in str(data.report)
        assert joined(data.train_dataloader()).shape == (199, 2)
    assert read(path, fill=-1)[place].tolist() == [-1, 1]


def test_numbers_below_a_long_run_of_words_do_not_become_text(tmp_path, small_blocks, monkeypatch):
    monkeypatch.setattr(inference, "SAMPLED_CELLS", 5)
    text = "size,other\n" + "pending,1\n" * 20 + "".join(f"{n},1\n" for n in range(100))
    with pytest.raises(DataError, match="'size'.*starts with words"):
        read(written(tmp_path, text))


def test_ids_dates_and_free_text_are_left_out_unless_asked(tmp_path):
    count = 30
    columns = {
        "customer_id": np.arange(count) % 3,
        "joined": pd.date_range("2020-01-01", periods=count),
        "token": [f"x{n}" for n in range(count)],
        "remark": [f"this is what was said on day {n}" for n in range(count)],
        "size": np.arange(count),
    }
    pd.DataFrame(columns).to_csv(tmp_path / "table.csv")
    data = in_order(tmp_path / "table.csv")
    assert data.feature_names == ["size"]
    lines = [line for line in data.summary().splitlines() if "not given" in line]
    assert all(repr(name) in "".join(lines) for name in [*columns][:-1])
    asked = in_order(tmp_path / "table.csv", column_types={"customer_id": "category"})
    assert asked.num_features == 5


def test_vectors_are_stacked(tmp_path):
    frame = pd.DataFrame({"a": [1, 2], "v": [np.array([3.0, 4]), np.array([5.0, 6])], "b": [7, 8]})
    frame.to_parquet(tmp_path / "table.parquet")
    for data in (frame, tmp_path / "table.parquet"):
        assert read(data).tolist() == [[1, 3, 4, 7], [2, 5, 6, 8]]
    with pytest.raises(DataError, match="'v' of val needs vectors of 2"):
        read(frame, val=frame.assign(v=[[1.0], [2.0]]))


def test_a_changed_file_is_converted_again(tmp_path):
    data = ready(in_order(written(tmp_path, CLEAN), "kind"))
    written(tmp_path, CLEAN.replace("1.5", "17.5"))
    assert joined(ready(data).train_dataloader())[0][0, 0] == 17.5


def test_a_decimal_comma_far_below_whole_numbers_is_understood(tmp_path, small_blocks, monkeypatch):
    monkeypatch.setattr(delimited, "_TAIL_BYTES", 32)
    text = "size,other\n" + "".join(f"{n},1\n" for n in range(100)) + '"1,5",1\n"1,250",1\n'
    assert read(written(tmp_path, text))[-2:, 0].tolist() == [1.5, 1.25]


def test_ids_are_found_in_any_block(tmp_path, small_blocks, monkeypatch):
    monkeypatch.setattr(delimited, "_TAIL_BYTES", 32)
    path = written(tmp_path, "id,size\n" + "".join(f"é{n},{n}\n" for n in range(100)))
    for _ in ("cold", "warm"):
        assert in_order(path).keys_of([99, 0, 50]).to_pydict() == {"id": ["é99", "é0", "é50"]}
