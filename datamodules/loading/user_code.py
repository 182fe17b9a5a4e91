"""Runs the user's own code repeatably: finds the generators that it holds, and seeds them."""

import io
import pickle
import random
import sys
import sysconfig
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import partial
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
import xxhash
from lightning import LightningDataModule, LightningModule, Trainer
from torch.utils.data import Dataset

from datamodules.common.plain_text import printable
from datamodules.errors import SampleError
from datamodules.loading import global_random
from datamodules.loading.hashing import derive_key
from datamodules.loading.source import Step

_GENERATORS = (np.random.Generator, np.random.RandomState, random.Random, torch.Generator)
_MOST_OBJECTS = 50_000
_LONGEST_COLLECTION = 100  # A longer one holds samples, unless it holds data sets.
_LEAVES = (str, bytes, int, float, type(None), np.ndarray, torch.Tensor, ModuleType)
# A data set may point back at these, but their generators are the model's.
_NOT_DATA = (LightningModule, LightningDataModule, Trainer)
_LIBRARY_FOLDERS = tuple(map(sysconfig.get_path, ("stdlib", "purelib", "platlib")))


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

    @contextmanager
    def seeded(self, seed: int) -> Iterator[None]:
        """Seeds these and the global generators for a while."""
        for number, pipeline in enumerate(self.pipelines):
            pipeline.set_random_seed(derive_key(seed, number) >> 33)
        with global_random.seeded(seed), restoring(self.generators):
            for number, generator in enumerate(self.generators):
                reseed(generator, derive_key(seed, "generator", number))
            yield


def seeded_for(step: Step, own: OwnGenerators) -> AbstractContextManager[None]:
    """Make whatever the user's code draws depend on the step alone."""
    return (own.seeded if own else global_random.seeded)(step.seed("user"))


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


def held_by(
    owner: Any, is_wanted: Callable[[Any], bool], enters: Callable[[Any], bool] = lambda _: True
) -> list[Any]:
    """The wanted objects within reach of `owner`, each once, the nearest first.

    Attributes, small collections, and the closures and globals of the user's functions are
    searched, if `enters` allows it. A wanted object is not searched further, and no property or
    other code of the user's is run.
    """
    found, seen, waiting = [], {id(owner): owner}, deque([owner])
    while waiting:
        value = waiting.popleft()
        if is_wanted(value):
            found.append(value)
        elif len(seen) < _MOST_OBJECTS and enters(value):
            for part in _parts(value):
                if id(part) not in seen and not issubclass(type(part), (*_LEAVES, *_NOT_DATA)):
                    seen[id(part)] = part
                    waiting.append(part)
    return found


def _parts(value: Any) -> Iterable[Any]:
    kind = type(value)
    if issubclass(kind, dict | list | tuple):
        items = dict.values(value) if issubclass(kind, dict) else value
        is_short = len(items) <= _LONGEST_COLLECTION
        return items if is_short or isinstance(next(iter(items)), Dataset) else ()
    if kind is partial:
        return value.func, value.args, value.keywords
    if kind is MethodType:
        return value.__self__, value.__func__
    if kind is FunctionType:
        return _used_by(value) if _is_users(value) else ()
    if issubclass(kind, type):
        return (*vars(value).values(), *value.__bases__) if _is_users(value) else ()
    try:
        return *object.__getattribute__(value, "__dict__").values(), kind
    except AttributeError:
        return (kind,)


def _is_users(definition: Any) -> bool:
    """Whether a class or function is from a script, a notebook or a project, and no library."""
    module = str(definition.__module__)
    path = getattr(sys.modules.get(module), "__file__", None) or ""
    return module not in sys.builtin_module_names and not path.startswith(_LIBRARY_FOLDERS)


def _used_by(function: FunctionType) -> Iterator[Any]:
    yield function.__defaults__
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # The variable has no value yet.
            yield cell.cell_contents
    for name in _names_in(function.__code__):
        yield function.__globals__.get(name)


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)


class _ContentPickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return NotImplemented
        # A tensor's own pickle holds its address in memory.
        flat = value.detach().cpu().to_dense().reshape(-1).contiguous()
        return tuple, ((tuple(value.shape), flat.view(torch.uint8).numpy().tobytes()),)


def sample_digest(sample: Any) -> int:
    """A number that is the same for equal samples, also in another process."""
    pickler = _ContentPickler(pickled := io.BytesIO())
    pickler.fast = True  # Without it, the bytes would show which equal parts are one object.
    pickler.dump(sample)
    return xxhash.xxh3_64_intdigest(pickled.getbuffer()) >> 1
