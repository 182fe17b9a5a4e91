"""Works out which files hold the annotations, and in which format."""

import os
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from datamodules.common.names import split_named
from datamodules.common.plain_text import some
from datamodules.errors import DataError, MissingFileError
from datamodules.images.annotations.box_tables import has_boxes
from datamodules.images.annotations.options import AnnotationOptions
from datamodules.images.listing.matching import stem_of
from datamodules.sources.files import File, unless_unreadable
from datamodules.sources.folders import inside, list_folder
from datamodules.sources.ledger import Ledger
from datamodules.sources.splits import split_mentioned

FORMATS = ("coco", "voc", "yolo", "csv", "jsonl", "createml", "keras", "labelme")
READABLE = "COCO, CreateML or labelme JSON, Pascal VOC XML, YOLO text files, a CSV file of boxes"

_BYTES_TO_READ = 1 << 16
_FILES_TO_OPEN = 20
_CLASS_LISTS = re.compile(r"_?classes\.txt|labels\.txt|.*\.names|_darknet\.labels")
_KERAS_LINE = re.compile(rb"\.\w{3,4} (?:[-.\d]+,){4}\d+\s*?(?: |$)", re.MULTILINE)
_YOLO_LINE = re.compile(rb"^\W*\d+(?:\.0*)?(?:[ \t]+[-+.\deE]+){4,}\s*$", re.MULTILINE)


@dataclass
class Layout:
    """The annotation files of a set.

    Attributes:
        format: One of FORMATS.
        files: Those that hold objects.
        splits: The split of each file that has one.
        description: YOLO's `data.yaml`, or its list of classes.
        split_lists: For each split, VOC's files that list its images.
    """

    format: str
    files: list[str]
    splits: dict[str, str] = field(default_factory=dict)
    description: str | None = None
    split_lists: dict[str, list[str]] = field(default_factory=dict)

    @property
    def has_file_for_each_image(self) -> bool:
        return self.format in ("voc", "yolo", "labelme")

    @property
    def all_files(self) -> list[str]:
        lists = [path for paths in self.split_lists.values() for path in paths]
        return [*self.files, *filter(None, [self.description]), *lists]


