"""Copies, leaks and groups, found from each split's `Identities`, for every kind of data."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import takewhile
from typing import Any

import numpy as np

from datamodules.errors import DataError
from datamodules.loading.hashing import hash_names
from datamodules.loading.rows import Rows
from datamodules.preparing.exclusions import Exclusions
from datamodules.preparing.report import Action, Described, Report
from datamodules.preparing.split_data import Copies, Identities, SplitData, Splits

GROUP_FLAGS = ("no group", "shared group")
NO_GROUP = 0

_KEEP_COPIES = "Remove the copies, or pass clean=False to keep them."

Part = SplitData[Any]


def with_identities(part: Part) -> Part:
    """A split that has a list of names and no `identities` is identified by those names."""
    if part.identities is not None or not isinstance(part.names, list | tuple | np.ndarray):
        return part
    names = list(map(str, part.names))
    # The folders that all names share are left out, so that the data may move.
    first, last = min(names, default="").split("/")[:-1], max(names, default="").split("/")[:-1]
    shared = takewhile(lambda pair: pair[0] == pair[1], zip(first, last, strict=False))
    start = sum(len(folder) + 1 for folder, _ in shared)
    hashes = hash_names(name[start:] for name in names)
    return replace(part, identities=Identities(hashes, drop_copies=False, noun="name"))


def drop_copies(items: Splits, exclusions: Exclusions, report: Report) -> None:
    """Drop or flag leaks, conflicts and duplicates, and flag what is wrong with the groups."""
    held_out = [items[s] for s in ("val", "test") if s in items and items[s].identities]
    if (train := items.get("train")) and train.identities:
        finder = _CopyFinder("train", train, held_out, report)
        if train.identities.drop_copies:
            finder.settle_conflicts(exclusions)
            if train.identities.leak_flag is None:
                finder.report_leaks("leak", "dropped")
            finder.drop_repeats()
        if train.identities.leak_flag is not None:
            finder.report_leaks(train.identities.leak_flag, "flagged")
        items["train"] = finder.remaining()
        _flag_groups(items["train"], held_out, report)
    for split in ("val", "test"):
        part = items.get(split)
        if part and part.identities and part.identities.drop_evaluation_repeats:
            finder = _CopyFinder(split, part, [], report)
            finder.drop_repeats()
            items[split] = finder.remaining()


def with_split_keys(train: Part, report: Report) -> Part:
    """Give one split key to all rows that are linked as copies, by a group, or as similar rows."""
    identities = train.identities
    if identities is None or not len(train.rows):
        return train
    hashes, groups = identities.hashes, identities.groups
    if isinstance(hashes, Copies) and groups is None and train.split_keys is None:
        has_copies = len(hashes.members(train.rows, len(train.names))) > 0
        return replace(train, split_keys=hashes) if has_copies else train  # type: ignore[arg-type]

    rows = train.rows.array()
    keys = (hashes if train.split_keys is None else train.split_keys)[np.arange(len(train.names))]
    if groups is not None:
        keys = np.where(groups != NO_GROUP, groups, keys)
    classes = np.zeros(len(rows), np.int8) if train.labels is None else train.labels[rows]
    tied = tie(keys[rows], hashes[rows])
    # If copies link all groups, the groups decide, and `without_leaks` prevents the leak.
    if groups is None or _leaves_a_split(keys[rows], tied, classes):
        keys[rows] = tied
    if identities.similar is not None:
        tied = tie(keys[rows], identities.similar()[rows])
        if _leaves_a_split(keys[rows], tied, classes):
            keys[rows] = tied
        else:
            report.warn(
                "Each class is one group of near-duplicates, so a validation split has to part "
                "them, and its scores will flatter the model. Pass val= or group_by=."
            )
    return replace(train, split_keys=keys)


def without_leaks(train: Part, val: Part, advice: str, report: Report) -> Part:
    """Leave out the training rows that are copies of held-out rows, or in their groups.

    This is for splits that the keys did not decide, such as a tail. Rows that are only similar to
    held-out ones go too, unless they are most of a class, as the frames of a video may be.
    """
    identities, keys = train.identities, train.split_keys
    hashes, groups = (identities.hashes, identities.groups) if identities else (None, None)
    by_group = _matches(groups, train, val)
    if groups is not None:
        by_group = by_group[:, groups[by_group[0]] != NO_GROUP]
    rows, twins = _first_for_each_row(_matches(hashes, train, val), by_group)
    if 2 * len(rows) > len(train.rows):
        raise DataError(
            f"{len(rows):,} of {len(train.rows):,} training samples are copies of validation "
            f"samples or share a group with them, as {train.names[int(rows[0])]} does with "
            f"{train.names[int(twins[0])]}. {advice}"
        )
    if isinstance(keys, np.ndarray):
        wider = _first_for_each_row(np.stack([rows, twins]), _matches(keys, train, val))
        if not _is_most_of_a_class(wider[0], train):
            rows, twins = wider
        elif similar := wider.shape[1] - len(rows):
            report.warn(
                f"{similar:,} training samples are near-duplicates of validation samples. That is "
                "too many to leave out, so the validation scores may flatter the model."
            )
    names = train.names_of(twins)
    reasons = Described(np.arange(len(rows)), lambda at: f"related to the held-out {names[at]}")
    items = train.names_of(rows)
    report.add("leak", "dropped", "train", items, reasons, rows=rows, requested=True, twins=names)
    return train.without(rows)


def refuse_inseparable_groups(whole: Part) -> None:
    """Raise if nothing could be held out because each class is a single group."""
    if whole.identities is None or whole.identities.groups is None:
        return
    rows = whole.rows.array()
    groups = whole.identities.groups[rows]
    classes = np.zeros(len(rows), np.int8) if whole.labels is None else whole.labels[rows]
    if is_repeated(groups[groups != NO_GROUP]).any() and not can_split(groups, classes):
        subject = "All samples are" if whole.labels is None else "Each class is"
        raise DataError(
            f"{subject} one group, so no validation split can be held out. Name finer groups in "
            "group_by=, pass ignore= with the column of groups, or train on all with val_split=0."
        )


def tie(keys: np.ndarray, links: np.ndarray) -> np.ndarray:
    """Give each row the lowest key among those that it reaches through equal keys or links."""
    is_linked = is_repeated(links)
    if not is_linked.any():
        return keys
    is_linked |= is_repeated(keys)
    distinct, nodes = np.unique(keys[is_linked], return_inverse=True)
    _, firsts, clusters = np.unique(links[is_linked], return_index=True, return_inverse=True)
    roots = united(np.arange(len(distinct)), nodes, nodes[firsts[clusters]])
    tied = keys.copy()
    tied[is_linked] = distinct[roots[nodes]]
    return tied


def united(roots: np.ndarray, one: np.ndarray, other: np.ndarray) -> np.ndarray:
    """Union-find: for each node, the lowest that it is linked with, once these pairs are too."""
    while (apart := roots[one] != roots[other]).any():
        one, other = one[apart], other[apart]
        ends = roots[one], roots[other]
        np.minimum.at(roots, np.maximum(*ends), np.minimum(*ends))
        while not np.array_equal(jumped := roots[roots], roots):
            roots = jumped
    return roots


def is_repeated(values: np.ndarray) -> np.ndarray:
    """Marks the values that occur more than once."""
    order = values.argsort()
    ordered, marks = values[order], np.zeros(len(values), bool)
    positions = np.flatnonzero(ordered[1:] == ordered[:-1])
    marks[order[positions]] = marks[order[positions + 1]] = True
    return marks


def can_split(keys: np.ndarray, classes: np.ndarray) -> bool:
    """Whether any class has two keys."""
    one_key = np.zeros(int(classes.max()) + 1, np.uint64)
    one_key[classes] = keys
    return bool((keys != one_key[classes]).any())


class _CopyFinder:
    """Works on the rows of one split that have a copy. They are few, which saves memory."""

    def __init__(self, split: str, part: Part, held_out: list[Part], report: Report) -> None:
        assert part.identities is not None
        self.split, self.part, self.held_out, self.report = split, part, held_out, report
        self.identities, self.hashes = part.identities, part.identities.hashes
        if isinstance(self.hashes, Copies):
            self.rows = self.hashes.members(part.rows, len(part.names))
        else:
            own = part.rows.array()
            others = (_identities(other).hashes[_supplied_rows(other)] for other in held_out)
            self.rows = own[is_repeated(np.concatenate([self.hashes[own], *others]))[: len(own)]]
        self._at_first = self.rows

    def remaining(self) -> Part:
        return self.part.without(np.setdiff1d(self._at_first, self.rows))

    def settle_conflicts(self, exclusions: Exclusions) -> None:
        """Where copies disagree and the user keeps or relabels one of them, drop the others."""
        if not exclusions.kept or not len(self.rows):
            return
        kept = self.part.find(exclusions.kept)
        copies, winners = _pairs(
            self.hashes, self.rows, self.hashes, np.intersect1d(self.rows, list(kept))
        )
        disagrees = ~self._agree(copies, winners)
        # Copies that a new label has brought into agreement are settled too.
        relabelled = [row for row, name in kept.items() if name in exclusions.new_labels]
        unsettled = winners[disagrees & np.isin(copies, list(kept))]
        settled = np.setdiff1d(np.union1d(winners[disagrees], relabelled), unsettled)
        loses = np.isin(winners, settled) & (copies != winners)
        self._add("duplicate", "dropped", copies[loses], winners[loses], self.part)
        chosen = self.part.names_of(np.unique(winners[loses]))
        self.report.add("chosen copy", "noted", self.split, chosen, "it stands for its copies")

    def report_leaks(self, kind: str, action: Action) -> None:
        rows = self.rows
        for other in self.held_out:
            theirs = _supplied_rows(other)
            leaked, twins = _pairs(self.hashes, rows, _identities(other).hashes, theirs)
            self._add(kind, action, leaked, twins, other)
            rows = np.setdiff1d(rows, leaked)

    def drop_repeats(self) -> None:
        """Keep the first of equal rows, or none of them if their targets disagree."""
        rows, firsts = _pairs(self.hashes, self.rows, self.hashes, self.rows)
        disagrees = ~self._agree(rows, firsts)
        opponent_of = dict(zip(firsts[disagrees].tolist(), rows[disagrees].tolist(), strict=True))
        in_conflict = np.isin(firsts, firsts[disagrees])
        twins = firsts.copy()
        sides_with_first = in_conflict & ~disagrees
        twins[sides_with_first] = [opponent_of[row] for row in firsts[sides_with_first].tolist()]
        how = ", under another label"
        self._add("conflict", "dropped", rows[in_conflict], twins[in_conflict], self.part, how)
        repeats = (rows != firsts) & ~in_conflict
        self._add("duplicate", "dropped", rows[repeats], firsts[repeats], self.part)

    def _agree(self, rows: np.ndarray, twins: np.ndarray) -> np.ndarray:
        agree = self.identities.targets_agree
        if agree is None:
            return np.ones(len(rows), bool)
        pairs = zip(rows.tolist(), twins.tolist(), strict=True)
        return np.fromiter((row == twin or agree(row, twin) for row, twin in pairs), bool)

    def _add(
        self,
        kind: str,
        action: Action,
        rows: np.ndarray,
        twins: np.ndarray,
        home_of_twins: Part,
        how: str = "",
    ) -> None:
        short_names = _identities(home_of_twins).short_names
        names = home_of_twins.names if short_names is None else short_names
        reasons = Described(twins, partial(_same_as, self.identities.noun, names, how))
        self.report.add(
            kind,
            action,
            self.split,
            self.part.names_of(rows),
            reasons,
            scores=np.ones(len(rows)) if action == "flagged" else None,
            rows=rows,
            remedy=_KEEP_COPIES,
            twins=home_of_twins.names_of(twins),
        )
        if action == "dropped":
            self.rows = np.setdiff1d(self.rows, rows)


def _same_as(noun: str, names: Sequence[str], how: str, twin: int) -> str:
    return f"same {noun} as {names[twin]}{how}"


def _identities(part: Part) -> Identities:
    assert part.identities is not None
    return part.identities


def _supplied_rows(part: Part) -> np.ndarray:
    """The rows of a supplied validation or test set, those that could not be used included."""
    supplied = _identities(part).supplied_rows
    return part.rows.array() if supplied is None else supplied


def _flag_groups(train: Part, held_out: list[Part], report: Report) -> None:
    groups = _identities(train).groups
    if groups is None:
        return
    rows = train.rows.array()
    has_group, is_shared = groups[rows] != NO_GROUP, np.zeros(len(rows), bool)
    for other in held_out:
        if (theirs := _identities(other).groups) is not None:
            is_shared |= np.isin(groups[rows], theirs[_supplied_rows(other)])
    reasons = "it belongs to no group", "its group is in your validation or test set too"
    flagged = rows[~has_group], rows[has_group & is_shared]
    for kind, chosen, reason in zip(GROUP_FLAGS, flagged, reasons, strict=True):
        report.add(kind, "flagged", "train", train.names_of(chosen), reason, rows=chosen)


def _leaves_a_split(before: np.ndarray, after: np.ndarray, classes: np.ndarray) -> bool:
    return after is before or can_split(after, classes) or not can_split(before, classes)


def _is_most_of_a_class(rows: np.ndarray, train: Part) -> bool:
    if train.labels is None or 2 * len(rows) > len(train.rows):
        return 2 * len(rows) > len(train.rows)
    sizes = train.class_counts()
    lost = np.bincount(train.labels[rows], minlength=len(sizes))
    return bool(((2 * lost > sizes) & (lost > 1)).any())


def _pairs(
    values: Any, rows: np.ndarray | Rows, their_values: Any, among: np.ndarray
) -> np.ndarray:
    """Those of `rows` whose value occurs `among` the others, above the first such other row."""
    chunks = rows.chunks() if isinstance(rows, Rows) else [rows]
    among = among.astype(np.int64, copy=False)
    found = [np.empty((2, 0), np.int64)]
    known, firsts = np.unique(their_values[among], return_index=True)
    for chunk in chunks if len(known) else ():
        own = values[chunk]
        positions = np.minimum(known.searchsorted(own), len(known) - 1)
        matches = known[positions] == own
        found.append(np.stack([chunk[matches], among[firsts[positions[matches]]]]))
    return np.concatenate(found, axis=1)


def _matches(values: Any, train: Part, val: Part) -> np.ndarray:
    """The training rows that share a value with a held-out row, above that row."""
    if values is None:
        return np.empty((2, 0), np.int64)
    trained, held_out = train.rows, val.rows
    if isinstance(values, Copies):
        trained, held_out = (
            Rows.of(values.members(r, len(train.names))) for r in (trained, held_out)
        )
    return _pairs(values, trained, values, held_out.array())


def _first_for_each_row(*pairs: np.ndarray) -> np.ndarray:
    joined = np.concatenate(pairs, axis=1)
    return joined[:, np.unique(joined[0], return_index=True)[1]]
