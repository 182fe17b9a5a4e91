"""Objects on any file system that fsspec knows, and files on web servers."""

import hashlib
import io
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import IO, Any, TypeVar
from urllib.parse import quote, unquote, urlsplit

import fsspec
import numpy as np
import tenacity

from datamodules.common.access import Access, answers, options_for, protocol_of, with_s3_defaults
from datamodules.common.extras import import_extra
from datamodules.common.store_errors import Failure, explain, failure_of
from datamodules.errors import MissingFileError, SourceError
from datamodules.sources.stores import copies
from datamodules.sources.stores.stored import (
    BLOCK_BYTES,
    FOLDER,
    REQUESTS_AT_ONCE,
    Children,
    changed_error,
    concurrently,
    folder_tree,
    open_range,
    size_in,
)

T = TypeVar("T")

FIRST_WAIT_SECONDS = 1.0
PATIENCE_SECONDS = 60
# A server that has not answered once is more likely misspelt than down.
_ATTEMPTS, _ATTEMPTS_AT_FIRST = 7, 3
# What stores call the fields that change with an object's content, the most telling first.
_VERSION_FIELDS = (
    *("ETag", "etag", "md5Hash", "blob_id", "generation"),
    *("Last-Modified", "LastModified", "mtime", "modify", "created"),
)
_DEFAULT_OPTIONS: dict[str, dict[str, Any]] = {
    "https": {"encoded": True, "simple_links": False},
    "s3": {"use_listings_cache": False},
}
_servers_that_answered: set[tuple[int, str]] = set()


@dataclass(frozen=True)
class Remote:
    """`url` holds no credentials."""

    url: str
    access: Access

    def status(self) -> str | None:
        known, (folder, _, name) = answers(), self.url.rpartition("/")
        if ("children", self.url) in known:
            return FOLDER
        if siblings := known.get(("children", folder)):
            return siblings.status_of(name)
        if ("status", self.url) not in known:
            known["status", self.url] = self._ask_status()
        return known["status", self.url]

    def children(self, deep: bool) -> Children:
        known = answers()
        if ("children", self.url) not in known:
            for folder, children in self._list(deep).items():
                known["children", f"{self.url}/{folder}" if folder else self.url] = children
        return known["children", self.url]

    @contextmanager
    def open(self, stamp: str) -> Iterator[IO[bytes]]:
        if size_in(stamp) <= BLOCK_BYTES:
            yield io.BytesIO(self.read(stamp))
            return
        try:
            yield open_range(self.read_range, 0, size_in(stamp))
        except SourceError:
            raise
        except Exception:  # Parts of two versions may look like a damaged file.
            self.refuse_change(stamp)
            raise
        self.refuse_change(stamp)

    def read(self, stamp: str) -> bytes:
        # Without a range, s3fs first asks for the size.
        is_s3 = protocol_of(self.url) == "s3"
        ends = {"start": 0, "end": size_in(stamp)} if is_s3 and size_in(stamp) else {}
        data = self._request(lambda system, path: system.cat_file(path, **ends))
        # Most ETags are the MD5 of the content, which saves a request.
        if hashlib.md5(data, usedforsecurity=False).hexdigest() not in stamp:
            self.refuse_change(stamp)
        return data

    def read_range(self, start: int, stop: int) -> bytes:
        data = self._request(lambda system, path: system.cat_file(path, start=start, end=stop))
        if len(data) != stop - start:
            raise changed_error(self.url)
        return data

    def refuse_change(self, stamp: str) -> None:
        if self._ask_status() != stamp:
            raise changed_error(self.url)

    def _ask_status(self) -> str | None:
        try:
            return self._status_from(self._request(_fresh_info))
        except MissingFileError:
            return None

    def _status_from(self, info: Mapping[str, Any]) -> str:
        if info["type"] == "directory":
            return FOLDER
        versions = (_as_text(info[field]) for field in _VERSION_FIELDS if info.get(field))
        return f"{info['size'] or 0} {next(filter(None, versions), '')}"

    def _list(self, deep: bool) -> dict[str, Children]:
        """A store lists all that is below a folder in pages, however many folders that has."""

        def entries(system: fsspec.AbstractFileSystem, path: str) -> dict[str, Any]:
            system.invalidate_cache(path)
            found = system.find(path, detail=True).values() if deep else system.ls(path, True)
            return {info["name"][len(path.rstrip("/")) + 1 :]: info for info in found}

        infos = self._request(entries)
        # A name that ends in "/" only marks a folder.
        files = {name: info for name, info in infos.items() if info["type"] != "directory"}
        stamps = ((name, self._status_from(info)) for name, info in files.items())
        tree = folder_tree((name, stamp) for name, stamp in stamps if name[-1:] not in "/")
        if not deep:
            folders = (name.rstrip("/") for name in infos if name not in files)
            tree[""].folders = dict.fromkeys(filter(None, folders), False)
        return tree

    def _full_url(self, url: str) -> str:
        user, query = self.access.secrets_for(self.url)
        return url.replace("://", f"://{user}", 1) + query

    def _request(self, call: Callable[[fsspec.AbstractFileSystem, str], T]) -> T:
        """A failure that may pass is retried. Any other is one error, without credentials."""
        protocol = protocol_of(self.url)
        options = _DEFAULT_OPTIONS.get(protocol, {}) | options_for(
            self.access.storage_options, protocol
        )
        if protocol == "s3":
            import_extra("s3fs", f"Reading {self.url}")
            # s3fs retries too, and botocore's attempts would multiply its own.
            options = with_s3_defaults(
                options, max_pool_connections=REQUESTS_AT_ONCE, retries={"total_max_attempts": 1}
            )
        server = (self.access.key, "/".join(self.url.split("/")[:3]))
        attempts = _ATTEMPTS if server in _servers_that_answered else _ATTEMPTS_AT_FIRST
        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception(lambda error: failure_of(error) is Failure.TRANSIENT),
            stop=tenacity.stop_any(
                tenacity.stop_after_attempt(attempts), tenacity.stop_after_delay(PATIENCE_SECONDS)
            ),
            wait=tenacity.wait_exponential(FIRST_WAIT_SECONDS, max=16),
            reraise=True,
        )
        try:
            result = retrying(lambda: call(*fsspec.url_to_fs(self._full_url(self.url), **options)))
        except Exception as error:  # Each file system has errors of its own.
            kind = MissingFileError if failure_of(error) is Failure.MISSING else SourceError
            failure = kind(explain(error, self.url, "read", self.access))
        else:
            _servers_that_answered.add(server)
            return result
        raise failure  # Here it has no context, whose message may hold credentials.


