"""Pictures of shapes, with classes, masks, boxes, captions or chats."""

import itertools
import json
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

from recipes.sample_data import shapes
from recipes.sample_data.texts import chat
from recipes.sample_data.writing import PathLike, write_jsonl, write_new

_CLASSES = ("circle", "square", "triangle")
_COLOURS = {
    "red": (230, 70, 60),
    "green": (80, 210, 100),
    "blue": (90, 150, 250),
    "yellow": (240, 220, 80),
}
_SCENE_COUNT = 40
_CELL = 48  # A scene is a grid of three by two cells, and each shape has a cell to itself.


def photos(path: PathLike = "photos") -> Path:
    """Writes class folders of circles, squares and triangles, under `train/` and `test/`.

    There are 90 training and 15 test photos. `train/` also has an empty file, a copy of one of its
    photos, and a copy of a test photo.
    """

    def write(root: Path) -> None:
        shapes.draw_classes(root, {"circle": 40, "square": 30, "triangle": 20}, test_count=5)
        train = root / "train"
        (train / "square/empty.jpg").touch()
        shutil.copy(train / "circle/000.jpg", train / "circle/000_copy.jpg")
        shutil.copy(root / "test/triangle/000.jpg", train / "triangle/also_in_test.jpg")

    return write_new(path, write)


def masks(path: PathLike = "masks") -> Path:
    """Writes 40 scenes to `images/`, their masks to `masks/`, and `class_names.txt`."""

    def write(root: Path) -> None:
        (root / "masks").mkdir(parents=True)
        for image_file, objects in _write_scenes(root):
            mask = Image.new("L", (3 * _CELL, 2 * _CELL))
            for label, corners in objects:
                ImageDraw.Draw(mask).polygon(corners.ravel().tolist(), label)
            mask.save(root / "masks" / f"{image_file.stem}.png")
        (root / "class_names.txt").write_text("\n".join(["background", *_CLASSES]) + "\n")

    return write_new(path, write)


def boxes(path: PathLike = "boxes") -> Path:
    """Writes 40 scenes to `images/`, and their boxes in COCO's format to `annotations.json`."""

    def write(root: Path) -> None:
        images = []
        annotations: list[dict[str, Any]] = []
        for image_id, (image_file, objects) in enumerate(_write_scenes(root)):
            size = {"width": 3 * _CELL, "height": 2 * _CELL}
            images.append({"id": image_id, "file_name": image_file.name, **size})
            for label, corners in objects:
                box = np.concatenate([corners.min(0), np.ptp(corners, axis=0)]).round(1).tolist()
                annotations.append(
                    {
                        "id": len(annotations) + 1,
                        "image_id": image_id,
                        "category_id": label,
                        "bbox": box,
                    }
                )
        categories = [{"id": label, "name": name} for label, name in enumerate(_CLASSES, 1)]
        coco = {"images": images, "annotations": annotations, "categories": categories}
        (root / "annotations.json").write_text(json.dumps(coco))

    return write_new(path, write)


def captions(path: PathLike = "captioned") -> Path:
    """Writes 48 pictures, each with its caption in a `.txt` file of the same name."""

    def write(root: Path) -> None:
        grounds = ("on a dark ground", "in the dark", "seen from above", "near the middle")
        for number, (image_file, subject) in enumerate(_write_coloured_shapes(root)):
            image_file.with_suffix(".txt").write_text(f"A {subject} {grounds[number // 12]}.\n")

    return write_new(path, write)


def picture_chats(path: PathLike = "picture_chats") -> Path:
    """Writes 48 pictures to `images/`, and a chat about each to `chats.jsonl`."""

    def write(root: Path) -> None:
        rows = [
            {**chat("<image>What is this?", f"A {subject}."), "images": [f"images/{file.name}"]}
            for file, subject in _write_coloured_shapes(root / "images")
        ]
        write_jsonl(root / "chats.jsonl", rows)

    return write_new(path, write)


def _write_coloured_shapes(folder: Path) -> Iterator[tuple[Path, str]]:
    """Yields each picture's file and what it shows, such as "red circle"."""
    rng = np.random.default_rng(0)
    folder.mkdir(parents=True)
    for number, (colour, name) in enumerate(4 * list(itertools.product(_COLOURS, _CLASSES))):
        image_file = folder / f"{number:03}.jpg"
        shapes.draw_shape(name, rng, _COLOURS[colour]).save(image_file, quality=92)
        yield image_file, f"{colour} {name}"


def _write_scenes(root: Path) -> Iterator[tuple[Path, list[tuple[int, np.ndarray]]]]:
    """Yields each scene's file, and the label (from 1) and corners of its one to three shapes."""
    rng = np.random.default_rng(0)
    (root / "images").mkdir(parents=True)
    for number in range(_SCENE_COUNT):
        image = shapes.draw_ground(rng, (3 * _CELL, 2 * _CELL))
        objects = []
        for cell in rng.choice(6, rng.integers(1, 4), replace=False):
            label = int(rng.integers(len(_CLASSES))) + 1
            outline = shapes.place_outline(_CLASSES[label - 1], rng, _CELL / 2)
            corners = np.array(outline) + _CELL * np.array([cell % 3, cell // 3])
            colour = tuple(rng.integers(120, 230, 3).tolist())
            ImageDraw.Draw(image).polygon(corners.ravel().tolist(), colour)
            objects.append((label, corners))
        image_file = root / "images" / f"{number:03}.jpg"
        image.save(image_file, quality=92)
        yield image_file, objects
