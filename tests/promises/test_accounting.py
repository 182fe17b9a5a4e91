"""Everything in the input is accounted for, a guess is stated, and a tie is an error.

Each DataModule that reads named fields has an entry in `READERS`: a function from rows, as dicts,
to the DataModule on them. CIFAR-10 has no such fields, and a `Dataset`'s all reach the batch.
"""

import json
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

import datamodules
from datamodules import DataError
from tests.text.support import usual_tokenizer

COUNT = 12


class Reader(NamedTuple):
    """`tie` gives a row a second field that fits as well as `guessed` does, and differs."""

    make: Callable
    row: Callable
    guessed: str
    tie: Callable | None = None


def as_jsonl(folder, rows):
    (folder / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return folder / "rows.jsonl"


def image_folder(folder, rows, **options):
    (folder / "images").mkdir(exist_ok=True)
    rng = np.random.default_rng(0)
    for number in range(COUNT):
        pixels = rng.integers(0, 256, (16, 16, 3), np.uint8)
        Image.fromarray(pixels).save(folder / "images" / f"p{number}.png")
    labels = as_jsonl(folder, rows)
    return datamodules.ImageFolderDataModule(folder / "images", labels, 16, **options)


def captioned_images(folder, rows, **options):
    root = image_folder(folder, rows).root
    return datamodules.ImageCaptionDataModule(root, folder / "rows.jsonl", image_size=16, **options)


def run_lengths(folder, rows, **options):
    image_folder(folder, rows)
    pd.DataFrame(rows).to_csv(folder / "masks.csv", index=False)
    return datamodules.SegmentationDataModule(
        folder / "images", folder / "masks.csv", 16, **options
    )


def box_table(folder, rows, **options):
    image_folder(folder, rows)
    pd.DataFrame(rows).to_csv(folder / "boxes.csv", index=False)
    return datamodules.DetectionDataModule(folder / "images", folder / "boxes.csv", 16, **options)


def chats(folder, rows, **options):
    return datamodules.ChatSFTDataModule(as_jsonl(folder, rows), usual_tokenizer(), **options)


def pairs(folder, rows, **options):
    return datamodules.PreferenceDataModule(as_jsonl(folder, rows), usual_tokenizer(), **options)


def documents(folder, rows, **options):
    return datamodules.TokenDataModule(as_jsonl(folder, rows), 4, usual_tokenizer(), **options)


def table(folder, rows, **options):
    return datamodules.MemmapDataModule(pd.DataFrame(rows), "y", **options)


READERS = {
    "ImageFolderDataModule": Reader(
        image_folder,
        lambda n: {"file": f"p{n}.png", "label": "ab"[n % 2]},
        "'file'",
        lambda n: {"image": f"p{(n + 1) % COUNT}.png"},
    ),
    "ImageCaptionDataModule": Reader(
        captioned_images,
        lambda n: {"file": f"p{n}.png", "caption": f"picture {n}"},
        "'caption'",
        lambda n: {"text": f"other {n}"},
    ),
    "SegmentationDataModule": Reader(
        run_lengths,
        lambda n: {"file": f"p{n}.png", "rle": f"{n + 1} 40"},
        "'file'",
        lambda n: {"image": f"p{(n + 1) % COUNT}.png"},
    ),
    "DetectionDataModule": Reader(
        box_table,
        lambda n: {"file": f"p{n}.png", "xmin": 1, "ymin": 1, "xmax": 3 + n / 10, "ymax": 6},
        "'file'",
        lambda n: {"image": f"p{(n + 1) % COUNT}.png"},
    ),
    "ChatSFTDataModule": Reader(
        chats,
        lambda n: {"question": f"ask {n}", "answer": f"reply {n}"},
        "answer",
        lambda n: {"response": f"other {n}"},
    ),
    "PreferenceDataModule": Reader(
        pairs,
        lambda n: {"prompt": f"ask {n}", "chosen_response": f"yes {n}", "rejected": f"no {n}"},
        "chosen_response",
        lambda n: {"preferred_output": f"other {n}"},
    ),
    "TokenDataModule": Reader(
        documents,
        lambda n: {"text": f"document number {n}"},
        "text",
        lambda n: {"content": f"other {n}"},
    ),
    "MemmapDataModule": Reader(table, lambda n: {"x": n / 3, "y": n % 2}, "classification"),
}
WITHOUT_FIELDS = {"BaseDataModule", "CIFAR10DataModule", "DatasetDataModule"}
each_reader = pytest.mark.parametrize("reader", READERS.values(), ids=READERS)


def said(reader, folder, rows, **options):
    try:
        return reader.make(folder, rows, **options).summary()
    except DataError as error:
        return str(error)


def test_every_datamodule_is_listed():
    public = {name for name in datamodules.__all__ if name.endswith("DataModule")}
    assert public == READERS.keys() | WITHOUT_FIELDS


@each_reader
@settings(max_examples=6)
@given(
    name=st.from_regex(r"zq[a-z]{3,8}", fullmatch=True),
    planted=st.sets(st.integers(0, COUNT - 1), min_size=1),
)
def test_an_unknown_field_in_any_rows_is_named(reader, name, planted):
    rows = [reader.row(n) | ({name: "something"} if n in planted else {}) for n in range(COUNT)]
    with tempfile.TemporaryDirectory() as folder:
        cold, warm = (said(reader, Path(folder), rows) for _ in range(2))
    assert name in cold and name in warm


@each_reader
def test_a_field_can_be_ignored_and_a_misspelt_name_cannot(reader, tmp_path):
    rows = [reader.row(n) | {"remark": "something"} for n in range(COUNT)]
    assert "Ignored as asked: 'remark'" in reader.make(tmp_path, rows, ignore=["remark"]).summary()
    with pytest.raises(DataError, match="remrak"):
        reader.make(tmp_path, rows, ignore=["remark", "remrak"]).prepare_data()


@each_reader
def test_a_split_column_is_used_or_refused(reader, tmp_path):
    rows = [reader.row(n) | {"split": "train" if n < 8 else "test"} for n in range(COUNT)]
    try:
        counts = reader.make(tmp_path, rows, val_split=0).report.counts
    except DataError as error:
        assert "split" in str(error)
    else:
        assert counts["test"] > 0


@each_reader
def test_a_guess_is_stated(reader, tmp_path):
    summary = reader.make(tmp_path, [reader.row(n) for n in range(COUNT)]).summary()
    assert reader.guessed in summary


@pytest.mark.parametrize("name", [name for name, reader in READERS.items() if reader.tie])
def test_a_tie_is_an_error_that_names_both(name, tmp_path):
    reader = READERS[name]
    with pytest.raises(DataError) as error:
        reader.make(tmp_path, [reader.row(n) | reader.tie(n) for n in range(COUNT)]).prepare_data()
    assert all(field in str(error.value) for field in (reader.guessed, *reader.tie(0)))
