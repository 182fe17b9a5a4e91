"""Values, soft labels, extras, given folds and tails, from each source of labels."""

import csv
import math

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

from datamodules import DataError
from tests.images.photos import encoded, labels_in, names_in, picture, plain, put, reported, write

NAMES = [f"{number}.png" for number in range(12)]


@pytest.fixture
def root(tmp_path):
    return write(tmp_path / "images", *NAMES)


def table(**columns):
    return pd.DataFrame({"image": NAMES, **columns})


def targets_in(dm, split="train"):
    ((_, y, *_),) = getattr(dm, f"{split}_dataloader")()
    assert y.dtype == torch.float32
    return dict(zip(names_in(dm, split), y.tolist(), strict=True))


@pytest.mark.parametrize("form", ["frame", "index", "csv", "parquet", "german"])
def test_values_reach_their_images_from_any_table(root, tmp_path, form):
    labels = frame = table(angle=np.arange(12) / 4)[::-1]
    if form == "index":
        labels = frame.set_index("image")["angle"]
    elif form == "parquet":
        frame.to_parquet(labels := tmp_path / "labels.parquet")
    elif form != "frame":
        marks = {"sep": ";", "decimal": ","} if form == "german" else {}
        frame.to_csv(labels := tmp_path / "labels.csv", **marks)
    dm = plain(root, labels, task="regression")
    assert targets_in(dm) == {name: number / 4 for number, name in enumerate(NAMES)}
    assert (dm.task, dm.target_names, dm.num_outputs, dm.classes) == (
        "regression",
        ["angle"],
        1,
        [],
    )


def test_several_columns_must_be_named_and_keep_that_order(root):
    labels = table(a=np.arange(12.0), b=-np.arange(12.0))
    with pytest.raises(DataError, match="label_column="):
        plain(root, labels, task="regression").setup()
    dm = plain(root, labels, task="regression", label_column=["b", "a"])
    assert targets_in(dm)["3.png"] == [-3, 3]


def test_the_files_of_two_splits_may_order_their_values_differently(root):
    labels = {"train": table(a=[0.25] * 12, b=[0.75] * 12)[:8]}
    labels["val"] = labels["train"][["image", "b", "a"]][:4].assign(image=NAMES[8:])
    dm = plain(root, labels, task="classification")
    assert targets_in(dm, "val")["8.png"] == targets_in(dm)["0.png"] == [0.25, 0.75]


def test_an_extra_may_be_true_or_false(root):
    dm = plain(root, table(label=[*"ab"] * 6, smokes=[True] + [False] * 11), extras=["smokes"])
    assert next(iter(dm.train_dataloader()))[2]["smokes"].tolist() == [1] + [0] * 11


def test_a_missing_target_is_reported_and_text_is_refused(root):
    labels = pd.concat([table(y=[None, "inf", *range(10)]), table(y=[7] * 12)[2:3]])
    dm = plain(root, labels, task="regression")
    expected = {"0.png": "missing target", "1.png": "missing target", "2.png": "conflict"}
    assert reported(dm) == expected
    assert len(targets_in(dm)) == 9
    with pytest.raises(DataError, match="'y' of the table .*'3 kg'"):
        plain(root, table(y=["3 kg", *range(11)]), task="regression").setup()


@pytest.mark.parametrize("mixing", ["mixup", "cutmix"])
def test_values_are_mixed_as_the_pixels_are_and_extras_are_not(tmp_path, mixing):
    for number, name in enumerate(NAMES):
        put(tmp_path / name, Image.new("RGB", (8, 8), (20 * number,) * 3))
    labels = table(y=20.0 * np.arange(12), dose=np.arange(12))
    dm = plain(tmp_path, labels, task="regression", extras=["dose", "index"], **{mixing: 4.0})
    ((x, y, extras),) = dm.train_dataloader()
    assert torch.allclose(x.float().mean((1, 2, 3)), y, atol=1)
    assert not torch.equal(y, 20.0 * extras["dose"])
    assert dm.items(extras["index"]) == [str(tmp_path / NAMES[n]) for n in extras["dose"]]


def test_soft_labels(root):
    shares = np.linspace(0.05, 0.95, 12)
    dm = plain(root, table(cat=shares, dog=1 - shares), task="classification", mixup=1.0)
    assert (dm.classes, dm.multi_label, dm.class_counts.tolist()) == (["cat", "dog"], False, [6, 6])
    assert np.allclose(np.sum(list(targets_in(dm).values()), 1), 1)
    dm = plain(root, table(cat=shares, dog=shares), task="classification")
    assert dm.multi_label
    assert np.allclose(targets_in(dm)["0.png"], [0.05, 0.05])


