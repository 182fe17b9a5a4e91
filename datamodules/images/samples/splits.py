"""Decides each image's split: by arguments, by tables and lists such as val.txt, and by folders."""

import os
import re
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence

import numpy as np

from datamodules.common.names import column_key, split_named, splits_of_siblings
from datamodules.common.plain_text import some
from datamodules.errors import DataError
from datamodules.images.samples.listing import Listing
from datamodules.images.samples.matching import NO_IMAGE, Matcher
from datamodules.images.samples.reading import Reading
from datamodules.images.samples.user_tables import IMAGE_PATH, read_lines
from datamodules.preparing.split_columns import NO_SPLIT, SPLITS
from datamodules.sources.files import File

TRAIN = SPLITS.index("train")

_MOST_TEXT_FILES = 200  # With more, there is one for each image.
# A line is an image's name, or starts with one. More may follow, such as a class or a mask.
_NAME_FORMS = [
    re.compile(rf"""["']?({name})""", re.IGNORECASE)
    for name in (".*", rf"{IMAGE_PATH}(?![\w./])", r"""[^\s,;|"']+""")
]


def decide_splits(
    listing: Listing,
    matcher: Matcher,
    reading: Reading,
    stated: np.ndarray,
    may_be_sample: np.ndarray,
) -> np.ndarray:
    """Each picture's split, or `NO_SPLIT` if it is no sample. `stated` is that by the tables.

    An argument decides first, then what tables and lists say, and then the folder. An image that
    they put into several splits is held out.
    """
    report, folders = listing.report, listing.folders
    if reading.folder_splits:
        numbers = list(map(SPLITS.index, reading.folder_splits))
        stated = np.maximum(stated, listing.by_folder(numbers, np.int8))
    listed = _follow_lists(listing, matcher, reading.split_lists or {})
    is_unlisted = (listed == TRAIN).any() & (listed == NO_SPLIT)
    stated = np.maximum(stated, listed)
    by_folder = listing.by_folder([SPLITS.index(own.split or "train") for own in folders], np.int8)
    in_root = listing.by_folder([folder.given == "train" for folder in folders], bool)
    splits = np.where(in_root & (stated != NO_SPLIT), stated, by_folder)
    follows_folder = in_root & (splits == by_folder) & (splits != TRAIN) & (listed == NO_SPLIT)
    _note_split_folders(listing, may_be_sample & follows_folder)

    # A split that the user gave by itself replaces the one inside the root.
    given = [SPLITS.index(own.given) for own in folders if own.given not in (None, "train")]
    is_unused = in_root & (np.isin(splits, given) | (is_unlisted & (splits == TRAIN)))
    unused = [listing.images.names[row] for row in np.flatnonzero(is_unused & may_be_sample)]
    report.add("unused", "skipped", "train", unused, "it is in none of the splits in use")
    return np.where(may_be_sample & ~is_unused, splits, np.int8(NO_SPLIT))


def _note_split_folders(listing: Listing, follows_folder: np.ndarray) -> None:
    places: dict[str | None, str] = {}
    for number in np.unique(listing.folder_of[follows_folder]).tolist():
        places.setdefault(listing.folders[number].split, listing.folders[number].split_by)
    if places:
        taken = ", ".join(f"{places[split]!r} for {split}" for split in SPLITS if split in places)
        listing.report.ledger.note_choice("Split", taken, "val= or test=")


def find_lists(
    listing: Listing, voc_folder: str = "Main", used: Collection[str] = ()
) -> dict[str, list[str]]:
    """The lists among the listing's files, by split. Of Pascal VOC's, one folder counts.

    `used` are the files that hold annotations, which are no such lists.
    """
    stems, used = {}, set(used)
    for path in listing.other_files(".txt"):
        folder, name = os.path.split(path)
        parent, own = (part.lower() for part in ("", *folder.split("/"))[-2:])
        if path not in used and (parent != "imagesets" or own == voc_folder.lower()):
            stems[path] = name[: -len(".txt")]
    splits = {stem: _split_of_list(stem) for stem in stems.values()}
    # Beside train.txt, Pascal VOC's cat_train.txt is only about one class.
    if not any(splits.values()) and len(splits) <= _MOST_TEXT_FILES:
        splits |= splits_of_siblings(list(splits))
    lists = defaultdict(list)
    for path, stem in stems.items():
        if split := splits[stem]:
            lists[split].append(path)
    return dict(lists)


def _split_of_list(stem: str) -> str | None:
    return split_named(column_key(stem).replace("list", "").replace("trainval", "train"))


def _follow_lists(
    listing: Listing, matcher: Matcher, lists: Mapping[str, Sequence[str]]
) -> np.ndarray:
    """Each picture's split by the lists, or `NO_SPLIT`. An image that is in two is held out."""
    ledger, splits = listing.report.ledger, np.full(len(listing), NO_SPLIT, np.int8)
    members = {split: np.zeros(len(listing), bool) for split in SPLITS}
    is_trained_on = np.zeros(len(listing), bool)
    taken: list[str] = []
    for split in SPLITS:
        found = []
        for path in lists.get(split, ()):
            name = listing.short(path)
            spellings = dict.fromkeys([name, os.path.basename(path)])
            if ledger.open(spellings) != spellings:
                continue
            if not len(images := _images_in(listing, matcher, path, split)):
                ledger.close([name], "list", listing.source)
                continue
            members[split][images] = True
            found.append(name)
            if split == "train" and "trainval" not in column_key(name):
                is_trained_on[images] = True
        # Lists such as val1.txt and val2.txt may be those of different runs, and not parts of one.
        if split != "train" and len(found) > 1 and (members[split] & is_trained_on).any():
            later = [listing.short(path) for paths in lists.values() for path in paths[1:]]
            raise DataError(
                f"The lists in {listing.source} split the same images in several ways. Leave out "
                f"all but one for each split, as in ignore={later}."
            )
        taken += found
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
    lines, found = read_lines(file), [np.empty(0, np.int32)]
    for form in _NAME_FORMS:
        name_of = {line: match[1] if (match := form.match(line)) else "" for line in lines}
        names = list(dict.fromkeys(name_of.values()))
        images, ambiguous = matcher.find(names, file.parent.path, row_splits=[split] * len(names))
        if ambiguous:
            raise DataError(
                f"{names[min(ambiguous)]!r} in {path} fits several images. Give their folders "
                f"too, or pass ignore={[file.name]}."
            )
        found.append(images[images != NO_IMAGE])
        unmatched = {names[at] for at in np.flatnonzero(images == NO_IMAGE).tolist()}
        lines = [line for line, name in name_of.items() if name in unmatched]
    return np.concatenate(found)


def groups_in_names(listing: Listing, images: np.ndarray, expression: str) -> list[str]:
    """`group_by` as a regular expression, on the file names or else on their paths."""
    try:
        pattern = re.compile(expression)
    except re.error as error:
        raise DataError(
            f"group_by={expression!r} is neither a column nor a regular expression ({error}). "
            "An example: r'(patient\\d+)_'."
        ) from None
    paths = list(listing.short_names.take(images))
    for names in ([path.rpartition("/")[2] for path in paths], paths):
        matches = map(pattern.search, names)
        groups = ["/".join(match.groups("") or [match[0]]) if match else "" for match in matches]
        if len(set(groups) - {""}) > 1:
            return groups
    raise DataError(
        f"group_by={expression!r} is no column, and as a regular expression it finds fewer than "
        f"two groups in names like {paths[0]!r}. Put the part that names the group in brackets, "
        "as in r'(patient\\d+)_'."
    )
