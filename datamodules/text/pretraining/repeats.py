"""Keeps a document that the data repeats from being both trained on and validated on."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from datamodules.preparing.report import Report
from datamodules.preparing.split import SplitRule, hold_out_tail
from datamodules.preparing.split_data import SplitData, Splits
from datamodules.text.chat.store import ranges
from datamodules.text.pretraining.documents import Documents
from datamodules.text.pretraining.stream import TokenStream
from datamodules.text.quality.findings import NEAR_DUPLICATE, OVERLAP

Windows = SplitData[TokenStream]


@dataclass
class TailSplit:
    """Holds out the tail of the main data's windows.

    Attributes:
        documents: Those that the windows were cut from.
        leaves_out_repeats: Whether windows that would leak a document are left out.
        held_out: Once `carve` has run, the documents that are validated on, and their copies that
            are not trained on.
    """

    documents: SplitData[Documents]
    leaves_out_repeats: bool
    report: Report
    held_out: np.ndarray | None = None

    def is_held_out(self, documents: np.ndarray) -> np.ndarray:
        assert self.held_out is not None
        return np.isin(documents, self.held_out)

    def carve(self, whole: Windows, rule: SplitRule) -> tuple[Windows, Windows]:
        """Validation gives up the windows with repeats, unless they are most of it."""
        train, val = hold_out_tail(whole, rule)
        rows, data = self.documents.rows.array(), self.documents.data
        starts = data.starts_among(self.documents.rows)
        firsts = whole.data.rows_at(starts)
        # The last token of a corpus may be in no window, so the one before it stands for it.
        lasts = whole.data.rows_at(starts + np.maximum(data.lengths[rows] - 2, 0))
        val_rows, counts = val.rows.array(), lasts + 1 - firsts
        in_val = val_rows.searchsorted(lasts, side="right") - val_rows.searchsorted(firsts)
        is_validated, is_trained = in_val > 0, in_val < counts
        self.held_out = rows[is_validated & ~is_trained]
        hashes = data.hashes[rows]
        is_leaked = _has_copy(hashes, is_validated, is_trained)
        if not is_leaked.any():
            return train, val

        found = _describe(self.documents, rows[is_leaked], int(is_validated.sum()), "val")
        is_copy = _has_copy(hashes, is_trained, is_validated)
        clean_val = val.without(ranges(firsts[is_leaked], counts[is_leaked]))
        clean_train = train.without(ranges(firsts[is_copy], counts[is_copy]))
        keeps_half_of_val = 2 * len(clean_val.rows) >= len(val.rows)
        keeps_half_of_train = 2 * len(clean_train.rows) >= len(train.rows)
        if not self.leaves_out_repeats or not (len(clean_val.rows) or keeps_half_of_train):
            self.report.note(f"{found} {_advice(NEAR_DUPLICATE)}")
            return train, val
        if keeps_half_of_train and not keeps_half_of_val:
            self.report.note(f"{found} The training windows that hold copies are left out.")
            self.held_out = np.union1d(self.held_out, rows[is_copy])
            return clean_train, val
        self.report.note(f"{found} The validation windows that hold them are left out.")
        self.held_out = np.setdiff1d(self.held_out, rows[is_leaked])
        return train, clean_val


def describe_overlap(train: SplitData[Documents], items: Splits) -> Iterator[str]:
    """Whole training documents in the user's own validation and test data."""
    for name, split in items.items():
        if name != "train" and isinstance(split.data, Documents):
            rows, trained = split.rows.array(), train.data.hashes[train.rows.array()]
            hashes = split.data.hashes[rows]
            leaked = rows[np.isin(hashes, trained[np.isin(trained, hashes)])]
            if len(leaked):
                yield f"{_describe(split, leaked, len(rows), name)} {_advice(OVERLAP)}"


def _has_copy(hashes: np.ndarray, chosen: np.ndarray, among: np.ndarray) -> np.ndarray:
    """Marks each of the `chosen` documents that equals another document `among` these."""
    others = np.sort(hashes[among])
    own = hashes[chosen]
    copies = others.searchsorted(own, side="right") - others.searchsorted(own) - among[chosen]
    has_copy = chosen.copy()
    has_copy[chosen] = copies > 0
    return has_copy


def _describe(documents: SplitData[Documents], leaked: np.ndarray, total: int, split: str) -> str:
    return (
        f"{len(leaked):,} of {total:,} {split} documents are duplicates of training documents, "
        f"such as {documents.names[int(leaked[0])]}."
    )


def _advice(kind: str) -> str:
    return f"They flatter its scores: drop=[{kind!r}] keeps one of each."
