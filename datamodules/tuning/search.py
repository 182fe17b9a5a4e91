"""The search behind `tune`: the largest batch that a model fits, and the best worker settings.

It varies one worker setting at a time, and then times the best few again.
"""

import os
import tempfile
import time
from contextlib import closing, suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from statistics import median
from typing import Any

import lightning as L
import psutil
import torch
import yaml
from lightning.pytorch.utilities.memory import garbage_collection_cuda, is_oom_error

from datamodules.common import checks
from datamodules.common.outputs import claim_file
from datamodules.errors import DataError
from datamodules.loading.machine import usable_cores
from datamodules.loading.settings import WorkerType

_TUNED = ("worker_type", "num_workers", "prefetch_factor")
_FINALISTS = 3
_FINAL_ROUNDS = 4
_AS_GOOD = 0.98
_HEADROOM = 1.25
# Without workers, loading and the model take turns, so loading must be far faster.
_INLINE_HEADROOM = 50

_STEPS_PER_TRIAL = 3
_LARGEST_BATCH = 8192
# Each epoch is the trial of one size. These take the place of the user's own options.
_TRAINER_OPTIONS: dict[str, Any] = {
    "devices": 1,
    "logger": False,
    "enable_checkpointing": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
    "num_sanity_val_steps": 0,
    "reload_dataloaders_every_n_epochs": 1,
    "limit_val_batches": 1,
    "val_check_interval": None,
    "check_val_every_n_epoch": 1,
    "max_epochs": _LARGEST_BATCH.bit_length(),
    "max_steps": -1,
    "min_epochs": None,
    "min_steps": None,
}


@dataclass(frozen=True)
class Setting:
    worker_type: WorkerType
    num_workers: int
    prefetch_factor: int = 2

    @property
    def cost(self) -> tuple[int, bool, int]:
        return self.num_workers, self.worker_type == "process", self.prefetch_factor


@dataclass
class Trial:
    """The measurements of one setting.

    Attributes:
        rates: Batches a second, for each time that it was run.
        memory: Bytes that the process and its workers held, counting shared pages once.
    """

    setting: Setting
    rates: list[float] = field(default_factory=list)
    memory: int = 0

    @property
    def rate(self) -> float:
        return median(self.rates)

    def run(self, datamodule: Any, seconds: float) -> None:
        _assign(datamodule, asdict(self.setting))
        with closing(datamodule.train_dataloader()) as loader, closing(_endless(loader)) as batches:
            loader.count_epochs_with({})  # A trial is not an epoch of the user's.
            # Workers deliver in bursts, so time runs from the end of one burst to that of another.
            burst = max(self.setting.num_workers, 1)
            for _ in range(burst):
                next(batches)
            count, start = 0, time.perf_counter()
            while count % burst or time.perf_counter() - start < seconds:
                next(batches)
                count += 1
            self.rates.append(count / (_now(datamodule.checked_settings.device) - start))
            self.memory = self.memory or _memory_with_workers()


def _endless(loader: Any) -> Any:
    while True:
        empty = True
        for batch in loader:
            empty = False
            yield batch
        if empty:
            raise DataError("The training data gives no batch, so there is nothing to tune.")


def _memory() -> int:
    return psutil.Process().memory_info().rss


def _memory_with_workers() -> int:
    total = _memory()
    for child in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            total += child.memory_full_info().uss
    return total


@dataclass
class Tuning:
    """What was tried, and what was chosen.

    Attributes:
        model_rate: Batches a second that the model takes, if there was one.
    """

    trials: list[Trial]
    best: Setting
    batch_size: int
    model_rate: float | None

    @property
    def settings(self) -> dict[str, Any]:
        """The DataModule arguments to use."""
        return asdict(self.best) | ({"batch_size": self.batch_size} if self.model_rate else {})

    def write(self, path: str | os.PathLike[str], class_path: str | None = None) -> None:
        """A config for a recipe script or, with the DataModule's `class_path`, for the command."""
        data = (
            {"class_path": class_path, "init_args": self.settings} if class_path else self.settings
        )
        Path(path).write_text(yaml.safe_dump({"data": data}, sort_keys=False), encoding="utf-8")
        print(f"Wrote {path}. Pass it last, with --config.")

    def __str__(self) -> str:
        lines = ["worker_type  num_workers  prefetch_factor    samples/s  memory (MB)"]
        for trial in self.trials:
            kind, workers, prefetch = asdict(trial.setting).values()
            lines.append(
                f"{kind if workers else '-':<11}  {workers:>11}  {prefetch if workers else '-':>15}"
                f"  {trial.rate * self.batch_size:>11,.0f}  {trial.memory / 1e6:>11,.0f}"
                + ("  <- chosen" if trial.setting == self.best else "")
            )
        if self.model_rate:
            rate = self.model_rate * self.batch_size
            lines.append(f"At batch_size {self.batch_size} the model takes {rate:,.0f} samples/s.")
        return "\n".join(lines)


