import os
import pickle
import resource
import tracemalloc

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from datamodules import DataError, MemmapDataModule
from datamodules.arrays.column import Column
from datamodules.arrays.shard import Shard
from tests.arrays.reading import in_order, joined, numbered, read, saved
from tests.training import ready

X = numbered(12, 3, 2)
LAYOUTS = {
    "plain": lambda a: a,
    "fortran": np.asfortranarray,
    "big-endian": lambda a: a.astype(a.dtype.newbyteorder(">")),
    "rows reversed": lambda a: a[::-1].copy()[::-1],
    "columns reversed": lambda a: a[..., ::-1].copy()[..., ::-1],
    "every other row": lambda a: np.repeat(a, 2, 0)[::2],
    "read-only and unaligned": lambda a: np.frombuffer(b"x" + a.tobytes(), a.dtype, -1, 1).reshape(
        a.shape
    ),
}


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_every_layout_gives_the_same_rows_from_memory_and_from_files(layout, tmp_path):
    np.savez(tmp_path / "plain.npz", x=layout(X))
    np.savez_compressed(tmp_path / "packed.npz", x=layout(X))
    for data in (layout(X), saved(tmp_path, "x", layout(X)), *tmp_path.glob("*.npz")):
        assert_array_equal(read(data, batch_size=5), X, strict=True)


@given(
    st.lists(st.tuples(st.integers(0, 6), st.sampled_from(list(LAYOUTS))), min_size=1, max_size=7),
    st.sampled_from([(), (1,), (3,), (2, 5)]),
    st.sampled_from(["u1", "i2", "f4", "f8"]),
    st.integers(0, 99),
)
def test_shards_of_any_size_and_layout_read_as_one_array(shards, row_shape, dtype, seed):
    sizes = [size for size, _ in shards]
    sizes[seed % len(sizes)] += 1
    whole = numbered(sum(sizes), *row_shape, dtype=dtype)
    pieces = zip(np.split(whole, np.cumsum(sizes)[:-1]), shards, strict=True)
    column = Column([Shard(LAYOUTS[name](a) if a.size else a, name) for a, (_, name) in pieces])
    rows = np.random.default_rng(seed).integers(len(whole), size=40)
    assert_array_equal(column.take(rows), whole[rows], strict=True)
    assert column.fingerprint == Column([Shard(whole, "whole")]).fingerprint


def test_a_glob_or_folder_is_in_natural_order_and_a_list_in_its_own(tmp_path):
    paths = [saved(tmp_path, f"x_{row}", X[row : row + 1]) for row in range(12)]
    (tmp_path / "._x_1.npy").write_bytes(b"resource fork")
    assert_array_equal(read(tmp_path / "x_*.npy"), X)
    assert_array_equal(read(tmp_path), X)
    assert_array_equal(read([str(path) for path in paths[::-1]]), X[::-1])
    saved(tmp_path, "labels", X)
    with pytest.raises(DataError, match="not numbered shards"):
        read(tmp_path)


def test_more_shards_than_the_allowance_of_open_files(tmp_path):
    for row in range(120):
        saved(tmp_path, str(row), np.full((1, 2), row))
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/dev/fd")) + 20, limits[1]))
    try:
        assert_array_equal(read(tmp_path)[:, 0], np.arange(120))
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def test_raw_files_take_a_shape_and_type_each(tmp_path):
    X.astype(">f8").tofile(tmp_path / "x.bin")
    np.arange(12, dtype=np.uint16).tofile(tmp_path / "y.bin")
    files = {"x": tmp_path / "x.bin", "y": tmp_path / "y.bin"}
    for rows in (12, -1):
        x, y = read(*files.values(), shape=(rows, 3, 2), dtype=">f8", label_dtype=np.uint16)
        assert_array_equal(x, X, strict=True)
        assert_array_equal(y, np.arange(12), strict=True)
    batch = read(files, shape={"x": [-1, 6], "y": -1}, dtype={"x": ">f8", "y": "uint16"})
    assert_array_equal(batch["x"], X.reshape(12, 6))
    assert_array_equal(batch["y"], np.arange(12), strict=True)


@pytest.mark.parametrize(
    ("stored", "arrives"),
    [
        ("f2", "f4"),
        ("f8", "f4"),
        ("u2", "i8"),
        ("u4", "i8"),
        ("i1", "i8"),
        ("u1", "u1"),
        ("?", "?"),
    ],
)
def test_floats_arrive_as_float32_and_ids_as_int64_unless_asked(stored, arrives):
    assert_array_equal(read(X.astype(stored)), X.astype(stored).astype(arrives), strict=True)
    assert read(X.astype(stored), out_dtype="float64").dtype == np.float64


@pytest.mark.parametrize("clean", [True, False])
def test_ids_too_large_for_int64_do_not_wrap(clean):
    huge = numbered(2000, 2, dtype=np.uint64)
    huge[1, 1] = 2**63 + 5
    with pytest.raises(DataError, match="out_dtype='uint64'"):
        read(huge, clean=clean)
    assert_array_equal(read(huge, out_dtype="uint64", clean=clean), huge)