class LayoutFinder:
    """Looks among the files that are not images.

    Args:
        roots: The folders that were listed, the main one first.
        images: The paths of the images in them.
        others: The paths of the other files in them.
        options: Keypoints are looked for in other files than boxes.
        ledger: Gets what was taken.
    """

    def __init__(
        self,
        roots: Sequence[str],
        images: Sequence[str],
        others: Sequence[str],
        options: AnnotationOptions,
        ledger: Ledger,
    ) -> None:
        self.roots, self.images, self.others = roots, images, others
        self.options, self.ledger = options, ledger

    def find(self, given: object) -> Layout | None:
        """`given` is None, a format's name, a file or folder, or such paths by split."""
        if given is None:
            return self._choose(self.others, FORMATS)
        if isinstance(given, str) and given in FORMATS and not self._places(given):
            layout = self._choose(self.others, [given])
            return self._required(layout, given)
        by_split = given.items() if isinstance(given, Mapping) else [(None, given)]
        layouts = [self._at(path, split) for split, path in by_split]
        if len({layout.format for layout in layouts}) != 1:
            raise DataError(f"{self.options.argument} must name files of one format.")
        first, *rest = layouts
        for layout in rest:
            first.files += layout.files
            first.splits |= layout.splits
        return first

    def _places(self, given: str) -> list[str]:
        places = (inside(File.at(self.roots[0]), given), File.at(given).absolute())
        return [place.path for place in places if place.exists()]

    def _required(self, layout: Layout | None, given: object) -> Layout:
        if layout is None:
            raise DataError(
                f"{self.options.argument}={str(given)!r} leads to no annotations. They can be "
                f"{READABLE}, or a metadata.jsonl."
            )
        return layout

    def _at(self, given: object, key: object) -> Layout:
        argument, split = self.options.argument, split_named(str(key))
        if not isinstance(given, str | os.PathLike) or (key is not None and split is None):
            raise DataError(
                f"{argument} must be a file, a folder, or such paths by split as in "
                f"{{'train': 'train.json', 'val': 'val.json'}}, not {given!r:.80}."
            )
        if not (places := self._places(os.fspath(given))):
            raise MissingFileError(
                f"{argument}={str(given)!r} is neither in {self.roots[0]} nor in {os.getcwd()}."
            )
        path, file_format = places[0], File(places[0]).format
        layout: Layout | None
        if File(path).is_folder():
            below = [os.path.join(path, name) for name in list_folder(File(path)).stamps]
            layout = self._choose(below, FORMATS)
        elif file_format in (".yaml", ".yml"):
            layout = self._yolo(self.others, path)
        else:
            formats = {".json": "coco", ".jsonl": "jsonl"}
            layout = self._createml([path]) or self._keras([path])
            layout = layout or Layout(formats.get(file_format, "csv"), [path])
        layout = self._required(layout, given)
        if split:
            layout.splits = dict.fromkeys(layout.files, split)
        return layout

    def _choose(self, paths: Sequence[str], formats: Sequence[str]) -> Layout | None:
        finders = {
            "coco": self._coco,
            "voc": self._voc,
            "yolo": self._yolo,
            "csv": self._csv,
            "jsonl": self._jsonl,
            "createml": self._createml,
            "keras": self._keras,
            "labelme": self._labelme,
        }
        found = {name: layout for name in formats if (layout := finders[name](paths))}
        if not found:
            return None
        argument = f"{self.options.argument}="
        name = self.ledger.choose("the format of the annotations", found, argument, self.roots[0])
        return self._one_file_for_each_split(found[name])

    def _one_file_for_each_split(self, layout: Layout) -> Layout:
        """Files in different folders add up. Those in one folder must be for different splits."""
        if layout.has_file_for_each_image:
            return layout
        rivals = defaultdict(list)
        for path in layout.files:
            split = split_mentioned(self._short(path))
            rivals[os.path.dirname(path), split].append(path)
            if split:
                layout.splits[path] = split
        argument = self.options.argument
        for (_, split), paths in rivals.items():
            if len(paths) > 1:
                raise DataError(
                    f"{some(map(self._short, paths))} could each be the annotations"
                    f"{f' of the {split} split' if split else ''}. Pass one as {argument}=, or one "
                    f"for each split as in {argument}={{'train': ..., 'val': ...}}."
                )
        # A file of all images often lies beside the files that it was split into.
        split_up = {folder for folder, split in rivals if split == "train"}
        layout.files = [
            path
            for path in layout.files
            if path in layout.splits or os.path.dirname(path) not in split_up
        ]
        self.ledger.note_choice(
            "the annotations", some(map(self._short, layout.files)), f"{argument}="
        )
        return layout

    def _short(self, path: str) -> str:
        prefix = os.path.join(self.roots[0], "")
        return path[len(prefix) :] if path.startswith(prefix) else os.path.basename(path)

    def _coco(self, paths: Sequence[str]) -> Layout | None:
        named = [path for path in paths if path.lower().endswith((".json", ".json.gz"))]
        files = [path for path in self._without_sidecars(named) if _is_coco(path)]
        word = "keypoints" if self.options.keypoints else "instances"
        files = [path for path in files if word in os.path.basename(path)] or files
        return Layout("coco", files) if files else None

    def _without_sidecars(self, paths: list[str]) -> list[str]:
        if len(paths) <= _FILES_TO_OPEN:
            return paths
        stems = self._image_stems()
        return [path for path in paths if _stem(path) not in stems]

    def _image_stems(self) -> set[str]:
        return {stem_of(os.path.basename(path)) for path in self.images}

    def _csv(self, paths: Sequence[str]) -> Layout | None:
        named = [path for path in paths if path.lower().endswith((".csv", ".tsv", ".csv.gz"))]
        files = [path for path in self._without_sidecars(named) if has_boxes(File(path))]
        return Layout("csv", files) if files else None

    def _jsonl(self, paths: Sequence[str]) -> Layout | None:
        files = self._holding(paths, ".jsonl", re.compile(rb'"b?box(?:es)?"'))
        return Layout("jsonl", files) if files else None

    def _createml(self, paths: Sequence[str]) -> Layout | None:
        files = self._holding(paths, ".json", re.compile(rb'"coordinates"\s*:\s*\{'))
        return Layout("createml", files) if files else None

    def _keras(self, paths: Sequence[str]) -> Layout | None:
        if not (files := self._holding(paths, ".txt", _KERAS_LINE)):
            return None
        return Layout("keras", files, description=self._description(self.others))

    def _holding(self, paths: Sequence[str], suffix: str, mark: re.Pattern[bytes]) -> list[str]:
        named = self._without_sidecars([path for path in paths if path.lower().endswith(suffix)])
        return [path for path in named if mark.search(_start_and_end(path))]

    def _labelme(self, paths: Sequence[str]) -> Layout | None:
        def fits(path: str) -> bool:
            return b'"shapes"' in _start_and_end(path)

        named = [path for path in paths if path.lower().endswith(".json")]
        if not any(map(fits, _spread(named))):
            return None
        stems = self._image_stems()
        return Layout("labelme", [path for path in named if _stem(path) in stems or fits(path)])

    def _voc(self, paths: Sequence[str]) -> Layout | None:
        files = [path for path in paths if path.lower().endswith(".xml")]
        if not any(b"<annotation" in _start_and_end(path) for path in _spread(files)):
            return None
        lists = defaultdict(list)
        for path in self.others:
            folder = os.path.dirname(path).lower().replace(os.sep, "/")
            is_list = path.endswith(".txt") and folder.endswith(("imagesets/main", "imagesets"))
            if is_list and (_stem(path) == "trainval" or split_named(_stem(path))):
                lists[split_named(_stem(path)) or "trainval"].append(path)
        if whole := lists.pop("trainval", None):
            lists["train"] += whole  # An image that is listed for validation too goes there.
        if lists:
            folder = os.path.dirname(next(iter(lists.values()))[0])
            self.ledger.note_choice(
                "the split", f"the lists in {self._short(folder)!r}", "val= or test="
            )
        return Layout("voc", files, split_lists=dict(lists))

    def _yolo(self, paths: Sequence[str], description: str | None = None) -> Layout | None:
        texts = [path for path in paths if path.lower().endswith(".txt")]
        if not texts:
            return None
        stems = self._image_stems()
        paired = [path for path in texts if _stem(path) in stems]
        folders = {os.path.dirname(path) for path in paired}
        filled = (path for path in paired if File(path).is_file() and File(path).size())
        sample = [path for _, path in zip(range(_FILES_TO_OPEN), filled, strict=False)]
        if not any(_YOLO_LINE.search(_start_and_end(path)) for path in sample):
            return None
        files = [
            path
            for path in texts
            if os.path.dirname(path) in folders
            and (_stem(path) in stems or _YOLO_LINE.search(_start_and_end(path)))
        ]
        nearby = list(dict.fromkeys((*paths, *self.others)))
        return Layout("yolo", files, description=description or self._description(nearby))

    def _description(self, paths: Sequence[str]) -> str | None:
        yamls = [path for path in paths if path.lower().endswith((".yaml", ".yml"))]
        found = [
            path
            for path in yamls
            if re.search(rb"(^|[\r\n])\W*(names|nc) *:", _start_and_end(path))
        ]
        found = found or [path for path in paths if _CLASS_LISTS.fullmatch(os.path.basename(path))]
        # Exports put a copy of the list into the folder of each split.
        by_content = {_start_and_end(path).strip(): path for path in reversed(found)}
        if not by_content:
            return None
        names = {self._short(path): path for path in by_content.values()}
        argument = f"{self.options.argument}="
        return names[self.ledger.choose("the list of classes", names, argument, self.roots[0])]


def _stem(path: str) -> str:
    return stem_of(os.path.basename(path).rpartition(".")[0])


def _spread(paths: list[str]) -> list[str]:
    return paths[:: len(paths) // _FILES_TO_OPEN + 1]


def _is_coco(path: str) -> bool:
    """Lists of predictions, captions, and COCO's lists of test images are no annotations."""
    text = _start_and_end(path)
    if not text.lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"{") or b'"caption"' in text:
        return False
    if os.path.basename(path).startswith(("image_info", "panoptic")):
        return False
    has_images = b'"images"' in text or b'"image_id"' in text
    return has_images and (b'"categories"' in text or b'"category_id"' in text or ".gz" in path)


def _start_and_end(path: str) -> bytes:
    file = File(path)
    with unless_unreadable(), file.open() as stream:
        start = stream.read(_BYTES_TO_READ)
        if len(start) < _BYTES_TO_READ or file.compression:
            return start
        stream.seek(max(file.size() - _BYTES_TO_READ, len(start)))
        return start + stream.read()
    return b""
