import os
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import ImageFile

from datamodules import DataError
from datamodules.cache import entries
from datamodules.images import formats
from datamodules.images.storage import build, copies, store
from datamodules.images.storage.decoders import png
from tests.images.photos import (
    any_classes,
    decibels,
    encoded,
    picture,
    pixels_of,
    put,
    reported,
    write,
)

NAMES = [f"a/{number}.png" for number in range(10)]


def store_of(dm):
    return dm.parts["train"].data.store


def decoded_by(dm):
    return store_of(dm).entry.details["decoded"]


def assert_shows_the_files(dm, seeds):
    seen = pixels_of(dm)
    assert seen.keys() == seeds.keys()
    assert all(np.array_equal(seen[name], picture(seed)) for name, seed in seeds.items())


def test_a_warm_start_opens_no_image(tmp_path, monkeypatch):
    any_classes(write(tmp_path, *NAMES)).prepare_data()
    monkeypatch.setattr("datamodules.images.samples.originals.read_file", None)
    assert len(pixels_of(any_classes(tmp_path, seed=3, batch_size=4))) == 10


def test_an_update_decodes_only_what_changed(tmp_path):
    seeds = {name: name for name in NAMES}
    any_classes(write(tmp_path, *NAMES), image_size=(12, 16)).prepare_data()
    for turn in range(10):
        removed, changed, added = NAMES[turn], max(seeds), f"a/new{turn}.png"
        (tmp_path / removed).unlink()
        del seeds[removed]
        seeds |= {changed: f"changed {turn}", added: f"added {turn}"}
        for name in (changed, added):
            put(tmp_path / name, picture(seeds[name]))
        dm = any_classes(tmp_path, image_size=(12, 16))
        assert decoded_by(dm) == 2
        assert_shows_the_files(dm, seeds)
    packs = store_of(dm).entry.folder.glob("pack-*")
    assert sum(pack.stat().st_size for pack in packs) == 10 * 12 * 16 * 3


def test_a_file_swapped_for_one_of_the_same_size_and_date_is_noticed(tmp_path):
    for seed in range(2):
        os.utime(put(tmp_path / "a.bmp", picture(seed)), (0, 0))
        assert_shows_the_files(any_classes(tmp_path, image_size=(12, 16)), {"a.bmp": seed})


def test_a_stopped_build_goes_on_from_where_it_stopped(tmp_path, monkeypatch):
    root, ingest = write(tmp_path, *NAMES), build.ingest

    def stopped_at_the_last(originals, row, *arguments):
        if row == 9:
            raise KeyboardInterrupt
        return ingest(originals, row, *arguments)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(build, "ingest", stopped_at_the_last)
        any_classes(root, image_size=(12, 16)).prepare_data()
    dm = any_classes(root, image_size=(12, 16))
    assert 1 <= decoded_by(dm) <= 2 * build.SMALLEST_UNIT
    assert_shows_the_files(dm, {name: name for name in NAMES})


def test_class_folders_that_swap_names_are_noticed(tmp_path):
    for name in ("a/0.bmp", "b/0.bmp"):
        os.utime(put(tmp_path / name, picture(name)), (0, 0))
    any_classes(tmp_path, image_size=(12, 16)).prepare_data()
    for old, new in ("ac", "ba", "cb"):
        (tmp_path / old).rename(tmp_path / new)
    swapped = {"a/0.bmp": "b/0.bmp", "b/0.bmp": "a/0.bmp"}
    assert_shows_the_files(any_classes(tmp_path, image_size=(12, 16)), swapped)


@pytest.mark.parametrize("first_may_read", [True, False])
def test_users_who_share_a_cache_each_get_what_they_may_read(tmp_path, monkeypatch, first_may_read):
    root = write(tmp_path, *NAMES)
    secret, access = str(root / NAMES[3]), os.access

    def limited_access(path, *arguments, **options):
        return path != secret and access(path, *arguments, **options)

    def limited_read(path):
        if path == secret:
            raise formats.Unavailable(formats.NO_PERMISSION)
        return formats.read_file(path)

    for may_read in (first_may_read, not first_may_read) * 2:
        with monkeypatch.context() as patch:
            if not may_read:
                patch.setattr(os, "getgroups", lambda: [54321])
                patch.setattr(os, "access", limited_access)
                patch.setattr("datamodules.images.samples.originals.read_file", limited_read)
            dm = any_classes(root, image_size=(12, 16))
            dm.prepare_data()
        assert reported(dm) == ({} if may_read else {NAMES[3]: "unreadable"})
        assert_shows_the_files(dm, {name: name for name in NAMES if may_read or name != NAMES[3]})


@pytest.mark.parametrize("error", [PermissionError, MemoryError])
def test_a_failure_of_the_moment_is_tried_again(tmp_path, monkeypatch, error):
    root = write(tmp_path, *NAMES)
    cursed = root / NAMES[3]
    module, name, working, argument = {
        PermissionError: (formats, "open", open, str(cursed)),
        MemoryError: (png, "decode", png.decode, cursed.read_bytes()),
    }[error]

    def failing(first, *others, **options):
        if first == argument:
            raise error
        return working(first, *others, **options)

    with monkeypatch.context() as patch:
        patch.setattr(module, name, failing, raising=False)
        for _cold_then_warm in range(2):
            assert reported(any_classes(root, image_size=(12, 16))) == {NAMES[3]: "unreadable"}
    for _updated_then_warm in range(2):
        dm = any_classes(root, image_size=(12, 16))
        assert decoded_by(dm) <= 1
        assert_shows_the_files(dm, {name: name for name in NAMES})


