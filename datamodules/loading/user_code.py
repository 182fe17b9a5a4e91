"""Running the user's own code for each sample, repeatably and with errors that name the sample."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from torch.utils.data import Dataset

from datamodules.common.plain_text import printable
from datamodules.errors import SampleError
from datamodules.loading import global_random
from datamodules.loading.hashing import derive_key
from datamodules.loading.source import Step

_MOST_SEARCHED_ITEMS = 100
_SEARCH_DEPTH = 5


def pipelines_in(owner: Any, depth: int = _SEARCH_DEPTH) -> list[Any]:
    """The albumentations pipelines in a data set or transform. Each has its own generators."""
    if callable(getattr(type(owner), "set_random_seed", None)):
        return [owner]
    held = owner
    if depth == _SEARCH_DEPTH or isinstance(owner, Dataset) or callable(owner):
        held = getattr(owner, "__dict__", owner)
    if not depth or not isinstance(held, dict | list | tuple) or len(held) > _MOST_SEARCHED_ITEMS:
        return []
    values = held.values() if isinstance(held, dict) else held
    return [pipeline for value in values for pipeline in pipelines_in(value, depth - 1)]


def seeded_for(step: Step, pipelines: Sequence[Any]) -> AbstractContextManager[None]:
    """Make whatever the user's code draws depend on the step alone."""
    return seeded_with(step.seed("user"), pipelines)


@contextmanager
def seeded_with(seed: int, pipelines: Sequence[Any]) -> Iterator[None]:
    for number, pipeline in enumerate(pipelines):
        pipeline.set_random_seed(derive_key(seed, number) >> 33)
    with global_random.seeded(seed):
        yield


def sample_error(name: str, error: Exception) -> SampleError:
    return SampleError(
        printable(f"Sample {name} failed with {type(error).__name__}: {error}", "\n")
    )
