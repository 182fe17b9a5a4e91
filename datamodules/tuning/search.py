"""The search behind `tune`: one setting at a time, and then the best few again, by turns."""

import os
import time
from collections.abc import Iterable
from contextlib import closing, suppress
from dataclasses import asdict, dataclass, field, fields, replace
from pathlib import Path
from statistics import median
from typing import Any

import lightning as L
import psutil
import torch
import yaml

from datamodules.common import checks
from datamodules.common.outputs import claim_file
from datamodules.errors import DataError
from datamodules.loading.loader import EpochCounter
from datamodules.loading.machine import usable_cores
from datamodules.loading.settings import WorkerType
from datamodules.tuning.batch_size import largest_batch

_FINALISTS = 3
_FINAL_ROUNDS = 4
_AS_GOOD = 0.98
_HEADROOM = 1.25
# Without workers, loading and the model take turns, so loading must be far faster.
_INLINE_HEADROOM = 50


@dataclass(frozen=True)
class Setting:
    worker_type: WorkerType
    num_workers: int
    prefetch_factor: int = 2

    def apply_to(self, datamodule: Any) -> None:
        for name, value in asdict(self).items():
            setattr(datamodule, name, value)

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
        self.setting.apply_to(datamodule)
        with closing(datamodule.train_dataloader()) as loader, closing(_endless(loader)) as batches:
            loader.count_epochs_with(EpochCounter())  # A trial is not an epoch of the user's.
            next(batches)
            # Workers deliver in bursts, so time runs from the end of one burst to that of another.
            burst = max(self.setting.num_workers, 1)
            for _ in range(burst - 1):
                next(batches)
            count, start = 0, time.perf_counter()
            while count % burst or time.perf_counter() - start < seconds:
                next(batches)
                count += 1
            if (device := datamodule.checked_settings.device).type == "cuda":
                torch.cuda.synchronize(device)
            self.rates.append(count / (time.perf_counter() - start))
            self.memory = self.memory or _memory_with_workers()


def _endless(loader: Any) -> Any:
    while True:
        empty = True
        for batch in loader:
            empty = False
            yield batch
        if empty:
            raise DataError("The training data gives no batch, so there is nothing to tune.")


def _memory_with_workers() -> int:
    process = psutil.Process()
    total = process.memory_info().rss
    for child in process.children(recursive=True):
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
    return list(config) == ["data"] and names == {field.name for field in fields(Setting)}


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
    deadline, device, model_rate = time.perf_counter() + seconds, datamodule.device, None
    names = ("worker_type", "num_workers", "prefetch_factor")
    before = {name: getattr(datamodule, name) for name in names}
    try:
        if model is not None:
            fit = largest_batch(model, datamodule, seconds / 2, trainer_options, divisor_of)
            datamodule.batch_size, model_rate, model_device = fit
            datamodule.device = str(model_device)
        search = _Search(datamodule, deadline)
        best = search.run(model_rate)
    finally:
        datamodule.device = device
        for name, value in before.items():
            setattr(datamodule, name, value)
    best.apply_to(datamodule)
    return Tuning(list(search.trials.values()), best, datamodule.batch_size, model_rate)


class _Search:
    def __init__(self, datamodule: Any, deadline: float) -> None:
        self.datamodule, self.deadline = datamodule, deadline
        self.trials: dict[Setting, Trial] = {}
        cores = usable_cores(int(os.environ.get("LOCAL_WORLD_SIZE", 1)))
        self.cores = min(cores, 16)
        # More workers than cores pay when they wait for a disk.
        self.counts = sorted({1, self.cores // 4, self.cores // 2, cores, 2 * self.cores} - {0})
        runs = 3 + len(self.counts) + 2 + _FINALISTS * _FINAL_ROUNDS
        self.seconds = 0.7 * max(deadline - time.perf_counter(), 0.1) / runs

    def run(self, model_rate: float | None) -> Setting:
        self._try(Setting(kind, self.cores) for kind in self._worker_types())
        kind = self._fastest()[0].setting.worker_type
        self._try([Setting("auto", 0), *(Setting(kind, count) for count in self.counts)])
        if model_rate and (fed := [t.setting for t in self._fastest() if _feeds(t, model_rate)]):
            return min(fed, key=lambda setting: setting.cost)
        if (best := self._fastest()[0].setting).num_workers:
            self._try(replace(best, prefetch_factor=depth) for depth in (1, 4))
        finalists = self._fastest()[:_FINALISTS]
        for trial in finalists * _FINAL_ROUNDS:
            if time.perf_counter() < self.deadline:
                trial.run(self.datamodule, self.seconds)
        top = max(trial.rate for trial in finalists)
        as_good = (trial.setting for trial in finalists if trial.rate >= _AS_GOOD * top)
        return min(as_good, key=lambda setting: setting.cost)

    def _worker_types(self) -> list[WorkerType]:
        """Threads are tried only where they are known to be safe."""
        source = getattr(self.datamodule.train_dataloader(), "source", None)
        return ["thread", "process"] if source and source.thread_safe else ["process"]

    def _try(self, settings: Iterable[Setting]) -> None:
        for setting in settings:
            if setting not in self.trials and (
                time.perf_counter() < self.deadline or not self.trials
            ):
                self.trials[setting] = Trial(setting)
                self.trials[setting].run(self.datamodule, self.seconds)

    def _fastest(self) -> list[Trial]:
        return sorted(self.trials.values(), key=lambda trial: -trial.rate)


def _feeds(trial: Trial, model_rate: float) -> bool:
    return trial.rate >= model_rate * (_HEADROOM if trial.setting.num_workers else _INLINE_HEADROOM)
