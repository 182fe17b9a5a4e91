import multiprocessing
import os
import pickle
import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from datamodules import DataError
from datamodules.cache import Cache, DamagedCacheError, Mapped, entries
from datamodules.cache.checksums import BLOCK_BYTES
from datamodules.cache.mapped import Tripwires

ROWS = np.arange(90_000).reshape(-1, 3)
HEADER_BYTES = 128


@pytest.fixture(autouse=True, scope="module")
def verified_as_read():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(entries, "MOST_BULK_BYTES_VERIFIED_ON_OPENING", 0)
        yield


def open_rows(root):
    def build(draft):
        np.save(draft.folder / "rows.npy", ROWS)
        return {}

    return Cache(root).entry("rows", "", {}, 0, build, bulk=["*.npy"]).mapped("rows.npy")


def damaged_at(root, row):
    with open_rows(root).path.open("r+b") as file:
        file.seek(HEADER_BYTES + row * ROWS[0].nbytes)
        file.write(b"\xff" * 8)
    return open_rows(root)


row = st.integers(-len(ROWS), len(ROWS) - 1)
index = st.one_of(
    row,
    st.lists(row, max_size=9).map(lambda rows: np.array(rows, np.int32)),
    st.slices(len(ROWS)),
    st.tuples(row, st.integers(0, 2)),
)


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.integers(3000, len(ROWS) - 1), st.lists(index, max_size=4))
def test_no_index_gives_a_damaged_value(tmp_path_factory, bad_row, indices):
    rows = damaged_at(tmp_path_factory.mktemp("cache"), bad_row)
    with pytest.raises(DamagedCacheError, match="rows.npy"):
        for some in [*indices, bad_row]:
            assert np.array_equal(rows[some], ROWS[some])


def test_only_the_blocks_asked_for_are_verified_and_damage_gets_a_rebuild(tmp_path):
    first_of_third_block = (2 * BLOCK_BYTES - HEADER_BYTES) // ROWS[0].nbytes + 1
    rows = pickle.loads(pickle.dumps(damaged_at(tmp_path, first_of_third_block)))
    rows.checked([0, 20_000], [first_of_third_block - 1, 5000])
    with pytest.raises(IndexError):
        rows.checked([len(ROWS) - 1], [2])
    with pytest.raises(DamagedCacheError, match=str(tmp_path)):
        rows.checked([0], [first_of_third_block + 1])
    assert np.array_equal(open_rows(tmp_path).array, ROWS)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_what_a_forked_worker_verified_is_not_verified_again(tmp_path):
    open_rows(tmp_path)
    rows = open_rows(tmp_path)
    assert not rows._checksums.verified.all()
    worker = multiprocessing.get_context("fork").Process(target=lambda: rows.array)
    worker.start()
    worker.join()
    assert rows._checksums.verified.all()


@pytest.mark.parametrize("read", [lambda m: m[-1], lambda m: m.array, lambda m: m.checked(0)])
def test_a_file_that_is_made_shorter_is_named(tmp_path, read):
    np.save(tmp_path / "mine.npy", ROWS)
    for mapped in (Mapped(tmp_path / "mine.npy"), open_rows(tmp_path)):
        read(mapped)
        os.truncate(mapped.path, 1000)
        with pytest.raises(DataError, match=mapped.path.name):
            read(mapped)


@pytest.mark.skipif(sys.platform == "win32", reason="has no such limit")
def test_more_files_are_mapped_than_may_be_open(tmp_path):
    import resource

    np.save(tmp_path / "mine.npy", ROWS)
    before = resource.getrlimit(resource.RLIMIT_NOFILE)
    lowered = 2 * len(os.listdir("/dev/fd")) + 60, before[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, lowered)
    try:
        maps = [Mapped(tmp_path / "mine.npy") for _ in range(lowered[0] + 1)]
        assert resource.getrlimit(resource.RLIMIT_NOFILE) == lowered
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, before)
    assert np.array_equal(maps[-1].array, ROWS)
    os.truncate(tmp_path / "mine.npy", 1000)
    with pytest.raises(DataError, match="shorter"):
        maps[-1][-1]


@pytest.mark.parametrize("length", [3, 500])
def test_runs_are_joined(tmp_path, length):
    runs = open_rows(tmp_path).runs(np.array([900, 5, 7]), [length, 0, length])
    assert np.array_equal(runs, np.concatenate([ROWS[900:][:length], ROWS[7:][:length]]))


@pytest.mark.skipif(not hasattr(os, "memfd_create"), reason="needs Linux")
@pytest.mark.parametrize("size", [0, 4096, 8192, 9000, 9499])
def test_a_file_among_many_that_loses_any_value_trips_its_wire(tmp_path, size):
    for number in range(3):
        (tmp_path / str(number)).write_bytes(b"x" * 9500 + bytes(500))
    wires = Tripwires([None, *(Mapped(tmp_path / str(number), np.uint8) for number in range(3))])
    assert wires.are_intact(np.arange(4))
    os.truncate(tmp_path / "1", size)
    assert wires.are_intact(np.array([0, 1, 3]))
    assert not any(wires.are_intact(np.array(some)) for some in ([2], [1, 2], [0, 1, 2, 3, 3]))
