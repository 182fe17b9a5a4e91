import gzip
import io
import pickle
import struct
import tarfile
import tracemalloc
import zipfile

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from datamodules import ImageFolderDataModule, MemmapDataModule
from datamodules.errors import DataError, MissingFileError, SourceError
from datamodules.sources import archives
from datamodules.sources.files import File
from datamodules.sources.finding import find_files
from datamodules.sources.folders import list_folder
from tests.sources.packing import PLAIN, class_folders, pack, packed, picture, samples_of

NAMES = ["a.zip", "a.tar", "a.tar.gz", "a.tgz", "a.tar.bz2", "a.tar.xz"]
FILES = {"x/1.txt": b"one", "x/é 2.txt": bytes(range(256)) * 40, "3.txt": b""}


def contents(place):
    place = File.at(place)
    return {name: (place / name).read() for name in list_folder(place).stamps}


@pytest.mark.parametrize("name", NAMES)
def test_an_archive_is_a_folder(tmp_path, name):
    clutter = {"__MACOSX/x/._1.txt": b"", "x/._1.txt": b""}
    path = pack(tmp_path / name, FILES | clutter)
    assert contents(path) == FILES
    assert list(list_folder(File.at(path)).skipped) == ["__MACOSX", "x/._1.txt"]
    assert contents(path / "x").keys() == {"1.txt", "é 2.txt"}
    assert find_files(f"{path}/*/1.*", []).files == [File.at(path / "x/1.txt")]
    assert pickle.loads(pickle.dumps(File.at(path) / "x/1.txt")).read() == b"one"
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("name", NAMES[:3])
def test_a_large_member_is_a_stream_that_seeks(tmp_path, name, monkeypatch):
    monkeypatch.setattr(archives, "BLOCK_BYTES", 1000)
    with File.at(pack(tmp_path / name, FILES) / "x/é 2.txt").open() as stream:
        stream.seek(5000)
        assert stream.read(3) == FILES["x/é 2.txt"][5000:5003]
        stream.seek(0)
        assert stream.read() == FILES["x/é 2.txt"]


@pytest.mark.parametrize("name", NAMES[:2])
def test_a_stamp_follows_the_content_alone(tmp_path, name):
    def stamps(folder, files):
        return list_folder(File.at(pack(tmp_path / folder / name, files))).stamps

    first = stamps("a", FILES)
    assert stamps("b", dict(reversed(FILES.items()))) == first
    edited = stamps("a", FILES | {"x/1.txt": b"two"})
    assert [member for member in first if first[member] != edited[member]] == ["x/1.txt"]


def test_archives_in_archives_and_links_are_followed(tmp_path):
    outer = pack(tmp_path / "outer.tar", {"in.zip": packed(".zip", FILES), "a": b"a"})
    with tarfile.open(outer, "a") as archive:
        for name, kind, target in (("b", b"1", "a"), ("d/c", b"2", "../a"), ("e", b"2", "/e")):
            link = tarfile.TarInfo(name)
            link.type, link.linkname = kind, target
            archive.addfile(link)
    assert contents(outer / "in.zip") == FILES
    assert File.at(outer / "b").read() == File.at(outer / "d/c").read() == b"a"
    assert list_folder(File.at(outer)).stamps["e"] == "broken link"


@pytest.mark.parametrize("name", NAMES[:3])
def test_a_name_never_leads_out_of_the_archive(tmp_path, name):
    (tmp_path / "beside.txt").write_bytes(b"private")
    files = {"../beside.txt": b"1", "/top.txt": b"2", "./a\\b.txt": b"3"}
    path = pack(tmp_path / name, files)
    assert contents(path) == {"top.txt": b"2", "a/b.txt": b"3"}
    assert list(list_folder(File.at(path)).skipped) == [".."]
    assert sorted(tmp_path.iterdir()) == [path, tmp_path / "beside.txt"]


