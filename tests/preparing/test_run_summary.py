import logging
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

from datamodules import MemmapDataModule


@pytest.fixture
def start(tmp_path, monkeypatch):
    """Sets a new DataModule up, as another process would, and returns it with what it printed."""
    monkeypatch.chdir(tmp_path)
    np.save("x.npy", np.arange(20, dtype=np.float32)[:, None])
    log = logging.getLogger("lightning.pytorch.utilities.rank_zero")

    def start(least=15, **options):
        large = {"large": lambda sample: sample.data[0] >= least}
        data = MemmapDataModule("x.npy", scorers=large, val_split=0, **options)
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
    Path("issues.csv").write_text(f"item,action\n{item},keep\n")
    data, whole = start(exclude="issues.csv")
    assert f"{item} " in data.summary() and f"{item} " not in whole
    assert "flagged 4 large" in whole and "flagged 4 large" in start(exclude="issues.csv")[1]


def test_with_a_read_only_cache_it_stays_whole(start):
    start(least=14)
    with mock.patch.object(Path, "write_bytes", side_effect=PermissionError):
        assert start()[1] == start()[1] and "Unchanged" not in start()[1]
