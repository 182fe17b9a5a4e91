"""COCO's JSON: boxes, polygons, run lengths, keypoints and crowds.

Polygons are most of such a file, so they stay text until a mask is drawn from them.
"""

import json
import math
import re
from collections.abc import Callable
from contextlib import suppress
from itertools import chain
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Raw, Struct

from datamodules.common import limits
from datamodules.errors import DataError
from datamodules.images.annotations import shapes
from datamodules.images.annotations.objects import NamedImage, ObjectRows, to_numbers, to_shape
from datamodules.images.annotations.shapes import BrokenAnnotation
from datamodules.images.samples.reading import OTHER_LAYOUTS
from datamodules.sources.files import File

_NOT_GIVEN = Raw()
_LARGEST_EXACT_ID = 2**53
_PLAIN_KEY, _MOST_KEYS = re.compile(r"[a-zA-Z]\w*", re.ASCII), 100


class _Image(Struct, gc=False):
    id: int | str
    file_name: str | None = None
    coco_url: str | None = None  # LVIS names its images in no other way.
    height: Any = None
    width: Any = None


class _Category(Struct):
    id: int | str
    name: str | int
    supercategory: Any = None
    keypoints: Annotated[list[str | int], Meta(max_length=limits.MAX_KEYPOINTS)] | None = None


class _Object(Struct, gc=False):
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
    attributes: Any = None  # CVAT keeps the rotation of a box here.


class _Lists(Struct):
    images: list[_Image]
    categories: list[_Category]


_RECORDS: dict[str, type[Struct]] = {"images": _Image, "categories": _Category}


def read_coco(file: File, found: ObjectRows) -> list[str]:
    """Adds a file. Returns what is wrong with each annotation that belongs to no image."""
    found.unit, found.box_format, found.doubt = "annotation", "xywh", "standard"
    lists, entries = _load(file, found)
    images, names = _add_images(lists.images, file, found), _class_names(lists.categories, file)
    strays: list[str] = []
    unused: dict[str, Any] = {}
    decode = _object_decoder(entries, unused)
    for position, text in enumerate(entries, 1):
        try:
            entry = decode(text)
            if (image := images.get(str(entry.image_id))) is None:
                raise BrokenAnnotation(f"no image has the id {entry.image_id!r}")
            _add_object(entry, image, position, names, found)
            if entry.attributes is not None:
                unused["attributes"] = None
        except (BrokenAnnotation, msgspec.DecodeError, UnicodeError, RecursionError) as error:
            fields = _plain_fields(text)
            cause = str(error).replace("`", "").replace("$.", "")
            problem = f"annotation {fields.get('id', position)}: {cause}"
            if (image := images.get(str(fields.get("image_id")))) is None:
                strays.append(problem)
            else:
                found.fail(image, problem)
    found.note_unused(unused, "key", file.name)
    _declare_classes(lists.categories, found)
    return strays


def top_level(content: bytes) -> dict[str, Raw]:
    """The values of a JSON object, each still as text."""
    with suppress(msgspec.DecodeError):
        return msgspec.json.decode(content, type=dict[str, Raw])
    # Python's own writer puts NaN in files, and its reader names the line of a fault.
    content = msgspec.json.encode(json.loads(content.decode("utf-8-sig")))
    return msgspec.json.decode(content, type=dict[str, Raw])


def _load(file: File, found: ObjectRows) -> tuple[_Lists, list[Raw]]:
    """The annotations stay text, so that a broken one costs only its image."""
    limit = max(limits.MAX_HARMLESS_BYTES, limits.MAX_EXPANSION * file.size())
    with file.open() as stream:
        content = stream.read(limit + 1 if file.compression else -1)
    if len(content) > limit:
        raise DataError(f"{file} unpacks to over {limit >> 20:,} MiB. If that is right, unpack it.")
    try:
        parts = top_level(content)
        entries = msgspec.json.decode(parts.pop("annotations", b"[]"), type=list[Raw])
        plain = {key: msgspec.json.decode(parts.pop(key, b"[]")) for key in _RECORDS}
        lists = msgspec.convert(plain, _Lists, strict=False)
        if not lists.images:
            raise ValueError('it lists no "images"')
    except (ValueError, RecursionError) as error:
        raise DataError(f"{file} is not a COCO file in UTF-8 ({error}). {OTHER_LAYOUTS}") from None
    found.note_unused(parts, "key", file.name)
    for name, record in _RECORDS.items():
        keys = dict.fromkeys(chain.from_iterable(plain[name]))
        found.note_unused([k for k in keys if k not in record.__struct_fields__], "key", file.name)
    return lists, entries


