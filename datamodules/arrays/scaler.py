"""Applies and inverts a normalisation."""

import math
import os
import sys
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from augment.kernels import buffers
from augment.kernels.transfer import upload
from datamodules.arrays.column import compiled_kernels
from datamodules.errors import DataError
from datamodules.tables.encoding import NUMBERS, Encoding

NO_LIMIT = sys.float_info.max
_BYTES_OF_A_VALUE = 64  # What torch reads and writes to rescale one, in its several passes.
_SHORTEST_LOOP = 256
_KERNEL_TYPES = (np.uint8, np.float32, np.float64)


class Scaler:
    """`(x - center) / scale`, worked out in float64, after filling NaN and infinity if asked.

    Attributes:
        center: One value for each feature or channel, in a shape that broadcasts over a row.
        scale: Likewise.
        fill: What stands in for a value that is not finite, in the data's own units, or None.
        limit: Values of a larger magnitude count as not finite.
        encoding: For a table, its columns and categories. The rest is then about its numbers.
    """

    def __init__(
        self,
        center: Any,
        scale: Any,
        fill: Any = None,
        limit: float = NO_LIMIT,
        encoding: Encoding | None = None,
    ) -> None:
        self.encoding = encoding
        self._by_window: dict[int, np.ndarray] = {}
        self.center, self.scale = np.asarray(center, np.float64), np.asarray(scale, np.float64)
        self.fill = None if fill is None else np.asarray(fill, np.float64)
        self.limit = float(limit)
        self._on_device: dict[torch.device, Tensor] = {}

    @classmethod
    def from_checkpoint(cls, path: str | os.PathLike[str], key: str = "") -> "Scaler":
        """The scaler that a model was trained with. `key` names an array of a dict."""
        content = torch.load(path, "cpu", weights_only=True, mmap=True)
        for state in content.values():
            scalers = scalers_in(state.get("statistics", {})) if isinstance(state, dict) else {}
            if key in scalers:
                return scalers[key]
        raise DataError(f"{path} holds no normalisation" + (f" for {key!r}." if key else "."))

    def state(self) -> dict[str, Any]:
        """The constructor's arguments apart from `encoding`, as plain values."""
        values = {"center": self.center, "scale": self.scale, "fill": self.fill}
        lists = {name: None if value is None else value.tolist() for name, value in values.items()}
        return lists | {"limit": self.limit}

    def transform(self, x: Any) -> Any:
        """Normalise a row or a batch. A tensor gives a float32 tensor, anything else an array.

        A table's raw rows may be given by column name: as a dict, a list of dicts or a DataFrame.
        """
        first = x[0] if isinstance(x, list | tuple) and x else x
        has_names = hasattr(first, "keys") or hasattr(first, "columns")
        if self.encoding and has_names:
            return self._encode(self.encoding, x)
        if self.encoding and self.encoding.categories:
            raise DataError(
                "The table has text columns, so give each row by name, as a dict with "
                f"{self.encoding.schema.inputs}, or give a DataFrame."
            )
        if isinstance(x, Tensor):
            return self._by_torch(x).float()
        return self._by_torch(torch.from_numpy(np.array(x, np.float64))).float().numpy()

    def inverse_transform(self, x: Any) -> Any:
        """Back to the data's own units. Of a table's inputs, it gives the numeric columns."""
        if self.encoding:
            numbers = x[NUMBERS] if isinstance(x, Mapping) else x
            numbers = numbers if isinstance(numbers, Tensor) else np.asarray(numbers)
            x = numbers[..., : self.center.size]
        if isinstance(x, Tensor):
            center, factor, _ = self._constants_on(x.device)
            return (x / factor + center).to(torch.promote_types(x.dtype, torch.float32))
        return np.asarray(x) * self.scale + self.center

    def finish(self, batch: Tensor, dtype: torch.dtype) -> Tensor:
        """`transform` for the loader, in one pass on a CPU."""
        is_plain = batch.is_cpu and dtype == torch.float32
        if not (is_plain and (kernels := compiled_kernels(_BYTES_OF_A_VALUE * batch.numel()))):
            return self._by_torch(batch).to(dtype, memory_format=torch.contiguous_format)
        values = for_kernel(batch.contiguous().numpy())
        out = buffers.empty(values.shape, np.float32)
        axes = np.flatnonzero(np.array(self.center.shape) > 1)
        run = math.prod(values.shape[axes[0] + 2 :]) if len(axes) else 1
        constants = self._tiled if run == 1 else self._constants.reshape(3, -1)
        kernels.rescale(values.reshape(-1), constants, run, self.limit, out.reshape(-1))
        return torch.from_numpy(out)

    def finish_windows(self, series: np.ndarray, firsts: np.ndarray, length: int) -> Tensor:
        """As `finish`, for the `length` rows from each of `firsts` in a contiguous matrix."""
        from datamodules.arrays.kernels import rescale_runs

        width = series.shape[1]
        if length not in self._by_window:
            by_feature = np.broadcast_to(self._constants.reshape(3, -1), (3, width))
            self._by_window[length] = np.tile(by_feature, length)
        out = buffers.empty((len(firsts), length, width), np.float32)
        constants, rows = self._by_window[length], out.reshape(len(out), -1)
        rescale_runs(series.reshape(-1), firsts * width, constants, self.limit, rows)
        return torch.from_numpy(out)

    def __reduce__(self) -> tuple[Any, ...]:
        return Scaler, (self.center, self.scale, self.fill, self.limit, self.encoding)

    def _encode(self, encoding: Encoding, rows: Any) -> Any:
        from datamodules.tables.conversion import read_raw_rows  # Arrow is slow to import.

        is_single = not isinstance(rows, list | tuple) and not hasattr(rows, "columns")
        numbers, keys = read_raw_rows([rows] if is_single else rows, encoding.schema)
        for row, at in np.argwhere(~np.isfinite(numbers))[:1] if self.fill is None else ():
            raise DataError(
                f"Column {encoding.schema.number_names[at]!r} of row {row} has no finite value. "
                "Give it one, or train with fill."
            )
        codes = encoding.codes(keys)
        if is_single:
            numbers, codes = numbers[0], codes[0]
        scaled = self._by_torch(torch.from_numpy(numbers)).float()
        x = encoding.join(scaled, torch.from_numpy(codes), torch.float32)
        return {key: one.numpy() for key, one in x.items()} if isinstance(x, dict) else x.numpy()

    @cached_property
    def _constants(self) -> np.ndarray:
        """The center, the factor, and what a value that is not finite comes out as."""
        fill = np.nan if self.fill is None else self.fill
        return np.stack([self.center, 1 / self.scale, (fill - self.center) / self.scale])

    @cached_property
    def _tiled(self) -> np.ndarray:
        return np.tile(self._constants.reshape(3, -1), -(-_SHORTEST_LOOP // self.center.size))

    def _constants_on(self, device: torch.device) -> Tensor:
        if device not in self._on_device:
            narrow = np.float32 if device.type == "mps" else np.float64
            with torch.inference_mode(False):
                self._on_device[device] = upload(device, self._constants.astype(narrow))[0]
        return self._on_device[device]

    def _by_torch(self, x: Tensor) -> Tensor:
        center, factor, fill = self._constants_on(x.device)
        if x.ndim < center.ndim or any(
            size not in (1, given)
            for size, given in zip(center.shape[::-1], x.shape[::-1], strict=False)
        ):
            raise DataError(
                f"Statistics of shape {tuple(center.shape)} do not fit data of {tuple(x.shape)}."
            )
        scaled = (x.to(center.dtype) - center).mul_(factor)
        if not x.is_floating_point():
            return scaled
        return torch.where(x.abs() <= min(self.limit, torch.finfo(x.dtype).max), scaled, fill)


def scalers_in(statistics: Mapping[str, Any]) -> dict[str, Scaler]:
    """By key. A table has one even if nothing is normalised, since it carries the encoding."""
    states = statistics.get("scalers", {})
    if "encoding" not in statistics:
        return {key: Scaler(**state) for key, state in states.items()}
    encoding = Encoding.from_state(statistics["encoding"])
    width = len(encoding.schema.number_names)
    state = states.get("", {"center": np.zeros(width), "scale": np.ones(width)})
    return {"": Scaler(**state, encoding=encoding)}


def largest_in(dtype: np.dtype) -> float:
    return min(float(np.finfo(dtype).max), NO_LIMIT) if dtype.kind in "fc" else NO_LIMIT


def within(values: np.ndarray, limit: float) -> np.ndarray:
    """Which values are finite and of no larger magnitude than the limit."""
    return np.isfinite(values) if limit >= largest_in(values.dtype) else np.abs(values) <= limit


def for_kernel(values: np.ndarray) -> np.ndarray:
    """In one of the few types that kernels are compiled for, with no value changed."""
    if values.dtype in _KERNEL_TYPES:
        return values
    if values.dtype == np.float16:  # NumPy converts these many times more slowly.
        return torch.from_numpy(values).float().numpy()
    return values.astype(np.float32 if np.can_cast(values.dtype, np.float32) else np.float64)
