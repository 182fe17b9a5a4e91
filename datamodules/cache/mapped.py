"""A memory-mapped array that travels to other processes as its path."""

import os
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import DTypeLike


class Mapped:
    """A read-only view of a `.npy` file or, given `dtype`, of raw binary.

    `array` is a plain `ndarray`, since indexing a `np.memmap` costs several times as much.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        dtype: DTypeLike | None = None,
        shape: tuple[int, ...] | None = None,
        offset: int = 0,
        order: Literal["C", "F"] = "C",
    ) -> None:
        self.path = Path(path).absolute()
        self._arguments = (self.path, dtype, shape, offset, order)
        self.array: np.ndarray
        if dtype is None:
            self.array = np.asarray(np.load(self.path, mmap_mode="r"))
        elif self.path.stat().st_size == offset:  # Nothing cannot be mapped.
            self.array = np.empty(shape or 0, dtype)
        else:
            self.array = np.asarray(np.memmap(self.path, dtype, "r", offset, shape, order))

    def __len__(self) -> int:
        return len(self.array)

    def __getitem__(self, index: Any) -> np.ndarray:
        return self.array[index]

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), self._arguments
