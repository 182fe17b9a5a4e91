"""Writes what a listing found as JSON and flat arrays, and reads it back.

A cache may be somebody else's, so this is no pickle: reading it calls no function that it names.
It makes only objects of this package's own classes, and only by setting their attributes.
"""

import importlib.util
import json
import math
from collections.abc import Callable, Sequence
from dataclasses import fields, is_dataclass
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
from numpy.lib import format as npy

from datamodules.cache.listings import Form
from datamodules.errors import DataError, MissingFileError
from datamodules.sources.files import File

_LONG_LIST = 100
_JSON_TYPES = {type(None), bool, int, float, str}
_COMMON_FORMS = (
    Form(File, lambda file: [file.path], File),
    Form(Path, lambda path: [str(path)], Path),
    Form(DataError, lambda error: [str(error)], DataError),
    Form(np.dtype, lambda dtype: [npy.dtype_to_descr(dtype)], npy.descr_to_dtype),
    Form(bytes, lambda text: [np.frombuffer(text, np.uint8)], np.ndarray.tobytes),
)
_CONTAINERS: dict[str, Callable[[Any], Any]] = {
    "list": list,
    "tuple": tuple,
    "set": set,
    "frozenset": frozenset,
    "dict": dict,
}


class NotStorable(Exception):
    """A value that cannot be written, or was written for other classes than today's."""


def needs_the_source(*arguments: Any, **options: Any) -> NoReturn:
    """Takes the place of each function in a stored value, since those read the source."""
    raise MissingFileError("The data's own files are needed, but they are not there.")


def pack(value: Any, forms: Sequence[Form]) -> tuple[bytes, bytearray]:
    """The JSON text, and the bytes of the arrays. Equal values give equal bytes."""
    arrays = bytearray()
    every_form = [*forms, *_COMMON_FORMS]

    def each(values: Any) -> list[Any]:
        is_plain = _JSON_TYPES.issuperset(map(type, values))
        return list(values) if is_plain else list(map(packed, values))

    def packed(value: Any) -> Any:
        kind = type(value)
        if kind in _JSON_TYPES:
            return value
        if kind is list and len(value) > _LONG_LIST and {str, type(None)} >= set(map(type, value)):
            # Millions of rows may share a few labels.
            places = {text: place for place, text in enumerate(dict.fromkeys(value))}
            codes = np.fromiter(map(places.get, value), np.min_scalar_type(len(places)))
            return ["coded", packed(codes), *places]
        if kind.__name__ in _CONTAINERS:
            items = each(value.items() if kind is dict else value)
            return [
                kind.__name__,
                *(sorted(items, key=repr) if kind in (set, frozenset) else items),
            ]
        if isinstance(value, np.generic):
            return packed(value.item())
        if isinstance(value, np.ndarray) and not value.dtype.hasobject:
            start = len(arrays)
            arrays.extend(value.tobytes())
            return ["array", start, packed(value.dtype), *value.shape]
        for form in every_form:
            if isinstance(value, form.of):
                return ["form", form.of.__name__, *each(form.pack(value))]
        if kind.__module__.startswith("datamodules.") and not _is_lazy_list(value):
            return ["object", kind.__module__, kind.__name__, packed(_attributes(value))]
        if isinstance(value, Sequence):
            return packed(list(value))
        if callable(value):
            return ["function"]
        raise NotStorable(f"it holds a {kind.__name__}")

    return json.dumps(packed(value), separators=(",", ":")).encode(), arrays


def unpack(text: bytes, arrays: np.ndarray, forms: Sequence[Form]) -> Any:
    """The value that `pack` was given. `arrays` are uint8."""
    by_name = {form.of.__name__: form for form in (*_COMMON_FORMS, *forms)}

    def unpacked(value: Any) -> Any:
        if type(value) is not list:
            return value
        tag, *parts = (unpacked(part) for part in value)
        if tag in _CONTAINERS:
            return _CONTAINERS[tag](parts)
        if tag == "coded":
            codes, *texts = parts
            return [texts[code] for code in codes.tolist()]
        if tag == "array":
            start, dtype, *shape = parts
            return np.frombuffer(arrays, dtype, math.prod(shape), start).reshape(shape).copy()
        if tag == "form":
            return by_name[parts[0]].unpack(*parts[1:])
        return _object(*parts) if tag == "object" else needs_the_source

    return unpacked(json.loads(text))


def _is_lazy_list(value: Any) -> bool:
    return isinstance(value, Sequence) and not isinstance(value, tuple)


def _attributes(value: Any) -> dict[str, Any]:
    if isinstance(value, tuple):
        return value._asdict()  # type: ignore[attr-defined]
    if is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in fields(value)}
    return vars(value)


def _object(module: str, name: str, attributes: dict[str, Any]) -> Any:
    is_ours = module.startswith("datamodules.") and importlib.util.find_spec(module)
    kind: Any = getattr(importlib.import_module(module), name, None) if is_ours else None
    if not isinstance(kind, type) or kind.__module__ != module:
        raise NotStorable(f"there is no {name} in {module}")
    names = [field.name for field in fields(kind)] if is_dataclass(kind) else list(attributes)
    if list(getattr(kind, "_fields", names)) != list(attributes):
        raise NotStorable(f"{name} has other fields now")
    if issubclass(kind, tuple):
        return tuple.__new__(kind, attributes.values())
    made = object.__new__(kind)
    vars(made).update(attributes)
    return made
