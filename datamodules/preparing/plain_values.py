"""A DataModule's arguments as plain values, for checkpoints and for saying what changed."""

import os
from collections.abc import Mapping
from dataclasses import is_dataclass
from numbers import Integral, Real
from typing import Any

from datamodules.common.access import split_secrets
from datamodules.preparing.credentials import OPTIONS

_LONGEST_LIST = 100
_DEEPEST = 2  # Anything deeper is data rather than a setting.
_NOT_PLAIN = object()
_PACKAGES_WITH_STABLE_REPRS = ("augment", "albumentations", "torchvision")


def plain_arguments(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments that are small and load with `weights_only=True`, without credentials."""
    plain = {name: _plain(value) for name, value in arguments.items() if name != OPTIONS}
    return {name: value for name, value in plain.items() if value is not _NOT_PLAIN}


def describe(value: Any) -> str:
    """Text that is the same in every run for the same setting."""
    plain = _plain(value)
    if plain is not _NOT_PLAIN:
        return repr(plain)
    if isinstance(value, list | tuple) and len(value) <= _LONGEST_LIST:
        return f"[{', '.join(map(_describe_item, value))}]"
    if type(value).__module__.partition(".")[0] in _PACKAGES_WITH_STABLE_REPRS:
        text = " ".join(repr(value).split())
        if " at 0x" not in text:
            return text
    return getattr(value, "__name__", type(value).__name__)


def _describe_item(item: Any) -> str:
    """In a list, a dict or one of our dataclasses is a group of settings."""
    if is_dataclass(item) and type(item).__module__.startswith("datamodules."):
        item = vars(item)
    if not isinstance(item, dict) or _plain(item) is not _NOT_PLAIN:
        return describe(item)
    return "{" + ", ".join(f"{key!r}: {describe(value)}" for key, value in item.items()) + "}"


def _plain(value: Any, depth: int = _DEEPEST) -> Any:
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, str | os.PathLike):
        return split_secrets(str.__str__(os.fsdecode(value)))[0]
    if isinstance(value, Real):
        return int(value) if isinstance(value, Integral) else float(value)
    if depth and isinstance(value, list | tuple) and len(value) <= _LONGEST_LIST:
        items = [_plain(item, depth - 1) for item in value]
        is_table = any(isinstance(item, dict) for item in items)
        return _NOT_PLAIN if is_table or any(item is _NOT_PLAIN for item in items) else items
    if depth and isinstance(value, dict) and len(value) <= _LONGEST_LIST:
        keys, values = _plain(list(value), 1), _plain(list(value.values()), depth)
        if _NOT_PLAIN not in (keys, values):
            return dict(zip(keys, values, strict=True))
    return _NOT_PLAIN
