"""One array, in memory or as a view of a mapped file."""

import mmap
import os
import sys
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from datamodules.cache import Mapped
from datamodules.errors import DataError

_SPARE_OPEN_FILES = 256


@dataclass(frozen=True, eq=False)
class Shard:
    """A view of a file pickles as its place there, so that no worker is sent a copy.

    Attributes:
        array: Any layout.
        name: What messages call it.
        file: The bytes of the whole file that `array` looks into, if there is one.
    """

    array: np.ndarray
    name: str
    file: Mapped | None = None

    @classmethod
    def in_file(
        cls,
        file: Mapped,
        name: str,
        offset: int,
        dtype: np.dtype,
        shape: tuple[int, ...],
        strides: tuple[int, ...] | None = None,
    ) -> "Shard":
        return cls(np.ndarray(shape, dtype, file.array.data, offset, strides), name, file)

    @classmethod
    def of(cls, array: np.ndarray, name: str) -> "Shard":
        """An array that the user holds. A `np.memmap`, or any view of one, stays a file."""
        root: Any = array
        while isinstance(root.base, np.ndarray):
            root = root.base
        plain = cls(np.asarray(array), name)
        shared = isinstance(root, np.memmap) and isinstance(root.base, mmap.mmap)
        if not (shared and root.mode != "c" and root.filename and array.size):
            return plain
        offset = root.offset + address(array) - address(root)
        try:
            file = map_file(Path(root.filename))
            twin = cls.in_file(file, str(file.path), offset, *_layout(array))
        except (FileNotFoundError, TypeError, ValueError):  # It was deleted or replaced since.
            return plain
        ends = (0, array.size - 1)
        same = all(twin.array.flat[[at]].tobytes() == array.flat[[at]].tobytes() for at in ends)
        return twin if same else plain

    def view(self, array: np.ndarray, name: str | None = None) -> "Shard":
        """`array` must be a view of this one's."""
        return replace(self, array=array, name=name or self.name)

    @property
    def place(self) -> tuple[Any, ...]:
        """Where in its file the array lies: offset, type, shape and strides."""
        assert self.file is not None
        offset = address(self.array) - address(self.file.array) if self.array.size else 0
        return offset, *_layout(self.array)

    def __len__(self) -> int:
        return len(self.array)

    def __reduce__(self) -> tuple[Any, ...]:
        if self.file is None:
            return Shard, (self.array, self.name)
        return Shard.in_file, (self.file, self.name, *self.place)


def address(array: np.ndarray) -> int:
    return array.__array_interface__["data"][0]


def map_file(path: Path) -> Mapped:
    try:
        return Mapped(path, np.uint8)
    except FileNotFoundError:
        raise
    except OSError as error:
        raise DataError(f"{path} cannot be mapped into memory: {error.strerror}.") from None


def allow_open_files(count: int) -> None:
    """Each map keeps its file open, and the usual allowance is only 1,024 files."""
    if sys.platform == "win32":
        return
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    needed = len(os.listdir("/dev/fd")) + count + _SPARE_OPEN_FILES
    if soft != resource.RLIM_INFINITY and needed > soft:
        most = needed if hard == resource.RLIM_INFINITY else hard
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(needed, most), hard))


def _layout(array: np.ndarray) -> tuple[np.dtype, tuple[int, ...], tuple[int, ...]]:
    return array.dtype, array.shape, array.strides
