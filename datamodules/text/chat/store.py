"""Tokenised chats and pairs in the store of text, and the keys that decide their split."""

from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import xxhash

from datamodules.cache import Draft, Entry, ranges
from datamodules.preparing.copies import tie, united
from datamodules.preparing.split import DEFAULT_MOST_ROWS, DEFAULT_SHARE
from datamodules.preparing.split_columns import SPLITS
from datamodules.text.batches import NO_LOSS
from datamodules.text.inputs import Found
from datamodules.text.minhash import Pairs, similar_chats
from datamodules.text.store import COLUMNS, TextStore, Tokens

if TYPE_CHECKING:
    from datamodules.text.chat.pictures.store import PictureStore

# The parts of a chat are its samples. Its variants follow it, each with parts of its own.
CHAT_ROW = np.dtype(
    [
        *COLUMNS,
        ("opening", "u8"),  # A hash of its first user turn.
        ("full_length", "i4"),  # Before it was cut.
        ("loss_tokens", "i4"),
        ("cut_tokens", "i4"),  # Tokens with loss that max_length took.
        ("removed_tokens", "i4"),  # Reply tokens that the template left out.
        ("pictures", "u4"),  # How many it has.
        ("variant", "u2"),  # 0 for an original.
        ("remarks", "u2"),  # As `REMARK_BITS`.
    ]
)
# A pair's row holds the tokens of its chosen chat, and then those of its rejected one.
PAIR_ROW = np.dtype(
    [
        *CHAT_ROW.descr,
        ("prompt", "u8"),  # A hash of the shared prompt.
        ("reversed_identity", "u8"),  # That of the pair with the opposite verdict.
        ("lengths", "i4", 2),  # Of each chat.
        ("reply_lengths", "i4", 2),  # Their tokens with loss, before they were cut.
    ]
)
PICTURES, SKETCHES = "pictures.npy", "sketches.npy"

_SPLIT_KEYS = "split_keys.npy"
_EXPORTED_AT_ONCE = 1 << 22


class ChatStore(TextStore):
    noun = "chat"

    def __init__(self, entry: Entry, found: Found, pictures: "PictureStore | None") -> None:
        super().__init__(entry, found)
        self.pictures, self._picture_numbers = pictures, entry.mapped(PICTURES)
        self._keys = entry.mapped(_SPLIT_KEYS)

    def records_of(self, split: str) -> np.ndarray:
        return super().records_of(split) & (self.table["variant"] == 0)

    def split_keys(self, joins_near_duplicates: bool) -> np.ndarray:
        """For each row of the main data. Rows with the same key stay on one side of a split."""
        return self._keys.array[int(joins_near_duplicates)]

    def with_parts(self, chats: np.ndarray) -> np.ndarray:
        """These rows, and their further samples."""
        parts = self.table["part"]
        rows = np.flatnonzero((parts > 0) & (self.table["problem"] == 0))
        return np.union1d(chats, rows[np.isin(rows - parts[rows], chats)])

    def variants_of(self, originals: np.ndarray) -> np.ndarray:
        """The usable variants of these rows, but for those that repeat another chat."""
        table = self.table
        rows = np.flatnonzero((table["part"] == 0) & (table["problem"] == 0))
        rows = rows[np.argsort(table["variant"][rows] > 0, kind="stable")]
        rows = rows[np.unique(table["identity"][rows], return_index=True)[1]]
        rows = rows[table["variant"][rows] > 0]
        return self.with_parts(rows[np.isin(_original_rows(table)[rows], originals)])

    def pictures_of(self, rows: np.ndarray) -> np.ndarray:
        """The numbers of these rows' pictures, one after another."""
        counts = self.table["pictures"][rows].astype(np.int64)
        return self._picture_numbers[ranges(self._picture_ends[rows] - counts, counts)]

    def pictures_and_chats(self) -> tuple[np.ndarray, np.ndarray]:
        """The number of every picture, and the row of the chat that it is in."""
        return self._picture_numbers.array, np.repeat(
            _original_rows(self.table), self.table["pictures"]
        )

    def checked_lengths(self, split: str) -> np.ndarray:
        """Chats with pictures are left out: their words alone do not make them alike."""
        return super().checked_lengths(split) * (self.totals("pictures") == 0)

    def measures(self, rows: np.ndarray) -> dict[str, np.ndarray]:
        table = self.table[rows]
        return {
            "Tokens in a chat": table["full_length"],
            "Tokens with loss in a chat": table["loss_tokens"],
            "Share of a chat with loss": table["loss_tokens"] / table["length"],
        }

    def to_dataset(self, rows: np.ndarray) -> Any:
        """A `datasets.Dataset` in memory, with the `input_ids` and `labels` of these rows."""
        import datasets
        import pyarrow as pa

        blocks = np.cumsum(self.table["length"][rows], dtype=np.int64) // _EXPORTED_AT_ONCE
        tables, content = [], xxhash.xxh3_64()
        for some in np.split(rows, np.flatnonzero(np.diff(blocks)) + 1):
            ids, has_loss, lengths = self.read(some)
            ids = ids.astype(np.int32)
            bounds = np.concatenate([[0], np.cumsum(lengths)]).astype(np.int32)
            columns = {"input_ids": ids, "labels": np.where(has_loss, ids, np.int32(NO_LOSS))}
            lists = {name: pa.ListArray.from_arrays(bounds, v) for name, v in columns.items()}
            tables.append(pa.table(lists))
            for array in (bounds, *columns.values()):
                content.update(array.data)
        # Without a fingerprint, `datasets` would pickle the whole table to make one.
        return datasets.Dataset(pa.concat_tables(tables), fingerprint=content.hexdigest())

    @cached_property
    def _picture_ends(self) -> np.ndarray:
        return np.cumsum(self.table["pictures"], dtype=np.int64)


