"""Reads batches from columns: one gather for each, and then conversion on the batch's device."""

import copy
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from augment.kernels.transfer import upload
from datamodules.arrays.column import Column
from datamodules.arrays.scaler import Scaler
from datamodules.arrays.split_arrays import CATEGORIES, ONLY, SplitArrays
from datamodules.cache import Spans
from datamodules.errors import DataError
from datamodules.loading import transfer
from datamodules.loading.dataset_source import Collate, DatasetSource
from datamodules.loading.rows import Rows
from datamodules.loading.source import Source, Step
from datamodules.tables.encoding import Encoding

_MOST_RESIDENT_BYTES = 2 << 30
# These cross to the device as they are stored, and are widened there.
_COMPACT = ("bool", "uint8", "int8", "int16", "int32", "float16", "float32")


def torch_dtype(dtype: np.dtype) -> torch.dtype:
    return getattr(torch, dtype.name)


@dataclass(frozen=True)
class Field:
    """A column on its way into a batch.

    Attributes:
        dtype: The type that it arrives as.
        channels_first: Move the last axis of each row to the front.
    """

    column: Column
    dtype: np.dtype
    scaler: Scaler | None = None
    channels_first: bool = False

    @cached_property
    def read_dtype(self) -> np.dtype:
        stored = self.column.dtype
        if self.scaler is not None:
            return stored if stored.name in _COMPACT else np.dtype(np.float64)
        is_smaller = stored.name in _COMPACT and stored.itemsize < self.dtype.itemsize
        return stored if is_smaller and self.column.row_shape else self.dtype

    @cached_property
    def _torch_dtype(self) -> torch.dtype:
        return torch_dtype(self.dtype)

    @property
    def row_bytes(self) -> int:
        """The size of a finished row."""
        return self.column.row_bytes // self.column.dtype.itemsize * self.dtype.itemsize

    @property
    def can_be_resident(self) -> bool:
        """Whether torch can pick its rows from a copy on a device."""
        return self.read_dtype.kind != "u" or self.read_dtype.itemsize == 1

    def spans(self, rows: np.ndarray) -> list[Spans]:
        """Where in the cache `read` finds these ascending rows."""
        return self.column.spans(rows)

    def read(self, rows: np.ndarray) -> Tensor:
        stored = self.column.take(rows)
        values = stored.astype(self.read_dtype, copy=False)
        # With clean=False, no scan has looked for a number that would wrap around.
        if stored.dtype == np.uint64 and values.dtype == np.int64 and values.min(initial=0) < 0:
            raise DataError(
                f"{self.column.name} holds {stored.max()}, which does not fit in int64. Pass "
                "out_dtype='uint64' or, for labels, label_out_dtype='uint64'."
            )
        return torch.from_numpy(values)

    def finish(self, values: Tensor) -> Tensor:
        dtype = self._torch_dtype
        if self.scaler is not None:
            values = self.scaler.finish(values, dtype)
        elif values.dtype != dtype:
            values = values.to(dtype)
        return values.movedim(-1, 1).contiguous() if self.channels_first else values


@dataclass(frozen=True, kw_only=True)
class CodeField(Field):
    """A table's text columns, as their codes."""

    encoding: Encoding

    def read(self, rows: np.ndarray) -> Tensor:
        return torch.from_numpy(self.encoding.codes(self.column.take(rows)))


@dataclass(frozen=True)
class CleanedArrays:
    """A split's arrays, with its labels as batches hold them."""

    arrays: SplitArrays
    labels: Field | None


