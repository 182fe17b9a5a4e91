"""Tells which files hold the annotations and in which format, and matches them to their images."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import pyarrow as pa

from datamodules.common import limits
from datamodules.common.names import COLUMNS, split_of_folder, splits_of_paths
from datamodules.common.plain_text import some
from datamodules.errors import DataError, SourceError
from datamodules.images.annotations import coco, keras, labelme, tables, voc, yolo
from datamodules.images.annotations.rows import Document, NamedImage, ObjectOptions, ObjectRows
from datamodules.images.samples import join
from datamodules.images.samples.join import OTHER_LAYOUTS, ColumnOptions, Reading
from datamodules.images.samples.listing import Annotations, Listing
from datamodules.images.samples.matching import NO_IMAGE, Matcher, is_image_name, stem_of
from datamodules.readers.delimited import open_delimited
from datamodules.readers.table import is_frame
from datamodules.sources.files import File, map_files, unless_unreadable
from datamodules.sources.folders import list_folder

_BYTES_TO_READ = 1 << 16
_FILES_TO_OPEN = 100
_CLASS_LISTS = re.compile(r"_?classes\.txt|labels\.txt|.*\.names|_darknet\.labels")
_NAMES_KEY = re.compile(rb"(?:^|[\r\n])\W{0,9}(?:names|nc) *:")
_OTHER_COCO_FILES = ("captions_", "image_info", "panoptic_")


@dataclass(frozen=True)
class _Format:
    """Formats share endings, so a file must also have a format's keys, tags or form of line."""

    suffixes: tuple[str, ...]
    mark: bytes = b""
    is_per_image: bool = False


_YOLO_LINE = rb"(?m)^\W{0,9}\d+(?:\.0*)?(?:[ \t]+[-+.\deE]+){4}"
_COCO_KEYS = rb'(?s)\A[^"{[]*\{(?!.*"caption")(?=.*"image(?:s|_id)").*"categor(?:ies|y_id)"'
_FORMATS = {
    "coco": _Format((".json", ".json.gz"), _COCO_KEYS),
    "voc": _Format((".xml",), rb"<annotation[\s>]", is_per_image=True),
    "yolo": _Format((".txt",), _YOLO_LINE, is_per_image=True),
    "csv": _Format((".csv", ".tsv", ".csv.gz")),
    "jsonl": _Format((".jsonl",), rb'"b?box(?:es)?"'),
    "createml": _Format((".json",), rb'"coordinates"\s*:\s*\{'),
    "keras": _Format((".txt",), rb"\.\w{3,4} (?:[-.\d]+,){4}\d"),
    "labelme": _Format((".json",), rb'"shapes"', is_per_image=True),
}
FORMATS = tuple(_FORMATS)
WITH_SHAPES = ("coco", "yolo", "labelme")
READABLE = "COCO, CreateML or labelme JSON, Pascal VOC XML, YOLO text files, or a table of boxes"
_TABLES = ("csv", "jsonl", "createml")


def find_objects(
    listing: Listing,
    given: Any,
    options: ObjectOptions,
    columns: ColumnOptions,
    formats: Sequence[str] = FORMATS,
    not_samples: np.ndarray | None = None,
) -> Reading | None:
    """How to read the objects of a listing, or None if nothing was given and none are found.

    Args:
        given: None, the name of a format, a file, a folder, a table, or such by split.
        formats: Those to look for.
        not_samples: Marks the listed pictures that are no samples.
    """
    given = listing.root_file if given is None else given
    finder = _Finder(listing, options, columns, formats)
    is_format = isinstance(given, str) and given in formats and not finder.exists(given)
    if given is None or is_format:
        finder.add_among(listing.other_files(""), None, given)
    elif any(is_frame(one) for one, _ in join.by_split(given, columns.argument)):
        return replace(join.user_tables(listing, given, columns), not_samples=not_samples)
    else:
        for path, split in join.by_split(given, columns.argument):
            finder.add_given(listing.locate(path, columns.argument), split)
    if given is not None and not finder.splits:
        raise DataError(
            f"{columns.argument}={str(given)!r} leads to no annotations. They can be {READABLE}. "
            + OTHER_LAYOUTS
        )
    return finder.reading(not_samples) if finder.splits else None


