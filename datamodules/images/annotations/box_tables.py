"""A CSV file with a row for each box."""

import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

from datamodules.common.missing import cell_text
from datamodules.common.names import column_key, split_named
from datamodules.common.plain_text import some
from datamodules.errors import DataError
from datamodules.images.annotations.collector import (
    BrokenAnnotation,
    Collector,
    NamedImage,
    to_numbers,
    to_shape,
)
from datamodules.images.annotations.options import BoxFormat
from datamodules.images.listing.matching import is_image_name
from datamodules.readers.delimited import open_delimited
from datamodules.sources.files import File, unless_unreadable

ANY_FORMAT: tuple[BoxFormat, ...] = ("xyxy", "xywh", "cxcywh")
ONLY_CLASS = "object"
BOX_NAMES = ("bbox", "bboxes", "box", "boxes", "boundingbox")
# Names come before numbers, which say the same.
CLASS_NAMES = (
    *("classname", "labelname", "categoryname", "class", "classes", "label", "labels"),
    *("category", "categories", "name", "classid", "labelid", "categoryid", "target"),
)
CROWD_NAMES = ("iscrowd", "isgroupof")
_FILE_NAMES = (
    "filename",
    "imagepath",
    "filepath",
    "imagename",
    "imagefilename",
    "image",
    "path",
    "file",
    "img",
)
IMAGE_NAMES = (*_FILE_NAMES, "imageid", "imgname", "frame", "patientid", "id")
_BOX_COLUMNS: dict[str, tuple[BoxFormat, ...]] = {
    "xmin ymin xmax ymax": ("xyxy",),
    "x1 y1 x2 y2": ("xyxy",),
    "x0 y0 x1 y1": ("xyxy",),
    "left top right bottom": ("xyxy",),
    **{
        f"{place} {size}": formats
        for size in ("w h", "bboxwidth bboxheight", "boxwidth boxheight", "width height")
        for place, formats in dict[str, tuple[BoxFormat, ...]](
            {
                "xmin ymin": ("xywh",),
                "left top": ("xywh",),
                "bboxx bboxy": ("xywh",),
                "cx cy": ("cxcywh",),
                "xcenter ycenter": ("cxcywh",),
                "centerx centery": ("cxcywh",),
                "x y": ("xywh", "cxcywh"),
            }
        ).items()
    },
}
_KNOWN = {*" ".join(_BOX_COLUMNS).split(), *BOX_NAMES, *CLASS_NAMES, *IMAGE_NAMES}
# RetinaNet's files have no header.
_HEADERLESS = ["filename", "xmin", "ymin", "xmax", "ymax", "class"]
_BETWEEN_NUMBERS = re.compile(r"[\s,;()\[\]]+")


def first_named(columns: Collection[str], keys: Sequence[str]) -> str | None:
    """The column that has the earliest of these names, however it is spelt."""
    by_key = {column_key(str(column)): column for column in columns}
    return next((by_key[key] for key in keys if key in by_key), None)


def given_or_named(
    columns: Collection[str], given: str | None, keys: Sequence[str], argument: str, where: object
) -> str | None:
    if given is not None and given not in columns:
        raise DataError(f"{argument}={given!r} is not in {where}, which has {some(columns, 12)}.")
    return given or first_named(columns, keys)


def _box_columns(columns: Collection[str]) -> tuple[list[str], tuple[BoxFormat, ...]]:
    by_key = {column_key(column): column for column in columns}
    for keys, formats in _BOX_COLUMNS.items():
        if all(key in by_key for key in keys.split()):
            return [by_key[key] for key in keys.split()], formats
    single = first_named(columns, BOX_NAMES)
    return [single] if single else [], ANY_FORMAT


def _open(file: File) -> tuple[list[str], Iterator[tuple[int, list[str]]]]:
    table = open_delimited(file, _KNOWN, is_data=is_image_name)
    is_headerless = table.header_line == 0 and len(table.columns) == len(_HEADERLESS)
    return _HEADERLESS if is_headerless else table.columns, table.rows()


def has_boxes(file: File) -> bool:
    with unless_unreadable():
        return bool(_box_columns(_open(file)[0])[0])
    return False


@dataclass(frozen=True)
class _Columns:
    image: str
    box: list[str]
    label: str | None
    height: str | None
    width: str | None
    split: str | None
    crowd: str | None


def _choose_columns(names: list[str], file: File, found: Collector) -> _Columns:
    options, ledger = found.options, found.ledger
    left = ledger.open(dict.fromkeys(filter(None, names)))
    box, formats = _box_columns(left)
    image = given_or_named(left, options.image_column, IMAGE_NAMES, "image_column", file)
    if not box or image is None:
        raise DataError(
            f"{file} has the columns {some(left, 12)}. It needs the box, as in xmin, ymin, xmax "
            "and ymax, and a column of file names, which image_column= can name."
        )
    rivals = [name for name in left if column_key(name) in _FILE_NAMES]
    if options.image_column is None and len(rivals) > 1:
        ledger.choose("the image column", rivals, "image_column=", str(file))
    formats = (options.box_format,) if options.box_format else formats
    if found.images and formats != found.box_formats:
        raise DataError(f"{file} has other columns for its boxes than the files before it.")
    found.box_formats = formats
    ledger.note_choice("the image column", repr(image), "image_column=")
    rest = [name for name in left if name not in (image, *box)]
    label = given_or_named(rest, options.label_column, CLASS_NAMES, "label_column", file)
    ledger.note_choice(
        "the classes", repr(label) if label else "one for all boxes", "label_column="
    )
    columns = _Columns(
        image,
        box,
        label,
        height=first_named(rest, ("imageheight", "imgheight", "height")),
        width=first_named(rest, ("imagewidth", "imgwidth", "width")),
        split=first_named(rest, ("split", "set", "subset")),
        crowd=first_named(rest, CROWD_NAMES),
    )
    ledger.close([name for name in rest if name not in vars(columns).values()], "column", file.name)
    return columns


def read_box_table(file: File, number: int, split: str | None, found: Collector) -> None:
    """Adds a file, which is the `number`th of the annotation files."""
    names, rows = _open(file)
    columns = _choose_columns(names, file, found)
    images: dict[str, int] = {}
    lists_empty_images = False
    for line, cells in rows:
        row: dict[str | None, str] = dict(zip(names, cells, strict=True))
        name = row[columns.image]
        if name not in images:
            own_split = split_named(row[columns.split]) if columns.split else split
            shape = to_shape(row.get(columns.height), row.get(columns.width))
            images[name] = found.add_image(NamedImage((name,), number, own_split, shape))
        with found.reading(images[name], line):
            if columns.split and not split_named(row[columns.split]):
                raise BrokenAnnotation(f"{row[columns.split]!r} is not train, val or test")
            box = _box_cells([row[column] for column in columns.box])
            if not any(map(cell_text, box)):
                lists_empty_images = True
                continue
            label = cell_text(row[columns.label]) if columns.label else ONLY_CLASS
            if not label:
                raise BrokenAnnotation("the box has no class")
            is_crowd = row.get(columns.crowd, "").lower() in ("1", "1.0", "true")
            found.add_object(images[name], line, label, to_numbers(box), is_crowd)
    found.omits_empty_images = not lists_empty_images


def _box_cells(cells: list[str]) -> list[str]:
    if len(cells) == 1:
        return [part for part in _BETWEEN_NUMBERS.split(cells[0]) if part]
    return [cell.replace(",", ".") for cell in cells]  # Spreadsheets may write decimal commas.
