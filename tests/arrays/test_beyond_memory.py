import mmap
from functools import partial

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from datamodules.arrays import read_ahead
from datamodules.arrays.read_ahead import ReadAhead
from datamodules.loading import paging
from datamodules.loading.block_shuffle import BLOCKS_MIXED, BlockShuffle
from datamodules.loading.rows import Rows
from tests.arrays.reading import in_order, joined, numbered, saved


@given(st.integers(1, 6000), st.integers(1, 40), st.integers(0, 99))
def test_a_block_shuffle_has_every_row_once_and_few_blocks_at_a_time(count, block_rows, key):
    rows_at = BlockShuffle(Rows(count), block_rows).for_epoch(key)
    rows = rows_at(np.arange(count))
    assert_array_equal(np.sort(rows), np.arange(count))
    assert_array_equal(rows_at(np.arange(count // 2, count)), rows[count // 2 :])
    pool = block_rows * BLOCKS_MIXED
    for start in range(0, count, pool):
        assert len(np.unique(rows[start : start + pool] // block_rows)) <= BLOCKS_MIXED + 2


def test_a_block_shuffle_mixes_sorted_data_anew_each_epoch():
    loader = in_order(np.arange(50_000), shuffle=True, block_shuffle=20).train_dataloader()
    first, second = joined(loader), joined(loader)
    assert abs(np.corrcoef(first, second)[0, 1]) < 0.1
    assert first[:256].std() > 10_000 and np.mean(np.abs(np.diff(first)) < 20) < 0.05


@pytest.fixture
def cold(tmp_path, monkeypatch):
    """Makes DataModules on a file whose rows always seem to be missing from memory."""
    path = saved(tmp_path, "x", numbered(300, 1024))
    monkeypatch.setattr(read_ahead, "_WINDOW_ROWS", 20)
    monkeypatch.setattr(ReadAhead, "_misses", lambda *_: True)
    return partial(in_order, path, shuffle=True, batch_size=10)


@pytest.mark.parametrize("block_shuffle", [None, 8])
def test_each_missing_row_is_requested_before_it_is_read(cold, monkeypatch, block_shuffle):
    spans, advice = [], []

    def advise(starts, stops, given):
        spans.append((starts, stops)) if given == mmap.MADV_WILLNEED else advice.append(given)

    monkeypatch.setattr(paging, "advise", advise)
    monkeypatch.setattr(paging, "free_memory", lambda: 0)
    probes = iter([True])  # Later ones would hit, as they do by luck in a file that is half cached.
    monkeypatch.setattr(ReadAhead, "_misses", lambda *_: next(probes, False))
    data, rows = cold(block_shuffle=block_shuffle), []
    first_row = data.parts["train"].data.arrays.inputs[""].addresses[0, 0]
    for batch in data.train_dataloader():
        rows += (batch[:, 0].long() // 1024).tolist()
        for place in first_row + batch[:, 0].long().numpy() * 4:
            assert any(((start <= place) & (place < stop)).any() for start, stop in spans.copy())
    assert sorted(rows) == list(range(300))
    assert advice == [mmap.MADV_RANDOM, mmap.MADV_NORMAL]


def test_a_file_that_fits_in_memory_is_read_from_front_to_back(cold, monkeypatch):
    swept, sweep = [], read_ahead._sweep
    monkeypatch.setattr(read_ahead, "_SWEEP_BYTES", 50_000)
    monkeypatch.setattr(read_ahead, "_sweep", lambda *a: (swept.append(a[0].copy()), sweep(*a)))
    monkeypatch.setattr(paging, "free_memory", lambda: 1 << 40)
    assert len(joined(cold().train_dataloader())) == 300
    assert b"".join(span for _, span in max(swept, key=len)) == numbered(300, 1024).tobytes()
