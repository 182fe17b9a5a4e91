"""The callback that a DataModule adds to its Trainer, to make resuming exact."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import asdict, replace
from functools import partial
from typing import Any

import lightning as L
import torch
import torch.distributed as dist
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.trainer.states import TrainerFn
from lightning.pytorch.utilities import move_data_to_device, rank_zero_warn
from lightning.pytorch.utilities.exceptions import SIGTERMException
from torch import Tensor

from datamodules.errors import DataError
from datamodules.loading import global_random
from datamodules.loading import lightning_internals as internals
from datamodules.loading.lightning_internals import Position
from datamodules.loading.loader import Loader
from datamodules.loading.ranks import StopTogether
from datamodules.loading.rest_of_epoch import EpochSegment, cannot_change_ranks, carried_over
from datamodules.loading.run import CPU, gather_from_all_ranks

CHECKPOINT_KEY = "datamodules_resume"
_HALF_A_STEP = "it was saved after an exception in the middle of an optimiser step"
_RANKS_APART = "it was saved after an exception that did not stop all ranks in the same step"
# Buffers are copied for every optimiser step, the smallest first, up to this many values.
_MOST_BUFFER_VALUES = 1 << 22


class ExactResume(L.Callback):
    """Saves the position after the last whole optimiser step, and each rank's state there.

    A checkpoint holds no gradients, so batches since that step are taken again. For that, the
    random state and the model's buffers are noted whenever an accumulation window begins.

    Args:
        allow_inexact: Go on from a checkpoint that cannot lead to an unbroken run's weights.
    """

    def __init__(self, allow_inexact: bool = False) -> None:
        self.allow_inexact = allow_inexact
        self._position: Position | None = None
        # This rank's state at `_position`. It is None while that is still the present state.
        self._snapshot: dict[str, Any] | None = None
        # A checkpoint's entry, from when it is loaded until training goes on from it.
        self._loaded: dict[str, Any] | None = None
        # The entry and the data's settings of a fit that ended in the middle of an epoch.
        self._unfinished: tuple[dict[str, Any], Any] | None = None
        self._earlier_sums: internals.EpochSums = {}
        self._earlier_segments: tuple[int, list[EpochSegment]] | None = None
        self._buffers: _Buffers | None = None
        self._stopper: StopTogether | None = None
        self._cancel_resume: Callable[[], None] | None = None
        self._steps_before_batch: int | None = None
        self._is_stepping = False
        self._inexact: str | None = None

    @classmethod
    def of(cls, trainer: L.Trainer) -> "ExactResume | None":
        """The Trainer's own. It has none while Lightning's tuner has set the callbacks aside."""
        callbacks = trainer.callbacks  # type: ignore[attr-defined]
        return next((callback for callback in callbacks if isinstance(callback, cls)), None)

    def stream_start(self, trainer: L.Trainer) -> dict[str, Any] | None:
        """Where this rank's stream is to go on, if the run is being resumed."""
        if self._loaded is None:
            return None
        epoch, _ = Position.from_saved(self._loaded).next_batch
        return _saved_rank_state(self._loaded, trainer).get("stream") or {"epoch": epoch}

    def begun_elsewhere(self) -> tuple[int, list[EpochSegment]] | None:
        """The present epoch and its earlier segments, if those were run on other ranks."""
        if self._loaded is None:
            return self._earlier_segments
        earlier = [EpochSegment(*segment) for segment in self._loaded.get("earlier", ())]
        return (self._loaded["epoch"], earlier) if earlier else None

    # The start and the end of a run.

    def setup(self, trainer: L.Trainer, pl_module: L.LightningModule, stage: str) -> None:
        if stage != TrainerFn.FITTING:
            return
        self._position = self._snapshot = self._loaded = self._inexact = None
        self._earlier_segments = None
        self._is_stepping, self._steps_before_batch, self._earlier_sums = False, None, {}
        if trainer.world_size > 1 and dist.is_initialized():
            self._stopper = StopTogether()
        if self._unfinished and self._unfinished[1] == _data_settings(trainer):
            # Lightning counts the epoch as done. A checkpoint, if there is one, is loaded later.
            self._loaded = self._unfinished[0]
            counters = trainer.fit_loop.state_dict()
            internals.rewrite_counters(counters, Position.from_saved(self._loaded))
            trainer.fit_loop.load_state_dict(counters)

    def on_sanity_check_start(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        if self._stopper:
            self._stopper.take_over_sigterm()

    def on_train_start(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        if self._stopper:
            self._stopper.take_over_sigterm()
        self._buffers, self._unfinished = _Buffers(pl_module), None
        if self._loaded:
            resume = partial(self._resume, trainer, Position.from_saved(self._loaded))
            self._cancel_resume = internals.before_next_batches(trainer, resume)

    def on_train_end(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        if self._position and self._position.is_mid_epoch:
            # The model lives on, so only the stream and the epoch's sums need to be put back.
            own = self._snapshot or self._rank_state(trainer, self._position)
            kept = {"stream": own["stream"], "sums": own["sums"]}
            entry = self._entry(self._present_position(trainer), [kept] * trainer.world_size)
            self._unfinished = entry, _data_settings(trainer)
        if self._stopper:
            self._stopper.poll(trainer)
            if trainer.received_sigterm:
                raise SIGTERMException

    def on_exception(
        self, trainer: L.Trainer, pl_module: L.LightningModule, exception: BaseException
    ) -> None:
        if self._cancel_resume:
            self._cancel_resume()
        has_stepped = self._steps_before_batch not in (None, trainer.global_step)
        can_strike_anywhere = isinstance(exception, KeyboardInterrupt | torch.OutOfMemoryError)
        if has_stepped or (self._is_stepping and can_strike_anywhere):
            self._inexact = _HALF_A_STEP

    def teardown(self, trainer: L.Trainer, pl_module: L.LightningModule, stage: str) -> None:
        if self._stopper:
            self._stopper.close()
        self._stopper = self._cancel_resume = None

    # Following the run.

    def on_train_epoch_start(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        if self._loaded:
            self._restore(trainer)
        if self._earlier_segments and self._earlier_segments[0] != trainer.current_epoch:
            # A whole epoch may have another length than the one that was finished here.
            self._earlier_segments = None
            _forget_loader(trainer)
            trainer.fit_loop.setup_data()
        self._position = replace(internals.position_now(trainer), step=0, is_last=False)
        self._earlier_sums = {}
        self._take_snapshot(trainer)

    def on_train_batch_start(
        self, trainer: L.Trainer, pl_module: L.LightningModule, batch: Any, batch_idx: int
    ) -> None:
        self._steps_before_batch = trainer.global_step
        if self._snapshot is None:
            self._position = replace(internals.position_now(trainer), is_last=False)
            self._take_snapshot(trainer)

    def on_before_optimizer_step(self, *_: Any) -> None:
        self._is_stepping = True

    def on_train_batch_end(self, trainer: L.Trainer, *_: Any, **__: Any) -> None:
        if self._earlier_sums:
            internals.add_epoch_sums(trainer, self._earlier_sums)
        now = internals.position_now(trainer)
        if now.is_last or now.step % trainer.accumulate_grad_batches == 0:
            self._position, self._snapshot = replace(now, pending="validation"), None
        self._is_stepping, self._steps_before_batch = False, None
        if self._stopper:
            self._stopper.poll(trainer)

    def on_validation_start(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        if self._validation_is_pending(trainer):
            self._take_snapshot(trainer)

    def on_validation_end(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        if self._position and self._validation_is_pending(trainer):
            self._position, self._snapshot = replace(self._position, pending="step_end"), None

    def on_train_epoch_end(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        now = internals.position_now(trainer)
        self._steps_before_batch = None
        if not now.is_last:  # The run stops early, and Lightning is about to clear its sums.
            self._earlier_sums |= internals.epoch_sums(trainer)
            return
        # These metrics were not logged again after a resume, so Lightning does not know them.
        for name, (total, count) in self._earlier_sums.items():
            trainer.callback_metrics[name] = total if count is None else total / count
        self._earlier_sums, self._snapshot = {}, None
        self._position = Position(
            now.epoch + 1, 0, now.total_steps, now.logger_step, pending="epoch_schedulers"
        )

    # Saving.

    def on_save_checkpoint(
        self, trainer: L.Trainer, pl_module: L.LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        if self._position is None:
            if self._loaded:
                checkpoint[CHECKPOINT_KEY] = self._loaded
            return
        position = self._present_position(trainer)
        own = self._snapshot or self._rank_state(trainer, position)
        # Ranks of DDP share rank 0's buffers, but those of a sharded model keep their own.
        has_own_buffers = trainer.world_size > 1 and not isinstance(trainer.strategy, DDPStrategy)
        if self._snapshot is None and self._buffers and has_own_buffers:
            own = own | {"buffers": self._buffers.copy()}
        logged = trainer.callback_metrics.items()
        metrics = {name: value.detach() for name, value in logged if torch.is_tensor(value)}
        own = move_data_to_device(own | {"metrics": metrics}, CPU)
        ranks, inexact = self._from_all_ranks(trainer, own, position)
        checkpoint[CHECKPOINT_KEY] = self._entry(position, ranks) | {
            "accumulate": trainer.accumulate_grad_batches,
            "inexact": inexact,
        }

    def _entry(self, position: Position, ranks: list[dict[str, Any]]) -> dict[str, Any]:
        entry = asdict(position) | {"ranks": ranks}
        if self._earlier_segments and position.is_mid_epoch:
            entry["earlier"] = list(map(list, self._earlier_segments[1]))
        return entry

    def _present_position(self, trainer: L.Trainer) -> Position:
        """The position, less what Lightning has done since without calling a hook."""
        position, now = self._position, internals.position_now(trainer)
        assert position is not None
        if position.pending == "epoch_schedulers":
            is_done = now.epoch == position.epoch
            return replace(position, pending=None) if is_done else position
        if position.pending and now.logger_step > position.logger_step:
            return replace(position, pending=None, logger_step=now.logger_step)
        return position

    def _validation_is_pending(self, trainer: L.Trainer) -> bool:
        is_fitting = trainer.state.fn == TrainerFn.FITTING and not trainer.sanity_checking
        return is_fitting and self._position is not None and self._position.pending == "validation"

    def _take_snapshot(self, trainer: L.Trainer) -> None:
        assert self._position is not None and self._buffers is not None
        self._snapshot = self._rank_state(trainer, self._position)
        self._snapshot["buffers"] = self._buffers.copy()

    def _rank_state(self, trainer: L.Trainer, position: Position) -> dict[str, Any]:
        stream_state = getattr(trainer.train_dataloader, "stream_state", None)
        return {
            "random": global_random.capture(trainer.strategy.root_device),
            "stream": stream_state(*position.next_batch) if stream_state else None,
            "sums": self._earlier_sums | internals.epoch_sums(trainer) if position.step else {},
        }

    def _from_all_ranks(
        self, trainer: L.Trainer, own: dict[str, Any], position: Position
    ) -> tuple[list[dict[str, Any]], str | None]:
        """Every rank's state, and why resuming from them would not be exact, if so."""
        if trainer.world_size == 1 or not dist.is_initialized():
            return [own], self._inexact
        report = own, position, self._inexact
        if trainer.received_sigterm or not trainer.interrupted:
            reports: Any = gather_from_all_ranks(report)
        else:
            reports = self._stopper and self._stopper.gather_after_exception(report)
        if not reports or any(other != position for _, other, _ in reports):
            return [own], _RANKS_APART
        states, _, reasons = zip(*reports, strict=True)
        return list(states), next(filter(None, reasons), None)

    # Resuming.

    def on_load_checkpoint(
        self, trainer: L.Trainer, pl_module: L.LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        self._position = self._snapshot = self._unfinished = None
        self._loaded = checkpoint.get(CHECKPOINT_KEY)
        if self._loaded is None or "loops" not in checkpoint:
            return
        self._loaded.setdefault("logger_step", checkpoint["global_step"])  # 0.1.0 saved none.
        if trainer.state.fn != TrainerFn.FITTING:
            return
        position = Position.from_saved(self._loaded)
        if (reason := self._loaded.get("inexact")) and not self.allow_inexact:
            raise DataError(
                f"This checkpoint cannot lead to the weights of an unbroken run, because {reason}. "
                "Resume from an earlier one or, to go on all the same, give the Trainer the "
                "callback datamodules.loading.resume.ExactResume(allow_inexact=True)."
            )
        check = getattr(trainer.datamodule, "check_resume", None)  # type: ignore[attr-defined]
        if check and (shapes := check(mid_epoch=position.is_mid_epoch)):
            self._loaded = carried_over(self._loaded, *shapes)
            position = Position.from_saved(self._loaded)
        internals.rewrite_counters(checkpoint["loops"]["fit_loop"], position)
        # Sharded strategies load late, when a schedule's length may have asked for a loader.
        if trainer.train_dataloader is not None:
            _forget_loader(trainer)

    def _restore(self, trainer: L.Trainer) -> None:
        """This comes after every `on_train_start`, which an unbroken run does not repeat."""
        assert self._loaded is not None and self._buffers is not None
        self._earlier_segments = self.begun_elsewhere()
        if self._earlier_segments and not isinstance(trainer.train_dataloader, Loader):
            raise cannot_change_ranks()
        saved, self._loaded = self._loaded, None
        own, device = _saved_rank_state(saved, trainer), trainer.strategy.root_device
        self._position = position = Position.from_saved(saved)
        if "random" in own:
            global_random.restore(own["random"], device)
        self._buffers.restore(own.get("buffers", []))
        self._earlier_sums = move_data_to_device(dict(own.get("sums", {})), device)
        # Rank 0's serve where the number of ranks has changed.
        metrics = (own or saved["ranks"][0]).get("metrics", {})
        trainer.callback_metrics.update(move_data_to_device(metrics, device))
        if position.is_mid_epoch and "accumulate" in saved:
            # A callback may have set it at the epoch's start, and that hook is not run again.
            trainer.accumulate_grad_batches = saved["accumulate"]
        if position.pending == "epoch_schedulers":
            _step_plateau_schedulers(trainer, position.epoch)

    def _resume(self, trainer: L.Trainer, position: Position) -> None:
        if self._loaded:  # Otherwise a new epoch has begun, and its first hook has restored it.
            self._restore(trainer)
        if position.pending in ("validation", "step_end"):
            internals.finish_batch(trainer, validate=position.pending == "validation")


def add_callbacks(trainer: Any, stage: str | None) -> None:
    """Ours come first, so that they have seen each hook before another saves or reads metrics."""
    wanted = {ExactResume: stage == "fit", internals.ExactMeans: trainer.world_size > 1}
    for kind in filter(wanted.get, wanted):
        own = next((each for each in trainer.callbacks if isinstance(each, kind)), None) or kind()
        trainer.callbacks[:] = [own, *(each for each in trainer.callbacks if each is not own)]


def _forget_loader(trainer: L.Trainer) -> None:
    if close := getattr(trainer.train_dataloader, "close", None):
        close()
    internals.forget_train_loader(trainer)


def _saved_rank_state(saved: dict[str, Any], trainer: L.Trainer) -> dict[str, Any]:
    """What this rank saved. There is nothing if the run had another number of ranks."""
    ranks = saved["ranks"]
    return ranks[trainer.global_rank] if len(ranks) == trainer.world_size else {}


def _data_settings(trainer: Any) -> Any:
    return trainer.datamodule and trainer.datamodule.state_dict().get("settings")


def _step_plateau_schedulers(trainer: L.Trainer, epochs_done: int) -> None:
    """Lightning steps them after the hook in which it saves an epoch's checkpoint."""
    model = trainer.lightning_module
    for config in trainer.lr_scheduler_configs if model.automatic_optimization else []:
        is_due = config.interval == "epoch" and epochs_done % config.frequency == 0
        if not (config.reduce_on_plateau and is_due):
            continue
        if (metric := trainer.callback_metrics.get(str(config.monitor))) is None:
            rank_zero_warn(
                f"The checkpoint was saved before {config.monitor} was logged, so the scheduler "
                "that follows it misses one epoch."
            )
        else:
            model.lr_scheduler_step(config.scheduler, metric)


class _Buffers:
    """A model's buffers, such as BatchNorm's statistics, which a forward pass changes."""

    def __init__(self, model: torch.nn.Module) -> None:
        found = sorted(
            (buffer.numel(), f"{path}.{name}", (buffer.dtype, buffer.device), module, name)
            for path, module in model.named_modules()
            for name, buffer in module.named_buffers(recurse=False)
            if _is_ordinary(buffer)
        )
        # Those of one type and device are copied in one call.
        self._groups: dict[Any, dict[str, tuple[torch.nn.Module, str]]] = defaultdict(dict)
        values = 0
        for count, key, group, module, name in found:
            values += count
            if values <= _MOST_BUFFER_VALUES:
                self._groups[group][key] = module, name

    def copy(self) -> list[tuple[dict[str, int], Tensor]]:
        """For each group, the buffers' names and sizes, and their values end to end."""
        copies = []
        for group in self._groups.values():
            flat = {
                key: buffer.flatten()
                for key, (module, name) in group.items()
                if (buffer := getattr(module, name, None)) is not None
            }
            if flat:
                sizes = {key: values.numel() for key, values in flat.items()}
                copies.append((sizes, torch.cat(list(flat.values())).detach()))
        return copies

    @torch.no_grad()
    def restore(self, copies: list[tuple[dict[str, int], Tensor]]) -> None:
        owners = {key: owner for group in self._groups.values() for key, owner in group.items()}
        for sizes, values in copies:
            for key, saved in zip(sizes, values.split(list(sizes.values())), strict=True):
                buffer = getattr(*owners[key]) if key in owners else None
                if buffer is not None and buffer.numel() == saved.numel():
                    buffer.copy_(saved.view(buffer.shape))


def _is_ordinary(buffer: Tensor) -> bool:
    is_plain = type(buffer) is Tensor and buffer.layout == torch.strided
    return is_plain and not (buffer.is_meta or buffer.is_quantized or buffer.is_inference())