class OnWeb(Remote):
    """Many web servers cannot send a part of a file, so a large file is copied into the cache."""

    @contextmanager
    def open(self, stamp: str) -> Iterator[IO[bytes]]:
        if 0 < size_in(stamp) <= BLOCK_BYTES:
            yield io.BytesIO(self.read(stamp))
            return
        entry = copies.cached_copy(self.url, stamp, self.access, partial(self.download, stamp))
        yield copies.open_copy(entry.mapped(copies.COPY, np.uint8))

    def download(self, stamp: str, target: Path) -> None:
        def fetch(system: fsspec.AbstractFileSystem, path: str) -> None:
            system.get_file(path, str(target))

        self._request(fetch)
        self.refuse_change(stamp)

    def _status_from(self, info: Mapping[str, Any]) -> str:
        """A server sends the address of a folder on to one that ends in "/"."""
        return FOLDER if urlsplit(info["url"]).path[-1:] in "/" else super()._status_from(info)

    def _list(self, deep: bool) -> dict[str, Children]:
        """A folder holds what its page links to. The page gives no sizes or dates."""

        def links(system: fsspec.AbstractFileSystem, path: str) -> list[str]:
            return [link[len(path) + 1 :].rstrip("/") for link in system.ls(f"{path}/", False)]

        names = sorted({unquote(link) for link in self._request(links) if _is_child(link)})
        statuses = concurrently(lambda n: OnWeb(f"{self.url}/{n}", self.access).status(), names)
        children = Children()
        for name, status in zip(names, statuses, strict=True):
            if status == FOLDER:
                children.folders[name] = False
            elif status:
                children.files[name] = status
        return {"": children}

    def _full_url(self, url: str) -> str:
        return super()._full_url(quote(url, safe="/:%@!$&'()*+,;=[]"))


def _as_text(version: Any) -> str:
    """A listing may give a time more exactly than a question about one object does."""
    if isinstance(version, datetime):
        return str(int(version.timestamp()))
    return str(version).strip('"')


def _is_child(link: str) -> bool:
    return link not in ("", ".", "..") and not set(link) & set("/?#:")


def _fresh_info(system: fsspec.AbstractFileSystem, path: str) -> dict[str, Any]:
    system.invalidate_cache(path)
    return system.info(path)
