"""COCO's JSON: boxes, polygons, run lengths, keypoints and crowds.

Polygons are most of such a file, so they stay text until a mask is drawn from them.
"""

import json
import math
import re
from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

import msgspec
from msgspec import Raw, Struct

from datamodules.errors import DataError
from datamodules.images.annotations import shapes
from datamodules.images.annotations.collector import (
    BrokenAnnotation,
    Collector,
    NamedImage,
    to_shape,
)
from datamodules.sources.files import File
from datamodules.sources.ledger import Ledger

Record = TypeVar("Record", bound=Struct)

_LISTS = ("images", "annotations", "categories")
_NOT_GIVEN = Raw()
_LARGEST_EXACT_ID = 2**53


class Image(Struct, forbid_unknown_fields=True, gc=False):
    id: int | str
    file_name: str = ""
    coco_url: str | None = None  # LVIS names its images in no other way.
    height: float | None = None
    width: float | None = None

    @property
    def name(self) -> str:
        return self.file_name or "/".join((self.coco_url or "").split("/")[-2:])


class _Category(Struct, forbid_unknown_fields=True):
    id: int | str
    name: str | int
    supercategory: Any = None
    keypoints: list[str | int] | None = None


class _Object(Struct, forbid_unknown_fields=True, gc=False):
    image_id: int | str
    category_id: int | str
    id: int | str | None = None
    bbox: list[float] | None = None
    area: float | None = None
    iscrowd: bool | float | None = None
    ignore: bool | float | None = None
    segmentation: Raw = _NOT_GIVEN
    keypoints: list[float] | None = None
    num_keypoints: Raw = _NOT_GIVEN


def load_lists(file: File, ledger: Ledger) -> dict[str, list[Raw]]:
    """The file's "images", "annotations" and "categories", with each entry still as text."""
    with file.open() as stream:
        content = stream.read()
    try:
        try:
            parts = msgspec.json.decode(content, type=dict[str, Raw])
        except msgspec.DecodeError:
            # Python's own writer puts NaN in files, and its reader names the line of a fault.
            content = msgspec.json.encode(json.loads(content.decode("utf-8-sig")))
            parts = msgspec.json.decode(content, type=dict[str, Raw])
        lists = {
            name: msgspec.json.decode(parts.pop(name, b"[]"), type=list[Raw]) for name in _LISTS
        }
    except UnicodeError:
        raise DataError(f"{file} is not UTF-8 text. Save it as UTF-8.") from None
    except (ValueError, RecursionError) as error:
        raise DataError(f"{file} is not a COCO file ({error}). Export it again.") from None
    if not lists["images"]:
        raise DataError(f'{file} is not a COCO file: it lists no "images".')
    ledger.close(ledger.open(parts), "key", file.name)
    return lists


def decode_each(
    entries: Sequence[Raw], kind: type[Record], ledger: Ledger, where: str
) -> Iterator[Record | tuple[dict[str, Any], str]]:
    """Each entry as a `kind` or, if it is broken, as its plain fields and what is wrong.

    `kind` must forbid unknown fields. They go to the ledger.
    """
    decode = msgspec.json.Decoder(kind, strict=False).decode
    known = set(kind.__struct_fields__)
    for entry in entries:
        try:
            yield decode(entry)
            continue
        except (ValueError, RecursionError):
            pass
        try:
            keys = set(msgspec.json.decode(entry, type=dict[str, Raw]))
            if unknown := sorted(keys - known):
                ledger.close(ledger.open(dict.fromkeys(unknown)), "key", where)
                known |= keys
                extra = [(f"unused_{len(known)}_{n}", Raw, _NOT_GIVEN) for n in range(len(unknown))]
                names = {field[0]: key for field, key in zip(extra, unknown, strict=True)}
                kind = msgspec.defstruct("Wider", extra, bases=(kind,), rename=names)  # type: ignore[assignment]
                decode = msgspec.json.Decoder(kind, strict=False).decode
            yield decode(entry)
        except (ValueError, RecursionError) as error:
            yield plain_fields(entry), str(error).replace("`", "").replace("$.", "")


def plain_fields(entry: Raw) -> dict[str, Any]:
    try:
        return msgspec.json.decode(entry, type=dict[str, Any])
    except (ValueError, RecursionError):
        return {}


