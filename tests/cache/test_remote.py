import gc
import os
import pickle
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from datamodules import DataError, ImageFolderDataModule
from datamodules.cache import Blobs, Cache, Unit, UnitResult, entries, locks, shards, write_blobs
from datamodules.cache.local_disk import size_of
from datamodules.cache.remote import RemoteFolder
from datamodules.errors import UnreachableError
from recipes.command import main
from tests.cache.fetching import bytes_on_disk, objects_in, uploaded_since
from tests.training import ready


@pytest.fixture
def node(tmp_path, monkeypatch):
    """Gives the cache in tmp_path/bucket, as the machine with this name sees it."""

    def cache(name, url=f"file://{tmp_path}/bucket", options=None, limit=None):
        monkeypatch.setenv("DATAMODULES_CACHE", str(tmp_path / name))
        return Cache(url, options, limit)

    return cache


def numbers(first):
    def build(draft):
        np.save(draft.folder / "numbers.npy", np.arange(first, first + 30_000))
        (draft.folder / "empty").touch()
        return {"first": first}

    return build


def never(draft):
    raise AssertionError("It was built again.")


def entry(cache, build=never, stamp=0, source="/some/source", bulk=()):
    return cache.entry("numbers", source, {}, stamp, build, bulk)


def first_number(opened):
    assert opened.mapped("numbers.npy").array[0] == opened.details["first"]
    return opened.details["first"]


def test_an_entry_built_on_one_machine_is_fetched_by_another(node, monkeypatch):
    monkeypatch.setattr(shards, "SHARD_BYTES", 50_000)
    entry(node("a"), numbers(7))
    fetched = pickle.loads(pickle.dumps(entry(node("b"))))
    assert first_number(fetched) == 7


@pytest.mark.parametrize("bulk", [(), ["*"]])
def test_a_plain_copy_in_either_direction_is_a_working_cache(node, tmp_path, bulk):
    entry(Cache(tmp_path / "local"), numbers(1), bulk=bulk)
    shutil.copytree(tmp_path / "local", tmp_path / "bucket")
    assert first_number(entry(node("a"))) == 1
    shutil.rmtree(tmp_path / "bucket")
    entry(node("b"), numbers(2), bulk=bulk)
    assert first_number(entry(Cache(shutil.move(tmp_path / "bucket", tmp_path / "copy")))) == 2


@pytest.mark.parametrize("bulk", [(), ["*"]])
def test_a_cut_off_upload_is_not_used_and_is_finished_later(node, monkeypatch, bulk):
    write = RemoteFolder.write

    def failing(self, name, content):
        if len(content) > 100_000:
            raise UnreachableError("The line is down.")
        write(self, name, content)

    with monkeypatch.context() as patch, pytest.raises(DataError, match="down"):
        patch.setattr(RemoteFolder, "write", failing)
        entry(node("a"), numbers(1), bulk=bulk)
    with pytest.raises(AssertionError, match="built again"):
        entry(node("b"))
    entry(node("a"), numbers(1), bulk=bulk)
    assert first_number(entry(node("b"))) == 1


def test_two_jobs_that_publish_at_once_leave_a_whole_entry(node):
    both_building = threading.Barrier(2, timeout=200)

    def publish(cache, first):
        return entry(cache, lambda draft: (both_building.wait(), numbers(first)(draft))[1])

    with ThreadPoolExecutor(2) as pool:
        in_use = list(pool.map(publish, [node("a"), node("b")], [1, 2]))
    assert [first_number(entry(node(name))) for name in "ab"] == list(map(first_number, in_use))
    del in_use
    assert len({first_number(entry(node(name))) for name in "abc"}) == 1


@pytest.mark.parametrize("bulk", [(), ["*"]])
@pytest.mark.parametrize("fault", ["changed", "cut", "deleted"])
def test_a_damaged_remote_entry_is_replaced(node, tmp_path, fault, bulk):
    entry(node("a"), numbers(1), bulk=bulk)
    objects = [*tmp_path.glob("bucket/*/*/manifest.json"), *tmp_path.glob("bucket/*/shards/*")]
    assert len(objects) == 3
    for number, path in enumerate(objects):
        content = path.read_bytes()
        path.write_bytes(content[:-5] + (b"xxxxx" if fault == "changed" else b""))
        if fault == "deleted":
            path.unlink()
        assert first_number(entry(cache := node(f"b{number}"), numbers(1), bulk=bulk)) == 1
        if (path.name, fault) != ("manifest.json", "deleted"):
            assert f"file://{objects[0].parent} is damaged" in cache.notes[0]
        assert first_number(entry(node(f"c{number}"))) == 1


