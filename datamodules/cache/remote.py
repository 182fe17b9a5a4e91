"""A cache in an object store, or on any file system of fsspec."""

import posixpath
import uuid
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import TypeVar

from fsspec import AbstractFileSystem

from datamodules.common.access import Access
from datamodules.common.remote import request
from datamodules.errors import MissingFileError

Result = TypeVar("Result")


@dataclass(frozen=True, repr=False)
class RemoteFolder:
    """A folder at a URL without credentials. It may be used from any thread or process."""

    url: str
    access: Access

    def __truediv__(self, name: str) -> "RemoteFolder":
        return replace(self, url=posixpath.join(self.url, name))

    def __repr__(self) -> str:
        return self.url.removesuffix("/")

    @property
    def parent(self) -> "RemoteFolder":
        return replace(self, url=posixpath.dirname(self.url))

    def sizes(self) -> dict[str, int | None]:
        """What the folder holds directly, by name. A folder that is not there holds nothing."""

        def list_folder(system: AbstractFileSystem, path: str) -> dict[str, int | None]:
            system.invalidate_cache(path)
            found = {item["name"].rstrip("/"): item.get("size") for item in system.ls(path, True)}
            found.pop(path.rstrip("/"), None)
            return {posixpath.basename(name): found[name] for name in sorted(found)}

        return self._unless_missing(list_folder, "listed") or {}

    def size(self) -> int:
        """The bytes of all objects below the folder."""
        return self._unless_missing(lambda system, path: system.du(path), "listed") or 0

    def read(self, name: str, start: int | None = None, stop: int | None = None) -> bytes | None:
        """None if there is no such object."""
        return (self / name)._unless_missing(
            lambda system, path: system.cat_file(path, start=start, end=stop), "read"
        )

    def write(self, name: str, content: bytes) -> None:
        """The object appears whole."""

        def write(system: AbstractFileSystem, path: str) -> None:
            if system.async_impl:  # Object stores have no folders, and would make a bucket.
                system.pipe_file(path, content)
                return
            system.makedirs(posixpath.dirname(path), exist_ok=True)
            system.pipe_file(unfinished := f"{path}.{uuid.uuid4().hex}.part", content)
            system.mv(unfinished, path)

        request((self / name).url, self.access, write, "written")

    def remove(self) -> None:
        def remove(system: AbstractFileSystem, path: str) -> None:
            system.invalidate_cache(path)
            system.rm(path, recursive=True)

        self._unless_missing(remove, "deleted")

    def _unless_missing(
        self, call: Callable[[AbstractFileSystem, str], Result], action: str
    ) -> Result | None:
        with suppress(MissingFileError):
            return request(self.url, self.access, call, action)
        return None
