"""Which cache stands in for a source that is missing or has moved, and which must not."""

import json
import math
import os
import re
import shutil
import tempfile
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import pyarrow as pa
import pytest

from datamodules import DataError, ImageFolderDataModule, MemmapDataModule, TokenDataModule
from datamodules.cache import Cache
from datamodules.cache.listings import Listed
from datamodules.errors import MissingFileError
from datamodules.sources import stored_listings
from datamodules.sources.stored_listings import StoredListings
from recipes.command import main
from tests.images import photos
from tests.text.support import usual_tokenizer
from tests.training import as_bytes, ready


def write_table(path, first=0):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("\n".join(["size,kind", *(f"{first + n}.5,{'ab'[n % 2]}" for n in range(9))]))
    return path


def table(path, cache_dir, **options):
    options = {"val_split": 0, "normalize": None, "require_source": False, **options}
    return ready(MemmapDataModule(path, "kind", cache_dir=cache_dir, **options))


def least(data):
    return min(float(x.min()) for x, _ in data.train_dataloader())


def epoch(data):
    return [as_bytes(batch) for batch in ready(data).train_dataloader()]


def prepare_in(folder, cache, monkeypatch, first=0):
    """Prepares "data/t.csv" from this working folder, and deletes it."""
    write_table(folder / "data/t.csv", first)
    monkeypatch.chdir(folder)
    table("data/t.csv", cache)
    monkeypatch.chdir(folder.parent)
    shutil.rmtree(folder)


def test_a_relative_path_finds_its_cache_and_a_tie_is_an_error(tmp_path, monkeypatch):
    cache = tmp_path / "cache"
    prepare_in(tmp_path / "one", cache, monkeypatch, first=10)
    assert least(table("./data/t.csv", cache)) == 10.5
    with pytest.raises(MissingFileError, match="was prepared from .*one/data/t.csv"):
        table("date/t.csv", cache)
    monkeypatch.setenv("DATAMODULES_CACHE", str(cache))
    with pytest.raises(MissingFileError):  # Another project's data may have the same name.
        table("data/t.csv", None)
    prepare_in(tmp_path / "two", cache, monkeypatch, first=20)
    with pytest.raises(DataError, match="one/data/t.csv.*two/data/t.csv"):
        table("data/t.csv", cache)
    assert least(table(tmp_path / "one/data/t.csv", cache)) == 10.5


def test_a_source_that_exists_is_never_served_stale(tmp_path, monkeypatch):
    cache = tmp_path / "cache"
    prepare_in(tmp_path / "one", cache, monkeypatch, first=10)
    options = {"cache_dir": cache, "val_split": 0, "require_source": False}
    waiting = MemmapDataModule(tmp_path / "one/data/t.csv", "kind", **options)
    write_table(tmp_path / "one/data/t.csv", first=20)
    with pytest.raises(MissingFileError):
        table("data/t.csv", cache)
    assert "was not found" not in ready(waiting).summary()


def test_the_newest_state_of_a_source_is_used(tmp_path):
    path, url = tmp_path / "t.csv", f"file://{tmp_path}/bucket"
    for first in (10, 30, 20):
        table(write_table(path, first), url)
    path.unlink()
    assert least(table(path, url)) == 20.5
    with pytest.raises(DataError, match="not prepared with these arguments"):
        table(path, url, column_types={"size": "category"})


def test_a_file_replaced_by_one_of_its_size_and_date_is_noticed(tmp_path):
    path = write_table(tmp_path / "t.csv", first=10)
    before = path.stat()
    table(path, tmp_path / "cache")
    os.utime(write_table(path, first=20), ns=(before.st_atime_ns, before.st_mtime_ns))
    assert path.stat().st_size == before.st_size
    assert least(table(path, tmp_path / "cache")) == 20.5


