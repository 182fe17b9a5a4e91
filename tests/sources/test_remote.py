import math
import os
import pickle
import socket
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import fsspec
import pytest
import s3fs
from fsspec.implementations.memory import MemoryFileSystem

from datamodules import ImageFolderDataModule, MemmapDataModule
from datamodules.common import remote
from datamodules.common.access import Access, using, without_credentials
from datamodules.errors import DataError, MissingFileError, SourceError
from datamodules.sources import archives, backends
from datamodules.sources.files import File
from datamodules.sources.finding import find_files
from datamodules.sources.folders import list_folder
from tests.s3_server import REFUSED_KEY
from tests.sources.packing import PLAIN, class_folders, pack, packed, picture, samples_of

EXPECTED = {n: "ab"[n % 2] for n in range(8)}
CANARY = "canary-7c2e91"


def upload(s3, name="set"):
    if name != "set":
        return s3.put(name, packed(name, class_folders()))
    for key, content in class_folders(prefix="set/").items():
        s3.put(key, content)
    return s3.url("set")


def test_a_listing_is_paged_and_each_image_takes_one_request(s3, monkeypatch):
    monkeypatch.setenv("MOTO_S3_DEFAULT_MAX_KEYS", "3")
    monkeypatch.setattr("datamodules.sources.files._CHECKED_FILES", 0)  # As in a large set.
    dm = ImageFolderDataModule(upload(s3), **PLAIN)
    assert dm.classes == ["a", "b"]
    assert sum("continuation-token" in request.query for request in s3.requests) == 2
    assert samples_of(dm) == EXPECTED
    assert len({r.path for r in s3.requests if r.path.endswith(".png") and r.method == "HEAD"}) == 2
    s3.reset()
    assert samples_of(ImageFolderDataModule(s3.url("set"), **PLAIN)) == EXPECTED
    assert [r.method for r in s3.requests if r.path.endswith(".png")] == ["HEAD"] * 2


@pytest.mark.parametrize("given", ["set", "set/*/*.png", "*.tar", "tables", "tables/*.csv"])
def test_a_user_who_may_only_list_the_source_gets_nothing_from_the_cache(s3, given):
    upload(s3), upload(s3, "a.tar")
    s3.put("tables/a.csv", b"size,label\n1.5,a\n2.5,b\n3.5,a\n4.5,b\n" + b"5.5,a\n" * 2000)
    make = partial(ImageFolderDataModule, **PLAIN)
    if given.startswith("tables"):
        make = partial(MemmapDataModule, labels="label", val_split=0)
    make(s3.url(given)).prepare_data()
    for key in [*class_folders(prefix="set/"), "a.tar", "a.csv"]:
        s3.fail("403", math.inf, path=key)
    with pytest.raises(SourceError, match="was refused"):
        make(s3.url(given)).prepare_data()


@pytest.mark.parametrize("given", ["set", "set/*/*.png"])
@pytest.mark.parametrize(("refused", "checked"), [("a/2.png", 128), ("set/a/", 0), ("set/b/", 0)])
def test_a_source_of_which_a_part_is_refused_is_an_error(s3, monkeypatch, given, refused, checked):
    monkeypatch.setattr("datamodules.sources.files._CHECKED_FILES", checked)
    upload(s3)
    ImageFolderDataModule(s3.url(given), **PLAIN).prepare_data()
    s3.fail("403", math.inf, path=refused, method="HEAD")
    with pytest.raises(SourceError, match=f"{refused}.* was refused"):
        ImageFolderDataModule(s3.url(given), **PLAIN).prepare_data()


def test_a_folder_that_a_file_system_will_not_list_is_an_error(tmp_path, monkeypatch):
    class PartlyClosed(MemoryFileSystem):
        def ls(self, path, detail=True, **options):
            if path.endswith("/b"):
                raise PermissionError("Permission denied")
            return super().ls(path, detail, **options)

    pretend(monkeypatch, PartlyClosed)
    PartlyClosed().pipe(class_folders(prefix=f"memory://{tmp_path.name}/"))
    with pytest.raises(SourceError, match=f"{tmp_path.name}/b was refused"):
        list_folder(File.at(f"memory://{tmp_path.name}"))


def test_a_long_range_of_missing_names_takes_few_requests(s3):
    s3.put("set/0.png", picture(0))
    for first, error in ((1, "does not exist"), (0, "1.png is missing")):
        s3.reset()
        with pytest.raises(MissingFileError, match=error):
            ImageFolderDataModule(s3.url(f"set/{{{first}..9999}}.png"))
        assert len(s3.requests) < 600


