"""The files in which exports name the values of their masks."""

import os
import re
from collections.abc import Callable, Iterator
from typing import Any

from datamodules.common.names import find_column
from datamodules.errors import DataError
from datamodules.images.annotations.text_files import read_lines
from datamodules.images.masks import colours
from datamodules.images.masks.folders import Folders
from datamodules.images.masks.originals import BACKGROUND
from datamodules.readers.delimited import open_delimited
from datamodules.readers.json_rows import read_json
from datamodules.sources.files import File

Entries = Iterator[tuple[Any, Any]]

_VALUE_COLUMNS = ("pixel value", "value", "id", "index")
_NAME_COLUMNS = ("class", "name", "class name", "class names", "label")
_VOC_FOLDER = re.compile(r"VOC20\d\d/SegmentationClass/")
_VOC_CLASSES = (
    *(BACKGROUND, "aeroplane", "bicycle", "bird", "boat", "bottle", "bus", "car", "cat", "chair"),
    *("cow", "diningtable", "dog", "horse", "motorbike", "person", "pottedplant", "sheep", "sofa"),
    *("train", "tvmonitor"),
)


def _table(path: str) -> Entries:
    """Roboflow's has the columns "Pixel Value" and "Class", and CamVid's name, r, g and b."""
    table = open_delimited(path, (*_VALUE_COLUMNS, *_NAME_COLUMNS))
    name, value = (find_column(table.columns, own) for own in (_NAME_COLUMNS, _VALUE_COLUMNS))
    rgb = [find_column(table.columns, (word[0], word)) for word in ("red", "green", "blue")]
    columns = list(filter(None, rgb if all(rgb) else [value]))
    if name and columns:
        for _, record in table.records():
            yield " ".join(record[column].strip() for column in columns), record[name]


def _label_map(path: str) -> Entries:
    """CVAT's lines of "name:r,g,b::"."""
    for line in read_lines(path):
        if ":" in line and not line.startswith("#"):
            name, colour = line.split(":")[:2]
            yield colour, name


def _lines(path: str) -> Entries:
    """labelme's names, in the order of their indices."""
    return enumerate(read_lines(path))


def _json(path: str) -> Entries:
    for document in read_json(File(path)):
        yield from document.items() if isinstance(document, dict) else ()


_READERS: dict[str, Callable[[str], Entries]] = {
    "_classes.csv": _table,
    "class_dict.csv": _table,
    "label_class_dict.csv": _table,
    "labelmap.txt": _label_map,
    "class_names.txt": _lines,
    "id2label.json": _json,
}


def read_class_names(folders: Folders) -> tuple[dict[int, str], list[str]]:
    """The name of each value, and the files that gave them."""
    names: dict[int, str] = {}
    files: list[str] = []
    for path in folders.others:
        reader = _READERS.get(os.path.basename(path).lower())
        entries = list(reader(path)) if reader else []
        for given, text in entries:
            value, name = colours.parse(given), str(text).strip()
            if value is None:
                raise DataError(f"{path} gives {name!r} the value {given!r}. Correct or remove it.")
            if names.setdefault(value, name) != name:
                raise DataError(
                    f"{path} calls the value {colours.spelt(value)} {name!r}, but it is also "
                    f"called {names[value]!r}. Make the lists of classes agree."
                )
        if entries:
            files.append(path)
    if files:
        folders.report.ledger.note_choice("the class names", folders.examples(files), "classes=")
    elif any(map(_VOC_FOLDER.search, folders.pictures)):
        folders.report.ledger.note_choice("the class names", "those of Pascal VOC", "classes=")
        names = dict(enumerate(_VOC_CLASSES))
    return names, files
