"""Copies in the cache, of files that have to be on a local disk and are not."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import IO, Any

from datamodules.cache import Cache, Draft, Entry, Mapped
from datamodules.common.access import Access
from datamodules.sources.stores.stored import open_range, size_in

COPY = "copy.bin"


def local_cache(access: Access) -> Cache:
    """What is only a copy of a source is not sent to a cache at a URL."""
    return Cache(None if "://" in str(access.cache_dir) else access.cache_dir)


def cached_copy(address: str, stamp: str, access: Access, write: Callable[[Path], None]) -> Entry:
    """The entry whose file `COPY` has the content. The file stays for as long as the entry does."""

    def build(draft: Draft) -> dict[str, Any]:
        draft.require_space(size_in(stamp))
        write(draft.folder / COPY)
        return {}

    return local_cache(access).entry("copy", address, {}, stamp, build, bulk=[COPY])


def read_copy(copy: Mapped, start: int, stop: int) -> bytes:
    return copy[start:stop].tobytes()


def open_copy(copy: Mapped) -> IO[bytes]:
    return open_range(partial(read_copy, copy), 0, len(copy))
