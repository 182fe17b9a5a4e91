"""Tokenised chats in the cache: all ids, their loss flags, and a table with a line for each row."""

from collections import Counter
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from datamodules.cache import Entry, Spans
from datamodules.readers.origins import Origin
from datamodules.text.quality.corpus import Corpus

KEPT = -1
# Shorter chats are gathered token by token, which is faster than a slice for each.
_TOKENS_WORTH_A_SLICE = 128
# A warm start does not read these, so they are verified as they are used.
BULK_FILES = ("*.ids.npy", "*.loss.npy", "*.sketches.npy", "*.chunk_rows.npy")
ROW = np.dtype(
    [
        ("start", "i8"),  # Of its tokens in the store.
        ("number", "i8"),  # Its line or position in its origin.
        ("identity", "u8"),
        ("opening", "u8"),
        ("origin", "i4"),
        ("length", "i4"),
        ("full_length", "i4"),  # Before it was cut.
        ("loss_tokens", "i4"),
        ("cut_tokens", "i4"),  # Tokens with loss that max_length took.
        ("removed_tokens", "i4"),  # Reply tokens that the template left out.
        ("problem", "i4"),  # Why it was dropped, as an index into `problems`; else KEPT.
        ("variant", "u2"),
        ("remarks", "u2"),
        ("sample", "u4"),  # A chat's further samples follow it, and count from 1.
        ("pictures", "u4"),  # How many it has.
    ]
)


