"""Tables: a row for each box as in a CSV file, or a list of objects for each image.

Hub data sets, `metadata.jsonl` and CreateML's JSON have such lists.
"""

import json
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import cache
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
from datamodules.images.annotations.objects import NamedImage, ObjectRows, to_numbers, to_shape
from datamodules.images.annotations.shapes import BrokenAnnotation
from datamodules.images.samples.listing import Annotations
from datamodules.images.samples.reading import OTHER_LAYOUTS, MissingTarget, Selected
from datamodules.readers import cells
from datamodules.readers.delimited import unnamed_column

ONLY_CLASS = "object"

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
        return [*self.box, *filter(None, self[2:])]


def box_columns(names: Collection[str]) -> tuple[list[str], str | None]:
    """The four columns of a box or the one that holds it, and its format if their names give it."""
    if list(names) == _HEADERLESS:
        return _HEADERLESS[:4], "xyxy"
    for wanted, box_format in _BOX_COLUMNS.items():
        if len(found := find_columns(names, wanted.split())) == 4:
            return found, None if wanted.startswith("x y ") else box_format
    single = find_columns(names, [*COLUMNS["box"], _CREATEML_BOX])[:1]
    return single, "cxcywh" if single == [_CREATEML_BOX] else None


class TableReader:
    """Selects the objects of one table. `column` is the one that the user says holds them."""

    def __init__(self, table: Annotations, column: str | None, found: ObjectRows) -> None:
        self.table, self.column, self.found = table, column, found
        self._keys = cache(self._find_keys)
        self._formats: set[str | None] = set()

    def select(self, columns: list[str]) -> Selected:
        table, found, rows = self.table, self.found, self.table.rows
        if self.column is not None:
            if table.split not in (None, "train") and not find_column(columns, [self.column]):
                raise MissingTarget(f"The {table.split} split has no column {self.column!r}.")
            self.column = require_column(columns, self.column, "annotations", table.name)
        is_box = self.column in find_columns(columns, COLUMNS["box"])
        nested = None if is_box else self.column or find_column(columns, COLUMNS["objects"])
        if nested and (self.column or not box_columns(columns)[0]):
            used, has_lists = [nested], True
        elif box_columns(columns)[0]:
            nested, keys = None, self._keys(tuple(columns), False)
            used, has_lists = keys.used, _holds_lists_of_boxes(rows[keys.box[0]].type)
            rows = _with_numbers(rows, keys.box if len(keys.box) == 4 else [], table.name)
        else:
            raise MissingTarget(
                f"The columns of {table.name} are {some(rows.column_names, 12)}. It needs xmin, "
                "ymin, xmax and ymax, or a column of objects, which annotations= can name. "
                + OTHER_LAYOUTS
            )
        rest = [name for name in columns if name not in used]
        sides = [own for side in _SIDES for own in find_columns(rest, COLUMNS[side])[:1]]
        sides = sides if len(sides) == 2 and not has_lists else []
        found.unit, found.omits_empty_images = "row", not has_lists
        first_rows: dict[int, int] = {}
        numbers: dict[int, int] = {}
        assert table.images is not None
        records = _records(rows.select([*used, *sides]))
        for row, (image, record) in enumerate(zip(table.images.tolist(), records, strict=True)):
            shape = to_shape(*map(record.pop, sides)) if sides else (0, 0)
            if has_lists and record[used[0]] is None:
                continue
            if first_rows.setdefault(image, row) == row:
                numbers[image] = found.add_image(NamedImage(table.name, shape=shape))
            with found.reading(numbers[image], row + 1):
                objects = record[nested] if nested else record
                for one in _as_dicts(objects) if has_lists else [record]:
                    self._add_object(one, numbers[image], row + 1, None if nested else keys)
        if len(self._formats) > 1:
            raise DataError(f"The objects of {table.name} give their boxes under different keys.")
        box_format = next(iter(self._formats), "xyxy")
        found.box_format, found.doubt = box_format or "xywh", "" if box_format else "open"
        first = np.fromiter(first_rows.values(), np.int64)
        return found.selected(first, table.split, [*used, *sides])

    def _find_keys(self, given: tuple[str, ...], is_nested: bool) -> _Keys:
        """Also declares the classes, and notes the keys of an object that have no role."""
        table, found, options = self.table, self.found, self.found.options
        names = list(found.ledger.open(dict.fromkeys(given)))
        is_named = self.column in find_columns(names, COLUMNS["box"])
        box, box_format = ([str(self.column)], None) if is_named else box_columns(names)
        if not box:
            raise BrokenAnnotation(f"an object has {some(names, 8)}, but no bbox")
        rest = [name for name in names if name not in box]
        if rotation := find_column(rest, COLUMNS["rotation"]):
            raise DataError(
                f"{rotation!r} in {table.name} may turn the boxes. Give the upright box around "
                f"each object, and pass ignore={[rotation]}."
            )
        if options.label_column is not None:
            label: str | None = require_column(
                rest, options.label_column, "label_column", table.name
            )
        else:
            label = rest[0] if names == _HEADERLESS else find_column(rest, COLUMNS["object class"])
            taken = repr(label) if label else "none, so all boxes have one class"
            found.ledger.note_choice("Class column", taken, "label_column=")
        keys = _Keys(
            *(box, box_format, label),
            find_column(rest, COLUMNS["crowd"]),
            find_column(rest, ["segmentation"] if options.shapes else []),
            find_column(rest, ["keypoints"] if options.keypoints else []),
        )
        for number, name in enumerate(self._class_names(label)):
            found.class_ids.setdefault(name, number)
        if is_nested:
            found.ledger.close([name for name in names if name not in keys.used], "key", table.name)
        self._formats.add(box_format)
        return keys

    def _class_names(self, label: str | None) -> Sequence[str]:
        """Those of a Hub set's `ClassLabel`, or of an ordered categorical column."""
        rows = self.table.rows
        if label in rows.column_names and getattr(rows[label].type, "ordered", False):
            return list(map(cell_text, rows[label].combine_chunks().dictionary.to_pylist()))
        return self.table.details.get("class_names", {}).get(label, ())

    def _add_object(
        self, fields: Mapping[str, Any], image: int, place: int, keys: _Keys | None
    ) -> None:
        is_nested, found = keys is None, self.found
        keys = keys or self._keys(tuple(fields), True)
        box = [fields[key] for key in keys.box]
        box = _numbers_in(box[0]) if len(box) == 1 else box
        if not is_nested and all(number is None for number in box):
            found.omits_empty_images = False
            return
        get: Any = fields.get
        label = get(keys.label, ONLY_CLASS)
        names = self.table.details.get("class_names", {}).get(keys.label)
        if names and isinstance(label, int):
            label = names[label] if 0 <= label < len(names) else None
        if not (label := cell_text(label)):
            raise BrokenAnnotation("the box has no class")
        shape = get(keys.shape) or ""
        found.add_object(
            *(image, place, label, to_numbers(box)),
            is_crowd=bool(keys.crowd) and cell_text(get(keys.crowd)).lower() in YES,
            shape=(shape if isinstance(shape, str) else json.dumps(shape, default=str)).encode(),
            keypoints=to_numbers(_numbers_in(get(keys.keypoints))) if keys.keypoints else (),
        )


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


def _records(rows: pa.Table) -> Iterator[dict[str, Any]]:
    for batch in rows.to_batches(_ROWS_AT_ONCE):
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