@pytest.mark.parametrize("storage", ["raw", "jpeg"])
def test_damaged_pixels_are_refused_when_first_read_and_rebuilt(tmp_path, monkeypatch, storage):
    monkeypatch.setattr(entries, "MOST_BULK_BYTES_VERIFIED_ON_OPENING", 0)
    dm = any_classes(write(tmp_path, *NAMES), storage=storage)
    expected = pixels_of(dm)
    with (store_of(dm).entry.folder / "pack-0.bin").open("r+b") as pack:
        pack.write(b"damage")
    del dm
    with pytest.raises(DataError, match="is damaged"):
        pixels_of(any_classes(tmp_path, storage=storage))
    rebuilt = pixels_of(any_classes(tmp_path, storage=storage))
    assert all(np.array_equal(rebuilt[name], expected[name]) for name in NAMES)


@pytest.mark.parametrize(
    ("field", "value"), [("shape", 4000), ("shape", -1), ("channels", 4), ("encoding", 9)]
)
def test_an_index_that_points_past_its_pixels_is_refused(tmp_path, monkeypatch, field, value):
    def spoil(records, originals):
        records[field][2] = value

    monkeypatch.setattr(copies, "settle_exact_hashes", spoil)
    with pytest.raises(DataError, match=r"is damaged: index\.npy"):
        any_classes(write(tmp_path, *NAMES)).prepare_data()


def test_the_cache_shrinks_to_max_size_and_never_enlarges(tmp_path):
    put(tmp_path / "large.jpg", picture(0, 300, 200))
    put(tmp_path / "small.png", picture(1, 5, 7))
    shapes = [
        store_of(any_classes(tmp_path, **given)).records["shape"].tolist()
        for given in ({}, {"max_size": 40}, {"transform": abs})
    ]
    assert shapes == [[[24, 16], [5, 7]], [[60, 40], [5, 7]], [[300, 200], [5, 7]]]


def test_auto_storage_turns_to_jpeg_only_for_jpegs_of_a_large_set(tmp_path, monkeypatch):
    put(tmp_path / "a.jpg", picture(0))
    put(tmp_path / "b.png", picture(1))
    assert store_of(any_classes(tmp_path)).records["encoding"].tolist() == [store.PIXELS] * 2
    monkeypatch.setattr(build, "LARGEST_AUTO_RAW_BYTES", 1500)
    put(tmp_path / "c.png", picture(2))
    dm = any_classes(tmp_path, image_size=(12, 16))
    assert store_of(dm).records["encoding"].tolist() == [store.JPEG, store.PIXELS, store.PIXELS]
    assert np.array_equal(pixels_of(dm)["b.png"], picture(1))
    assert decibels(pixels_of(dm)["a.jpg"], picture(0)) > 20


def test_free_disk_is_checked_before_anything_is_decoded(tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=5000))
    monkeypatch.setattr(build, "ingest", None)
    with pytest.raises(DataError, match=r"The cache needs .* free"):
        any_classes(write(tmp_path, *NAMES)).prepare_data()


def test_the_source_folder_is_only_read(tmp_path):
    def state():
        return {path: path.stat().st_ctime_ns for path in (tmp_path, *tmp_path.rglob("*"))}

    for path in (write(tmp_path, *NAMES), *tmp_path.rglob("*")):
        path.chmod(0o555)
    before = state()
    assert len(pixels_of(any_classes(tmp_path))) == 10
    assert state() == before


@pytest.mark.parametrize("content", [b"", picture(0, 4, 4), picture("of the same size")])
def test_an_original_that_changes_during_training_is_named(tmp_path, content):
    dm = any_classes(write(tmp_path, *NAMES), storage="none")
    dm.prepare_data()
    put(tmp_path / NAMES[3], content)
    with pytest.raises(DataError, match=r"3\.png has changed"):
        list(dm.train_dataloader())


def test_files_that_were_away_after_the_listing_are_not_cached_as_unreadable(tmp_path):
    root = write(tmp_path / "photos", *NAMES, "b/0.png", "c/0.png")
    dm = any_classes(root)
    assert dm.classes == ["a", "b", "c"]
    (root / "b").rename(tmp_path / "b")
    assert dm.report.counts == {"train": 11} and dm.classes == ["a", "b", "c"]
    (tmp_path / "b").rename(root / "b")
    assert any_classes(root).report.counts == {"train": 12}


def test_a_folder_that_is_gone_by_the_time_it_is_listed_is_named(tmp_path):
    dm = any_classes(write(tmp_path / "photos", *NAMES))
    shutil.rmtree(dm.root)
    with pytest.raises(DataError, match="photos cannot be listed"):
        dm.prepare_data()


def test_a_cut_file_is_dropped_even_if_pillow_was_told_to_load_those(tmp_path, monkeypatch):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    whole = encoded(picture(0, 200, 200))
    put(write(tmp_path, *NAMES) / "a/cut.png", whole[: len(whole) // 2])
    assert reported(any_classes(tmp_path)) == {"a/cut.png": "unreadable"}
    assert ImageFile.LOAD_TRUNCATED_IMAGES