def test_images_without_their_folder_need_the_same_labels_and_size(tmp_path):
    root, labels = tmp_path / "photos", tmp_path / "labels.csv"
    photos.write(root, *(f"{n}.png" for n in range(6)))
    labels.write_text("\n".join(["file,label", *(f"{n}.png,{'ab'[n % 2]}" for n in range(6))]))

    def make(image_size=8):
        options = {"image_size": image_size, "val_split": 0, "cache_dir": tmp_path / "cache"}
        return ImageFolderDataModule(root, labels=labels, require_source=False, **options)

    expected = epoch(make())
    shutil.rmtree(root)
    assert epoch(make()) == expected
    with pytest.raises(DataError, match="photos is not there.*lacks what these arguments need"):
        epoch(make(image_size=4))
    labels.write_text(labels.read_text().replace("0.png,a", "0.png,b"))
    with pytest.raises(DataError, match="may not hold what .*labels.csv holds now"):
        epoch(make())


def test_a_copy_of_images_is_used_only_if_every_byte_agrees(tmp_path):
    photos.write(tmp_path / "old", *(f"{'ab'[n % 2]}/{n}.png" for n in range(6)))
    (tmp_path / "old/a/broken.png").write_bytes(b"no picture")

    def folder_of_pixels(name):
        options = {"image_size": 8, "val_split": 0, "cache_dir": tmp_path / "cache"}
        data = ImageFolderDataModule(tmp_path / name, **options)
        return data.parts["train"].data.store.entry.folder

    for name in ("same", "swapped", "mended"):
        shutil.copytree(tmp_path / "old", tmp_path / name)
    shutil.copy(tmp_path / "old/b/1.png", tmp_path / "swapped/b/3.png")
    shutil.copy(tmp_path / "old/a/0.png", tmp_path / "mended/a/broken.png")
    old, same, *others = map(folder_of_pixels, ("old", "same", "swapped", "mended"))
    assert same == old and len({old, *others}) == 3


def test_moved_text_is_not_tokenised_again_and_has_its_new_name(tmp_path):
    rows = [json.dumps({"text": f"the text {n} " * 5, "note": n}) for n in range(20)]
    (tmp_path / "old.jsonl").write_text("\n".join([*rows, "{broken"]))

    def make(name):
        options = {"tokenizer": usual_tokenizer(), "cache_dir": tmp_path / "cache"}
        return TokenDataModule(tmp_path / name, 8, require_source=False, **options)

    expected = epoch(make("old.jsonl"))
    (tmp_path / "old.jsonl").rename(tmp_path / "new.jsonl")
    assert epoch(moved := make("new.jsonl")) == expected
    assert "new.jsonl:21" in moved.summary() and "old.jsonl" not in moved.summary()
    assert len(list(tmp_path.glob("cache/tokens-*"))) == 1
    (tmp_path / "new.jsonl").unlink()
    assert epoch(make("new.jsonl")) == expected


def test_a_read_only_cache_keeps_what_it_lacks_in_the_default_one(tmp_path, monkeypatch):
    path, cache = write_table(tmp_path / "t.csv"), tmp_path / "cache"
    table(path, cache)
    path.unlink()
    before, access = sorted(cache.rglob("*")), os.access
    monkeypatch.setattr(os, "access", lambda path, mode: path != cache and access(path, mode))
    assert "is read-only" in table(path, cache, normalize="standard").summary()
    assert sorted(cache.rglob("*")) == before


@pytest.mark.parametrize("change", ["renamed", "dangling link"])
def test_a_missing_source_is_an_error_whose_advice_works(tmp_path, change):
    path = write_table(tmp_path / "data/t.csv", first=10)
    options = {"val_split": 0, "normalize": None}
    ready(MemmapDataModule(path, "kind", **options))
    path.parent.rename(tmp_path / "other")
    if change == "dangling link":
        path.parent.symlink_to(tmp_path / "gone")
    with pytest.raises(MissingFileError, match=r"data/t.csv.*pass require_source=False"):
        ready(MemmapDataModule(path, "kind", **options))
    data = ready(MemmapDataModule(path, "kind", require_source=False, **options))
    assert least(data) == 10.5 and "was not found" in data.summary()


