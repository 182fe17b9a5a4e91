"""The streams of the `datasets` library, which shard themselves once they are told how."""

import copy
from typing import Any

import numpy as np

from datamodules.loading.hashing import derive_key
from datamodules.loading.held_objects import held_by
from datamodules.loading.streams import ranks


def is_datasets_stream(stream: Any) -> bool:
    return any(kind.__module__ == "datasets.iterable_dataset" for kind in type(stream).__mro__)


def is_shuffled(stream: Any) -> bool:
    return is_datasets_stream(stream) and bool(_generators_in(stream))


def shuffle_key(stream: Any) -> int:
    """Stands for the seeds that the stream was shuffled or interleaved with."""
    states = (str(generator.bit_generator.state) for generator in _generators_in(stream))
    return derive_key(*states) >> 1


def _generators_in(stream: Any) -> list[np.random.Generator]:
    def is_librarys(value: Any) -> bool:
        return isinstance(value, list) or type(value).__module__.startswith("datasets.iterable")

    return held_by(stream, lambda value: isinstance(value, np.random.Generator), is_librarys)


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
