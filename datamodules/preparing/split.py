"""Which rows are held out, and which make a subset.

Within each class, rows are ranked by a hash of their identity, and a split is a cut in that
ranking. New rows fall in between the old, so they move only those next to the cut.
"""

from bisect import bisect_left
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from datamodules.common import checks
from datamodules.common.plain_text import some
from datamodules.errors import DataError
from datamodules.loading.hashing import Permutation, derive_key, hash_numbers
from datamodules.loading.order import apportion
from datamodules.loading.rows import RowList, Scattered
from datamodules.preparing.copies import without_leaks
from datamodules.preparing.report import Report
from datamodules.preparing.split_data import SplitData

DEFAULT_SHARE = 0.1
DEFAULT_MOST_ROWS = 10_000
_MOST_RANKED_COPIES = 1 << 21
_MOST_RANKED_UNLABELLED_ROWS = 1 << 24
_MOST_LISTED_HELD_OUT_ROWS = 1 << 20


@dataclass(frozen=True)
class SplitRule:
    """The arguments that decide the validation set."""

    val_split: float | None
    split_seed: int
    fold: int | None
    num_folds: int | None
    has_fold_column: bool = False
    has_group_by: bool = False

    def __post_init__(self) -> None:
        checks.whole_number("split_seed", self.split_seed, least=None)
        if self.val_split is not None:
            checks.number("val_split", self.val_split, below=1)
        checks.optional_whole_number("fold", self.fold, least=0)
        checks.optional_whole_number("num_folds", self.num_folds, least=2)
        if self.has_fold_column:
            if self.fold is None:
                raise DataError("fold_column needs fold, to say which fold is held out.")
        elif (self.fold is None) != (self.num_folds is None):
            raise DataError(
                "fold and num_folds go together: give both, or neither. If the data has a "
                "column of folds, give fold and fold_column."
            )
        elif self.fold is not None and self.num_folds is not None and self.fold >= self.num_folds:
            raise DataError(f"fold must be from 0 to {self.num_folds - 1}, not {self.fold}.")
        if self.fold is not None and self.val_split is not None:
            raise DataError("fold takes the place of val_split: give only one of them.")

    def count(self, total: int) -> int:
        """How many of `total` rows `val_split` asks for."""
        if self.val_split == 0 or total < 2:
            return 0
        wanted = round(total * (self.val_split or DEFAULT_SHARE))
        most = total - 1 if self.val_split else DEFAULT_MOST_ROWS
        return min(max(wanted, 1), most)

    def held_out(self, part: SplitData[Any]) -> np.ndarray | Scattered:
        """The validation rows: stratified, with rows of one key together."""
        key = derive_key("split", self.split_seed)
        if self.num_folds is not None:
            rows = _Ranking(part, part.rows.array(), key).fold(self.fold or 0, self.num_folds)
            if not 0 < len(rows) < len(part.rows):
                raise DataError(
                    f"{len(part.rows):,} samples, with groups kept whole, do not fill "
                    f"num_folds={self.num_folds} folds. Use fewer folds."
                )
            return rows
        count = self.count(len(part.rows))
        if count > _MOST_LISTED_HELD_OUT_ROWS and part.split_keys is None:
            return Scattered(part.rows, count, key)  # So many that chance stratifies them.
        return _first(part, count, key, spare_one=True) if count else np.empty(0, np.int64)

    def subset(self, part: SplitData[Any], count: int) -> np.ndarray:
        """Exactly `count` rows, stratified, with every class if there is room."""
        ungrouped = SplitData(part.data, part.rows, part.names, part.labels)
        return _first(ungrouped, count, derive_key("subset", self.split_seed), spare_one=False)


def hold_out_validation(
    whole: SplitData[Any], rule: SplitRule, report: Report
) -> tuple[SplitData[Any], SplitData[Any]]:
    """The training and the validation data. No copy or group is on both sides."""
    advice = "Supply a validation set, or pass ignore= with the column of groups."
    if (in_fold := _rows_in_fold(whole, rule, report)) is not None:
        train, val = whole.without(in_fold), whole.only(in_fold)
        advice = "Pass ignore= with the column of folds, or with that of groups."
    elif whole.carve is not None:
        train, val = whole.carve(whole, rule)
    elif whole.hold_out == "tail":
        train, val = hold_out_tail(whole, rule)
    else:
        rows = rule.held_out(whole)
        train, val = whole.without(rows), whole.only(rows)
        if whole.identities is None or whole.identities.groups is None:
            return train, val
    if between := len(whole.rows) - len(train.rows) - len(val.rows):
        report.note(f"{between:,} samples overlap both training and validation, and are left out.")
    return without_leaks(train, val, advice, report), val


