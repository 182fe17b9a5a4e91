"""Tiny made-up data sets, for trying things out without a download.

Each function writes the same data every time, and returns its path. If the path is already in use,
nothing is written, so your own files are safe.
"""

import csv
import datetime
import itertools
import json
import logging
import math
import os
import shutil
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

__all__ = [
    *("photos", "masks", "boxes", "captions", "picture_chats"),
    *("table", "series", "arrays", "chats", "preferences", "corpus"),
]

_CLASSES = ("circle", "square", "triangle")
_COLOURS = {
    "red": (230, 70, 60),
    "green": (80, 210, 100),
    "blue": (90, 150, 250),
    "yellow": (240, 220, 80),
}
_SCENE_COUNT = 40
_CELL = 48  # A scene is a grid of three by two cells, and each shape has a cell to itself.
_ANIMALS = ("fox", "heron", "badger", "goat", "mouse", "toad", "crow", "hare")
_DEEDS = ("walked to", "slept by", "ran past", "looked at", "waited near", "dreamt of")
_PLACES = ("river", "mill", "orchard", "bridge", "barn", "harbour", "hill", "market")
_TIMES = ("At dawn", "At noon", "Later", "That evening", "In the night", "The next day")
_SIDE = 64
# The distance of each corner from the centre, going round.
_OUTLINES = {
    "circle": [0.9] * 32,
    "square": [1.1] * 4,
    "triangle": [1.2] * 3,
    "star": [1.2, 0.5] * 5,
}
PathLike = str | os.PathLike[str]

_log = logging.getLogger(__name__)


def photos(path: PathLike = "photos") -> Path:
    """Writes class folders of circles, squares and triangles, under `train/` and `test/`.

    There are 90 training and 15 test photos. `train/` also has an empty file, a copy of one of its
    photos, and a copy of a test photo.
    """
    if _is_free(root := Path(path).expanduser()):
        draw_classes(root, {"circle": 40, "square": 30, "triangle": 20}, test_count=5)
        train = root / "train"
        (train / "square/empty.jpg").touch()
        shutil.copy(train / "circle/000.jpg", train / "circle/000_copy.jpg")
        shutil.copy(root / "test/triangle/000.jpg", train / "triangle/also_in_test.jpg")
    return root


def masks(path: PathLike = "masks") -> Path:
    """Writes 40 scenes to `images/`, their masks to `masks/`, and `class_names.txt`."""
    if _is_free(root := Path(path).expanduser()):
        (root / "masks").mkdir(parents=True)
        for image_file, objects in _write_scenes(root):
            mask = Image.new("L", (3 * _CELL, 2 * _CELL))
            for label, corners in objects:
                ImageDraw.Draw(mask).polygon(corners.ravel().tolist(), label)
            mask.save(root / "masks" / f"{image_file.stem}.png")
        (root / "class_names.txt").write_text("\n".join(["background", *_CLASSES]) + "\n")
    return root


def boxes(path: PathLike = "boxes") -> Path:
    """Writes 40 scenes to `images/`, and their boxes in COCO's format to `annotations.json`."""
    if _is_free(root := Path(path).expanduser()):
        images = []
        annotations: list[dict[str, Any]] = []
        for image_id, (image_file, objects) in enumerate(_write_scenes(root)):
            size = {"width": 3 * _CELL, "height": 2 * _CELL}
            images.append({"id": image_id, "file_name": image_file.name, **size})
            for label, corners in objects:
                box = np.concatenate([corners.min(0), np.ptp(corners, axis=0)]).round(1).tolist()
                owner = {"id": len(annotations) + 1, "image_id": image_id}
                annotations.append({**owner, "category_id": label, "bbox": box})
        categories = [{"id": label, "name": name} for label, name in enumerate(_CLASSES, 1)]
        coco = {"images": images, "annotations": annotations, "categories": categories}
        (root / "annotations.json").write_text(json.dumps(coco))
    return root


def captions(path: PathLike = "captioned") -> Path:
    """Writes 48 pictures, each with its caption in a `.txt` file of the same name."""
    if _is_free(root := Path(path).expanduser()):
        grounds = ("on a dark ground", "in the dark", "seen from above", "near the middle")
        for number, (image_file, subject) in enumerate(_write_coloured_shapes(root)):
            image_file.with_suffix(".txt").write_text(f"A {subject} {grounds[number // 12]}.\n")
    return root


