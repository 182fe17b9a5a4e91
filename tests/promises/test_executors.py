"""A cache is the same, byte for byte, wherever it is built."""

from datamodules.cache import drafts
from tests.cache.elsewhere import WithoutTheCache, entries_in


def test_workers_with_no_disk_in_common_build_the_same_cache(case, tmp_path, monkeypatch):
    monkeypatch.setattr(drafts, "sync", lambda path: None)  # Its thread would miss the folder.
    alone, shared = (case.make(cache_dir=tmp_path / name) for name in ("alone", "shared"))
    executor = WithoutTheCache(tmp_path / "shared")
    alone.prepare()
    shared.prepare(executor)
    assert entries_in(tmp_path / "shared") == entries_in(tmp_path / "alone")
    assert shared.state_dict()["statistics"] == alone.state_dict()["statistics"]
    assert shared.summary() == alone.summary()
    assert bool(executor.tasks) == bool(entries_in(tmp_path / "alone"))