def _rows_in_fold(whole: SplitData[Any], rule: SplitRule, report: Report) -> np.ndarray | None:
    """The rows to hold out, if the data's own column of folds decides."""
    if whole.folds is None:
        return None
    folds = np.unique(whole.folds[whole.folds >= 0]).tolist()
    if rule.has_fold_column:
        if rule.num_folds not in (None, len(folds)):
            raise DataError(
                f"num_folds is {rule.num_folds}, but fold_column has {len(folds):,} folds. "
                "Leave num_folds out."
            )
        if rule.fold not in folds:
            raise DataError(
                f"fold is {rule.fold}, but fold_column gives only the folds "
                f"{some(map(str, folds), 10)}. Pass one of them."
            )
        fold = rule.fold
    else:
        obstacles = {
            "val_split is given": rule.val_split is not None,
            "group_by is given": rule.has_group_by,
            "the tail is held out": whole.hold_out == "tail" or whole.carve is not None,
            "it has fewer than two folds": len(folds) < 2,
            f"it has {len(folds):,} folds": rule.num_folds not in (None, len(folds)),
        }
        if reason := next((reason for reason, applies in obstacles.items() if applies), None):
            report.note(f"The column of folds is not used, since {reason}.")
            return None
        fold = folds[rule.fold or 0]
        report.ledger.note_choice(
            "Validation split", f"fold {fold} of the data's own", "fold_column= and fold="
        )
    rows = whole.rows.array()
    return rows[whole.folds[rows] == fold]


