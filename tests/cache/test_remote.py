import json
import os
import pickle
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from datamodules import DataError
from datamodules.cache import Blobs, Cache, Unit, UnitResult, entries, write_blobs
from datamodules.cache import remote as remote_module
from datamodules.cache.local_disk import LocalDisk
from datamodules.cache.remote import RemoteFolder
from datamodules.common.access import Access
from datamodules.common.urls import without_credentials
from datamodules.sources.backends import OnServer


@pytest.fixture
def node(tmp_path, monkeypatch):
    """Gives the cache in tmp_path/bucket, as the machine with this name sees it."""

    def cache(name, url=f"file://{tmp_path}/bucket", options=None):
        monkeypatch.setenv("DATAMODULES_CACHE", str(tmp_path / name))
        return Cache(url, options)

    return cache


def numbers(first):
    def build(draft):
        np.save(draft.folder / "numbers.npy", np.arange(first, first + 30_000))
        (draft.folder / "empty").touch()
        return {"first": first}

    return build


def never(draft):
    raise AssertionError("It was built again.")


def entry(cache, build=never):
    return cache.entry("numbers", "/some/source", {}, 0, build)


def first_number(opened):
    assert opened.mapped("numbers.npy").array[0] == opened.details["first"]
    return opened.details["first"]


def test_an_entry_built_on_one_machine_is_fetched_by_another(node, monkeypatch):
    monkeypatch.setattr(remote_module, "PART_BYTES", 100_000)
    entry(node("a"), numbers(7))
    fetched = pickle.loads(pickle.dumps(entry(node("b"))))
    assert first_number(fetched) == 7
    assert fetched.remote.read("numbers.npy", 1, 6) == b"NUMPY"


def test_a_plain_copy_in_either_direction_is_a_working_cache(node, tmp_path):
    entry(Cache(tmp_path / "local"), numbers(1))
    shutil.copytree(tmp_path / "local", tmp_path / "bucket")
    assert first_number(entry(node("a"))) == 1
    shutil.rmtree(tmp_path / "bucket")
    entry(node("b"), numbers(2))
    assert first_number(entry(Cache(tmp_path / "bucket"))) == 2


def test_a_cut_off_upload_is_not_used_and_is_finished_later(node, monkeypatch):
    upload = RemoteFolder.upload

    def failing(self, name, source):
        if name == "numbers.npy":
            raise DataError("The line is down.")
        upload(self, name, source)

    with monkeypatch.context() as patch, pytest.raises(DataError, match="down"):
        patch.setattr(RemoteFolder, "upload", failing)
        entry(node("a"), numbers(1))
    with pytest.raises(AssertionError, match="built again"):
        entry(node("b"))
    entry(node("a"))
    assert first_number(entry(node("b"))) == 1


def test_two_jobs_that_publish_at_once_leave_two_whole_entries(node, tmp_path):
    both_building = threading.Barrier(2, timeout=200)

    def publish(cache, first):
        return entry(cache, lambda draft: (both_building.wait(), numbers(first)(draft))[1])

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(publish, [node("a"), node("b")], [1, 2]))
    uploaded = [entries.Entry.open(path.parent) for path in tmp_path.glob("bucket/*/*/manifest*")]
    assert sorted(map(first_number, uploaded)) == [1, 2]
    assert len({first_number(entry(node(name))) for name in "abc"}) == 1


@pytest.mark.parametrize("name", ["numbers.npy", "checksums.bin", "manifest.json"])
@pytest.mark.parametrize("fault", ["changed", "cut", "deleted"])
def test_a_damaged_remote_entry_is_replaced(node, tmp_path, name, fault):
    entry(node("a"), numbers(1))
    (path,) = tmp_path.glob(f"bucket/*/*/{name}")
    content = path.read_bytes()
    path.write_bytes(content[:-5] + (b"xxxxx" if fault == "changed" else b""))
    if fault == "deleted":
        path.unlink()
    cache = node("b")
    assert first_number(entry(cache, numbers(2))) == 2
    if (name, fault) != ("manifest.json", "deleted"):
        assert f"file://{path.parent} is damaged" in cache.notes[0]
    assert first_number(entry(node("c"))) == 2


def test_a_manifest_cannot_name_a_file_outside_its_folder(node, tmp_path):
    built = entry(node("a"), numbers(1))
    files = built.manifest["files"] | {"../outside": built.manifest["files"]["empty"]}
    (path,) = tmp_path.glob("bucket/*/*/manifest.json")
    path.write_bytes(entries._seal(json.dumps(built.manifest | {"files": files}).encode()))
    assert first_number(entry(node("b"), numbers(2))) == 2
    assert not list(tmp_path.rglob("outside"))


def test_what_a_read_only_cache_lacks_is_built_once_and_stays_local(node, tmp_path, monkeypatch):
    def refuse(*arguments, **options):
        raise PermissionError("Access Denied")

    monkeypatch.setattr("fsspec.implementations.local.LocalFileSystem.put_file", refuse)
    cache = node("a")
    entry(cache, numbers(1))
    assert first_number(entry(node("a"))) == 1 and "is read-only" in cache.notes[0]
    assert not [name for _, _, names in os.walk(tmp_path / "bucket") for name in names]


def test_a_build_keeps_within_the_local_limit(node, tmp_path, monkeypatch):
    monkeypatch.setattr(entries, "MOST_BULK_BYTES_VERIFIED_ON_OPENING", 0)
    blobs, limit, on_disk = [bytes([n]) * 100_000 for n in range(40)], 800_000, []

    def build(draft):
        def work(blob):
            on_disk.append(len(list(draft.folder.glob("pack-*"))) * len(blob))
            return UnitResult({}, blobs=write_blobs(draft.inbox, [blob]))

        draft.build_units(map(Unit, range(40), blobs), work, share=False)
        return {}

    for name, builder in (("a", build), ("b", never)):
        cache = node(name)
        cache.disk = LocalDisk(cache.root, limit)
        stored = Blobs(entry(cache, builder))
        assert [stored[n].tobytes() for n in range(40)] == blobs
    assert 0 < max(on_disk) <= limit / 2


def test_an_unknown_protocol_is_named_without_the_password(node):
    with pytest.raises(DataError, match=r"nosuch://host/cache.*not known") as raised:
        entry(node("a", "nosuch://me:secret@host/cache"))
    assert "secret" not in str(raised.value)


def test_credentials_are_taken_out_of_any_text():
    text = "see 'https://me:p@ss@host/a?sig=1' and hf://datasets/a/b@main/c?.txt"
    assert without_credentials(text) == "see 'https://host/a' and hf://datasets/a/b@main/c?.txt"


def test_a_url_that_pathlib_has_made_a_path_is_refused():
    with pytest.raises(DataError, match="Give URLs as strings"):
        Cache(Path("s3://bucket/cache"))


def test_a_limit_that_has_no_effect_is_named(tmp_path):
    assert "local_cache_size is not used" in Cache(tmp_path, local_size=1).notes[0]


def test_a_part_is_read_though_it_comes_with_the_checksum_of_the_whole(s3):
    url = s3.put("cache/a", b"0123456789")
    s3.extra_headers.append(("x-amz-checksum-crc32", "poTHxg=="))
    assert RemoteFolder(s3.url("cache"), s3.options).read("a", 2, 5) == b"234"
    assert OnServer(url, Access(s3.options)).read_range(2, 5) == b"234"
