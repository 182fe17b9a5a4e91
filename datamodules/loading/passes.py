"""An iterable that can end the passes over it that were left unfinished."""

import atexit
import weakref
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Generator
from typing import Any

from lightning.pytorch.utilities import rank_zero_warn

_FIRST_EPOCHS_WORTH_A_WARNING = 3
_all_passes: weakref.WeakSet[Any] = weakref.WeakSet()


class FirstEpochs:
    """Notices a loop that makes a new training loader for each epoch, and so never leaves 0."""

    def __init__(self) -> None:
        self._by_rank: Counter[int] = Counter()
        self._warned = False

    def count(self, rank: int) -> None:
        self._by_rank[rank] += 1
        if self._by_rank[rank] == _FIRST_EPOCHS_WORTH_A_WARNING and not self._warned:
            self._warned = True
            rank_zero_warn(
                "This is the third time through epoch 0, with the same order and augmentation: "
                "every new train_dataloader() starts there. Make the loader once, outside the "
                "loop, or call its set_epoch. With a Trainer, give fit the DataModule itself."
            )


class Passes(ABC):
    def __init__(self) -> None:
        self._passes: weakref.WeakSet[Generator[Any, None, None]] = weakref.WeakSet()
        self.first_epochs: FirstEpochs | None = None  # Told of an epoch 0 that nobody chose.

    @abstractmethod
    def _pass(self) -> Generator[Any, None, None]:
        """One pass. It ends its workers in a `finally`, since Lightning may not run it out."""

    def __iter__(self) -> Generator[Any, None, None]:
        batches = self._pass()
        self._passes.add(batches)
        _all_passes.add(batches)
        return batches

    def close(self) -> None:
        """End every pass and worker. The loader can still be used again."""
        for batches in list(self._passes):
            batches.close()


@atexit.register
def _end_unfinished_passes() -> None:
    """Left to the garbage collector, their clean-up would run when modules are half gone."""
    for batches in list(_all_passes):
        if not batches.gi_running:
            batches.close()
