"""Lets a run survive being stopped: it is saved every few minutes, and on Ctrl-C or SIGTERM."""

import os
import signal
import threading
import time
from collections.abc import Callable
from typing import Any

import lightning as L
from fsspec.core import url_to_fs
from lightning.pytorch.trainer.states import TrainerFn
from lightning.pytorch.utilities import rank_zero_info
from lightning.pytorch.utilities.exceptions import SIGTERMException

from datamodules.loading.resume.loops import stop_as_on_sigterm

# A large model is saved less often, so that saving takes at most a twentieth of the time.
_TRAINING_PER_SAVING = 19


class SaveForResume(L.Callback):
    """Keeps one recent checkpoint beside the Trainer's own, until the run has finished.

    Attributes:
        stopped_by: The signal that asked this process to stop, if one did.
    """

    def __init__(self, minutes: float, clock: Callable[[], float] = time.monotonic) -> None:
        self._seconds, self._clock = minutes * 60, clock
        self._due = 0.0
        self._folder = ""
        self._latest: str | None = None
        self.stopped_by: int | None = None

    def on_train_start(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        folder = getattr(trainer.checkpoint_callback, "dirpath", None)
        self._folder = str(folder or os.path.join(trainer.log_dir or ".", "checkpoints"))
        self._due = self._clock() + self._seconds
        if threading.current_thread() is threading.main_thread():
            self._handle_signals(trainer)

    def on_train_batch_start(
        self, trainer: L.Trainer, pl_module: L.LightningModule, batch: Any, batch_idx: int
    ) -> None:
        if batch_idx % trainer.accumulate_grad_batches:
            return
        if trainer.strategy.broadcast(self._clock() >= self._due):
            start = self._clock()
            self._save(trainer)
            took = self._clock() - start
            self._due = self._clock() + max(self._seconds, _TRAINING_PER_SAVING * took)

    def on_validation_batch_start(self, trainer: L.Trainer, *_: Any, **__: Any) -> None:
        if trainer.received_sigterm:  # Validation may take longer than the job has left.
            raise SIGTERMException

    def on_exception(
        self, trainer: L.Trainer, pl_module: L.LightningModule, exception: BaseException
    ) -> None:
        is_orderly = isinstance(exception, SIGTERMException)
        # A signal to the whole job also ends the loader's workers, and that may be noticed first.
        is_side_effect = self.stopped_by is not None and isinstance(exception, Exception)
        if self._folder and (is_orderly or is_side_effect):
            self._save(trainer, keep_earlier=not is_orderly)
            rank_zero_info(f"The run was stopped. To go on: fit --ckpt_path {self._latest}")

    def teardown(self, trainer: L.Trainer, pl_module: L.LightningModule, stage: str) -> None:
        if stage == TrainerFn.FITTING and self._latest:
            trainer.strategy.remove_checkpoint(self._latest)

    def _save(self, trainer: L.Trainer, keep_earlier: bool = False) -> None:
        """The file gets its name once it is whole, so a kill never leaves half a checkpoint."""
        reason = "stopped" if trainer.interrupted else "running"
        path = os.path.join(self._folder, f"{reason}-step={trainer.global_step}.ckpt")
        trainer.save_checkpoint(f"{path}.partial", weights_only=False)
        if trainer.is_global_zero:
            files, name = url_to_fs(path)
            if files.isdir(name):  # A sharded checkpoint from an earlier try at this step.
                files.rm(name, recursive=True)
            files.mv(f"{name}.partial", name, recursive=True)
            if self._latest not in (None, path) and not keep_earlier:
                trainer.strategy.remove_checkpoint(self._latest)
        self._latest = path
        trainer.strategy.barrier()  # Once one rank has exited, the launcher kills the others.

    def _handle_signals(self, trainer: L.Trainer) -> None:
        """Lightning puts the earlier handlers back when the run ends."""
        on_sigterm, pid = signal.getsignal(signal.SIGTERM), os.getpid()

        def on_signal(number: int, frame: Any) -> None:
            if os.getpid() != pid:  # This is a loader's worker, which the run will end.
                return
            self.stopped_by = number
            if hasattr(signal, "SIGCHLD"):  # Or torch would report a worker's death mid-step.
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            if number == signal.SIGINT:
                signal.signal(signal.SIGINT, signal.default_int_handler)
                os.write(2, b"\nSaving after this batch. Press Ctrl-C again to quit at once.\n")
            if callable(on_sigterm):
                on_sigterm(signal.SIGTERM, frame)
            else:  # On Windows, Lightning installs no handler.
                stop_as_on_sigterm(trainer)

        signal.signal(signal.SIGTERM, on_signal)
        signal.signal(signal.SIGINT, on_signal)
