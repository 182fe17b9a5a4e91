import errno
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from datamodules import DataError
from datamodules.cache import Cache
from recipes.command import main


def write_numbers(draft):
    np.save(draft.folder / "numbers.npy", np.arange(100_000))
    return {"had_previous": draft.previous is not None}


def entry(root, stamp=0, build=write_numbers, **settings):
    return Cache(root).entry("numbers", "/some/source", settings, stamp, build)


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
