import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from datamodules import DataError
from tests.arrays.reading import in_order, joined, numbered, read, saved

X, Y = numbered(6, 2), np.arange(6) % 2
FRAME = pd.DataFrame({"a": X[:, 0], "b": X[:, 1], "y": Y})
VALUES = [np.arange(6), np.arange(6) / 2, Y > 0, np.array(list("uvwxyz")), np.array([{}] * 6)]


def planted(place, name, values, folder):
    """The arguments of valid data that has one more thing in it."""
    archive = folder / "all.npz"
    np.savez(archive, x=X, y=Y, **{name: values})
    if place == "file":
        (folder / "shards").mkdir()
        saved(folder / "shards", "x_0", X)
        (folder / "shards" / f"{name}.csv").write_text("1,2\n")
    return {
        "column": {"data": FRAME.assign(**{name: values}), "labels": "y"},
        "val column": {"data": FRAME, "labels": "y", "val": FRAME.assign(**{name: values})},
        "index": {"data": FRAME.set_index(pd.Index(values, name=name)), "labels": "y"},
        "key": {"data": {"x": X, "y": Y, name: values}, "labels": "y"},
        "archive": {"data": archive, "labels": "y"},
        "member": {"data": f"{archive}:x", "labels": f"{archive}:y"},
        "field": {
            "data": np.rec.fromarrays([X[:, 0], Y, values.astype(str)], names=["x", "y", name]),
            "labels": "y",
        },
        "file": {"data": folder / "shards"},
    }[place]


@given(
    st.sampled_from(["column", "val column", "index", "key", "archive", "member", "field", "file"]),
    st.from_regex(r"zq[a-z]{3,8}", fullmatch=True),
    st.sampled_from(VALUES),
)
def test_an_unknown_field_is_named_and_ignore_leaves_it_out(tmp_path_factory, place, name, values):
    arguments = planted(place, name, values, tmp_path_factory.mktemp("planted"))
    try:
        said = in_order(**arguments).summary()
    except DataError as error:
        said = str(error)
    assert name in said
    if place != "file":
        data = in_order(**arguments, ignore=[name])
        assert f"Ignored as asked: {name!r}" in data.summary() and data.summary().count(name) == 1
        assert data.num_features == (1 if place == "field" else 2)


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("usage", ["train", "Test"] * 3),
        ("side", ["train", "Test"] * 3),
        ("train_mask", Y),
        ("sample_weight", X[:, 0]),
    ],
)
def test_a_column_that_says_how_to_use_the_rows_is_not_fed_to_the_model(name, values):
    frame = FRAME.assign(**{name: values})
    with pytest.raises(DataError, match=rf"'{name}' of data .*ignore=\['{name}'\]"):
        read(frame, "y")
    assert_array_equal(read(frame, "y", ignore=[name])[0], X)


def test_an_array_that_says_which_split_a_row_is_in_is_not_fed_to_the_model():
    with pytest.raises(DataError, match=r"'is_valid' of data says.*ignore=\['is_valid'\]"):
        read({"x": X, "is_valid": Y > 0})


def test_a_measurement_with_such_a_name_is_a_feature():
    frame = FRAME.assign(split=X[:, 0] / 7, weight=70, test_score=Y)
    with pytest.raises(DataError, match="'split' of data gives the split.*column_types"):
        read(frame, "y")
    assert read(frame, "y", column_types={"split": "number"})[0].shape == (6, 5)


def test_files_and_arrays_of_several_splits_are_not_joined(tmp_path):
    np.savez(tmp_path / "all.npz", x_train=X, y_train=Y, x_test=X, y_test=Y)
    with pytest.raises(DataError, match="arrays of several splits"):
        read(tmp_path / "all.npz", "y_train")
    paths = [saved(tmp_path, "x_train", X), saved(tmp_path, "x_test", X + 50)]
    with pytest.raises(DataError, match="x_test.npy as well as x_train.npy"):
        read(tmp_path / "*.npy")
    assert len(read(paths)) == 12


def test_an_empty_shard_is_named(tmp_path):
    shards = [saved(tmp_path, "x_0", X), saved(tmp_path, "x_1", X[:0])]
    assert "x_1.npy" in in_order(shards).summary()


def test_another_format_is_not_read_as_raw_numbers(tmp_path):
    torch.save(torch.zeros(100), tmp_path / "x.bin")
    with pytest.raises(DataError, match="torch.save"):
        read(tmp_path / "x.bin", shape=-1, dtype="uint8")


def test_a_feature_axis_that_could_be_either_end_is_an_error():
    cubes = numbered(4, 3, 3, 3)
    assert_array_equal(read(cubes), cubes)
    with pytest.raises(DataError, match="axis 1 or axis 3.*feature_axis"):
        read(cubes, normalize="standard")
    assert in_order(cubes, normalize="standard", feature_axis=3).scaler.center.shape == (1, 1, 3)
    assert "Feature axis: 3" in in_order(numbered(4, 8, 8, 3), channels_first=True).summary()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"shape": -1}, "shape describes raw files"),
        ({"out_dtype": {"z": "float16"}}, r"names \['z'\]"),
        ({"label_dtype": "int8"}, "label_out_dtype chooses"),
        ({"labels": None, "task": "regression"}, "task needs labels"),
        ({"labels": None, "classes": ["a"]}, "classes needs labels"),
        ({"labels": None, "label_out_dtype": "int32"}, "label_out_dtype needs labels"),
        ({"channels_first": True}, "channels_first"),
        ({"ignore": "y"}, r"'y', which is neither a file nor one of \['a', 'b'\]"),
        ({"time_column": "a"}, "time_column needs window"),
        ({"ignore": "c"}, "no such column"),
    ],
)
def test_an_argument_that_could_have_no_effect_is_refused(options, message):
    with pytest.raises(DataError, match=message):
        read(FRAME, **{"labels": "y", **options})


def test_a_checkpoint_remembers_what_was_ignored(tmp_path):
    np.savez(tmp_path / "all.npz", x=X, y=Y, id=np.arange(6))
    new = in_order(tmp_path / "all.npz")
    new.load_state_dict(in_order(tmp_path / "all.npz", "y", ignore="id").state_dict())
    assert_array_equal(joined(new.predict_dataloader())[0], X)
