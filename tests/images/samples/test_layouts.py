import os

import pytest
import torch

from datamodules import DataError
from datamodules.images.samples.originals import PackedNames
from tests.images.photos import labels_in, names_in, picture, pixels_of, plain, put, reported, write

PETS = ("cat/1.png", "cat/2.png", "dog/1.png", "dog/2.png")


def inside(folder, names=PETS):
    return [f"{folder}/{name}" for name in names]


def test_classes_are_top_folders_in_torchvisions_order(tmp_path):
    dm = plain(write(tmp_path, "1/a.png", "2/old/b.png", "10/c.png"))
    assert dm.classes == ["1", "10", "2"]
    assert labels_in(dm) == {"1/a.png": "1", "2/old/b.png": "2", "10/c.png": "10"}


def test_classes_are_known_without_decoding_an_image(tmp_path):
    assert plain(write(tmp_path / "pets", *PETS), cache_dir=tmp_path / "cache").num_classes == 2
    assert not list((tmp_path / "cache").glob("images-*"))


def test_the_classes_argument_orders_and_selects(tmp_path):
    dm = plain(write(tmp_path, "1/a.png", "2/b.png", "10/c.png"), classes=[2, 1])
    assert next(iter(dm.train_dataloader()))[1].tolist() == [1, 0]
    assert reported(dm) == {"10/c.png": "unlisted class"}
    with pytest.raises(DataError, match="'3', which no image has, and leaves out '10'"):
        plain(tmp_path, classes=["1", "2", "3"]).prepare_data()


@pytest.mark.parametrize(
    "folders",
    [
        ("train", "val", "test"),
        ("Train", "VALID", "Test"),
        ("train_images", "validation", "testing"),
    ],
)
def test_split_folders_are_recognised(tmp_path, folders):
    dm = plain(write(tmp_path, *(name for folder in folders for name in inside(folder))))
    for split, folder in zip(("train", "val", "test"), folders, strict=True):
        assert names_in(dm, split) == inside(folder)


def test_split_folders_may_lie_inside_the_classes(tmp_path):
    held_out = {"cat/test/1.png": "cat", "dog/test/1.png": "dog"}
    dm = plain(write(tmp_path / "pets", "cat/train/1.png", "dog/train/1.png", *held_out))
    assert labels_in(dm) == {"cat/train/1.png": "cat", "dog/train/1.png": "dog"}
    assert labels_in(dm, "test") == held_out
    assert "'cat/test' for test" in str(dm.report)
    things = write(tmp_path / "things", "vehicle/train/1.png", "vehicle/car/1.png", "pet/cat/1.png")
    assert plain(things).report.counts == {"train": 3}


def test_separate_paths_share_one_numbering(tmp_path):
    write(tmp_path, "x/a/1.png", "x/b/1.png", "x/c/1.png", "x/held/b/1.png", "x/held/c/1.png")
    dm = plain(tmp_path / "x", val=tmp_path / "x/held")
    assert dm.classes == ["a", "b", "c"]
    assert next(iter(dm.val_dataloader()))[1].tolist() == [1, 2]


def test_a_validation_class_that_training_lacks_is_named(tmp_path):
    write(tmp_path, *inside("train"), "val/cat/1.png", "val/duck/1.png")
    with pytest.raises(DataError, match="val data has the class 'duck'"):
        plain(tmp_path).prepare_data()


def test_a_validation_folder_without_class_folders_is_refused(tmp_path):
    with pytest.raises(DataError, match="None of the val images has a label"):
        plain(write(tmp_path, *inside("train"), "val/1.png")).prepare_data()


@pytest.mark.parametrize("name", ["test/1.png", "test/unknown/1.png"])
def test_a_test_folder_without_labels_is_for_predicting(tmp_path, name):
    dm = plain(write(tmp_path, *inside("train"), name))
    assert "test" not in dm.parts
    assert names_in(dm, "predict") == [name]


def test_train_beside_other_vehicles_is_a_class(tmp_path):
    assert plain(write(tmp_path, "train/1.png", "car/1.png")).classes == ["car", "train"]


def test_a_train_folder_that_may_be_a_split_or_a_class_is_not_guessed(tmp_path):
    write(tmp_path, *inside("train"), "extra/1.png")
    with pytest.raises(DataError, match="may be the train split or a class"):
        plain(tmp_path).prepare_data()
    assert plain(tmp_path, classes=["train", "extra"]).report.counts == {"train": 5}


def test_the_folder_that_an_archive_adds_is_looked_through(tmp_path):
    dm = plain(write(tmp_path, *inside("pets")))
    assert dm.classes == ["cat", "dog"]


def test_an_archives_folder_may_hold_the_splits(tmp_path):
    dm = plain(write(tmp_path, *inside("pets/train"), *inside("pets/test")))
    assert dm.classes == ["cat", "dog"]
    assert names_in(dm, "test") == inside("pets/test")


@pytest.mark.parametrize(("names", "labels"), [(("1.png", "2.png"), None), (PETS, False)])
def test_without_labels_a_batch_is_the_images_alone(tmp_path, names, labels):
    dm = plain(write(tmp_path, *names), labels)
    (batch,) = dm.train_dataloader()
    assert isinstance(batch, torch.Tensor)
    assert (dm.classes, len(batch)) == ([], len(names))


def test_images_beside_the_class_folders_are_reported(tmp_path):
    assert reported(plain(write(tmp_path, *PETS, "cover.png"))) == {"cover.png": "unlabelled"}


