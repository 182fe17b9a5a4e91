"""What all loaders share: counting epochs, and ending the passes that were left unfinished."""

import atexit
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator
from typing import Any

from datamodules.loading.run import Run

_all_passes: weakref.WeakSet[Any] = weakref.WeakSet()


class EpochCounter:
    """Lets a DataModule's new training loader go on after the last pass that any finished.

    Attributes:
        next_epoch: By rank. A Trainer counts epochs itself, so its passes leave no trace here.
    """

    def __init__(self) -> None:
        self.next_epoch: dict[int, int] = {}


class BaseLoader(ABC):
    """An iterable of batches. A pass is one iteration over it."""

    def __init__(self, find_run: Callable[[], Run]) -> None:
        self._find_run = find_run
        self._passes: weakref.WeakSet[Generator[Any, None, None]] = weakref.WeakSet()
        self._epoch: int | None = None  # That of the next pass, once there has been one.
        self._counter = EpochCounter()
        self._first_epoch_by_rank: dict[int, int] = {}
        # The Trainer's epoch and batch when the last pass ran out, and that pass's cycle.
        self._last_cycle: tuple[int | None, int, int] | None = None

    @abstractmethod
    def _pass(self) -> Generator[Any, None, None]:
        """One pass. It ends its workers in a `finally`, since Lightning may not run it out."""

    def __iter__(self) -> Generator[Any, None, None]:
        batches = self._pass()
        self._passes.add(batches)
        _all_passes.add(batches)
        return batches

    def count_epochs_with(self, counter: EpochCounter) -> None:
        """Begin where the counter stands now, and tell it of each pass that is finished."""
        self._counter, self._first_epoch_by_rank = counter, dict(counter.next_epoch)

    def close(self) -> None:
        """End every pass and worker. The loader can still be used again."""
        for batches in list(self._passes):
            batches.close()

    def _next_epoch(self, run: Run) -> int:
        if run.epoch is not None:
            return run.epoch
        return self._first_epoch_by_rank.get(run.rank, 0) if self._epoch is None else self._epoch

    def _count_epoch(self, run: Run, epoch: int) -> None:
        if run.epoch is None:
            self._counter.next_epoch[run.rank] = epoch + 1

    def _end_cycle(self, cycle: int) -> None:
        now = self._find_run()
        self._last_cycle = (now.epoch, now.resumed_step, cycle) if now.resumed_step else None

    def _next_cycle(self, run: Run) -> int:
        """How often a `CombinedLoader` has run this loader out in this epoch, if it just did."""
        if self._last_cycle and self._last_cycle[:2] == (run.epoch, run.resumed_step):
            return self._last_cycle[2] + 1
        return 0


@atexit.register
def _end_unfinished_passes() -> None:
    """Left to the garbage collector, their clean-up would run when modules are half gone."""
    for batches in list(_all_passes):
        if not batches.gi_running:
            batches.close()