def picture_chats(path: PathLike = "picture_chats") -> Path:
    """Writes 48 pictures to `images/`, and a chat about each to `chats.jsonl`."""
    if _is_free(root := Path(path).expanduser()):
        rows = [
            {**_chat("<image>What is this?", f"A {subject}."), "images": [f"images/{file.name}"]}
            for file, subject in _write_coloured_shapes(root / "images")
        ]
        _write_jsonl(root / "chats.jsonl", rows)
    return root


def _write_coloured_shapes(folder: Path) -> Iterator[tuple[Path, str]]:
    """Yields each picture's file and what it shows, such as "red circle"."""
    rng = np.random.default_rng(0)
    folder.mkdir(parents=True, exist_ok=True)
    for number, (colour, name) in enumerate(4 * list(itertools.product(_COLOURS, _CLASSES))):
        image_file = folder / f"{number:03}.jpg"
        draw_shape(name, rng, _COLOURS[colour]).save(image_file, quality=92)
        yield image_file, f"{colour} {name}"


def _write_scenes(root: Path) -> Iterator[tuple[Path, list[tuple[int, np.ndarray]]]]:
    """Yields each scene's file, and the label (from 1) and corners of its one to three shapes."""
    rng = np.random.default_rng(0)
    (root / "images").mkdir(parents=True)
    for number in range(_SCENE_COUNT):
        image = _draw_ground(rng, (3 * _CELL, 2 * _CELL))
        objects = []
        for cell in rng.choice(6, rng.integers(1, 4), replace=False):
            label = int(rng.integers(len(_CLASSES))) + 1
            outline = _place_outline(_CLASSES[label - 1], rng, _CELL / 2)
            corners = np.array(outline) + _CELL * np.array([cell % 3, cell // 3])
            colour = tuple(rng.integers(120, 230, 3).tolist())
            ImageDraw.Draw(image).polygon(corners.ravel().tolist(), colour)
            objects.append((label, corners))
        image_file = root / "images" / f"{number:03}.jpg"
        image.save(image_file, quality=92)
        yield image_file, objects


# Numbers, each with a pattern that a small model can learn.


def table(path: PathLike = "customers.csv") -> Path:
    """Writes 500 customers: `customer_id`, `age`, `monthly_spend`, `plan` and `churned`.

    `plan` is text, and `churned` is "yes" or "no". Ten of the ages are missing.
    """
    rng = np.random.default_rng(0)
    rows = []
    for number in range(500):
        age, spend = int(rng.integers(18, 80)), round(rng.uniform(5, 120), 2)
        plan = rng.choice(["basic", "plus", "family"])
        risk = spend / 30 - age / 15 + (plan == "basic") + rng.normal(0, 0.5)
        churned = "yes" if risk > 0 else "no"
        row = {"customer_id": 1000 + number, "age": "" if number % 50 == 49 else age}
        rows.append(row | {"monthly_spend": spend, "plan": plan, "churned": churned})
    return _write_csv(path, rows)


def series(path: PathLike = "sales.csv") -> Path:
    """Writes 365 days of three shops: `date`, `shop`, `temperature` and `sales`."""
    rng = np.random.default_rng(0)
    rows = []
    for shop, usual_sales in {"north": 100, "south": 140, "west": 80}.items():
        for day in range(365):
            date = datetime.date(2023, 1, 1) + datetime.timedelta(day)
            temperature = round(rng.normal(15, 4), 1)
            weekend_sales = 30 if date.weekday() >= 5 else 0
            sales = round(usual_sales + weekend_sales + temperature + rng.normal(0, 4), 2)
            rows.append({"date": date, "shop": shop, "temperature": temperature, "sales": sales})
    return _write_csv(path, rows)


def arrays(path: PathLike = "arrays") -> Path:
    """Writes `x.npy`, with 1,000 rows of 16 floats, and `y.npy`, with their three classes."""
    if _is_free(root := Path(path).expanduser()):
        rng = np.random.default_rng(0)
        y = rng.integers(3, size=1000)
        x = rng.normal(size=(3, 16))[y] + rng.normal(size=(1000, 16))
        root.mkdir(exist_ok=True)
        np.save(root / "x.npy", x.astype(np.float32))
        np.save(root / "y.npy", y)
    return root


# Texts.


def _chat(question: str, answer: str) -> dict[str, Any]:
    turns = {"user": question, "assistant": answer}
    return {"messages": [{"role": role, "content": text} for role, text in turns.items()]}


def chats(path: PathLike = "chats.jsonl") -> Path:
    """Writes 100 chats of a question and its answer, as `messages` in JSON Lines."""
    rows = [_chat(question, right) for question, right, _ in _sums()]
    return _write_jsonl(path, rows)


def preferences(path: PathLike = "pairs.jsonl") -> Path:
    """Writes 100 rows of `prompt`, `chosen` and `rejected`, in JSON Lines."""
    rows = [
        {"prompt": question, "chosen": right, "rejected": wrong}
        for question, right, wrong in _sums()
    ]
    return _write_jsonl(path, rows)


def corpus(path: PathLike = "corpus.jsonl") -> Path:
    """Writes 200 documents of a few sentences, as `text` in JSON Lines."""
    rng = np.random.default_rng(0)

    def sentence() -> str:
        time, animal, deed, place = map(rng.choice, (_TIMES, _ANIMALS, _DEEDS, _PLACES))
        return f"{time} the {animal} {deed} the {place}."

    rows = [{"text": " ".join(sentence() for _ in range(rng.integers(4, 12)))} for _ in range(200)]
    return _write_jsonl(path, rows)


def _sums() -> Iterator[tuple[str, str, str]]:
    """Yields a question, its right answer and a wrong one."""
    for a, b in itertools.product(range(12, 92, 8), range(3, 53, 5)):
        yield f"What is {a} plus {b}?", f"It is {a + b}.", f"It is {a + b + 1}."


# Drawing.


def _draw_ground(rng: np.random.Generator, size: tuple[int, int]) -> Image.Image:
    """A dark, blotchy picture."""
    ground = Image.fromarray(rng.integers(0, 110, (4, 4, 3), np.uint8))
    return ground.resize(size, Image.Resampling.BICUBIC)


def _place_outline(
    name: str, rng: np.random.Generator, half_side: float
) -> list[tuple[float, float]]:
    """The corners of a shape of any size and angle, near the middle of a square."""
    radii = np.array(_OUTLINES[name]) * rng.uniform(0.5, 0.7) * half_side
    angles = rng.uniform(0, math.tau) + np.linspace(0, math.tau, len(radii), endpoint=False)
    x, y = rng.uniform(0.85, 1.15, 2) * half_side
    return list(zip(x + radii * np.cos(angles), y + radii * np.sin(angles), strict=True))


def draw_shape(
    name: str, rng: np.random.Generator, colour: tuple[int, int, int] | None = None
) -> Image.Image:
    """A light shape on a dark ground."""
    image = _draw_ground(rng, (2 * _SIDE, 2 * _SIDE))
    corners = _place_outline(name, rng, _SIDE)
    ImageDraw.Draw(image).polygon(corners, colour or tuple(rng.integers(120, 230, 3).tolist()))
    return image.reduce(2)


def draw_classes(root: Path, training_counts: Mapping[str, int], test_count: int) -> None:
    """Writes train/ and test/ with a folder for each class."""
    rng = np.random.default_rng(0)
    for name, training_count in training_counts.items():
        for split, count in (("train", training_count), ("test", test_count)):
            folder = root / split / name
            folder.mkdir(parents=True)
            for number in range(count):
                draw_shape(name, rng).save(folder / f"{number:03}.jpg", quality=92)


# Writing.


def _is_free(path: Path) -> bool:
    """Whether nothing is there, or only an empty folder. If so, its parent is made."""
    if any(path.iterdir()) if path.is_dir() else os.path.lexists(path):
        _log.warning("%s already exists, so no sample data was written there.", path)
        return False
    path.parent.mkdir(parents=True, exist_ok=True)
    return True


def _write_jsonl(path: PathLike, rows: Iterable[dict[str, Any]]) -> Path:
    if _is_free(file := Path(path).expanduser()):
        file.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    return file


def _write_csv(path: PathLike, rows: Sequence[dict[str, Any]]) -> Path:
    if _is_free(file := Path(path).expanduser()):
        with file.open("w", encoding="utf-8", newline="") as stream:
            writer = csv.DictWriter(stream, list(rows[0]))
            writer.writeheader()
            writer.writerows(rows)
    return file
