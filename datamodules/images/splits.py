"""From a listing and its cache to the splits that are ready to be checked and carved."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import xxhash

from datamodules.images.cleaning import Cleaner, can_split
from datamodules.images.folder_data import FolderData, Images, keeps_released_split
from datamodules.images.listing.listing import Listing
from datamodules.images.listing.lookup import find_rows
from datamodules.images.quality import faults, kinds
from datamodules.images.quality.near_duplicates import NearDuplicates
from datamodules.images.quality.review import Review
from datamodules.images.storage.store import UNREADABLE, Store
from datamodules.loading.rows import Rows
from datamodules.loading.source import Split
from datamodules.preparing.kind import Context
from datamodules.preparing.split_data import Splits

ANNOTATED_SPLITS: tuple[Split, ...] = ("train", "val", "test")


class PhotoSplitter:
    """Cached images on their way to being splits. A kind drops what it cannot use, in between.

    Attributes:
        rows: The readable rows of each split that was given. It is empty if only predicting.
    """

    def __init__(
        self,
        listing: Listing,
        store: Store,
        context: Context,
        review: Review,
        clean: bool,
        group_by: str | None,
    ) -> None:
        self.listing, self.store, self.context, self.report = (
            listing,
            store,
            context,
            context.report,
        )
        self.review, self.clean, self.group_by = review, clean, group_by
        self.cleaner = Cleaner(listing, store, self.report)
        self.rows: dict[Split, np.ndarray] = {}
        if not context.only_predicts:
            self.report.ledger.merge(listing.report.ledger.state())
            self.report.notes += listing.report.notes
            self.report.findings += listing.report.findings
            for split in (*ANNOTATED_SPLITS, "predict"):
                if len(listed := listing.rows_of(split)):
                    self.rows[split] = self.cleaner.readable(split, listed)
        # An image is a leak even if its held-out copy is dropped for want of an annotation.
        nothing = np.empty(0, np.int64)
        self._held_out = np.concatenate([self.rows.get(s, nothing) for s in ("val", "test")])

    def drop(
        self,
        kind: str,
        reasons: Mapping[int, str],
        remedy: str = "",
        requested: bool = False,
    ) -> None:
        """Drop and report the rows that have a reason. Images to predict need no annotation.

        Args:
            kind: The name of the issue.
            reasons: By row.
            remedy: What to do, for the error that comes if too much of a split is lost.
            requested: The user asked for it, so that no loss is too much.
        """
        for split in ANNOTATED_SPLITS:
            if split in self.rows and reasons:
                rows = self.rows[split]
                dropped = np.isin(rows, list(reasons))
                why = [reasons[row] for row in rows[dropped].tolist()]
                kept = self.cleaner.drop(kind, split, rows, dropped, why, remedy, requested)
                self.rows[split] = kept

    def test_is_for_predicting(self) -> None:
        """Say that the test images have no annotations."""
        if "test" in self.rows:
            self.rows.setdefault("predict", self.rows.pop("test"))
            self.report.note("The test images have no labels, so they are only for predicting.")

    def splits(
        self,
        targets: Any = None,
        content: bytes | memoryview = b"",
        labels: np.ndarray | None = None,
        annotations: Sequence[Any] | np.ndarray | None = None,
    ) -> Splits:
        """Drop copies and leaks, tie groups and near-duplicates together, and flag faults.

        Args:
            targets: Anything that the kind needs for its batches. It becomes `split.data.targets`.
            content: Bytes that change when the targets do, for the data's fingerprint.
            labels: A class number for each row, to stratify and balance by.
            annotations: A value for each row. Copies whose values differ are a conflict, and all
                go. By default the listing's labels.
        """
        listing, rows, cleaner = self.listing, self.rows, self.cleaner
        near_threshold = self.review.thresholds[kinds.NEAR_DUPLICATE]
        near = NearDuplicates.of(self.context.settings.cache, self.store, near_threshold)
        keys = None
        if "train" in rows:
            if self.clean:
                compared = listing.labels if annotations is None else annotations
                rows["train"] = self._with_conflicts_settled(rows["train"], compared)
                rows["train"] = cleaner.without_copies(rows["train"], self._held_out, compared)
            keys = cleaner.split_keys(rows["train"], self._held_out, self._group_by(labels))
            if "val" not in rows:
                cleaner.tie_near_duplicates(keys, rows["train"], near.groups, labels)
        fingerprint = xxhash.xxh3_64(self.store.records["file_hash"].tobytes())
        fingerprint.update(content)
        images, to_predict = Images(listing, self.store, targets), self._readable_to_predict()
        found: Splits = {
            split: FolderData(
                images,
                Rows.of(own),
                listing.originals.names,
                labels,
                keys,
                fingerprint.hexdigest(),
                rows_to_predict=to_predict,
            )
            for split, own in rows.items()
        }
        side = min(self.context.metadata["image_size"])
        records, review = self.store.records, self.review
        ranks = faults.flag_faults(
            found, records, side, review.thresholds, self.report, review.own_kinds
        )
        near.flag(found, ranks, self.report)
        return found

    def for_predicting(self, targets: Any = None) -> Splits:
        """The predict split alone. Copies stay in it, since each file gets an answer."""
        listing = self.listing
        self.report.findings += [one for one in listing.report.findings if one.action == "skipped"]
        rows = self.cleaner.readable("predict", self._listed_to_predict())
        images = Images(listing, self.store, targets)
        return {"predict": FolderData(images, Rows.of(rows), listing.originals.names)}

    def _group_by(self, labels: np.ndarray | None) -> str | None:
        """The argument, or else a column that is named for groups."""
        column, train = self.listing.group_column, self.rows["train"]
        if column is None:
            return self.group_by
        # Groups that are the classes under other names would leave nothing to validate on.
        keys = self.listing.group_keys(column)[train]
        are_classes = labels is not None and not can_split(keys, labels[train])
        if are_classes or keeps_released_split(self.context.restored):
            self.report.ledger.close([column], "column", "the labels")
            return None
        taken = f"the column {column!r}, so that a random split keeps each on one side"
        self.report.ledger.note_choice("the groups", taken, f"group_by= or ignore=[{column!r}]")
        return column

    def _with_conflicts_settled(
        self, train: np.ndarray, annotations: Sequence[Any] | np.ndarray
    ) -> np.ndarray:
        exclusions = self.context.settings.exclusions
        if not exclusions.kept:
            return train
        trusted = find_rows(self.listing, exclusions.kept)
        relabelled = [row for row, name in trusted.items() if name in exclusions.new_labels]
        return self.cleaner.settle_conflicts(train, trusted, relabelled, annotations)

    def _listed_to_predict(self) -> np.ndarray:
        """The images to predict, else the test set, else all."""
        for split in ("predict", "test"):
            if len(rows := self.listing.rows_of(split)):
                return rows
        return np.arange(len(self.listing.splits))

    def _readable_to_predict(self) -> Rows:
        rows = self._listed_to_predict()
        rows = rows[self.store.records["encoding"][rows] != UNREADABLE]
        return Rows(len(rows)) if len(rows) == len(self.listing.splits) else Rows.of(rows)
