"""What every DataModule shares: arguments, splits, loaders and checkpoints."""

import os
import warnings
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

import lightning as L
import numpy as np
import torch
from lightning.pytorch.utilities import rank_zero_info, rank_zero_warn

from datamodules.cache import Cache, digest
from datamodules.common import checks
from datamodules.errors import DataError
from datamodules.loading import run
from datamodules.loading.loader import Loader
from datamodules.loading.order import EveryRow, Order
from datamodules.loading.passes import FirstEpochs, Passes
from datamodules.loading.plan import Plan
from datamodules.loading.resume import ExactResume
from datamodules.loading.settings import WorkerSettings, WorkerType
from datamodules.loading.source import Source, Split, TokenSource
from datamodules.preparing import arguments, scoring, selection
from datamodules.preparing.exclusions import Exclusions
from datamodules.preparing.report import Report
from datamodules.preparing.scoring import Scorer
from datamodules.preparing.selection import Check
from datamodules.preparing.split import SplitRule
from datamodules.preparing.split_data import SplitData, Splits

if TYPE_CHECKING:
    from datamodules.inspection.page import Page
    from datamodules.tuning.search import Tuning

STATE_VERSION = 1
_SPLITS: tuple[Split, ...] = ("train", "val", "test", "predict")
_STAGE_SPLITS = {"fit": _SPLITS[:2], "validate": _SPLITS[1:2], "test": _SPLITS[2:3]}


@dataclass
class _Opened:
    parts: Splits
    report: Report
    items: Splits  # Before they were arranged into rows and split.
    waiting: list[Check]
    statistics: dict[str, Any] | None = None
    announced: bool = False


