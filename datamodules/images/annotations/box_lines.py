"""Keras YOLO's text file: a line for each image, as in "a.jpg 10,20,110,220,3 5,5,40,40,0"."""

from collections.abc import Mapping

from datamodules.images.annotations.collector import Collector, NamedImage, to_numbers
from datamodules.images.annotations.text_files import read_shared_text
from datamodules.images.annotations.yolo import class_name, declare_classes


def read_box_lines(
    paths: list[str], splits: Mapping[str, str], names: dict[int, str], found: Collector
) -> None:
    """Adds the files, which are the first of the annotation files. `names` are the classes'."""
    found.is_relative = False
    for number, path in enumerate(paths):
        for place, line in enumerate(read_shared_text(path).splitlines(), 1):
            words = line.split()
            boxes: list[str] = []
            while len(words) > 1 and "," in words[-1] and words[-1][-1] in "0123456789,":
                boxes.insert(0, words.pop())
            if words:
                image = found.add_image(NamedImage((" ".join(words),), number, splits.get(path)))
                with found.reading(image, place):
                    for box in boxes:
                        *corners, label = to_numbers(box.split(","))
                        found.add_object(image, place, class_name(label, names), corners)
    declare_classes(names, found)
