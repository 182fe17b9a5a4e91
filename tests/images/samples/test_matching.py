"""Names find their images, lists give the split, and archives are read as folders are."""

import random

import pandas as pd
import pytest
from PIL import ImageOps

from datamodules import DataError, ImageFolderDataModule
from tests.images.photos import encoded, labels_in, names_in, picture, plain, put, reported, write
from tests.sources.packing import pack

PETS = [f"{pet}/{number}.png" for pet in ("cat", "dog") for number in range(4)]


@pytest.mark.parametrize("seed", range(8))
def test_every_spelling_of_a_name_finds_its_own_image(tmp_path, seed):
    rng = random.Random(seed)
    names = [f"images/{folder}/{number:03}.png" for folder in "ab" for number in range(5)]
    spellings = [
        lambda name: name,
        lambda name: str(tmp_path / name),
        lambda name: "D:\\old\\" + name.replace("/", "\\"),
        lambda name: name.removeprefix("images/").upper(),
        lambda name: name.removesuffix(".png").replace("/00", "/"),
    ]
    expected = {name: rng.choice("xy") for name in names} | dict(zip(names, "xy", strict=False))
    rows = [(rng.choice(spellings)(name), label) for name, label in expected.items()]
    rng.shuffle(rows)
    labels = pd.DataFrame([*rows, ("c/001.png", "x")], columns=["image", "label"])
    dm = plain(write(tmp_path, *names), labels)
    assert labels_in(dm) == expected
    assert reported(dm) == {"c/001.png": "missing"}


@pytest.mark.parametrize("folder", ["", "meta/"])
def test_lists_give_the_split(tmp_path, folder):
    write(tmp_path, *PETS)
    put(tmp_path / f"{folder}train.txt", "cat/0\ncat/1\ndog/0\ndog/1\ndog/2\n")
    put(tmp_path / f"{folder}val.txt", "cat/2.png 0\r\ndog/2.png 1\r\n")
    dm = plain(tmp_path)
    assert names_in(dm) == ["cat/0.png", "cat/1.png", "dog/0.png", "dog/1.png"]
    assert names_in(dm, "val") == ["cat/2.png", "dog/2.png"]
    assert reported(dm, "skipped") == {"cat/3.png": "unused", "dog/3.png": "unused"}
    assert names_in(plain(tmp_path, ignore=["train.txt", "val.txt"])) == PETS


def test_swapping_the_files_of_two_splits_swaps_the_splits(tmp_path):
    write(tmp_path, *(f"{number}.png" for number in range(4)))
    put(tmp_path / "a.csv", "id,label\n0,x\n1,y\n")
    put(tmp_path / "b.csv", "id,label\n2,x\n3,y\n")
    assert names_in(plain(tmp_path, {"train": "a.csv", "val": "b.csv"})) == ["0.png", "1.png"]
    assert names_in(plain(tmp_path, {"val": "a.csv", "train": "b.csv"})) == ["2.png", "3.png"]


def test_an_archive_for_each_class_gives_the_classes(tmp_path):
    for pet in ("cat", "dog"):
        pack(tmp_path / f"{pet}.tar", {f"{n}.png": encoded(picture((pet, n))) for n in range(2)})
    assert list(labels_in(plain(tmp_path)).values()) == ["cat", "cat", "dog", "dog"]


def test_the_keys_of_a_sample_may_be_in_upper_case(tmp_path):
    files = {}
    for number in range(4):
        files |= {f"{number}.PNG": encoded(picture(number)), f"{number}.CLS": b"%d" % (number % 2)}
    pack(tmp_path / "0.tar", files)
    assert list(labels_in(plain(tmp_path)).values()) == ["0", "1", "0", "1"]


def test_a_table_whose_paths_lead_nowhere_says_what_to_pass(tmp_path):
    write(tmp_path, *PETS)
    table = pd.DataFrame({"image": PETS, "label": [name[:3] for name in PETS]})
    with pytest.raises(
        DataError, match="folder of the images as the root and the table as labels="
    ):
        plain(table).prepare_data()
    assert labels_in(plain(tmp_path, table)) == {name: name[:3] for name in PETS}


def test_one_image_can_be_predicted(tmp_path):
    trained = plain(write(tmp_path / "pets", *PETS))
    trained.setup("fit")
    dm = plain(write(tmp_path, "new.png", "other.png") / "new.png")
    dm.load_state_dict(trained.state_dict())
    dm.setup("predict")
    ((_, index),) = dm.predict_dataloader()
    assert dm.items(index) == [str(tmp_path / "new.png")]


def test_a_tail_does_not_validate_on_a_mirror_of_a_training_image(tmp_path):
    for number in range(19):
        put(tmp_path / f"{number}.png", picture(number, 64, 64))
    put(tmp_path / "19.png", ImageOps.mirror(picture(0, 64, 64)))
    dm = plain(tmp_path, hold_out="tail", val_split=0.1)
    assert "19.png" in names_in(dm, "val") and "0.png" not in names_in(dm)


def test_the_cache_keeps_the_resolution_that_small_crops_need(tmp_path):
    put(tmp_path / "large.png", picture(0, 400, 400))

    def cached_side(**options):
        dm = ImageFolderDataModule(tmp_path, image_size=16, val_split=0, **options)
        return dm.parts["train"].data.store.records["shape"].min()

    assert cached_side() == 32
    assert cached_side(crop_scale=(0.005, 0.006)) * 0.0055**0.5 >= 16
