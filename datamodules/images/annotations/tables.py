"""Tables: a row for each box as in a CSV file, or a list of objects for each image.

Hub data sets, `metadata.jsonl` and CreateML's JSON have such lists.
"""

import json
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from datamodules.common.missing import YES, cell_text
from datamodules.common.names import (
    BOX_CORNERS,
    BOX_POINTS,
    BOX_SIZES,
    COLUMNS,
    find_column,
    find_columns,
    require_column,
)
from datamodules.common.plain_text import some
from datamodules.errors import DataError
from datamodules.images.annotations.objects import ObjectRows, to_numbers, to_shape
from datamodules.images.annotations.shapes import BrokenAnnotation
from datamodules.images.samples.listing import Annotations
from datamodules.images.samples.reading import OTHER_LAYOUTS, MissingTarget, Selected
from datamodules.readers import cells
from datamodules.readers.delimited import unnamed_column

_BOX_COLUMNS = dict.fromkeys(BOX_CORNERS, "xyxy") | {
    f"{point} {size}": box_format
    for size in BOX_SIZES
    for box_format, points in BOX_POINTS.items()
    for point in points
}
HEADER_NAMES = (*dict.fromkeys(" ".join(_BOX_COLUMNS).split()), *COLUMNS["box"])
# RetinaNet's files have no header. The image comes first, then two corners and the class.
_HEADERLESS = [unnamed_column(number) for number in range(1, 6)]
_CREATEML_BOX, _CREATEML_KEYS = "coordinates", ("x", "y", "width", "height")
_BETWEEN_NUMBERS = re.compile(r"[\s,;()\[\]]+")
_SIDES = ("image height", "image width")
_ONLY_CLASS = "object"
_ROWS_AT_ONCE = 4096


class _Keys(NamedTuple):
    """The columns or keys of an object, by their role."""

    box: list[str]
    box_format: str | None
    label: str | None
    crowd: str | None
    shape: str | None
    keypoints: str | None

    @property
    def used(self) -> list[str]:
        return [*self.box, *filter(None, (self.label, self.crowd, self.shape, self.keypoints))]


def box_columns(names: Collection[str]) -> tuple[list[str], str | None]:
    """The four columns of a box or the one that holds it, and its format if their names give it."""
    if list(names) == _HEADERLESS:
        return _HEADERLESS[:4], "xyxy"
    for wanted, box_format in _BOX_COLUMNS.items():
        if len(found := find_columns(names, wanted.split())) == 4:
            return found, None if wanted.startswith("x y ") else box_format
    single = find_columns(names, [*COLUMNS["box"], _CREATEML_BOX])[:1]
    return single, "cxcywh" if single == [_CREATEML_BOX] else None


def select_boxes(
    table: Annotations, columns: list[str], named: str | None, found: ObjectRows
) -> Selected:
    """The objects of one table. `named` is the column that the user says holds them."""
    box, box_format = box_columns(columns)
    column = find_column(columns, [named] if named else () if box else COLUMNS["objects"])
    if column is None and (named or not box):
        raise MissingTarget(
            f"The columns of {table.name} are {some(table.rows.column_names, 12)}. It needs xmin, "
            f"ymin, xmax and ymax, or a column of objects that annotations= names. {OTHER_LAYOUTS}"
        )
    if column and [column] != box:
        used = [column]
        box_format = _read_lists(table, (row[column] for row in _records(table.rows, used)), found)
    else:
        keys = _find_keys(table, columns, found)
        used = keys.used
        if _holds_lists_of_boxes(table.rows[box[0]].type):
            lists = (None if row[box[0]] is None else row for row in _records(table.rows, used))
            _read_lists(table, lists, found)
        else:
            rest = [name for name in columns if name not in used]
            height, width = (find_column(rest, COLUMNS[side]) for side in _SIDES)
            sides = [height, width] if height and width else []
            _read_rows(table, keys, sides, found)
            used += sides
    found.box_format, found.doubt = box_format or "xywh", "" if box_format else "open"
    return found.selected(table.split, used)


def _read_rows(table: Annotations, keys: _Keys, sides: list[str], found: ObjectRows) -> None:
    """Each row is one object. `sides` are the columns of its image's height and width."""
    found.omits_empty_images = True
    rows = _with_numbers(table.rows, keys.box, table.name) if len(keys.box) == 4 else table.rows
    for row, record in enumerate(_records(rows, [*keys.used, *sides])):
        shape = to_shape(*map(record.pop, sides)) if sides else (0, 0)
        image = found.image_in_row(table, row, shape)
        if all(number is None for number in _box(record, keys)):  # The image has no objects.
            found.omits_empty_images = False
            continue
        with found.reading(image, row + 1):
            _add_object(table, record, keys, image, row, found)


def _read_lists(table: Annotations, lists: Iterable[Any], found: ObjectRows) -> str | None:
    """Each row has several objects. Returns the box format that their keys give."""
    known: dict[tuple[str, ...], _Keys] = {}
    for row, objects in enumerate(lists):
        if objects is None:
            continue
        image = found.image_in_row(table, row)
        with found.reading(image, row + 1):
            for fields in _as_dicts(objects):
                if (names := tuple(fields)) not in known:
                    known[names] = _find_keys(table, list(found.ledger.open(fields)), found)
                    unused = [name for name in names if name not in known[names].used]
                    found.note_unused(unused, "key", table.name)
                _add_object(table, fields, known[names], image, row, found)
    formats = {keys.box_format for keys in known.values()}
    if len(formats) > 1:
        raise DataError(f"The objects of {table.name} give their boxes under different keys.")
    return next(iter(formats), "xyxy")