@given(st.sampled_from(NAMES[:3]), st.floats(0, 1, exclude_max=True), st.booleans())
def test_damage_is_an_error_that_names_the_archive(tmp_path_factory, name, share, is_cut):
    files = {f"{n}.bin": np.random.default_rng(n).bytes(700) for n in range(3)}
    data = bytearray(packed(name, files))
    place = int(share * (4608 if name == "a.tar" else len(data)))
    if is_cut:
        del data[place:]
    elif name == "a.tar":  # Only its headers have checksums.
        data[place // 1536 * 1536 + place % 140] ^= 0x55
    else:
        data[place] ^= 0x55
    (path := tmp_path_factory.mktemp("damage") / name).write_bytes(data)
    try:
        assert sorted(contents(path).values()) == sorted(files.values())
    except SourceError as error:
        assert str(path) in str(error)


def test_a_member_that_expands_too_far_is_refused_unread(tmp_path):
    data = bytearray(packed(".zip", {"a.jsonl": b"0" * 1000}))
    struct.pack_into("<I", data, data.rindex(b"PK\1\2") + 24, 2**31)
    (tmp_path / "a.zip").write_bytes(data)
    header = tarfile.TarInfo("a.jsonl")
    header.size = 2**31
    with tarfile.open(tmp_path / "a.tar.gz", "w:gz") as archive:
        archive.fileobj.write(header.tobuf())
    for name in ("a.zip", "a.tar.gz"):
        with pytest.raises(SourceError, match="2,048 MiB with a.jsonl. The limit is 200 times"):
            contents(tmp_path / name)


def zip_with(path, name, content, method=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(path, "w", method) as archive:
        archive.writestr(name, content)
    return path


@pytest.mark.parametrize("method", [zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA])
def test_a_member_is_never_expanded_beyond_its_declared_size(tmp_path, method, monkeypatch):
    content = FILES["x/é 2.txt"]
    assert contents(zip_with(tmp_path / "true.zip", "a", content, method)) == {"a": content}
    monkeypatch.setattr(archives, "BLOCK_BYTES", 1000)
    with File.at(tmp_path / "true.zip/a").open() as stream:
        assert stream.read() == content and stream.seek(5) == 5 and stream.read() == content[5:]

    data = bytearray(zip_with(tmp_path / "a.zip", "a/1.png", bytes(2**23), method).read_bytes())
    struct.pack_into("<I", data, data.rindex(b"PK\1\2") + 24, 1000)
    (tmp_path / "a.zip").write_bytes(data)
    tracemalloc.start()
    try:
        with pytest.raises(SourceError, match="a.zip is damaged.*a/1.png"):
            contents(tmp_path / "a.zip")
        monkeypatch.setattr(archives, "BLOCK_BYTES", 10)
        with pytest.raises(SourceError), File.at(tmp_path / "a.zip/a/1.png").open() as stream:
            stream.read()
        assert tracemalloc.get_traced_memory()[1] < 2**22
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("name", NAMES[:3])
def test_a_name_that_is_thousands_of_folders_deep_is_refused(tmp_path, name):
    path = pack(tmp_path / name, {"a/" * 32_000 + "1.png": picture(0)})
    with pytest.raises(SourceError, match=f"{name} has a name of over 4,096 characters or 100 fo"):
        ImageFolderDataModule(path).prepare_data()


def test_an_archive_of_little_but_folders_is_refused(tmp_path):
    path = pack(tmp_path / "a.zip", {f"{n}/{'a/' * 98}1.png": b"" for n in range(2500)})
    with pytest.raises(SourceError, match="a.zip has far more folders than files"):
        ImageFolderDataModule(path).prepare_data()


@pytest.mark.parametrize("kind", [tarfile.GNUTYPE_LONGNAME, tarfile.XHDTYPE, tarfile.XGLTYPE])
def test_a_huge_header_is_refused_unread(tmp_path, kind):
    header = tarfile.TarInfo("name")
    header.type, header.size = kind, 2**31
    (tmp_path / "a.tar.gz").write_bytes(gzip.compress(header.tobuf(tarfile.GNU_FORMAT) + bytes(9)))
    with pytest.raises(SourceError, match="a.tar.gz .*header has 2,147,483,648 bytes"):
        ImageFolderDataModule(tmp_path / "a.tar.gz").prepare_data()


def test_a_negative_size_is_damage(tmp_path):
    first, second = tarfile.TarInfo("a"), tarfile.TarInfo("b")
    second.size = -512
    (tmp_path / "a.tar").write_bytes(first.tobuf() + second.tobuf(tarfile.GNU_FORMAT) + bytes(2048))
    with pytest.raises(SourceError, match="a.tar is damaged"):
        contents(tmp_path / "a.tar")


def test_a_file_over_its_limit_is_refused_unread(tmp_path):
    file = File.at(zip_with(tmp_path / "a.zip", "1.xml", bytes(2**20 + 1)) / "1.xml")
    with pytest.raises(DataError, match="a.zip/1.xml has 1,048,577 bytes. .* is 1 MiB"):
        file.read(limit=2**20)


def tar_of(path, members):
    """Unlike `pack`, it can give a name twice."""
    with tarfile.open(path, "w") as archive:
        for name, content in members:
            info = tarfile.TarInfo(name)
            info.size = len(content)
            archive.addfile(info, io.BytesIO(content))
    return path


def test_samples_of_one_name_are_all_kept_with_their_own_labels(tmp_path):
    stems = ["s", "s", "t", "s", "u", "t"]
    members = []
    for n, stem in enumerate(stems):
        members += [(f"{stem}.png", picture(n)), (f"{stem}.cls", b"%d" % (n % 3))]
    dm = ImageFolderDataModule(tar_of(tmp_path / "a.tar", members), **PLAIN)
    assert samples_of(dm) == {n: str(n % 3) for n in range(6)}


@given(st.lists(st.tuples(st.sampled_from(["a", "b", "a~earlier1"]), st.sets(st.integers(0, 2)))))
def test_no_member_of_a_tar_is_lost_and_the_last_keeps_its_name(tmp_path_factory, samples):
    names = [f"{stem}.{key}" for stem, keys in samples for key in sorted(keys)]
    members = [(name, b"%d" % number) for number, name in enumerate(names)]
    found = contents(tar_of(tmp_path_factory.mktemp("twice") / "a.tar", members))
    assert sorted(found.values()) == sorted(content for _, content in members)
    assert all(found[name] == dict(members)[name] for name in found.keys() & names)
    assert all(name[-1] == names[int(number)][-1] for name, number in found.items())


def test_a_table_that_was_appended_again_replaces_the_earlier_one(tmp_path):
    path = tar_of(tmp_path / "a.tar", [("t.csv", b"old"), ("u.csv", b"other"), ("t.csv", b"new")])
    found = find_files(path, [".csv"])
    assert [file.read() for file in found.files] == [b"new", b"other"]
    assert list(found.skipped) == [f"{path}/t~earlier1.csv"]


def test_each_of_many_shards_is_indexed_once(tmp_path, monkeypatch):
    paths = [pack(tmp_path / f"{n}.zip", {"a": b"%d" % n}) for n in range(400)]
    stamps = [File.at(path / "a").stamp() for path in paths]
    monkeypatch.setattr(zipfile, "ZipFile", None)
    for number, (path, stamp) in enumerate(zip(paths, stamps, strict=True)):
        assert File.at(path / "a").read(stamp) == b"%d" % number


def test_a_damaged_image_member_is_not_dropped_as_unreadable(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        for name, content in class_folders().items():
            archive.writestr(name, content)
    data = (tmp_path / "a.zip").read_bytes()
    (tmp_path / "a.zip").write_bytes(data.replace(picture(3), picture(3)[::-1]))
    with pytest.raises(SourceError, match="a.zip is damaged.*b/3.png"):
        ImageFolderDataModule(tmp_path / "a.zip", **PLAIN).prepare_data()


def test_a_top_folder_is_looked_through(tmp_path):
    expected = {n: "ab"[n % 2] for n in range(8)}
    path = pack(tmp_path / "a.tar.gz", class_folders(prefix="pets/") | {"__MACOSX/a": b""})
    for root in (path, path / "pets"):
        assert samples_of(ImageFolderDataModule(root, **PLAIN)) == expected
    table = "image,label\n" + "".join(f"{n}.png,{label}\n" for n, label in expected.items())
    flat = {f"top/{n}.png": picture(n) for n in expected} | {"top/labels.csv": table.encode()}
    path = pack(tmp_path / "b.zip", flat)
    assert samples_of(ImageFolderDataModule(path, "labels.csv", **PLAIN)) == expected


def test_arrays_are_mapped_from_a_copy_that_follows_the_archive(tmp_path):
    for value in (1, 2):
        np.savez(buffer := io.BytesIO(), x=np.full((6, 2), value), y=np.arange(6) % 2)
        path = pack(tmp_path / "a.zip", {"top/data.npz": buffer.getvalue()})
        dm = MemmapDataModule(path, normalize=None, val_split=0, num_workers=0)
        assert next(iter(dm.train_dataloader()))["x"].unique().tolist() == [value]


def test_braces_name_files_that_must_all_be_there(tmp_path):
    for number in (8, 9, 10):
        pack(tmp_path / f"a-{number:02}.tar", {f"{number}.jsonl": b"{}", "notes.md": b""})
    found = find_files(f"{tmp_path}/a-{{08..10}}.tar", [".jsonl"])
    assert found.names == ["a-08.tar/8.jsonl", "a-09.tar/9.jsonl", "a-10.tar/10.jsonl"]
    assert len(found.skipped) == 3
    assert find_files(tmp_path, [".jsonl"]).names == found.names
    assert find_files(f"{tmp_path}/a-{{10,08}}.tar", []).names == ["a-10.tar", "a-08.tar"]
    with pytest.raises(MissingFileError, match="a-11.tar is missing"):
        find_files(f"{tmp_path}/a-{{08..11}}.tar", [])
    with pytest.raises(DataError, match="more than 1,000,000 names"):
        find_files(f"{tmp_path}/{{0..9999}}{{0..9999}}.tar", [])
