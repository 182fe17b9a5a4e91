import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from datamodules.loading.order import BLOCKS_MIXED, BlockShuffle
from datamodules.loading.rows import Rows
from tests.arrays.reading import in_order, joined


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
