"""Every private part of Lightning that loading uses. Check it before allowing a new release.

Lightning tells a loader neither its epoch nor its place, miscounts some resumes, and has no public
interface to its loops or to the sums behind `self.log`.
"""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import Any, Literal

import lightning as L
from lightning.pytorch.overrides.distributed import _IndexBatchSamplerWrapper
from torch import Tensor

# What Lightning does after a step, in its order. "step_end" is the turn of the plateau schedulers
# that go by steps, and "epoch_schedulers" that of those that go by epochs.
Pending = Literal["validation", "step_end", "epoch_schedulers"]
_RECENT_BATCHES = 4
_COUNTERS = ("ready", "started", "processed", "completed")
# For each metric that `self.log` reduces over the training epoch, its sum and its count.
EpochSums = dict[str, tuple[Tensor, Tensor | None]]


@dataclass(frozen=True)
class Position:
    """A moment between two optimiser steps.

    Attributes:
        step: The batches of this epoch that are done.
        total_steps: The batches of all epochs that are done.
        logger_step: The step that loggers are given.
        is_last: The epoch has no more batches, but its end-of-epoch hooks have not run.
        pending: What remains to be done about the batches before this position.
    """

    epoch: int
    step: int
    total_steps: int
    logger_step: int
    is_last: bool = False
    pending: Pending | None = None

    @classmethod
    def from_saved(cls, saved: dict[str, Any]) -> "Position":
        return cls(
            **{field.name: saved[field.name] for field in fields(cls) if field.name in saved}
        )

    @property
    def is_mid_epoch(self) -> bool:
        return self.step > 0 and not self.is_last

    @property
    def next_batch(self) -> tuple[int, int]:
        """Its epoch and step."""
        return (self.epoch + 1, 0) if self.is_last else (self.epoch, self.step)


def position_now(trainer: L.Trainer) -> Position:
    loop: Any = trainer.fit_loop.epoch_loop
    batches = loop.batch_progress
    step, total = batches.current.processed, batches.total.processed
    is_last = trainer.is_last_batch or step >= trainer.num_training_batches
    return Position(trainer.current_epoch, step, total, loop._batches_that_stepped, is_last)


def batches_done(trainer: L.Trainer) -> int:
    """The training loop's place in its epoch, or 0 if the user's code is iterating the loader."""
    current = getattr(trainer.fit_loop._combined_loader, "_iterator", None)
    passes = getattr(current, "iterators", ())
    if passes and all(inspect.isgenerator(each) and not each.gi_running for each in passes):
        return 0
    return trainer.fit_loop.epoch_loop.batch_progress.current.completed


def rewrite_counters(fit_loop_state: dict[str, Any], position: Position) -> None:
    """Lightning's counters depend on the hook that saved them, and some skip or repeat batches."""
    begun = position.epoch + 1 if position.step else position.epoch
    epochs = dict(zip(_COUNTERS, [begun, begun, position.epoch, position.epoch], strict=True))
    fit_loop_state["epoch_progress"] = {"total": epochs, "current": epochs}
    fit_loop_state["epoch_loop.batch_progress"] = {
        "total": dict.fromkeys(_COUNTERS, position.total_steps),
        "current": dict.fromkeys(_COUNTERS, position.step),
        "is_last_batch": position.is_last,
    }
    fit_loop_state["epoch_loop.state_dict"]["_batches_that_stepped"] = position.logger_step


def forget_train_loader(trainer: L.Trainer) -> None:
    """Make the Trainer ask for its training loader again."""
    loop: Any = trainer.fit_loop
    if loop._data_fetcher is not None:
        loop._data_fetcher.teardown()
    loop._combined_loader = None


