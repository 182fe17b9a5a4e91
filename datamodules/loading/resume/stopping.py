"""What several ranks do when a run is cut short."""

import os
import signal
import threading
from datetime import timedelta
from typing import Any

import lightning as L
import torch
import torch.distributed as dist

from datamodules.loading.resume import loops
from datamodules.loading.run import gather_from_all_ranks

_WAIT_AFTER_EXCEPTION = timedelta(seconds=20)


class StopTogether:
    """Makes all ranks stop after the same batch, whichever of them gets SIGTERM, and whenever.

    Lightning's handler broadcasts from wherever the signal finds a rank, so the ranks' messages
    no longer match, and they hang or crash before a checkpoint is saved.
    """

    def __init__(self) -> None:
        """Make it in `setup`, on every rank, before Lightning has installed its handler."""
        self._users_handler = signal.getsignal(signal.SIGTERM)
        self._pid = os.getpid()
        self._was_signalled = False
        self._group: Any = dist.new_group(backend="gloo", timeout=_WAIT_AFTER_EXCEPTION)

    def take_over_sigterm(self) -> None:
        """Lightning puts the user's handler back when the run ends."""
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, self._on_sigterm)

    def poll(self, trainer: L.Trainer) -> None:
        flag = torch.tensor(int(self._was_signalled), device=trainer.strategy.root_device)
        dist.all_reduce(flag, dist.ReduceOp.MAX)
        if flag.item():
            loops.stop_as_on_sigterm(trainer)

    def gather_after_exception(self, own: Any) -> list[Any] | None:
        """Every rank's value, or None if some rank does not arrive soon."""
        try:
            return gather_from_all_ranks(own, self._group)
        except RuntimeError:
            return None

    def close(self) -> None:
        dist.destroy_process_group(self._group)

    def _on_sigterm(self, number: int, frame: Any) -> None:
        if os.getpid() != self._pid:  # A process that was forked from this one must still end.
            os._exit(128 + number)
        self._was_signalled = True
        if callable(self._users_handler):
            self._users_handler(number, frame)