def claim_config(out: str | os.PathLike[str]) -> Path:
    """The file for the result. It may replace only an earlier result."""
    return claim_file("out", out, _holds_only_tuned_settings)


def _holds_only_tuned_settings(path: Path) -> bool:
    try:
        config = yaml.safe_load(path.read_bytes())
        settings = config["data"].get("init_args", config["data"])
        names = settings.keys() - {"batch_size"}
    except (yaml.YAMLError, TypeError, KeyError, AttributeError):
        return False
    return list(config) == ["data"] and names == set(_TUNED)


def tune(
    datamodule: Any,
    model: L.LightningModule | None,
    seconds: float,
    trainer_options: dict[str, Any],
    divisor_of: int | None = None,
) -> Tuning:
    """Leave the DataModule with the best setting. A new batch size divides `divisor_of`."""
    checks.number("seconds", seconds, least=0.1)
    datamodule.prepare_data()
    deadline, model_rate = time.perf_counter() + seconds, None
    before = {name: getattr(datamodule, name) for name in (*_TUNED, "device")}
    try:
        if model is not None:
            fit = largest_batch(model, datamodule, seconds / 2, trainer_options, divisor_of)
            datamodule.batch_size, model_rate, datamodule.device = fit
        trials, best = _search(datamodule, deadline, model_rate)
    finally:
        _assign(datamodule, before)
    _assign(datamodule, asdict(best))
    return Tuning(trials, best, datamodule.batch_size, model_rate)


def _assign(datamodule: Any, arguments: dict[str, Any]) -> None:
    for name, value in arguments.items():
        setattr(datamodule, name, value)


