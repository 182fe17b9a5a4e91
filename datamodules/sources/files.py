"""One of the user's files or folders, on any file system that fsspec knows."""

import lzma
import os
import posixpath
import sys
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import fsspec
from fsspec.compression import compr
from fsspec.utils import compressions

from datamodules.errors import DataError, MissingFileError

if sys.version_info >= (3, 14):
    from compression.zstd import ZstdError
else:
    from backports.zstd import ZstdError

# fsspec knows Zstandard only as ".zst".
_SUFFIX_ALIASES = {"zstd": "zst"}
# What object stores and web servers call the fields that change with an object's content.
_VERSION_FIELDS = ("size", "ETag", "etag", "generation", "blob_id", "mtime", "created")


@dataclass(frozen=True)
class File:
    """The address of a file or folder. It is always taken literally, and need not exist.

    Attributes:
        path: A local path or a URL, spelt as the user gave it. `str(file)` gives it too.
    """

    path: str

    @classmethod
    def at(cls, given: "File | str | os.PathLike[str]") -> "File":
        """The file that an argument names, with "~" expanded."""
        if isinstance(given, File):
            return given
        text = os.fspath(given)
        return cls(text if "://" in text else str(Path(os.path.expanduser(text))))

    def __str__(self) -> str:
        return self.path

    def __truediv__(self, name: str) -> "File":
        if self.is_local:
            return File(str(Path(self.path, name)))
        return File(posixpath.join(self.path, name))

    @property
    def is_local(self) -> bool:
        return "://" not in self.path

    @property
    def name(self) -> str:
        return os.path.basename(self.path)

    @property
    def parent(self) -> "File":
        return File(os.path.dirname(self.path) or ".")

    @property
    def suffix(self) -> str:
        """The last suffix in lower case: ".gz" for "a.jsonl.GZ"."""
        return os.path.splitext(self.path)[1].lower()

    @property
    def compression(self) -> str | None:
        """fsspec's name for the compression that the suffix shows. A zip file is an archive."""
        ending = self.suffix[1:]
        return None if ending == "zip" else compressions.get(_SUFFIX_ALIASES.get(ending, ending))

    @property
    def format(self) -> str:
        """The suffix that tells what the content is: ".jsonl" for "a.JSONL.gz"."""
        return File(os.path.splitext(self.path)[0]).suffix if self.compression else self.suffix

    @property
    def identity(self) -> str:
        """The same for every spelling of the address."""
        return os.path.realpath(self.path) if self.is_local else self.path

    def with_suffix(self, suffix: str) -> "File":
        return File(os.path.splitext(self.path)[0] + suffix)

    def file_system(self) -> tuple[fsspec.AbstractFileSystem, str]:
        """The file system, and the path within it."""
        if self.is_local:
            return fsspec.filesystem("file"), str(Path(self.path).absolute())
        try:
            return fsspec.url_to_fs(self.path)
        except (ImportError, ValueError) as error:
            raise DataError(f"{self} cannot be opened: {error}") from None

    def exists(self) -> bool:
        return self.is_file() or self.is_folder()

    def is_file(self) -> bool:
        system, path = self.file_system()
        return system.isfile(path)

    def is_folder(self) -> bool:
        system, path = self.file_system()
        return system.isdir(path)

    def size(self) -> int:
        """In bytes, as stored."""
        system, path = self.file_system()
        with self._naming_errors():
            return system.size(path)

    def stamp(self) -> str:
        """Changes when the file is written or replaced. It is for caches, not for checkpoints."""
        with self._naming_errors():
            if self.is_local:
                return local_stamp(os.stat(self.path))
            system, path = self.file_system()
            return remote_stamp(system.info(path))

    def local_path(self) -> Path:
        """For what needs a real disk, such as mapping the file into memory."""
        if not self.is_local:
            raise DataError(f"{self} has to be on a local disk. Copy it there, and give that path.")
        return Path(self.path)

    @contextmanager
    def open(self, decompress: bool = True) -> Iterator[IO[bytes]]:
        """Opens the file for reading. A failure, also while reading, is an error that names it."""
        system, path = self.file_system()
        if not system.isfile(path):  # Opening a pipe would never return.
            raise MissingFileError(f"{self} is missing, or is a broken link or no regular file.")
        with self._naming_errors(), system.open(path, "rb") as stored:
            if decompress and self.compression:
                with compr[self.compression](stored, mode="rb") as plain:
                    yield plain
            else:
                yield stored

    def head(self, size: int) -> bytes:
        """The first bytes, as stored."""
        with self.open(decompress=False) as stream:
            return stream.read(size)

    @contextmanager
    def _naming_errors(self) -> Iterator[None]:
        try:
            yield
        except DataError:
            raise
        except FileNotFoundError:
            raise MissingFileError(f"{self} is missing, or is a broken link.") from None
        except (OSError, EOFError, lzma.LZMAError, zlib.error, ZstdError) as error:
            raise DataError(
                f"{self} cannot be read ({error}). If it is damaged, copy it again."
            ) from None


def local_stamp(status: os.stat_result) -> str:
    """The change time and inode tell a file from another that has its size and date."""
    return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns} {status.st_ino}"


def remote_stamp(info: Mapping[str, Any]) -> str:
    return " ".join(str(info.get(field)) for field in _VERSION_FIELDS)
