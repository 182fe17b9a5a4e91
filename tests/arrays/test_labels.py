import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

from augment import Brightness, Flip, Normalize
from datamodules import DataError, MemmapDataModule
from tests.arrays.reading import in_order, joined, numbered, read, saved

X = numbered(6, 2)


@pytest.mark.parametrize(
    "classes",
    [[0, 1, 2], [-5, -1, 1], [3, 70, 10**12], ["a.b", "cat", "猫"]],
    ids=["numbers", "negative", "sparse", "text"],
)
def test_labels_are_numbered_by_their_place_in_classes(classes, tmp_path):
    numbers = np.array([2, 0, 1, 1, 0, 2])
    labels = np.array(classes)[numbers]
    shards = [saved(tmp_path, "y1", labels[:2].tolist()), saved(tmp_path, "y2", labels[2:])]
    for given in (labels, labels[:, None], labels.tolist(), pd.Series(labels), shards):
        data = in_order(X, given)
        assert (data.classes, data.num_outputs, data.task) == (classes, 3, "classification")
        assert_array_equal(joined(data.train_dataloader())[1], numbers, strict=True)


def test_the_task_follows_the_labels_type_and_the_summary_says_so():
    whole = np.array([1.0, 3, 1, 3, 3, 1])
    data = in_order(X, whole)
    assert_array_equal(joined(data.train_dataloader())[1], whole.astype("f4"), strict=True)
    assert "task=regression" in str(data.report) and "task='classification'" in str(data.report)
    assert in_order(X, whole, task="classification").classes == [1, 3]
    assert read(X, np.arange(6)[:, None], task="regression")[1].dtype == np.float32
    assert in_order(X, X).num_outputs == 2
    with pytest.raises(DataError, match="fractions such as 0.5"):
        read(X, whole / 2, task="classification")


def test_rows_of_labels_are_one_hot_or_multi_label_or_left_alone():
    one_hot = np.eye(3, dtype=int)[[0, 2, 1, 1, 0, 2]]
    assert read(X, one_hot)[1].tolist() == [0, 2, 1, 1, 0, 2]
    assert in_order(X, 1 - one_hot).multi_label
    assert_array_equal(read(X, 1 - one_hot)[1], (1 - one_hot).astype("f4"), strict=True)
    masks = numbered(6, 2, 2, dtype=np.uint8)
    assert_array_equal(read(X, masks)[1], masks.astype(np.int64), strict=True)
    with pytest.raises(DataError, match="would not change labels"):
        read(numbered(6, 3, 3), masks, augment=[Flip()])


def test_validation_uses_the_training_datas_classes():
    labels = list("abcabc")
    assert joined(in_order(X, labels, val=X[:2], val_labels=["c", "b"]).val_dataloader())[
        1
    ].tolist() == [2, 1]
    with pytest.raises(DataError, match="'d' is not among"):
        read(X, labels, val=X[:1], val_labels=["d"])
    with pytest.raises(DataError, match="val_labels"):
        read(X, labels, val=X)
    assert read(X, labels, classes=list("dcba"))[1].tolist() == [3, 2, 1] * 2


@pytest.mark.parametrize(
    "labels",
    [["a", None, "b ", "a", "", "b"], [1, None, 2, 1, np.nan, 2], [0.5, np.nan, 1, 2, np.inf, 3]],
)
def test_rows_without_a_label_are_left_out_and_named(labels):
    data = in_order(X, labels, task="classification" if labels[0] == 1 else None)
    assert_array_equal(joined(data.train_dataloader())[0], X[[0, 2, 3, 5]])
    assert [issue.item for issue in data.report.dropped] == ["train/1", "train/4"]
    assert data.num_classes in (0, 2)


def test_splits_are_stratified_and_balancing_evens_the_classes():
    labels = np.repeat(["common", "rare"], [900, 100])
    data = MemmapDataModule(numbered(1000, 1), labels, balance="oversample")
    assert np.bincount(joined(data.val_dataloader())[1]).tolist() == [90, 10]
    x, y = joined(data.train_dataloader())
    assert np.bincount(y).tolist() == [450, 450]
    assert_array_equal(y, x[:, 0] >= 900)


def test_a_group_stays_on_one_side():
    frame = pd.DataFrame({"row": np.arange(200), "patient": [f"p{i % 20}" for i in range(200)]})
    data = MemmapDataModule(frame, group_by="patient", val_split=0.3)
    train, val = (
        set(joined(d)[:, 0] % 20) for d in (data.train_dataloader(), data.val_dataloader())
    )
    assert (len(train), len(val), len(train | val)) == (14, 6, 20)


def test_a_time_series_holds_out_its_last_rows():
    x = numbered(100, 1)
    x[95] = np.nan
    data = MemmapDataModule(x, hold_out="tail", val_split=0.1)
    assert joined(data.val_dataloader())[:, 0].tolist() == [*range(89, 95), *range(96, 100)]
    assert joined(data.train_dataloader()).max() == 88


