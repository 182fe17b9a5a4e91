"""One split of the data, as the shared planning code sees it."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Generic, Literal, Self, TypeVar

import numpy as np
import xxhash

from datamodules.cache import digest
from datamodules.errors import DataError
from datamodules.loading.rows import Rows, Scattered
from datamodules.loading.source import Split

T = TypeVar("T")

# A row of an array that occurs more often than this is a common value rather than a copy.
_MOST_COPIES = 10


class Numbered(Sequence[str]):
    """Names for rows that have none: "train/0", "train/1" and so on."""

    def __init__(self, prefix: str, count: int) -> None:
        self.prefix, self.rows = prefix, range(count)

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, row: Any) -> Any:
        return f"{self.prefix}/{self.rows[row]}"

    def find(self, name: str) -> int | None:
        prefix, _, row = name.rpartition("/")
        found = prefix == self.prefix and row.isdecimal() and int(row) in self.rows
        return int(row) if found else None


class Selection(Sequence[str]):
    """The names of some rows, looked up only when they are shown."""

    def __init__(self, names: Sequence[str], rows: np.ndarray) -> None:
        self.names, self.rows = names, rows

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, position: Any) -> Any:
        return self.names[int(self.rows[position])]


@dataclass(frozen=True)
class ClassAmounts:
    """How much of each class there is in samples that hold several, as masks and boxes do.

    Entry `i` says that the row `rows[i]` has `amounts[i]` of the class `classes[i]`.
    A row and a class may occur together more than once, as they do with an entry for each box.

    Attributes:
        num_rows: The rows of the whole data, those without any class too.
        unit: What is counted, such as "pixels" or "boxes".
        lost: How many of those were left out of the training data, unasked.
    """

    rows: np.ndarray
    classes: np.ndarray
    amounts: np.ndarray
    num_rows: int
    num_classes: int
    unit: str
    lost: int = 0

    def totals(self, rows: np.ndarray, draws: np.ndarray | float = 1.0) -> np.ndarray:
        """The amount of each class in `rows`, if each of them is drawn `draws` times."""
        times = np.zeros(self.num_rows)
        times[rows] = draws
        totals = np.bincount(self.classes, self.amounts * times[self.rows], self.num_classes)
        return np.ceil(totals.round(6)).astype(np.int64)

    def rarest(self, among: np.ndarray) -> np.ndarray:
        """For every row, that of its classes which the fewest of the rows `among` have.

        As `SplitData.labels`, this puts rare classes on both sides of a split, and lets `balance`
        draw them more often. A row without any class gets `num_classes`.
        """
        width = max(self.num_classes, 1)
        rows, classes = np.divmod(np.unique(self.rows * np.int64(width) + self.classes), width)
        is_counted = np.zeros(self.num_rows, bool)
        is_counted[among] = True
        holders = np.bincount(classes[is_counted[rows]], minlength=self.num_classes)
        by_rarity = np.lexsort((self.totals(among), holders))
        ranks = np.full(self.num_rows, self.num_classes)
        np.minimum.at(ranks, rows, np.argsort(by_rarity)[classes])
        return np.append(by_rarity, self.num_classes)[ranks]


@dataclass(frozen=True)
class Copies:
    """Stands in for `Identities.hashes` where the rows are too many, by listing only the copies.

    Rows are numbered through the training, validation and test data in turn. A row's value is the
    number of the first row that equals it.

    Attributes:
        rows: The rows that equal an earlier one, ascending.
        firsts: For each, the first row that it equals.
        start: The number of this split's first row.
    """

    rows: np.ndarray
    firsts: np.ndarray
    start: int = 0

    def __getitem__(self, rows: np.ndarray) -> np.ndarray:
        numbers = rows + self.start
        if len(self.rows):
            positions = np.minimum(self.rows.searchsorted(numbers), len(self.rows) - 1)
            numbers = np.where(self.rows[positions] == numbers, self.firsts[positions], numbers)
        return numbers.astype(np.uint64)

    def members(self, in_use: Rows, count: int) -> np.ndarray:
        """The rows `in_use`, of this split's `count`, that have a copy in any split."""
        members = np.union1d(self.rows, self.firsts) - self.start
        members = members[(members >= 0) & (members < count)]
        return members[is_among(members, in_use)]