def read_coco(file: File, number: int, split: str | None, found: Collector) -> None:
    """Adds a file, which is the `number`th of the annotation files."""
    found.place_word, found.box_formats = "annotation", (found.options.box_format or "xywh",)
    lists = load_lists(file, found.ledger)
    images = _add_images(lists["images"], file, number, split, found)
    categories = _categories(lists["categories"], file, found.ledger)
    names = {key: str(category.name).strip() for key, category in categories.items()}
    used: set[str] = set()
    entries = decode_each(lists["annotations"], _Object, found.ledger, file.name)
    for position, entry in enumerate(entries, 1):
        if isinstance(entry, tuple):
            fields, problem = entry
            image, place = images.get(str(fields.get("image_id"))), fields.get("id", position)
        else:
            image, place = images.get(str(entry.image_id)), entry.id
            problem = f"no image has the id {entry.image_id!r}"
            if image is not None:
                try:
                    _add_object(entry, image, position, names, found)
                    used.add(str(entry.category_id))
                    continue
                except BrokenAnnotation as error:
                    problem = str(error)
        problem = f"annotation {position if place is None else place}: {problem}"
        if image is None:
            found.strays.append((number, problem))
        else:
            found.fail(image, problem)
    _declare_classes(categories, used, found)


def _add_images(
    entries: Sequence[Raw], file: File, number: int, split: str | None, found: Collector
) -> dict[str, int]:
    images: dict[str, int] = {}
    for position, entry in enumerate(decode_each(entries, Image, found.ledger, file.name), 1):
        if isinstance(entry, tuple):
            fields, problem = entry
            name, key = str(fields.get("file_name", "")), str(fields.get("id"))
            image = found.add_image(NamedImage((name,), number, split))
            found.fail(image, f"image {fields.get('id', position)}: {problem}")
        else:
            shape, key = to_shape(entry.height, entry.width), str(entry.id)
            image = found.add_image(NamedImage((entry.name,), number, split, shape, entry.id))
        if key in images:
            for twin in (images[key], image):
                found.fail(twin, f"image {key}: two images have this id")
        images[key] = image
    return images


def _categories(entries: Sequence[Raw], file: File, ledger: Ledger) -> dict[str, _Category]:
    categories: dict[str, _Category] = {}
    for position, entry in enumerate(decode_each(entries, _Category, ledger, file.name), 1):
        if isinstance(entry, tuple):
            raise DataError(f"{file}, category {position}: {entry[1]}. Mend it.")
        if categories.setdefault(str(entry.id), entry).name != entry.name:
            raise DataError(f"{file} gives the id {entry.id} to two categories. Mend it.")
    return categories


def _add_object(
    entry: _Object, image: int, position: int, names: dict[str, str], found: Collector
) -> None:
    label = names.get(str(entry.category_id))
    if label is None:
        if names:
            raise BrokenAnnotation(f"no category has the id {entry.category_id!r}")
        label = str(entry.category_id)
    box = entry.bbox or shapes.bounding_box(bytes(entry.segmentation))
    has_number = isinstance(entry.id, int) and abs(entry.id) < _LARGEST_EXACT_ID
    found.add_object(
        image,
        entry.id if has_number else position,  # type: ignore[arg-type]
        label,
        box,
        bool(entry.iscrowd or entry.ignore),
        entry.area or math.nan,
        entry.segmentation,
        entry.keypoints,
    )


def _declare_classes(categories: dict[str, _Category], used: set[str], found: Collector) -> None:
    """In the order of their ids. Roboflow adds an empty category 0 as the parent of the others."""
    parents = {str(category.supercategory) for key, category in categories.items() if key != "0"}
    for key in sorted(categories, key=lambda key: (len(key), key)):
        category, name = categories[key], str(categories[key].name).strip()
        is_placeholder = name in parents or re.fullmatch("_*background_*", name, re.IGNORECASE)
        if key == "0" and key not in used and is_placeholder:
            found.ledger.close([name], "placeholder category", "id 0")
            continue
        found.class_ids.setdefault(name, category.id)
        if found.options.keypoints and len(category.keypoints or ()) > len(found.keypoint_names):
            found.keypoint_names = [str(name) for name in category.keypoints or ()]
