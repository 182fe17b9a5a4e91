"""Pascal VOC: an XML file for each image."""

import os
from xml.etree import ElementTree

from datamodules.images.annotations.objects import CORNERS, ObjectRows, to_numbers, to_shape
from datamodules.images.annotations.shapes import BrokenAnnotation

_READ_TAGS = frozenset(("size", "object", "name", "bndbox"))
_ROTATION = "attributes/attribute[name='rotation']/value"  # As CVAT writes it.


class _WithoutDoctype(ElementTree.TreeBuilder):
    def doctype(self, *_: object) -> None:
        """Its entities could expand to gigabytes."""
        raise ValueError("it has a DOCTYPE, which VOC files do not")


def read_voc(content: bytes, image: int, found: ObjectRows) -> None:
    """VOC counts pixels from 1, with both corners inside the box."""
    found.unit, named = "object", found.images[image]
    try:
        parser = ElementTree.XMLParser(target=_WithoutDoctype())
        root = ElementTree.fromstring(content.lstrip(), parser)
        if root.tag != "annotation":
            raise ValueError(f"it starts with <{root.tag}>, and not with <annotation>")
    except (ElementTree.ParseError, ValueError, LookupError) as error:
        found.fail(image, f"line {getattr(error, 'position', (1,))[0]}: {error}")
        return
    named.shape = to_shape(root.findtext("size/height"), root.findtext("size/width"))
    tags = {child.tag for child in root}
    for place, element in enumerate(root.findall("object"), 1):
        tags.update(child.tag for child in element)
        with found.reading(image, place):
            name, box = (element.findtext("name") or "").strip(), element.find("bndbox")
            corners = [None if box is None else box.findtext(corner) for corner in CORNERS]
            if not name or None in corners:
                raise BrokenAnnotation("it needs a <name>, and a <bndbox> with four corners")
            turn = element.findtext(_ROTATION) if "attributes" in tags else None
            left, top, right, bottom, rotation = to_numbers([*corners, turn or 0])
            if found.options.box_format is None and left < right and top < bottom:
                left, top = left - 1, top - 1
            found.add_object(image, place, name, (left, top, right, bottom), rotation=rotation)
    found.note_unused(sorted(tags - _READ_TAGS), "tag", os.path.basename(named.file))