@pytest.mark.parametrize(
    ("name", "fault"),
    [("set", "500"), ("set", "cut"), ("set", "down"), ("a.zip", "503"), ("a.tar.gz", "cut")],
)
def test_a_failure_that_passes_changes_nothing(s3, name, fault):
    dm = ImageFolderDataModule(upload(s3, name), **PLAIN)
    s3.fail(fault, 6, method="GET", path="3.png" if name == "set" else name)
    assert samples_of(dm) == EXPECTED
    assert s3.faults_left == 0


@pytest.mark.parametrize("fault", ["503", "down", "403"])
def test_a_failure_that_lasts_is_one_error_and_drops_no_image(s3, fault):
    dm = ImageFolderDataModule(upload(s3), **PLAIN)
    s3.fail(fault, math.inf, path="3.png")
    with pytest.raises(
        SourceError, match=f"{s3.url('set/b/3.png')} (cannot be reached|was refused)"
    ):
        dm.prepare_data()
    s3.reset()
    assert samples_of(dm) == EXPECTED


@pytest.mark.parametrize("name", ["set", "a.zip", "a.tar"])
def test_an_object_that_changes_during_the_build_is_one_error(s3, name, monkeypatch):
    monkeypatch.setattr(archives, "_SMALL_BYTES", 0)
    dm = ImageFolderDataModule(upload(s3, name), **PLAIN)
    assert dm.classes == ["a", "b"]
    files = class_folders() | {"b/3.png": picture(9)}
    s3.put(*(("set/b/3.png", picture(9)) if name == "set" else (name, packed(name, files))))
    with pytest.raises(SourceError, match=f"{s3.url(name)}.* changed while"):
        dm.prepare_data()
    found = samples_of(ImageFolderDataModule(s3.url(name), **PLAIN))
    assert found.keys() == EXPECTED.keys() - {3} | {9}


def test_a_stream_notices_that_its_object_was_replaced(s3, monkeypatch):
    monkeypatch.setattr(backends, "BLOCK_BYTES", 10)
    with pytest.raises(SourceError, match="changed while"), File(s3.put("a", b"a" * 99)).open():
        s3.put("a", b"b" * 99)


@pytest.mark.parametrize("make", [ImageFolderDataModule, MemmapDataModule])
def test_a_wrong_bucket_and_a_refused_key_are_not_called_missing(s3, make):
    url = upload(s3, "a.zip")
    with pytest.raises(SourceError, match="s3://no-such/a.zip .* bucket does not exist"):
        make("s3://no-such/a.zip")
    with pytest.raises(SourceError, match=f"Access to {url} was refused"):
        make(url, storage_options=s3.options | {"key": REFUSED_KEY})
    with pytest.raises(MissingFileError, match="b.zip"):
        make(s3.url("b.zip"))


def test_odd_keys_are_read_or_named(s3):
    names = ["a/x::y.png", "b/1 #?.png", "a/2%20.png", "b/3.png", "a//4.png", "/b/5.png"]
    for number, name in enumerate(names):
        s3.put(f"se::t/{name}", picture(number))
    dm = ImageFolderDataModule(s3.url("se::t"), **PLAIN)
    assert samples_of(dm) == {0: "a", 1: "b", 2: "a", 3: "b"}
    assert list(list_folder(File.at(s3.url("se::t"))).skipped) == ["/b/5.png", "a//4.png"]
    assert "5.png" in dm.summary()


def test_all_threads_share_one_client(s3, monkeypatch):
    made, make = [], s3fs.S3FileSystem.__init__
    monkeypatch.setattr(
        s3fs.S3FileSystem, "__init__", lambda *self, **given: made.append(make(*self, **given))
    )
    options = s3.options | {"default_block_size": 2**23 + 1}  # No other test has a client for it.
    assert samples_of(ImageFolderDataModule(upload(s3), storage_options=options, **PLAIN))
    assert len(made) == 1


def test_credentials_in_an_s3_url_are_used_and_never_shown(s3):
    url = upload(s3, "a.zip")
    with pytest.raises(SourceError, match=f"Access to {url} was refused") as caught:
        ImageFolderDataModule(url.replace("://", f"://{REFUSED_KEY}:a+b/{CANARY}@"))
    assert CANARY not in "".join(traceback.format_exception(caught.value))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("see 'ftp://me:a/b@c@host/x@2.png'", "see 'ftp://host/x@2.png'"),
        ("zip://a::https://me:a b@host/x.zip?sig=1", "zip://a::https://host/x.zip"),
        ("http://host:8080/x@2.png", None),
        ("abfs://container@account/x?.png", None),
        ("file://C:/x@2.png", None),
    ],
)
def test_only_credentials_are_taken_out_of_a_url(text, expected):
    assert without_credentials(text) == (expected or text)