def _find_keys(table: Annotations, names: list[str], found: ObjectRows) -> _Keys:
    """Also declares the classes of a Hub set's `ClassLabel`, or of an ordered column."""
    options, (box, box_format) = found.options, box_columns(names)
    if not box:
        raise BrokenAnnotation(f"an object has {some(names, 8)}, but no bbox")
    rest = [name for name in names if name not in box]
    if rotation := find_column(rest, COLUMNS["rotation"]):
        raise DataError(
            f"{rotation!r} in {table.name} may turn the boxes. Give the upright box around each "
            f"object, and pass ignore={[rotation]}."
        )
    label = rest[0] if names == _HEADERLESS else find_column(rest, COLUMNS["object class"])
    if options.label_column is not None:
        label = require_column(rest, options.label_column, "label_column", table.name)
    else:
        taken = repr(label) if label else "none, so all boxes have one class"
        found.ledger.note_choice("Class column", taken, "label_column=")

    classes = table.details.get("class_names", {}).get(label, ())
    if label in table.rows.column_names and getattr(table.rows[label].type, "ordered", False):
        classes = map(cell_text, table.rows[label].combine_chunks().dictionary.to_pylist())
    for number, name in enumerate(classes):
        found.class_ids.setdefault(name, number)
    shape = find_column(rest, ["segmentation"]) if options.shapes else None
    keypoints = find_column(rest, ["keypoints"]) if options.keypoints else None
    return _Keys(box, box_format, label, find_column(rest, COLUMNS["crowd"]), shape, keypoints)


def _add_object(
    table: Annotations, fields: Any, keys: _Keys, image: int, row: int, found: ObjectRows
) -> None:
    label = fields.get(keys.label, _ONLY_CLASS)
    names = table.details.get("class_names", {}).get(keys.label)
    if names and isinstance(label, int):
        label = names[label] if 0 <= label < len(names) else None
    if not (label := cell_text(label)):
        raise BrokenAnnotation("the box has no class")
    shape = fields.get(keys.shape) or ""
    found.add_object(
        image,
        row + 1,
        label,
        to_numbers(_box(fields, keys)),
        is_crowd=bool(keys.crowd) and cell_text(fields[keys.crowd]).lower() in YES,
        shape=(shape if isinstance(shape, str) else json.dumps(shape, default=str)).encode(),
        keypoints=to_numbers(_numbers_in(fields[keys.keypoints])) if keys.keypoints else (),
    )


def _box(fields: Mapping[str, Any], keys: _Keys) -> list[Any]:
    box = [fields[key] for key in keys.box]
    return _numbers_in(box[0]) if len(box) == 1 else box


def _holds_lists_of_boxes(kind: pa.DataType) -> bool:
    inner = getattr(kind, "value_type", None)
    return pa.types.is_nested(kind) and inner is not None and pa.types.is_nested(inner)


def _with_numbers(rows: pa.Table, columns: Sequence[str], where: str) -> pa.Table:
    """Empty cells become null, and text that is no number becomes NaN."""
    for name in columns:
        column = cells.whole(rows[name])
        if pa.types.is_nested(column.type):
            raise DataError(f"Column {name!r} of {where} holds lists. Give each box its own row.")
        values, others = cells.read_numbers(column, cells.decimal_mark(column, ".") or ",", where)
        is_empty = np.isnan(values)
        is_empty[others] = False
        rows = rows.set_column(rows.column_names.index(name), name, pa.array(values, mask=is_empty))
    return rows


def _records(rows: pa.Table, columns: list[str]) -> Iterator[dict[str, Any]]:
    for batch in rows.select(columns).to_batches(_ROWS_AT_ONCE):
        yield from batch.to_pylist()


def _numbers_in(cell: Any) -> list[Any]:
    """A cell that holds several numbers: a list, its text, or a dict such as CreateML's."""
    if isinstance(cell, Mapping):
        return [cell[key] for key in find_columns(cell, _CREATEML_KEYS)] or [cell]
    if isinstance(cell, list):
        return cell
    return [part for part in _BETWEEN_NUMBERS.split(cell_text(cell)) if part]


def _as_dicts(objects: Any) -> list[Mapping[str, Any]]:
    """From a list of dicts, a dict of lists, or the JSON text of one."""
    if isinstance(objects, str):
        try:
            objects = json.loads(objects)
        except (ValueError, RecursionError):
            raise BrokenAnnotation(f"{objects!r:.60} is not JSON") from None
    if isinstance(objects, Mapping):
        lists = {key: own for key, own in objects.items() if isinstance(own, list)}
        if len(set(map(len, lists.values()))) > 1:
            raise BrokenAnnotation(f"the lists {some(lists, 8)} differ in length")
        rows = zip(*lists.values(), strict=True)
        return [{**objects, **dict(zip(lists, own, strict=True))} for own in rows]
    if isinstance(objects, list) and all(isinstance(one, Mapping) for one in objects):
        return objects
    raise BrokenAnnotation(f"{objects!r:.60} is not a list of objects")
