"""Keras YOLO's text file: a line for each image, as in "a.jpg 10,20,110,220,3 5,5,40,40,0"."""

from datamodules.images.annotations.rows import NamedImage, ObjectRows, to_numbers
from datamodules.images.annotations.yolo import Description
from datamodules.images.samples.split_lists import read_lines
from datamodules.sources.files import File


def read_keras(description: Description, file: File, found: ObjectRows) -> None:
    found.unit = "entry"
    for place, words in enumerate(map(str.split, read_lines(file)), 1):
        boxes = []
        while len(words) > 1 and "," in words[-1] and words[-1][-1] in "0123456789,":
            boxes.append(words.pop())
        image = found.add_image(NamedImage(file.path, " ".join(words)))
        with found.reading(image, place):
            for box in reversed(boxes):
                *corners, label = to_numbers(box.split(","))
                found.add_object(image, place, description.class_name(label), corners)
