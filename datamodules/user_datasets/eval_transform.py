"""Keeps training's augmentation out of evaluation: finds it, and puts another transform there."""

import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from operator import is_not
from typing import Any

from torch.utils.data import ConcatDataset, Dataset, TensorDataset

from datamodules.errors import DataError
from datamodules.loading import global_random
from datamodules.loading.processes import call_in_worker
from datamodules.loading.rows import Rows
from datamodules.loading.user_code import OwnGenerators, sample_digest
from datamodules.sources.hub import is_instance
from datamodules.user_datasets.stored import unwrapped

SAME = "same"

_TRANSFORM_NAMES = (
    *("transform", "transforms", "image_transform", "img_transform", "tf", "tfm", "tfms"),
    *("aug", "augs", "augment", "augmentation", "augmentations"),
)
_TRIED_ROWS = 8
_TRIED_SEEDS = 9


def with_transform(dataset: Any, transform: Callable) -> Any:
    """A shallow copy with `transform` in place of its own, or `dataset` itself if it has none."""
    if is_instance(dataset, "datasets", "Dataset"):
        shown = dataset.format["columns"] if dataset.format["type"] == "custom" else None
        return dataset.with_transform(transform, shown, dataset.format["output_all_columns"])
    attributes = getattr(dataset, "__dict__", {})
    names = [name for name in attributes if name.lstrip("_") in _TRANSFORM_NAMES]
    # torchvision's data sets hold `transform` a second time, joined with `target_transform`.
    in_use = [n for n in names if callable(attributes[n]) and not _is_joined(attributes[n])]
    unset = sorted(name for name in names if attributes[name] is None)
    inner = {name: value for name, value in attributes.items() if _is_dataset(value)}
    if len(in_use) > 1:
        raise DataError(
            f"eval_transform could take the place of {in_use[0]!r} or {in_use[1]!r} in "
            f"{type(dataset).__name__}. Leave it out, and give val with its own transforms."
        )
    changes: dict[str, Any]
    if isinstance(dataset, ConcatDataset) and not in_use:
        parts = [with_transform(part, transform) for part in dataset.datasets]
        changes = {"datasets": parts} if any(map(is_not, parts, dataset.datasets)) else {}
    elif in_use or (unset and not inner):
        changes = {(in_use or unset)[0]: transform}
    else:
        twins = {name: with_transform(value, transform) for name, value in inner.items()}
        changes = {name: twin for name, twin in twins.items() if twin is not inner[name]}
    if "transform" in changes and is_instance(dataset, "torchvision.datasets", "VisionDataset"):
        from torchvision.datasets.vision import StandardTransform

        changes["transforms"] = StandardTransform(transform, attributes.get("target_transform"))
    return _copy_with(dataset, changes) if changes else dataset


def refuse_random_validation(
    train: Any, rows: Rows, transform: Callable | None, in_worker: bool
) -> None:
    """Raises if held-out rows would be augmented, by anything other than `transform`."""
    if not any(map(_runs_user_code, unwrapped(train))):
        return
    tried = train if transform is None else with_transform(train, partial(_repeatably, transform))
    search = partial(_first_random_row, tried, rows.spread(_TRIED_ROWS))
    if (row := call_in_worker(search) if in_worker else search()) is None:
        return
    remedy = (
        "Pass eval_transform=, which takes the place of its transform in evaluation"
        if transform is None
        else "eval_transform does not remove that, so the randomness lies outside its transform"
    )
    raise DataError(
        f"Sample train/{row} is different each time it is read, so the validation split that is "
        f"held out from train would be augmented. {remedy}. You can also give a val of your own, "
        f"or val_split=0. If validation is meant to be random too, pass eval_transform={SAME!r}."
    )


def _first_random_row(dataset: Any, rows: list[int]) -> int | None:
    own = OwnGenerators(dataset)

    def read(row: int, seed: int) -> tuple[int, bool]:
        with own.seeded(seed):
            return sample_digest(dataset[row]), global_random.have_drawn(seed)

    # A sample that fails is reported by the real loader, and one may not be comparable.
    with suppress(Exception):
        for row in rows:
            first, has_drawn = read(row, 0)
            # A rare augmentation shows only after several tries, but it draws every time.
            seeds = range(1, _TRIED_SEEDS if has_drawn or own else 2)
            if any(read(row, seed)[0] != first for seed in seeds):
                return row
    return None


def _repeatably(transform: Callable, /, *arguments: Any, **keywords: Any) -> Any:
    """Always draws the same numbers, so that other randomness stands out."""
    states = global_random.capture()
    try:
        with OwnGenerators(transform).seeded(0):
            return transform(*arguments, **keywords)
    finally:
        global_random.restore(states)


def _runs_user_code(dataset: Any) -> bool:
    if is_instance(dataset, "datasets", "Dataset"):
        return dataset.format["type"] == "custom"
    is_array = type(dataset).__module__ in ("builtins", "numpy", "torch")
    return not is_array and type(dataset) is not TensorDataset


def _is_dataset(value: Any) -> bool:
    return isinstance(value, Dataset) or is_instance(value, "datasets", "Dataset")


def _is_joined(value: Any) -> bool:
    return is_instance(value, "torchvision.datasets.vision", "StandardTransform")


def _copy_with(dataset: Any, changes: dict[str, Any]) -> Any:
    """`copy.copy` would recurse without end in a wrapper that hands on unknown attributes."""
    twin = object.__new__(type(dataset))
    vars(twin).update(vars(dataset) | changes)
    if hasattr(type(dataset), "__del__"):  # The twin's end must not close the original's files.
        weakref.finalize(dataset, id, twin)
    return twin
