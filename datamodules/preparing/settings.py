"""The arguments that every DataModule takes, and their checked form."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, fields
from pathlib import Path
from typing import Any, ClassVar, Literal, Self, get_args

import torch

from datamodules.cache import Cache
from datamodules.common import checks
from datamodules.errors import DataError
from datamodules.loading.run import plain_device
from datamodules.loading.settings import WorkerSettings, WorkerType
from datamodules.loading.source import Split
from datamodules.preparing.arguments import ArgumentGroup
from datamodules.preparing.class_settings import ClassSettings
from datamodules.preparing.exclusions import Exclusions
from datamodules.preparing.scoring import Scorer, named_scorers
from datamodules.preparing.selection import kinds_to_drop
from datamodules.preparing.split import SplitRule

WORKER_ARGUMENTS = tuple(field.name for field in fields(WorkerSettings))
_PREDICTABLE: tuple[Split | None, ...] = ("train", "val", "test", None)


class SharedArguments(ArgumentGroup):
    """The arguments of every DataModule.

    Args:
        batch_size: Samples a batch on each device. No batch is larger.
        seed: Decides order and augmentation. By default that of `seed_everything`, else 0.
        val_split: Share of the training data held out when no validation data is given. By
            default 10%, at most 10,000 samples. 0 for none.
        split_seed: Decides the split and the subset, apart from `seed`.
        fold: Which of `num_folds` folds to hold out, from 0, in place of `val_split`.
        num_folds: The number of cross-validation folds.
        subset: Train on this many samples, stratified.
        predict_split: Predict this split. With "val" and `fold`, those are out-of-fold predictions.
        shuffle: Shuffle the training data each epoch.
        drop_last: Leave out the last training step if it is not full.
        num_workers: Threads or processes that read batches. By default chosen for the source and
            the machine.
        prefetch_factor: Batches that each worker reads ahead.
        pin_memory: Use page-locked memory. By default, when batches go to a CUDA device.
        persistent_workers: Keep worker processes between epochs. By default, where they are
            spawned rather than forked.
        worker_type: Whether workers are threads or processes.
        drop: Kinds of flagged samples to drop as well.
        exclude: Items to leave out, named as in `report`, or row numbers of the training data.
            Or an issues.csv: its items are left out, unless their action is changed to "keep"
            or, where the DataModule can relabel, to a new label as in "label=cat".
        ignore: Columns and keys of the input to leave out on purpose.
        scorers: Your own checks by name, each a function of a `Sample` or a `Scorer`. What they
            find is flagged under that name, which `drop` accepts.
        cache_dir: A folder, or a URL such as "s3://bucket/cache". By default
            `DATAMODULES_CACHE`, else the user's cache folder.
        local_cache_size: The most that a node keeps of a `cache_dir` that is a URL, in bytes or as
            in "50GB". By default four fifths of the free disk.
        storage_options: Credentials and other options for the fsspec file system of the URLs, or
            a set for each protocol, as in {"s3": {"anon": True}}. They are never saved or shown.
        require_source: With False, a local cache may stand in for data that is gone. A cache at a
            URL always may.
        device: Where batches go when there is no Trainer, such as "cuda".
        accumulate: Batches in an optimiser step when there is no Trainer. A Trainer has its own
            `accumulate_grad_batches`.
    """

    location_arguments: ClassVar[tuple[str, ...]] = ("data", "data_dir", "root", *get_args(Split))
    side_arguments: ClassVar[tuple[str, ...]] = ("exclude",)
    machine_arguments: ClassVar[tuple[str, ...]] = (
        *WORKER_ARGUMENTS,
        *("cache_dir", "local_cache_size", "storage_options", "require_source"),
        *("device", "accumulate", "predict_split"),
    )

    _: KW_ONLY
    batch_size: int = 32
    seed: int | None = None
    val_split: float | None = None
    split_seed: int = 0
    fold: int | None = None
    num_folds: int | None = None
    subset: int | None = None
    predict_split: Literal["train", "val", "test"] | None = None
    shuffle: bool = True
    drop_last: bool = False
    num_workers: int | None = None
    prefetch_factor: int | None = None
    pin_memory: bool | None = None
    persistent_workers: bool | None = None
    worker_type: WorkerType = "auto"
    drop: Sequence[str] | str | None = ()
    exclude: Sequence[str | int] | str | Path | None = ()
    ignore: Sequence[str] | str | None = ()
    scorers: dict[str, Scorer | Callable] | None = None
    cache_dir: str | Path | None = None
    local_cache_size: int | str | None = None
    storage_options: dict[str, Any] | None = None
    require_source: bool = True
    device: str | None = None
    accumulate: int = 1


@dataclass(frozen=True)
class Settings:
    """`SharedArguments`, checked and ready for use."""

    batch_size: int
    seed: int
    split_rule: SplitRule
    subset: int | None
    predict_split: Split | None
    shuffle: bool
    drop_last: bool
    workers: WorkerSettings
    drop: Sequence[str]
    exclusions: Exclusions
    ignore: Sequence[str]
    scorers: Mapping[str, Scorer]
    cache: Cache
    require_source: bool
    device: torch.device
    accumulate: int
    classes: ClassSettings

    @classmethod
    def check(
        cls,
        given: SharedArguments,
        classes: ClassSettings,
        flag_kinds: Collection[str],
        fold_column: str | None = None,
        group_by: Any = None,
        predict: Any = None,
    ) -> Self:
        """`flag_kinds` are the built-in kinds of issue that `drop` may name."""
        if given.predict_split is not None and predict is not None:
            raise DataError("predict and predict_split both say what to predict: give only one.")
        scorers = named_scorers(given.scorers, flag_kinds)
        local_size = checks.optional_size("local_cache_size", given.local_cache_size)
        return cls(
            batch_size=checks.whole_number("batch_size", given.batch_size),
            seed=checks.optional_whole_number("seed", given.seed, least=None) or 0,
            split_rule=SplitRule(
                given.val_split,
                given.split_seed,
                given.fold,
                given.num_folds,
                fold_column is not None,
                group_by is not None,
            ),
            subset=checks.optional_whole_number("subset", given.subset),
            predict_split=checks.one_of("predict_split", given.predict_split, _PREDICTABLE),
            shuffle=checks.switch("shuffle", given.shuffle),
            drop_last=checks.switch("drop_last", given.drop_last),
            workers=WorkerSettings(**{name: getattr(given, name) for name in WORKER_ARGUMENTS}),
            drop=kinds_to_drop(given.drop, (*flag_kinds, *scorers)),
            exclusions=Exclusions.of(given.exclude),
            ignore=_ignored_names(given.ignore),
            scorers=scorers,
            cache=Cache(given.cache_dir, given.storage_options, local_size=local_size),
            require_source=checks.switch("require_source", given.require_source),
            device=plain_device(given.device),
            accumulate=checks.whole_number("accumulate", given.accumulate),
            classes=classes,
        )


def _ignored_names(ignore: Sequence[str] | str | None) -> list[str]:
    names = [ignore] if isinstance(ignore, str) else ignore or []
    if not isinstance(names, Collection) or not all(isinstance(name, str) for name in names):
        raise DataError(f"ignore must list names of columns or keys, not {ignore!r}.")
    return list(names)
