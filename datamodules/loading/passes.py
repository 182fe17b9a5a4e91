"""An iterable that can end the passes over it that were left unfinished."""

import weakref
from abc import ABC, abstractmethod
from collections.abc import Generator
from typing import Any


class Passes(ABC):
    def __init__(self) -> None:
        self._passes: weakref.WeakSet[Generator[Any, None, None]] = weakref.WeakSet()

    @abstractmethod
    def _pass(self) -> Generator[Any, None, None]:
        """One pass. It ends its workers in a `finally`, since Lightning may not run it out."""

    def __iter__(self) -> Generator[Any, None, None]:
        batches = self._pass()
        self._passes.add(batches)
        return batches

    def close(self) -> None:
        """End every pass and worker. The loader can still be used again."""
        for batches in list(self._passes):
            batches.close()
