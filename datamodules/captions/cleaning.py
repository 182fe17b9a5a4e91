"""From the captions that were found to the splits: what is dropped, merged and flagged."""

import numpy as np

from datamodules.captions.faults import CLASHING, EMPTY, words_of
from datamodules.captions.found import FoundCaptions
from datamodules.captions.texts import Captions
from datamodules.errors import DataError
from datamodules.images.splits import PhotoSplitter
from datamodules.preparing.split_data import Selection, Splits

WHERE_CAPTIONS_GO = (
    "Put a .txt file beside each image, or a metadata.jsonl among them, or pass captions=."
)


def refuse_uncaptioned(found: FoundCaptions) -> None:
    """Raises before any image is decoded, if there is nothing to train on."""
    rows = found.listing.rows_of("train").tolist()
    if rows and not found.unreadable and not any(found.by_image[row] for row in rows):
        raise DataError(
            f"None of the training images in {found.listing.source} has a caption. "
            f"{WHERE_CAPTIONS_GO}"
        )


def captioned_splits(found: FoundCaptions, splitter: PhotoSplitter) -> tuple[Splits, Captions]:
    """Every image of the training, validation and test splits has at least one caption."""
    _drop_uncaptioned(found, splitter)
    by_image = _without_blanks(found.by_image, splitter)
    clashes = _merge_copies(by_image, splitter)
    captions = Captions(by_image)
    splits = splitter.splits(captions, content=captions.digest.encode())
    if clashes:
        _flag_clashes(clashes, found.by_image, splits, splitter)
    return splits, captions


def _drop_uncaptioned(found: FoundCaptions, splitter: PhotoSplitter) -> None:
    def has_none(split: str) -> bool:
        rows = splitter.listing.rows_of(split).tolist()
        return not any(found.by_image[row] or row in found.unreadable for row in rows)

    if has_none("test"):
        splitter.test_is_for_predicting()
    splitter.drop("unreadable caption", found.unreadable, "Save the captions as UTF-8 text.")
    bare = {row: "it has no caption" for row, own in enumerate(found.by_image) if not own}
    splitter.drop("uncaptioned", bare, WHERE_CAPTIONS_GO, requested=found.from_table)
    if "val" in splitter.rows and found.from_table and has_none("val"):
        del splitter.rows["val"]
        splitter.report.note("No validation image has a caption, so that split is not used.")


def _without_blanks(by_image: list[list[str]], splitter: PhotoSplitter) -> list[list[str]]:
    """An empty caption is never drawn for an image that has others."""
    cleaned = [list(filter(None, own)) or own[:1] for own in by_image]
    is_partly_blank = np.array(["" in own and any(own) for own in by_image])
    for split, rows in splitter.rows.items():
        names = Selection(splitter.listing.originals.names, rows[is_partly_blank[rows]])
        splitter.report.add(EMPTY, "noted", split, names, "only its other captions are used")
    return cleaned


def _merge_copies(by_image: list[list[str]], splitter: PhotoSplitter) -> dict[int, int]:
    """Gives the first copy of a training image the captions of all, unless `clean` is off.

    Returns:
        For each first copy that has one, a later copy with other captions.
    """
    if "train" not in splitter.rows:
        return {}
    rows = splitter.rows["train"]
    identities = splitter.cleaner.identities[rows]
    _, places, groups = np.unique(identities, return_index=True, return_inverse=True)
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
        if new and splitter.clean:
            known[first].update(map(words_of, new))
            by_image[first] = [*filter(None, by_image[first]), *new]
            name = splitter.listing.short_names[first]
            merged[row] = f"same pixels as {name}, which gets its captions too"
    splitter.drop("duplicate", merged, requested=True)
    if 2 * len(clashes) > len(places) > 1:
        splitter.report.note("Most images come several times, each time with another caption.")
        return {}
    return clashes


def _flag_clashes(
    clashes: dict[int, int], by_image: list[list[str]], splits: Splits, splitter: PhotoSplitter
) -> None:
    train, short_names = splits["train"], splitter.listing.short_names
    rows = np.intersect1d(list(clashes), train.rows.array())
    twins = np.array([clashes[row] for row in rows.tolist()], np.int64)
    reasons = [
        f"it is {by_image[row][0]!r:.60}, but its copy {short_names[twin]} is "
        f"{by_image[twin][0]!r:.60}"
        for row, twin in zip(rows.tolist(), twins.tolist(), strict=True)
    ]
    items, others = train.names_of(rows), train.names_of(twins)
    splitter.report.add(CLASHING, "flagged", "train", items, reasons, rows=rows, twins=others)
