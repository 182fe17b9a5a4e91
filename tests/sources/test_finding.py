"""Paths, folders and globs stand for the same files on every file system."""

import glob
import os
import sys

import fsspec
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from datamodules import DataError, MemmapDataModule
from datamodules.cache import Cache
from datamodules.readers.parquet import load_parquet, parquet_rows
from datamodules.sources import folders
from datamodules.sources.files import File
from datamodules.sources.finding import find_files


def write(root, *names):
    system, path = fsspec.url_to_fs(str(root))
    for name in names:
        system.makedirs(os.path.dirname(f"{path}/{name}"), exist_ok=True)
        with system.open(f"{path}/{name}", "wb") as file:
            file.write(name.encode())


@pytest.fixture(params=["local", "memory"])
def root(request, tmp_path):
    return File.at(tmp_path if request.param == "local" else f"memory://{tmp_path.name}")


def test_a_folder_accounts_for_everything_in_it(root):
    write(root, "x_10.npy", "x_2.npy", "in/x_1.NPY", "notes.md", ".x.npy", "__MACOSX/x.npy")
    write(root, "cache/CACHEDIR.TAG", "cache/entry/x.npy")
    found = find_files(root, [".npy"], natural=True)
    assert found.names == ["in/x_1.NPY", "x_2.npy", "x_10.npy"]
    assert [file.head(99).decode() for file in found.files] == found.names
    assert set(found.skipped) == {
        str(root / name) for name in ("notes.md", ".x.npy", "__MACOSX", "cache")
    }
    assert find_files(root, [".npy"], recursive=False).names == ["x_10.npy", "x_2.npy"]
    assert set(find_files(root / "**/*.npy", []).names) == {"x_10.npy", "x_2.npy"}
    with pytest.raises(DataError, match="No file matches"):
        find_files(root / "*/*/*.npy", [])


def test_what_exists_is_taken_literally(root):
    write(root, "run[1]/a[2].npy", "run[1]/a2.npy", "run1/b.npy")
    assert find_files(root / "run[1]/*.npy", []).names == ["a2.npy", "a[2].npy"]
    assert find_files(root / "run[1]/a[2].npy", []).names == ["a[2].npy"]
    assert find_files(root / "run[12]/*.npy", []).names == ["run1/b.npy"]


@pytest.fixture(scope="module")
def tree(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tree")
    write(folder, "a.x", "b.y", ".h.x", "a/a.x", "a/b/a.y", "b/a/b.x", "b/.a/a.x", "ab/b.x")
    return folder


@given(
    st.lists(st.sampled_from(["*", "**", "a", "?", "[ab]", "*.x", ".*"]), min_size=1, max_size=4)
)
def test_a_glob_matches_what_pythons_does(tree, parts):
    pattern = os.path.join(tree, *parts)
    expected = sorted({path for path in glob.glob(pattern, recursive=True) if os.path.isfile(path)})
    if expected and not os.path.exists(pattern) and not {"**", ".*"} <= set(parts):
        assert [file.path for file in find_files(pattern, []).files] == expected


def test_our_own_report_is_passed_over_but_not_a_users_table_of_that_name(tmp_path):
    MemmapDataModule([[0.0], [1.0], [2.0]], val_split=0).inspect(tmp_path / "report")
    (tmp_path / "issues.csv").write_text("title,text\nA bug,It crashes\n")
    contents = folders.list_folder(File.at(tmp_path))
    assert list(contents.stamps) == ["issues.csv"]
    assert set(contents.skipped.values()) == {folders.OWN_REPORT}
    assert find_files(tmp_path / "**/*.csv", []).names == ["issues.csv"]


def test_stamps_notice_folders_that_swap_names(tmp_path):
    write(tmp_path, "cat/a", "dog/a")
    for name in ("cat", "dog"):
        os.utime(tmp_path / name / "a", ns=(0, 0))
    before = folders.list_folder(File.at(tmp_path)).stamps
    for old, new in (("cat", "spare"), ("dog", "cat"), ("spare", "dog")):
        (tmp_path / old).rename(tmp_path / new)
    after = folders.list_folder(File.at(tmp_path)).stamps
    assert after["cat/a"] != before["cat/a"]
    assert after["cat/a"] == File.at(tmp_path / "cat/a").stamp()


@pytest.mark.skipif(sys.platform == "win32", reason="it has no such links and pipes")
def test_links_are_followed_once_and_a_pipe_is_never_opened(tmp_path):
    write(tmp_path, "data/real/a.x", "outside/b.x")
    for name, target in {"again": "real", "out": "../outside", "up": "..", "c.x": "gone"}.items():
        (tmp_path / "data" / name).symlink_to(target)
    os.mkfifo(tmp_path / "data/pipe.x")
    found = find_files(tmp_path / "data", [".x"])
    assert found.names == ["c.x", "out/b.x", "pipe.x", "real/a.x"] and len(found.skipped) == 2
    for file in found.files[0], found.files[2]:
        with pytest.raises(DataError, match=file.name):
            file.head(1)


@pytest.mark.skipif(sys.platform != "linux", reason="others refuse such names")
@pytest.mark.parametrize("name", ["run[1]", os.fsdecode(b"caf\xe9"), "a::b", "50%20"])
def test_parquet_is_read_under_any_name(tmp_path, name):
    pytest.importorskip("datasets")
    (tmp_path / name).mkdir()
    with (tmp_path / name / "a.parquet").open("wb") as target:
        pq.write_table(pa.table({"a": [1, 2]}), target)
    (file,) = find_files(tmp_path / name / "*.parquet", []).files
    loaded = load_parquet(file, Cache(tmp_path / "cache"))
    assert list(parquet_rows(file)) == list(loaded) == [{"a": 1}, {"a": 2}]


def test_files_come_in_the_order_of_their_paths(tmp_path, monkeypatch):
    monkeypatch.setattr(folders, "_LONGEST_RUN", 2)
    names = ["a.txt", "a/b.txt", "a/b/c", "a/b0", "a-1/x", "a0", "b", "c", "d/.hidden", "d/e", "e"]
    for name in names:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    assert list(folders.list_folder(File.at(tmp_path)).stamps) == sorted({*names} - {"d/.hidden"})
