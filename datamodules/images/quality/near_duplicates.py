"""The groups of near-duplicates among some photos: cached, and reported."""

import math
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import xxhash

from datamodules.cache import Cache, Draft
from datamodules.images.quality.kinds import LEAK, NEAR_DUPLICATE
from datamodules.images.storage.store import Store
from datamodules.images.target import ImageData
from datamodules.preparing.report import Described, Report
from datamodules.preparing.split_columns import SPLITS
from datamodules.preparing.split_data import Selection, Splits

SEARCH_VERSION = 2


@dataclass(frozen=True)
class NearDuplicates:
    """For each row of a store: a number that its group shares, and its similarity to a copy."""

    groups: np.ndarray
    similarities: np.ndarray

    @classmethod
    def of(
        cls, cache: Cache, store: Store, threshold: float, rows: np.ndarray | None = None
    ) -> "NearDuplicates":
        """Among all of a store's rows, or among these. Near the threshold, their order matters."""
        chosen = slice(None) if rows is None else rows
        records = store.records[chosen]
        if threshold == math.inf:
            return cls(np.arange(len(records)), np.zeros(len(records), np.float32))

        def build(draft: Draft) -> dict[str, Any]:
            from datamodules.images.quality.search import find_groups

            found = find_groups(
                records["measures"]["hash"], store.sketches.array[chosen], threshold, draft.folder
            )
            np.save(draft.folder / "groups.npy", found[0])
            np.save(draft.folder / "similarities.npy", found[1])
            return {"images": len(records), "groups": int(np.count_nonzero(np.bincount(found[0])))}

        settings, stamp = {"threshold": threshold}, [SEARCH_VERSION, store.entry.key]
        if rows is not None:
            stamp.append(xxhash.xxh3_128_hexdigest(rows.tobytes()))
        entry = cache.entry("near-duplicates", store.name, settings, stamp, build)
        return cls(entry.mapped("groups.npy").array, entry.mapped("similarities.npy").array)

    def flag(self, parts: Splits, ranks: np.ndarray, report: Report) -> None:
        """Flags leaks, and in each split every image of a group but its lowest in `ranks`."""
        has_copies = (np.bincount(self.groups) > 1)[self.groups]
        rows = {split: part.rows.array() for split, part in parts.items() if split != "predict"}
        rows = {split: own[has_copies[own]] for split, own in rows.items()}
        rows = {split: own[np.argsort(ranks[own], kind="stable")] for split, own in rows.items()}
        for place, (split, own) in enumerate(rows.items()):
            later = np.concatenate([own[:0], *list(rows.values())[place + 1 :]])
            for kind, among in ((NEAR_DUPLICATE, own), (LEAK, later)):
                twins = self._first_of_group(own, among)
                found = (twins >= 0) & (twins != own)
                self._add(kind, split, own[found], twins[found], parts[split].data, report)

    def _first_of_group(self, rows: np.ndarray, among: np.ndarray) -> np.ndarray:
        groups, places = np.unique(self.groups[among], return_index=True)
        firsts = np.full(len(self.groups), -1)
        firsts[groups] = among[places]
        return firsts[self.groups[rows]]

    def _add(
        self,
        kind: str,
        split: str,
        rows: np.ndarray,
        twins: np.ndarray,
        data: ImageData,
        report: Report,
    ) -> None:
        # A fixed camera takes similar photos of other things.
        are_copies = np.fromiter(map(data.target.may_be_copy, rows.tolist(), twins.tolist()), bool)
        rows, twins = rows[are_copies], twins[are_copies]
        scores = np.minimum(self.similarities[rows], self.similarities[twins])
        order = np.argsort(-scores, kind="stable")
        rows, twins, names = rows[order], twins[order], data.samples.paths
        report.add(
            kind,
            "flagged",
            split,
            Selection(names, rows),
            Described(np.arange(len(rows)), partial(_reason, data, rows, twins)),
            scores=scores[order],
            rows=rows,
            twins=Selection(names, twins),
        )


def _reason(data: ImageData, rows: np.ndarray, twins: np.ndarray, at: int) -> str:
    row, twin, samples = int(rows[at]), int(twins[at]), data.samples
    reason = f"nearly the same as {samples.paths.short[twin]}"
    if samples.splits[twin] != samples.splits[row]:
        reason += f" in your {SPLITS[samples.splits[twin]]} set"
    if data.target.amounts is None and not data.target.agree(row, twin):
        reason += ", under another label"
    return reason
