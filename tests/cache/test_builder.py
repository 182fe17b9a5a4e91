import pickle
import shutil
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import suppress
from ctypes import string_at
from functools import partial
from multiprocessing import get_context

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from datamodules.cache import (
    Blobs,
    Cache,
    DamagedCacheError,
    Entry,
    Unit,
    UnitResult,
    entries,
    stable_groups,
    write_blobs,
)
from datamodules.cache.executors import building_on
from tests.cache.damage import DAMAGES, damage

ROW = np.dtype([("number", "u1"), ("pair", "f8", 2)], align=True)


def blobs_of(number):
    return [np.random.default_rng([number, n]).bytes(n * 50_001) for n in range(number % 4)]


def work(folder, number):
    rows = np.zeros(number % 3, ROW)
    rows["number"] = number
    arrays = {"values.npy": np.full((number, 2), number), "rows.npy": rows}
    return UnitResult(arrays, (number,), write_blobs(folder, blobs_of(number)))


def build_entry(root, numbers, work=work, stop_after=None):
    def build(draft):
        def stopping_map(work, tasks):
            for count, result in enumerate(map(work, tasks)):
                if count == stop_after:
                    raise KeyboardInterrupt
                yield result

        units = (Unit(number, number) for number in numbers)
        new = []
        built = draft.build_units(
            units, partial(work, draft.inbox), map_here=stopping_map, on_result=new.append
        )
        assert [unit.details for unit in built] == [[number] for number in numbers]
        return {"new": [result.details[0] for result in new]}

    return Cache(root).entry("test", "/a/source", {}, numbers, build, bulk=["values.npy"])


def assert_holds(entry, numbers):
    assert entry.mapped("values.npy")[:][:, 0].tolist() == np.repeat(numbers, numbers).tolist()
    rows = entry.mapped("rows.npy").array["number"]
    assert rows.tolist() == [n for n in numbers for _ in range(n % 3)]
    blobs = pickle.loads(pickle.dumps(Blobs(entry)))
    expected = [blob for number in numbers for blob in blobs_of(number)]
    addresses = blobs.addresses(np.arange(len(blobs))).tolist()
    assert list(map(string_at, addresses, blobs.sizes.tolist())) == expected
    assert [blobs[n].tobytes() for n in range(len(blobs))] == expected
    assert len(list(entry.folder.glob("*pack*"))) == (0 if entry.store else len(numbers))


numbers = st.lists(st.integers(0, 9), min_size=1, max_size=6)


@settings(max_examples=25, deadline=None, derandomize=True)
@given(numbers, numbers, st.integers(0, 5), numbers)
def test_any_history_of_builds_and_kills_ends_as_one_build(
    tmp_path_factory, first, killed, stop_after, last
):
    root = tmp_path_factory.mktemp("cache")
    build_entry(root, first)
    with suppress(KeyboardInterrupt):
        build_entry(root, killed, stop_after=stop_after)
    entry = build_entry(root, last)
    assert_holds(entry, last)
    assert entry.key == build_entry(root / "fresh", last).key


def test_an_update_builds_only_new_units_and_links_the_other_packs(tmp_path):
    inode = (build_entry(tmp_path, [1, 2, 3]).folder / "pack-2.bin").stat().st_ino
    entry = build_entry(tmp_path, [7, 3, 1])
    assert entry.details["new"] == [7]
    assert (entry.folder / "pack-1.bin").stat().st_ino == inode
    assert len(list(tmp_path.rglob("manifest.json"))) == 1


def test_a_killed_build_goes_on_from_what_is_whole(tmp_path):
    numbers, rng = [1, 2, 3, 7, 6], np.random.default_rng(0)
    with pytest.raises(KeyboardInterrupt):
        build_entry(tmp_path / "killed", numbers, stop_after=3)
    files = [path.relative_to(tmp_path / "killed") for path in tmp_path.glob("*/*/*.draft/*")]
    for at, (file, how) in enumerate((file, how) for file in files for how in DAMAGES):
        root = shutil.copytree(tmp_path / "killed", tmp_path / str(at))
        damage(root / file, how, rng)
        assert_holds(build_entry(root, numbers), numbers)
    assert build_entry(tmp_path / "killed", numbers).details["new"] == [7, 6]


