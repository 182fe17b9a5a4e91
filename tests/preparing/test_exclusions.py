import csv

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from datamodules import DataError, ImageFolderDataModule
from datamodules.common.plain_text import from_name_cell, name_cell, printable
from datamodules.preparing.exclusions import Exclusions
from tests.images.photos import picture, plain, put, write
from tests.inspection.support import numbers, read_issues, read_page, rows_left, write_issues

LARGE = {"large": lambda sample: sample.data[0] >= 17}
ODD_NAMES = [
    "<img src=x onerror=alert(1)>.png",
    "\x1b[2Jwiped.png",
    "=1+1.png",
    "  spaces, and a comma .png",
    'line\nbreak "quoted".png',
    "猫\u202e.png",
]


@given(st.text("=+'\" a\\\t\n\x1b\u202eé;,", min_size=1, max_size=6))
def test_a_name_cell_is_inert_and_comes_back_unchanged(name):
    cell = name_cell(name)
    assert printable(cell) == cell == cell.strip() and cell[0] not in "=+"
    assert from_name_cell(cell) == name


def test_an_undecodable_file_name_fits_in_a_utf8_cell():
    assert from_name_cell(name_cell("caf\udce9.png").encode().decode()) == "caf\udce9.png"


@pytest.mark.parametrize("delimiter", ",;\t")
def test_listed_items_are_left_out_unless_marked_keep(tmp_path, delimiter):
    numbers(scorers=LARGE).inspect(tmp_path)
    rows = read_issues(table := tmp_path / "issues.csv")
    assert [row["item"] for row in rows] == ["train/17", "train/18", "train/19"]
    rows[1]["action"] = " Keep"
    write_issues(table, [*rows, {"item": "3"}], delimiter=delimiter, quoting=csv.QUOTE_ALL)
    for given_as in (table, str(table), [table]):
        data = numbers(exclude=given_as, scorers=LARGE)
        assert rows_left(data) == [0, 1, 2, *range(4, 17), 18]
    assert [issue.item for issue in data.report.flagged] == ["train/18"]


def test_keep_overrules_drop_and_an_items_other_rows(tmp_path):
    (table := tmp_path / "issues.csv").write_text("item,action\ntrain/18,flagged\ntrain/18,keep\n")
    data = numbers(exclude=table, scorers=LARGE, drop="large")
    assert rows_left(data) == [*range(17), 18]
    assert [issue.item for issue in data.report.dropped] == ["train/17", "train/19"]


def test_a_misspelt_keep_is_pointed_out(tmp_path):
    (table := tmp_path / "issues.csv").write_text("item,action\ntrain/1,keeep\n")
    with pytest.warns(UserWarning, match="'keeep' on line 2"):
        assert 1 not in rows_left(numbers(exclude=table))


def test_rows_that_are_only_noted_exclude_nothing(tmp_path):
    (table := tmp_path / "issues.csv").write_text("item,action\ntrain/1,noted\ntrain/2,cut\n")
    assert Exclusions.of(table) == {"train/2"}


def test_a_table_that_cannot_be_used_is_refused_at_once(tmp_path):
    (table := tmp_path / "names.csv").write_text("file,action\na.png,keep\n")
    cases = [(table, "column named item"), ("gone.csv", "not there"), ("a.xlsx", "CSV UTF-8")]
    for exclude, message in cases:
        with pytest.raises(DataError, match=message):
            numbers(exclude=exclude)


def test_inspecting_again_never_overwrites_decisions(tmp_path, capsys):
    for _ in range(2):
        numbers(scorers=LARGE).inspect(tmp_path)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["issues.csv", "report.html"]
    table = tmp_path / "issues.csv"
    table.write_text(edited := table.read_text().replace("flagged", "keep", 1))
    numbers(scorers=LARGE).inspect(tmp_path)
    numbers(scorers=LARGE, exclude=table).inspect(tmp_path)
    assert table.read_text() == edited and "issues-2.csv" in capsys.readouterr().out
    actions = {row["item"]: row["action"] for row in read_issues(tmp_path / "issues-2.csv")}
    assert actions == {"train/17": "keep", "train/18": "dropped", "train/19": "dropped"}


def test_odd_names_and_labels_stay_text_and_come_back_through_exclude(tmp_path, capsys):
    rng, root, label = np.random.default_rng(0), tmp_path / "photos", "=<script>\x1b[1m"
    (root / label).mkdir(parents=True)
    for name in [*ODD_NAMES, *(f"{number}.png" for number in range(8))]:
        Image.fromarray(rng.integers(0, 256, (16, 16, 3), np.uint8)).save(root / label / name)
    options = {"image_size": 16, "val_split": 0, "task": "classification"}
    odd = {"<b>odd": lambda sample: sample.item.endswith(tuple(ODD_NAMES))}
    ImageFolderDataModule(root, scorers=odd, **options).inspect(out := tmp_path / "report")

    page, table = read_page(out), out / "issues.csv"
    assert ODD_NAMES[0] in page.text and "=<script>\\x1b[1m" in page.text
    assert not page.count("script") and not any("onerror" in a for _, a in page.elements)
    assert "\x1b" not in capsys.readouterr().out + page.text + table.read_text(encoding="utf-8")
    write_issues(table, [row for row in read_issues(table) if row["issue"] == "<b>odd"])
    dropped = ImageFolderDataModule(root, exclude=table, **options).report.dropped
    assert {issue.item for issue in dropped} == {str(root / label / name) for name in ODD_NAMES}


@pytest.mark.filterwarnings("error:exclude names")
def test_an_unedited_table_costs_no_prediction_and_raises_no_doubt(tmp_path):
    root = write(tmp_path / "photos", "train/1.png", "train/2.png", "test/7.png")
    for name, colour in {"train/3.png": "black", "test/8.png": "navy"}.items():
        put(root / name, Image.new("RGB", (16, 12), colour))
    put(root / "train.csv", "id,label\n1,cat\n2,dog\n3,dog\n4,cat\n")
    plain(root, "train.csv").inspect(tmp_path)
    options = {"labels": "train.csv", "exclude": tmp_path / "issues.csv"}
    assert plain(root, **options).report.counts == {"train": 2, "predict": 2}
    (predicting := plain(root, **options)).setup("predict")
    assert predicting.report.counts == {"predict": 2}


def test_built_in_kinds_are_shown_with_spaces_and_a_scorer_keeps_its_name(tmp_path):
    put(tmp_path / "photos/a/strip.png", picture(0, 12, 60))
    data = plain(
        tmp_path / "photos", task="classification", scorers={"my_rule": lambda sample: True}
    )
    data.inspect(tmp_path)
    kinds = {row["issue"] for row in read_issues(tmp_path / "issues.csv")}
    assert {"odd aspect ratio", "my_rule"} <= kinds
    assert "flagged 1 odd aspect ratio" in str(data.report)