def test_extras_keep_their_meaning_in_prediction(root):
    labels = table(label=["a", "b"] * 6, site=["x", "y", "z"] * 4, age=[math.nan, *range(11)])
    dm = plain(root, labels, extras=["site", "age"])
    assert dm.extra_classes == {"site": ["x", "y", "z"]}
    assert reported(dm, "noted") == {"0.png": "missing extra"}
    assert "Unused" not in dm.summary()
    later = plain(root, table(site=["z"] * 12, age=[1] * 12), extras=["site", "age"])
    later.load_state_dict(dm.state_dict())
    later.setup("predict")
    ((_, _, extras),) = later.predict_dataloader()
    assert (extras["site"].tolist(), extras["age"].dtype) == ([2] * 12, torch.float32)
    with pytest.raises(DataError, match="extras='dose'"):
        plain(root, labels, extras=["dose"]).setup()


def test_a_column_gives_the_folds_and_the_held_out_one_is_predicted(root):
    labels = table(kind=["a", "b"] * 6, part=[-1, 1, 2] * 4)
    dm = plain(root, labels, fold_column="part", fold=2, predict_split="val")
    dm.setup("predict")
    assert set(names_in(dm, "predict")) == set(names_in(dm, "val")) == set(NAMES[2::3])
    assert len(names_in(dm)) == 8
    for options in ({"fold": 0}, {"fold": 1, "num_folds": 5}, {}):
        with pytest.raises(DataError, match="fold"):
            plain(root, labels, fold_column="part", **options).setup()


def test_labels_in_names_and_numbered_folders(tmp_path):
    root = write(tmp_path / "named", "cat_1.5.png", "dog_2.png", "dog_3.png", "stray.png")
    dm = plain(root, label_pattern=r"^(\w+?)_")
    assert labels_in(dm) == {"cat_1.5.png": "cat", "dog_2.png": "dog", "dog_3.png": "dog"}
    assert reported(dm) == {"stray.png": "unlabelled"}
    pattern = r"(?P<pet>\w+)_(?P<kg>.+)\.png"
    dm = plain(root, label_pattern=pattern, task="regression", extras=["pet"])
    assert list(targets_in(dm).values()) == [1.5, 2, 3]
    dm = plain(write(tmp_path / "ages", "7/a.png", "30/b.png"), task="regression")
    assert targets_in(dm) == {"7/a.png": 7, "30/b.png": 30}


def test_several_roots_are_one_data_set(tmp_path):
    old, new = write(tmp_path / "old", "a/1.png", "b/2.png"), write(tmp_path / "new", "b/2.png")
    write(new, "c/3.png")
    dm = plain([old, new])
    assert list(labels_in(dm).values()) == ["a", "b", "c"]
    assert reported(dm) == {str(new / "b/2.png"): "duplicate"}


def test_values_in_a_data_set():
    datasets = pytest.importorskip("datasets")
    images = [encoded(picture(number)) for number in range(3)]
    data = datasets.Dataset.from_dict({"image": images, "xy": [[1.0, 2.0]] * 3, "n": [4, 5, 6]})
    dm = plain(data, "xy", task="regression", extras=["n"])
    ((_, y, extras),) = dm.train_dataloader()
    assert (y.tolist(), extras["n"].tolist()) == ([[1, 2]] * 3, [4, 5, 6])


def test_the_tail_follows_the_numbers_in_the_names(root, tmp_path):
    dm = plain(root, hold_out="tail", val_split=0.25)
    assert set(names_in(dm, "val")) == set(NAMES[9:])
    folders = write(tmp_path / "classes", *(f"{kind}/{name}" for kind in "ab" for name in NAMES))
    dm = plain(folders, hold_out="tail", val_split=1 / 12)
    assert names_in(dm, "val") == ["a/11.png", "b/11.png"]


def test_a_video_is_held_out_by_its_tail_by_default(real_data):
    root = real_data / "vision/driving"
    dm = plain(root, "labels.csv", task="regression", label_column="angle", val_split=None)
    train, val = ([int(n[7:].split("_")[0]) for n in names_in(dm, s)] for s in ("train", "val"))
    assert max(train) < min(val)
    assert "video's frames" in dm.summary()
    labels = pd.read_csv(root / "labels.csv")
    turns = labels[["image"]].assign(label=np.where(labels.angle > 0.3, "right", "left"))
    for other in (turns, False):
        held_out = names_in(plain(root, other, val_split=None), "val")
        assert min(int(name[7:].split("_")[0]) for name in held_out) > 890