class PairStore(ChatStore):
    noun = "pair"

    def read_chats(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """As `read`, but for the chosen chats of these pairs and then their rejected ones."""
        lengths = self.table["lengths"][rows].T.astype(np.int64).ravel()
        starts = np.append(self.starts[rows], self.starts[rows] + lengths[: len(rows)])
        return *self._read_runs(starts, lengths), lengths

    def sequences(self, row: int) -> dict[str, Tokens]:
        ids, has_loss, (length, _) = self.read_chats(np.array([row]))
        return {
            "chosen": (ids[:length], has_loss[:length]),
            "rejected": (ids[length:], has_loss[length:]),
        }

    def checked_lengths(self, split: str) -> np.ndarray:
        """Those of the chosen chats. A rejected one is meant to be bad."""
        return np.minimum(super().checked_lengths(split), self.table["lengths"][:, 0])

    def measures(self, rows: np.ndarray) -> dict[str, np.ndarray]:
        table = self.table[rows]
        return {
            "Tokens in a pair's longer chat": table["lengths"].max(1),
            "Tokens in the chosen reply": table["reply_lengths"][:, 0],
            "Tokens in the rejected reply": table["reply_lengths"][:, 1],
        }


def write_split_keys(draft: Draft, table: np.ndarray, clean: bool) -> int:
    """Chats that open alike or share a picture get one key, and so do pairs with one prompt.

    A second set of keys joins near-duplicates too. Returns how many were too many to join.
    """
    if not len(usable := _usable_rows(table)):
        np.save(draft.folder / _SPLIT_KEYS, np.zeros((2, len(table)), np.uint64))
        return 0
    distinct = usable[np.sort(np.unique(table["identity"][usable], return_index=True)[1])]
    in_use = distinct if clean else usable
    keys = table["opening"].copy()
    ordered, most = np.sort(keys[in_use]), _largest_group(len(in_use))
    common = np.unique(ordered[most:][ordered[most:] == ordered[:-most]])
    is_common = np.isin(keys, common)
    keys[is_common] = table["identity"][is_common]
    keys = join_by_pictures(keys, table, draft.mapped(PICTURES).array)

    most_copies = min(20, max(2, len(distinct) // 4))
    if len(distinct) * DEFAULT_SHARE / 2 > most_copies:
        most_copies = _largest_group(len(distinct))
    links = similar_chats(draft.mapped(SKETCHES).array, distinct, most_copies)
    joined, too_many = _joined(keys, links, distinct)
    both = np.stack([keys, joined])
    if table.dtype == PAIR_ROW:
        both[:, usable] = [tie(own[usable], table["prompt"][usable]) for own in both]
    np.save(draft.folder / _SPLIT_KEYS, both)
    return too_many


def join_by_pictures(keys: np.ndarray, table: np.ndarray, pictures: np.ndarray) -> np.ndarray:
    """`pictures` has a number for each picture of each row, which is equal for equal pictures."""
    if not len(pictures):
        return keys.copy()
    usable, chats = _usable_rows(table), np.repeat(_original_rows(table), table["pictures"])
    counts = np.isin(chats, usable)
    _, firsts, copies = np.unique(pictures[counts], return_index=True, return_inverse=True)
    return _joined(keys, (chats[counts], chats[counts][firsts[copies]]), usable)[0]


def _joined(keys: np.ndarray, links: Pairs, counted: np.ndarray) -> tuple[np.ndarray, int]:
    """Gives linked rows the least of their keys. Also returns how many rows keep their own.

    The split leaves a large group in training, but one that holds most of the `counted` rows would
    leave it no choice. Such a group is not joined.
    """
    distinct, groups = np.unique(keys, return_inverse=True)
    roots = united(np.arange(len(distinct)), groups[links[0]], groups[links[1]])
    sizes = np.bincount(roots[groups[counted]], minlength=len(distinct))
    has_several_keys = np.bincount(roots, minlength=len(distinct)) > 1
    is_too_large = (has_several_keys & (2 * sizes > len(counted)))[roots[groups]]
    return np.where(is_too_large, keys, distinct[roots[groups]]), int(is_too_large[counted].sum())


def _largest_group(count: int) -> int:
    """More chats than this would be over half of the usual validation split."""
    return max(10, int(min(count * DEFAULT_SHARE, DEFAULT_MOST_ROWS) / 2))


def _is_original(table: np.ndarray) -> np.ndarray:
    return (table["variant"] == 0) & (table["part"] == 0)


def _usable_rows(table: np.ndarray) -> np.ndarray:
    """Those that a validation split may be taken from."""
    is_trained = table["split"] == SPLITS.index("train")
    return np.flatnonzero(_is_original(table) & (table["problem"] == 0) & is_trained)


def _original_rows(table: np.ndarray) -> np.ndarray:
    """For each row, that of the record from which it was made."""
    return np.maximum.accumulate(np.where(_is_original(table), np.arange(len(table)), 0))