def test_a_manifest_cannot_name_a_file_outside_its_folder(node, tmp_path):
    built = entry(node("a"), numbers(1))
    files = built.manifest["files"] | {"../outside": built.manifest["files"]["empty"]}
    (path,) = tmp_path.glob("bucket/*/*/manifest.json")
    path.write_bytes(entries.sealed(built.manifest | {"files": files}))
    assert first_number(entry(node("b"), numbers(2))) == 2
    assert not list(tmp_path.rglob("outside"))


def test_what_a_read_only_cache_lacks_is_built_once_and_stays_local(node, tmp_path, monkeypatch):
    def refuse(*arguments, **options):
        raise PermissionError("Access Denied")

    monkeypatch.setattr("fsspec.implementations.local.LocalFileSystem.pipe_file", refuse)
    cache = node("a")
    entry(cache, numbers(1))
    assert first_number(entry(node("a"))) == 1 and "is read-only" in cache.notes[0]
    assert not [name for _, _, names in os.walk(tmp_path / "bucket") for name in names]


def pieces(seeds, on_unit=lambda: None):
    """A build with a blob, and as many bytes of an array, for each seed."""

    def build(draft):
        def work(seed):
            on_unit()
            content = piece(seed)
            return UnitResult({"values.npy": content}, blobs=write_blobs(draft.inbox, [content]))

        draft.build_units(map(Unit, seeds, seeds), work, share=False)
        return {}

    return build


def piece(seed):
    return np.random.default_rng(seed).integers(0, 256, 20_000 + seed, np.uint8)


def assert_holds(opened, seeds):
    expected, blobs = list(map(piece, seeds)), Blobs(opened)
    assert [blobs[n].tobytes() for n in range(len(blobs))] == [x.tobytes() for x in expected]
    assert np.array_equal(opened.mapped("values.npy").array, np.concatenate(expected))


@pytest.fixture
def small_shards(monkeypatch):
    monkeypatch.setattr(entries, "MOST_BULK_BYTES_VERIFIED_ON_OPENING", 0)
    monkeypatch.setattr(shards, "SHARD_BYTES", 1 << 15)


def test_a_build_keeps_within_the_local_limit(node, tmp_path, small_shards):
    blobs, limit, on_disk = [bytes([n]) * 100_000 for n in range(40)], 800_000, []

    def build(draft):
        def work(blob):
            on_disk.append(size_of(tmp_path / "a"))
            return UnitResult({}, blobs=write_blobs(draft.inbox, [blob]))

        draft.build_units(map(Unit, range(40), blobs), work, share=False)
        return {}

    for name, builder in (("a", build), ("b", never)):
        stored = Blobs(entry(node(name, limit=limit), builder))
        assert [stored[n].tobytes() for n in range(40)] == blobs
        assert bytes_on_disk(tmp_path / name) <= limit
    assert 0 < max(on_disk) <= limit


@pytest.mark.parametrize("bulk", [(), ["*"]])
def test_sets_that_are_used_in_turn_evict_each_other(node, tmp_path, bulk):
    for machine in ("builder", "trainer", "trainer"):
        for first in range(6):
            cache = node(machine, limit=800_000)
            build = numbers(first) if machine == "builder" else never
            assert first_number(entry(cache, build, source=f"/set/{first}", bulk=bulk)) == first
            assert bytes_on_disk(tmp_path / machine) <= 800_000


def test_an_entry_that_is_in_use_is_not_evicted(node):
    in_use = pickle.dumps(first := entry(node("a", limit=300_000), numbers(1)))
    entry(node("a", limit=300_000), numbers(2), source="/another")
    assert first_number(pickle.loads(in_use)) == first_number(first) == 1


def test_an_entry_is_idle_as_soon_as_it_is_dropped(node):
    gc.disable()
    try:
        folders = [entry(node(name), numbers(1)).folder for name in "ab"]
        assert not any(locks.is_locked(one / "checksums.bin", or_leased=True) for one in folders)
    finally:
        gc.enable()


def test_data_that_is_shifted_keeps_most_of_its_shards(node, tmp_path, small_shards):
    entry(node("a"), pieces(range(1, 41)), bulk=["values.npy"])
    before, built = objects_in(tmp_path / "bucket"), []
    entry(node("b"), pieces(range(41), lambda: built.append(1)), stamp=1, bulk=["values.npy"])
    assert len(built) == 1
    assert uploaded_since(before, tmp_path / "bucket") < sum(before.values()) / 8
    assert_holds(entry(node("c"), stamp=1), range(41))


