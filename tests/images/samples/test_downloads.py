"""Layouts as public data sets have them. None may be read wrongly without a word."""

import ast
import re

import pandas as pd
import pytest

from datamodules import DataError
from tests.captions.support import captioned, captions_in
from tests.images.photos import labels_in, names_in, plain, put, write

PETS = [f"{pet}/{pet} {number}.png" for pet in ("cat", "dog") for number in range(3)]


def advised_ignore(dm):
    with pytest.raises(DataError) as error:
        dm.prepare_data()
    return ast.literal_eval(re.search(r"ignore=(\[.*\])", str(error.value))[1])


@pytest.fixture
def parts(tmp_path):
    """The folders are parts of a download, and a table has the labels."""
    write(tmp_path, *(f"part_{number // 2}/{number}.png" for number in range(4)))
    put(tmp_path / "metadata.csv", "image_id,dx,age\n0,nv,5\n1,mel,6\n2,nv,7\n3,mel,8\n")
    return tmp_path


def test_folders_are_no_classes_if_a_table_of_their_images_disagrees(parts):
    with pytest.raises(DataError, match=r"'dx', 'age'.*labels='metadata.csv' and label_column="):
        plain(parts).prepare_data()
    dm = plain(parts, "metadata.csv", label_column="dx")
    assert list(labels_in(dm).values()) == ["nv", "mel", "nv", "mel"]
    assert "names of the folders" not in dm.summary()
    assert plain(parts, ignore=advised_ignore(plain(parts))).classes == ["part_0", "part_1"]


@pytest.mark.parametrize(
    "text",
    [
        "image_id,kind,age\n0,a,5\n1,a,6\n2,b,7\n3,b,8\n",
        "file,width,height\n0,1,2\n1,3,4\n2,5,6\n3,7,8\n",
        "id,about\n7,other things\n",
        'not,a table\n"',
    ],
)
def test_any_other_table_beside_class_folders_is_only_named(parts, text):
    put(parts / "metadata.csv", text)
    dm = plain(parts)
    assert dm.classes == ["part_0", "part_1"]
    assert "Unused file: 'metadata.csv'" in dm.summary()
    put(parts / "metadata.csv", "image_id,dx\n0,nv\n1,mel\n2,nv\n3,mel\n")
    with pytest.raises(DataError, match="label_column="):
        plain(parts).prepare_data()


def test_a_checkpoint_predicts_whatever_table_lies_beside_the_folders(parts):
    trained = plain(parts, task="classification")
    trained.setup("fit")
    dm = plain(parts)
    dm.load_state_dict(trained.state_dict())
    dm.setup("predict")
    assert sum(len(x) for x, _ in dm.predict_dataloader()) == 4


@pytest.mark.parametrize("name", ["cars_{}", "Bone-{}-Dataset", "wrapper/DIV2K_{}_HR"])
def test_folders_whose_names_differ_in_a_split_are_splits(tmp_path, name):
    train, test = ([f"{name.format(s)}/{pet}" for pet in PETS] for s in ("train", "test"))
    write(tmp_path, *train, *test)
    table = pd.DataFrame({"image": train + test, "label": list("cccddd" * 2)})
    for dm in (plain(tmp_path), plain(tmp_path, table)):
        assert (names_in(dm), names_in(dm, "test"), dm.num_classes) == (train, test, 2)
        assert f"{name.format('test')!r} for test" in dm.summary()


def test_a_splits_word_in_the_name_of_one_class_is_no_split(tmp_path):
    classes = ["bullet_train", "test_tube"]
    assert plain(write(tmp_path, *(f"{name}/1.png" for name in classes))).classes == classes


def test_a_flat_validation_folder_asks_for_its_label_file(tmp_path):
    write(tmp_path, "train/a/images/1.png", "train/b/images/2.png", "val/images/3.png")
    put(tmp_path / "val/boxes.txt", "3.png\tb\t0\t7\n")
    with pytest.raises(DataError, match=r"labels=\{'val': FILE\}"):
        plain(tmp_path).prepare_data()
    with pytest.raises(DataError, match="'column 2'.*label_column="):
        plain(tmp_path, {"val": "val/boxes.txt"}).prepare_data()
    dm = plain(tmp_path, {"val": "val/boxes.txt"}, label_column="column 2")
    assert labels_in(dm, "val") == {"val/images/3.png": "b"}


def test_lists_for_several_runs_are_not_mixed(tmp_path):
    write(tmp_path, *PETS)
    for run in range(3):
        put(tmp_path / f"labels/val{run}.txt", "\n".join(PETS[run::3]))
        put(tmp_path / f"labels/train{run}.txt", "\n".join({*PETS} - {*PETS[run::3]}))
    assert names_in(plain(tmp_path, ignore=advised_ignore(plain(tmp_path))), "val") == PETS[::3]


@pytest.mark.parametrize("line", ["{}", '"{}"', "{} 1", "{},cat", "{}\t1", '"{}";"a b"'])
def test_more_may_follow_a_name_in_any_line_of_a_list(tmp_path, line):
    put(write(tmp_path, *PETS) / "val.txt", f"{PETS[0]}\n{line.format(PETS[3])}\n")
    assert names_in(plain(tmp_path), "val") == PETS[::3]


def test_a_list_that_names_no_image_is_named(tmp_path):
    put(write(tmp_path, *PETS) / "val.txt", "17 1\n")
    assert "Unused list: 'val.txt'" in plain(tmp_path).summary()


def test_the_summary_states_the_split_once(tmp_path):
    write(tmp_path, *(f"{split}/{pet}" for split in ("train", "valid") for pet in PETS))
    put(tmp_path / "val.txt", "\n".join(f"valid/{pet}" for pet in PETS))
    assert re.findall(r"Split: [^(]*", plain(tmp_path).summary()) == ["Split: the lists 'val.txt' "]


def test_lists_with_longer_names_give_the_split_of_captions(tmp_path):
    write(tmp_path, "photos/1.png", "photos/2.png")
    put(tmp_path / "text/token.txt", "1.png#0\ta cat\n2.png#0\ta dog\n")
    put(tmp_path / "text/Flickr_8k.trainImages.txt", "1.png\n")
    put(tmp_path / "text/Flickr_8k.devImages.txt", "2.png\n")
    with pytest.raises(DataError, match=r"'text/token\.txt'.*captions="):
        captioned(tmp_path).prepare_data()
    assert captions_in(captioned(tmp_path, "text/token.txt"), "val") == {"photos/2.png": ["a dog"]}


def test_any_row_of_an_image_may_drop_it(tmp_path):
    write(tmp_path, "1.png", "2.png")
    rows = "image,caption,dropped\n1.png,a,\n2.png,b,\n2.png,c,no licence\n"
    assert captions_in(captioned(tmp_path, put(tmp_path / "a.csv", rows))) == {"1.png": ["a"]}
