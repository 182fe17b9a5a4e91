"""Running the user's own code for each sample, repeatably and with errors that name the sample."""

import random
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import numpy as np
import torch

from datamodules.common.plain_text import printable
from datamodules.errors import SampleError
from datamodules.loading import global_random
from datamodules.loading.hashing import derive_key
from datamodules.loading.held_objects import held_by
from datamodules.loading.source import Step

_GENERATORS = (np.random.Generator, np.random.RandomState, random.Random, torch.Generator)


class OwnGenerators:
    """The random generators that the user's objects hold, apart from the global ones.

    Attributes:
        pipelines: Those of albumentations, each of which seeds the generators within it.
        generators: All others.
    """

    def __init__(self, *owners: Any) -> None:
        self._owners = owners
        found = held_by(owners, lambda value: _is_pipeline(value) or _is_generator(value))
        self.pipelines = [value for value in found if _is_pipeline(value)]
        self.generators = [value for value in found if not _is_pipeline(value)]

    def __bool__(self) -> bool:
        return bool(self.pipelines or self.generators)

    def __reduce__(self) -> tuple[Any, ...]:
        # A spawned worker imports its own copies of global variables, so it searches again.
        return OwnGenerators, self._owners


def seeded_for(step: Step, own: OwnGenerators) -> AbstractContextManager[None]:
    """Make whatever the user's code draws depend on the step alone."""
    seed = step.seed("user")
    return seeded_with(seed, own.pipelines, own.generators) if own else global_random.seeded(seed)


@contextmanager
def seeded_with(
    seed: int, pipelines: Sequence[Any] = (), generators: Sequence[Any] = ()
) -> Iterator[None]:
    """Seeds these and the global generators for a while."""
    for number, pipeline in enumerate(pipelines):
        pipeline.set_random_seed(derive_key(seed, number) >> 33)
    with global_random.seeded(seed), restoring(generators):
        for number, generator in enumerate(generators):
            reseed(generator, derive_key(seed, "generator", number))
        yield


@contextmanager
def restoring(generators: Sequence[Any]) -> Iterator[None]:
    """Puts the generators back afterwards, since the user's training loop may share them."""
    states = [state_of(generator) for generator in generators]
    try:
        yield
    finally:
        for generator, state in zip(generators, states, strict=True):
            if isinstance(generator, np.random.Generator):
                generator.bit_generator.state = state
            elif isinstance(generator, random.Random):
                generator.setstate(state)
            else:
                generator.set_state(state)


def state_of(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if isinstance(generator, np.random.RandomState):
        return generator.get_state(legacy=False)
    return generator.getstate() if isinstance(generator, random.Random) else generator.get_state()


def reseed(generator: Any, seed: int) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)(seed).state
    elif isinstance(generator, torch.Generator):
        generator.manual_seed(seed)
    else:
        generator.seed(seed >> 32)


def sample_error(name: str, error: Exception) -> SampleError:
    return SampleError(
        printable(f"Sample {name} failed with {type(error).__name__}: {error}", "\n")
    )


def _is_pipeline(value: Any) -> bool:
    return callable(getattr(type(value), "set_random_seed", None))


def _is_generator(value: Any) -> bool:
    """The global generators are seeded anyway, and `SystemRandom` cannot be."""
    kind = type(value)
    if not issubclass(kind, _GENERATORS) or issubclass(kind, random.SystemRandom):
        return False
    shared = (random.seed.__self__, np.random.rand.__self__, torch.default_generator)  # type: ignore[attr-defined]
    return not any(value is generator for generator in shared)
