"""From the captions that were read to those in use: what is dropped, merged and flagged."""

import re
from collections.abc import Callable, Mapping
from itertools import pairwise
from typing import Any

import numpy as np

from datamodules.cache import Cache, Draft
from datamodules.captions.reading import WHERE_CAPTIONS_GO
from datamodules.captions.target import Captions
from datamodules.common.missing import MISSING_WORDS
from datamodules.errors import DataError
from datamodules.images.storage.copies import identities
from datamodules.images.target import Candidates
from datamodules.loading.hashing import hash_names
from datamodules.preparing.kind import Context
from datamodules.preparing.report import Action, Described
from datamodules.preparing.split_data import Selection, Splits
from datamodules.text.quality import checks

EMPTY, GARBLED, REPEATED = "empty caption", "garbled caption", "repeated caption"
CLASHING, SUSPECT = "clashing captions", "suspect caption"
KINDS = (EMPTY, GARBLED, REPEATED, CLASHING, SUSPECT)
THRESHOLDS = {REPEATED: 2.0, SUSPECT: 5.5}

VERSION = 1
_CAPTIONS_AT_ONCE = 65_536
_WORD = re.compile(r"\w+")
_PLACEHOLDERS = MISSING_WORDS | {"none", "undefined"}
_GARBAGE_REASONS = (
    "wrongly decoded characters",
    "control characters",
    "jumbled symbols",
    "a passage that repeats itself",
)
_MEASURES = np.dtype([("words", np.uint64), ("is_empty", np.bool_), ("garbage", np.int8)])


def words_of(text: str) -> str:
    """Captions that differ only in case, spaces and punctuation are the same."""
    return " ".join(_WORD.findall(text.casefold())) or text


class CaptionFindings:
    """Reports images by their captions.

    Attributes:
        splits: Those that have captions.
        rows: Their rows together.
    """

    def __init__(self, items: Splits, context: Context) -> None:
        data = next(iter(items.values())).data
        self.captions: Captions = data.target
        self.source, self.cache = data.samples.source, context.settings.cache
        self.splits = {name: split for name, split in items.items() if name != "predict"}
        rows = (split.rows.array() for split in self.splits.values())
        self.rows = np.concatenate([np.empty(0, np.int64), *rows])
        self.report = context.report

    def add(
        self,
        kind: str,
        numbers: np.ndarray,
        reason: Callable[[int], str],
        scores: np.ndarray | None = None,
        action: Action = "flagged",
    ) -> None:
        """Report each image once, for the worst of its captions among `numbers`.

        `scores` has a value for every caption, and `reason` words one by its number.
        """

        def describe(number: int) -> str:
            return f"{reason(number)}: {self.captions.caption(number)!r:.120}"

        if scores is not None:
            numbers = numbers[np.argsort(-scores[numbers], kind="stable")]
        _, firsts = np.unique(self.captions.image_rows[numbers], return_index=True)
        numbers = numbers[np.sort(firsts)]
        for name, split in self.splits.items():
            own = numbers[np.isin(self.captions.image_rows[numbers], split.rows.array())]
            rows = self.captions.image_rows[own]
            own_scores = None if scores is None else scores[own]
            items, reasons = split.names_of(rows), Described(own, describe)
            self.report.add(kind, action, name, items, reasons, scores=own_scores, rows=rows)

    def flag_texts(self, thresholds: Mapping[str, float]) -> None:
        measures = _measures(self.cache, self.source, self.captions)
        self.add(EMPTY, np.flatnonzero(measures["is_empty"]), lambda _: "its caption says nothing")
        garbage = measures["garbage"]
        self.add(
            GARBLED,
            np.flatnonzero(garbage >= 0),
            lambda number: f"a caption has {_GARBAGE_REASONS[garbage[number]]}",
        )
        sharers = self._images_sharing(measures)
        self.add(
            REPEATED,
            np.flatnonzero((sharers >= thresholds[REPEATED]) & (sharers > 1)),
            lambda number: f"{sharers[number]:,} images have the caption",
            sharers,
        )

    def _images_sharing(self, measures: np.ndarray) -> np.ndarray:
        """For each caption, how many of the images in use have it."""
        numbers = self.captions.numbers_of(self.rows)
        numbers = numbers[~measures["is_empty"][numbers]]
        _, texts = np.unique(measures["words"][numbers], return_inverse=True)
        pairs = np.unique(texts << 32 | self.captions.image_rows[numbers])
        sharers = np.zeros(len(self.captions), np.int64)
        sharers[numbers] = np.bincount(pairs >> 32)[texts]
        return sharers