@dataclass(frozen=True)
class Identities:
    """What `prepare` needs to find copies and leaks, and to keep related rows on one side.

    Attributes:
        hashes: A uint64 for each row's input. Rows with one hash are copies, also across splits.
            A checkpoint knows its held-out samples by them.
        groups: A uint64 for each row's group, such as a patient, or 0 if it has none.
        targets_agree: Whether two rows that are copies have the same target. By default they do.
        similar: Gives each row a number that nearly equal rows share. It is called only if needed.
        drop_copies: Drop repeats, conflicting copies and training copies of held-out rows.
            Otherwise copies are only kept on one side of the split.
        noun: What copies have in common, for the report, such as "pixels".
        leak_flag: Flag training copies of held-out rows under this name, rather than drop them.
        drop_evaluation_repeats: Drop the repeats within a supplied validation or test set too.
        supplied_rows: Of a supplied validation or test set, the rows whose copies are leaks, if
            they are more than those in use.
        short_names: The names by which a reason refers to another row.
        hash_rows: Hashes the content of some rows for a checkpoint, in place of `hashes`. It is
            for when those are `Copies`, or depend on the arguments.
    """

    hashes: np.ndarray | Copies
    groups: np.ndarray | None = None
    targets_agree: Callable[[int, int], bool] | None = None
    similar: Callable[[], np.ndarray] | None = None
    drop_copies: bool = True
    noun: str = "content"
    leak_flag: str | None = None
    drop_evaluation_repeats: bool = False
    supplied_rows: np.ndarray | None = None
    short_names: Sequence[str] | None = None
    hash_rows: Callable[[np.ndarray], np.ndarray] | None = None


