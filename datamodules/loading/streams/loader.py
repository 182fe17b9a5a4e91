"""The loader for streams: shard, read, keep the ranks in step, move, augment."""

from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from datamodules.errors import DataError
from datamodules.loading import processes, transfer, transport
from datamodules.loading.augmented import BatchAugmenter
from datamodules.loading.dataset_source import Collate
from datamodules.loading.hashing import derive_key
from datamodules.loading.loader import BaseLoader
from datamodules.loading.machine import usable_cores
from datamodules.loading.plan import epoch_key
from datamodules.loading.run import Run
from datamodules.loading.settings import Execution, WorkerSettings
from datamodules.loading.source import Split, Step
from datamodules.loading.streams import ranks
from datamodules.loading.streams.reader import (
    Cursor,
    StreamReader,
    is_datasets_stream,
    share_of,
    shuffle_key,
)
from datamodules.loading.user_code import sample_digest

_MOST_DEFAULT_WORKERS = 8
# Lightning and the transfer to a GPU each fetch one batch before the model has had the last.
_FETCHED_AHEAD = 3


@dataclass(frozen=True)
class Stream:
    """A stream, and how to make batches of it. See `DatasetDataModule` for the arguments."""

    samples: Any
    split: Split
    batch_size: int
    seed: int
    drop_last: bool
    collate: Collate
    shard: bool | None
    augmenter: BatchAugmenter | None