class ArraySource(Source):
    """Batches of `x`, `(x, y)`, or a dict, which holds the labels too if `label_key` is given.

    Args:
        epoch_rows: How many different rows an epoch reads.
        encoding: For a table. It joins the numbers and the codes.
        table_dtype: The type of `x`, if the table has no numbers.
    """

    rowwise = True

    def __init__(
        self,
        inputs: dict[str, Field],
        labels: Field | None,
        label_key: str | None,
        epoch_rows: int,
        encoding: Encoding | None,
        table_dtype: np.dtype,
    ) -> None:
        self.keys, self.label_key, self.epoch_rows = list(inputs), label_key, epoch_rows
        self.fields = [*inputs.values(), *([labels] if labels else [])]
        self.row_bytes = sum(field.row_bytes for field in self.fields)
        self.encoding, self.table_dtype = encoding, table_dtype
        if encoding and encoding.categorical == "one-hot" and CATEGORIES in inputs:
            steps = inputs[CATEGORIES].row_bytes // inputs[CATEGORIES].column.row_bytes
            self.row_bytes += steps * sum(encoding.code_counts) * table_dtype.itemsize
        self._on_device: list[Tensor] = []

    def read(self, step: Step) -> list[Tensor]:
        if self._on_device:
            (rows,) = upload(self._on_device[0].device, step.rows)
            return [values.index_select(0, rows) for values in self._on_device]
        return [field.read(step.rows) for field in self.fields]

    def finish(self, batch: Sequence[Tensor], step: Step) -> Any:
        return self.arrange(
            [f.finish(values) for f, values in zip(self.fields, batch, strict=True)]
        )

    def arrange(self, tensors: Sequence[Tensor]) -> Any:
        """The batch, from a tensor for each field."""
        x: Any = dict(zip(self.keys, tensors, strict=False))
        if self.encoding:
            x = self.encoding.join(x.get(ONLY), x.get(CATEGORIES), torch_dtype(self.table_dtype))
        elif ONLY in x:
            x = x[ONLY]
        if len(tensors) == len(self.keys):
            return x
        return (x, tensors[-1]) if self.label_key is None else x | {self.label_key: tensors[-1]}

    def inputs(self, batch: Any) -> Any:
        if isinstance(batch, dict):
            return {key: value for key, value in batch.items() if key != self.label_key}
        return super().inputs(batch)

    def look_ahead(self, steps: Iterator[Step]) -> Iterator[Step]:
        for field in () if self._on_device else self.fields:
            field.column.refuse_changed()
        return steps

    def resident(self, device: torch.device) -> Source | None:
        count = len(self.fields[0].column)
        size = count * sum(field.column.row_bytes for field in self.fields)
        size = max(size, count * self.row_bytes // 4)
        is_mostly_used = 2 * self.epoch_rows >= count
        indexable = all(field.can_be_resident for field in self.fields)
        small = size <= _MOST_RESIDENT_BYTES and transfer.fits_on(device, size)
        if not (is_mostly_used and indexable and small):
            return None
        twin = copy.copy(self)
        twin._on_device = [_whole_on(device, field) for field in self.fields]
        return twin


def _whole_on(device: torch.device, field: Field) -> Tensor:
    column = field.column
    shape, dtype = (len(column), *column.row_shape), torch_dtype(field.read_dtype)
    whole = torch.empty(shape, dtype=dtype, device=device)
    for rows in Rows(len(column)).chunks(column.block_rows):
        whole[rows[0] : rows[-1] + 1] = field.read(rows)
    return whole


class CollatedArrays(DatasetSource):
    """The user's `collate_fn` on a list of finished samples. They are still read in one gather."""

    def __init__(self, source: ArraySource, names: Sequence[str], collate: Collate) -> None:
        super().__init__(_Samples(source), names, collate)
        self.row_bytes = source.row_bytes

    def inputs(self, batch: Any) -> Any:
        source = self.dataset.source
        return source.inputs(batch) if len(source.fields) > len(source.keys) else batch

    def look_ahead(self, steps: Iterator[Step]) -> Iterator[Step]:
        return self.dataset.source.look_ahead(steps)


class _Samples:
    def __init__(self, source: ArraySource) -> None:
        self.source = source

    def __getitem__(self, row: int) -> Any:
        return self.__getitems__([row])[0]

    def __getitems__(self, rows: list[int]) -> list[Any]:
        columns = (field.finish(field.read(np.array(rows))) for field in self.source.fields)
        return [self.source.arrange(sample) for sample in zip(*columns, strict=True)]
