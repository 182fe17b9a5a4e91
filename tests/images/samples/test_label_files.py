import json

import pytest
import torch

from datamodules import DataError
from tests.images.photos import labels_in, names_in, plain, put, reported, write

EXPECTED = {"img/001.jpg": "cat", "img/002.jpg": "big dog", "img/é.png": "cat"}
RECORDS = [{"file_name": name, "label": label} for name, label in EXPECTED.items()]


@pytest.fixture
def load(tmp_path):
    write(tmp_path, *EXPECTED)

    def with_labels(text, name="labels.csv", **options):
        put(tmp_path / name, text if isinstance(text, str) else json.dumps(text))
        return plain(tmp_path, name, **options)

    return with_labels


def rows(*labels, header="id,label"):
    return "\n".join([header, *map(",".join, zip(EXPECTED, labels, strict=True))])


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.csv", "id,label\n001,cat\n002,big dog\né,cat\n"),
        ("a.csv", "\ufeffPets\n\nImage ID; Class\n1; cat\n2.0; big dog \ne\u0301; cat\n"),
        ("a.csv", "path,label\nimg\\001.jpg,cat\n.\\img\\002.JPG,big dog\nD:\\x\\img\\é.png,cat\n"),
        ("a.csv", "001.jpg,cat\n002.jpg,big dog\né.png,cat\n"),
        ("a.csv", ",pet,file\n0,cat,001.jpg\n1,big dog,002.jpg\n2,cat,é.png\n"),
        ("a.csv", "id,file,age,label\n2,001.jpg,3,cat\n1,002.jpg,4,big dog\n3,é.png,5,cat\n"),
        ("a.csv", "image,cat,big dog\n001,1.0,0.0\n002,0.0,1.0\né,1.0,0.0\n"),
        ("a.tsv", "file\tlabel\n001.jpg\tcat\n002.jpg\tbig dog\né.png\tcat\n001.jpg\tcat\n"),
        ("a.json", RECORDS),
        ("a.json", EXPECTED),
        ("a.json", {"version": 1, "labels": list(EXPECTED.items())}),
        ("a.json", {name: {"label": label} for name, label in EXPECTED.items()}),
        (
            "a.json",
            {"file": dict(enumerate(EXPECTED)), "label": dict(enumerate(EXPECTED.values()))},
        ),
        ("a.jsonl", "\ufeff" + "\r\n\r\n".join(map(json.dumps, RECORDS))),
    ],
)
def test_a_label_file_reads_the_same_however_it_was_written(load, name, text):
    dm = load(text, name)
    assert labels_in(dm) == EXPECTED
    assert not dm.report.dropped


def test_class_names_keep_their_spelling_and_look_alikes_are_named(load):
    dm = load(rows("Cardigan", "cardigan", "Cardigan"))
    assert dm.classes == ["Cardigan", "cardigan"]
    assert "'cardigan' and 'Cardigan' are separate classes" in dm.summary()


def test_a_total_row_leaves_one_hot_columns_single_label(load):
    dm = load(rows("1,0", "0,1", ",", header="id,a,b") + "\nTotal,17,4")
    assert labels_in(dm) == {"img/001.jpg": "a", "img/002.jpg": "b"}
    assert reported(dm) == {"Total": "missing", "img/é.png": "unlabelled"}


def test_numbers_are_classes_in_their_own_order(load):
    assert load(rows("10", "2", "1.0")).classes == ["1", "2", "10"]


def test_one_hot_columns_keep_their_order(load):
    assert load(rows("1,0,0", "0,1,0", "1,0,0", header="id,z,y2,x")).classes == ["z", "y2", "x"]