def test_dicts_archives_and_structured_arrays_keep_their_keys(tmp_path):
    y = np.arange(12) % 2 * 10
    np.savez(tmp_path / "both.npz", x=X, y=y)
    records = np.empty(12, [("y", "i2"), ("x", "f4", (3, 2))])
    records["x"], records["y"] = X, y
    mixed = {"x": saved(tmp_path, "x", X), "y": torch.tensor(y)}
    for data in (mixed, tmp_path / "both.npz", saved(tmp_path, "records", records)):
        batch = read(data)
        assert_array_equal(batch.pop("x"), X)
        assert_array_equal(batch.pop("y"), y, strict=True)
        assert not batch
    assert_array_equal(read(mixed, "y")["y"], y // 10)
    assert_array_equal(read(tmp_path / "both.npz", "y")[1], y // 10)
    assert_array_equal(read(f"{tmp_path}/both.npz:x", f"{tmp_path}/both.npz:y")[0], X)
    assert next(iter(in_order(mixed, "y").predict_dataloader()))[0].keys() == {"x"}


def test_a_data_frames_columns_are_matched_by_name():
    frame = pd.DataFrame({"a": [1, 2], "kind": ["u", "v"], "b": [0.5, 1.5], "c": [True, False]})
    data = in_order(frame, "kind", val=frame.iloc[:, ::-1], predict=frame[["c", "b", "a"]])
    for loader in (data.train_dataloader(), data.val_dataloader(), data.predict_dataloader()):
        x, y = joined(loader)
        assert (x.tolist(), y.tolist()) == ([[1, 0.5, 0, 1, 0], [2, 1.5, 1, 0, 0]], [0, 1])
    assert read(frame).tolist() == [[1, 0.5, 1, 0, 0, 0, 1, 0], [2, 1.5, 0, 1, 0, 1, 0, 0]]
    with pytest.raises(DataError, match="'sort', which is neither a file nor one of"):
        read(frame, "sort")


def test_a_memmap_view_travels_as_its_path(tmp_path):
    big = numbered(20_000, 8)
    view = np.load(saved(tmp_path, "x", big), mmap_mode="r")[::-3, 2:]
    sent = pickle.dumps(in_order(view).train_dataloader())
    assert len(sent) < 10_000
    assert_array_equal(joined(pickle.loads(sent)), big[::-3, 2:])


def test_a_terabyte_opens_unread_and_its_billion_rows_are_planned_in_little_memory(tmp_path):
    rows = 1 << 30
    with (tmp_path / "x.bin").open("wb") as file:
        file.seek(rows * 1024 - 4)
        file.write(np.float32(7).tobytes())
    read(X)  # Compiles.
    tracemalloc.start()
    options = {"shape": (-1, 256), "dtype": "float32", "clean": False, "hold_out": "tail"}
    data = ready(MemmapDataModule(tmp_path / "x.bin", val_split=0.1, batch_size=4, **options))
    first = next(data.train_dataloader().plan(data._run()).steps(0))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 30e6 and first.rows.max() > 1 << 24
    assert data.parts["val"].data.arrays.inputs[""].take(np.array([rows - 1]))[0, -1] == 7


def test_sizes_that_disagree_are_named_with_both_numbers(tmp_path):
    X.tofile(tmp_path / "x.bin")
    cut = saved(tmp_path, "cut", X)
    cut.write_bytes(cut.read_bytes()[:-8])
    for data, options, message in [
        (tmp_path / "x.bin", {"shape": (-1, 5), "dtype": "f4"}, "288 bytes.*20 bytes"),
        (tmp_path / "x.bin", {"shape": (10, 6), "dtype": "f4"}, "288 bytes.*240"),
        (tmp_path / "x.bin", {}, "give its shape and dtype"),
        (cut, {}, "280 bytes.*288"),
        ([X, X[:, :2]], {}, r"\(3, 2\).*\(2, 2\)"),
        ([X, X.astype("i4")], {}, "float32.*int32"),
        ({"a": X, "b": X[:7]}, {}, "12 rows.* 7"),
        (X, {"labels": np.arange(11)}, "12 rows.* 11"),
        (X, {"val": X[:, 0]}, r"\(2,\).*\(3, 2\)"),
        (X[:0], {}, "empty"),
        (tmp_path / "none_*.npy", {}, "No file matches"),
    ]:
        with pytest.raises(DataError, match=message):
            read(data, **options)


def test_damaged_headers_and_text_are_refused_by_name(tmp_path):
    np.savez(tmp_path / "a.npz", x=X)
    archive, array = (tmp_path / "a.npz").read_bytes(), saved(tmp_path, "a", X).read_bytes()
    method = archive.index(b"PK\1\2") + 10
    text = saved(tmp_path, "b", np.array(["z"] * 12)).read_bytes()
    for name, content in {
        "method.npz": archive[:method] + b"\x63" + archive[method + 1 :],
        "shifted.npz": archive[:40] + archive[60:],
        "negative.npy": array.replace(b"(12, 3, 2)", b"(-36,  -2)"),
        "text.npy": text[:-1] + b"\xff",
    }.items():
        (tmp_path / name).write_bytes(content)
        with pytest.raises(DataError, match=name):
            read(X, tmp_path / name)


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_objects_are_refused_and_never_unpickled(tmp_path):
    objects = np.array([Trap(tmp_path / "sprung")] * 12)
    np.savez(tmp_path / "a.npz", x=objects)
    np.savez_compressed(tmp_path / "b.npz", x=objects)
    for data in (objects, saved(tmp_path, "x", objects), *tmp_path.glob("*.npz")):
        for arguments in ((data,), (X, data)):
            with pytest.raises(DataError, match="Python objects"):
                read(*arguments)
    assert not (tmp_path / "sprung").exists()


def test_a_file_rewritten_in_use_stops_the_loader_until_setup(tmp_path):
    path = saved(tmp_path, "x", X)
    data = in_order(path, normalize="minmax")
    loader = data.train_dataloader()
    path.touch()
    assert len(joined(loader)) == 12
    saved(tmp_path, "x", X[:5] + 100)
    with pytest.raises(DataError, match="changed while it was in use"):
        joined(loader)
    x = joined(ready(data).train_dataloader())
    assert (len(x), x.min(), x.max()) == (5, 0, 1)
