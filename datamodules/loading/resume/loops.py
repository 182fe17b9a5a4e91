"""Every use that resuming makes of Lightning's loops, which have no public interface."""

from collections.abc import Callable
from typing import Any

import lightning as L
from torch import Tensor

from datamodules.loading.resume.position import Position

_COUNTERS = ("ready", "started", "processed", "completed")
# For each metric that `self.log` reduces over the training epoch, its sum and its count.
EpochSums = dict[str, tuple[Tensor, Tensor | None]]


def position_now(trainer: L.Trainer) -> Position:
    loop: Any = trainer.fit_loop.epoch_loop
    batches = loop.batch_progress
    step, total = batches.current.processed, batches.total.processed
    is_last = trainer.is_last_batch or step >= trainer.num_training_batches
    return Position(trainer.current_epoch, step, total, loop._batches_that_stepped, is_last)


def saved_logger_step(checkpoint: dict[str, Any]) -> int:
    """For a checkpoint that lacks a position's own count. Lightning's may be one too low."""
    counted = checkpoint["loops"]["fit_loop"]["epoch_loop.state_dict"]["_batches_that_stepped"]
    return min(counted + 1, checkpoint["global_step"])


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
