"""Finds the masks of a folder by their names, and the files that name their classes."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from typing import Any

import numpy as np
import pyarrow as pa

from datamodules.common.missing import cell_text
from datamodules.common.names import (
    COLUMNS,
    IMAGE_ENDINGS,
    MASK_ENDINGS,
    find_column,
    role_of_folder,
)
from datamodules.common.plain_text import some
from datamodules.errors import DataError, MissingFileError
from datamodules.images.annotations.finding import has_run_lengths, start_and_end
from datamodules.images.masks import colours
from datamodules.images.masks.originals import BACKGROUND
from datamodules.images.samples.listing import Annotations, Listing
from datamodules.images.samples.matching import NO_IMAGE, Matcher, is_image_name, stem_of
from datamodules.images.samples.reading import OTHER_LAYOUTS, MissingTarget, Reading
from datamodules.images.samples.user_tables import read_lines
from datamodules.preparing.split_data import Selection
from datamodules.readers.json_rows import read_json
from datamodules.readers.table import read_table
from datamodules.sources import folders
from datamodules.sources.files import File

_MASK_WORD = f"(?:{'|'.join(MASK_ENDINGS)})s?"
# As in "7_mask", "7_mask_1" and "mask_7".
_ENDING = re.compile(rf"[ _.-]{_MASK_WORD}(?:[ _-]?\d+)?$", re.IGNORECASE)
_PREFIX = re.compile(rf"{_MASK_WORD}(?=[ _.-]?\d)", re.IGNORECASE)
_LAST_WORD = re.compile(r"[ _.-][a-zA-Z][a-zA-Z\d]*$")

_COCO_SHAPE = re.compile(rb'"segmentation"\s*:\s*(?:\{|\[[\s\[]*\d)')
_FILES_TO_OPEN = 20

_VOC_MASKS = "SegmentationClass"
_VOC_PATH = re.compile(rf"VOC20\d\d/{_VOC_MASKS}/")
_VOC_CLASSES = (
    *(BACKGROUND, "aeroplane", "bicycle", "bird", "boat", "bottle", "bus", "car", "cat", "chair"),
    *("cow", "diningtable", "dog", "horse", "motorbike", "person", "pottedplant", "sheep", "sofa"),
    *("train", "tvmonitor"),
)
_CLASS_FILES = (
    *("_classes.csv", "class_dict.csv", "label_class_dict.csv"),
    *("labelmap.txt", "class_names.txt", "id2label.json"),
)
_VALUE_COLUMNS = ("pixel value", "value", "id", "index")
_NAME_COLUMNS = ("class", "name", "class name", "class names", "label")


def folder_outside(given: str, roots: Sequence[File]) -> File | None:
    """The folder of pictures that `masks=` names, if listing the roots does not find it."""
    places = [*(folders.inside(root, given) for root in roots), File.at(given)]
    place = next((place.absolute() for place in places if place.is_folder()), None)
    prefixes = tuple(os.path.join(root, "") for root in roots)
    if not roots or place is None or os.path.join(place, "").startswith(prefixes):
        return None
    names: Any = (name for _, _, names in os.walk(place, followlinks=True) for name in names)
    if not os.path.isdir(place):
        names = folders.list_folder(place).stamps
    return place if any(map(is_image_name, names)) else None


def usual_masks(listing: Listing) -> np.ndarray:
    """Marks the pictures whose folders, or else whose names, say that they are masks."""
    is_mask, root_of = np.zeros(len(listing), bool), listing.images.names.roots
    for root in range(len(listing.roots)):
        paths = [folder.parts for folder in listing.folders if folder.root == root]
        wrapper = len(os.path.commonprefix(paths))  # noqa: RUF071
        by_folder = [_holds_masks(folder.parts[wrapper:]) for folder in listing.folders]
        in_folders = listing.by_folder(by_folder, bool) & (root_of == root)
        if in_folders.any():
            is_mask |= in_folders
        else:
            is_mask[_named_like_masks(listing, np.flatnonzero(root_of == root))] = True
    return is_mask


def _holds_masks(parts: Sequence[str]) -> bool:
    """The innermost conventional name decides, as in segmentation/images."""
    return next(filter(None, map(role_of_folder, reversed(parts))), None) == "masks"


def _named_like_masks(listing: Listing, pictures: np.ndarray) -> list[int]:
    """Photos may be called "face_mask.jpg" too, but then no other picture is their image."""
    stems = [_stem(name) for name in listing.short_names.take(pictures)]
    marked = [at for at, stem in enumerate(stems) if _ENDING.search(stem) or _PREFIX.match(stem)]
    others = set(stems) - {stems[at] for at in marked}
    has_image = (not others.isdisjoint(_image_names(stems[at], "")) for at in marked)
    return pictures[marked].tolist() if any(has_image) else []


def _stem(path: str) -> str:
    return stem_of(path.rpartition("/")[2])


def _image_names(stem: str, ending: str) -> Iterator[str]:
    """What the image of a mask may be called, from the closest name on."""
    yield stem
    if ending and stem.endswith(ending):
        bare = stem.removesuffix(ending).rstrip(" _.-")
    elif prefix := _PREFIX.match(stem):
        bare = stem[prefix.end() :].lstrip(" _.-")
        yield from (word + stem[prefix.end() :] for word in IMAGE_ENDINGS)
    else:
        bare = (_ENDING if _ENDING.search(stem) else _LAST_WORD).sub("", stem)
    for name in (bare, _LAST_WORD.sub("", bare)):  # Cityscapes has "7_gtFine_labelIds".
        yield name
        yield from (f"{name}_{word}" for word in IMAGE_ENDINGS)


def refuse_other_forms(listing: Listing, is_mask: np.ndarray) -> None:
    """Run lengths or polygons beside the pictures could be the masks too."""
    tables, documents = listing.other_files(".csv", ".tsv", ".csv.gz"), listing.other_files(".json")
    others = [path for path in tables if has_run_lengths(path, COLUMNS["run lengths"])]
    others += [p for p in documents[:_FILES_TO_OPEN] if _COCO_SHAPE.search(start_and_end(p))]
    if others:
        raise MissingTarget(
            f"{listing.source} has masks in several forms, such as "
            f"{listing.short_names[is_mask.argmax()]!r} and {listing.short(others[0])!r}. Pass the "
            "folder, the ending or the file of one as masks=.",
            not_samples=is_mask,
        )


def named_masks(listing: Listing, given: str) -> dict[int, str]:
    """The pictures in the folder `given`, or with that ending, and their paths without that folder.

    It is empty if `given` names a file, or a folder of other files.
    """
    paths, folder = [f"/{name}" for name in listing.short_names], f"/{given.strip('/')}/"
    if found := {at: path.replace(folder, "/") for at, path in enumerate(paths) if folder in path}:
        return found
    try:
        prefix = os.path.join(listing.locate(given, "masks"), "")
    except MissingFileError:
        # "x_mask_1.png" holds further objects of "x_mask.png", and must not be overlooked.
        patterns = (f"*{given}", f"*{given}.*", f"*{given}_[0-9].*")
        return {
            at: path for at, path in enumerate(paths) if any(fnmatchcase(path, p) for p in patterns)
        }
    full = enumerate(listing.images.names)
    return {at: path.removeprefix(prefix) for at, path in full if path.startswith(prefix)}


def picture_reading(
    listing: Listing, usual: np.ndarray, named: dict[int, str], given: str = ""
) -> Reading:
    """Pairs the `named` masks, or else the `usual` ones, with the images of the same name."""
    if not named and any(_VOC_MASKS in folder.parts for folder in listing.folders):
        named = named_masks(listing, _VOC_MASKS)  # Pascal VOC has masks of objects too.
    is_mask = np.isin(np.arange(len(listing)), list(named)) if named else usual
    is_image = ~is_mask & listing.by_folder([bool(own.given) for own in listing.folders], bool)
    if not is_image.any():
        raise DataError(f"All pictures in {listing.source} are masks. Check the root and masks=.")
    if (is_image & ~usual).any():  # Otherwise the images lie in a folder such as segmentation/.
        skip_other_masks(listing, is_image & usual)
        is_image &= ~usual
    if named:
        skip_other_masks(listing, is_namesake := _namesakes(listing, is_image))
        is_image &= ~is_namesake
    files = [path for path in listing.others if os.path.basename(path).lower() in _CLASS_FILES]

    def read() -> list[Annotations]:
        masks = np.flatnonzero(is_mask)
        paths = named or dict(zip(masks.tolist(), listing.short_names.take(masks), strict=True))
        images = _images_of(listing, paths, is_image, stem_of(given))
        _check_pairs(listing, masks, images, is_image)
        masks, images = masks[images != NO_IMAGE], images[images != NO_IMAGE]
        rows = pa.table({"": pa.nulls(len(masks))}).drop_columns([""])
        details = {"names": list(_class_names(listing, files, int(masks[0])).items())}
        return [Annotations(rows, "the masks", images, paired=masks, details=details)]

    return Reading(read, files, not_samples=~is_image)


def _namesakes(listing: Listing, is_image: np.ndarray) -> np.ndarray:
    """Marks the folders outside images/, such as masks_old/, that repeat a name in it."""
    roles = ["images" in map(role_of_folder, folder.parts) for folder in listing.folders]
    is_inside = listing.by_folder(roles, bool)

    def key(row: int) -> tuple[int, str | None, str]:
        folder = listing.folders[listing.folder_of[row]]
        return folder.root, folder.split, _stem(listing.short_names[row])

    outside = np.flatnonzero(is_image & ~is_inside).tolist()
    taken = set(map(key, np.flatnonzero(is_image & is_inside).tolist() if outside else ()))
    namesakes = [row for row in outside if key(row) in taken]
    return is_image & np.isin(listing.folder_of, listing.folder_of[namesakes])


def skip_other_masks(listing: Listing, is_mask: np.ndarray) -> None:
    paths = Selection(listing.images.names, np.flatnonzero(is_mask))
    listing.report.add("unused", "skipped", "train", paths, "a mask of another kind; see masks=")


def _images_of(
    listing: Listing, paths: dict[int, str], is_image: np.ndarray, ending: str
) -> np.ndarray:
    """The image of each mask, or `NO_IMAGE`."""
    root_of, groups = listing.images.names.roots, defaultdict(list)
    for mask in paths:
        folder = listing.folders[listing.folder_of[mask]]
        groups[folder.root, folder.split].append(mask)
    has_no_masks = ~np.isin(root_of, [root for root, _ in groups])
    image_of = np.full(len(listing), NO_IMAGE, np.int32)
    for (root, split), masks in groups.items():
        in_root = is_image & (root_of == root)
        matcher = Matcher(listing, in_root if in_root.any() else is_image & has_no_masks)
        waiting = {mask: _image_names(_stem(paths[mask]), ending) for mask in masks}
        while names := {mask: name for mask, own in waiting.items() if (name := next(own, ""))}:
            spelt = [os.path.join(os.path.dirname(paths[m]).lstrip("/"), names[m]) for m in names]
            images, ambiguous = matcher.find(spelt, split=split)
            tried = np.array(list(names))
            for position, candidates in ambiguous.items():
                raise DataError(
                    f"In {listing.source}, {some(listing.short_names[one] for one in candidates)} "
                    f"could each be the image of {listing.short_names[tried[position]]!r}. Pass "
                    "the folder of the masks as masks= and, unless it is called images, that of "
                    f"the images as root. {OTHER_LAYOUTS}"
                )
            image_of[tried] = images
            waiting = {mask: waiting[mask] for mask in tried[images == NO_IMAGE].tolist()}
    return image_of[sorted(paths)]


def _check_pairs(
    listing: Listing, masks: np.ndarray, images: np.ndarray, is_image: np.ndarray
) -> None:
    names, is_paired = listing.short_names, images != NO_IMAGE
    if not is_paired.any():
        raise DataError(
            f"In {listing.source}, no mask is named like an image. The masks are "
            f"{some(names[mask] for mask in masks[:2])} and so on, and the first image is "
            f"{names[is_image.argmax()]!r}. Check masks=. {OTHER_LAYOUTS}"
        )
    counts = np.bincount(images[is_paired])
    if counts.max() > 1:
        image = int(np.argmax(counts > 1))
        raise DataError(
            f"In {listing.source}, {names[image]!r} has several masks: "
            f"{some(names[mask] for mask in masks[images == image])}. If they are different kinds "
            "of masks, pass the folder or the ending of one kind as masks=. If each shows a part "
            f"of the objects, merge them. {OTHER_LAYOUTS}"
        )
    first = int(is_paired.argmax())
    taken = f"files such as {names[masks[first]]!r} for {names[images[first]]!r}"
    listing.report.ledger.note_choice("Masks", taken, "masks=")
    strays = Selection(listing.images.names, masks[~is_paired])
    listing.report.add("no image", "skipped", "train", strays, "a mask whose image was not found")


def _class_names(listing: Listing, files: Sequence[str], mask: int) -> dict[int, str]:
    """The name of each mask value. `mask` is any of the masks."""
    names: dict[int, str] = {}
    for path in files:
        for given, text in _entries(File(path)):
            value, name = colours.parse(given), str("" if text is None else text).strip()
            if value is None or not name:
                raise DataError(f"{path} gives {name!r} the value {given!r}. Correct or remove it.")
            if names.setdefault(value, name) != name:
                raise DataError(
                    f"{path} calls the value {colours.spelt(value)} {name!r}, but it is also "
                    f"called {names[value]!r}. Make the lists of classes agree."
                )
    if names:
        listing.report.ledger.note_choice(
            "Class names", some(map(listing.short, files), 3), "classes="
        )
    elif _VOC_PATH.search(listing.images.names[mask]):
        listing.report.ledger.note_choice("Class names", "those of Pascal VOC", "classes=")
        names = dict(enumerate(_VOC_CLASSES))
    return names


def _entries(file: File) -> Iterator[tuple[Any, Any]]:
    """Each value and its name."""
    if file.format == ".csv":  # Roboflow has "Pixel Value" and "Class", and CamVid r, g and b.
        table = read_table(file, (*_VALUE_COLUMNS, *_NAME_COLUMNS))
        header = table.column_names
        name, value = (find_column(header, own) for own in (_NAME_COLUMNS, _VALUE_COLUMNS))
        rgb = [find_column(header, (word[0], word)) for word in ("red", "green", "blue")]
        columns = list(filter(None, rgb if all(rgb) else [value]))
        for row in table.to_pylist() if name and columns else ():
            yield " ".join(cell_text(row[column]) for column in columns), row[name]
    elif file.format == ".json":
        for document in read_json(file):
            yield from document.items() if isinstance(document, dict) else ()
    elif file.name.lower() == "labelmap.txt":  # CVAT has lines of "name:r,g,b::".
        lines = (line.split(":") for line in read_lines(file) if ":" in line)
        yield from ((fields[1], fields[0]) for fields in lines)
    else:
        yield from enumerate(read_lines(file))