def _search(
    datamodule: Any, deadline: float, model_rate: float | None
) -> tuple[list[Trial], Setting]:
    """Every trial, and the best setting."""
    all_cores = usable_cores(int(os.environ.get("LOCAL_WORLD_SIZE", 1)))
    cores, trials = min(all_cores, 16), list[Trial]()
    # More workers than cores pay when they wait for a disk.
    counts = sorted({1, cores // 4, cores // 2, all_cores, 2 * cores} - {0})
    runs = 3 + len(counts) + 2 + _FINALISTS * _FINAL_ROUNDS
    seconds = 0.7 * max(deadline - time.perf_counter(), 0.1) / runs

    def ranked_after(*settings: Setting) -> list[Trial]:
        """Try those that are new, and give all trials so far, the fastest first."""
        for setting in settings:
            is_new = all(trial.setting != setting for trial in trials)
            if not trials or (is_new and time.perf_counter() < deadline):
                trials.append(Trial(setting))
                trials[-1].run(datamodule, seconds)
        return sorted(trials, key=lambda trial: -trial.rate)

    source, inline = getattr(datamodule.train_dataloader(), "source", None), Setting("auto", 0)
    if source and source.prefers_no_workers:
        return ranked_after(inline), inline
    threads = [Setting("thread", cores)] if source and source.thread_safe else []
    kind = ranked_after(*threads, Setting("process", cores))[0].setting.worker_type
    ranked = ranked_after(inline, *(Setting(kind, count) for count in counts))
    good = [trial for trial in ranked if model_rate and _feeds(trial, model_rate)]
    if not good:
        if (best := ranked[0].setting).num_workers:
            ranked = ranked_after(*(replace(best, prefetch_factor=depth) for depth in (1, 4)))
        finalists = ranked[:_FINALISTS]
        for trial in finalists * _FINAL_ROUNDS:
            if time.perf_counter() < deadline:
                trial.run(datamodule, seconds)
        top = max(trial.rate for trial in finalists)
        good = [trial for trial in finalists if trial.rate >= _AS_GOOD * top]
    return trials, min((trial.setting for trial in good), key=lambda setting: setting.cost)


def _feeds(trial: Trial, model_rate: float) -> bool:
    return trial.rate >= model_rate * (_HEADROOM if trial.setting.num_workers else _INLINE_HEADROOM)


# The largest batch.


class _Done(Exception):
    """Ends the trials without the hooks of a finished fit, in which a model may export itself."""


class _Doubling(L.Callback):
    """Doubles the batch size after each epoch, until time or main memory would run out.

    A process that runs out of main memory is killed with no error to catch, so that is estimated.

    Attributes:
        step_seconds: The quickest step of each size that got through its trial.
    """

    def __init__(self, datamodule: Any, seconds: float, largest: int, folder: Path) -> None:
        self.step_seconds: dict[int, float] = {}
        self._datamodule, self._largest, self._folder = datamodule, largest, folder
        self._deadline = time.perf_counter() + seconds
        self._steps: list[float] = []
        self._saved: set[str] = set()
        self._started, self._idle_memory, self._peak_memory = 0.0, _memory(), 0

    def on_train_batch_start(
        self, trainer: L.Trainer, pl_module: L.LightningModule, batch: Any, batch_idx: int
    ) -> None:
        if batch_idx == 0:
            self._back_up(pl_module)
        self._started = _now(pl_module.device)

    def on_before_backward(self, *_: Any) -> None:
        self._peak_memory = max(self._peak_memory, _memory())

    def on_train_batch_end(self, trainer: L.Trainer, pl_module: Any, *_: Any) -> None:
        self._steps.append(_now(pl_module.device) - self._started)

    def on_train_epoch_end(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        size, steps, self._steps = self._datamodule.batch_size, self._steps, []
        self.step_seconds[size] = min(steps)
        if (
            len(steps) == 1  # One batch holds all the data.
            or 2 * size > self._largest
            or time.perf_counter() + 2 * len(steps) * min(steps) > self._deadline
            or 2 * (self._peak_memory - self._idle_memory) > psutil.virtual_memory().available / 2
        ):
            raise _Done
        self._datamodule.batch_size = 2 * size

    def _back_up(self, model: torch.nn.Module) -> None:
        """Add to the folder what a trial may now change. Weights wait while they are frozen."""
        weights = model.named_parameters(remove_duplicate=False)
        skipped = self._saved | {name for name, weight in weights if not weight.requires_grad}
        state = model.state_dict()
        for name in skipped & state.keys():
            del state[name]
        if state:
            torch.save(state, self._folder / f"{len(self._saved)}.backup")
            self._saved.update(state)


def _now(device: torch.device) -> float:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()


def largest_batch(
    model: L.LightningModule,
    datamodule: Any,
    seconds: float,
    trainer_options: dict[str, Any],
    divisor_of: int | None,
) -> tuple[int, float, str]:
    """The size, the batches a second at that size, and the device. The model keeps its weights."""
    given_size = datamodule.batch_size
    with tempfile.TemporaryDirectory() as folder:
        doubling = _Doubling(datamodule, seconds, divisor_of or _LARGEST_BATCH, Path(folder))
        batches = _STEPS_PER_TRIAL * trainer_options.get("accumulate_grad_batches", 1)
        own: dict[str, Any] = {
            "callbacks": [doubling],
            "default_root_dir": folder,
            "limit_train_batches": batches,
        }
        trainer = L.Trainer(**trainer_options | _TRAINER_OPTIONS | own)
        datamodule.batch_size = 2
        try:
            trainer.fit(model, datamodule)
        except (_Done, RuntimeError) as error:
            if not isinstance(error, _Done) and not is_oom_error(error):
                raise
            model.teardown("fit")
        finally:
            datamodule.batch_size = given_size
            model.zero_grad()
            for path in Path(folder).glob("*.backup"):
                model.load_state_dict(torch.load(path, "cpu", weights_only=False), strict=False)
    garbage_collection_cuda()
    if not doubling.step_seconds:
        raise DataError("The model does not fit in memory even with the smallest batch.")
    size = largest = max(doubling.step_seconds)
    while divisor_of and divisor_of % size:
        size -= 1
    device = trainer.strategy.root_device
    rate = largest / size / doubling.step_seconds[largest]
    return size, rate, str(device) if device.type == "cuda" else "cpu"
