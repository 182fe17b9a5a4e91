"""Tokenised chats in the cache: all ids, their loss flags, and a table with a line for each row."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from datamodules.cache import Entry
from datamodules.sources.origins import Origin
from datamodules.text.chat.formats.columns import SHAPES
from datamodules.text.quality.corpus import Corpus

KEPT = -1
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
    ]
)


class ChatStore:
    """One split's files. It pickles as their paths.

    Attributes:
        details: What `merge_split` returned.
        problems: The distinct `(kind, reason)` pairs of dropped rows.
        noun: What messages call a row.
        shapes: The sentences that tell users which rows are understood.
    """

    noun = "chat"
    shapes = SHAPES

    def __init__(self, entry: Entry, split: str) -> None:
        self._folder = entry.folder
        self._ids = entry.mapped(f"{split}.ids.npy")
        self._has_loss = entry.mapped(f"{split}.loss.npy")
        self._table = entry.mapped(f"{split}.rows", ROW)
        self._first_copies = entry.mapped(f"{split}.copies.npy")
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

    def split_keys(self, joins_near_duplicates: bool) -> np.ndarray:
        """For each training row, a key. Rows with the same key stay on one side of a split."""
        return self._keys[joins_near_duplicates].array

    def read(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The ids and loss flags of these rows, one after another, and their lengths."""
        lines = self.table[rows]
        starts, lengths = lines["start"], lines["length"].astype(np.int64)
        ids, has_loss = self._ids.checked(starts, lengths), self._has_loss.checked(starts, lengths)
        places = ranges(starts, lengths)
        return ids.take(places), has_loss.take(places), lengths

    def corpus(self, with_repeats: bool, with_loss: bool) -> Corpus:
        """The original chats, for the text checks."""
        table = self.table
        is_first = self.first_copies == np.arange(len(table))
        lengths = table["length"] * ((table["variant"] == 0) & (is_first | with_repeats))
        has_loss = self._has_loss if with_loss else None
        return Corpus(self._folder, self._ids, table["start"], lengths, has_loss, True)

    def variants_of(self, originals: np.ndarray) -> np.ndarray:
        """The usable variants of these rows."""
        rows = np.flatnonzero((self.table["variant"] > 0) & (self.table["problem"] == KEPT))
        rows = rows[self.first_copies[rows] == rows]
        return rows[np.isin(rows - self.table["variant"][rows], originals)]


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
        return f"{name}, variant {facts['variant']}" if facts["variant"] else name


def ranges(starts: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Starts [5, 2] and counts [2, 3] give [5, 6, 2, 3, 4]."""
    return np.arange(counts.sum()) + np.repeat(starts - np.cumsum(counts) + counts, counts)
