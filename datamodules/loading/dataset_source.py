"""Reading batches from a map-style torch `Dataset`."""

import io
import mmap
import sys
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch.utils.data import TensorDataset

from datamodules.errors import SampleError
from datamodules.loading import global_random, user_code
from datamodules.loading.source import Source, Step
from datamodules.loading.transport import default_collate
from datamodules.loading.user_code import held_by

Collate = Callable[[list[Any]], Any]


class DatasetSource(Source):
    """Calls the data set for each sample, with all its generators seeded for the step."""

    work = "python"
    thread_safe = False

    def __init__(self, dataset: Any, names: Sequence[str], collate: Collate | None) -> None:
        self.dataset, self.names, self.collate = dataset, names, collate or default_collate
        self._generators = user_code.OwnGenerators(dataset, self.collate)
        files = held_by(dataset, _is_open_file)
        self._holds_files = bool(files)
        self.prefers_no_workers = any(map(_shares_position, files))

    def allow_threads(self, rows: list[int]) -> bool:
        """Let threads read, unless they would share a generator or a place in an open file."""
        if self._generators or self._holds_files:
            return False
        with global_random.seeded(0):
            self._collated(rows)
            self.thread_safe = not global_random.have_drawn(0)
        return self.thread_safe

    def read(self, step: Step) -> Any:
        with nullcontext() if self.thread_safe else user_code.seeded_for(step, self._generators):
            return self._collated(step.rows.tolist())

    def _collated(self, rows: list[int]) -> Any:
        samples = self._samples(rows)
        try:
            return self.collate(samples)
        except Exception as error:
            raise SampleError(
                f"The batch of {', '.join(self.names[row] for row in rows[:8])}"
                f"{', ...' if len(rows) > 8 else ''} could not be collated: {error}. "
                "Samples of unequal shape need a collate_fn that pads them."
            ) from error

    def _samples(self, rows: list[int]) -> list[Any]:
        read_many = getattr(self.dataset, "__getitems__", None)
        if not read_many:
            return self._one_by_one(rows)
        try:
            return read_many(rows)
        except Exception:
            self._one_by_one(rows)  # To name the one at fault.
            raise

    def _one_by_one(self, rows: list[int]) -> list[Any]:
        dataset, samples = self.dataset, []
        try:
            for row in rows:
                samples.append(dataset[row])
        except Exception as error:
            raise user_code.sample_error(self.names[rows[len(samples)]], error) from error
        return samples


def _is_open_file(value: Any) -> bool:
    return issubclass(type(value), io.IOBase | mmap.mmap) and value not in (sys.stdout, sys.stderr)


def _shares_position(file: Any) -> bool:
    """Whether it is open for both reading and writing, so that workers could disturb each other."""
    is_on_disk = isinstance(file, io.FileIO | io.BufferedRandom | io.TextIOWrapper)
    if not is_on_disk or file.closed:
        return False
    mode = getattr(getattr(file, "buffer", file), "mode", "")
    return "+" in mode and "a" not in mode


class TensorSource(Source):
    """A `TensorDataset`, read with one gather for each tensor."""

    rowwise = True

    def __init__(self, dataset: TensorDataset) -> None:
        self.tensors = dataset.tensors
        self.row_bytes = sum(tensor[0].nbytes for tensor in self.tensors)

    def read(self, step: Step) -> tuple[torch.Tensor, ...]:
        rows = torch.from_numpy(step.rows)
        return tuple(tensor.index_select(0, rows.to(tensor.device)) for tensor in self.tensors)
