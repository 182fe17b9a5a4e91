import errno
import json
import os
import pickle
import subprocess
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from datamodules import DataError
from datamodules.cache import Cache, entries, slots
from recipes.command import main


def write_numbers(draft):
    np.save(draft.folder / "numbers.npy", np.arange(100_000))
    return {"had_previous": draft.previous is not None}


def entry(folder, stamp=0, build=write_numbers, **settings):
    return Cache(folder).entry("numbers", "/some/source", settings, stamp, build)


def test_racing_builders_build_once(tmp_path):
    builds = []

    def build(draft):
        builds.append(draft)
        return write_numbers(draft)

    with ThreadPoolExecutor(4) as pool:
        folders = set(pool.map(lambda _: entry(tmp_path, build=build).folder, range(4)))
    assert len(builds) == len(folders) == 1


def test_a_new_stamp_replaces_the_entry_and_other_settings_do_not(tmp_path):
    old, other = entry(tmp_path), entry(tmp_path, size=2)
    still_open = old.mapped("numbers.npy")
    assert entry(tmp_path, stamp=1).details["had_previous"]
    assert pickle.loads(pickle.dumps(still_open))[-1] == 99_999  # As a spawned worker would.
    old_folder = old.folder
    del old, still_open
    entry(tmp_path, stamp=1)
    assert not old_folder.exists() and other.folder.exists()
    newer_folder = entry(tmp_path, stamp=1).folder
    entry(tmp_path, stamp=2)
    assert not newer_folder.exists()


@pytest.mark.parametrize(
    ("fault", "raised"),
    [(KeyboardInterrupt(), KeyboardInterrupt), (OSError(errno.ENOSPC, "No space"), DataError)],
)
def test_an_interrupted_build_leaves_nothing_behind(tmp_path, fault, raised):
    def build(draft):
        write_numbers(draft)
        raise fault

    with pytest.raises(raised):
        entry(tmp_path, build=build)
    assert not list(tmp_path.rglob("*.npy"))


def test_too_little_space_and_an_unusable_folder_are_named(tmp_path):
    with pytest.raises(DataError, match="MB free"):
        entry(tmp_path, build=lambda draft: draft.require_space(1 << 60))
    (tmp_path / "file").touch()
    with pytest.raises(DataError, match="cache_dir"):
        entry(tmp_path / "file" / "cache")


def test_a_mapped_array_pickles_as_its_path(tmp_path):
    pickled = pickle.dumps(entry(tmp_path).mapped("numbers.npy"))
    assert len(pickled) < 1000 and pickle.loads(pickled)[5] == 5


def test_the_command_lists_and_clears_only_what_is_cache(tmp_path, capsys):
    cached, foreign = entry(tmp_path).folder, tmp_path / f"mine-{'0' * 20}"
    foreign.mkdir()
    main(["cache", "--cache_dir", str(tmp_path)])
    assert "/some/source" in capsys.readouterr().out
    main(["cache", "clear", "other", "--cache_dir", str(tmp_path)])
    assert cached.exists()
    main(["cache", "clear", "--cache_dir", str(tmp_path)])
    assert not cached.exists() and foreign.exists()


def test_clearing_spares_what_a_job_reads(tmp_path, capsys):
    for_a_worker = pickle.dumps(numbers := entry(tmp_path).mapped("numbers.npy"))
    main(["cache", "clear", "--cache_dir", str(tmp_path)])
    assert "stays" in capsys.readouterr().out
    assert pickle.loads(for_a_worker)[7] == numbers[7] == 7


def test_jobs_start_while_others_clear_and_replace_their_cache(tmp_path):
    done = threading.Event()

    def clear():
        while not done.is_set():
            main(["cache", "clear", "--cache_dir", str(tmp_path)])

    def job(stamp):
        numbers = entry(tmp_path, stamp % 2).mapped("numbers.npy")
        return pickle.loads(pickle.dumps(numbers))[-1]

    with ThreadPoolExecutor(4) as pool:
        clearing = pool.submit(clear)
        try:
            assert set(pool.map(job, range(30))) == {99_999}
        finally:
            done.set()
        clearing.result()


def test_the_command_needs_no_lock_file(tmp_path, capsys):
    slot = entry(tmp_path).folder.parent
    (slot / "lock").unlink()  # As filelock does on Windows.
    main(["cache", "clear", "--cache_dir", str(tmp_path)])
    assert "/some/source" in capsys.readouterr().out
    assert [path.name for path in tmp_path.iterdir()] == ["CACHEDIR.TAG"]


def test_another_user_reads_an_entry_and_never_replaces_it(tmp_path, monkeypatch):
    first = entry(tmp_path).folder
    other_user = slots.user() + 1
    monkeypatch.setattr(slots, "user", lambda: other_user)
    assert entry(tmp_path).folder == first
    own = entry(tmp_path, stamp=1).folder
    assert first.exists() and own.parent != first.parent
    assert entry(tmp_path, stamp=1, build=None).folder == own


def test_only_folders_that_hold_nothing_but_cache_are_tagged(tmp_path):
    (tmp_path / "photo.jpg").touch()
    slots = [entry(folder).folder.parent for folder in (tmp_path, tmp_path / "cache")]
    assert {tag.parent for tag in tmp_path.rglob("CACHEDIR.TAG")} == {*slots, tmp_path / "cache"}


def test_every_file_is_synced_before_the_entry_appears(tmp_path, monkeypatch):
    synced, fsync = set(), os.fsync

    def record(descriptor):
        if any(tmp_path.glob("*/*.draft")):
            synced.add(os.fstat(descriptor).st_ino)
        fsync(descriptor)

    monkeypatch.setattr(entries.os, "fsync", record)
    folder = entry(tmp_path).folder
    assert synced >= {path.stat().st_ino for path in (folder, *folder.iterdir())}


def test_the_cache_is_imported_without_torch():
    code = "import sys, recipes.command_line.cache; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_an_entry_of_the_second_format_is_replaced(tmp_path):
    slot = entry(tmp_path).folder.parent
    (old := next(slot.glob("*/manifest.json"))).write_text(json.dumps({"format": 2}))
    old.parent.rename(slot / ("2" * 20))
    assert not entry(tmp_path).details["had_previous"]
    assert len(list(slot.glob("*/manifest.json"))) == 1


def test_a_range_of_shards_that_grows_keeps_one_cache(tmp_path):
    def built(shards):
        return Cache(tmp_path).entry("numbers", f"/data/{shards}.tar", {}, shards, write_numbers)

    assert not built("{000..089}").details["had_previous"]
    assert not built("{090..099}").details["had_previous"]
    assert built("{000..120}").details["had_previous"]
    assert len(list(tmp_path.glob("*/*/manifest.json"))) == 2


@pytest.mark.skipif(sys.platform == "win32", reason="has no modes")
@pytest.mark.parametrize(
    ("folder_mode", "file_mode", "slot_mode"),
    [(0o755, 0o644, 0o755), (0o755, 0o640, 0o750), (0o700, 0o644, 0o700), (0o755, 0o600, 0o700)],
)
def test_a_cache_is_no_more_readable_than_its_source(tmp_path, folder_mode, file_mode, slot_mode):
    before = os.umask(0o022)
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        (source := Path(folder, "data.csv")).touch(file_mode)
        os.chmod(folder, folder_mode)
        cache = Cache(tmp_path)
        made = [
            cache.entry("numbers", name, {}, 0, write_numbers) for name in (str(source), "mean")
        ]
    os.umask(before)
    assert {one.folder.parent.stat().st_mode & 0o777 for one in made} == {slot_mode}