@pytest.fixture
def silent(s3, monkeypatch):
    """The address of a server that accepts connections, and never reads or answers."""
    monkeypatch.setattr(remote, "SILENCE_SECONDS", 0.01)
    with socket.create_server(("127.0.0.1", 0)) as server:
        yield f"http://127.0.0.1:{server.getsockname()[1]}"


def test_a_silent_server_is_an_error_as_one_that_is_down_is(s3, silent, monkeypatch):
    options = s3.options | {"endpoint_url": silent}
    for url, given in (("s3://bucket/set", options), (f"{silent}/a.zip", None)):
        with pytest.raises(SourceError, match=f"{url} cannot be reached"):
            ImageFolderDataModule(url, storage_options=given)
    monkeypatch.setattr(remote, "REQUEST_SECONDS", 0.01)
    with pytest.raises(SourceError, match="s3://bucket/a cannot be reached"):
        remote.request(
            "s3://bucket/a", Access(options), lambda fs, at: fs.pipe(at, b"a"), "written"
        )


def test_any_other_file_system_has_a_time_limit_too(monkeypatch):
    class Stuck(MemoryFileSystem):
        def info(self, path, **options):
            released.wait()

    released = threading.Event()
    pretend(monkeypatch, Stuck)
    monkeypatch.setattr(remote, "REQUEST_SECONDS", 0)
    monkeypatch.setattr(remote, "FIRST_WAIT_SECONDS", 0)
    with pytest.raises(SourceError, match="memory://stuck cannot be reached"):
        ImageFolderDataModule("memory://stuck")
    released.set()


class TwoSpellings(MemoryFileSystem):
    def info(self, path, **options):
        return super().info(path, **options) | {"etag": "only here"}


@pytest.mark.parametrize("system", [MemoryFileSystem, TwoSpellings])
def test_a_folder_loads_however_its_file_system_spells_versions(system, tmp_path, monkeypatch):
    pretend(monkeypatch, system)
    monkeypatch.setattr(backends, "_servers_with_two_spellings", set())
    url = f"memory://{tmp_path.name}"
    system().pipe(class_folders(prefix=f"{url}/"))
    assert samples_of(ImageFolderDataModule(url, **PLAIN)) == EXPECTED
    system().pipe(f"{url}/b/3.png", picture(9))
    assert samples_of(ImageFolderDataModule(url, **PLAIN))[9] == "b"


def test_a_file_takes_its_access_along(s3):
    with using(Access({"s3": s3.options | {"key": REFUSED_KEY}})):
        file = File.at(s3.put("a", b"a"))
    with pytest.raises(SourceError, match="refused"):
        pickle.loads(pickle.dumps(file)).read()


class Guarded(SimpleHTTPRequestHandler):
    """It serves no ranges, and only to those with a password or a signature."""

    def send_head(self):
        if self.server.failures:
            self.server.failures -= 1
            return self.send_error(503)
        if "Authorization" in self.headers or self.path.endswith(f"?sig={CANARY}%2F"):
            return super().send_head()
        return self.send_error(403)

    def log_message(self, *_):
        pass


@pytest.fixture
def web(tmp_path, monkeypatch):
    monkeypatch.setattr(remote, "FIRST_WAIT_SECONDS", 0)
    server = ThreadingHTTPServer(("127.0.0.1", 0), partial(Guarded, directory=tmp_path / "web"))
    server.failures, server.host = 0, f"127.0.0.1:{server.server_port}"
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    pack(tmp_path / "web/a.zip", class_folders())
    for name, content in class_folders(prefix="my set/").items():
        (tmp_path / "web" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "web" / name).write_bytes(content)
    yield server
    server.shutdown()
    server.server_close()


@pytest.mark.parametrize(
    "url",
    ["http://me:{0}@{1}/my set/", "http://me:a/{0}@{1}/a.zip", "http://{1}/a.zip?sig={0}%2F"],
)
def test_credentials_in_a_url_are_used_and_never_kept(web, url, tmp_path, capsys):
    options = {"cache_dir": tmp_path / "out", "storage_options": {"headers": {"X-Key": CANARY}}}
    web.failures = 2
    dm = ImageFolderDataModule(url.format(CANARY, web.host), **options, **PLAIN)
    assert samples_of(dm) == EXPECTED
    dm.inspect(tmp_path / "out/report")
    shown = [
        dm,
        dm.hparams,
        dm.hparams_initial,
        dm.state_dict(),
        dm.items([0]),
        capsys.readouterr(),
    ]
    assert CANARY not in str(shown)
    for file in (tmp_path / "out").rglob("*.*"):
        assert file.is_dir() or CANARY.encode() not in file.read_bytes(), file

    web.failures = math.inf
    with pytest.raises(SourceError, match="cannot be reached .HTTP 503") as caught:
        ImageFolderDataModule(url.format(CANARY, web.host))
    assert CANARY not in "".join(traceback.format_exception(caught.value))