@pytest.fixture
def shared():
    """A folder that every user may write to, which pytest's own are not."""
    if not hasattr(os, "geteuid"):
        pytest.skip("needs POSIX permissions")
    with tempfile.TemporaryDirectory() as name:
        os.chmod(name, 0o777)
        yield Path(name)


@contextmanager
def closed(path):
    """The path is closed to this user, who has to be another one than root."""
    mode, is_root = path.stat().st_mode, os.geteuid() == 0
    path.chmod(0)
    if is_root:
        os.seteuid(65534)
    try:
        yield
    finally:
        if is_root:
            os.seteuid(0)
        path.chmod(mode)


@pytest.mark.parametrize("private", ["home", "home/data", "home/data/t.csv"])
@pytest.mark.parametrize("protocol", ["", "file://"])
def test_no_cache_stands_in_for_what_the_user_may_not_read(shared, monkeypatch, private, protocol):
    monkeypatch.setenv("DATAMODULES_CACHE", str(shared))
    path, cache = write_table(shared / "home/data/t.csv"), f"{protocol}{shared}/cache"
    for given in (path, path.parent / "*.csv"):
        table(given, cache)
        with closed(shared / private), pytest.raises(DataError, match="Permission denied"):
            table(given, cache)


@pytest.mark.parametrize("protocol", ["", "file://"])
def test_a_users_missing_folder_is_not_anothers_of_that_name(shared, monkeypatch, protocol):
    monkeypatch.setenv("DATAMODULES_CACHE", str(shared))
    cache = f"{protocol}{shared}/cache"
    monkeypatch.chdir(write_table(shared / "ann/data/t.csv").parents[1])
    table("data/t.csv", cache)
    monkeypatch.chdir(shared)
    with closed(shared / "ann"), pytest.raises(MissingFileError):
        table("data/t.csv", cache)


def test_what_another_user_prepared_is_found_only_by_its_full_path(tmp_path, monkeypatch):
    prepare_in(tmp_path / "ann", tmp_path / "cache", monkeypatch, first=10)
    monkeypatch.setattr(stored_listings, "_is_own", lambda folder: False)
    with pytest.raises(MissingFileError, match="was prepared from .*ann/data/t.csv"):
        table("data/t.csv", tmp_path / "cache")
    assert least(table(tmp_path / "ann/data/t.csv", tmp_path / "cache")) == 10.5


def test_a_listing_is_written_once_and_comes_back_as_it_was(tmp_path):
    rows = pa.table({"name": [f"{n}.png" for n in range(70_000)], "tags": [[1], None] * 35_000})
    path, cache = write_table(tmp_path / "t.csv"), tmp_path / "cache"

    def start(look):
        listings = StoredListings(Cache(cache), "kind", {"data": path}, True, require_source=False)
        found = listings.listed("step", None, look)
        listings.store()
        return found, {file: file.stat().st_mtime_ns for file in cache.rglob("*.arrow")}

    look = partial(Listed, {"classes": ("a", "b")}, {"../rows": rows.slice(3)})
    first, files = start(look)
    assert first.details == {"classes": ["a", "b"]} and len(files) == 1
    assert start(look) == (first, files)
    path.unlink()
    assert start(None) == (first, files)


@pytest.fixture
def published(s3, tmp_path, monkeypatch):
    """A table whose cache is in a bucket. It is gone, and so is this machine's copy."""
    monkeypatch.setenv("DATAMODULES_CACHE", str(tmp_path / "first"))
    table(path := write_table(tmp_path / "t.csv", first=10), s3.url("cache"))
    path.unlink()
    monkeypatch.setenv("DATAMODULES_CACHE", str(tmp_path / "second"))
    s3.reset()
    return path


def test_passing_faults_of_the_server_change_nothing(s3, published):
    s3.fail("500", path="manifest")
    s3.fail("503", path="shards")
    s3.fail("cut", path="shards")
    s3.fail("403", math.inf, method="PUT")
    assert least(table(published, s3.url("cache"))) == 10.5
    assert not [request for request in s3.requests if request.method == "PUT"]