def _object_decoder(entries: list[Raw], unused: dict[str, Any]) -> Callable[[Raw], _Object]:
    """It adds unknown keys to `unused`. An entry with only the keys of the first is read once."""

    def note_keys(text: Raw) -> None:
        keys = (key for key in _plain_fields(text) if key not in _Object.__struct_fields__)
        unused.update(dict.fromkeys(keys))

    for first in entries[:1]:
        note_keys(first)
    usual = [(key, Raw, _NOT_GIVEN) for key in unused if _PLAIN_KEY.fullmatch(key)][:_MOST_KEYS]
    closed = msgspec.defstruct("Closed", usual, bases=(_Object,), forbid_unknown_fields=True)
    decode_usual: Any = msgspec.json.Decoder(closed, strict=False).decode

    def decode(text: Raw) -> _Object:
        try:
            return decode_usual(text)
        except msgspec.ValidationError:
            note_keys(text)
            return msgspec.json.decode(text, type=_Object, strict=False)

    return decode


def _plain_fields(text: Raw) -> dict[str, Any]:
    with suppress(ValueError, RecursionError):
        return msgspec.json.decode(text, type=dict[str, Any])
    return {}


def _add_images(entries: list[_Image], file: File, found: ObjectRows) -> dict[str, int]:
    """Returns each image's number in `found`, by its id."""
    images: dict[str, int] = {}
    for entry in entries:
        key, shape = str(entry.id), to_shape(entry.height, entry.width)
        name = entry.file_name or "/".join((entry.coco_url or "").split("/")[-2:])
        image = found.add_image(NamedImage(file.path, name, shape, entry.id))
        if key in images:
            for twin in (images[key], image):
                found.fail(twin, f"image {key}: two images have this id")
        images[key] = image
    return images


def _class_names(categories: list[_Category], file: File) -> dict[str, str]:
    names: dict[str, str] = {}
    for position, category in enumerate(categories, 1):
        category.name = str(category.name).strip()
        if not category.name:
            raise DataError(f"{file}, category {position} has an empty name. Give it one.")
        if names.setdefault(str(category.id), category.name) != category.name:
            raise DataError(f"{file} gives the id {category.id} to two categories. Change one.")
    return names


def _add_object(
    entry: _Object, image: int, position: int, names: dict[str, str], found: ObjectRows
) -> None:
    label = names.get(str(entry.category_id)) if names else str(entry.category_id)
    if label is None:
        raise BrokenAnnotation(f"no category has the id {entry.category_id!r}")
    rotation = 0.0
    if entry.attributes and isinstance(entry.attributes, dict):
        (rotation,) = to_numbers([entry.attributes.get("rotation") or 0])
    has_number = isinstance(entry.id, int) and abs(entry.id) < _LARGEST_EXACT_ID
    found.add_object(
        image,
        entry.id if has_number else position,  # type: ignore[arg-type]
        label,
        entry.bbox or shapes.bounding_box(bytes(entry.segmentation)),
        bool(entry.iscrowd or entry.ignore),
        entry.area or math.nan,
        entry.segmentation,
        entry.keypoints or (),
        rotation,
    )


def _declare_classes(categories: list[_Category], found: ObjectRows) -> None:
    """In the order of their ids. Roboflow adds an empty category 0 as the parent of the others."""
    others = [category for category in categories if str(category.id) != "0"]
    parents, other_names = {str(own.supercategory) for own in others}, {own.name for own in others}
    for category in sorted(categories, key=lambda own: (len(str(own.id)), str(own.id))):
        name = str(category.name)
        is_parent = name in parents or re.fullmatch("_*background_*", name, re.IGNORECASE)
        is_spare = name not in found.labels or name in other_names
        if str(category.id) == "0" and is_parent and is_spare:
            found.ledger.close([name], "placeholder category", "id 0")
            continue
        found.class_ids.setdefault(name, category.id)
        if found.options.keypoints and len(category.keypoints or ()) > len(found.keypoint_names):
            found.keypoint_names = [str(name) for name in category.keypoints or ()]