class StreamLoader(BaseLoader):
    """Batches of a stream. It has no length, and each new pass is the next epoch.

    Args:
        resumed: This rank's `stream_state`, to go on from.
    """

    def __init__(
        self,
        stream: Stream,
        settings: WorkerSettings,
        find_run: Callable[[], Run],
        resumed: dict[str, Any] | None = None,
    ) -> None:
        super().__init__(find_run)
        self.stream, self.settings = stream, settings
        self._resumed = resumed
        # By epoch, the states at each pass's last few steps. The user may run a pass of their own.
        self._recent: dict[int, list[dict[int, dict[str, Any]]]] = {}
        if resumed:
            self._recent[resumed["epoch"]] = [{resumed.get("step", 0): resumed}]

    @property
    def batch_size(self) -> int:
        return self.stream.batch_size

    def set_epoch(self, epoch: int) -> None:
        self._epoch = epoch

    def stream_state(self, epoch: int, step: int) -> dict[str, Any]:
        """How this rank would go on with the given step, which must be a recent one."""
        states = (recent[step] for recent in self._recent.get(epoch, ()) if step in recent)
        return {**(next(states) if step else {}), "epoch": epoch, "step": step}

    def _pass(self) -> Generator[Any, None, None]:
        run, training = self._find_run(), self.stream.split == "train"
        # Lightning fetches a first batch before it has restored its own count of epochs.
        resumed = self._resumed or {"epoch": 0}
        epoch = max(self._next_epoch(run), resumed["epoch"]) if training else 0
        cycle = self._next_cycle(run) if training else 0
        start = resumed if resumed["epoch"] == epoch and not cycle else {}
        self._epoch = epoch + 1
        with closing(self._steps(run, epoch, cycle, start)) as steps:
            on_gpu = run.device.type == "cuda"
            for step, batch in transfer.move_ahead(steps, run.device) if on_gpu else steps:
                yield self.stream.augmenter(batch, step) if self.stream.augmenter else batch
        self._count_epoch(run, epoch)
        self._end_cycle(cycle)

    def _steps(
        self, run: Run, epoch: int, cycle: int, start: dict[str, Any]
    ) -> Generator[tuple[Step, Any], None, None]:
        key = epoch_key(self.stream.seed, epoch, cycle) if self.stream.split == "train" else 0
        # A further cycle within an epoch is one more epoch to the stream, under an unused number.
        reader = self._reader(run, key >> 40 if cycle else epoch, key)
        shuffled_by = shuffle_key(reader.stream) if is_datasets_stream(reader.stream) else None
        if start.get("shuffled_by", shuffled_by) != shuffled_by:
            raise DataError(
                "The stream is shuffled differently than when the checkpoint was saved, so "
                "samples would be repeated and lost. Give its shuffle() the same seed in every "
                "run, or resume from the end of an epoch."
            )
        # The workers' places mean nothing to another number of workers.
        workers = start.get("workers", self._worker_count(reader, run))
        places: dict[int, Cursor] = dict(start.get("places", {}))
        next_worker = start.get("next_worker", 0)
        reader = replace(reader, places=dict(places))
        execution = Execution("process", workers, self.settings.prefetch_factor or 2)
        pin = run.device.type == "cuda" and self.settings.pin_memory is not False
        read = processes.read_stream(reader, execution) if workers else iter(reader)

        recent: dict[int, dict[str, Any]] = {}
        if reader.training:
            self._recent = {epoch: [*self._recent.get(epoch, ()), recent]}

        def own_batches() -> Iterator[Any]:
            nonlocal next_worker
            for batch, worker, place in _in_turn(read, next_worker):
                places[worker], next_worker = place, (worker + 1) % max(workers, 1)
                yield transport.from_transport(batch)

        with closing(read):
            batches = own_batches()
            if run.world_size > 1:
                batches = ranks.in_step(batches, reader.training, fresh=not start.get("step"))
            for number, batch in enumerate(batches, start.get("step", 0)):
                recent[number + 1] = {
                    "workers": workers,
                    "places": dict(places),
                    "next_worker": next_worker,
                    "shuffled_by": shuffled_by,
                }
                recent.pop(number - _FETCHED_AHEAD, None)
                where = np.array([number * run.world_size + run.rank])
                step = Step(where, where, self.stream.split, epoch, key)
                yield step, transfer.pin(batch) if pin else batch

    def _reader(self, run: Run, epoch: int, key: int) -> StreamReader:
        stream, samples = self.stream, self.stream.samples
        shards_itself = stream.shard is False or run.world_size == 1
        if from_datasets := is_datasets_stream(samples):
            rank, world_size = (0, 1) if shards_itself else (run.rank, run.world_size)
            samples = share_of(samples, rank, world_size)
        if hasattr(samples, "set_epoch"):
            samples.set_epoch(epoch)
        training = stream.split == "train"
        reader = StreamReader(
            samples,
            stream.batch_size,
            stream.collate,
            key,
            training,
            stream.drop_last,
            epoch_key=key if epoch else 0,
        )
        if from_datasets or shards_itself:
            return replace(reader, key=derive_key(key, run.rank))
        if stream.shard is None:
            _refuse_unequal_streams(reader)
        return replace(reader, offset=run.rank, stride=run.world_size)

    def _worker_count(self, reader: StreamReader, run: Run) -> int:
        wanted = self.settings.num_workers
        if is_datasets_stream(reader.stream):
            cores = min(usable_cores(run.ranks_on_node), _MOST_DEFAULT_WORKERS)
            own_shards = reader.stream.num_shards  # The stream has been split by rank already.
            return min(cores if wanted is None else wanted, own_shards)
        # Each further worker would have to read all of any other stream, and so gain nothing.
        wanted = 1 if wanted is None else wanted
        return wanted if self.stream.shard is False else min(wanted, 1)


def _refuse_unequal_streams(reader: StreamReader) -> None:
    """Taking turns is right only if every rank reads the same samples in the same order."""
    if len(set(ranks.from_all_ranks(sample_digest(reader.first_sample())))) > 1:
        raise DataError(
            "The stream begins with another sample on each rank. If it shards itself, set "
            "shard_streams=False. If not, give it one order on all ranks and set "
            "shard_streams=True."
        )


def _in_turn(batches: Iterator[Any], first_worker: int) -> Iterator[Any]:
    """Begin each round of the workers with the one whose turn it was when the run was saved."""
    held: list[Any] = []
    previous = -1
    for batch in batches:
        if batch.worker <= previous:
            yield from held
            held = []
        previous = batch.worker
        if batch.worker < first_worker:
            held.append(batch)
        else:
            yield batch
    yield from held
