import mmap

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from datamodules.loading.paging import page_spans

SIZES = st.sampled_from([1, 100, 4096, 5000, 150_528])


@given(st.lists(st.tuples(st.integers(0, 1 << 20), SIZES), min_size=1))
def test_requests_cover_just_the_pages_of_the_stretches_once(stretches):
    def pages(starts, stops):
        spans = zip(starts // mmap.PAGESIZE, -(-stops // mmap.PAGESIZE), strict=True)
        return [page for start, stop in spans for page in range(start, stop)]

    addresses, sizes = np.array(stretches).T
    starts, stops = page_spans(addresses, sizes)
    assert pages(starts, stops) == sorted(set(pages(addresses, addresses + sizes)))
    assert not (starts % mmap.PAGESIZE).any() and (stops - starts).max() <= 128 << 10