def test_swapped_files_are_noticed_on_a_server_without_etags(web, tmp_path):
    url, folder = f"http://me:{CANARY}@{web.host}/my set", tmp_path / "web/my set"
    one, other = folder / "a/0.png", folder / "b/1.png"
    assert one.stat().st_size == other.stat().st_size
    for first, second in ((0, 1), (1, 0)):
        for path, seed in ((one, first), (other, second)):
            path.write_bytes(picture(seed))
            os.utime(path, (10**9, 10**9))
        found = samples_of(ImageFolderDataModule(url, **PLAIN))
        assert found == EXPECTED | {first: "a", second: "b"}


def test_a_subclass_that_saves_its_arguments_saves_no_credentials(web, tmp_path):
    class Mine(ImageFolderDataModule):
        def __init__(self, url, storage_options, more=()):
            super().__init__(url, storage_options=storage_options)
            self.save_hyperparameters()

    url = f"http://me:{CANARY}@{web.host}/a.zip"
    paths = [pack(tmp_path / f"{n}.zip", class_folders()) for n in range(9)]
    for dm in (Mine(url, {"headers": {"X-Key": CANARY}}), Mine(paths[0], None, [*paths, url])):
        assert CANARY not in str([dm.hparams, dm.hparams_initial])


def test_what_is_unclear_about_credentials_is_refused(web, s3):
    url = f"http://{web.host}/a.zip"
    with pytest.raises(DataError, match="differ only in what follows"):
        ImageFolderDataModule(f"{url}?id=1", val=f"{url}?id=2")
    with pytest.raises(DataError, match="must say which it is for"):
        ImageFolderDataModule(url, val=s3.url("val"), storage_options=s3.options)
    with pytest.raises(SourceError, match=r"refused \(HTTP 403\)"):
        ImageFolderDataModule(url)


def pretend(monkeypatch, system):
    """Every URL leads to this file system."""
    monkeypatch.setattr(fsspec.core, "get_filesystem_class", lambda protocol: system)
    monkeypatch.setattr(fsspec.core, "filesystem", lambda protocol, **options: system(**options))


def test_the_hub_gets_its_token_and_is_not_asked_about_what_is_no_repository(monkeypatch):
    class Hub(MemoryFileSystem):
        protocol, cachable, store, pseudo_dirs = "hf", False, {}, [""]

        def __init__(self, token):
            super().__init__()
            assert token == CANARY

        @classmethod
        def _strip_protocol(cls, path):
            return "/" + path.removeprefix("hf://").strip("/")

        def info(self, path, **options):
            assert path.count("/") >= 3
            return super().info(path, **options)

    Hub(CANARY).pipe_file("hf://datasets/me/set/data/train-0.jsonl", b"{}")
    pretend(monkeypatch, Hub)
    with using(Access({"hf": {"token": CANARY}, "s3": {"anon": True}})):
        found = find_files("hf://datasets/me/set/*/*.jsonl", [])
        assert list(list_folder(File.at("hf://datasets/me/set")).stamps) == found.names
    assert [file.read() for file in found.files] == [b"{}"]


def test_an_executor_gets_no_secret_through_the_cache(s3, tmp_path):
    class Searching(ThreadPoolExecutor):
        def submit(self, *task):
            if not searched:  # Later, workers are moving files.
                searched.extend(file.read_bytes() for file in tmp_path.rglob("*") if file.is_file())
            return super().submit(*task)

    searched = []
    dm = ImageFolderDataModule(upload(s3), storage_options=s3.options, cache_dir=tmp_path, **PLAIN)
    with Searching(1) as executor:
        dm.prepare(executor)
    assert searched and not any(s3.options["secret"].encode() in text for text in searched)


def test_a_worker_reads_with_the_options_of_the_datamodule(s3, monkeypatch):
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", REFUSED_KEY)
    dm = ImageFolderDataModule(upload(s3, "a.zip"), storage_options=s3.options, **PLAIN)
    with ThreadPoolExecutor(1, initializer=archives.forget_all) as elsewhere:
        dm.prepare(elsewhere)
    assert samples_of(pickle.loads(pickle.dumps(dm))) == EXPECTED
