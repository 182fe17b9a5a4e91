"""What a DataModule gives the loader: a way to turn row numbers into a batch."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from concurrent.futures import Executor
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, Literal

import numpy as np
import torch

from datamodules.loading.hashing import derive_key, hash_numbers

Split = Literal["train", "val", "test", "predict"]
Work = Literal["copy", "native", "python"]

FILLER = -1
_SMALLEST_PIECE = 8


class MergedDraws:
    """The generators of several batches as one. Each shape begins with the number of all rows."""

    def __init__(self, seeds: list[int], sizes: list[int]) -> None:
        self._generators, self._sizes = list(map(np.random.default_rng, seeds)), sizes

    def random(self, shape: int | tuple[int, ...]) -> np.ndarray:
        numbers, start = np.empty(shape), 0
        for generator, size in zip(self._generators, self._sizes, strict=True):
            generator.random(out=numbers[start : start + size])
            start += size
        return numbers

    def uniform(self, low: float, high: float, shape: tuple[int, ...]) -> np.ndarray:
        return low + (high - low) * self.random(shape)


@dataclass(slots=True)
class Step:
    """All that a batch may depend on, besides the data and the settings.

    Attributes:
        rows: Row numbers, as int64. `FILLER` asks a `TokenSource` for a row without loss.
        positions: Where each row stands in the epoch, over all ranks.
        epoch: 0 in evaluation.
        key: Stands for the seed and the epoch. In evaluation it stands for the seed alone.
        loss_divisor: What to divide the summed loss of a `TokenSource` batch by, so that
            accumulation and DDP give the gradient of one large batch. None in evaluation.
        sizes: The batch sizes, if this stands for several steps of a `rowwise` source.
        helpers: Idle threads and their number, which `in_pieces` uses.
    """

    rows: np.ndarray
    positions: np.ndarray
    split: Split
    epoch: int = 0
    key: int = 0
    loss_divisor: float | None = None
    sizes: list[int] | None = None
    helpers: tuple[Executor, int] | None = None

    @property
    def training(self) -> bool:
        return self.split == "train"

    def seed(self, purpose: str = "read") -> int:
        """64 random bits for the batch."""
        return derive_key(self.key, self.positions[0], purpose)

    def rng(self, purpose: str = "read") -> np.random.Generator:
        """A new generator for the batch. Each purpose has its own stream."""
        return np.random.default_rng(self.seed(purpose))

    def row_draws(self, purpose: str = "read") -> MergedDraws:
        """As `rng`, for a `rowwise` source: merged batches draw what each would alone."""
        sizes = self.sizes or [len(self.rows)]
        firsts = self.positions[list(accumulate(sizes[:-1], initial=0))].tolist()
        return MergedDraws([derive_key(self.key, at, purpose) for at in firsts], sizes)

    def row_bits(self, purpose: str = "read") -> np.ndarray:
        """64 random bits for each row, whichever batch it falls in."""
        return hash_numbers(derive_key(self.key, purpose), self.positions)

    def in_pieces(self, work: Callable[[slice], object]) -> None:
        """Call `work` on slices that cover the rows, on several threads if some are idle."""
        if self.helpers is None:
            work(slice(None))
            return
        pool, threads = self.helpers
        size = max(-(-len(self.rows) // threads), _SMALLEST_PIECE)
        list(pool.map(work, [slice(at, at + size) for at in range(0, len(self.rows), size)]))


class Source(ABC):
    """Reads batches. It must pickle cheaply (see `Mapped`), to reach spawned workers.

    Attributes:
        row_bytes: About how large a finished row is. It sizes the prefetch queue.
        work: What `read` spends its time on: "copy" (memory), "native" (code that releases the
            GIL) or "python". It decides between no workers, threads and processes.
        thread_safe: False keeps `read` off threads, even if the user asks for them.
        prefers_no_workers: Workers are used only if the user sets `num_workers`.
        rowwise: A row comes out the same whatever else is in its batch, and batches are tensors,
            or tuples or dicts of them. Small batches are then made several at a time.
    """

    row_bytes: int = 0
    work: Work = "copy"
    thread_safe: bool = True
    prefers_no_workers: bool = False
    rowwise: bool = False

    @abstractmethod
    def read(self, step: Step) -> Any:
        """A compact batch on the CPU, in memory that nothing else will write to."""

    def finish(self, batch: Any, step: Step) -> Any:
        """Augment and normalise, on whichever device the batch is."""
        return batch

    def inputs(self, batch: Any) -> Any:
        """A finished batch without its labels, for predicting."""
        return batch[0] if isinstance(batch, tuple | list) else batch

    def for_predicting(self, batch: Any, index: torch.Tensor) -> Any:
        """A finished batch as `predict_step` gets it."""
        return self.inputs(batch), index

    def look_ahead(self, steps: Iterator[Step]) -> Iterator[Step]:
        """Pass the steps on. It is called as a pass begins, so it may refuse data that changed."""
        return steps

    def resident(self, device: torch.device) -> "Source | None":
        """A twin whose `read` gives the same batches from a copy on `device`, if that fits."""
        return None


class TokenSource(Source):
    """Rows of tokens. Loss is counted by token, and steps are evened out with `FILLER` rows."""

    @abstractmethod
    def loss_tokens(self, rows: np.ndarray) -> np.ndarray:
        """How many tokens of each row have loss, after the shift. No row is `FILLER`."""

    def pictures(self, rows: np.ndarray) -> Iterator[list[np.ndarray]]:
        """For the report: the pictures of each sequence in these rows, as uint8."""
        return iter(())

    def padded_lengths(self, rows: np.ndarray) -> np.ndarray | None:
        """Each row's length, if sorting an optimiser step's rows by it saves padding."""
        return None