@pytest.mark.parametrize("machine", ["a", "b"])
def test_a_killed_build_uploads_only_the_rest(node, tmp_path, small_shards, machine):
    built = []

    def kill_at_thirty():
        built.append(1)
        if len(built) == 30:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        entry(node("a"), pieces(range(40), kill_at_thirty), bulk=["values.npy"])
    before = {key for key in objects_in(tmp_path / "bucket") if key[0].parent.name == "shards"}
    entry(node(machine), pieces(range(40), kill_at_thirty), bulk=["values.npy"])
    assert len(before) == 29 and before <= objects_in(tmp_path / "bucket").keys()
    assert len(built) == 30 + (11 if machine == "a" else 40)
    assert_holds(entry(node("c")), range(40))


def test_a_cleared_bucket_is_filled_again(node, tmp_path, small_shards, capsys):
    entry(node("a"), pieces([1, 2]), bulk=["values.npy"])
    main(["cache", "clear", "--cache_dir", f"file://{tmp_path}/bucket"])
    assert "/some/source" in capsys.readouterr().out and not objects_in(tmp_path / "bucket")
    entry(node("a"), pieces([1, 2]), bulk=["values.npy"])
    assert_holds(entry(node("b")), [1, 2])


ROWS = np.arange(30_000).reshape(-1, 3)


@settings(max_examples=20, deadline=None, derandomize=True)
@given(st.lists(st.tuples(st.integers(0, 8000), st.integers(0, 2000)), max_size=6), st.booleans())
def test_any_runs_of_a_remote_array_are_those_of_the_original(tmp_path_factory, runs, is_raw):
    starts, counts = np.array(runs, np.int64).reshape(-1, 2).T
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(shards, "SHARD_BYTES", 20_000)
        patch.setenv("DATAMODULES_CACHE", str(tmp_path_factory.mktemp("node")))

        def build(draft):
            np.save(draft.folder / "a.npy", ROWS)
            ROWS.tofile(draft.folder / "a.bin")
            return {}

        cache = Cache(f"file://{tmp_path_factory.getbasetemp()}/bucket-of-runs")
        opened = entry(cache, build, bulk=["*"])
    rows = opened.mapped("a.bin", ROWS.dtype) if is_raw else opened.mapped("a.npy")
    expected = ROWS.ravel() if is_raw else ROWS
    numbers = np.concatenate([np.arange(0), *map(np.arange, starts, starts + counts)])
    assert np.array_equal(rows.runs(starts, counts), expected[numbers])
    assert np.array_equal(rows.checked(starts, counts)[numbers], expected[numbers])
    assert np.array_equal(rows[starts], expected[starts])


def test_an_unknown_protocol_is_named_without_the_password(node):
    with pytest.raises(DataError, match=r"nosuch://host/cache.*not known") as raised:
        entry(node("a", "nosuch://me:secret@host/cache"))
    assert "secret" not in str(raised.value)


def test_a_url_that_pathlib_has_made_a_path_is_refused():
    with pytest.raises(DataError, match="Give URLs as strings"):
        Cache(Path("s3://bucket/cache"))


def test_a_limit_that_has_no_effect_is_named(tmp_path):
    assert "local_cache_size is not used" in Cache(tmp_path, local_size=1).notes[0]


def test_a_part_is_read_though_it_comes_with_the_checksum_of_the_whole(node, s3):
    s3.put("cache/a", b"0123456789")
    s3.extra_headers.append(("x-amz-checksum-crc32", "poTHxg=="))
    assert node("a", s3.url("cache"), s3.options).remote.read("a", 2, 5) == b"234"


def test_each_object_costs_one_request_and_an_emptied_one_is_damage(node, s3):
    entry(node("a", s3.url("cache"), s3.options), numbers(1))
    s3.reset()
    entry(node("b", s3.url("cache"), s3.options))
    assert [request.method for request in s3.requests] == ["GET"] * 4
    for key in filter(lambda key: "/shards/" in key, s3.keys()):
        s3.put(key, b"")
    assert first_number(entry(node("c", s3.url("cache"), s3.options), numbers(2))) == 2


def test_six_sets_of_photos_in_turn_stay_within_the_limit(tmp_path, monkeypatch):
    monkeypatch.setenv("DATAMODULES_CACHE", str(tmp_path / "node"))
    options = {"cache_dir": f"file://{tmp_path}/bucket", "local_cache_size": "2MB", "val_split": 0}
    for seed in range(6):
        photos = np.random.default_rng(seed).integers(0, 256, (8, 160, 160, 3), np.uint8)
        for number, pixels in enumerate(photos):
            (folder := tmp_path / str(seed) / "ab"[number % 2]).mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels).save(folder / f"{number}.bmp")
        data = ImageFolderDataModule(tmp_path / str(seed), image_size=160, storage="raw", **options)
        assert sum(len(x) for x, _ in ready(data).train_dataloader()) == 8
        assert bytes_on_disk(tmp_path / "node") <= 2e6
    assert bytes_on_disk(tmp_path / "bucket") > 3e6
