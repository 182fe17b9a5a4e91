"""One rank's batches from a stream, and what is special about those of the `datasets` library."""

import copy
import io
import pickle
import warnings
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import count, islice
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import IterableDataset, get_worker_info

from datamodules.loading import transport, user_code
from datamodules.loading.dataset_source import Collate
from datamodules.loading.hashing import derive_key
from datamodules.loading.streams import ranks
from datamodules.loading.user_code import held_by, sample_digest

# How to go on after a batch: load this state of the stream, if any, and skip so many samples.
Cursor = tuple[Any, int]

# The state of a `datasets` stream lacks its shuffle buffer. Reading from the start loses nothing,
# so that is how a worker resumes until it would take too long.
_MOST_REREAD_SAMPLES = 50_000


class StreamBatch(NamedTuple):
    batch: Any
    worker: int
    place: Cursor


@dataclass
class StreamReader(IterableDataset[StreamBatch]):
    """Cuts a stream into batches, and notes with each where the stream stood.

    Attributes:
        key: Seeds the global generators while the stream's code runs.
        epoch_key: Moves the stream's own generators on to this pass. 0 leaves them as they are.
        stride: Take every nth sample, from `offset` on.
        places: Where each worker is to go on from.
    """

    stream: Any
    batch_size: int
    collate: Collate
    key: int
    training: bool
    drop_last: bool = False
    epoch_key: int = 0
    offset: int = 0
    stride: int = 1
    places: dict[int, Cursor] = field(default_factory=dict)

    def __iter__(self) -> Generator[StreamBatch, None, None]:
        with self._own_generators() as pipelines:
            yield from self._batches(pipelines)

    def first_sample(self) -> Any:
        key = derive_key(self.key, 0, 0)
        with self._own_generators() as pipelines, user_code.seeded_with(key, pipelines):
            return next(iter(self.stream), None)

    @contextmanager
    def _own_generators(self) -> Iterator[list[Any]]:
        """Makes the stream's own generators differ by epoch, and gives its albumentations.

        They are not seeded for each batch, as a data set's are. A stream may shuffle with one and
        then take its share, so those that agree between ranks or workers must go on agreeing.
        A stream that has `set_epoch` sees to this itself.
        """
        own = user_code.OwnGenerators(self.stream)
        generators = [] if hasattr(self.stream, "set_epoch") else own.generators
        with user_code.restoring(generators):
            for generator in generators if self.epoch_key else ():
                state = sample_digest(user_code.state_of(generator))
                user_code.reseed(generator, derive_key(self.epoch_key, state))
            yield own.pipelines

    def _batches(self, pipelines: list[Any]) -> Iterator[StreamBatch]:
        info = get_worker_info()
        worker = info.id if info else 0
        chunks = self._chunks(worker, pipelines)
        before = self.places.get(worker, (None, 0))
        current = next(chunks, None)
        while current is not None:
            following = next(chunks, None)
            samples, place = current
            if self.training and self.drop_last and len(samples) < self.batch_size:
                return
            if following and len(following[0]) == 1 and self.training and not self.drop_last:
                # A batch of one crashes BatchNorm, so it joins this one or takes a sample from it.
                if len(samples) < self.batch_size:
                    samples, place, following = samples + following[0], following[1], None
                elif len(samples) > 2:
                    following[0].insert(0, samples.pop())
                    place = before[0], before[1] + len(samples) * self.stride
            batch = self.collate(samples)
            yield StreamBatch(transport.for_transport(batch) if info else batch, worker, place)
            before, current = place, following

    def _chunks(self, worker: int, pipelines: list[Any]) -> Iterator[tuple[list[Any], Cursor]]:
        state, skip = self.places.get(worker, (None, 0))
        has_buffer = is_shuffled(self.stream)
        if state is not None:
            self.stream.load_state_dict(copy.deepcopy(state))
            if has_buffer:
                warnings.warn(
                    "The stream goes on from its own state, so the samples that were in its "
                    "shuffle buffer are left out of this epoch.",
                    stacklevel=1,
                )
        keeps_state = self.training and hasattr(self.stream, "load_state_dict")
        samples, taken, span = None, 0, self.batch_size * self.stride
        key = derive_key(self.key, repr(state)) if state is not None else self.key
        for number in count():
            # Whole spans are read, so that skipped samples draw as they did the first time.
            try:
                with user_code.seeded_with(derive_key(key, worker, number), pipelines):
                    samples = samples or iter(self.stream)
                    ours = enumerate(islice(samples, span), taken)
                    chunk = [s for i, s in ours if i % self.stride == self.offset and i >= skip]
            except Exception as error:
                raise user_code.sample_error(
                    f"{taken} or a later one of the stream", error
                ) from error
            taken += span
            if chunk and has_buffer and taken <= _MOST_REREAD_SAMPLES:
                yield chunk, (state, taken)
            elif chunk:
                now = copy.deepcopy(self.stream.state_dict()) if keeps_state else None
                keeps_state = keeps_state and (taken - span > skip or _is_plain(now))
                yield chunk, (now, 0) if keeps_state else (state, taken)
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


def is_datasets_stream(stream: Any) -> bool:
    return any(kind.__module__ == "datasets.iterable_dataset" for kind in type(stream).__mro__)


def is_shuffled(stream: Any) -> bool:
    return is_datasets_stream(stream) and bool(_generators_in(stream))


def shuffle_key(stream: Any) -> int:
    """Stands for the seeds that the stream was shuffled or interleaved with."""
    states = (str(generator.bit_generator.state) for generator in _generators_in(stream))
    return derive_key(*states) >> 1


def _generators_in(stream: Any) -> list[np.random.Generator]:
    def is_part_of_stream(value: Any) -> bool:
        return isinstance(value, list) or type(value).__module__.startswith("datasets.iterable")

    return held_by(stream, lambda value: isinstance(value, np.random.Generator), is_part_of_stream)


def share_of(stream: Any, rank: int, world_size: int) -> Any:
    """A copy of the stream that gives one rank's share. All ranks must call this together.

    A stream that the user has split by node keeps that share. The library has no public way to
    tell, hence `_distributed`.
    """
    import dill
    from datasets.distributed import split_dataset_by_node

    own = copy.deepcopy(stream)  # Epoch and state are set on it.
    if world_size == 1:
        return own
    if len(set(ranks.from_all_ranks(shuffle_key(stream)))) > 1:
        # Without a seed each rank has shuffled the shards differently, and shares would overlap.
        own = dill.loads(ranks.from_rank_zero(dill.dumps(stream) if rank == 0 else None))
        own._distributed = stream._distributed
    return own if own._distributed else split_dataset_by_node(own, rank, world_size)
