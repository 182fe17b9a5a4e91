"""Keeps training's augmentation out of evaluation: finds it, and puts another transform there."""

import weakref
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import replace
from typing import Any

import numpy as np
from torch.utils.data import ConcatDataset, Dataset, TensorDataset

from datamodules.errors import DataError
from datamodules.loading import global_random, user_code
from datamodules.loading.loader import Loader
from datamodules.loading.order import EveryRow
from datamodules.loading.plan import Plan
from datamodules.loading.rows import Rows
from datamodules.loading.settings import WorkerSettings
from datamodules.loading.source import Source, Step
from datamodules.loading.user_code import sample_digest
from datamodules.sources.hub import is_instance
from datamodules.user_datasets.labels import unwrapped

SAME = "same"

_TRANSFORM_NAMES = frozenset(
    (
        *("transform", "transforms", "image_transform", "img_transform", "tf", "tfm", "tfms"),
        *("aug", "augs", "augment", "augmentation", "augmentations"),
    )
)
_TRIED_ROWS = 8
_TRIED_SEEDS = 9


class NoTransform(DataError):
    """A data set has no transform whose place another could take."""


def with_transform(dataset: Any, transform: Callable, split: str) -> Any:
    """A copy that has `transform` in place of its own. It shares its samples with the original."""
    if is_instance(dataset, "datasets", "Dataset"):
        shown = dataset.format["columns"] if dataset.format["type"] == "custom" else None
        return dataset.with_transform(transform, shown, dataset.format["output_all_columns"])
    attributes = getattr(dataset, "__dict__", {})
    names = [name for name in attributes if name.lstrip("_") in _TRANSFORM_NAMES]
    # torchvision's data sets hold `transform` a second time, joined with `target_transform`.
    joined = [name for name in names if _is_torchvisions_pair(attributes[name])]
    in_use = [name for name in names if callable(attributes[name]) and name not in joined]
    inner = [name for name, value in attributes.items() if _is_dataset(value)]
    unset = [name for name in names if attributes[name] is None]
    if len(in_use) > 1:
        raise DataError(
            f"eval_transform could take the place of {in_use[0]!r} or {in_use[1]!r} in the {split} "
            f"data's {type(dataset).__name__}. Leave it out, and give val with its own transforms."
        )
    changes: dict[str, Any]
    if isinstance(dataset, ConcatDataset) and not in_use:
        changes = {"datasets": _each_with_transform(dataset.datasets, transform, split)}
    elif in_use or (unset and not inner):
        changes = {(in_use or sorted(unset))[0]: transform}
    elif inner:
        changes = {name: with_transform(attributes[name], transform, split) for name in inner}
    else:
        raise NoTransform(
            f"eval_transform takes the place of a data set's `transform`, but the {split} data's "
            f"{type(dataset).__name__} has none. Keep its transform in that attribute, or leave "
            "eval_transform out and give val."
        )
    if "transform" in changes and is_instance(dataset, "torchvision.datasets", "VisionDataset"):
        from torchvision.datasets.vision import StandardTransform

        changes["transforms"] = StandardTransform(transform, attributes.get("target_transform"))
    return _copy_with(dataset, changes)


def _each_with_transform(datasets: list[Any], transform: Callable, split: str) -> list[Any]:
    """Some of the data sets that are joined may have no transform, but not all."""
    twins, failures = [], []
    for dataset in datasets:
        try:
            twins.append(with_transform(dataset, transform, split))
        except NoTransform as error:
            twins.append(dataset)
            failures.append(error)
    if len(failures) == len(datasets):
        raise failures[0]
    return twins


def refuse_random_validation(
    train: Any, rows: Rows, transform: Callable | None, workers: WorkerSettings
) -> None:
    """Raises if held-out rows would be augmented, by anything other than `transform`."""
    if not any(map(_runs_user_code, unwrapped(train))):
        return
    tried = train if transform is None else with_transform(train, _Repeatable(transform), "train")
    # As any batch is, this one is read in a worker, where files that open on first use belong.
    some = rows.take(np.unique(np.linspace(0, len(rows) - 1, _TRIED_ROWS, dtype=np.int64)))
    plan = Plan(EveryRow(Rows.of(some), shuffle=False), "val", batch_size=_TRIED_ROWS)
    workers = replace(workers, num_workers=0 if workers.num_workers == 0 else 1)
    with closing(Loader(_RandomnessProbe(tried), plan, workers)) as loader:
        (row,) = loader
    if row is None:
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


class _RandomnessProbe(Source):
    """Its batch is the first row that differs between seeds, or None."""

    work = "python"
    thread_safe = False

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset

    def read(self, step: Step) -> int | None:
        own = user_code.OwnGenerators(self.dataset)
        # A sample that fails is reported by the real loader, and one may not be comparable.
        with suppress(Exception):
            for row in step.rows.tolist():
                first, has_drawn = self._read(row, 0, own)
                # A rare augmentation shows only after several tries, but it draws every time.
                for seed in range(1, _TRIED_SEEDS if has_drawn or own else 2):
                    if self._read(row, seed, own)[0] != first:
                        return row
        return None

    def _read(self, row: int, seed: int, own: user_code.OwnGenerators) -> tuple[int, bool]:
        """The sample's digest, and whether a global generator was used for it."""
        with global_random.seeded(seed):
            untouched = global_random.draw_from_each()
        with user_code.seeded_with(seed, own.pipelines, own.generators):
            sample = self.dataset[row]
            has_drawn = global_random.draw_from_each() != untouched
        return sample_digest(sample), has_drawn


class _Repeatable:
    """A transform that always draws the same numbers, so that other randomness stands out."""

    def __init__(self, transform: Callable) -> None:
        self.transform = transform

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        own, states = user_code.OwnGenerators(self.transform), global_random.capture()
        try:
            with user_code.seeded_with(0, own.pipelines, own.generators):
                return self.transform(*arguments, **keywords)
        finally:
            global_random.restore(states)


def _runs_user_code(dataset: Any) -> bool:
    if is_instance(dataset, "datasets", "Dataset"):
        return dataset.format["type"] == "custom"
    is_array = type(dataset).__module__ in ("builtins", "numpy", "torch")
    return not is_array and type(dataset) is not TensorDataset


def _is_dataset(value: Any) -> bool:
    return isinstance(value, Dataset) or is_instance(value, "datasets", "Dataset")


def _is_torchvisions_pair(value: Any) -> bool:
    return is_instance(value, "torchvision.datasets.vision", "StandardTransform")


def _copy_with(dataset: Any, changes: dict[str, Any]) -> Any:
    """`copy.copy` would recurse without end in a wrapper that hands on unknown attributes."""
    twin = object.__new__(type(dataset))
    vars(twin).update(vars(dataset) | changes)
    if hasattr(type(dataset), "__del__"):  # The twin's end must not close the original's files.
        weakref.finalize(dataset, id, twin)
    return twin