def test_classes_that_are_videos_of_their_own_each_give_their_tail(root):
    dm = plain(root, table(label=[*"aaaaaabbbbbb"]), hold_out="tail", val_split=1 / 6)
    assert set(names_in(dm, "val")) == {"5.png", "11.png"}


def test_a_regression_sees_whole_unmirrored_images_unless_it_asks_for_more(root):
    def images(**options):
        options = {"crop": None, "flip": None, "task": "regression"} | options
        return next(
            iter(plain(root, table(angle=np.arange(12) / 4), **options).train_dataloader())
        )[0]

    whole = images(crop=False, flip=False, resize="stretch")
    assert torch.equal(images(), whole)
    for asked in ({"crop": True}, {"flip": True}, {"crop_scale": (0.5, 0.6)}):
        assert not torch.equal(images(**asked), whole)


@pytest.mark.parametrize("options", [{}, {"extras": ["patient_id"]}])
def test_patients_stay_on_one_side_by_default(root, options):
    labels = table(label=[*"ab"] * 6, lesion_id=np.arange(12) // 2, patient_id=np.arange(12) // 4)
    for split_seed in range(4):
        dm = plain(root, labels, val_split=0.3, split_seed=split_seed, **options)
        train, val = ({int(n[:-4]) // 4 for n in names_in(dm, s)} for s in ("train", "val"))
        assert val and not train & val
    assert "Group column: 'patient_id'" in dm.summary()


def test_groups_that_are_the_classes_are_refused(root):
    labels = table(label=[*"ab"] * 6, patient_id=[1, 2] * 6)
    with pytest.raises(DataError, match="ignore="):
        plain(root, labels, val_split=0.3).setup("fit")
    dm = plain(root, labels, val_split=0.3, ignore="patient_id")
    assert set(labels_in(dm, "val").values()) == {"a", "b"}


def test_a_column_named_for_folds_is_followed(root):
    labels = table(label=[*"ab"] * 6, kfold=[1, 2, 3] * 4)
    assert set(names_in(plain(root, labels, val_split=None), "val")) == set(NAMES[::3])
    assert set(names_in(plain(root, labels, fold=2, num_folds=3), "val")) == set(NAMES[2::3])
    assert len(names_in(plain(root, labels, val_split=0.5), "val")) == 6


@pytest.mark.parametrize("form", [int, str])
def test_ids_of_19_digits_are_exact_as_extras(root, form):
    ids = [1_234_567_890_123_456_789 + number for number in range(12)]
    dm = plain(root, table(label=[*"ab"] * 6, tweet=list(map(form, ids))), extras=["tweet"])
    ((_, _, extras),) = dm.train_dataloader()
    assert sorted(extras["tweet"].tolist()) == ids


@pytest.mark.parametrize(("action", "label"), [("keep", "b"), ("label=a", "a"), ("label: c", "c")])
def test_issues_csv_settles_a_conflict(tmp_path, action, label):
    root = write(tmp_path / "data", *(f"{kind}/{name}" for kind in "abc" for name in NAMES[:2]))
    for name in ("a/same.png", "b/same.png"):
        put(root / name, picture("same"))
    plain(root).inspect(tmp_path / "first")
    rows = list(csv.reader((tmp_path / "first/issues.csv").read_text().splitlines()))
    rows = [row for row in rows if row[2] in ("issue", "conflict")]
    next(row for row in rows if row[0].endswith("b/same.png"))[3] = action
    with (tmp_path / "edited.csv").open("w", newline="") as file:
        csv.writer(file).writerows(rows)
    dm = plain(root, exclude=tmp_path / "edited.csv")
    assert (labels_in(dm)["b/same.png"], len(names_in(dm))) == (label, 7)
    dm.inspect(tmp_path / "second")
    assert labels_in(plain(root, exclude=tmp_path / "second/issues.csv"))["b/same.png"] == label


def test_a_new_label_must_be_a_class_or_a_number(root, tmp_path):
    edited = put(tmp_path / "issues.csv", "item,action\n0.png,label=2.5\n")
    dm = plain(root, table(y=[None, *range(11)]), task="regression", exclude=edited)
    assert targets_in(dm)["0.png"] == 2.5
    with pytest.raises(DataError, match="none of the classes"):
        plain(root, table(y=["a", "b"] * 6), exclude=edited).setup()
