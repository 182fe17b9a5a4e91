import pytest
from hypothesis import given
from hypothesis import strategies as st

from datamodules import DataError
from datamodules.common.plain_text import csv_cell, from_csv_cell
from datamodules.preparing.report import Report


@given(st.text("=+-@' a\t", max_size=5))
def test_csv_cells_are_never_formulas_and_come_back_unchanged(text):
    assert not csv_cell(text).lstrip(" ").startswith(tuple("=+-@\t"))
    assert from_csv_cell(csv_cell(text)) == text


def test_the_summary_is_short_and_shows_escapes_as_text():
    report = Report("Data")
    report.add("unreadable", "dropped", "train", [f"\x1b[2J{i}.jpg" for i in range(999)], "cut off")
    assert len(report.dropped) == 999
    assert "dropped 999 unreadable" in str(report) and len(str(report)) < 300
    assert "\x1b" not in str(report)


def test_losing_over_half_is_an_error_unless_asked_for():
    report = Report()
    report.add("excluded", "dropped", "train", list("abcdef"), "in exclude", requested=True)
    report.add("duplicate", "dropped", "train", list("ghi"), "a copy", remedy="Set clean=False.")
    report.refuse_heavy_loss("train", kept=3)
    with pytest.raises(DataError, match="3 of 5 .* duplicate.*clean=False"):
        report.refuse_heavy_loss("train", kept=2)
