"""One rank's batches from a stream, read inline or by `DataLoader` workers."""

import copy
import io
import pickle
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import count, islice
from typing import Any, NamedTuple

import torch
from torch.utils.data import IterableDataset, get_worker_info

from datamodules.loading import transport, user_code
from datamodules.loading.dataset_source import Collate
from datamodules.loading.hashing import derive_key

# How to go on after a batch: load this state of the stream, if any, and skip so many samples.
Place = tuple[Any, int]


class Piece(NamedTuple):
    batch: Any
    worker: int
    place: Place


def is_datasets_stream(stream: Any) -> bool:
    return any(kind.__module__ == "datasets.iterable_dataset" for kind in type(stream).__mro__)


def sharded(stream: Any, rank: int, world_size: int) -> Any:
    """A `datasets` stream's share for one rank, unless the user has split it already."""
    from datasets.distributed import split_dataset_by_node

    own = copy.deepcopy(stream)  # Epoch and state are set on it.
    return (
        own if world_size == 1 or own._distributed else split_dataset_by_node(own, rank, world_size)
    )


@dataclass
class StreamReader(IterableDataset[Piece]):
    """Cuts a stream into batches, and notes with each where the stream stood.

    Attributes:
        key: Seeds the global generators while the stream's code runs.
        stride: Take every so-manyth sample, from `offset` on.
        places: Where each worker is to go on from.
    """

    stream: Any
    batch_size: int
    collate: Collate
    key: int
    training: bool
    drop_last: bool = False
    offset: int = 0
    stride: int = 1
    places: dict[int, Place] = field(default_factory=dict)

    def __iter__(self) -> Iterator[Piece]:
        info = get_worker_info()
        worker = info.id if info else 0
        chunks = self._chunks(worker)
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
            yield Piece(transport.for_transport(batch) if info else batch, worker, place)
            before, current = place, following

    def first_sample(self) -> Any:
        with user_code.seeded_with(derive_key(self.key, 0, 0), user_code.pipelines_in(self.stream)):
            return next(iter(self.stream), None)

    def _chunks(self, worker: int) -> Iterator[tuple[list[Any], Place]]:
        state, skip = self.places.get(worker, (None, 0))
        if state is not None:
            self.stream.load_state_dict(copy.deepcopy(state))
        pipelines = user_code.pipelines_in(self.stream)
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
            if chunk:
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
