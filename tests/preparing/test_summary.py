import logging
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

from datamodules import MemmapDataModule
from tests.preparing.support import Given, part


@pytest.fixture
def start(tmp_path, monkeypatch):
    """Sets a new DataModule up, as another process would, and returns it with what it printed."""
    monkeypatch.chdir(tmp_path)
    np.save("x.npy", np.arange(20, dtype=np.float32)[:, None])
    log = logging.getLogger("lightning.pytorch.utilities.rank_zero")

    def start(least=15, **options):
        large = {"large": lambda sample: sample.data[0] >= least}
        options = {"val_split": 0, "subset": 18, "exclude": [0], **options}
        data = MemmapDataModule("x.npy", scorers=large, **options)
        assert data.report.flagged
        with mock.patch.multiple(log, info=mock.DEFAULT, isEnabledFor=lambda _: True) as spies:
            data.setup("fit")
        return data, spies["info"].call_args.args[0]

    return start


def test_only_a_summary_that_has_changed_is_shown_whole(start):
    data, first = start()
    assert first == data.summary()
    data, second = start()
    assert data.summary() == first
    headline, facts, advice = second.splitlines()
    assert headline == first.splitlines()[0] and "flagged 5 large" in facts
    assert "dm.summary()" in advice
    data, changed = start(least=14)
    assert changed == data.summary()
    assert start()[1] == first


def test_items_marked_keep_are_not_shown_by_a_run(start):
    item = start()[0].report.flagged[0].item
    Path("issues.csv").write_text(f"item,action\n{item},keep\ntrain/0,drop\n")
    data, whole = start(exclude="issues.csv")
    assert "flagged 5 large" in data.summary()
    assert "flagged 4 large" in whole and "flagged 4 large" in start(exclude="issues.csv")[1]


def test_with_a_read_only_cache_it_stays_whole(start):
    start(least=14)
    with mock.patch.object(Path, "write_bytes", side_effect=PermissionError):
        assert start()[1] == start()[1] and "Unchanged" not in start()[1]


def test_what_may_be_a_mistake_is_never_folded_away(start):
    np.save("test.npy", np.arange(17, 27, dtype=np.float32)[:, None])
    with pytest.warns(UserWarning, match="exclude cuts 1 of the 10 samples of your own test set"):
        (_, first), (_, second) = (start(test="test.npy", exclude=["test/9"]) for _ in range(2))
    assert "exclude cuts 1" in first.splitlines()[1] and "exclude cuts 1" in second.splitlines()[1]
    assert "Check this: flagged 3 overlap." in second and "Unchanged" in second


def test_flags_are_one_line_of_counts_after_what_changes_the_training():
    data = Given({"train": part([1, 1, 2, 3], groups=[1, 1, 0, 0])}, val_split=0)
    assert data.summary().splitlines()[1:] == [
        "  dropped 1 duplicate",
        "    train/1 (same content as train/0)",
        "  Still in use: flagged 2 no group. See dm.report.",
    ]
    assert "train/2 (it belongs to no group)" in str(data.report)


def test_the_range_of_a_regression_target_is_shown():
    prices = np.array([1500.0, 2500.0, 20000.0])
    data = Given({"train": part(range(3), target_values=prices.take)}, val_split=0)
    assert "The target ranges from 1,500 to 20,000 in training (mean 8,000)." in data.summary()
