"""Tells which files hold the annotations and in which format, and matches them to their images."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from datamodules.common import limits
from datamodules.common.names import COLUMNS, find_column, split_of_folder, splits_of_paths
from datamodules.common.plain_text import some
from datamodules.errors import DataError, SourceError
from datamodules.images.annotations import coco, labelme, tables, voc, yolo
from datamodules.images.annotations.objects import Document, NamedImage, ObjectOptions, ObjectRows
from datamodules.images.samples.listing import Annotations, Listing
from datamodules.images.samples.matching import NO_IMAGE, Matcher, is_image_name, stem_of
from datamodules.images.samples.reading import (
    OTHER_LAYOUTS,
    ColumnOptions,
    MissingTarget,
    Reading,
    Selected,
)
from datamodules.images.samples.user_tables import by_split, read_user_table, user_tables
from datamodules.readers.delimited import open_delimited
from datamodules.readers.table import is_frame
from datamodules.sources.files import File, map_files, unless_unreadable
from datamodules.sources.folders import list_folder

# Formats share endings, so a file must also have a format's keys, tags or form of line.
_FORMATS = {
    "coco": (
        (".json", ".json.gz"),
        rb'(?s)\A[^"{[]*\{(?!.*"caption")(?=.*"image(?:s|_id)").*"categor(?:ies|y_id)"',
    ),
    "voc": ((".xml",), rb"<annotation[\s>]"),
    "yolo": ((".txt",), rb"(?m)^\W{0,9}\d+(?:\.0*)?(?:[ \t]+[-+.\deE]+){4}"),
    "csv": ((".csv", ".tsv", ".csv.gz"), b""),
    "jsonl": ((".jsonl",), rb'"b?box(?:es)?"'),
    "createml": ((".json",), rb'"coordinates"\s*:\s*\{'),
    "keras": ((".txt",), rb"\.\w{3,4} (?:[-.\d]+,){4}\d"),
    "labelme": ((".json",), rb'"shapes"'),
    "run lengths": ((".csv", ".tsv", ".csv.gz"), b""),
}
BOX_FORMATS = ("coco", "voc", "yolo", "csv", "jsonl", "createml", "keras", "labelme")
MASK_FORMATS = ("coco", "yolo", "labelme", "run lengths")
_READABLE = {
    BOX_FORMATS: "COCO, CreateML or labelme JSON, VOC XML, YOLO text files, or a table of boxes",
    MASK_FORMATS: (
        "pictures in a folder such as masks/ or with an ending such as _mask, COCO, YOLO or "
        "labelme polygons, or a table of run lengths"
    ),
}
_TABLES = ("csv", "jsonl", "createml", "run lengths")
_PER_IMAGE = ("voc", "yolo", "labelme")

_BYTES_TO_READ, _FILES_TO_OPEN = 1 << 16, 100
_CLASS_LISTS = re.compile(r"_?classes\.txt|labels\.txt|.*\.names|_darknet\.labels")
_NAMES_KEY = re.compile(rb"(?:^|[\r\n])\W{0,9}(?:names|nc) *:")
_OTHER_COCO_FILES = ("captions_", "image_info", "panoptic_")


def find_objects(
    listing: Listing,
    given: Any,
    options: ObjectOptions,
    columns: ColumnOptions,
    formats: tuple[str, ...] = BOX_FORMATS,
    not_samples: np.ndarray | None = None,
) -> Reading:
    """How to read the objects of a listing. It raises `MissingTarget` if there are none.

    Args:
        given: None, the name of a format, a file, a folder, a table, or such by split.
        formats: Those to look for.
        not_samples: Marks the listed pictures that are no samples.
    """
    given = listing.root_file if given is None else given
    files = _Files(listing, options, columns, formats, not_samples)
    if given is None or (isinstance(given, str) and given in formats):
        files.add_among(files.listed, None, given)
    elif any(is_frame(one) for one, _ in by_split(given, columns.argument)):
        return replace(user_tables(listing, given, columns), not_samples=not_samples)
    else:
        for path, split in by_split(given, columns.argument):
            files.add_given(listing.locate(path, columns.argument), split)
    if not files.splits:
        others = some(map(listing.short, listing.other_files(".xml", ".json", ".csv")))
        raise MissingTarget(
            f"No {columns.argument} were found in {given or listing.source}"
            f"{f', which has {others}' if others and not given else ''}. They can be "
            f"{_READABLE[formats]}. If they lie elsewhere, pass {columns.argument}=. "
            + OTHER_LAYOUTS
        )
    return files.reading()


class _Files:
    """The annotation files of one format.

    Attributes:
        splits: The files, each with the split that its argument or its name gives it.
        description: YOLO's `data.yaml` or list of classes.
        listed: The files that are no images, in the roots and in the folders that were given.
    """

    def __init__(
        self,
        listing: Listing,
        options: ObjectOptions,
        columns: ColumnOptions,
        formats: Sequence[str],
        not_samples: np.ndarray | None,
    ) -> None:
        self.listing, self.options, self.columns, self.formats = listing, options, columns, formats
        self.ledger, self.argument = listing.report.ledger, f"{columns.argument}="
        self.not_samples = np.zeros(len(listing), bool) if not_samples is None else not_samples
        self.format, self.description, self.listed = "", "", listing.other_files("")
        self.splits: dict[str, str | None] = {}

    # Finding.

    def add_given(self, place: File, split: str | None) -> None:
        if place.is_folder():
            paths = [os.path.join(place, name) for name in list_folder(place).stamps]
            self.listed += paths
            self.add_among(paths, split)
        elif place.format in yolo.YAML_SUFFIXES or _CLASS_LISTS.fullmatch(place.name):
            self.description = place.path
            self._add("yolo", self._files_of("yolo", self.listed, is_certain=True), split)
        elif "keras" in self.formats and self._files_of("keras", [place.path]):
            self._add("keras", [place.path], split)
        else:
            has_images = b'"images"' in start_and_end(place.path)
            is_coco = place.format == ".json" and (has_images or _fits("coco", place.path))
            self._add("coco" if is_coco else "csv", [place.path], split)

    def add_among(self, paths: list[str], split: str | None, wanted: str | None = None) -> None:
        names = [wanted] if wanted else self.formats
        found = {name: own for name in names if (own := self._files_of(name, paths, bool(wanted)))}
        if not found:
            return
        what = "the format of the annotations"
        name = self.ledger.choose(what, found, self.argument, self.listing.source)
        if name in _PER_IMAGE:
            self._add(name, found[name], split)
            return
        splits = self._one_file_for_each_split(found[name])
        self.ledger.note_choice("Annotations", some(map(self.listing.short, splits)), self.argument)
        for path, named in splits.items():
            self._add("csv" if name in _TABLES else name, [path], split or named)

    def _add(self, name: str, paths: list[str], split: str | None) -> None:
        if self.format not in ("", name):
            raise DataError(f"{self.columns.argument} must name files of one format.")
        self.format = name
        self.splits |= dict.fromkeys(paths, split)

    def _files_of(self, name: str, paths: list[str], is_certain: bool = False) -> list[str]:
        """The files in a format. Of those that are named after an image, only some are opened."""
        fits = partial(_fits, name)
        named = [path for path in paths if path.lower().endswith(_FORMATS[name][0])]
        if name in _PER_IMAGE:
            if not (is_certain or any(map(fits, _spread(named)))):
                return []
            return [path for path in named if _stem(path) in self._image_stems or fits(path)]
        if len(named) > _FILES_TO_OPEN:
            named = [path for path in named if _stem(path) not in self._image_stems]
        files = list(filter(fits, named))
        word = "keypoints" if self.options.keypoints else "instances"
        return [path for path in files if word in os.path.basename(path)] or files

    @cached_property
    def _image_stems(self) -> set[str]:
        return {stem_of(name.rpartition("/")[2]).lower() for name in self.listing.short_names}

    def _one_file_for_each_split(self, paths: list[str]) -> dict[str, str | None]:
        """Files in different folders add up. Those in one folder must be for different splits."""
        shorts = list(map(self.listing.short, paths))
        splits, groups = dict(zip(paths, splits_of_paths(shorts), strict=True)), defaultdict(list)
        for (path, split), short in zip(splits.items(), shorts, strict=True):
            groups[os.path.dirname(path), split or "train"].append(short)
        for names in groups.values():
            if len(names) > 1:
                raise DataError(
                    f"{some(names)} could each be the annotations. Pass one as {self.argument}, or "
                    f"one for each split as in {self.argument}{{'train': ..., 'val': ...}}."
                )
        return splits

    def _find_description(self) -> str:
        yamls = (path for path in self.listed if path.lower().endswith(yolo.YAML_SUFFIXES))
        found = [path for path in yamls if _NAMES_KEY.search(start_and_end(path))]
        if not found:  # Exports put a copy of the list of classes into the folder of each split.
            lists = [path for path in self.listed if _CLASS_LISTS.fullmatch(os.path.basename(path))]
            found = list({start_and_end(path).strip(): path for path in lists[::-1]}.values())
        names = {self.listing.short(path): path for path in found}
        what, where = "the list of classes", self.listing.source
        return names[self.ledger.choose(what, names, self.argument, where)] if names else ""

    def _keep_to(self, folder: str) -> None:
        """A description that names no folders is for the set that it lies in, if there is one."""
        prefix, images = os.path.join(folder, ""), self.listing.images.names
        inside = {path: split for path, split in self.splits.items() if path.startswith(prefix)}
        is_inside = np.array([path.startswith(prefix) for path in images])
        if inside and is_inside.any() and prefix != self.listing.roots[0]:
            outside = ~is_inside & (images.roots == 0)
            self.splits, self.not_samples = inside, self.not_samples | outside
            paths, reason = images.take(np.flatnonzero(outside)), f"it lies outside {folder}"
            self.listing.report.add("unused", "skipped", "train", list(paths), reason)

    # Reading.

    def reading(self) -> Reading:
        listing, name, description = self.listing, self.format, yolo.Description()
        needless = [] if name == "csv" else ["label_column"]
        needless += ["box_format"] if name in ("yolo", "keras", "labelme") else []
        for argument in (one for one in needless if getattr(self.options, one) is not None):
            raise DataError(f"{argument} has no use with {name.upper()} files. Leave it out.")
        if name == "voc" and self.options.box_format is None:
            self.ledger.note_choice("Coordinates", "counted from 1, as in VOC", "box_format='xyxy'")
        path = self.description or (self._find_description() if name in ("yolo", "keras") else "")
        if path:
            description = yolo.read_description(File(path), self.ledger)
        if self.description and not description.places:
            self._keep_to(os.path.dirname(path))
        # Files add up to one table if they lie in one root, and are for one split.
        given = {listing.roots[folder.root]: folder.given for folder in listing.folders}
        roots, groups = sorted(given, key=len, reverse=True), defaultdict(list)
        for file, split in self.splits.items():
            root = next((root for root in roots if file.startswith(root)), "")
            split = split if given.get(root, "train") == "train" else given[root]
            groups[root if name in _PER_IMAGE else file, split].append(file)

        def read() -> list[Annotations]:
            if name == "csv":
                return [read_user_table(File(one), own, self.columns) for one, own in groups]
            matcher = Matcher(listing, ~self.not_samples)
            documents = [self._read(own, *key, description, matcher) for key, own in groups.items()]
            if not any(len(document.rows) for document in documents):
                raise DataError(
                    f"None of the images that {next(iter(self.splits))} is for is in "
                    f"{listing.source}, whose files are named like {listing.short_names[0]!r}. "
                    f"Check the root and {self.argument}."
                )
            return documents

        files, choices = [*self.splits, *filter(None, [path])], [name, list(groups)]
        reading = Reading(read, files, not_samples=self.not_samples, choices=choices)
        return replace(reading, split_lists=description.places or None)

    def _read(
        self,
        paths: list[str],
        place: str,
        split: str | None,
        description: yolo.Description,
        matcher: Matcher,
    ) -> Annotations:
        """`place` is the one file, or the root of the files that are each for one image."""
        listing, found = self.listing, ObjectRows(self.options, self.ledger)
        if self.format == "keras":
            yolo.read_keras(description, File(place), found)
        elif self.format == "coco":
            strays = coco.read_coco(File(place), found)
            listing.report.add("no image", "skipped", "train", [place] * len(strays), strays)
        else:
            self._read_each(paths, description, found)
        if self.format in ("yolo", "keras"):
            description.declare(found)
        images, selected = self._match(found, place, split, matcher), found.selected(split)
        rows = selected.rows
        if (is_missing := images == NO_IMAGE).any():
            rows, images = rows.filter(~is_missing), images[~is_missing]
        selected = Selected(rows, (), details=selected.details)
        name = listing.short(paths[0])
        return Document(rows.select([]), name, images, split=split, selected=selected)

    def _read_each(
        self, paths: list[str], description: yolo.Description, found: ObjectRows
    ) -> None:
        read: Any = {"voc": voc.read_voc, "labelme": labelme.read_labelme}.get(self.format)
        read = read or partial(yolo.read_yolo, description)
        # A labelme file may hold its image too.
        limit = limits.MAX_ANNOTATION_BYTES * (4 if self.format == "labelme" else 1)
        if self.format == "yolo" and not description.keypoint_shape and not self.options.shapes:
            sample = (own for own in _contents(_spread(paths), limit) if isinstance(own, bytes))
            yolo.refuse_undeclared_poses(sample, os.path.dirname(paths[0]))
        for path, content in zip(paths, _contents(paths, limit), strict=True):
            image = found.add_image(NamedImage(path))
            if isinstance(content, bytes):
                read(content, image, found)
            else:
                found.fail(image, content)

    def _match(
        self, found: ObjectRows, place: str, split: str | None, matcher: Matcher
    ) -> np.ndarray:
        """Each image's index in the listing: by its path or, if none is found so, by its name.

        Were each path to fall back by itself, the file of a missing image could take a namesake.
        """
        listing, files = self.listing, [image.file for image in found.images]
        folder, paths = os.path.dirname(place), [image.name for image in found.images]
        if self.format in _PER_IMAGE:
            folder, paths = place, [listing.short(file).rpartition(".")[0] for file in files]
        images, ambiguous = matcher.find(paths, folder, split)
        if not ambiguous and (images == NO_IMAGE).all():
            names = [path.replace("\\", "/").rpartition("/")[2] for path in paths]
            splits = [_split_of_file(listing.short(file)) for file in files]
            images, ambiguous = matcher.find(names, folder, split, splits)
        for at, candidates in ambiguous.items():
            raise DataError(
                f"{files[at]} is for {paths[at]!r}, which may be any of "
                f"{some(listing.short_names[one] for one in candidates)}. Remove the others, or "
                "pass the folder of its images as the root, or the annotations of each split as "
                f"{self.argument}{{'train': ..., 'val': ...}}. {OTHER_LAYOUTS}"
            )
        items = [f"{files[at]}, {paths[at]}" for at in np.flatnonzero(images == NO_IMAGE).tolist()]
        listing.report.add("no image", "skipped", "train", items, "no such image was found")
        return images


def _split_of_file(path: str) -> str | None:
    return next(filter(None, map(split_of_folder, path.split("/")[:-1])), None)


def _stem(path: str) -> str:
    return stem_of(path.rpartition("/")[2].rpartition(".")[0]).lower()


def _spread(paths: list[str]) -> list[str]:
    return paths[:: len(paths) // _FILES_TO_OPEN + 1]


def _fits(name: str, path: str) -> bool:
    file = File(path)
    if name == "csv":
        return bool(tables.box_columns(_header(path, tables.HEADER_NAMES))[0])
    if name == "run lengths":
        return has_run_lengths(path, [*COLUMNS["run lengths"], *COLUMNS["mask"]])
    if name == "coco" and file.name.startswith(_OTHER_COCO_FILES):
        return False
    is_cut_short = name == "coco" and bool(file.compression)  # Its categories may come last.
    return bool(re.search(_FORMATS[name][1], start_and_end(path) + b'"categories"' * is_cut_short))


def has_run_lengths(path: str, names: Sequence[str]) -> bool:
    """Whether a delimited file has one of these columns. Kaggle's sample answer does not count."""
    is_answer = "submission" in os.path.basename(path).lower()
    return not is_answer and find_column(_header(path, names), names) is not None


def _header(path: str, known: Sequence[str]) -> list[str]:
    """The columns of a delimited file. Without a header, the first is left out as the image."""
    with unless_unreadable():
        opened = open_delimited(path, [*known, *COLUMNS["image"]], is_image_name)
        return opened.names if opened.header_line else opened.names[1:]
    return []


def start_and_end(path: str) -> bytes:
    """Enough of a file to tell its format."""
    file = File(path)
    with unless_unreadable(), file.open() as stream:
        start = stream.read(_BYTES_TO_READ)
        if len(start) < _BYTES_TO_READ or file.compression:
            return start
        stream.seek(max(file.size() - _BYTES_TO_READ, len(start)))
        return start + stream.read()
    return b""


def _contents(paths: Sequence[str], limit: int) -> Iterator[bytes | str]:
    """Each file's bytes, or why it cannot be read."""

    def read(path: str) -> bytes | str:
        try:
            return File(path).read(limit=limit)
        except SourceError:
            raise
        except DataError as error:
            return f"it {str(error).removeprefix(path).strip(' .')}"

    return map_files(read, paths)
