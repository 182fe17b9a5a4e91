"""Text files that list the images of a split, such as train.txt and val.txt."""

import io
import os
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence

import numpy as np

from datamodules.common.names import column_key, split_named
from datamodules.common.plain_text import some
from datamodules.errors import DataError
from datamodules.images.samples.listing import Listing
from datamodules.images.samples.matching import Matcher
from datamodules.preparing.split_columns import NO_SPLIT, SPLITS
from datamodules.sources.files import File


def find(
    listing: Listing, voc_folder: str = "Main", used: Collection[str] = ()
) -> dict[str, list[str]]:
    """The lists among the listing's files, by split. Of Pascal VOC's, one folder counts.

    `used` are the files that hold annotations, which are no such lists.
    """
    lists, used = defaultdict(list), set(used)
    for path in listing.other_files(".txt"):
        folder, name = os.path.split(path)
        parent, own = (part.lower() for part in ("", *folder.split("/"))[-2:])
        if path in used or (parent == "imagesets" and own != voc_folder.lower()):
            continue
        key = column_key(name[: -len(".txt")]).removesuffix("list")
        if split := "train" if key == "trainval" else split_named(key):
            lists[split].append(path)
    return dict(lists)


def follow(listing: Listing, matcher: Matcher, lists: Mapping[str, Sequence[str]]) -> np.ndarray:
    """Each picture's split by the lists, or `NO_SPLIT`. An image that is in two is held out.

    `lists` has the text files and the folders of each split.
    """
    ledger, splits = listing.report.ledger, np.full(len(listing), NO_SPLIT, np.int8)
    members: dict[str, np.ndarray] = {}
    taken = []
    for split in SPLITS:
        members[split] = np.zeros(len(listing), bool)
        for path in lists.get(split, ()):
            is_ignored = not ledger.open({os.path.basename(path): path})
            if not is_ignored and len(images := _images_in(listing, matcher, path, split)):
                members[split][images] = True
                taken.append(listing.short(path))
    for number, split in enumerate(SPLITS):
        # Small sets name their training images for validation too, for want of others.
        if split == "train" or (members[split] != members["train"]).any():
            splits[members[split]] = number
    if taken:
        ledger.note_choice("Split", f"the lists {some(taken)}", "ignore= to their file names")
    return splits


def _images_in(listing: Listing, matcher: Matcher, path: str, split: str) -> np.ndarray:
    file = File(path)
    if file.is_folder():
        prefix = os.path.join(path, "")
        return np.flatnonzero([name.startswith(prefix) for name in listing.images.names])
    lines = list(dict.fromkeys(read_lines(file)))
    folder, row_splits = file.parent.path, [split] * len(lines)
    # More may follow the name, such as a class or the path of a mask.
    first_words = [line.split()[0] for line in lines]
    for names in (lines, first_words):
        images, ambiguous = matcher.find(names, folder, row_splits=row_splits)
        if ambiguous:
            raise DataError(
                f"{names[min(ambiguous)]!r} in {path} fits several images. Give their folders "
                f"too, or pass ignore={[file.name]}."
            )
        if (images >= 0).any():
            break
    return images[images >= 0]


def read_lines(file: File) -> list[str]:
    """The lines that are neither blank nor comments."""
    try:
        with file.open() as stream:
            lines = map(str.strip, io.TextIOWrapper(stream, "utf-8-sig"))
            return [line for line in lines if line and not line.startswith("#")]
    except UnicodeDecodeError:
        raise DataError(f"{file} is not UTF-8 text. Save it as UTF-8.") from None
