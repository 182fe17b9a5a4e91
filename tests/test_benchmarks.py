"""The benchmarks page and the results that it is made from. Nothing is timed here."""

import sys

from benchmarks import harness, page


def test_the_page_shows_the_recorded_results():
    text = page.PAGE.read_text(encoding="utf-8")
    assert page.with_tables(text) == text, "Run `python -m benchmarks.chart`."
    shown = {name for table in page.TABLE.finditer(text) for name in table[2].split()}
    assert {path.stem for path in page.RESULTS.glob("*.json")} <= shown


def test_a_recorded_result_becomes_a_row(tmp_path, monkeypatch):
    monkeypatch.setattr(page, "RESULTS", tmp_path)
    monkeypatch.setattr(harness, "_commit", lambda: "abc1234")
    monkeypatch.setattr(sys, "argv", ["made_up.py", str(tmp_path / "photos"), "--model=org/name"])
    peers = {"A, 0 workers": [100], "B": [200], "A, 2 workers": [400]}
    harness.record("Reading", "rows/s", [1], peers)
    harness.record("Opening", "s", [2], {"A": [1], "B": [8]})
    harness.record("Reading", "rows/s", [900, 2000, 1000], peers)

    lines = page.with_tables("<!-- results: made_up -->\nold\n<!-- end -->").splitlines()
    assert lines[4:6] == [
        "| Reading | 1,000 rows/s (900–2,000) | A, 2 workers | 400 rows/s | **2.50x** | B 5.0x |",
        "| Opening | 2 s | A | 1 s | **0.50x** | B 4.0x |",
    ]
    assert "abc1234, by `python -m benchmarks.made_up photos --model=org/name`" in lines[7]
