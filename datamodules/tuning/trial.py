"""Timing one setting of a DataModule's training loader."""

import time
from contextlib import closing, suppress
from dataclasses import asdict, dataclass, field
from statistics import median
from typing import Any

import psutil
import torch

from datamodules.errors import DataError
from datamodules.loading.base_loader import EpochCounter
from datamodules.loading.settings import WorkerType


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
