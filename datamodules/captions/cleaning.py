"""From the captions that were read to those in use: what is dropped, merged and flagged."""

from itertools import pairwise

import numpy as np

from datamodules.captions.faults import CLASHING, EMPTY, words_of
from datamodules.captions.reading import WHERE_CAPTIONS_GO
from datamodules.captions.texts import Captions
from datamodules.errors import DataError
from datamodules.images.storage.copies import identities
from datamodules.images.target import Candidates
from datamodules.preparing.split_data import Selection


def encode_captions(candidates: Candidates, merge_copies: bool) -> Captions:
    """Every image that is left in the training, validation and test splits has a caption."""
    samples = candidates.samples
    texts = samples.rows["caption"].to_pylist() if len(samples.rows) else []
    found = [texts[start:stop] for start, stop in pairwise(samples.starts.tolist())]
    _drop_uncaptioned(candidates)
    by_image = _without_blanks(found, candidates)
    if "train" in candidates.rows:
        clashes = _merge_copies(by_image, candidates, merge_copies)
        _flag_clashes(clashes, found, candidates)
    return Captions(by_image)


def _drop_uncaptioned(candidates: Candidates) -> None:
    samples = candidates.samples
    has_caption, train = np.diff(samples.starts) > 0, samples.in_split("train")
    if len(train) and not has_caption[train].any():
        raise DataError(
            f"None of the training images in {samples.source} has a caption. {WHERE_CAPTIONS_GO}"
        )
    candidates.leave_out_bare_splits(has_caption)
    are_files = any(details.get("is_text") for details in samples.details)
    if are_files:
        pairs = zip(
            samples.sample_of_row.tolist(), samples.rows["problem"].to_pylist(), strict=True
        )
        problems = {row: problem for row, problem in pairs if problem}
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


def _merge_copies(by_image: list[list[str]], candidates: Candidates, merge: bool) -> dict[int, int]:
    """With `merge`, gives the first copy of a training image the captions of all.

    Returns:
        For each first copy that has one, a later copy with other captions.
    """
    rows = candidates.rows["train"]
    hashes = identities(candidates.store.records)[rows]
    _, places, groups = np.unique(hashes, return_index=True, return_inverse=True)
    firsts = rows[places][groups]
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
            name = candidates.samples.paths.short[first]
            merged[row] = f"same pixels as {name}, which gets its captions too"
    candidates.drop("duplicate", merged, requested=True)
    if 2 * len(clashes) > len(places) > 1:
        candidates.report.note("Most images come several times, each time with another caption.")
        return {}
    return clashes


def _flag_clashes(
    clashes: dict[int, int], by_image: list[list[str]], candidates: Candidates
) -> None:
    paths, rows = candidates.samples.paths, np.array(sorted(clashes), np.int64)
    twins = np.array([clashes[row] for row in rows.tolist()], np.int64)
    reasons = [
        f"it is {by_image[row][0]!r:.60}, but its copy {paths.short[twin]} is "
        f"{by_image[twin][0]!r:.60}"
        for row, twin in zip(rows.tolist(), twins.tolist(), strict=True)
    ]
    items, others = Selection(paths, rows), Selection(paths, twins)
    candidates.report.add(CLASHING, "flagged", "train", items, reasons, rows=rows, twins=others)
