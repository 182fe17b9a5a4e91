"""A DataModule's arguments as plain values, for checkpoints and for saying what changed."""

import difflib
import inspect
import os
from collections.abc import Iterable, Iterator, Mapping
from numbers import Integral, Real
from typing import Any

from lightning.pytorch.utilities import rank_zero_warn

from datamodules.common.plain_text import printable
from datamodules.errors import DataError, UnknownArgumentError

_LONGEST_LIST = 100
_DEEPEST = 2  # Anything deeper is data rather than a setting.
_NOT_PLAIN = object()


def constructor_arguments(instance: object) -> dict[str, Any]:
    """The named arguments of every `__init__` of `instance` that is under way."""
    return {name: value for named, _ in _constructors(instance) for name, value in named.items()}


def outermost_arguments(instance: object) -> dict[str, Any]:
    """The arguments of the `__init__` that its caller called, `**options` included."""
    *_, (named, options) = _constructors(instance)
    return named | options


def _constructors(instance: object) -> Iterator[tuple[dict[str, Any], dict[str, Any]]]:
    """The named and the further arguments of each `__init__`, from the innermost outwards."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_code.co_name != "__init__":
            continue
        names, _, options, values = inspect.getargvalues(frame)
        if names and values.get(names[0]) is instance:
            named = {name: values[name] for name in names[1:] if name in values}
            yield named, values.get(options or "", {})


def refuse_unknown(owner: str, unknown: Iterable[str], known: Iterable[str]) -> None:
    for name in unknown:
        close = difflib.get_close_matches(name, list(known), n=1)
        advice = f"Did you mean {close[0]}?" if close else f"It takes {', '.join(sorted(known))}."
        raise UnknownArgumentError(f"{owner} has no argument {name!r}. {advice}")


def plain_arguments(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Those that are small and load with `weights_only=True`, with paths as text."""
    plain = {name: _plain(value) for name, value in arguments.items()}
    return {name: value for name, value in plain.items() if value is not _NOT_PLAIN}


def describe(value: Any) -> str:
    """Text that is the same in every run for the same setting."""
    plain = _plain(value)
    if plain is not _NOT_PLAIN:
        return repr(plain)
    if isinstance(value, list | tuple) and len(value) <= _LONGEST_LIST:
        return f"[{', '.join(map(describe, value))}]"
    stable = type(value).__module__.partition(".")[0] in (
        "augment",
        "albumentations",
        "torchvision",
    )
    text = " ".join(repr(value).split()) if stable else ""
    return (
        text if text and " at 0x" not in text else getattr(value, "__name__", type(value).__name__)
    )


def refuse_changes(saved: Mapping[str, str], current: Mapping[str, str], mid_epoch: bool) -> None:
    """Say what keeps a resumed run from seeing the batches of an unbroken one."""
    # Settings that only one side has come from another release, and do not count.
    changes = "; ".join(
        f"{name} was {saved[name]} and is now {value}"
        for name, value in current.items()
        if saved.get(name, value) != value
    )
    if changes and mid_epoch:
        raise DataError(
            f"This checkpoint is from the middle of an epoch, and {changes}. The epoch cannot be "
            "finished like that. Undo the change, resume from the end of an epoch, or load only "
            "the weights with load_from_checkpoint."
        )
    if changes:
        rank_zero_warn(printable(f"Batches will differ from an unbroken run's: {changes}."))


def _plain(value: Any, depth: int = _DEEPEST) -> Any:
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, str | os.PathLike):
        return str.__str__(os.fsdecode(value))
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
