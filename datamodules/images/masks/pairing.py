"""Tells masks from images by their paths, and finds the masks of each image."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import lru_cache

from datamodules.common.names import split_named
from datamodules.images.listing.matching import stem_of
from datamodules.images.listing.other_layouts import (
    IMAGE_FOLDER,
    IMAGE_WORD,
    MASK_AFFIX,
    MASK_FOLDER,
    MASK_WORD,
    other_words,
)

_ROLE_IN_A_NAME = re.compile(
    rf"_gt(?:fine|coarse)_\w+$|_leftimg8bit$|[ _.-](?:{MASK_WORD})(?:[ _-]?\d)?$"
    rf"|(?<![a-z])(?:{MASK_WORD}|{IMAGE_WORD})(?![a-z])"
)
_LAST_WORD = re.compile(r"[ _.-][a-z]\w*?$")
_FOLDERS_REMEMBERED = 4096


def masks_among(paths: Sequence[str]) -> set[str]:
    """Those in a folder such as masks/ or, without any, those with a name such as x_mask.png."""
    in_folders = {path for path in paths if _is_mask_folder(posixpath.dirname(path))}
    if 0 < len(in_folders) < len(paths):
        return in_folders
    named = {path for path in paths if MASK_AFFIX.search(_stem(path))}
    return named if len(named) < len(paths) else set()


@lru_cache(_FOLDERS_REMEMBERED)
def _is_mask_folder(folder: str) -> bool:
    """The innermost name that says anything decides, as in segmentation/images."""
    for name in reversed(folder.lower().split("/")):
        if MASK_FOLDER.search(name):
            return True
        if IMAGE_FOLDER.search(name):
            return False
    return False


@lru_cache(_FOLDERS_REMEMBERED)
def split_of_folder(folder: str) -> str | None:
    """The split that a relative folder names, as "images/val" and "trainannot" do."""
    for name in folder.split("/"):
        words = [word for word in other_words(name) if split_named(word) != "predict"]
        if split := split_named(name) or next(filter(None, map(split_named, words)), None):
            return split
    return None


def pair(images: Sequence[str], masks: Sequence[str]) -> dict[str, list[str]]:
    """The masks that fit each image best. A closer match of the names goes first."""
    pairs: dict[str, list[str]] = {}
    readings: list[tuple[Callable[[str], str], Callable[[str], str]]] = [
        (_stem, _stem),
        (_subject, _subject),
        (_stem, _without_last_word),
    ]
    for match in (_in_like_folders, _in_any_folders):
        for image_key, mask_key in readings:
            taken = {mask for own in pairs.values() for mask in own}
            free_masks = _grouped([mask for mask in masks if mask not in taken], mask_key)
            namesakes = _grouped(images, image_key)
            for key in namesakes.keys() & free_masks.keys():
                for image, own in match(namesakes[key], free_masks[key]).items():
                    pairs.setdefault(image, own)
            if len(pairs) == len(images):
                return pairs
    return pairs


def _in_like_folders(images: list[str], masks: list[str]) -> dict[str, list[str]]:
    by_place = _grouped(masks, _place)
    return {image: by_place[_place(image)] for image in images if _place(image) in by_place}


def _in_any_folders(images: list[str], masks: list[str]) -> dict[str, list[str]]:
    """Only where the name is the only one in its split. A mask never crosses to another split."""
    by_split, pairs = _grouped(masks, _split), {}
    for split, (image, *namesakes) in _grouped(images, _split).items():
        fitting = by_split.get(split)
        if fitting is None and len(images) == 1:
            fitting = by_split.get("") if split else masks
        if fitting and not namesakes:
            pairs[image] = fitting
    return pairs


def _grouped(paths: Sequence[str], key: Callable[[str], str]) -> dict[str, list[str]]:
    groups = defaultdict(list)
    for path in paths:
        groups[key(path)].append(path)
    return dict(groups)


def _stem(path: str) -> str:
    """Also of "photo.jpg.png"."""
    return stem_of(stem_of(path.rpartition("/")[2])).casefold()


def _subject(path: str) -> str:
    """What "img_7.jpg" and "7_mask.png" have in common."""
    return "_".join(re.findall(r"[^\W_]+", _ROLE_IN_A_NAME.sub("", _stem(path)))) or "unnamed"


def _without_last_word(path: str) -> str:
    """For a suffix of the set's own, as in "7_L.png". It is "" if the name has none."""
    stem = _stem(path)
    start = max(map(stem.rfind, " _.-"))
    return stem[:start] if _LAST_WORD.fullmatch(stem, max(start, 0)) else ""


def _split(path: str) -> str:
    return split_of_folder(path.rpartition("/")[0]) or ""


def _place(path: str) -> str:
    return _place_of_folder(path.rpartition("/")[0])


@lru_cache(_FOLDERS_REMEMBERED)
def _place_of_folder(folder: str) -> str:
    """What "train/images" and "masks/training" have in common."""
    return "/".join(sorted(split_named(word) or word for word in other_words(folder)))
