"""What a model learns from photos: classes, values, masks, boxes or captions."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from datamodules.errors import DataError
from datamodules.images.storage.store import UNREADABLE, Store
from datamodules.loading.source import Split
from datamodules.preparing.report import Report
from datamodules.preparing.split_data import ClassAmounts, Selection
from datamodules.preparing.viewer import Histogram, Overlay

if TYPE_CHECKING:
    from datamodules.images.samples.table import Samples

Unannotated = Literal["drop", "background"]

ANNOTATED_SPLITS: tuple[Split, ...] = ("train", "val", "test")


class Target:
    """The encoded target of every sample, by row. This base class stands for no target at all.

    Attributes:
        labels: Each row's class number, by which to stratify and to balance.
        amounts: The pixels or boxes of each class, where a row holds several classes.
    """

    labels: np.ndarray | None = None
    amounts: ClassAmounts | None = None

    def regression_targets(self) -> np.ndarray | None:
        """Each row's values, so that the summary can show their range."""
        return None

    def content(self) -> bytes | memoryview:
        """Bytes that change when any target does. They go into the data's fingerprint."""
        return b""

    def agree(self, row: int, other: int) -> bool:
        """Whether two copies of a photo have the same target. If not, both are dropped."""
        return True

    def may_be_copy(self, row: int, other: int) -> bool:
        """Whether similar photos may be copies, by their targets. One may be mirrored."""
        return True

    def to_table(self, samples: "Samples") -> tuple[np.ndarray, dict[str, Any]]:
        """For `dm.to_table`: the sample of each row, ascending, and the target's Arrow columns.

        A sample that has no row here gets one with empty cells.
        """
        return np.empty(0, np.int64), {}

    # For scorers and the report.

    def label(self, row: int) -> Any:
        return None

    def text(self, row: int) -> str:
        """What a terminal shows of the target, if anything."""
        return ""

    def overlay(self, row: int, shape: tuple[int, int]) -> Overlay | None:
        """What to draw over the whole image, at this height and width."""
        return None

    def batch_overlays(self, batch: Any) -> Sequence[Overlay]:
        return ()

    def class_counts(self, rows: np.ndarray) -> np.ndarray | None:
        """The samples of each class, if neither `labels` nor `amounts` gives them."""
        return None

    def histograms(self, rows: np.ndarray) -> Iterator[Histogram]:
        return iter(())


@dataclass(frozen=True)
class ImageData:
    """What all splits share. A row is a sample."""

    samples: "Samples"
    store: Store
    target: Target
    extras: Mapping[str, np.ndarray] | None = None


class Candidates:
    """The readable images of each split. A kind drops those whose target it cannot use.

    Attributes:
        rows: Those that are left, by split.
    """

    def __init__(self, samples: "Samples", store: Store, report: Report) -> None:
        self.samples, self.store, self.report = samples, store, report
        self.rows: dict[Split, np.ndarray] = {}

    def add(self, split: Split, rows: np.ndarray) -> None:
        is_unreadable = self.store.records["encoding"][rows] == UNREADABLE
        reasons = [self.store.why_unreadable(row) for row in rows[is_unreadable]]
        names = Selection(self.samples.paths, rows[is_unreadable])
        self.report.add("unreadable", "dropped", split, names, reasons)
        self.rows[split] = rows[~is_unreadable]

    def drop(
        self,
        issue: str,
        rows: np.ndarray | Mapping[int, str],
        reason: str = "",
        remedy: str = "",
        requested: bool = False,
    ) -> None:
        """Drops and reports rows, in every split but "predict", which needs no target.

        Args:
            issue: Its name in the report.
            rows: Their numbers, or the reason of each by its number.
            reason: That of all.
            remedy: What to do, for the error that comes if over half of a split is lost.
            requested: The user asked for it, so that no loss is too much.
        """
        numbers = np.fromiter(rows, np.int64) if isinstance(rows, Mapping) else rows
        for split in ANNOTATED_SPLITS if len(numbers) else ():
            if (own := self.rows.get(split)) is None:
                continue
            is_dropped = np.isin(own, numbers)
            dropped, self.rows[split] = own[is_dropped], own[~is_dropped]
            why = [rows[row] for row in dropped.tolist()] if isinstance(rows, Mapping) else reason
            names = Selection(self.samples.paths, dropped)
            self.report.add(issue, "dropped", split, names, why, requested=requested, remedy=remedy)

    def leave_out_bare_splits(self, has_target: np.ndarray) -> None:
        """A test set without targets is only predicted, and such a validation set is not used."""
        if "test" in self.rows and not has_target[self.samples.in_split("test")].any():
            self.rows.setdefault("predict", self.rows.pop("test"))
            self.report.note("The test images have no labels, so they are only for predicting.")
        val = self.samples.in_split("val")
        if "val" in self.rows and "train" in self.rows and not has_target[val].any():
            self.drop("unused", val, "no validation image has a target", requested=True)
            del self.rows["val"]
            self.report.warn(
                f"No validation image has a target, so they are not used: see "
                f"{self.samples.paths[val[0]]}."
            )

    def settle_unannotated(
        self,
        issue: str,
        is_annotated: np.ndarray,
        usual: Unannotated,
        chosen: Unannotated | None,
        paired: str = "",
    ) -> None:
        """Drops the images that no annotation names, or notes that they are background.

        Args:
            usual: What the format means by leaving an image out.
            chosen: The user's `unannotated` argument. Without it, over half of a split is an error.
            paired: Advice for masks that are pictures. Half of a split is then an error too, since
                that half may be the real masks, in a folder whose name does not say so.
        """
        self.leave_out_bare_splits(is_annotated)
        for split in ANNOTATED_SPLITS:
            rows = self.rows.get(split, np.empty(0, np.int64))
            bare = rows[~is_annotated[rows]]
            if chosen is None and len(bare) and 2 * len(bare) + bool(paired) > len(rows):
                raise DataError(
                    f"{len(bare):,} of {len(rows):,} {split} images have {issue}, such as "
                    f"{self.samples.paths[bare[0]]}. Check the annotations. If that is right, pass "
                    "unannotated='drop' to leave those images out, or unannotated='background' "
                    f"if they show no objects.{paired}"
                )
            if (chosen or usual) == "background":
                reason = "no annotation names it, so it counts as background"
                self.report.add(issue, "noted", split, Selection(self.samples.paths, bare), reason)
        if (chosen or usual) == "drop":
            self.drop(
                issue, np.flatnonzero(~is_annotated), "no annotation names it", requested=True
            )
