"""The protocol for a kind of data, and the values that pass through it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from types import MappingProxyType
from typing import Any, ClassVar

import numpy as np
import torch

from augment import Augmentation
from datamodules.cache.read_ahead import Locate
from datamodules.errors import DataError
from datamodules.loading.order import Order, RowsAt
from datamodules.loading.run import Run
from datamodules.loading.source import Source, Split
from datamodules.loading.streams import Stream
from datamodules.preparing.outcome import Outcome
from datamodules.preparing.report import Report
from datamodules.preparing.restored import TRAINING_DATA, Restored
from datamodules.preparing.selection import Check
from datamodules.preparing.settings import Settings
from datamodules.preparing.split_data import SplitData, Splits
from datamodules.preparing.split_record import HeldOut, SplitRecord
from datamodules.preparing.viewer import Viewer


@dataclass(frozen=True)
class Context:
    """What a kind is given while its data is prepared.

    Attributes:
        settings: The shared arguments, with the cache and the seed in use.
        restored: The loaded checkpoint, without the values that the arguments replace.
        metadata: What `Kind.describe` gave, with the checkpoint's values in its place.
        report: Where to record what is dropped, flagged, guessed or left unused.
        only_predicts: Nothing but the predict split is needed, so faults that would matter only in
            training need not stop the run.
        splits: The final splits. It is empty until they have been made.
    """

    settings: Settings
    restored: Restored
    metadata: Mapping[str, Any]
    report: Report
    only_predicts: bool = False
    splits: Splits = field(default_factory=dict)

    @property
    def classes(self) -> list[Any]:
        return list(self.metadata.get("classes", ()))


@dataclass(frozen=True, kw_only=True)
class Prepared(Context):
    """The result of `prepare`.

    Attributes:
        statistics: Those of the checkpoint, else those of the training split.
        viewer: Shows the items.
        waiting: The checks that have not run yet.
        held_out: How the main data was split, unless there is none or it is a stream.
    """

    statistics: Mapping[str, Any]
    viewer: Viewer
    waiting: list[Check]
    held_out: HeldOut | None

    @cached_property
    def split_record(self) -> SplitRecord | None:
        """What a checkpoint keeps of the split."""
        if self.held_out is None:
            return self.restored.split
        had_corrections = bool(self.settings.exclusions.kept)
        return SplitRecord.of(self.held_out, self.viewer.items, self.report, had_corrections)

    @property
    def differs_from_unrecorded_split(self) -> bool:
        """Whether a checkpoint of state version 1 was trained on other rows than these."""
        if self.restored.version > 1 or "train" not in self.splits:
            return False
        now = self.splits["train"].describe()
        return self.restored.settings.get(TRAINING_DATA, now) != now

    @property
    def may_leak(self) -> bool:
        """Whether the checkpoint may have been trained on samples that are now held out."""
        if self.held_out is None or not len(self.held_out.val.rows):
            return False
        return self.held_out.is_unverified or self.differs_from_unrecorded_split

    def split(self, name: Split) -> SplitData[Any]:
        if name not in self.splits:
            raise DataError(f"{self.report.title} was given no {name} data.")
        return self.splits[name]


@dataclass(frozen=True)
class Batches:
    """How the batches of one split are made.

    Attributes:
        source: Reads them.
        order: The rows of an epoch. By default each row once, or as `balance` says.
        then: Operations that follow the user's augmentations, in every split.
        pixel_scale: The mean and std by which images are normalised, so that they can be shown.
        dataset: The user's own data set, for `loader.dataset`.
        arrange: Gives a batch the form that a model takes, after the operations in `then`.
        repeats: How many times in a row each row of the order is read.
        extras: By name, a further value for each row. Batches then end with a dict of them.
        stored: Where the rows lie in the cache, so that a remote one is fetched ahead.
    """

    source: Source | Stream
    order: Order | None = None
    then: Sequence[Augmentation] = ()
    pixel_scale: tuple[Sequence[float], Sequence[float]] | None = None
    dataset: Any = None
    arrange: Callable[[Any], Any] | None = None
    repeats: int = 1
    extras: Mapping[str, np.ndarray] | None = None
    stored: Sequence[Locate] = ()


class Kind(ABC):
    """A kind of data. It must have `open` and `batches`, and the rest is optional.

    Its constructor names the DataModule's arguments that it wants, checks them, and reads nothing.

    Attributes:
        flag_kinds: The kinds of issue that it flags, which `drop` may name.
        restorable: The arguments that follow a checkpoint when they are left at their default.
        adjustable: The arguments that may be assigned between the epochs of a run.
        streamed: The splits that are streams. They have no rows, so `open` leaves them out.
        can_relabel: It gives items the labels that `exclude`'s table asks for.
        predict_split: The final split to predict, unless the argument of that name says.
        remedies: The outcomes at which to stop, such as "one class", each with advice that names
            an argument. Leave out any that the user's arguments accept.
    """

    flag_kinds: ClassVar[tuple[str, ...]] = ()
    restorable: ClassVar[tuple[str, ...]] = ()
    adjustable: ClassVar[tuple[str, ...]] = ()
    can_relabel: ClassVar[bool] = False
    streamed: Collection[Split] = ()
    predict_split: Split | None = None
    remedies: Mapping[Outcome, str] = MappingProxyType({})

    @abstractmethod
    def open(self, context: Context) -> Splits:
        """Build any missing cache, and return the cleaned items of each split that was given."""

    @abstractmethod
    def batches(self, split: Split, prepared: Prepared, run: Run) -> Batches:
        """How to read a split."""

    def check_paths(self) -> None:  # noqa: B027
        """Raise `DataError` if a path is wrong. `load_from_checkpoint` does not ask."""

    def check_settings(self, settings: Settings) -> None:  # noqa: B027
        """Raise `DataError` if the shared arguments do not go with this kind's own."""

    def describe(self, settings: Settings, restored: Restored) -> dict[str, Any]:
        """The metadata: what a model is built for, such as "classes", as plain values.

        It should be quick, since models ask before the data is prepared. Checkpoints carry it.
        """
        return {}

    def replaced(self, restored: Restored) -> Collection[str]:
        """The names of the checkpoint's metadata and statistics that the arguments overrule."""
        return ()

    def adjusted(self, before: Prepared) -> dict[str, Any]:
        """The metadata with which a run goes on, now that an `adjustable` argument is assigned."""
        return {}

    def after_copies(self, items: Splits, context: Context) -> Splits:
        """Flag or change the items that are left once copies are dropped, before `exclude` acts."""
        return items

    def checks(self, viewer: Viewer, context: Context) -> list[Check]:
        """Checks too slow for every start. One runs once `drop` names it or `report` is read."""
        return []

    def rows(self, items: Splits, context: Context) -> Splits:
        """Turn the items that are left into rows, as documents are cut into windows."""
        return items

    def measure(self, train: SplitData[Any], context: Context) -> dict[str, Any]:
        """Statistics of the training split, as plain values. Checkpoints carry them."""
        return {}

    def notes(self, prepared: Prepared) -> Iterable[str]:
        """Sentences on the final splits, for the summary."""
        return ()

    def unshuffled_rows(self, split: Split, prepared: Prepared) -> RowsAt:
        """A function from places in a split's unshuffled loader to rows, for `dm.items`."""
        return prepared.split(split).rows.take

    def viewer(self, items: Splits, context: Context) -> Viewer:
        """What shows the samples to scorers and to the report."""
        return Viewer(items, context.classes)

    def check_model(self, module: torch.nn.Module, prepared: Prepared) -> None:  # noqa: B027
        """Raise `DataError` if the Trainer's module would misread the batches."""

    def has_changed(self, prepared: Prepared) -> bool:
        """Whether data that is read in place has changed since it was prepared."""
        return False