class ChatStore:
    """One split's files. It pickles as their paths.

    Attributes:
        details: What `merge_split` returned.
        problems: The distinct `(kind, reason)` pairs of dropped rows.
        noun: What messages call a row.
    """

    noun = "chat"

    def __init__(self, entry: Entry, split: str) -> None:
        self._folder = entry.folder
        self._ids = entry.mapped(f"{split}.ids.npy")
        self._has_loss = entry.mapped(f"{split}.loss.npy")
        self._table = entry.mapped(f"{split}.rows", ROW)
        self._first_copies = entry.mapped(f"{split}.copies.npy")
        self._pictures = entry.mapped(f"{split}.pictures.npy")
        if split == "train":
            self._keys = {
                False: entry.mapped("train.opening_keys.npy"),
                True: entry.mapped("train.keys.npy"),
            }
        self.details: dict[str, Any] = entry.details["splits"][split]
        self.problems: list[list[str]] = self.details["problems"]

    @property
    def table(self) -> np.ndarray:
        """A `ROW` for every record that was read, dropped ones too, and for every variant."""
        return self._table.array

    @property
    def first_copies(self) -> np.ndarray:
        """For each row, the first row that is the same example: itself, unless it is a repeat."""
        return self._first_copies.array

    @property
    def has_samples(self) -> bool:
        """Whether any chat has several samples."""
        return self.details["has_samples"]

    def chat_totals(self, column: str) -> np.ndarray:
        """A column of the table, in which each chat's row has the sum over all its samples."""
        values = self.table[column]
        if not self.has_samples:
            return values
        firsts = np.arange(len(values)) - self.table["sample"]
        return np.bincount(firsts, values, len(values)).astype(np.int64)

    def with_samples(self, chats: np.ndarray) -> np.ndarray:
        """These rows, and their further samples."""
        rows = np.flatnonzero((self.table["sample"] > 0) & (self.table["problem"] == KEPT))
        return np.union1d(chats, rows[np.isin(rows - self.table["sample"][rows], chats)])

    def split_keys(self, joins_near_duplicates: bool) -> np.ndarray:
        """For each training row, a key. Rows with the same key stay on one side of a split."""
        return self._keys[joins_near_duplicates].array

    def read(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The ids and loss flags of these rows, one after another, and their lengths."""
        table = self.table
        starts, lengths = table["start"][rows], table["length"][rows].astype(np.int64)
        ids, has_loss = self._ids.checked(starts, lengths), self._has_loss.checked(starts, lengths)
        if lengths.sum() <= _TOKENS_WORTH_A_SLICE * len(rows):
            places = ranges(starts, lengths)
            return ids.take(places), has_loss.take(places), lengths
        spans = list(map(slice, starts.tolist(), (starts + lengths).tolist()))
        return (
            np.concatenate([ids[span] for span in spans]),
            np.concatenate([has_loss[span] for span in spans]),
            lengths,
        )

    def spans(self, rows: np.ndarray) -> list[Spans]:
        """Where in the cache `read` finds these rows."""
        starts, lengths = self.table["start"][rows], self.table["length"][rows]
        return [*self._ids.spans(starts, lengths), *self._has_loss.spans(starts, lengths)]

    def pictures_of(self, rows: np.ndarray) -> np.ndarray:
        """The numbers of these rows' pictures, one after another."""
        counts = self.table["pictures"][rows].astype(np.int64)
        return self._pictures[ranges(self._picture_ends[rows] - counts, counts)]

    def pictures_and_chats(self) -> tuple[np.ndarray, np.ndarray]:
        """The number of every picture, and the row of the chat that it is in."""
        return self._pictures.array, np.repeat(original_rows(self.table), self.table["pictures"])

    @cached_property
    def _picture_ends(self) -> np.ndarray:
        return np.cumsum(self.table["pictures"], dtype=np.int64)

    def corpus(self, with_repeats: bool, with_loss: bool) -> Corpus:
        """The original chats, for the text checks. A chat's samples are one text.

        Those with pictures are left out: their words alone do not make them alike or repetitive.
        """
        table = self.table
        is_first = self.first_copies == np.arange(len(table))
        is_checked = is_original(table) & (is_first | with_repeats)
        is_checked &= self.chat_totals("pictures") == 0
        lengths = np.where(is_checked, self.chat_totals("length"), 0)
        has_loss = self._has_loss if with_loss else None
        return Corpus(self._folder, self._ids, table["start"], lengths, has_loss, True)

    def variants_of(self, originals: np.ndarray) -> np.ndarray:
        """The usable variants of these rows."""
        table = self.table
        is_variant = (table["variant"] > 0) & (table["sample"] == 0)
        rows = np.flatnonzero(is_variant & (table["problem"] == KEPT))
        rows = rows[self.first_copies[rows] == rows]
        return self.with_samples(rows[np.isin(original_rows(table)[rows], originals)])


class ChatNames(Sequence[str]):
    """Each row as "file:line", or as "train/0" where the data is no file. Made on demand."""

    def __init__(self, store: ChatStore, origins: list[Origin]) -> None:
        self._store = store
        self._namers = [origin.namer for origin in origins]
        seen: Counter[str] = Counter()
        for at, namer in enumerate(self._namers):
            if count := seen[namer.origin]:  # Two lists, or one file given twice.
                self._namers[at] = namer._replace(origin=f"{namer.origin}({count + 1})")
            seen[namer.origin] += 1

    def __len__(self) -> int:
        return len(self._store.table)

    def __getitem__(self, row: Any) -> Any:
        facts = self._store.table[row]
        name = self._namers[facts["origin"]](int(facts["number"]))
        if facts["variant"]:
            name += f", variant {facts['variant']}"
        return f"{name}, sample {facts['sample'] + 1}" if facts["sample"] else name


def is_original(table: np.ndarray) -> np.ndarray:
    """Whether each row stands for a record of the data, and is no variant or further sample."""
    return (table["variant"] == 0) & (table["sample"] == 0)


def original_rows(table: np.ndarray) -> np.ndarray:
    """For each row, that of the record from which it was made."""
    return np.maximum.accumulate(np.where(is_original(table), np.arange(len(table)), 0))


def ranges(starts: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Starts [5, 2] and counts [2, 3] give [5, 6, 2, 3, 4]."""
    places = (starts - counts.cumsum() + counts).repeat(counts)
    places += np.arange(len(places))
    return places
