"""The callbacks that every command adds: they record a run, save it, and refuse a finished one."""

import itertools
import json
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import lightning as L
import yaml
from fsspec.core import url_to_fs
from lightning.pytorch.cli import SaveConfigCallback
from lightning.pytorch.trainer.states import TrainerFn
from lightning.pytorch.utilities import rank_zero_info
from lightning.pytorch.utilities.exceptions import SIGTERMException
from torch.optim.lr_scheduler import LambdaLR

from datamodules.base import BaseDataModule
from datamodules.errors import DataError
from datamodules.loading.lightning_internals import Position, stop_as_on_sigterm
from datamodules.loading.resume import CHECKPOINT_KEY as RESUME_KEY
from datamodules.preparing.run_settings import plain_arguments
from recipes.checkpoints import RUN_KEY
from recipes.command_line.parser import DUMP_HEADER, RECORD_HEADER
from recipes.command_line.saved_run import START_ANEW

# The data's arguments that follow trained weights unless the user chooses them, and their defaults.
FOLLOWS_MODEL = {"normalize": "dataset", "resize": None, "crop_pct": None, "interpolation": None}
# A large model is saved less often, so that saving takes at most a twentieth of the time.
_TRAINING_PER_SAVING = 19
# A few files fewer move the schedule's end a little, where the rate is nearly 0 anyway.
_LEAST_SCHEDULED_SHARE = 0.9


def arguments_in(config: Any, group: str) -> Any:
    """The part of the config with a class's arguments, whether the class is fixed or chosen."""
    return config[group].get("init_args", config[group])


