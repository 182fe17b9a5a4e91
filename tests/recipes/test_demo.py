import re

import pytest

from recipes import demo


def test_the_demo_cleans_its_folder_and_learns(tmp_path, capsys):
    demo.main(["--epochs=2", f"--out={tmp_path}"])
    printed = capsys.readouterr().out
    for line in ("3 unreadable", "1 duplicate", "2 conflict", "1 leak"):
        assert f"dropped {line}" in printed
    assert float(re.search(r"Test accuracy: ([\d.]+)%", printed)[1]) > 80
    assert (tmp_path / "train/star").is_dir()


def test_the_demo_does_not_write_among_existing_files(tmp_path, capsys):
    (tmp_path / "mine.txt").touch()
    with pytest.raises(SystemExit):
        demo.main([f"--out={tmp_path}"])
    assert "is in use" in capsys.readouterr().err
