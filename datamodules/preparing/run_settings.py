"""The settings of a run as plain values: for checkpoints, and for saying what has changed."""

import os
from collections.abc import Mapping
from dataclasses import is_dataclass
from numbers import Integral, Real
from typing import Any

from lightning.pytorch.utilities import rank_zero_warn

from datamodules.common.access import split_secrets
from datamodules.common.plain_text import printable
from datamodules.errors import DataError
from datamodules.loading.rest_of_epoch import StepShape
from datamodules.preparing.credentials import OPTIONS
from datamodules.preparing.kind import Prepared
from datamodules.preparing.restored import TRAINING_DATA
from datamodules.preparing.split_record import NEW_RUN

SHUFFLE = "the shuffle, which depends on whether cache_dir is a URL,"
RANKS, ACCUMULATION = "the number of ranks", "accumulate_grad_batches"

_STEP_SHAPE = (RANKS, "batch_size", ACCUMULATION)
_LONGEST_LIST = 100
_DEEPEST = 2  # Anything deeper is data rather than a setting.
_NOT_PLAIN = object()
_PACKAGES_WITH_STABLE_REPRS = ("augment", "albumentations", "torchvision")


def plain_arguments(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments that are small and load with `weights_only=True`, without credentials."""
    plain = {name: _plain(value) for name, value in arguments.items() if name != OPTIONS}
    return {name: value for name, value in plain.items() if value is not _NOT_PLAIN}


def setting(value: Any) -> Any:
    """An argument's plain value or, if it has none, text that describes it."""
    plain = _plain(value)
    return describe(value) if plain is _NOT_PLAIN else plain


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


def check_resume(
    prepared: Prepared, current: Mapping[str, Any], mid_epoch: bool
) -> tuple[StepShape, StepShape] | None:
    """Say what keeps a resumed run from seeing the samples of an unbroken one.

    Returns:
        The old and the new shape of a step, if an epoch is to be finished in another shape.
    """
    usual = {SHUFFLE: "of all samples"}
    saved, current = {**usual, **prepared.restored.settings}, {**usual, **current}
    shapes, remedy = None, "Undo the change"
    then, now = _step_shape(saved), _step_shape(current)
    if then and now and then != now:
        if then.samples != now.samples:
            remedy = f"Keep ranks x batch_size x accumulation at {then.samples} (it is now {now})"
        elif mid_epoch:
            shapes, saved = (then, now), {k: v for k, v in saved.items() if k not in _STEP_SHAPE}
    # Settings that only one side has come from another release, and do not count.
    changes = "; ".join(
        f"{name} was {saved[name]} and is now {value}"
        for name, value in current.items()
        if str(saved.get(name, value)) != str(value)
    )
    if prepared.may_leak or prepared.differs_from_unrecorded_split:
        raise DataError(
            f"This run cannot go on: {TRAINING_DATA} was {saved.get(TRAINING_DATA)} and is now "
            f"{current.get(TRAINING_DATA)}, and the checkpoint cannot tell which of these samples "
            f"it was trained on. Give it the data and arguments of its run. {NEW_RUN}"
        )
    if changes and mid_epoch:
        raise DataError(
            f"This checkpoint is from the middle of an epoch, and {changes}. The epoch cannot be "
            f"finished like that. {remedy}, or resume from the end of an epoch. {NEW_RUN}"
        )
    if changes:
        rank_zero_warn(printable(f"Batches will differ from an unbroken run's: {changes}."))
    return shapes


def _step_shape(settings: Mapping[str, Any]) -> StepShape | None:
    numbers: list[Any] = [settings.get(name) for name in _STEP_SHAPE]
    return StepShape(*numbers) if all(isinstance(number, int) for number in numbers) else None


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
