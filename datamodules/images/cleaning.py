"""Which images each split uses, and why the others are left out."""

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from datamodules.common.plain_text import some
from datamodules.errors import DataError
from datamodules.images.listing.listing import Listing
from datamodules.images.storage import store
from datamodules.images.storage.copies import identities
from datamodules.images.storage.store import Store
from datamodules.preparing.report import Report
from datamodules.preparing.split_data import Selection

_KEEP_COPIES = "Remove the copies, or pass clean=False to keep them."


class Cleaner:
    """Each method takes rows, reports those that it drops, and returns the rest."""

    def __init__(self, listing: Listing, images: Store, report: Report) -> None:
        self.listing, self.images, self.report = listing, images, report
        self.identities = identities(images.records)

    def readable(self, split: str, rows: np.ndarray) -> np.ndarray:
        bad = self.images.records["encoding"][rows] == store.UNREADABLE
        reasons = [self.images.why_unreadable(row) for row in rows[bad]]
        return self.drop("unreadable", split, rows, bad, reasons)

    def labelled(self, split: str, rows: np.ndarray, classes: Sequence[str]) -> np.ndarray:
        """Those with one label, among `classes`."""
        listing, labels = self.listing, self.listing.labels
        disputed = np.isin(rows, list(listing.disputed))
        reasons = [listing.disputed[row] for row in rows[disputed]]
        remedy = "If an image may have several labels, pass label_separator='|'."
        rows = self.drop("conflict", split, rows, disputed, reasons, remedy)

        bare = np.fromiter((label is None for label in labels), bool)[rows]
        remedy = (
            "Sort them into class folders, pass a label file as labels=, or labels=False for none."
        )
        if len(rows) and bare.all():
            raise DataError(
                f"None of the {split} images has a label, though other images do. An example is "
                f"{listing.originals.names[rows[0]]}: {listing.why_unlabelled}. {remedy}"
            )
        reason = listing.why_unlabelled
        rows = self.drop("unlabelled", split, rows, bare, reason, remedy, listing.labels_select)

        unwanted = {label for label in set(labels) if isinstance(label, str)} - set(classes)
        other = np.fromiter(map(unwanted.__contains__, labels), bool)[rows]
        return self.drop("unlisted class", split, rows, other, "not in classes", requested=True)

    def without_copies(
        self, train: np.ndarray, held_out: np.ndarray, labels: Sequence[Any] | np.ndarray
    ) -> np.ndarray:
        """Drops copies of held-out images, all sides of a label conflict, and repeats."""
        has_copies = _is_repeated(self.identities)
        is_kept = ~has_copies
        every, train = train, train[has_copies[train]]
        leaked = np.isin(self.identities[train], self.identities[held_out])
        self._report_copies("leak", train[leaked], self._first_copies(train[leaked], held_out))
        train = train[~leaked]

        firsts = self._first_copies(train, train)
        repeated = train != firsts
        repeats = zip(train[repeated].tolist(), firsts[repeated].tolist(), strict=True)
        rivals = {first: row for row, first in repeats if labels[row] != labels[first]}
        torn = np.isin(firsts, list(rivals))
        pairs = zip(train[torn].tolist(), firsts[torn].tolist(), strict=True)
        others = [rivals[first] if labels[row] == labels[first] else first for row, first in pairs]
        self._report_copies("conflict", train[torn], np.array(others), ", under another label")
        self._report_copies("duplicate", train[repeated & ~torn], firsts[repeated & ~torn])
        is_kept[train[~repeated & ~torn]] = True
        return every[is_kept[every]]

    def settle_conflicts(
        self,
        train: np.ndarray,
        trusted: Collection[int],
        relabelled: Collection[int],
        labels: Sequence[Any] | np.ndarray,
    ) -> np.ndarray:
        """Where copies disagree and the user has vouched for one label, drops the other copies."""
        vouched = train[np.isin(train, list(trusted))]
        copies = train[np.isin(self.identities[train], self.identities[vouched])]
        winner_of = dict(
            zip(copies.tolist(), self._first_copies(copies, vouched).tolist(), strict=True)
        )
        rivals = [row for row, winner in winner_of.items() if labels[row] != labels[winner]]
        still_torn = {winner_of[row] for row in rivals if row in trusted}
        # Copies that a new label has brought into agreement are settled too.
        settled = {*(winner_of[row] for row in rivals), *relabelled} - still_torn
        losers = [row for row, won in winner_of.items() if won in settled and row != won]
        winners = np.array([winner_of[row] for row in losers], np.int64)
        self._report_copies("duplicate", np.array(losers, np.int64), winners)
        names = Selection(self.listing.originals.names, np.unique(winners))
        self.report.add("chosen copy", "noted", "train", names, "it stands for its copies")
        return train[~np.isin(train, losers)]

    def split_keys(
        self, train: np.ndarray, held_out: np.ndarray, group_by: str | None
    ) -> np.ndarray:
        """One key for all training rows that are tied by being copies or by their group.

        Keys come from the files' content, so renaming or relabelling an image changes none.
        """
        keys = self.images.records["file_hash"].copy()
        ties = [self.identities[train]]
        if group_by is not None:
            groups = self.listing.group_keys(group_by)
            self._flag("no group", train[groups[train] == 0], f"{group_by!r} gives it none")
            shared = train[(groups[train] != 0) & np.isin(groups[train], groups[held_out])]
            self._flag("shared group", shared, "its group is in your validation or test set too")
            keys = np.where(groups != 0, groups, keys)
            ties.append(keys[train])
        keys[train] = _lowest_connected(keys[train], ties)
        return keys

    def tie_near_duplicates(
        self, keys: np.ndarray, train: np.ndarray, groups: np.ndarray, labels: np.ndarray | None
    ) -> None:
        """Gives each of `groups` one key, unless that leaves no class anything to hold out."""
        before = keys[train]
        if np.bincount(groups[train]).max(initial=0) < 2:
            return
        tied = _lowest_connected(before, [before, groups[train]])
        classes = np.zeros(len(train), np.int64) if labels is None else labels[train]
        if can_split(tied, classes) or not can_split(before, classes):
            keys[train] = tied
        else:
            self.report.note(
                "Each class is one group of near-duplicates, so a validation split has to part "
                "them, and its scores will flatter the model. Pass val= or group_by=."
            )

    def _first_copies(self, rows: np.ndarray, among: np.ndarray) -> np.ndarray:
        known, firsts = np.unique(self.identities[among], return_index=True)
        return among[firsts[known.searchsorted(self.identities[rows])]]

    def _report_copies(self, kind: str, rows: np.ndarray, twins: np.ndarray, how: str = "") -> None:
        reasons = [f"same pixels as {self.listing.short_names[twin]}{how}" for twin in twins]
        items, others = (Selection(self.listing.originals.names, own) for own in (rows, twins))
        self.report.add(kind, "dropped", "train", items, reasons, remedy=_KEEP_COPIES, twins=others)

    def drop(
        self,
        kind: str,
        split: str,
        rows: np.ndarray,
        dropped: np.ndarray,
        reasons: str | list[str],
        remedy: str = "",
        requested: bool = False,
    ) -> np.ndarray:
        names = Selection(self.listing.originals.names, rows[dropped])
        self.report.add(kind, "dropped", split, names, reasons, requested=requested, remedy=remedy)
        return rows[~dropped]

    def _flag(self, kind: str, rows: np.ndarray, reason: str) -> None:
        names = Selection(self.listing.originals.names, rows)
        self.report.add(kind, "flagged", "train", names, reason, rows=rows)