class BaseDataModule(L.LightningDataModule, ABC):
    """A subclass says what rows there are (`_open`) and how to read them (`_source`).

    Args:
        batch_size: Samples a batch on each device. No batch is larger.
        seed: Decides order and augmentation. By default that of `seed_everything`, else 0.
        val_split: Share of the training data held out when no validation data is given. By
            default 10%, at most 10,000 samples. 0 for none.
        split_seed: Decides the split and the subset, apart from `seed`.
        fold: Which of `num_folds` folds to hold out, from 0, in place of `val_split`.
        num_folds: The number of cross-validation folds.
        subset: Train on this many samples, stratified.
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
            Or an issues.csv: its items are left out, unless their action is changed to "keep".
        scorers: Your own checks by name, each a function of a `Sample` or a `Scorer`. What they
            find is flagged under that name, which `drop` accepts.
        cache_dir: By default `DATAMODULES_CACHE`, else the user's cache folder.
        device: Where batches go when there is no Trainer, such as "cuda".
        accumulate: Batches in an optimiser step when there is no Trainer.
    """

    # The kinds that `drop` may name.
    flag_kinds: ClassVar[tuple[str, ...]] = ()
    # These may change between a checkpoint and its resume: the data is known by its fingerprint.
    location_arguments: ClassVar[tuple[str, ...]] = (
        *("data", "data_dir", "root", "train", "val", "test", "predict", "exclude"),
        *("labels", "val_labels", "test_labels"),
    )
    machine_arguments: ClassVar[tuple[str, ...]] = (
        *(field.name for field in fields(WorkerSettings)),
        *("cache_dir", "device", "accumulate", "channels_last", "download"),
    )

    def __init__(
        self,
        batch_size: int = 32,
        seed: int | None = None,
        val_split: float | None = None,
        split_seed: int = 0,
        fold: int | None = None,
        num_folds: int | None = None,
        subset: int | None = None,
        shuffle: bool = True,
        drop_last: bool = False,
        num_workers: int | None = None,
        prefetch_factor: int | None = None,
        pin_memory: bool | None = None,
        persistent_workers: bool | None = None,
        worker_type: WorkerType = "auto",
        drop: Sequence[str] | str = (),
        exclude: Sequence[str | int] | str | Path = (),
        scorers: dict[str, Scorer | Callable] | None = None,
        cache_dir: str | Path | None = None,
        device: str | None = None,
        accumulate: int = 1,
        **unknown: Any,
    ) -> None:
        super().__init__()
        given = arguments.constructor_arguments(self)
        arguments.refuse_unknown(type(self).__name__, unknown, given)
        self.batch_size = checks.whole_number("batch_size", batch_size)
        self._given_seed = checks.optional_whole_number("seed", seed, least=None)
        self._found_seed = run.global_seed()
        self.val_split, self.split_seed = val_split, split_seed
        self.fold, self.num_folds = fold, num_folds
        self.subset = checks.optional_whole_number("subset", subset)
        self.shuffle = checks.switch("shuffle", shuffle)
        self.drop_last = checks.switch("drop_last", drop_last)
        self.num_workers, self.worker_type = num_workers, worker_type
        self.prefetch_factor, self.pin_memory = prefetch_factor, pin_memory
        self.persistent_workers = persistent_workers
        _ = self.split_rule, self.workers  # They check their arguments.
        self.scorers = scoring.named_scorers(scorers, self.flag_kinds)
        self.drop = selection.kinds_to_drop(drop, (*self.flag_kinds, *self.scorers))
        self.exclude = Exclusions.of(exclude)
        self.cache = Cache(cache_dir)
        self.device = run.plain_device(device)
        self.accumulate = checks.whole_number("accumulate", accumulate)
        self._opened: _Opened | None = None
        self._restored: dict[str, Any] = {}
        self._loaders: weakref.WeakSet[Passes] = weakref.WeakSet()
        self._first_epochs, self._fitting = FirstEpochs(), False

        shaping = given.keys() - {*self.location_arguments, *self.machine_arguments}
        self._given_settings = {name: arguments.describe(given[name]) for name in shaping}
        # A user's subclass is rebuilt from its own arguments, not from those that it passes on.
        is_ours = str(type(self).__init__.__module__).startswith("datamodules.")
        self._set_hparams(
            arguments.plain_arguments(given if is_ours else arguments.outermost_arguments(self))
        )

    # What a subclass supplies.

    @abstractmethod
    def _open(self, report: Report) -> Splits:
        """Build any missing cache, and return the cleaned data of each split that the user gave."""

    @abstractmethod
    def _source(self, split: Split, part: SplitData[Any]) -> Source:
        """How to read the rows of a split."""

    def _checks(self, parts: Splits, report: Report) -> list[Check]:
        """Checks too slow for every start. One runs once `drop` names it or `report` is read."""
        return scoring.checks(self, self.scorers, parts, report)

    def _arrange(self, parts: Splits, report: Report) -> Splits:
        """Turn the items that are left into rows, if those are something else."""
        return parts

    def _measure(self, train: SplitData[Any]) -> dict[str, Any]:
        """Statistics of the training split, as plain values. Cache them if they are slow."""
        return {}

    def _hold_out(self, whole: SplitData[Any]) -> tuple[SplitData[Any], SplitData[Any]]:
        """Carve the training and validation splits from the main data."""
        rows = self.split_rule.held_out(whole)
        return whole.without(rows), whole.only(rows)

    def _order(self, split: Split, part: SplitData[Any]) -> Order:
        return EveryRow(part.rows, shuffle=self.shuffle and split == "train")

    def _summarise(self, parts: Splits, report: Report) -> None:
        """Add notes on the final splits."""

    def _facts(self) -> dict[str, Any]:
        """What a trained model depends on besides statistics, such as classes and image size.

        A checkpoint carries them. After loading one, `_restored_fact` must take precedence.
        """
        return {}

    def preview(self) -> str:
        """A few samples as text for a terminal."""
        return ""

    # What users ask.

    @property
    def seed(self) -> int:
        seeds = (self._given_seed, self._restored.get("seed"), self._found_seed)
        return next((seed for seed in seeds if seed is not None), 0)

    @property
    def split_rule(self) -> SplitRule:
        return SplitRule(self.val_split, self.split_seed, self.fold, self.num_folds)

    @property
    def workers(self) -> WorkerSettings:
        return WorkerSettings(**{f.name: getattr(self, f.name) for f in fields(WorkerSettings)})

    @property
    def report(self) -> Report:
        """What was found, dropped and flagged. Reading it runs the checks that have waited."""
        data = self._data()
        selection.run_checks(data.waiting)
        data.report.render = partial(_show().findings, self)
        return data.report

    @property
    def parts(self) -> Splits:
        """The splits in use."""
        return self._data().parts

    @property
    def statistics(self) -> dict[str, Any]:
        """Those of a loaded checkpoint, else those of the training split."""
        if "statistics" in self._restored:
            return self._restored["statistics"]
        data = self._data()
        if data.statistics is None:
            part = data.parts.get("train") or data.parts.get("predict")
            data.statistics = self._measure(part) if part else {}
        return data.statistics

    def summary(self) -> str:
        """The report in short, without running the checks that have waited."""
        return selection.summary_so_far(self._data().report, self._data().waiting)

    def items(self, index: Any, split: Split = "predict") -> Any:
        """The paths or ids of a predict batch's `index`: a list, or one for a single number."""
        rows = index.cpu().numpy() if isinstance(index, torch.Tensor) else np.asarray(index)
        names = self._part(split).names
        found = [None if row < 0 else names[row] for row in rows.reshape(-1).tolist()]
        return found if rows.ndim else found[0]

    def inspect(self, out: str | os.PathLike | None = "report") -> "Page":
        """Print the summary, and return the whole report as a page, which a notebook shows.

        Args:
            out: The folder to write report.html and issues.csv into, or None.
        """
        return _show().inspect(self, out)

    def show_batch(self, split: Split = "train", count: int = 24) -> "Page":
        """The first `count` samples of a batch as the model gets it, for a notebook to show."""
        return _show().batch(self, split, count)

    def tune(
        self,
        model: L.LightningModule | None = None,
        out: str | os.PathLike | None = "tuned.yaml",
        seconds: float = 40,
        **trainer_options: Any,
    ) -> "Tuning":
        """Time worker settings, print the table, and adopt the best.

        Args:
            model: Also find the largest batch that fits it, and take the cheapest setting that
                keeps it fed rather than the fastest.
            out: Where to write the result as YAML for `datamodules --config`, or None.
            seconds: About how long to take, once the data is prepared.
            trainer_options: For the Trainer that runs the model, such as `precision`.
        """
        from datamodules.tuning.search import tune

        tuning = tune(self, model, seconds, trainer_options)
        print(tuning)
        if out is not None:
            tuning.write(out, class_path=f"{type(self).__module__}.{type(self).__qualname__}")
        return tuning

    # Lightning's hooks.

    def prepare_data(self) -> None:
        if "train" in self.parts:
            _ = self.statistics

    def setup(self, stage: str | None = None) -> None:
        trainer = run.running(self.trainer)
        if stage in ("fit", None) and self._given_seed is None:
            self._found_seed = run.shared_seed(self._found_seed, trainer)
        elif trainer and stage == "fit":
            self._given_seed = run.shared_seed(self._given_seed, trainer)
        if trainer and stage == "fit":
            ExactResume.add_to(trainer)
            self._fitting = True
        for split in _STAGE_SPLITS.get(stage or "fit", ()):
            if split in self.parts:  # Whatever is wrong with a loader shows now, before step 1.
                self._check_loader(self._loader(split))
        if not self._data().announced:
            self._data().announced = True
            rank_zero_info(self.summary())

    def train_dataloader(self) -> Any:
        return self._loader("train")

    def val_dataloader(self) -> Any:
        if self._has("val"):
            return self._loader("val")
        # An empty list is Lightning's way to say "none", and the summary has said why.
        warnings.filterwarnings("ignore", "Total length of `list` across ranks is zero")
        return []

    def test_dataloader(self) -> Any:
        return self._loader("test")

    def predict_dataloader(self) -> Loader:
        return self._loader("predict")

    def teardown(self, stage: str | None = None) -> None:
        for loader in list(self._loaders):
            loader.close()

    def on_exception(self, exception: BaseException) -> None:
        self.teardown()

    def state_dict(self) -> dict[str, Any]:
        return {
            "version": STATE_VERSION,
            "seed": self.seed,
            "settings": self._settings(),
            "statistics": self.statistics,
            "facts": self._facts(),
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if state_dict["version"] > STATE_VERSION:
            raise DataError("This checkpoint is from a newer release of datamodules. Upgrade it.")
        stale = self._opened is not None and state_dict["facts"] != self._facts()
        self._restored = state_dict
        if stale:
            self._opened = None

    def check_resume(self, mid_epoch: bool) -> None:
        """Say what keeps a resumed run from seeing the batches of an unbroken one."""
        arguments.refuse_changes(self._restored.get("settings", {}), self._settings(), mid_epoch)

    def __getstate__(self) -> dict[str, Any]:
        # Another process opens the cache for itself, rather than receive a copy of it.
        return {**self.__dict__, "_opened": None, "_loaders": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state, _loaders=weakref.WeakSet())

    # The shared machinery.

    def _restored_fact(self, name: str, default: Any = None) -> Any:
        return self._restored.get("facts", {}).get(name, default)

    def _data(self) -> _Opened:
        if self._opened is None:
            report = Report(type(self).__name__)
            parts = dict(self._open(report))
            for split, part in parts.items():
                report.refuse_heavy_loss(split, kept=len(part.rows))
            selection.exclude_items(parts, self.exclude, report)
            selection.refuse_empty(items := dict(parts))
            waiting = self._run_checks_to_drop(items, report)
            selection.drop_flagged(parts, self.drop, self.exclude.kept, report)
            selection.refuse_empty(parts)
            parts = self._arrange(parts, report)
            to_predict = parts.get("predict") or parts.get("test") or parts.get("train")
            if "train" in parts:
                selection.carve(parts, self.split_rule, self._hold_out, self.subset, report)
            report.counts = {split: len(parts[split].rows) for split in _SPLITS if split in parts}
            if to_predict := to_predict or parts.get("val"):
                parts["predict"] = to_predict
            self._summarise(parts, report)
            self._opened = _Opened(parts, report, items, waiting)
        return self._opened

    def _run_checks_to_drop(self, items: Splits, report: Report) -> list[Check]:
        waiting = self._checks(items, report)
        self._opened = _Opened(items, report, items, [])  # Reading a row may need statistics.
        try:
            selection.run_checks(waiting, only=self.drop)
        finally:
            self._opened = None
        return waiting

    def _has(self, split: Split) -> bool:
        return split in self.parts

    def _part(self, split: Split) -> SplitData[Any]:
        if split not in self.parts:
            raise DataError(f"{type(self).__name__} was given no {split} data.")
        return self.parts[split]

    def _run(self) -> run.Run:
        if trainer := run.running(self.trainer):
            return run.trainer_run(trainer)
        return run.plain_run(self.device, self.accumulate)

    def _loader(self, split: Split) -> Loader:
        part = self._part(split)
        source = self._source(split, part)
        tokens = source if isinstance(source, TokenSource) else None
        order = self._order(split, part)
        plan = Plan(order, split, self.batch_size, self.seed, self.drop_last, tokens=tokens)
        loader = Loader(source, plan, self.workers, self._run)
        self._keep_track(loader, split)
        return loader

    def _keep_track(self, loader: Passes, split: Split) -> None:
        self._loaders.add(loader)
        if split != "train":
            return
        loader.first_epochs = self._first_epochs
        if self.trainer and self.trainer.training and not self._fitting:
            rank_zero_warn(
                f"Call super().setup(stage) in {type(self).__name__}.setup. Without it, ranks "
                "that were seeded apart overlap, and resuming is not exact."
            )

    def _check_loader(self, loader: Loader) -> None:
        plan = loader.plan(self._run())
        if len(plan) and (repeats := plan.repeats):
            note = f"{repeats} training samples are repeated to even out the batches."
            self._data().report.note(note)

    def _settings(self) -> dict[str, str]:
        """Everything that shapes the training batches."""
        now = self._run()
        settings = {"batch_size": self.batch_size, "seed": self.seed}
        if run.running(self.trainer) or now.world_size > 1:
            self._given_settings["the number of ranks"] = str(now.world_size)
            self._given_settings["accumulate_grad_batches"] = str(now.accumulate)
        described = self._given_settings | {name: str(value) for name, value in settings.items()}
        if train := self.parts.get("train"):
            content = digest([train.fingerprint, train.rows.digest()])[:8]
            described["the training data"] = f"{len(train.rows):,} samples (fingerprint {content})"
        return described


def _show() -> Any:
    from datamodules.inspection import show  # It imports every DataModule.

    return show