def test_lasting_faults_are_one_error_with_the_url_and_the_cause(s3, published, tmp_path):
    url = s3.url("cache")
    keys = s3.keys()
    key = next(key for key in keys if re.search(r"/table-\w{20}/shards/", key))
    s3.put(key, s3.get(key)[:-1] + b"x")
    with pytest.raises(DataError, match=f"{url}/table-.* is damaged"):
        table(published, url)
    s3.fail("cut", math.inf, path=key)
    with pytest.raises(DataError, match=f"{url}/table-.*/shards/.* cannot be reached"):
        table(published, url)
    with pytest.raises(DataError, match="s3://wrong/cache .*bucket does not exist"):
        table(published, "s3://wrong/cache")
    with pytest.raises(DataError, match="s3://wrong/cache.*bucket does not exist"):
        table(write_table(tmp_path / "other.csv"), "s3://wrong/cache")
    s3.fail("403", math.inf)
    with pytest.raises(DataError, match=f"Access to {url} was refused") as raised:
        table(published, url)
    secret = s3.options["secret"]
    assert secret not in str(raised.value)
    assert not any(secret.encode() in s3.get(key) for key in keys)


def test_the_command_lists_and_clears_a_bucket_and_its_copy(s3, published, capsys):
    url, other = s3.url("cache"), s3.put("cache/notes-0123456789abcdef0123/mine.txt", b"mine")
    table(published, url)
    main(["cache", "--cache_dir", url])
    assert f"  {published}\n" in capsys.readouterr().out.partition(f"in {url}")[0]
    main(["cache", "clear", "--cache_dir", url])
    assert list(map(s3.url, s3.keys())) == [other]
    assert not list(Cache(url).root.glob("listing-*"))


def test_a_source_that_went_back_to_an_earlier_state_is_recalled_in_that_state(tmp_path):
    folder, url = tmp_path / "tables", f"file://{tmp_path}/bucket"
    write_table(folder / "a.csv", first=20)
    table(folder / "*.csv", url)
    mistake = write_table(folder / "b.csv", first=10)
    assert least(table(folder / "*.csv", url)) == 10.5
    mistake.unlink()
    for _ in range(2):
        table(folder / "*.csv", url)
    shutil.rmtree(folder)
    assert least(table(folder / "*.csv", url)) == 20.5
    assert len(Cache(url).manifests("listing")) == 3


def test_the_newest_state_is_used_however_its_path_was_spelt(tmp_path, monkeypatch):
    url = f"file://{tmp_path}/bucket"
    prepare_in(tmp_path / "one", url, monkeypatch, first=10)
    table(write_table(tmp_path / "one/data/t.csv", first=20), url)
    with pytest.raises(MissingFileError, match="was prepared from .*one/data/t.csv"):
        table("data/t.csv", url)
    shutil.rmtree(tmp_path / "one")
    assert least(table("data/t.csv", url)) == 20.5
    with pytest.raises(MissingFileError, match="serves only those paths"):
        table("data/t.csv", url, predict=write_table(tmp_path / "new.csv"))


def test_a_set_that_lacks_only_its_first_file_is_not_taken_for_missing(tmp_path):
    paths = [write_table(tmp_path / f"t{number}.csv", 10 * number) for number in (1, 2)]
    table(tmp_path / "t{1..2}.csv", tmp_path / "cache")
    paths[0].unlink()
    with pytest.raises(DataError, match="t1.csv"):
        table(tmp_path / "t{1..2}.csv", tmp_path / "cache")


@pytest.mark.parametrize(
    "data",
    [
        [{"prompt": "nosuch://host/a", "completion": "b"}],
        {"train": [[{"role": "user", "content": "a"}]]},
        ["Two\nlines"],
        [["a", 1]],
    ],
)
def test_data_in_memory_is_not_taken_for_paths(tmp_path, data):
    listings = StoredListings(Cache(tmp_path), "kind", {"data": data}, is_chosen=True)
    listings.listed("step", None, Listed)
    listings.store()
    assert not (listings.are_recalled or list(tmp_path.iterdir()))