def test_clutter_is_counted_and_is_neither_a_class_nor_a_sample(tmp_path):
    write(tmp_path, *PETS, ".ipynb_checkpoints/1.png", "cat/._1.jpg", "__MACOSX/cat/1.png")
    put(tmp_path / "docs/BMW.txt", "BMW is no bitmap")
    put(tmp_path / "cat/Thumbs.db", "")
    os.mkfifo(tmp_path / "dog/pipe")
    dm = plain(tmp_path)
    assert (dm.classes, names_in(dm)) == (["cat", "dog"], list(PETS))
    assert len(reported(dm, "skipped")) == 6


def test_images_are_found_by_content_whatever_their_name(tmp_path):
    names = ["a/1", "a/2.dat", "b/3.JPG", os.fsdecode(b"b/\xe9t\xe9\n.png")]
    write(tmp_path, *names[:3])
    (tmp_path / names[3]).write_bytes(write(tmp_path, ".x").joinpath(".x").read_bytes())
    assert names_in(plain(tmp_path)) == names


def test_links_are_followed_and_a_loop_ends(tmp_path):
    root = write(tmp_path / "pets", *PETS)
    (root / "bird").symlink_to(write(tmp_path / "elsewhere", "1.png"))
    for name, target in {"cat/up": "..", "cat/out": "../..", "cat/dogs": "../dog"}.items():
        (root / name).symlink_to(target)
    (root / "dog/self.png").symlink_to("self.png")
    dm = plain(root)
    assert names_in(dm) == ["bird/1.png", *PETS]
    assert reported(dm) == {"dog/self.png": "unreadable"}


def test_a_cache_among_the_images_is_not_listed(tmp_path):
    write(tmp_path, *PETS)
    reports = [str(plain(tmp_path, cache_dir=tmp_path / "cache").report) for _ in range(2)]
    assert reports[0] == reports[1]


@pytest.mark.parametrize(
    ("name", "content", "kind"),
    [
        ("a/IM0001", bytes(128) + b"DICM", "DICOM"),
        ("a/1.dcm", b"", "DICOM"),
        ("a/brain.nii.gz", b"\x1f\x8b", "NIfTI"),
        ("a/brain.img", bytes(344) + b"n+1\0", "NIfTI"),
    ],
)
def test_medical_scans_get_an_error_that_names_them(tmp_path, name, content, kind):
    put(tmp_path / name, content)
    with pytest.raises(DataError, match=f"{kind} needs .* PNG"):
        plain(tmp_path).prepare_data()


def test_a_wrong_root_says_what_it_found(tmp_path):
    with pytest.raises(FileNotFoundError, match="nowhere"):
        plain(tmp_path / "nowhere")
    with pytest.raises(DataError, match="nor images, archives or a table"):
        plain(put(tmp_path / "photos.rar", "Rar!"))
    with pytest.raises(DataError, match=r"no images .*photos\.rar"):
        plain(tmp_path).prepare_data()


@pytest.mark.parametrize("wrapper", ["", "pets"])
def test_a_split_folder_beside_the_classes_is_not_taken_for_a_class(tmp_path, wrapper):
    folder = write(tmp_path / wrapper, *PETS, *inside("val"))
    with pytest.raises(DataError, match=r"'val' may be the val split.*val="):
        plain(tmp_path).prepare_data()
    assert plain(tmp_path, val=folder / "val").report.counts == {"train": 4, "val": 4}


def test_a_stray_parquet_file_does_not_hide_linked_class_folders(tmp_path):
    write(tmp_path / "store", *PETS)
    put(tmp_path / "photos/sizes.parquet", "PAR1")
    for name in ("cat", "dog"):
        (tmp_path / "photos" / name).symlink_to(tmp_path / "store" / name)
    assert plain(tmp_path / "photos").classes == ["cat", "dog"]


@pytest.mark.parametrize("count", [0, 1, 4096, 4097, 9000])
def test_packed_names_come_back_in_order_however_many_they_are(count):
    names = [f"é{number}" * (number % 3) for number in range(count)]
    packed = PackedNames(iter(names))
    assert list(packed) == [packed[row] for row in range(len(packed))] == names


def test_loose_test_images_beside_the_classes_are_not_taken_for_a_class(tmp_path):
    with pytest.raises(DataError, match="'test' may be the test split or a class"):
        plain(write(tmp_path / "a", *PETS, "test/1.png")).prepare_data()
    verdicts = write(tmp_path / "b", "valid/1.png", "invalid/1.png")
    assert plain(verdicts).classes == ["invalid", "valid"]


@pytest.mark.parametrize("spellings", [("caf\xe9", "cafe\u0301"), ("cafe\u0301", "caf\xe9")])
def test_a_class_is_one_however_its_accents_are_encoded(tmp_path, spellings):
    first, second = spellings
    write(tmp_path, f"train/{first}/1.png", "train/tea/1.png", f"val/{second}/2.png")
    assert labels_in(plain(tmp_path), "val") == {f"val/{second}/2.png": first}
    assert plain(tmp_path, classes=["tea", second]).report.counts == {"train": 2, "val": 1}


def test_the_summary_says_what_was_taken_for_the_labels_and_the_split(tmp_path):
    summary = str(plain(write(tmp_path, *inside("train"), *inside("dev"))).report)
    for taken in ("Labels: the names of the folders", "'dev' for val"):
        assert taken in summary


def test_class_folders_that_swap_names_are_noticed(tmp_path):
    for name in ("cat/1.bmp", "dog/1.bmp"):
        os.utime(put(tmp_path / name, picture(name)), (0, 0))
    before = pixels_of(plain(tmp_path))
    for old, new in (("cat", "spare"), ("dog", "cat"), ("spare", "dog")):
        (tmp_path / old).rename(tmp_path / new)
    assert (pixels_of(plain(tmp_path))["cat/1.bmp"] == before["dog/1.bmp"]).all()
