"""Local files whose rows are not in memory."""

import mmap
import sys
import threading
from ctypes import string_at
from functools import partial

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from datamodules import ImageFolderDataModule, MemmapDataModule
from datamodules.cache import Mapped, read_ahead
from tests.training import as_bytes, ready

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="has no madvise")

ROWS = np.arange(300 * 1024, dtype=np.float32).reshape(300, -1)
SIZES = st.sampled_from([1, 100, 4096, 5000, 150_528])


def pages(starts, stops):
    spans = zip(starts // mmap.PAGESIZE, -(-stops // mmap.PAGESIZE), strict=True)
    return [page for start, stop in spans for page in range(start, stop)]


@given(st.lists(st.tuples(st.integers(0, 1 << 20), SIZES), min_size=1))
def test_requests_cover_just_the_pages_of_the_spans_once(spans):
    addresses, sizes = np.array(spans).T
    starts, stops = read_ahead.page_spans(addresses, sizes)
    assert pages(starts, stops) == sorted(set(pages(addresses, addresses + sizes)))
    assert not (starts % mmap.PAGESIZE).any() and (stops - starts).max() <= 128 << 10


class ColdDisk:
    """Only the first probe misses. Later ones hit, as they do by luck in a half-cached file."""

    def __init__(self, monkeypatch):
        self.pages, self.free_memory, probes = [], 0, iter([True])
        monkeypatch.setattr(read_ahead, "_SMALLEST_PROBED_BYTES", 0)
        monkeypatch.setattr(read_ahead, "_WINDOW_BYTES", 80_000)
        monkeypatch.setattr(read_ahead, "will_need", self.will_need)
        monkeypatch.setattr(read_ahead, "free_memory", lambda: self.free_memory)
        monkeypatch.setattr(read_ahead._FromDisk, "_misses", lambda *_: next(probes, False))

    def will_need(self, starts, stops):
        self.pages += pages(starts, stops)

    def has_read(self, content):
        """Whether these bytes lie in the pages that were requested."""
        requested = sorted(set(self.pages))
        return content in b"".join(string_at(n * mmap.PAGESIZE, mmap.PAGESIZE) for n in requested)


@pytest.fixture
def disk(monkeypatch):
    return ColdDisk(monkeypatch)


@pytest.fixture
def arrays(tmp_path):
    np.save(tmp_path / "x.npy", ROWS)
    return partial(MemmapDataModule, tmp_path / "x.npy", val_split=0, batch_size=10, num_workers=0)


@pytest.mark.parametrize("block_shuffle", [None, 8])
def test_each_missing_row_is_requested_before_it_is_read(disk, arrays, block_shuffle):
    firsts = []
    for batch in ready(arrays(block_shuffle=block_shuffle)).train_dataloader():
        firsts += batch[:, 0].tolist()
        assert disk.has_read(batch[-1].numpy().tobytes())
    assert sorted(firsts) == ROWS[:, 0].tolist()


def test_a_file_that_fits_in_memory_is_read_from_front_to_back(disk, arrays, monkeypatch):
    disk.free_memory, touched, swept = 1 << 40, [], threading.Event()

    def touch(file, start, stop):
        touched.append((start, stop))
        if sum(stop - start for start, stop in touched) >= ROWS.nbytes:
            swept.set()

    monkeypatch.setattr(Mapped, "touch", touch)
    for _ in ready(arrays()).train_dataloader():
        assert swept.wait(60)
    starts, stops = np.array(sorted(touched)).T
    assert (starts[1:] == stops[:-1]).all() and stops[-1] - starts[0] == ROWS.nbytes
    assert not disk.pages


def test_photos_beyond_memory_are_requested_and_give_the_same_batches(tmp_path, monkeypatch):
    photos = np.random.default_rng(0).integers(0, 256, (10, 40, 40, 3), np.uint8)
    for number, pixels in enumerate(photos):
        (folder := tmp_path / "photos" / str(number % 2)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(folder / f"{number}.png")
    make = partial(ImageFolderDataModule, tmp_path / "photos", image_size=40, val_split=0)
    expected = list(map(as_bytes, ready(make(storage="raw")).train_dataloader()))
    disk, loader = ColdDisk(monkeypatch), ready(make(storage="raw")).train_dataloader()
    assert list(map(as_bytes, loader)) == expected
    assert all(disk.has_read(pixels.tobytes()) for pixels in photos)
