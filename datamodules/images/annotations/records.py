"""Records that hold all of an image's objects: Hub data sets, `metadata.jsonl` and CreateML."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from datamodules.common.missing import cell_text
from datamodules.common.plain_text import some
from datamodules.errors import DataError
from datamodules.images.annotations.box_tables import (
    ANY_FORMAT,
    BOX_NAMES,
    CLASS_NAMES,
    CROWD_NAMES,
    IMAGE_NAMES,
    ONLY_CLASS,
    first_named,
    given_or_named,
)
from datamodules.images.annotations.collector import (
    BrokenAnnotation,
    Collector,
    NamedImage,
    to_numbers,
)
from datamodules.readers.json_rows import read_json
from datamodules.sources.files import File

OBJECTS_NAMES = ("objects", "annotations", "annotation", "instances", "faces")


def read_metadata(file: File, number: int, split: str | None, found: Collector) -> None:
    """Adds a file, which is the `number`th of the annotation files."""
    records = read_json(file)
    if len(records) == 1 and isinstance(records[0], list):
        records, found.place_word = records[0], "record"
    for line, record in enumerate(records, 1):
        fields = found.ledger.open(record) if isinstance(record, dict) else {}
        key = given_or_named(fields, found.options.image_column, IMAGE_NAMES, "image_column", file)
        if key is None:
            found.strays.append((number, f"{found.place_word} {line}: it has no file_name"))
            continue
        image = found.add_image(NamedImage((str(fields.pop(key)),), number, split))
        if column := first_named(fields, OBJECTS_NAMES):
            objects = fields.pop(column)
            found.ledger.close(fields, "key", file.name)
        else:
            objects = fields
        with found.reading(image, line):
            add_objects(objects, image, line, (), found)


def read_datasets(datasets: Sequence[Any], column: str | None, found: Collector) -> None:
    """Adds the rows of `datasets.Dataset`s, which in this order are the rows of the listing."""
    found.place_word, row = "row", 0
    for number, dataset in enumerate(datasets):
        columns = object_columns(dataset.features, column, found.options.label_column)
        if columns:
            names = _class_names(dataset.features, columns, found.options.label_column)
            for label, name in enumerate(names):
                found.class_ids.setdefault(name, label)
            records = dataset.with_format(None).select_columns(columns)
            for place, record in enumerate(records):
                is_nested = len(columns) == 1 and not first_named(columns, BOX_NAMES)
                objects = record[columns[0]] if is_nested else record
                if objects is not None:
                    image = found.add_image(NamedImage((), number, row=row + place))
                    with found.reading(image, place):
                        add_objects(objects, image, place, names, found)
        row += len(dataset)


def object_columns(features: Mapping[str, Any], given: str | None, label: str | None) -> list[str]:
    """One column of objects, or else a column of boxes and one of their classes."""
    column = given or first_named(features, (*OBJECTS_NAMES, *BOX_NAMES))
    if column is None or column not in features:
        return []
    if not first_named([column], BOX_NAMES):
        return [column]
    classes = given_or_named(features, label, CLASS_NAMES, "label_column", "the data set")
    return [column, classes] if classes else [column]


def _class_names(features: Any, columns: list[str], given: str | None) -> list[str]:
    """Those of a `ClassLabel`, which may lie inside lists and dicts."""
    feature = features[columns[-1]]
    while feature is not None and not hasattr(feature, "names"):
        if isinstance(feature, Mapping):
            feature = feature.get(given or first_named(feature, CLASS_NAMES))
        else:
            feature = getattr(feature, "feature", None)
    return list(feature.names) if feature is not None else []


def add_objects(
    objects: Any, image: int, place: int, names: Sequence[str], found: Collector
) -> None:
    """`objects` is a list of dicts, or a dict of lists. `names` are those of class numbers."""
    options = found.options
    for record in _as_dicts(objects):
        fields = found.ledger.open(record)
        formats = ANY_FORMAT
        if isinstance(centred := fields.get("coordinates"), Mapping):  # As CreateML has it.
            fields["bbox"] = [centred.get(key) for key in ("x", "y", "width", "height")]
            del fields["coordinates"]
            formats = ("cxcywh",)
        found.box_formats = (options.box_format,) if options.box_format else formats
        box_key = first_named(fields, BOX_NAMES)
        if box_key is None:
            raise BrokenAnnotation(f"an object has {some(fields, 8)}, but no bbox")
        key = given_or_named(fields, options.label_column, CLASS_NAMES, "label_column", "an object")
        box, label = to_numbers(fields.pop(box_key)), fields.pop(key) if key else ONLY_CLASS
        if names and isinstance(label, int):
            label = names[label] if 0 <= label < len(names) else None
        if not cell_text(label):
            raise BrokenAnnotation("an object has no class")
        is_crowd = bool(fields.pop(first_named(fields, CROWD_NAMES), False))
        shape = json.dumps(fields.pop("segmentation", None)).encode() if options.shapes else b""
        points = to_numbers(fields.pop("keypoints", None) or ()) if options.keypoints else None
        found.add_object(
            image, place, cell_text(label), box, is_crowd, shape=shape, keypoints=points
        )
        found.ledger.close(fields, "key", "the objects")


def _as_dicts(objects: Any) -> list[Mapping[str, Any]]:
    if isinstance(objects, Mapping):
        lists = {key: cells for key, cells in objects.items() if isinstance(cells, list)}
        if len(set(map(len, lists.values()))) > 1:
            raise BrokenAnnotation(f"the lists {some(lists, 8)} differ in length")
        single = {key: cell for key, cell in objects.items() if key not in lists}
        rows = zip(*lists.values(), strict=True)
        return [{**single, **dict(zip(lists, cells, strict=True))} for cells in rows]
    if isinstance(objects, list) and all(isinstance(one, Mapping) for one in objects):
        return objects
    raise BrokenAnnotation(f"{objects!r:.60} is not a list of objects")


def require_objects(features: Mapping[str, Any], given: str | None, argument: str) -> None:
    if not object_columns(features, given, None):
        raise DataError(
            f"The data set has the columns {some(features, 12)}. Pass the one that holds the "
            f"objects as {argument}=."
        )
