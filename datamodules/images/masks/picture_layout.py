"""Lists a set whose masks are picture files."""

import os
from collections import Counter
from collections.abc import Collection, Mapping
from fnmatch import fnmatchcase
from pathlib import Path

import numpy as np

from datamodules.common.names import split_named
from datamodules.errors import DataError, MissingFileError
from datamodules.images.annotations.text_files import read_lines
from datamodules.images.listing.matching import stem_of
from datamodules.images.masks import pairing
from datamodules.images.masks.class_files import read_class_names
from datamodules.images.masks.folders import Folders
from datamodules.images.masks.originals import MaskListing
from datamodules.images.masks.pictures import MaskPictures
from datamodules.sources.files import File, common_folder

_VOC_CLASSES, _VOC_LISTS = "/SegmentationClass/", "imagesets/segmentation"


def usual_masks(folders: Folders) -> set[str]:
    """The pictures whose paths say that they are masks."""
    found = set()
    for split, root in folders.roots.items():
        prefix = os.path.join(root, "")
        own = [path for path, given in folders.pictures.items() if given == split]
        names = pairing.masks_among([path.removeprefix(prefix) for path in own])
        found |= {prefix + name for name in names}
    return found


def named_masks(folders: Folders, given: str) -> set[str]:
    """The pictures that `masks=` means: those in a folder, with a suffix, or of a pattern."""
    inside = {
        path: "/" + path.removeprefix(os.path.join(folders.roots[split], ""))
        for path, split in folders.pictures.items()
    }
    folder = f"/{given.strip('/')}/"
    found = {path for path, name in inside.items() if folder in name}
    if not found and (place := folders.named(given)):
        prefix = os.path.join(place, "")
        found = {path for path in inside if path.startswith(prefix)} or {*folders.add(File(place))}
    for pattern in (f"*{given}", f"*{given}.*"):
        found = found or {path for path, name in inside.items() if fnmatchcase(name, pattern)}
    if not found:
        raise MissingFileError(
            f"masks={given!r} is no file or folder in {folders.root} or in {os.getcwd()}, and no "
            "picture's name ends like that. Check the path."
        )
    return found


def list_pairs(folders: Folders, masks: set[str], unwanted: Collection[str] = ()) -> MaskListing:
    """`unwanted` are other masks, which are no images either."""
    if of_classes := {path for path in masks if _VOC_CLASSES in path}:
        masks, unwanted = of_classes, {*unwanted, *masks}
    folders.skip("unused", set(unwanted) - masks, "a mask of another kind; see masks=")
    images = [path for path in folders.pictures if path not in masks and path not in unwanted]
    if not images:
        raise DataError(f"All pictures in {folders.root} are masks. Check the root and masks=.")
    pairs = _pairs(folders, images, masks)
    example = min(pairs)
    taken = (
        f"files such as {folders.examples(pairs[example][:1])} for {folders.examples([example])}"
    )
    folders.report.ledger.note_choice("the masks", taken, "masks=")
    paired = {mask for own in pairs.values() for mask in own}
    folders.skip("no image", masks - paired, "a mask whose image was not found")

    lists = [path for path in folders.others if os.path.dirname(path).lower().endswith(_VOC_LISTS)]
    splits = _follow_lists(folders, folders.splits_of(images), lists)
    names, name_files = read_class_names(folders)
    listing = folders.listing(splits, {*lists, *name_files})

    own_masks = [pairs.get(path, []) for path in listing.originals.names]
    used = sorted({own[0] for own in own_masks if len(own) == 1})
    if not used:
        return MaskListing(listing, None)
    numbers = {path: number for number, path in enumerate(used)}
    places = np.array([numbers[own[0]] if len(own) == 1 else -1 for own in own_masks])
    torn = {
        row: f"{folders.examples(own)} could each be its mask"
        for row, own in enumerate(own_masks)
        if len(own) > 1
    }
    pictures = MaskPictures(folders.files(used, ["train"] * len(used)).originals, places)
    return MaskListing(listing, pictures, names, torn, is_partly_annotated=bool(of_classes))


def _pairs(folders: Folders, images: list[str], masks: set[str]) -> dict[str, list[str]]:
    """Refuses a layout in which most images have several masks, or most masks several images."""
    top = common_folder([*{os.path.dirname(path) for path in (*images, *masks)}])
    short = ([path[len(top) :] for path in paths] for paths in (images, sorted(masks)))
    pairs = {top + image: [top + m for m in own] for image, own in pairing.pair(*short).items()}
    if not pairs:
        raise DataError(
            f"In {folders.root}, no mask is named like an image. The masks are "
            f"{folders.examples(sorted(masks))}, and the images {folders.examples(images)}. Give "
            "each mask its image's name, or say which files are the masks with masks=."
        )
    torn = sorted(image for image, own in pairs.items() if len(own) > 1)
    if 2 * len(torn) > len(pairs):
        raise DataError(
            f"In {folders.root}, {folders.examples(pairs[torn[0]])} could each be the mask of "
            f"{folders.examples(torn[:1])}. Pass the folder or the suffix of one kind as masks=."
        )
    uses = Counter(own[0] for own in pairs.values())
    shared = sorted(mask for mask, count in uses.items() if count > 1)
    if 2 * len(shared) > len(uses):
        rivals = sorted(image for image, own in pairs.items() if own[0] == shared[0])
        raise DataError(
            f"In {folders.root}, {folders.examples(rivals)} could each be the image of "
            f"{folders.examples(shared[:1])}. Pass the folder of one kind as root, and that of "
            "the masks as masks=."
        )
    return pairs


def _follow_lists(
    folders: Folders, splits: dict[str, str], lists: list[str]
) -> Mapping[str, str | None]:
    """Pascal VOC's lists of names. An image that is listed for two splits is held out."""
    listed: dict[str, str] = {}
    for split in ("train", "val", "test"):
        for path in lists:
            name = Path(path).stem
            if split_named(name) == split or (name, split) == ("trainval", "train"):
                listed |= dict.fromkeys(map(stem_of, read_lines(path)), split)
    if not listed:
        return splits
    taken = f"the lists in {folders.examples([os.path.dirname(lists[0])])}"
    folders.report.ledger.note_choice("the split", taken, "val= or test=")
    unlisted = None if "train" in listed.values() else "train"
    in_root = [path for path in splits if folders.pictures[path] == "train"]
    return {**splits, **{p: listed.get(stem_of(os.path.basename(p)), unlisted) for p in in_root}}
