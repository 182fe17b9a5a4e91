"""Loading from an `IterableDataset`, which does its own reading, shuffling and saving of state."""

import copy
import io
import pickle
import warnings
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, replace
from itertools import count, islice
from typing import Any

import numpy as np
import torch
from torch.utils.data import IterableDataset, get_worker_info

from datamodules.errors import DataError
from datamodules.loading import processes, ranks, transfer, transport, user_code
from datamodules.loading.augmented import BatchAugmenter
from datamodules.loading.dataset_source import Collate
from datamodules.loading.hashing import derive_key
from datamodules.loading.loader import BaseLoader
from datamodules.loading.machine import can_start_workers, usable_cores
from datamodules.loading.plan import epoch_key
from datamodules.loading.run import Run, warn_accelerate_of_uneven_batches
from datamodules.loading.settings import Execution, WorkerSettings
from datamodules.loading.source import Split, Step
from datamodules.loading.user_code import OwnGenerators, held_by, sample_digest

# Where a worker goes on: a state of the stream or None, the samples to skip after loading it, and
# the samples that came before that state.
Cursor = tuple[Any, int, int]

_MOST_DEFAULT_WORKERS = 8
# Lightning and the transfer to a GPU each fetch one batch before the model has had the last.
_FETCHED_AHEAD = 3
# The state of a `datasets` stream lacks its shuffle buffer. Reading from the start loses nothing,
# so that is how a worker resumes until it would take too long.
_MOST_REREAD_SAMPLES = 50_000


@dataclass(frozen=True)
class Stream:
    """A stream, and how to make batches of it. See `DatasetDataModule` for the arguments."""

    samples: Any
    split: Split
    batch_size: int
    seed: int
    drop_last: bool
    collate: Collate | None
    shard: bool | None
    augmenter: BatchAugmenter | None = None

    @property
    def training(self) -> bool:
        return self.split == "train"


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
        self.stream, self.settings, self.batch_size = stream, settings, stream.batch_size
        self._resumed = resumed = resumed or {"epoch": 0}
        # By epoch, the states at each pass's last few steps. The user may run a pass of their own.
        self._recent = {resumed["epoch"]: [{resumed.get("step", 0): resumed}]}

    def set_epoch(self, epoch: int) -> None:
        self._epoch = epoch

    def stream_state(self, epoch: int, step: int) -> dict[str, Any]:
        """How this rank would go on with the given step, which must be a recent one."""
        states = (recent[step] for recent in self._recent.get(epoch, ()) if step in recent)
        return {**(next(states) if step else {}), "epoch": epoch, "step": step}

    def _pass(self) -> Generator[Any, None, None]:
        run, epoch, cycle = self._find_run(), 0, 0
        if self.stream.training:
            # Lightning fetches a first batch before it has restored its own count of epochs.
            epoch, cycle = max(self._next_epoch(run), self._resumed["epoch"]), self._next_cycle(run)
        elif run.world_size > 1:
            warn_accelerate_of_uneven_batches()
        self._epoch = epoch + 1
        with closing(self._steps(run, epoch, cycle)) as steps:
            on_gpu = run.device.type == "cuda"
            for step, batch in transfer.move_ahead(steps, run.device) if on_gpu else steps:
                yield self.stream.augmenter(batch, step) if self.stream.augmenter else batch
        self._end_pass(run, epoch, cycle)

    def _steps(self, run: Run, epoch: int, cycle: int) -> Generator[tuple[Step, Any], None, None]:
        start = self._resumed if self._resumed["epoch"] == epoch and not cycle else {}
        key = epoch_key(self.stream.seed, epoch, cycle) if self.stream.training else 0
        # A further cycle within an epoch is one more epoch to the stream, under an unused number.
        reader = self._reader(run, key >> 40 if cycle else epoch, key)
        state = self._first_state(reader.stream.samples, run, start)
        workers, reader.places = state["workers"], state["places"]
        execution = Execution("process", workers, self.settings.prefetch_factor or 2)
        read = processes.read_stream(reader, execution) if workers else iter(reader)
        pin = run.device.type == "cuda" and self.settings.pin_memory is not False
        recent: dict[int, dict[str, Any]] = {}
        if self.stream.training:
            self._recent = {epoch: [*self._recent.get(epoch, ()), recent]}

        def own_batches() -> Iterator[Any]:
            for batch, worker, place in _in_turn(read, state["next_worker"]):
                state["places"] = state["places"] | {worker: place}
                state["next_worker"] = (worker + 1) % max(workers, 1)
                yield transport.from_transport(batch)

        with closing(read):
            batches = own_batches()
            if run.world_size > 1:
                batches = ranks.in_step(batches, self.stream.training, fresh=not start.get("step"))
            for number, batch in enumerate(batches, start.get("step", 0)):
                recent[number + 1] = dict(state)
                recent.pop(number - _FETCHED_AHEAD, None)
                where = np.array([number * run.world_size + run.rank])
                step = Step(where, where, self.stream.split, epoch, key)
                yield step, transfer.pin(batch) if pin else batch

    def _first_state(self, samples: Any, run: Run, start: dict[str, Any]) -> dict[str, Any]:
        """That of a new pass, or `start` if it is from within one. It keeps its workers."""
        shuffled_by = _shuffle_key(samples) if is_datasets_stream(samples) else None
        if start.get("shuffled_by", shuffled_by) != shuffled_by:
            raise DataError(
                "The stream is shuffled differently than when the checkpoint was saved, so "
                "samples would be repeated and lost. Give its shuffle() the same seed in every "
                "run, or resume from the end of an epoch."
            )
        new = {"workers": self._worker_count(samples, run), "places": {}, "next_worker": 0}
        return new | {"shuffled_by": shuffled_by} | start

    def _worker_count(self, samples: Any, run: Run) -> int:
        workers = self.settings.num_workers
        if is_datasets_stream(samples):  # It has been split by rank already.
            cores = min(usable_cores(run.ranks_on_node), _MOST_DEFAULT_WORKERS)
            workers = min(cores if workers is None else workers, samples.num_shards)
        elif workers is None or (workers and self.stream.shard is not False):
            workers = 1  # Each further one would have to read all of the stream, and gain nothing.
        return workers if workers and can_start_workers() else 0

    def _reader(self, run: Run, epoch: int, key: int) -> "_Reader":
        stream = self.stream
        needs_sharding = stream.shard is not False and run.world_size > 1
        if is_datasets_stream(stream.samples):
            own = copy.deepcopy(stream.samples)  # Epoch and state are set on it.
            stream = replace(stream, samples=_share_of(own, run) if needs_sharding else own)
            needs_sharding = False
        if hasattr(stream.samples, "set_epoch"):
            stream.samples.set_epoch(epoch)
        if not needs_sharding:
            return _Reader(stream, derive_key(key, run.rank), key if epoch else 0)
        reader = _Reader(stream, key, key if epoch else 0, run.rank, run.world_size)
        # Taking turns is right only if every rank reads the same samples in the same order.
        if stream.shard is None and ranks.differ(sample_digest(reader.first_sample())):
            raise DataError(
                "The stream begins with another sample on each rank. If it shards itself, set "
                "shard_streams=False. If not, give it one order on all ranks and set "
                "shard_streams=True."
            )
        return reader


