"""Pascal VOC: an XML file for each image."""

import os
from collections.abc import Callable, Sequence
from xml.etree import ElementTree

from datamodules.images.annotations.collector import (
    BrokenAnnotation,
    Collector,
    NamedImage,
    to_numbers,
    to_shape,
)
from datamodules.images.annotations.text_files import read_all

_CORNERS = ("xmin", "ymin", "xmax", "ymax")
_READ_TAGS = frozenset(("filename", "size", "object", "name", "bndbox"))

# Its image, its place in the file, its class, and its corners.
_Object = tuple[int, int, str, list[float]]


def read_voc(paths: Sequence[str], found: Collector) -> None:
    """Adds the XML files, which are the first of the annotation files."""
    found.place_word, found.is_relative = "object", False
    objects: list[_Object] = []
    for number, (path, read) in enumerate(zip(paths, read_all(paths), strict=True)):
        objects += _read_file(path, read, number, found)
    # VOC counts pixels from 1, with both corners inside the box. Many tools count from 0.
    counts_from_one = all(min(box[:2]) >= 1 for *_, box in objects)
    for image, place, name, (left, top, right, bottom) in objects:
        if counts_from_one and left < right and top < bottom:
            left, top = left - 1, top - 1
        with found.reading(image, place):
            found.add_object(image, place, name, (left, top, right, bottom))


def _read_file(
    path: str, read: Callable[[], bytes], number: int, found: Collector
) -> list[_Object]:
    stem = os.path.basename(path)[: -len(".xml")]
    try:
        root = ElementTree.fromstring(read().lstrip())
    except (ElementTree.ParseError, ValueError, LookupError) as error:
        line = getattr(error, "position", (1,))[0]
        found.add_image(NamedImage((stem,), number, problem=f"line {line}: {error}"))
        return []
    # Files are often renamed in pairs, which leaves the name inside out of date.
    names = (stem, (root.findtext("filename") or stem).strip())
    shape = to_shape(root.findtext("size/height"), root.findtext("size/width"))
    image = found.add_image(NamedImage(names, number, shape=shape))
    if root.tag != "annotation":
        found.fail(image, f"line 1: it starts with <{root.tag}>, and not with <annotation>")
    objects = []
    tags = {child.tag for child in root}
    for place, element in enumerate(root.findall("object"), 1):
        tags.update(child.tag for child in element)
        with found.reading(image, place):
            name = (element.findtext("name") or "").strip()
            corners = [element.findtext(f"bndbox/{corner}") for corner in _CORNERS]
            if not name or None in corners:
                raise BrokenAnnotation("it needs a <name>, and a <bndbox> with four corners")
            objects.append((image, place, name, to_numbers(corners)))
    unused = found.ledger.open(dict.fromkeys(sorted(tags - _READ_TAGS)))
    found.ledger.close(unused, "tag", os.path.basename(path))
    return objects
