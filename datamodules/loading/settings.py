"""How batches are made: the user's choices, and defaults from the source and the machine."""

from dataclasses import dataclass
from typing import Literal, get_args

import torch

from datamodules.common import checks
from datamodules.loading.machine import can_start_workers, start_method, usable_cores
from datamodules.loading.source import Source

WorkerType = Literal["auto", "thread", "process"]
WorkerKind = Literal["inline", "thread", "process", "resident"]

PREFETCH_BUDGET_BYTES = 2 << 30
_MOST_WORKERS = {"copy": 4, "native": 16, "python": 16}
# Handing work to a thread costs about as much as copying this.
_BYTES_WORTH_A_THREAD = 1 << 20
_EPOCH_BYTES_WORTH_THREADS = 128 << 20
_MERGED_BYTES = {"inline": 2 << 20, "thread": 4 << 20, "process": 1 << 20, "resident": 256 << 20}
_MOST_MERGED_STEPS = 256
# A row that is decoded may take long however small it is, and the first batch waits for them all.
_MOST_MERGED_SLOW_ROWS = 64


@dataclass(frozen=True)
class Execution:
    """Settled choices for one loader. None of them changes a batch."""

    kind: WorkerKind
    workers: int = 0
    prefetch_factor: int = 2
    merge: int = 1
    pin: bool = False
    persistent: bool = False
    splits_batches: bool = False  # Whether one batch may be read on several threads.


@dataclass(frozen=True)
class WorkerSettings:
    """The user's choices, with None for "choose for me"."""

    num_workers: int | None = None
    worker_type: WorkerType = "auto"
    prefetch_factor: int | None = None
    pin_memory: bool | None = None
    persistent_workers: bool | None = None

    def __post_init__(self) -> None:
        checks.optional_whole_number("num_workers", self.num_workers, least=0)
        checks.one_of("worker_type", self.worker_type, get_args(WorkerType))
        checks.optional_whole_number("prefetch_factor", self.prefetch_factor)
        checks.one_of("pin_memory", self.pin_memory, (True, False, None))
        checks.one_of("persistent_workers", self.persistent_workers, (True, False, None))

    def settle(
        self,
        source: Source,
        batch_size: int,
        steps: int,
        device: torch.device,
        ranks_on_node: int = 1,
        resident: bool = False,
    ) -> Execution:
        batch_bytes = max(source.row_bytes * batch_size, 1)
        workers = 0 if resident else self.num_workers
        if workers is None:
            workers = self._default_workers(source, batch_bytes, steps, ranks_on_node)
        kind: WorkerKind = "resident" if resident else self._kind(source, workers)
        merge = _MERGED_BYTES[kind] // batch_bytes if source.rowwise else 1
        if source.work != "copy":
            merge = min(merge, _MOST_MERGED_SLOW_ROWS // batch_size)
        merge = min(max(merge, 1), _MOST_MERGED_STEPS)
        affordable = (
            PREFETCH_BUDGET_BYTES // ranks_on_node // (batch_bytes * merge * (workers or 1))
        )
        persistent, pin = self.persistent_workers, self.pin_memory
        return Execution(
            kind,
            workers if kind in ("thread", "process") else 0,
            self.prefetch_factor or min(max(affordable, 1), 2),
            merge,
            pin=(device.type == "cuda" if pin is None else pin) and torch.cuda.is_available(),
            # Forking is cheap, and a new fork sees changes made to a data set between epochs.
            persistent=start_method() != "fork" if persistent is None else persistent,
            splits_batches=kind == "thread" and source.work == "native",
        )

    def _default_workers(self, source: Source, batch_bytes: int, steps: int, ranks: int) -> int:
        cores = usable_cores(ranks)
        merges_for_long = source.rowwise and batch_bytes * steps >= _EPOCH_BYTES_WORTH_THREADS
        small = batch_bytes < _BYTES_WORTH_A_THREAD and not merges_for_long
        too_light = source.work == "copy" and (small or cores == 1)
        if source.prefers_no_workers or (too_light and self.worker_type == "auto"):
            return 0
        affordable = PREFETCH_BUDGET_BYTES // ranks // batch_bytes
        return max(1, min(cores, _MOST_WORKERS[source.work], steps, affordable))

    def _kind(self, source: Source, workers: int) -> WorkerKind:
        if not workers:
            return "inline"
        threads = self.worker_type == "thread" or (
            self.worker_type == "auto" and source.work != "python"
        )
        if threads and source.thread_safe:
            return "thread"
        return "process" if can_start_workers() else "inline"