def hold_out_tail(whole: SplitData[Any], rule: SplitRule) -> tuple[SplitData[Any], SplitData[Any]]:
    """Validate on the last rows or, in cross-validation, on one stretch of them."""
    if whole.corpus_starts:
        rows = _tails_of_corpora(whole, rule)
        return whole.without(rows), whole.only(rows)
    total = len(whole.rows)
    start, stop = total - rule.count(total), total
    if rule.num_folds is not None:
        if total < rule.num_folds:
            raise DataError(f"{total:,} samples do not fill num_folds={rule.num_folds} folds.")
        fold = rule.fold or 0
        start, stop = (total * edge // rule.num_folds for edge in (fold, fold + 1))
    if whole.times is not None:
        rows = whole.rows.array()
        stretch = rows[np.argsort(whole.times[rows], kind="stable")[start:stop]]
        return whole.without(stretch), whole.only(stretch)
    held_out = whole.only(whole.rows.between(start, stop))
    if start < stop:
        start, stop = max(start - whole.gap, 0), min(stop + whole.gap, total)
    if stop < total:
        return whole.without(whole.rows.between(start, stop).array()), held_out
    return whole.only(whole.rows.between(0, start)), held_out


def _tails_of_corpora(whole: SplitData[Any], rule: SplitRule) -> np.ndarray:
    """The last rows of each corpus, by its size but at least one; or one stretch of each."""
    firsts = np.array([bisect_left(RowList(whole.rows), row) for row in whole.corpus_starts])
    sizes = np.diff(firsts, append=len(whole.rows))
    if rule.num_folds is None:
        count = rule.count(len(whole.rows))
        stops = firsts + sizes
        starts = stops - _quotas(sizes, max(count, len(sizes)) if count else 0, spare_one=True)
    else:
        fold = rule.fold or 0
        starts, stops = (firsts + sizes * edge // rule.num_folds for edge in (fold, fold + 1))
    positions = [np.arange(start, stop) for start, stop in zip(starts, stops, strict=True)]
    return whole.rows.take(np.concatenate(positions))


def _quotas(sizes: np.ndarray, count: int, spare_one: bool) -> np.ndarray:
    """Rows to take from each class: one from each if there is room, the rest by size."""
    room = np.maximum(sizes - spare_one, 0)
    count = min(count, int(room.sum()))
    quotas = np.minimum(apportion(sizes, count), room)
    if count >= np.count_nonzero(room):
        quotas = np.maximum(quotas, room > 0)
    while excess := int(quotas.sum()) - count:
        slack = np.maximum(quotas - 1, 0) if excess > 0 else room - quotas
        quotas -= np.sign(excess) * np.minimum(apportion(slack, abs(excess)), slack)
    return quotas


def _first(part: SplitData[Any], count: int, key: int, spare_one: bool) -> np.ndarray:
    """The `count` rows that rank first, class by class."""
    total = len(part.rows)
    if part.split_keys is not None:
        # Keys that are looked up, not listed, join only copies, and those are in small groups.
        if total > _MOST_RANKED_COPIES and not isinstance(part.split_keys, np.ndarray):
            return _first_with_copies(part, count, key, spare_one)
        ranking = _Ranking(part, part.rows.array(), key)
        return ranking.first(_quotas(ranking.class_sizes, count, spare_one), spare_one)
    if part.labels is None and total > _MOST_RANKED_UNLABELLED_ROWS:
        return part.rows.take(Permutation(key, total)(np.arange(count)))
    sizes = np.array([total]) if part.labels is None else part.class_counts()
    quotas = _quotas(sizes, count, spare_one)
    # Only rows with a low hash can rank early, so huge data is never ranked whole.
    reach = (quotas + 10 * np.sqrt(quotas) + 50) / np.maximum(sizes, 1) * 2.0**64
    candidates = [
        rows[hash_numbers(key, rows) <= reach[0 if part.labels is None else part.labels[rows]]]
        for rows in part.rows.chunks()
    ]
    return _Ranking(part, np.concatenate(candidates), key).first(quotas, spare_one=False)


def _first_with_copies(part: SplitData[Any], count: int, key: int, spare_one: bool) -> np.ndarray:
    """As `_first`, with no list of all rows: the first copy of a row decides for the others."""
    keys, chosen = part.split_keys, _first(replace(part, split_keys=None), count, key, spare_one)
    assert keys is not None
    firsts = chosen[keys[chosen] == chosen].astype(np.uint64)
    return np.concatenate([rows[np.isin(keys[rows], firsts)] for rows in part.rows.chunks()])


def _ranks(values: np.ndarray) -> np.ndarray:
    """Each value's place among the distinct ones, in a third of the memory of `np.unique`."""
    order = values.argsort()
    values, ranks = values[order], np.zeros(len(order), np.int32)
    ranks[order[1:]] = np.cumsum(values[1:] != values[:-1], dtype=np.int32)
    return ranks


class _Ranking:
    """Groups of rows with one key, lined up by class and then by hash. int32 halves the memory."""

    def __init__(self, part: SplitData[Any], rows: np.ndarray, key: int) -> None:
        self.rows = rows
        group_of_row = _ranks(
            hash_numbers(key, rows if part.split_keys is None else part.split_keys[rows])
        )
        labels = np.zeros(len(rows), np.int32)
        if part.labels is not None:
            labels[:] = part.labels[rows]
        sizes, class_sizes = np.bincount(group_of_row).astype(np.int32), np.bincount(labels)
        # A group of mixed classes counts for its rarest, which has the most to lose.
        by_rarity = np.argsort(class_sizes, kind="stable").astype(np.int32)
        rarest = np.full(len(sizes), len(class_sizes), np.int32)
        np.minimum.at(rarest, group_of_row, np.argsort(by_rarity).astype(np.int32)[labels])
        order = np.argsort(by_rarity[rarest], kind="stable").astype(np.int32)
        self.place_of_row = np.argsort(order).astype(np.int32)[group_of_row]
        self.classes, self.sizes = by_rarity[rarest][order], sizes[order]
        self.class_sizes = np.bincount(self.classes, self.sizes).astype(np.int64)

    def _ahead(self, sizes: np.ndarray) -> np.ndarray:
        """For each group, the sum of the `sizes` of those before it in its class."""
        totals = np.bincount(self.classes, sizes).astype(np.int32)
        return (
            np.cumsum(sizes, dtype=np.int32)
            - sizes
            - (np.cumsum(totals, dtype=np.int32) - totals)[self.classes]
        )

    def first(self, quotas: np.ndarray, spare_one: bool) -> np.ndarray:
        """Whole groups from the front of each class, as near its quota as they come."""
        # A group far larger than the quota would wreck the split, so it is passed over.
        sizes = np.where(self.sizes <= 2 * quotas[self.classes], self.sizes, 0)
        usable = np.bincount(self.classes, sizes)
        # Nor may its share be taken from the rest, which could leave training little else.
        shares = np.where(
            usable < self.class_sizes, np.minimum(quotas, np.ceil(usable / 4)), quotas
        )
        ahead = self._ahead(sizes)
        free = ahead + self.sizes + spare_one <= self.class_sizes[self.classes]
        chosen = (sizes > 0) & (ahead + (sizes + 1) // 2 <= shares[self.classes]) & free
        # A class left with nothing gives its smallest group, if it has another to train on.
        is_empty = np.bincount(self.classes[chosen], minlength=len(quotas)) == 0
        lacking = free & (quotas[self.classes] > 0) & is_empty[self.classes]
        candidates = np.flatnonzero(lacking)
        if not len(candidates) and not chosen.any() and len(self.sizes) > 1 and quotas.any():
            candidates = np.flatnonzero(free)
        candidates = candidates[np.argsort(self.sizes[candidates], kind="stable")]
        chosen[candidates[np.unique(self.classes[candidates], return_index=True)[1]]] = True
        return self.rows[chosen[self.place_of_row]]

    def fold(self, fold: int, num_folds: int) -> np.ndarray:
        middles = (self._ahead(self.sizes) + self.sizes / 2) / self.class_sizes[self.classes]
        # Each class starts at another fold, so that tiny classes do not pile up in one.
        folds = ((middles * num_folds).astype(np.int64) + self.classes) % num_folds
        return self.rows[folds[self.place_of_row] == fold]
