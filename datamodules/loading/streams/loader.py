"""The loader for streams: shard, read, keep the ranks in step, move, augment."""

import pickle
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import xxhash

from datamodules.errors import DataError
from datamodules.loading import processes, transfer, transport
from datamodules.loading.augmented import BatchAugmenter
from datamodules.loading.dataset_source import Collate
from datamodules.loading.hashing import derive_key
from datamodules.loading.machine import usable_cores
from datamodules.loading.passes import Passes
from datamodules.loading.run import Run
from datamodules.loading.settings import Execution, WorkerSettings
from datamodules.loading.source import Split, Step
from datamodules.loading.streams import ranks
from datamodules.loading.streams.reader import Place, StreamReader, is_datasets_stream, sharded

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


class StreamLoader(Passes):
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
        super().__init__()
        self.stream, self.settings, self._find_run = stream, settings, find_run
        self._resumed, self._epoch = resumed, 0
        self._recent: dict[int, dict[str, Any]] = {}

    @property
    def batch_size(self) -> int:
        return self.stream.batch_size

    def set_epoch(self, epoch: int) -> None:
        self._epoch, self.first_epochs = epoch, None

    def stream_state(self, epoch: int, step: int) -> dict[str, Any]:
        """How this rank would go on with the given step, which must be a recent one."""
        return {**(self._recent[step] if step else {}), "epoch": epoch, "step": step}

    def _pass(self) -> Generator[Any, None, None]:
        run, training = self._find_run(), self.stream.split == "train"
        # Lightning fetches a first batch before it has restored its own count of epochs.
        resumed = self._resumed or {"epoch": 0}
        epoch = max(self._epoch if run.epoch is None else run.epoch, resumed["epoch"]) * training
        start = resumed if resumed["epoch"] == epoch else {}
        self._epoch, self._recent = epoch + 1, {start.get("step", 0): start}
        with closing(self._steps(run, epoch, start)) as steps:
            on_gpu = run.device.type == "cuda"
            for step, batch in transfer.move_ahead(steps, run.device) if on_gpu else steps:
                yield self.stream.augmenter(batch, step) if self.stream.augmenter else batch
        if self.first_epochs and epoch == 0 and run.epoch is None:
            self.first_epochs.count(run.rank)

    def _steps(
        self, run: Run, epoch: int, start: dict[str, Any]
    ) -> Generator[tuple[Step, Any], None, None]:
        key = derive_key(self.stream.seed, epoch) if self.stream.split == "train" else 0
        reader = self._reader(run, epoch, key)
        # The workers' places mean nothing to another number of workers.
        workers = start.get("workers", self._worker_count(reader, run))
        places: dict[int, Place] = dict(start.get("places", {}))
        reader = replace(reader, places=dict(places))
        execution = Execution("process", workers, self.settings.prefetch_factor or 2)
        pin = run.device.type == "cuda" and self.settings.pin_memory is not False
        pieces = processes.read_stream(reader, execution) if workers else (p for p in reader)

        def own_batches() -> Iterator[Any]:
            for batch, worker, place in pieces:
                places[worker] = place
                yield transport.from_transport(batch)

        with closing(pieces):
            batches = own_batches()
            if run.world_size > 1:
                batches = ranks.in_step(batches, reader.training, fresh=not start.get("step"))
            for number, batch in enumerate(batches, start.get("step", 0)):
                self._recent[number + 1] = {"workers": workers, "places": dict(places)}
                self._recent.pop(number - run.accumulate - _FETCHED_AHEAD, None)
                where = np.array([number * run.world_size + run.rank])
                step = Step(where, where, self.stream.split, epoch, key)
                yield step, transfer.pin(batch) if pin else batch

    def _reader(self, run: Run, epoch: int, key: int) -> StreamReader:
        stream, samples = self.stream, self.stream.samples
        shards_itself = stream.shard is False or run.world_size == 1
        if library := is_datasets_stream(samples):
            samples = sharded(samples, *((0, 1) if shards_itself else (run.rank, run.world_size)))
        if hasattr(samples, "set_epoch"):
            samples.set_epoch(epoch)
        training = stream.split == "train"
        reader = StreamReader(
            samples, stream.batch_size, stream.collate, key, training, stream.drop_last
        )
        if library or shards_itself:
            return replace(reader, key=derive_key(key, run.rank))
        if stream.shard is None:
            _refuse_unequal_streams(reader)
        return replace(reader, offset=run.rank, stride=run.world_size)

    def _worker_count(self, reader: StreamReader, run: Run) -> int:
        wanted = self.settings.num_workers
        if is_datasets_stream(reader.stream):
            shards = reader.stream.num_shards
            most = shards // run.world_size if shards % run.world_size == 0 else shards
            cores = min(usable_cores(run.ranks_on_node), _MOST_DEFAULT_WORKERS)
            return min(cores if wanted is None else wanted, most)
        # Each further worker would have to read all of any other stream, and so gain nothing.
        wanted = 1 if wanted is None else wanted
        return wanted if self.stream.shard is False else min(wanted, 1)


def _refuse_unequal_streams(reader: StreamReader) -> None:
    """Taking turns is right only if every rank reads the same samples in the same order."""
    sample = transfer.map_tensors(lambda t: t.double().cpu().numpy(), reader.first_sample())
    digest = xxhash.xxh32_intdigest(pickle.dumps(sample))
    if len(set(ranks.from_all_ranks(digest))) > 1:
        raise DataError(
            "The stream begins with another sample on each rank. If it shards itself, set "
            "shard_streams=False. If not, give it one order on all ranks and set "
            "shard_streams=True."
        )
