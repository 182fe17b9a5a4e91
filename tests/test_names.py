from pathlib import Path

import pytest

from datamodules.common import names
from datamodules.common.names import find_column, split_named, splits_of_paths


@pytest.mark.parametrize(
    ("name", "split"),
    [
        *[("Valid", "val"), ("test2017", "test"), ("train_images", "train"), ("seg_test", "test")],
        *[("train-00000-of-00004", "train"), ("Training Set", "train"), ("unlabeled", "predict")],
        *[("web_dev", None), ("trainval", None), ("test_pilots", None), ("invalid", None)],
    ],
)
def test_only_a_whole_name_is_a_split(name, split):
    assert split_named(name) == split


@pytest.mark.parametrize(
    "splits",
    [
        {"cooking.jsonl": None, "web_dev.jsonl": None},
        {"train.jsonl": "train", "web_dev.jsonl": None},
        {"x_train_1.csv": "train", "x_test_12.csv": "test", "y_test.csv": None},
        {"instances_train2017.json": "train", "instances_val2017.json": "val"},
        {"en/test/0000.parquet": "test", "data/train-00000-of-00001.parquet": "train"},
    ],
)
def test_a_word_in_a_longer_name_counts_only_beside_its_training_file(splits):
    assert splits_of_paths(list(splits)) == list(splits.values())


def test_the_earliest_name_finds_its_column_in_any_spelling():
    assert find_column(["ID", "Image ID", "my_image"], ["image", "image_id", "id"]) == "Image ID"


def test_the_manual_prints_every_conventional_name():
    page = (Path(__file__).parents[1] / "docs/names.md").read_text(encoding="utf-8")
    tables = (names.COLUMNS, names.SPLITS, names.FOLDERS, names.BOX_POINTS)
    rows = [row for table in tables for row in table.values()]
    for row in (*rows, names.BOX_CORNERS, names.BOX_SIZES, names.MASK_ENDINGS, names.IMAGE_ENDINGS):
        assert f"| {', '.join(f'`{name}`' for name in row)} |" in page