def _measures(cache: Cache, source: str, captions: Captions) -> np.ndarray:
    """For each caption: a hash of its words, whether it is empty, and its kind of garbage or -1."""

    def build(draft: Draft) -> dict[str, Any]:
        measures = np.zeros(len(captions), _MEASURES)
        for start in range(0, len(captions), _CAPTIONS_AT_ONCE):
            block = measures[start : start + _CAPTIONS_AT_ONCE]
            texts = captions.texts(np.arange(start, start + len(block)))
            block["words"] = hash_names(map(words_of, texts))
            block["is_empty"] = [text.strip(" .-_?").lower() in _PLACEHOLDERS for text in texts]
            block["garbage"] = _garbage_kinds(texts)
        np.save(draft.folder / "measures.npy", measures)
        return {"captions": len(captions)}

    entry = cache.entry("caption-checks", source, {"version": VERSION}, captions.digest, build)
    return entry.mapped("measures.npy").array


def _garbage_kinds(texts: list[str]) -> np.ndarray:
    from datamodules.text.quality.characters import Turns
    from datamodules.text.quality.garbage import garbage_scores

    characters = np.frombuffer(bytearray("".join(texts), "utf-32-le"), np.uint32)
    bounds, firsts = np.cumsum([0, *map(len, texts)]), np.arange(len(texts) + 1)
    scores = garbage_scores(Turns(characters, bounds, np.ones(len(texts), bool), firsts))
    is_garbage = scores >= np.array([checks.THRESHOLDS[kind] for kind in checks.GARBAGE])
    return np.where(is_garbage.any(1), is_garbage.argmax(1), -1)


def encode_captions(candidates: Candidates, merge_copies: bool) -> Captions:
    """Every image that is left in the training, validation and test splits has a caption."""
    samples = candidates.samples
    texts = samples.rows["caption"].to_pylist() if len(samples.rows) else []
    found = [texts[start:stop] for start, stop in pairwise(samples.starts.tolist())]
    _drop_uncaptioned(candidates)
    by_image = _without_blanks(found, candidates)
    if "train" in candidates.rows:
        _merge_copies(by_image, candidates, merge_copies)
    return Captions(by_image)


def _drop_uncaptioned(candidates: Candidates) -> None:
    samples = candidates.samples
    has_caption, train = np.diff(samples.starts) > 0, samples.in_split("train")
    if len(train) and not has_caption[train].any():
        raise DataError(
            f"None of the training images in {samples.source} has a caption. {WHERE_CAPTIONS_GO}"
        )
    candidates.leave_out_bare_splits(has_caption)
    if are_files := "problem" in samples.rows.column_names:
        pairs = zip(samples.sample_of_row, samples.rows["problem"].to_pylist(), strict=True)
        problems = {int(row): problem for row, problem in pairs if problem}
        candidates.drop("unreadable caption", problems, remedy="Save the captions as UTF-8 text.")
    # A table may list only some of the images on purpose.
    bare = np.flatnonzero(~has_caption)
    candidates.drop("uncaptioned", bare, "it has no caption", WHERE_CAPTIONS_GO, not are_files)


def _without_blanks(by_image: list[list[str]], candidates: Candidates) -> list[list[str]]:
    """An empty caption is never drawn for an image that has others."""
    is_partly_blank = np.array(["" in own and any(own) for own in by_image])
    for split, rows in candidates.rows.items():
        names = Selection(candidates.samples.paths, rows[is_partly_blank[rows]])
        candidates.report.add(EMPTY, "noted", split, names, "only its other captions are used")
    return [list(filter(None, own)) or own[:1] for own in by_image]


def _merge_copies(by_image: list[list[str]], candidates: Candidates, merge: bool) -> None:
    """Flags the copies whose captions differ. With `merge`, the first gets the captions of all."""
    rows, paths = candidates.rows["train"], candidates.samples.paths
    hashes = identities(candidates.store.records)[rows]
    _, positions, groups = np.unique(hashes, return_index=True, return_inverse=True)
    firsts = rows[positions][groups]
    clashes: dict[int, int] = {}
    known: dict[int, set[str]] = {}
    merged: dict[int, str] = {}
    is_copy = rows != firsts
    for row, first in zip(rows[is_copy].tolist(), firsts[is_copy].tolist(), strict=True):
        if first not in known:
            known[first] = set(map(words_of, by_image[first]))
        new = [text for text in by_image[row] if text and words_of(text) not in known[first]]
        if new and any(by_image[first]):
            clashes.setdefault(first, row)
        if new and merge:
            known[first].update(map(words_of, new))
            by_image[first] = [*filter(None, by_image[first]), *new]
            merged[row] = f"same pixels as {paths.short[first]}, which gets its captions too"
    candidates.drop("duplicate", merged, requested=True)
    if 2 * len(clashes) > len(positions) > 1:
        candidates.report.note("Most images come several times, each time with another caption.")
        return
    rows, twins = np.array(sorted(clashes.items()), np.int64).reshape(-1, 2).T
    reasons = [
        f"it is {by_image[row][0]!r:.60}, but its copy {paths.short[twin]} is "
        f"{by_image[twin][0]!r:.60}"
        for row, twin in zip(rows, twins, strict=True)
    ]
    items, others = Selection(paths, rows), Selection(paths, twins)
    candidates.report.add(CLASHING, "flagged", "train", items, reasons, rows=rows, twins=others)