class _Finder:
    """Gathers the files of one format.

    Attributes:
        splits: The files, each with the split that its argument or its name gives it.
        description: YOLO's `data.yaml` or list of classes, if the user named it.
    """

    def __init__(
        self,
        listing: Listing,
        options: ObjectOptions,
        columns: ColumnOptions,
        formats: Sequence[str],
    ) -> None:
        self.listing, self.options, self.columns, self.formats = listing, options, columns, formats
        self.ledger, self.argument = listing.report.ledger, f"{columns.argument}="
        self.format, self.description = "", ""
        self.splits: dict[str, str | None] = {}

    def exists(self, name: str) -> bool:
        """Whether a format's name is also that of a folder with annotations in it."""
        places = [File.at(folder) / name for folder in (self.listing.roots[0], ".")]
        return any(place.is_folder() for place in places)

    def add_given(self, place: File, split: str | None) -> None:
        if place.is_folder():
            self.add_among([os.path.join(place, name) for name in list_folder(place).stamps], split)
        elif place.format in yolo.YAML_SUFFIXES or _CLASS_LISTS.fullmatch(place.name):
            self.description = place.path
            self._add("yolo", self._files_of("yolo", self.listing.other_files(""), True), split)
        else:
            names = ("coco", "createml", "keras")
            fitting = [name for name in names if self._files_of(name, [place.path])]
            is_object = place.format == ".json" and _start_and_end(place.path).find(b'"images"') > 0
            usual = "coco" if is_object or "csv" not in self.formats else "csv"
            self._add([*fitting, usual][0], [place.path], split)

    def add_among(self, paths: list[str], split: str | None, wanted: str | None = None) -> None:
        names = [wanted] if wanted else self.formats
        found = {name: own for name in names if (own := self._files_of(name, paths, bool(wanted)))}
        if not found:
            return
        what = "the format of the annotations"
        name = self.ledger.choose(what, found, self.argument, self.listing.source)
        if _FORMATS[name].is_per_image:
            self._add(name, found[name], split)
            return
        splits = self._one_file_for_each_split(found[name])
        self.ledger.note_choice("Annotations", some(map(self.listing.short, splits)), self.argument)
        for path, named in splits.items():
            self._add(name, [path], split or named)

    def _add(self, name: str, paths: list[str], split: str | None) -> None:
        if self.format not in ("", name) and not {self.format, name} <= set(_TABLES):
            raise DataError(f"{self.columns.argument} must name files of one format.")
        self.format = name
        self.splits |= dict.fromkeys(paths, split)

    def _files_of(self, name: str, paths: list[str], is_certain: bool = False) -> list[str]:
        """The files in a format. Of those that are named after an image, only some are opened."""
        own, fits = _FORMATS[name], partial(_fits, name)
        named = [path for path in paths if path.lower().endswith(own.suffixes)]
        if own.is_per_image:
            if not named or not (is_certain or any(map(fits, _spread(named)))):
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
        splits, rivals = dict(zip(paths, splits_of_paths(shorts), strict=True)), defaultdict(list)
        for (path, split), short in zip(splits.items(), shorts, strict=True):
            rivals[os.path.dirname(path), split].append(short)
        for names in (names for names in rivals.values() if len(names) > 1):
            raise DataError(
                f"{some(names)} could each be the annotations. Pass one as {self.argument}, or "
                f"one for each split as in {self.argument}{{'train': ..., 'val': ...}}."
            )
        # A file of all images often lies beside the files that it was split into.
        return {
            path: split
            for path, split in splits.items()
            if split or (os.path.dirname(path), "train") not in rivals
        }

    def _find_description(self) -> str:
        beside = {os.path.dirname(path) for path in self.splits}
        listed = self.listing.other_files("")
        outside = [folder for folder in beside if self.listing.short(folder + "/") == folder + "/"]
        listed += [
            os.path.join(own, name) for own in outside for name in list_folder(File(own)).stamps
        ]
        yamls = (path for path in listed if path.lower().endswith(yolo.YAML_SUFFIXES))
        found = [path for path in yamls if _NAMES_KEY.search(_start_and_end(path))]
        if not found:  # Exports put a copy of the list of classes into the folder of each split.
            lists = [path for path in listed if _CLASS_LISTS.fullmatch(os.path.basename(path))]
            found = list({_start_and_end(path).strip(): path for path in lists[::-1]}.values())
        names = {self.listing.short(path): path for path in found}
        what, where = "the list of classes", self.listing.source
        return names[self.ledger.choose(what, names, self.argument, where)] if names else ""

    def reading(self, not_samples: np.ndarray | None) -> Reading:
        listing, name, description = self.listing, self.format, yolo.Description()
        needless = [] if name in _TABLES else ["label_column"]
        needless += ["box_format"] if name in ("yolo", "keras", "labelme") else []
        for argument in (one for one in needless if getattr(self.options, one) is not None):
            raise DataError(f"{argument} has no use with {name.upper()} files. Leave it out.")
        if name == "voc" and self.options.box_format is None:
            self.ledger.note_choice("Coordinates", "counted from 1, as in VOC", "box_format='xyxy'")
        is_named = bool(self.description)
        if name in ("yolo", "keras") and (path := self.description or self._find_description()):
            self.description, description = path, yolo.read_description(File(path), self.ledger)
        if is_named and not description.places:
            not_samples = self._keep_to(os.path.dirname(self.description), not_samples)
        # Files add up to one table if they lie in one root, and are for one split.
        given = {listing.roots[folder.root]: folder.given for folder in listing.folders}
        roots = sorted(given, key=len, reverse=True)
        groups = defaultdict(list)
        for path, split in self.splits.items():
            root = next((root for root in roots if path.startswith(root)), "")
            split = split if given.get(root, "train") == "train" else given[root]
            groups[root if _FORMATS[name].is_per_image else path, split].append(path)

        def read() -> list[Annotations]:
            if name in _TABLES:
                return [join.read_user_table(File(one), own, self.columns) for one, own in groups]
            matcher = Matcher(listing, None if not_samples is None else ~not_samples)
            documents = [self._read(own, *key, description, matcher) for key, own in groups.items()]
            if not any(len(document.rows) for document in documents):
                raise DataError(
                    f"None of the images that {next(iter(self.splits))} is for is in "
                    f"{listing.source}, whose files are named like {listing.short_names[0]!r}. "
                    f"Check the root and {self.argument}."
                )
            return list(documents)

        files = [*self.splits, *filter(None, [self.description])]
        choices = [name, list(groups)]
        return Reading(read, files, (), not_samples, description.places or None, choices=choices)

    def _keep_to(self, folder: str, not_samples: np.ndarray | None) -> np.ndarray | None:
        """A description that names no folders is for the set that it lies in, if there is one."""
        prefix, listing = os.path.join(folder, ""), self.listing
        inside = {path: split for path, split in self.splits.items() if path.startswith(prefix)}
        is_inside = np.array([path.startswith(prefix) for path in listing.images.names])
        if not inside or not is_inside.any() or prefix == listing.roots[0]:
            return not_samples
        self.splits = inside
        outside = ~is_inside & (listing.images.names.roots == 0)
        paths = [listing.images.names[row] for row in np.flatnonzero(outside)]
        listing.report.add("unused", "skipped", "train", paths, f"it lies outside {folder}")
        return outside if not_samples is None else outside | not_samples

    def _read(
        self,
        paths: list[str],
        place: str,
        split: str | None,
        description: yolo.Description,
        matcher: Matcher,
    ) -> Document:
        """`place` is the one file, or the root of the files that are each for one image."""
        listing, found = self.listing, ObjectRows(self.options, self.ledger)
        if _FORMATS[self.format].is_per_image:
            self._read_each(paths, description, found)
            shorts = [listing.short(path).rpartition(".")[0] for path in paths]
            folder, attempts = place, [shorts]
        else:
            if self.format == "keras":
                keras.read_keras(description, File(place), found)
            else:
                strays = coco.read_coco(File(place), found)
                listing.report.add("no image", "skipped", "train", [place] * len(strays), strays)
            folder, attempts = os.path.dirname(place), [[image.name for image in found.images]]
        if self.format in ("yolo", "keras"):
            description.declare(found)
        # Files are often renamed in pairs, so the name inside one counts only as a last resort.
        attempts.append([name.replace("\\", "/").rpartition("/")[2] for name in attempts[0]])
        attempts.append([image.name for image in found.images])
        images = self._match(found, attempts, folder, split, matcher)
        rows = np.where(images == NO_IMAGE, -1, np.cumsum(images != NO_IMAGE) - 1)
        images = images[images != NO_IMAGE]
        table = pa.table({"": pa.nulls(len(images))}).drop_columns([""])
        name, selected = listing.short(paths[0]), found.selected(rows, split)
        return Document(table, name, images, split=split, selected=selected)

    def _read_each(
        self, paths: list[str], description: yolo.Description, found: ObjectRows
    ) -> None:
        readers: dict[str, Callable[[bytes, int, ObjectRows], None]] = {
            "voc": voc.read_voc,
            "yolo": partial(yolo.read_yolo, description),
            "labelme": labelme.read_labelme,
        }
        # A labelme file may hold its image too.
        limit = limits.MAX_ANNOTATION_BYTES * (4 if self.format == "labelme" else 1)
        if self.format == "yolo" and not description.keypoint_shape and not self.options.shapes:
            sample = (own for own in _contents(_spread(paths), limit) if isinstance(own, bytes))
            yolo.refuse_undeclared_poses(sample, os.path.dirname(paths[0]))
        for path, content in zip(paths, _contents(paths, limit), strict=True):
            image = found.add_image(NamedImage(path))
            if isinstance(content, bytes):
                readers[self.format](content, image, found)
            else:
                found.fail(image, content)

    def _match(
        self,
        found: ObjectRows,
        attempts: list[list[str]],
        folder: str,
        split: str | None,
        matcher: Matcher,
    ) -> np.ndarray:
        """Each image's index in the listing, by the first list of names that finds any.

        Were each name to fall back by itself, the file of a missing image could take a namesake.
        """
        listing, files = self.listing, [image.file for image in found.images]
        for number, names in enumerate(attempts):
            splits = [_split_of_file(listing.short(file)) for file in files] if number else None
            images, ambiguous = matcher.find(names, folder, split, splits)
            for at, candidates in ambiguous.items():
                problem = f"it fits {some(listing.short_names[one] for one in candidates)}"
                if not _FORMATS[self.format].is_per_image or not (images >= 0).any():
                    raise DataError(
                        f"{files[at]} is for {names[at]!r}, and {problem}. Pass the folder of its "
                        f"images as the root, or the annotations of each split as {self.argument}"
                        f"{{'train': ..., 'val': ...}}. {OTHER_LAYOUTS}"
                    )
                found.fail(at, problem)
                images[at] = candidates[0]
                for other in candidates[1:]:
                    found.add_image(found.images[at])
                    images = np.append(images, other)
            if (images >= 0).any():
                break
        else:
            names = attempts[0]
        absent = np.flatnonzero(images == NO_IMAGE).tolist()
        items = [f"{files[at]}, {names[at]}" for at in absent]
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
        with unless_unreadable():
            known = [*tables.HEADER_NAMES, *COLUMNS["image"]]
            opened = open_delimited(file, known, is_image_name)
            return bool(tables.box_columns(opened.names[0 if opened.header_line else 1 :])[0])
        return False
    if name == "coco" and file.name.startswith(_OTHER_COCO_FILES):
        return False
    text = _start_and_end(path)
    is_cut_short = name == "coco" and bool(file.compression)  # Its categories may come last.
    return bool(re.search(_FORMATS[name].mark, text + b'"categories"' * is_cut_short))


def _start_and_end(path: str) -> bytes:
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