class RunRecord(SaveConfigCallback):
    """Keeps how a run was set up. config.yaml holds what it used, so that it can be repeated.

    A checkpoint holds the options as they were given, so that a run that is resumed on another
    machine chooses its precision and its accumulation again.

    Args:
        config_files: Those that the user gave.
    """

    def __init__(self, parser: Any, config: Any, config_files: list[Path]) -> None:
        super().__init__(parser, config.clone(), overwrite=True, multifile=False)
        self._given, self._config_files, self._header = config, config_files, parser.dump_header
        self._record: dict[str, Any] = {}

    def setup(self, trainer: L.Trainer, pl_module: L.LightningModule, stage: str) -> None:
        # Without a logger, the run's folder is the working one, which holds the user's files.
        folder = Path(trainer.log_dir or ".")
        numbered = (f"config-{number}.yaml" for number in itertools.count(1))
        names = itertools.chain(["config.yaml"], numbered)
        self.config_filename = next(name for name in names if self._may_write(folder / name))
        data = trainer.datamodule  # type: ignore[attr-defined]
        self._fill_in(trainer, data)
        derived = self._derived_values(trainer, data) if stage == "fit" else ()
        comments = [f"  {name}: {json.dumps(value)}" for name, value in derived]
        if comments:
            comments.insert(0, "These followed from the options, the data and the machine:")
        self.parser.dump_header = [*self._header, RECORD_HEADER, *comments]
        super().setup(trainer, pl_module, stage)
        files = [*self._config_files, folder / self.config_filename]
        self._record = {
            "config": yaml.safe_load(self.parser.dump(self._given, skip_unset=False)),
            "config_files": [str(path.resolve()) for path in files],
            "folder": str(Path.cwd()),
        }

    def on_save_checkpoint(
        self, trainer: L.Trainer, pl_module: L.LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        checkpoint[RUN_KEY] = self._record | {"was_stopped": trainer.interrupted}

    def _fill_in(self, trainer: L.Trainer, data: Any) -> None:
        options = self.config.trainer
        options.accumulate_grad_batches = trainer.accumulate_grad_batches
        if options.max_steps == -1:
            options.max_epochs = trainer.max_epochs
        if not options.plugins:  # The Trainer refuses a precision beside a plugin for it.
            options.precision = trainer.precision
        if not isinstance(data, BaseDataModule):
            return
        options, used = arguments_in(self.config, "data"), plain_arguments(data.given_arguments)
        for name in FOLLOWS_MODEL.keys() & used.keys() & set(options.keys()):
            options[name] = used[name]
        # Otherwise it stays open, so that another --seed_everything still reaches the data.
        if "seed" in options and data.seed != self.config.seed_everything:
            options["seed"] = data.seed

    def _derived_values(self, trainer: L.Trainer, data: Any) -> Iterator[tuple[str, Any]]:
        """What open options became. They stay open, so that the config suits other data too."""
        yield "devices", trainer.world_size
        model = vars(trainer.lightning_module)
        found = {f"model.{name}": model.get(name) for name in self._open_options("model")}
        if isinstance(data, BaseDataModule):
            found |= {f"data.{n}": getattr(data, n, None) for n in self._open_options("data")}
            if "image_size" in data.model_metadata:
                found |= {name: data.statistics.get(name) for name in ("mean", "std")}
        yield from (item for item in plain_arguments(found).items() if item[1] not in (None, []))

    def _open_options(self, group: str) -> list[str]:
        return [name for name, value in arguments_in(self._given, group).items() if value is None]

    def _may_write(self, path: Path) -> bool:
        if not path.exists():
            return True
        if not path.is_file() or any(path.samefile(given) for given in self._config_files):
            return False
        return path.read_bytes().startswith(DUMP_HEADER)


class RequireSteps(L.Callback):
    """Refuses a fit that could not change the weights, before it saves anything as its result."""

    def __init__(self) -> None:
        self._done = {"max_steps": 0, "max_epochs": 0}
        self._was_stopped = self._is_between_epochs = False

    def on_load_checkpoint(
        self, trainer: L.Trainer, pl_module: L.LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        self._done["max_steps"] = checkpoint.get("global_step", 0)
        self._was_stopped = checkpoint.get(RUN_KEY, {}).get("was_stopped", False)
        if saved := checkpoint.get(RESUME_KEY):
            self._done["max_epochs"], batch = Position.from_saved(saved).next_batch
            self._is_between_epochs = batch == 0

    def on_fit_start(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        for name in ("limit_train_batches", *self._done):
            if getattr(trainer, name) == 0:
                raise DataError(f"The run would take no step. Raise --trainer.{name}.")
        for name, done in self._done.items():
            limit = getattr(trainer, name)
            if limit == done and self._was_stopped:
                return  # It was stopped after its last step, and has yet to save its result.
            if limit is not None and 0 < limit <= done:
                raise DataError(
                    f"The checkpoint's run has no steps left: it has reached {name} {limit}. Raise "
                    f"--trainer.{name} above {done}, or {START_ANEW}."
                )
        if self._done["max_steps"] and _schedules(trainer):
            self._refuse_ended_schedule(trainer)

    def on_train_start(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        # A finished run that is made longer would take its next step at its final rate, 0.
        for schedule in _schedules(trainer):
            groups = schedule.optimizer.param_groups
            for group, factor in zip(groups, schedule.lr_lambdas, strict=True):
                group["lr"] = group["lr"] or group["initial_lr"] * factor(schedule.last_epoch)

    def _refuse_ended_schedule(self, trainer: L.Trainer) -> None:
        """With shorter epochs than the run had, its schedule ends before its last epoch does."""
        step, end = self._done["max_steps"], trainer.estimated_stepping_batches
        to_take = 0.0
        if self._is_between_epochs and trainer.max_steps == -1 and trainer.max_epochs:
            to_take = end * (1 - self._done["max_epochs"] / trainer.max_epochs)
        if end - step <= _LEAST_SCHEDULED_SHARE * to_take:
            raise DataError(
                f"With this data and batch size, the learning-rate schedule ends at step {end:,}, "
                f"and the checkpoint is at step {step:,}. So steps would be taken at a rate of 0. "
                f"Undo the change, or {START_ANEW}."
            )


def _schedules(trainer: L.Trainer) -> list[LambdaLR]:
    """Those that are a function of the step, as the recipes' are."""
    schedulers = (config.scheduler for config in trainer.lr_scheduler_configs)
    return [scheduler for scheduler in schedulers if isinstance(scheduler, LambdaLR)]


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