@pytest.mark.parametrize(
    ("text", "options"),
    [
        (rows("1,1", "0,1", "0,0", header="id,a,b"), {}),
        (rows("1,1,7", "-1,1,8", "-1,-1,9", header="id,a,b,age"), {"label_column": ["a", "b"]}),
        (rows("a b", "b", "", header="id,tags"), {"label_separator": " "}),
        (rows("b|a", "b", ""), {"label_separator": "|"}),
        (rows("a+b", "b", ""), {"label_separator": "+"}),
        (rows("\"['a', 'b']\"", "['b']", "[]"), {}),
        (rows("['a' 'b']", "['b']", "[]"), {}),
        (dict(zip(EXPECTED, (["a", "b"], ["b"], []), strict=True)), {"name": "a.json"}),
    ],
)
def test_multi_label_data_gives_rows_of_zeros_and_ones(load, text, options):
    dm = load(text, **options)
    assert dm.multi_label
    assert list(labels_in(dm).values()) == [{"a", "b"}, {"b"}, set()]
    assert next(iter(dm.train_dataloader()))[1].dtype == torch.float32


@pytest.mark.parametrize(
    ("header", "cells", "mark"),
    [
        ("label", ("a", "a|b", "c"), "|"),
        ("tags", ("a", "a b", "c"), " "),
        ("y", ("a", "a;b", "b"), ";"),
    ],
)
def test_a_label_that_may_be_one_class_or_two_is_not_guessed(load, header, cells, mark):
    text = rows(*cells, header=f"id,{header}")
    with pytest.raises(DataError, match="may be one class or several"):
        load(text).prepare_data()
    assert load(text, label_separator="").classes == sorted(cells)
    assert labels_in(load(text, label_separator=mark))["img/002.jpg"] == {"a", "b"}


@pytest.mark.parametrize("name", ["a.csv", "a.json"])
@pytest.mark.parametrize("vector", [[0, 1], [1.0, 0.0, 0.0], [0.25, 0.75]])
def test_vectors_in_a_cell_are_not_read_as_lists_of_classes(load, name, vector):
    text = rows(*[f'"{vector}"'] * 3) if name == "a.csv" else dict.fromkeys(EXPECTED, vector)
    with pytest.raises(DataError, match="Give each class a column"):
        load(text, name).prepare_data()


def test_probabilities_are_refused_even_if_some_have_exponents(load):
    with pytest.raises(DataError, match="Give each class a column"):
        load(rows('"[0.25, 0.75]"', '"[1e-05, 0.99999]"', '"[0.5, 0.5]"')).prepare_data()


def test_the_image_column_may_be_an_extra_too(load):
    dm = load("id,label\n1,cat\n2,dog\n", extras=["id"])
    assert next(iter(dm.train_dataloader()))[2]["id"].tolist() == [1, 2]


def test_rows_with_no_file_and_files_with_no_row_are_reported(load):
    dm = load("id,label\n001,cat\n002,dog\n003,dog\n")
    assert reported(dm) == {"003": "missing", "img/é.png": "unlabelled"}


def test_an_image_that_is_given_two_classes_is_dropped(load):
    assert reported(load(rows("a", "b", "c") + "\n001,b")) == {"img/001.jpg": "conflict"}


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        (rows("a,1", "b,2", "a,3", header="id,pet,age"), {}, "'pet', 'age'.*label_column="),
        (rows("a", "b", "a"), {"label_column": "kind"}, r"label_column='kind'.*'label'"),
        ("id,label\nx,a\ny,b\n", {}, "No cell in column 'id' .* 'x'"),
        ("id,label\n001,a\nx,a\ny,b\n", {}, "2 of them as missing"),
        ("id\n001\n002\n", {}, "no column of labels"),
        (rows("1,0", "0,1", "?,0", header="id,a,b"), {"label_column": ["a", "b"]}, r"holds '\?'"),
        ("id,label\n", {}, "no rows"),
        (rows(",", ",", ",", header="id,label,x"), {}, "None of the train images has a label"),
        ('{"id": "001", "label": "a"}\n{"id": ', {"name": "a.jsonl"}, "line 2 is not valid JSON"),
        ("PK", {"name": "a.xlsx"}, "must be a CSV"),
    ],
)
def test_a_label_file_that_cannot_be_used_says_why(load, text, options, message):
    with pytest.raises(DataError, match=message):
        load(text, **options).prepare_data()


