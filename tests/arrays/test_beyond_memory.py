import mmap

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from datamodules.arrays import read_ahead
from datamodules.arrays.order import BLOCKS_MIXED, BlockShuffle
from datamodules.arrays.read_ahead import ReadAhead, page_spans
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


@given(st.sets(st.integers(0, 300), min_size=1), st.sampled_from([1, 100, 4096, 5000, 150_528]))
def test_requests_cover_just_the_pages_of_the_rows(rows, size):
    def pages(starts, stops):
        spans = zip(starts // mmap.PAGESIZE, -(-stops // mmap.PAGESIZE), strict=True)
        return [page for start, stop in spans for page in range(start, stop)]

    addresses = 128 + np.array(sorted(rows)) * size
    starts, stops = page_spans(addresses, size)
    assert pages(starts, stops) == sorted(set(pages(addresses, addresses + size)))
    assert not (starts % mmap.PAGESIZE).any() and (stops - starts).max() <= 128 << 10


@pytest.mark.parametrize("block_shuffle", [None, 8])
@pytest.mark.parametrize("fits_in_memory", [True, False])
def test_missing_rows_are_requested_early_and_batches_stay_the_same(
    tmp_path, monkeypatch, fits_in_memory, block_shuffle
):
    path = saved(tmp_path, "x", numbered(300, 1024))
    options = {"shuffle": True, "batch_size": 10, "block_shuffle": block_shuffle}
    monkeypatch.setattr(ReadAhead, "_misses", lambda *_: False)
    expected = joined(in_order(path, **options).train_dataloader())
    advice, advise = [], read_ahead._advise
    monkeypatch.setattr(read_ahead, "_advise", lambda *a: (advice.append(a), advise(*a)))
    monkeypatch.setattr(read_ahead, "_WINDOW_ROWS", 20)
    monkeypatch.setattr(read_ahead, "free_memory", lambda: fits_in_memory << 40)
    monkeypatch.setattr(ReadAhead, "_misses", lambda *_: True)
    data, batches = in_order(path, **options), []
    first_row = data.parts["train"].data.table.inputs[""].addresses[0, 0]
    for batch in data.train_dataloader():
        batches.append(batch)
        for place in first_row + batch[:, 0].long().numpy() * 4:
            assert any(((a <= place) & (place < b)).any() for a, b, _ in advice.copy())
    assert_array_equal(joined(batches), expected)
    assert (advice[0][2] == mmap.MADV_WILLNEED) != fits_in_memory