def test_collate_fn_gets_a_list_of_finished_samples():
    data = in_order(X, list("ababab"), normalize="minmax", collate_fn=list, num_workers=0)
    (samples,) = data.train_dataloader()
    assert [(x.tolist(), int(y)) for x, y in samples[::5]] == [([0, 0], 0), ([1, 1], 1)]


@pytest.mark.parametrize("dtype", ["f4", "u1", "i8"])
def test_mixup_blends_rows_and_labels_alike(dtype):
    labels = np.arange(33) % 3
    options = {"mixup": 1.0, "batch_size": 32}
    x, y = read(np.eye(3, dtype=dtype)[labels], labels, **options)
    assert_allclose(x, y, atol=1e-6)
    assert ((y > 0.01) & (y < 0.99)).any()
    x, y = read(labels[:, None].astype(dtype), labels * 2.0, **options)
    assert_allclose(x[:, 0] * 2, y, atol=1e-5)


@pytest.mark.parametrize(("shape", "width_axis"), [((3, 20, 20), 3), ((20, 20, 3), 2), ((9, 9), 2)])
def test_image_augmentations_find_the_images_in_any_layout(shape, width_axis):
    pixels = np.random.default_rng(0).integers(256, size=(8, *shape), dtype=np.uint8)
    flipped = read(pixels, normalize="standard", augment=[Flip(p=1)])
    assert_array_equal(flipped, np.flip(read(pixels, normalize="standard"), width_axis))
    assert read(pixels, augment=[Brightness()]).dtype == np.uint8
    flat = np.broadcast_to(np.arange(8, dtype=np.uint8) % 2, (*shape, 8))
    x, y = read(np.moveaxis(flat, -1, 0), np.arange(8) % 2, cutmix=1.0)
    assert_allclose(x.reshape(8, -1).mean(1), y[:, 1], atol=1e-6)


def test_channels_first_suits_a_convolution():
    pixels = numbered(4, 8, 8, 3)
    (batch,) = in_order(pixels, channels_first=True).train_dataloader()
    assert batch.is_contiguous() and batch.equal(torch.tensor(pixels).permute(0, 3, 1, 2))
    with pytest.raises(DataError, match="need rows that are images"):
        read(X, np.arange(6), cutmix=1.0)


def test_class_numbers_keep_their_values_when_one_is_missing():
    labels = [0, 1, 3, 3, 1, 0]
    data = in_order(X, labels, val=X[:2], val_labels=[2, 3])
    assert data.classes == [0, 1, 2, 3] and "no training sample: 2" in str(data.report)
    assert joined(data.train_dataloader())[1].tolist() == labels
    assert joined(data.val_dataloader())[1].tolist() == [2, 3]
    with pytest.raises(DataError, match="4 is not among"):
        read(X, labels, val=X[:1], val_labels=[4])
    assert "so 4 arrives as 1" in str(in_order(X, [0, 4] * 3).report)


@pytest.mark.parametrize("dtype", ["Int64", "boolean", "category", object])
def test_a_missing_label_does_not_turn_classes_into_regression(dtype):
    frame = pd.DataFrame({"x": X[:, 0], "y": pd.Series([0, 1, None, 1, 0, 1], dtype=object)})
    data = in_order(frame.astype({"y": dtype}), "y")
    assert data.task == "classification"
    assert joined(data.train_dataloader())[1].tolist() == [0, 1, 1, 0, 1]


def test_labels_of_another_kind_are_refused():
    with pytest.raises(DataError, match="val_labels holds.*all as numbers"):
        read(X, X[:, 0], val=X[:1], val_labels=["a"])
    with pytest.raises(DataError, match="can name only one"):
        read(pd.DataFrame(numbered(6, 3), columns=list("abc")), ["a", "b"])


def test_new_data_may_still_hold_the_array_that_a_checkpoint_had_as_labels(tmp_path):
    np.savez(tmp_path / "old.npz", x=X, price=X[:, 0])
    np.savez(tmp_path / "new.npz", x=X, price=np.full(6, np.nan))
    new = in_order(tmp_path / "new.npz")
    new.load_state_dict(in_order(tmp_path / "old.npz", "price").state_dict())
    assert_array_equal(joined(new.predict_dataloader())[0], X)


def test_rows_without_a_label_are_still_predicted():
    x = X.copy()
    x[5] = np.nan
    assert_array_equal(
        joined(in_order(x, ["a", None, "b", "a", "b", None]).predict_dataloader())[0], X[:5]
    )


def test_colour_changes_refuse_floats_that_they_would_clip():
    pixels = numbered(4, 8, 8, 3) % 256
    assert read(pixels / 255, augment=[Brightness()]).max() <= 1
    with pytest.raises(DataError, match="Brightness clips.*0 to 255"):
        read(pixels, augment=[Brightness()])


def test_training_is_not_normalised_apart_from_evaluation():
    with pytest.raises(DataError, match="normalize='standard'"):
        read(numbered(4, 3, 8, 8), augment=[Normalize([0.5] * 3, [0.2] * 3)])