def test_an_id_that_fits_two_files_is_refused(tmp_path, load):
    write(tmp_path, "more/001.jpg")
    with pytest.raises(DataError, match=r"may mean any of 'img/001\.jpg', 'more/001\.jpg'"):
        load("id,label\n001,a\n002,b\n").prepare_data()


def test_a_competition_layout_trains_on_train_and_predicts_test(tmp_path):
    write(tmp_path, "train/1.jpg", "train/2.jpg", "test/1.jpg", "test/2.jpg")
    dm = plain(tmp_path, put(tmp_path / "train.csv", "id,label\n1,a\n2,b\n"))
    assert labels_in(dm) == {"train/1.jpg": "a", "train/2.jpg": "b"}
    assert names_in(dm, "predict") == ["test/1.jpg", "test/2.jpg"]


def test_splits_come_from_a_column_or_from_a_file_each(tmp_path, load):
    by_column = load(rows("a,train", "b,Train", "b,valid", header="id,label,split"))
    put(tmp_path / "t.csv", "id,label\n001,a\n002,b\n")
    put(tmp_path / "v.csv", "ID;Label\né;b\n")
    for dm in (by_column, plain(tmp_path, {"train": "t.csv", "val": "v.csv"})):
        assert names_in(dm) == ["img/001.jpg", "img/002.jpg"]
        assert next(iter(dm.val_dataloader()))[1].tolist() == [1]


@pytest.mark.parametrize("labels", ["train.csv", {"train": "train.csv"}])
def test_the_row_of_a_missing_image_never_labels_its_namesake_in_the_test_set(tmp_path, labels):
    write(tmp_path, "train/1.png", "train/2.png", "test/1.png", "test/2.png", "test/3.png")
    put(tmp_path / "train.csv", "id,label\n1,cat\n2,dog\n3,cat\n")
    dm = plain(tmp_path, labels)
    assert dm.report.counts == {"train": 2, "predict": 3}
    assert reported(dm) == {"3": "missing"}


def test_validation_rows_mean_the_training_folder_where_test_ids_repeat(tmp_path):
    write(tmp_path, *(f"{split}/{n}.png" for split in ("train", "test") for n in (1, 2)))
    put(tmp_path / "train.csv", "id,label,split\n1,cat,train\n2,cat,val\n")
    assert names_in(plain(tmp_path, "train.csv", classes=["cat"]), "val") == ["train/2.png"]


def test_a_one_hot_column_may_bear_the_name_of_a_label_column(load):
    dm = load("id,x,y,z\n001,1,0,0\n002,0,1,0\né,0,0,1\n")
    assert list(labels_in(dm).values()) == ["x", "y", "z"]


def test_a_first_row_whose_file_is_missing_is_not_taken_for_a_header(load):
    dm = load("gone.jpg,cat\n" + "".join(f"{name},{label}\n" for name, label in EXPECTED.items()))
    assert labels_in(dm) == EXPECTED and reported(dm) == {"gone.jpg": "missing"}


def test_row_numbers_that_pandas_saved_twice_are_no_label(load):
    rows = (f"{n},{n},{name},{label}\n" for n, (name, label) in enumerate(EXPECTED.items()))
    assert labels_in(load(",Unnamed: 0,file,pet\n" + "".join(rows))) == EXPECTED


def test_lists_of_files_by_class_are_not_read_as_columns(load):
    by_class = {"cat": list(EXPECTED), "dog": ["4.jpg", "5.jpg", "6.jpg"]}
    with pytest.raises(DataError, match="labels.json"):
        load(by_class, "labels.json").prepare_data()
