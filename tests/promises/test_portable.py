"""Prepare once, train anywhere: without the source, or with the source in another place."""

import shutil

import pytest

from datamodules import CIFAR10DataModule
from datamodules.cache import building
from tests.training import as_bytes, ready


def outcome(data):
    """The batches, the fingerprint and the summary."""
    ready(data)
    batches = [as_bytes(b) for b in (*data.train_dataloader(), *data.val_dataloader())]
    lines = [line for line in data.summary().splitlines() if "was not found" not in line]
    return batches, data.run_settings(), lines


def forbid_building(monkeypatch, but=()):
    build = building.build

    def refusing(folder, recipe, *more):
        assert recipe.kind.startswith(but), f"{recipe.kind} was built again."
        return build(folder, recipe, *more)

    monkeypatch.setattr(building, "build", refusing)


def skip_unless_cached(case, data):
    is_cached = case.caches and getattr(data, "storage", None) != "none"
    if not (is_cached and data.checked_settings.cache.listings.are_stored):
        pytest.skip("reads its source in every epoch")


def test_a_moved_source_is_not_decoded_again(own_case, tmp_path, monkeypatch):
    first = own_case.make(cache_dir=tmp_path / "cache")
    skip_unless_cached(own_case, first)
    batches, settings, summary = outcome(first)
    moved = type(own_case)(shutil.copytree(own_case.folder, tmp_path / "moved"))
    shutil.rmtree(own_case.folder)
    # These only point to other entries, or are quick to make.
    quick = ("moved-", "listing", "samples", "annotations", "caption", "array-", "token-")
    forbid_building(monkeypatch, but=quick)
    summary = [line.replace(str(own_case.folder), str(moved.folder)) for line in summary]
    assert outcome(moved.make(cache_dir=tmp_path / "cache")) == (batches, settings, summary)


def test_a_remote_cache_and_a_copy_of_it_serve_without_the_source(own_case, tmp_path, monkeypatch):
    case, url = own_case, f"file://{tmp_path}/bucket"
    monkeypatch.setenv("DATAMODULES_CACHE", str(tmp_path / "first node"))
    first = case.make(cache_dir=url)
    skip_unless_cached(case, first)
    expected = outcome(first)
    shutil.rmtree(case.folder)
    shutil.copytree(tmp_path / "bucket", tmp_path / "copy")
    monkeypatch.setenv("DATAMODULES_CACHE", str(tmp_path / "second node"))
    forbid_building(monkeypatch)
    options = {"download": False} if isinstance(first, CIFAR10DataModule) else {}
    with pytest.raises(FileNotFoundError, match="pass require_source=False"):
        ready(case.make(cache_dir=tmp_path / "copy", **options))
    for cache_dir in (url, tmp_path / "copy"):
        data = case.make(cache_dir=cache_dir, require_source=cache_dir == url, **options)
        if cache_dir == url:
            data.load_state_dict(first.state_dict())
        found = outcome(data)
        assert found[:2] == expected[:2] and (cache_dir == url or found[2] == expected[2])
        assert f"was not found, so its data comes from the cache {cache_dir}" in data.summary()
