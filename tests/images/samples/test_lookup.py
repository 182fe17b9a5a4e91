import shutil

import pytest

from tests.images.photos import names_in, picture, plain, put, write

PETS = ["cat/1.png", "cat/2.png", "dog/1.png", "dog/2.png"]


def issues(path, *items):
    rows = (f"{item},train,blurry,flagged,,,\n" for item in items)
    return put(path, "item,split,issue,action,score,reason,twin\n" + "".join(rows))


@pytest.mark.parametrize("move", [shutil.move, shutil.copytree])
def test_a_moved_folder_excludes_the_same_images(tmp_path, move):
    issues(write(tmp_path / "old", *PETS) / "issues.csv", tmp_path / "old/cat/1.png")
    move(tmp_path / "old", tmp_path / "new")
    assert names_in(plain(tmp_path / "new", exclude=tmp_path / "new/issues.csv")) == PETS[1:]


@pytest.mark.parametrize("item", ["photos/cat/1.png", r"D:\work\photos\cat\1.png"])
def test_a_path_from_another_working_folder_or_system_is_found(tmp_path, item):
    assert names_in(plain(write(tmp_path, *PETS), exclude=[item])) == PETS[1:]


def test_moved_roots_are_told_apart_by_their_names(tmp_path):
    write(tmp_path, *(f"{root}/{name}" for root in ("fit", "held") for name in PETS))
    dm = plain(tmp_path / "fit", val=tmp_path / "held", exclude=["/gone/held/cat/1.png"])
    assert dm.report.counts == {"train": 4, "val": 3}


def test_a_namesake_of_another_or_a_deleted_file_stays(tmp_path):
    write(tmp_path / "pets", "1.png", "2.png", "old/3.png")
    other = put(tmp_path / "other/2.png", picture("other"))
    dm = plain(tmp_path / "pets", False, exclude=[str(other), str(tmp_path / "pets/old/1.png")])
    with pytest.warns(UserWarning, match="2 items that the data lacks"):
        assert dm.report.counts == {"train": 3}
