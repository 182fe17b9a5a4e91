import re

import pytest

from recipes.command_line import demo


def test_the_demo_cleans_its_folder_and_learns(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    demo.main(["--epochs=2", "--out=shapes"])
    printed = capsys.readouterr().out
    for line in ("3 unreadable", "1 duplicate", "2 conflict", "1 leak"):
        assert f"dropped {line}" in printed
    assert float(re.search(r"Test accuracy: ([\d.]+)%", printed)[1]) > 80
    assert (tmp_path / "shapes/train/star").is_dir()
    assert "also_in_test.jpg" in (tmp_path / "demo-report/report.html").read_text(encoding="utf-8")


def test_the_demo_does_not_write_among_existing_files(tmp_path, capsys):
    (tmp_path / "mine.txt").touch()
    with pytest.raises(SystemExit):
        demo.main([f"--out={tmp_path}"])
    assert "is in use" in capsys.readouterr().err