@dataclass(frozen=True)
class SplitData(Generic[T]):
    """Some rows of one body of data. Arrays and names cover all its rows, dropped ones too.

    Attributes:
        data: Whatever the DataModule needs to read them.
        rows: The rows in use.
        names: Each row's path or id.
        labels: Each row's class number, if there are classes.
        split_keys: Each row's identity as uint64 (see `hash_names`), which decides its side of a
            split. Rows that share a key stay together. By default the hashes of `identities`, else
            the names if they are a list, else the row number.
        fingerprint: Stands for the content, so that a resumed run can tell that it changed. It
            should survive moving the data to another place.
        hold_out: Which rows a validation split takes: "random" ones, or the "tail".
        gap: With "tail", how many rows on either side of the held-out ones overlap them, and so
            are not trained on.
        times: With "tail", each row's place in time. By default its number.
        corpus_starts: With "tail", the first row of each of several corpora. Each gives its tail.
        carve: Given this data and the `SplitRule`, gives the training and the validation data, in
            place of `hold_out`.
        variants: Gives the extra rows, such as reworded chats, that join these training rows.
        rows_to_predict: The rows to predict when no data was given for that, if they are more
            than `rows`: each file should get an answer, even a copy or one without a label.
        amounts: The pixels or boxes of each class, where a row holds several classes. `labels`
            are then `amounts.rarest`.
        identities: With them, `prepare` handles copies, leaks and groups.
        folds: Each row's fold, or -1 if it is always trained on, where the data gives its own.
        target_values: Gives the regression targets of some rows, so that their range is shown.
    """

    data: T
    rows: Rows
    names: Sequence[str]
    labels: np.ndarray | None = None
    split_keys: np.ndarray | None = None
    fingerprint: str = ""
    hold_out: Literal["random", "tail"] = "random"
    gap: int = 0
    carve: "Callable[[SplitData[Any], Any], tuple[SplitData[Any], SplitData[Any]]] | None" = None
    variants: Callable[[np.ndarray], np.ndarray] | None = None
    rows_to_predict: Rows | None = None
    times: np.ndarray | None = None
    corpus_starts: Sequence[int] = ()
    amounts: ClassAmounts | None = None
    identities: Identities | None = None
    folds: np.ndarray | None = None
    target_values: Callable[[np.ndarray], np.ndarray] | None = None

    @classmethod
    def of_array(
        cls, name: str, values: np.ndarray, labels: np.ndarray | None = None
    ) -> "SplitData[np.ndarray]":
        """All rows of an array in memory, named "name/0" and so on. `labels` are class numbers."""
        content = xxhash.xxh3_64(np.ascontiguousarray(values).data)
        if labels is not None:
            if (labels != labels.astype(np.int64)).any() or (labels < 0).any():
                raise DataError(f"The labels of {name} must be class numbers from 0.")
            labels = labels.astype(np.int64)
            content.update(labels.data)
        rows, names = Rows(len(values)), Numbered(name, len(values))
        identities = Identities(_row_hashes(values), drop_copies=False)
        return SplitData(
            values, rows, names, labels, fingerprint=content.hexdigest(), identities=identities
        )

    def only(self, rows: np.ndarray | Rows) -> Self:
        return replace(self, rows=rows if isinstance(rows, Rows) else Rows.of(rows))

    def without(self, rows: np.ndarray | Scattered) -> Self:
        rest = rows.complement() if isinstance(rows, Scattered) else self.rows.without(rows)
        return replace(self, rows=rest)

    def describe(self) -> str:
        """Text that changes with the content or with the rows in use. Checkpoints compare it."""
        content = digest([self.fingerprint, self.rows.digest()])[:8]
        return f"{len(self.rows):,} samples (fingerprint {content})"

    def names_of(self, rows: np.ndarray) -> Sequence[str]:
        return Selection(self.names, rows)

    def find(self, names: Iterable[str]) -> dict[int, str]:
        """The rows that have these names."""
        wanted = set(names)
        if isinstance(self.names, Numbered):
            return {row: name for name in wanted if (row := self.names.find(name)) is not None}
        return {row: name for row, name in enumerate(self.names) if name in wanted}

    def class_counts(self, num_classes: int = 0) -> np.ndarray:
        """How many of the rows in use each class has."""
        if self.labels is None:
            raise DataError(
                "Balancing and class weights need one class label for each training sample, "
                "which this data lacks. See the labels argument."
            )
        return self.rows.count_by(self.labels, num_classes)

    def class_totals(self, num_classes: int) -> np.ndarray:
        """The pixels or boxes of each class if there are such, and otherwise its rows."""
        if self.amounts is None:
            return self.class_counts(num_classes)
        return self.amounts.totals(self.rows.array())


Splits = dict[Split, SplitData[Any]]


def is_among(numbers: np.ndarray, rows: Rows) -> np.ndarray:
    """Marks the `numbers` that are in `rows`, by a binary search that lists none of those."""
    if not len(rows):
        return np.zeros(len(numbers), bool)
    low, high = np.zeros(len(numbers), np.int64), np.full(len(numbers), len(rows) - 1)
    for _ in range(len(rows).bit_length()):
        middle = (low + high) // 2
        is_later = rows.take(middle) < numbers
        low, high = (
            np.where(is_later, np.minimum(middle + 1, high), low),
            np.where(is_later, high, middle),
        )
    return rows.take(low) == numbers


def occurrences(values: np.ndarray) -> np.ndarray:
    """For each value, how many equal ones come before it."""
    order = values.argsort(kind="stable")
    counts = np.empty(len(values), np.int64)
    counts[order] = np.arange(len(values)) - values[order].searchsorted(values[order])
    return counts


def _row_hashes(values: np.ndarray) -> np.ndarray:
    flat: Any = np.ascontiguousarray(values).reshape(len(values), math.prod(values.shape[1:]))
    hashes = np.fromiter(map(xxhash.xxh3_64_intdigest, flat), np.uint64, len(flat))
    earlier = occurrences(hashes)
    is_common = np.isin(hashes, hashes[earlier == _MOST_COPIES])
    return hashes + (earlier * is_common).astype(np.uint64)