def _in_turn(results: Iterator[Any], first_worker: int) -> Iterator[Any]:
    """Begin each round of the workers with the one whose turn it was when the run was saved."""
    held: list[Any] = []
    previous = -1
    for batch, worker, place in results:
        if worker <= previous:
            yield from held
            held = []
        previous = worker
        if worker < first_worker:
            held.append((batch, worker, place))
        else:
            yield batch, worker, place
    yield from held


@dataclass
class _Reader(IterableDataset[Any]):
    """Cuts a stream into batches. With each it gives its worker's number and its `Cursor`.

    Attributes:
        key: Seeds the global generators while the stream's code runs.
        epoch_key: Moves the stream's own generators on to this pass. 0 leaves them as they are.
        stride: Take every nth sample, from `offset` on.
        places: Where each worker is to go on from.
    """

    stream: Stream
    key: int
    epoch_key: int
    offset: int = 0
    stride: int = 1
    places: dict[int, Cursor] = field(default_factory=dict)

    def __iter__(self) -> Generator[tuple[Any, int, Cursor], None, None]:
        info, collate = get_worker_info(), self.stream.collate
        worker, collates_own = info.id if info else 0, OwnGenerators(collate)
        with self._seeded_by_batch() as own:
            for samples, place in self._evened(worker, own):
                if collate is None:
                    batch = transport.default_collate(samples)
                else:
                    seed = derive_key(self.key, worker, self.offset, place[1] + place[2])
                    with collates_own.seeded(seed):
                        batch = collate(samples)
                yield transport.for_transport(batch) if info else batch, worker, place

    def first_sample(self) -> Any:
        with self._seeded_by_batch() as own, own.seeded(derive_key(self.key, 0, 0)):
            return next(iter(self.stream.samples), None)

    @contextmanager
    def _seeded_by_batch(self) -> Iterator[OwnGenerators]:
        """Gives the stream's albumentations, and makes its other generators differ by epoch.

        Those are not seeded for each batch, as a data set's are. A stream may shuffle with one and
        then take its share, so those that agree between ranks or workers must go on agreeing.
        A stream that has `set_epoch` sees to this itself.
        """
        own = OwnGenerators(self.stream.samples)
        generators = [] if hasattr(self.stream.samples, "set_epoch") else own.generators
        own.generators = []
        with user_code.restoring(generators):
            for generator in generators if self.epoch_key else ():
                state = sample_digest(user_code.state_of(generator))
                user_code.reseed(generator, derive_key(self.epoch_key, state))
            yield own

    def _evened(self, worker: int, own: OwnGenerators) -> Iterator[tuple[list[Any], Cursor]]:
        """The samples of each batch. In training, the last ones are dropped or evened out."""
        stream = self.stream
        # Earlier releases saved no third item.
        before: Any = (*self.places.get(worker, (None, 0)), 0)[:3]
        chunks = self._chunks(worker, before, own)
        current = next(chunks, None)
        while current is not None:
            (samples, place), following = current, next(chunks, None)
            if stream.training and stream.drop_last and len(samples) < stream.batch_size:
                return
            if following and len(following[0]) == 1 and stream.training and not stream.drop_last:
                # A batch of one crashes BatchNorm, so it joins this one or takes a sample from it.
                if len(samples) < stream.batch_size:
                    samples, place, following = samples + following[0], following[1], None
                elif len(samples) > 2:
                    following[0].insert(0, samples.pop())
                    place = before[0], before[1] + len(samples) * self.stride, before[2]
            yield samples, place
            before, current = place, following

    def _chunks(
        self, worker: int, start: Cursor, own: OwnGenerators
    ) -> Iterator[tuple[list[Any], Cursor]]:
        stream, (state, skip, earlier) = self.stream.samples, start
        has_buffer = is_datasets_stream(stream) and bool(_generators_in(stream))
        if state is not None:
            stream.load_state_dict(copy.deepcopy(state))
            if has_buffer:
                warnings.warn(
                    "The stream goes on from its own state, so the samples that were in its "
                    "shuffle buffer are left out of this epoch.",
                    stacklevel=1,
                )
        keeps_state = self.stream.training and hasattr(stream, "load_state_dict")
        samples, taken, span = None, 0, self.stream.batch_size * self.stride
        for number in count(earlier // span):
            # Whole spans are read, so that skipped samples draw as they did the first time.
            try:
                with own.seeded(derive_key(self.key, worker, number)):
                    samples = iter(stream) if samples is None else samples
                    ours = enumerate(islice(samples, span), taken)
                    chunk = [s for i, s in ours if i % self.stride == self.offset and i >= skip]
            except Exception as error:
                name = f"{earlier + taken} or a later one of the stream"
                raise user_code.sample_error(name, error) from error
            taken += span
            if chunk and has_buffer and taken <= _MOST_REREAD_SAMPLES:
                yield chunk, (state, taken, earlier)
            elif chunk:
                now = copy.deepcopy(stream.state_dict()) if keeps_state else None
                keeps_state = keeps_state and (taken - span > skip or _is_plain(now))
                yield chunk, (now, 0, earlier + taken) if keeps_state else (state, taken, earlier)
            elif taken > skip:
                return


def _is_plain(state: Any) -> bool:
    """Whether a checkpoint that holds this would still load with `weights_only=True`."""
    try:
        torch.save(state, file := io.BytesIO())
        torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    except (pickle.PickleError, TypeError, AttributeError):
        return False
    return True


# Streams of the `datasets` library.


def is_datasets_stream(stream: Any) -> bool:
    return any(kind.__module__ == "datasets.iterable_dataset" for kind in type(stream).__mro__)


def _shuffle_key(stream: Any) -> int:
    """Stands for the seeds that the stream was shuffled or interleaved with."""
    states = (str(generator.bit_generator.state) for generator in _generators_in(stream))
    return derive_key(*states) >> 1


def _generators_in(stream: Any) -> list[np.random.Generator]:
    def is_part_of_stream(value: Any) -> bool:
        return isinstance(value, list) or type(value).__module__.startswith("datasets.iterable")

    return held_by(stream, lambda value: isinstance(value, np.random.Generator), is_part_of_stream)


def _share_of(stream: Any, run: Run) -> Any:
    """This rank's share. All ranks must call this together.

    A stream that the user has split by node keeps that share. The library has no public way to
    tell, hence `_distributed`.
    """
    import dill
    from datasets.distributed import split_dataset_by_node

    share = stream._distributed
    if ranks.differ(_shuffle_key(stream)):
        # Without a seed each rank has shuffled the shards differently, and shares would overlap.
        stream = dill.loads(ranks.from_rank_zero(dill.dumps(stream) if run.rank == 0 else None))
        stream._distributed = share
    return stream if share else split_dataset_by_node(stream, run.rank, run.world_size)
