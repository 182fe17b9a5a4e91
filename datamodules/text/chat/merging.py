"""Works out what depends on all the chats of a split, once each chunk is in the cache's files."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import xxhash

from datamodules.cache import BuiltUnit, Draft
from datamodules.text.chat.grouping import join_by_pictures, join_near_duplicates, keys_by_opening
from datamodules.text.chat.store import KEPT, ROW, is_original

_MOST_REASONS = 2000


class Problems:
    """Numbers the distinct `(kind, reason)` pairs of dropped rows."""

    def __init__(self, most_reasons: int = _MOST_REASONS) -> None:
        self.codes: dict[tuple[str, str], int] = {}
        self._most_reasons = most_reasons

    def code(self, kind: str, reason: str) -> int:
        if (kind, reason) not in self.codes and len(self.codes) >= self._most_reasons:
            reason = "too many different reasons to keep each"
        return self.codes.setdefault((kind, reason), len(self.codes))


def merge_split(
    draft: Draft, split: str, units: Sequence[tuple[int, BuiltUnit]], clean: bool
) -> dict[str, Any]:
    """Writes the files that `ChatStore` reads. Each unit comes with the number of its origin."""
    name, problems = f"{split}.chunk_rows.npy", Problems()
    chunk_rows = draft.mapped(name)
    num_tokens = 0
    with (draft.folder / f"{split}.rows").open("wb") as file:
        for origin, unit in units:
            lines = chunk_rows[unit.rows(name)].copy()
            lines["origin"] = origin
            lines["start"] = num_tokens + np.cumsum(lines["length"]) - lines["length"]
            num_tokens += int(lines["length"].sum(dtype=np.int64))
            codes = np.array([problems.code(*problem) for problem in unit.details["problems"]])
            is_dropped = lines["problem"] != KEPT
            lines["problem"][is_dropped] = codes[lines["problem"][is_dropped]]
            file.write(lines.tobytes())
    table = np.fromfile(draft.folder / f"{split}.rows", ROW)
    identities = np.ascontiguousarray(table["identity"])
    first_copies = _first_copies(table, identities)
    np.save(draft.folder / f"{split}.copies.npy", first_copies)
    details = {
        "content": xxhash.xxh3_64_hexdigest(identities.tobytes(), num_tokens),
        "problems": list(problems.codes),
        "has_samples": bool(table["sample"].any()),
    }
    if split == "train":
        details |= _write_split_keys(draft, table, first_copies, clean)
    return details


def _first_copies(table: np.ndarray, identities: np.ndarray) -> np.ndarray:
    # Originals come first, so that a variant never displaces one.
    rows = np.flatnonzero((table["length"] > 0) & (table["sample"] == 0))
    rows = rows[np.argsort(table["variant"][rows] > 0, kind="stable")]
    _, firsts, groups = np.unique(identities[rows], return_index=True, return_inverse=True)
    first_copies = np.arange(len(table))
    first_copies[rows] = rows[firsts][groups]
    return first_copies


def _write_split_keys(
    draft: Draft, table: np.ndarray, first_copies: np.ndarray, clean: bool
) -> dict[str, int]:
    """Writes keys by opening alone, and keys that also keep near-duplicates together."""
    usable = np.flatnonzero(is_original(table) & (table["problem"] == KEPT))
    distinct = usable[first_copies[usable] == usable]
    in_use = distinct if clean else usable
    by_opening = keys_by_opening(table, in_use)
    is_common = by_opening[in_use] != table["opening"][in_use]
    by_opening = join_by_pictures(by_opening, table, draft.mapped("train.pictures.npy").array)
    keys, sketches = by_opening.copy(), draft.mapped("train.sketches.npy").array
    keys[distinct], too_many = join_near_duplicates(by_opening[distinct], sketches, distinct)
    keys[usable] = keys[first_copies[usable]]
    first_samples = np.arange(len(table)) - table["sample"]
    np.save(draft.folder / "train.opening_keys.npy", by_opening[first_samples])
    np.save(draft.folder / "train.keys.npy", keys[first_samples])
    return {
        "with_common_opening": int(is_common.sum()),
        "common_openings": len(np.unique(table["opening"][in_use][is_common])),
        "joined": int((keys != by_opening)[in_use].sum()),
        "too_many_to_join": too_many,
    }
