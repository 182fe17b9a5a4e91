"""COCO's JSON: boxes, polygons, run lengths, keypoints and crowds.

Polygons are most of such a file, so they stay text until a mask is drawn from them.
"""

import json
import math
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any, TypeVar

import msgspec
from msgspec import Raw, Struct

from datamodules.common import limits
from datamodules.errors import DataError
from datamodules.images.annotations import shapes
from datamodules.images.annotations.objects import NamedImage, ObjectRows, to_numbers, to_shape
from datamodules.images.annotations.shapes import BrokenAnnotation
from datamodules.images.samples.reading import OTHER_LAYOUTS
from datamodules.sources.files import File

Record = TypeVar("Record", bound=Struct)

_LISTS = ("images", "annotations", "categories")
_NOT_GIVEN = Raw()
_LARGEST_EXACT_ID = 2**53
_MOST_USUAL_KEYS = 100
_PLAIN_KEY = re.compile(r"[\w .-]+")  # msgspec refuses names that JSON would have to escape.


class _Image(Struct, gc=False):
    id: int | str
    file_name: str = ""
    coco_url: str | None = None  # LVIS names its images in no other way.
    height: float | None = None
    width: float | None = None


class _Category(Struct):
    id: int | str
    name: str | int
    supercategory: Any = None
    keypoints: list[str | int] | None = None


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


def read_coco(file: File, found: ObjectRows) -> list[str]:
    """Adds a file. Returns what is wrong with each annotation that belongs to no image."""
    found.unit, found.box_format, found.doubt = "annotation", "xywh", "standard"
    lists = _load_lists(file, found)
    images, categories = _add_images(lists["images"], file, found), _categories(lists, file, found)
    names = {key: str(category.name).strip() for key, category in categories.items()}
    strays: list[str] = []
    has_attributes = False
    for position, entry in enumerate(_decode(lists["annotations"], _Object, file, found), 1):
        if isinstance(entry, tuple):
            fields, problem = entry
            image, place = images.get(str(fields.get("image_id"))), fields.get("id")
        elif (image := images.get(str(entry.image_id))) is None:
            place, problem = entry.id, f"no image has the id {entry.image_id!r}"
        else:
            try:
                _add_object(entry, image, position, names, found)
                if entry.attributes is not None:
                    has_attributes = True
                continue
            except BrokenAnnotation as error:
                place, problem = entry.id, str(error)
        problem = f"annotation {position if place is None else place}: {problem}"
        if image is None:
            strays.append(problem)
        else:
            found.fail(image, problem)
    if has_attributes and found.ledger.open({"attributes": None}):
        found.ledger.close(["attributes, apart from a rotation"], "key", file.name)
    _declare_classes(categories, found)
    return strays


def top_level(content: bytes) -> dict[str, Raw]:
    """The values of a JSON object, each still as text."""
    with suppress(msgspec.DecodeError):
        return msgspec.json.decode(content, type=dict[str, Raw])
    # Python's own writer puts NaN in files, and its reader names the line of a fault.
    content = msgspec.json.encode(json.loads(content.decode("utf-8-sig")))
    return msgspec.json.decode(content, type=dict[str, Raw])


def _load_lists(file: File, found: ObjectRows) -> dict[str, list[Raw]]:
    limit = max(limits.MAX_HARMLESS_BYTES, limits.MAX_EXPANSION * file.size())
    with file.open() as stream:
        content = stream.read(limit + 1 if file.compression else -1)
    if len(content) > limit:
        raise DataError(f"{file} unpacks to over {limit >> 20:,} MiB. If that is right, unpack it.")
    try:
        parts = top_level(content)
        lists = {
            name: msgspec.json.decode(parts.pop(name, b"[]"), type=list[Raw]) for name in _LISTS
        }
    except UnicodeError:
        raise DataError(f"{file} is not UTF-8 text. Save it as UTF-8.") from None
    except (ValueError, RecursionError) as error:
        raise DataError(f"{file} is not a COCO file ({error}). Export it again.") from None
    if not lists["images"]:
        raise DataError(f'{file} is not a COCO file: it lists no "images". {OTHER_LAYOUTS}')
    found.note_unused(parts, "key", file.name)
    return lists


