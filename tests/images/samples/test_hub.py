import shutil

import numpy as np
import pytest

from datamodules import DataError
from tests.images.photos import (
    encoded,
    labels_in,
    names_in,
    picture,
    pixels_of,
    plain,
    put,
    reported,
    write,
)

datasets = pytest.importorskip("datasets")

ZIPPED = ("cat/1.png", "dog/2.png")


@pytest.fixture(autouse=True)
def _private_datasets_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "hub")


def pets(labels, seed=0, **columns):
    images = [{"bytes": encoded(picture((seed, n))), "path": None} for n in range(len(labels))]
    data = datasets.Dataset.from_dict({"img": images, "pet": labels, **columns})
    kinds = datasets.ClassLabel(names=["dog", "cat"])
    return data.cast_column("img", datasets.Image()).cast_column("pet", kinds)


@pytest.mark.parametrize("storage", ["raw", "none"])
def test_a_data_set_keeps_its_class_order_and_its_pixels(storage):
    dm = plain(pets([1, 0, 1]).select([2, 1]), image_size=(12, 16), storage=storage)
    assert dm.classes == ["dog", "cat"]
    assert labels_in(dm) == {"train/0": "cat", "train/1": "dog"}
    assert np.array_equal(pixels_of(dm)["train/0"], picture((0, 2)))


def test_a_name_loads_its_splits_and_cleans_across_them(monkeypatch):
    splits = {"train": pets([0, 1, 0]), "validation": pets([0]), "test": pets([-1, -1], seed=1)}
    monkeypatch.setattr(datasets, "load_dataset", {"owner/pets": datasets.DatasetDict(splits)}.get)
    dm = plain("owner/pets")
    assert reported(dm) == {"train/0": "leak"}
    assert dm.report.counts == {"train": 2, "val": 1, "predict": 2}


def test_a_name_that_is_neither_a_folder_nor_on_the_hub_says_both(monkeypatch):
    def missing(name):
        raise FileNotFoundError("no such data set")

    monkeypatch.setattr(datasets, "load_dataset", missing)
    with pytest.raises(DataError, match=r"no file or folder my/photos.* Hub"):
        plain("my/photos").prepare_data()


def test_parquet_files_go_to_the_splits_that_they_are_named_after(tmp_path):
    root = tmp_path / "pets"
    for seed, name in enumerate(("train-00000-of-00002", "train-00001-of-00002", "test-0")):
        pets([0, 1], seed).to_parquet(root / "data" / f"{name}.parquet")
    for given in (root, str(root / "data/*.parquet")):
        assert plain(given).report.counts == {"train": 4, "test": 2}


def test_a_parquet_file_whose_name_may_hold_it_out_is_not_trained_on_unasked(tmp_path):
    root = tmp_path / "pets"
    for seed, name in enumerate(("pets", "pets_test")):
        pets([0, 1], seed).to_parquet(root / f"{name}.parquet")
    assert plain(root).report.counts == {"train": 2, "test": 2}
    (root / "pets.parquet").rename(root / "animals.parquet")
    with pytest.raises(DataError, match="pets_test.parquet may be held-out data.* as a list"):
        plain(root).prepare_data()
    assert plain(sorted(map(str, root.iterdir()))).report.counts == {"train": 4}


def test_a_rewritten_parquet_file_is_read_again(tmp_path):
    for seed in range(2):
        pets([0, 1], seed).to_parquet(tmp_path / "pets.parquet")
        dm = plain(tmp_path / "pets.parquet", image_size=(12, 16))
        assert np.array_equal(pixels_of(dm)["train/0"], picture((seed, 0)))


def test_rows_that_point_to_files_follow_changes_in_them(tmp_path):
    data = datasets.Dataset.from_dict({"image": [str(tmp_path / "a.png")], "label": ["cat"]})
    for seed in range(2):
        put(tmp_path / "a.png", picture(seed))
        dm = plain(data.cast_column("image", datasets.Image()), False, image_size=(12, 16))
        assert np.array_equal(pixels_of(dm)["train/0/a.png"], picture(seed))


def test_columns_can_be_named_for_labels_and_groups():
    data = pets([0] * 8, size=list("slslslsl"), owner=list("aabbccdd"))
    dm = plain(data, "size", group_by="owner", val_split=0.25)
    assert dm.classes == ["l", "s"]
    assert len({int(name[-1]) // 2 for name in names_in(dm, "val")}) == 1


def test_data_without_encoded_images_is_refused(tmp_path):
    with pytest.raises(DataError, match="image_column="):
        plain(datasets.Dataset.from_dict({"x": [[1, 2]], "label": [0]})).prepare_data()
    with pytest.raises(DataError, match="cannot be read as parquet"):
        plain(put(tmp_path / "cut.parquet", "PAR1")).prepare_data()


def test_a_test_split_without_a_label_column_does_not_hide_the_training_labels(tmp_path):
    pets([0, 1]).to_parquet(tmp_path / "data/train.parquet")
    pets([0], seed=1).remove_columns("pet").to_parquet(tmp_path / "data/test.parquet")
    assert list(labels_in(plain(tmp_path / "data")).values()) == ["dog", "cat"]


@pytest.mark.parametrize("storage", ["raw", "none"])
def test_images_that_datasets_left_in_a_zip_file_are_read(tmp_path, storage):
    archive = shutil.make_archive(tmp_path / "pets", "zip", write(tmp_path / "p", *ZIPPED))
    data = datasets.load_dataset("imagefolder", data_files=archive, drop_labels=True)["train"]
    data = data.add_column("label", ["cat", "dog"])
    assert data.data["image"][0].as_py()["path"].startswith("zip://")
    dm = plain(data, image_size=(12, 16), storage=storage)
    assert labels_in(dm) == {"train/0/1.png": "cat", "train/1/2.png": "dog"}
    assert np.array_equal(pixels_of(dm)["train/1/2.png"], picture("dog/2.png"))


def test_a_split_column_is_used_and_other_columns_are_named():
    dm = plain(pets([0, 1, 0], phase=["train", "train", "test"], camera=list("abc")))
    assert dm.report.counts == {"train": 2, "test": 1}
    assert "Unused column: 'camera'" in str(dm.report)


def test_a_data_set_of_another_task_is_refused():
    images = pets([0, 1]).remove_columns("pet")
    masked = images.map(lambda row: {"annotation": row["img"]})
    captioned = images.add_column("text", ["a cat on a mat", "a dog on a log"])
    boxed = images.add_column("objects", [{"bbox": [[1, 2, 3, 4]]}] * 2)
    for data, name in ((masked, "Segmentation"), (captioned, "Caption"), (boxed, "Detection")):
        with pytest.raises(DataError, match=f"{name}DataModule"):
            plain(data).prepare_data()
        assert plain(data, False).report.counts == {"train": 2}
