"""A `.npy` file that grows by rows."""

from pathlib import Path

import numpy as np
from numpy.lib import format as npy


class GrowingArray:
    """Its header gives the number of rows only after `close`. NumPy leaves room for the digits."""

    def __init__(self, path: Path, like: np.ndarray | None = None) -> None:
        """Starts a file for rows like those of `like` or, without that, opens a file again."""
        self.rows = 0
        if like is None:
            like = np.load(path, mmap_mode="r")
            self._file = path.open("r+b")
        else:
            self._file = path.open("w+b")
        self._dtype, self._row_shape = like.dtype, like.shape[1:]
        self._row_bytes = np.empty((1, *self._row_shape), self._dtype).nbytes
        self._write_header()
        self._header_bytes = self._file.tell()

    def append(self, rows: np.ndarray) -> np.ndarray:
        """Returns the rows as they were written."""
        if rows.shape[1:] != self._row_shape:
            raise ValueError(f"Rows of shape {rows.shape[1:]} follow rows of {self._row_shape}.")
        rows = rows.astype(self._dtype, order="C", casting="safe", copy=False)
        self._file.write(rows.reshape(-1).view(np.uint8).data)
        self._file.flush()
        self.rows += len(rows)
        return rows

    def read(self, start: int, stop: int) -> np.ndarray:
        """Raises `ValueError` if the file ends before `stop`."""
        self._file.seek(self._header_bytes + start * self._row_bytes)
        data = self._file.read((stop - start) * self._row_bytes)
        return np.frombuffer(data, self._dtype).reshape(stop - start, *self._row_shape)

    def truncate(self, rows: int) -> None:
        self.rows = rows
        self._file.seek(self._header_bytes + rows * self._row_bytes)
        self._file.truncate()

    def close(self) -> None:
        with self._file:
            self._write_header()

    def _write_header(self) -> None:
        header = {"descr": npy.dtype_to_descr(self._dtype), "fortran_order": False}
        self._file.seek(0)
        npy.write_array_header_1_0(self._file, {**header, "shape": (self.rows, *self._row_shape)})
