import gzip
import struct

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from datamodules import DataError
from datamodules.arrays.shard import Shard
from datamodules.text.pretraining.files import refuse_misread
from tests.text.pretraining.conftest import TEXT
from tests.text.pretraining.reading import in_order, read

RNG = np.random.default_rng(0)
IDS = RNG.integers(3, 50_257, 5000).astype("<u2")


def litgpt(path, ids, size, filler, code=8, dtype="<u2"):
    padded = np.array([*ids, *[filler] * (size - len(ids))], dtype)
    path.write_bytes(struct.pack("<7sQBQ", b"LITPKDS", 1, code, size) + padded.tobytes())
    return path


@pytest.mark.parametrize(
    ("ids", "filler"),
    [([1, 7, 8, 1, 9, 9], 1), ([7, 8, 2, 9, 9, 2], 2), ([5, 6, 7, 8], 0), ([*range(3, 43)], 0)],
    ids=["opening token", "stop token", "padding", "full"],
)
def test_a_litgpt_file_is_read_without_its_header_and_filler(tmp_path, ids, filler):
    assert read(litgpt(tmp_path / "a.bin", ids, 40, filler)) == ids
    assert read(litgpt(tmp_path / "b.bin", ids, 40, filler, 4, "<i4")) == ids
    assert ("only fill up" in in_order(tmp_path / "a.bin").summary()) == (len(ids) < 40)


CHUNK = np.array([2, 16, 36, 56], "<u4").tobytes() + IDS[:20].tobytes()
MISREAD = {
    "text": (TEXT.encode() * 2, "one id in each byte"),
    "utf-8": ("你好，世界。The fox. ".encode()[:-1] * 200, "one id in each byte"),
    "characters": (RNG.integers(65, size=400).astype("u1").tobytes(), "one id in each byte"),
    "bytes": (RNG.bytes(4000), "one id in each byte"),
    "int64": (IDS.astype("<i8").tobytes(), "wider"),
    "few ids": ((IDS[:20] % 4).astype("<i4").tobytes(), "wider"),
    "big-endian int32": (IDS.astype(">i4").tobytes(), "wider"),
    "big-endian": (IDS.astype(">u2").tobytes(), "swapped"),
    "small big-endian": ((IDS % 200).astype(">u2").tobytes(), "swapped"),
    "magic word": (b"TOKENS01" + IDS.tobytes(), "header of an unknown format"),
    "padded header": (struct.pack("<3i1012x", 20250101, 1, 5000) + IDS.tobytes(), "header"),
    "litdata": (CHUNK, "litdata"),
    "gzip": (gzip.compress(IDS.tobytes(), mtime=0), "compressed"),
    "cut lit-gpt": (struct.pack("<7sQBQ", b"LITPKDS", 1, 8, 90) + bytes(40), "64 bytes.*204"),
}


@pytest.mark.parametrize(("content", "message"), MISREAD.values(), ids=MISREAD)
def test_a_file_that_would_be_misread_as_uint16_is_refused(tmp_path, content, message):
    (tmp_path / "a.bin").write_bytes(content)
    with pytest.raises(DataError, match=f"a.bin.*{message}"):
        read(tmp_path / "a.bin")


def test_dtype_settles_it(tmp_path):
    (tmp_path / "a.bin").write_text(TEXT)
    assert bytes(read(tmp_path / "a.bin", 100, dtype="uint8")).decode() == TEXT


@given(
    st.sampled_from([2, 5, 65, 256, 300, 1000, 8000, 32_000, 50_257]),
    st.integers(1, 20_000) | st.integers(1, 200),
    st.booleans(),
    st.integers(0, 999),
)
def test_real_uint16_ids_are_never_refused(vocabulary, count, is_skewed, seed):
    rng = np.random.default_rng(seed)
    ids = rng.zipf(1.2, count) % vocabulary if is_skewed else rng.integers(vocabulary, size=count)
    assert refuse_misread(Shard(ids.astype("<u2"), "ids")) is None


def test_padded_rows_are_refused():
    rows = IDS[:400].reshape(20, 20).copy()
    assert read(rows) == IDS[:400].tolist()
    rows[np.arange(20) >= RNG.integers(5, 20, (20, 1))] = 0
    with pytest.raises(DataError, match="padded with the id 0"):
        read(rows)