def _decode(
    entries: Sequence[Raw], kind: type[Record], file: File, found: ObjectRows
) -> Iterator[Record | tuple[dict[str, Any], str]]:
    """Each entry as a `kind` or, if it is broken, as its plain fields and what is wrong.

    An entry that has only the keys of the first takes the fast path. Unknown keys are noted.
    """
    known = kind.__struct_fields__
    usual = [key for entry in entries[:1] for key in _plain_fields(entry) if key not in known]
    found.note_unused(usual, "key", file.name)
    kept = list(filter(_PLAIN_KEY.fullmatch, usual[:_MOST_USUAL_KEYS]))
    names = {f"unused_{number}": key for number, key in enumerate(kept)}
    fields = [(name, Raw, _NOT_GIVEN) for name in names]
    closed = msgspec.defstruct(
        "Closed", fields, bases=(kind,), rename=names, forbid_unknown_fields=True
    )
    decode_usual = msgspec.json.Decoder(closed, strict=False).decode
    for entry in entries:
        try:
            yield decode_usual(entry)  # type: ignore[misc]
        except (ValueError, RecursionError):
            plain = _plain_fields(entry)
            found.note_unused([key for key in plain if key not in known], "key", file.name)
            try:
                yield msgspec.json.decode(entry, type=kind, strict=False)
            except (ValueError, RecursionError) as error:
                yield plain, str(error).replace("`", "").replace("$.", "")


def _plain_fields(entry: Raw) -> dict[str, Any]:
    try:
        return msgspec.json.decode(entry, type=dict[str, Any])
    except (ValueError, RecursionError):
        return {}


def _add_images(entries: Sequence[Raw], file: File, found: ObjectRows) -> dict[str, int]:
    """Returns each image's number in `found`, by its id."""
    images: dict[str, int] = {}
    for position, entry in enumerate(_decode(entries, _Image, file, found), 1):
        if isinstance(entry, tuple):
            fields, problem = entry
            key = str(fields.get("id"))
            image = found.add_image(NamedImage(file.path, str(fields.get("file_name", ""))))
            found.fail(image, f"image {fields.get('id', position)}: {problem}")
        else:
            key, shape = str(entry.id), to_shape(entry.height, entry.width)
            name = entry.file_name or "/".join((entry.coco_url or "").split("/")[-2:])
            image = found.add_image(NamedImage(file.path, name, shape, entry.id))
        if key in images:
            for twin in (images[key], image):
                found.fail(twin, f"image {key}: two images have this id")
        images[key] = image
    return images


def _categories(lists: dict[str, list[Raw]], file: File, found: ObjectRows) -> dict[str, _Category]:
    categories: dict[str, _Category] = {}
    for position, entry in enumerate(_decode(lists["categories"], _Category, file, found), 1):
        if isinstance(entry, tuple):
            raise DataError(f"{file}, category {position}: {entry[1]}. Fix that category.")
        if not str(entry.name).strip():
            raise DataError(f"{file}, category {position} has an empty name. Give it one.")
        if categories.setdefault(str(entry.id), entry).name != entry.name:
            raise DataError(f"{file} gives the id {entry.id} to two categories. Change one.")
        if len(entry.keypoints or ()) > limits.MAX_KEYPOINTS:
            raise DataError(
                f"{file}, category {position} has over {limits.MAX_KEYPOINTS:,} keypoints."
            )
    return categories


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


def _declare_classes(categories: dict[str, _Category], found: ObjectRows) -> None:
    """In the order of their ids. Roboflow adds an empty category 0 as the parent of the others."""
    others = [category for key, category in categories.items() if key != "0"]
    parents = {str(category.supercategory) for category in others}
    for key in sorted(categories, key=lambda key: (len(key), key)):
        category, name = categories[key], str(categories[key].name).strip()
        if key == "0" and (name in parents or re.fullmatch("_*background_*", name, re.IGNORECASE)):
            has_namesake = any(str(other.name).strip() == name for other in others)
            if has_namesake or name not in found.labels:
                found.ledger.close([name], "placeholder category", "id 0")
                continue
        found.class_ids.setdefault(name, category.id)
        if found.options.keypoints and len(category.keypoints or ()) > len(found.keypoint_names):
            found.keypoint_names = [str(name) for name in category.keypoints or ()]
