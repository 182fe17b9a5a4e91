"""An output never replaces an input, or a file that this package did not write."""

import pytest

from datamodules import DataError
from datamodules.common.outputs import claim_file
from tests.inspection.support import numbers


def test_a_report_replaces_only_an_earlier_report(tmp_path):
    numbers().inspect(tmp_path)
    numbers(30).inspect(tmp_path)
    page = tmp_path / "report.html"
    assert "<b>30</b>" in page.read_text()
    page.write_text("<p>My thesis</p>")
    for write in (lambda: numbers().inspect(tmp_path), lambda: numbers().show_batch().save(page)):
        with pytest.raises(DataError, match="did not write"):
            write()
    assert page.read_text() == "<p>My thesis</p>"


def test_tuning_refuses_to_replace_a_config_before_it_starts(tmp_path):
    (config := tmp_path / "run.yaml").write_text(
        "data:\n  batch_size: 4\ntrainer:\n  max_epochs: 2\n"
    )
    with pytest.raises(DataError, match="did not write"):
        numbers().tune(out=config)


def test_an_input_is_refused_under_any_name(tmp_path):
    (labels := tmp_path / "labels.csv").write_text("a,b\n")
    (tmp_path / "link.csv").symlink_to(labels)
    with pytest.raises(DataError, match="one of the inputs"):
        claim_file("out", tmp_path / "link.csv", lambda _: True, [labels])