def test_a_killed_build_is_used_whatever_has_changed_and_however_often_it_is_killed(tmp_path):
    for numbers, stop_after in (([1, 2, 3, 7, 6], 2), ([5, 1, 2, 3, 7, 6], 2), ([9, 8], 0)):
        with pytest.raises(KeyboardInterrupt):
            build_entry(tmp_path, numbers, stop_after=stop_after)
    entry = build_entry(tmp_path, [6, 3, 2, 1, 5])
    assert entry.details["new"] == [6] and not list(tmp_path.rglob("*.draft"))
    assert_holds(entry, [6, 3, 2, 1, 5])


def test_a_build_that_was_killed_under_another_format_is_not_used(tmp_path, monkeypatch):
    with pytest.raises(KeyboardInterrupt):
        build_entry(tmp_path, [1, 2, 3], stop_after=2)
    monkeypatch.setattr(entries, "FORMAT_VERSION", entries.FORMAT_VERSION + 1)
    assert build_entry(tmp_path, [1, 2, 3]).details["new"] == [1, 2, 3]


@pytest.mark.parametrize(
    "pool", [ThreadPoolExecutor, partial(ProcessPoolExecutor, mp_context=get_context("fork"))]
)
def test_any_executor_gives_the_same_entry(tmp_path, pool):
    with pool(2) as executor, building_on(executor, tasks_in_flight=2):
        entry = build_entry(tmp_path, [5, 3, 6, 1])
    assert entry.key == build_entry(tmp_path / "inline", [5, 3, 6, 1]).key


def test_an_entry_holds_no_path_and_can_be_moved(tmp_path):
    moved = shutil.copytree(build_entry(tmp_path, [3, 2]).folder, tmp_path / "moved")
    assert_holds(Entry.open(moved), [3, 2])
    for path in moved.iterdir():
        assert b"/a/" not in path.read_bytes() and bytes(tmp_path) not in path.read_bytes()


@pytest.mark.parametrize("name", ["values.npy", "pack-0.bin"])
def test_damaged_bulk_data_is_not_handed_on_by_an_update(tmp_path, monkeypatch, name):
    monkeypatch.setattr(entries, "MOST_BULK_BYTES_VERIFIED_ON_OPENING", 0)
    damage(build_entry(tmp_path, [3, 2]).folder / name, "flipped", np.random.default_rng(0))
    if name == "pack-0.bin":  # A pack is linked unread, and keeps its checksums.
        with pytest.raises(DamagedCacheError, match=str(tmp_path)):
            assert_holds(build_entry(tmp_path, [3, 1]), [3, 1])
    assert_holds(build_entry(tmp_path, [3, 1]), [3, 1])


def test_an_added_item_changes_few_groups():
    hashes = np.random.default_rng(0).integers(0, 2**64, 5000, np.uint64)
    before, after = (
        [some[group].tobytes() for group in stable_groups(some, 32)]
        for some in (np.delete(hashes, 1234), hashes)
    )
    assert b"".join(after) == hashes.tobytes() and max(map(len, after)) <= 64 * 8
    assert 1 <= len(set(after) - set(before)) <= 4


def test_a_blob_that_reaches_past_its_pack_is_refused_though_its_checksum_is_right(tmp_path):
    def build(draft):
        pack = write_blobs(draft.inbox, [b"abc"])
        pack.spans[0, 1] += 1
        draft.build_units([Unit(0, 0)], lambda _: UnitResult({}, blobs=pack))
        return {}

    with pytest.raises(DamagedCacheError, match="spans"):
        Blobs(Cache(tmp_path).entry("test", "", {}, 0, build))