def can_split(keys: np.ndarray, classes: np.ndarray) -> bool:
    """Whether any class has two keys."""
    one_key = np.zeros(classes.max() + 1, np.uint64)
    one_key[classes] = keys
    return bool((keys != one_key[classes]).any())


def _lowest_connected(keys: np.ndarray, ties: list[np.ndarray]) -> np.ndarray:
    """Spreads the lowest key through rows that share a value in any of `ties`."""
    is_tied = np.any([_is_repeated(tie) for tie in ties], 0)
    clusters = [np.unique(tie[is_tied], return_inverse=True)[1] for tie in ties]
    every, keys = keys.copy(), keys[is_tied]
    while True:
        before = keys
        for cluster in clusters:
            lowest = np.full(len(keys), np.iinfo(np.uint64).max, np.uint64)
            np.minimum.at(lowest, cluster, keys)
            keys = lowest[cluster]
        if np.array_equal(before, keys):
            every[is_tied] = keys
            return every


def _is_repeated(values: np.ndarray) -> np.ndarray:
    """Few rows have copies, and singling those out spares the memory of working on all."""
    order = values.argsort()
    ordered, is_repeated = values[order], np.zeros(len(values), bool)
    places = np.flatnonzero(ordered[1:] == ordered[:-1])
    is_repeated[order[places]] = is_repeated[order[places + 1]] = True
    return is_repeated


def check_classes(listing: Listing, classes: Sequence[str], origin: str) -> None:
    """Refuses labels that would have no number.

    Args:
        listing: The images.
        classes: The classes in use.
        origin: Where those came from: "data", "argument" or "checkpoint".
    """
    found = {split: listing.classes_in(split) for split in ("train", "val", "test")}
    unused = [name for name in classes if not any(name in names for names in found.values())]
    for split, names in found.items():
        unknown = sorted(names - set(classes))
        if unknown and origin == "data":
            raise DataError(
                f"The {split} data has the class {some(unknown)}, which the training data lacks. "
                "Correct or remove it, or name the classes to use in classes=."
            )
        if unknown and origin == "checkpoint":
            raise DataError(
                f"The {split} data has the class {some(unknown)}, but the checkpoint's classes are "
                f"{some(classes)}. Pass the same classes= as in training, or labels=False."
            )
        if unknown and unused:
            raise DataError(
                f"classes names {some(unused)}, which no image has, and leaves out "
                f"{some(unknown)}. Check the spelling."
            )
