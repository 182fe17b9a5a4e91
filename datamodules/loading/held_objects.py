"""Searches what a user's data set or transform holds, for generators and open files."""

import sys
import sysconfig
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from lightning import LightningDataModule, LightningModule, Trainer
from torch.utils.data import Dataset

_MOST_OBJECTS = 50_000
_LONGEST_COLLECTION = 100  # A longer one holds samples, unless it holds data sets.
_LEAVES = (str, bytes, int, float, type(None), np.ndarray, torch.Tensor, ModuleType)
# A data set may point back at these, but their generators are the model's.
_NOT_DATA = (LightningModule, LightningDataModule, Trainer)
_LIBRARY_FOLDERS = tuple(map(sysconfig.get_path, ("stdlib", "purelib", "platlib")))


def held_by(
    owner: Any, is_wanted: Callable[[Any], bool], enters: Callable[[Any], bool] = lambda _: True
) -> list[Any]:
    """The wanted objects within reach of `owner`, each once, the nearest first.

    Attributes, small collections, and the closures and globals of the user's functions are
    searched. No property or other code of the user's is run.

    Args:
        owner: Where the search begins.
        is_wanted: A wanted object is not searched further.
        enters: Whether to search within an object.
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