def before_next_batches(trainer: L.Trainer, action: Callable[[], None]) -> Callable[[], None]:
    """Act once, just before the loop over an epoch's batches, where Lightning has no hook.

    From then on the loops behave as in an unbroken run. While they count as restarting, they skip
    plateau schedulers and do the end of a batch twice. The result cancels the action.

    No public hook runs after every `on_train_start` and before a resumed epoch's first batch. So
    a resumed Trainer's own loop object gets this one, which removes itself when it is called.
    """
    loop: Any = trainer.fit_loop.epoch_loop

    def cancel() -> None:
        vars(loop).pop("on_run_start", None)

    def on_run_start(data_fetcher: Any) -> None:
        cancel()
        loop.on_run_start(data_fetcher)
        for each in (trainer.fit_loop, loop, loop.val_loop):
            each.on_iteration_done()
        action()

    loop.on_run_start = on_run_start
    return cancel


def finish_batch(trainer: L.Trainer, validate: bool) -> None:
    """What follows a batch: validation if it is due, plateau schedulers, and the loggers' step."""
    loop: Any = trainer.fit_loop.epoch_loop
    loop._skip_next_val = not validate
    loop.on_advance_end(trainer.fit_loop._data_fetcher)


def stop_as_on_sigterm(trainer: L.Trainer) -> None:
    """Lightning raises `SIGTERMException` once the batch and its validation are done."""
    trainer._signal_connector.received_sigterm = True


# What `self.log` keeps.


def epoch_sums(trainer: L.Trainer) -> EpochSums:
    return {
        metric.meta.forked_name(on_step=False): (
            metric.value,
            metric.cumulated_batch_size if metric.meta.is_mean_reduction else None,
        )
        for metric in _summed_metrics(trainer)
    }


def add_epoch_sums(trainer: L.Trainer, sums: EpochSums) -> None:
    """Move `sums` into the metrics that have been logged by now. The others stay in it."""
    for metric in _summed_metrics(trainer):
        if found := sums.pop(metric.meta.forked_name(on_step=False), None):
            total, count = found
            metric.value = total.to(metric.value) + metric.value
            if count is not None:
                metric.cumulated_batch_size = metric.cumulated_batch_size + int(count)


def _summed_metrics(trainer: L.Trainer) -> list[Any]:
    return [
        metric
        for metric in trainer.fit_loop.epoch_loop._results.values()
        if metric.is_tensor
        and metric.meta.on_epoch
        and not metric.has_reset
        and (metric.meta.is_mean_reduction or metric.meta.is_sum_reduction)
    ]


class ExactMeans(L.Callback):
    """Keeps `self.log(..., sync_dist=True)` right when ranks have unequal numbers of samples.

    Lightning divides the ranks' mean sum by their mean count, and rounds an integer count down.
    With 11 and 10 samples every metric would be 5% too high, so the counts are made floats.
    """

    def on_train_epoch_end(self, trainer: L.Trainer, *_: Any, **__: Any) -> None:
        for metric in (trainer._results or {}).values():
            if metric.is_tensor and metric.meta.is_mean_reduction:
                metric.cumulated_batch_size = metric.cumulated_batch_size.to(metric.value.dtype)

    # Evaluation computes its means before any hook of the epoch's end.
    on_validation_batch_end = on_test_batch_end = on_train_epoch_end


def names_about_to_be_logged(trainer: L.Trainer) -> set[str]:
    """The metrics that Lightning writes to the loggers after this training batch, if any."""
    logging = trainer._logger_connector
    if not logging.should_update_logs or trainer.fit_loop._should_accumulate():
        return set()
    return set(logging.metrics["log"])


class BatchIndices(_IndexBatchSamplerWrapper):
    """The rows of the latest batches, by batch number, for `BasePredictionWriter`.

    Lightning takes them only from a `batch_sampler` of this class.
    """

    def __init__(self) -> None:
        self.seen_batch_indices: Any = {}

    def add(self, number: int, rows: Tensor) -> None:
        self.seen_batch_indices[number] = rows.tolist()
        self.seen_batch_indices.pop(number - _RECENT_BATCHES, None)
