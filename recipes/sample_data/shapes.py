"""Draws shapes, and folders of them in uneven numbers with the faults of real folders."""

import math
import shutil
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFilter

TRAINING_COUNTS = {"circle": 600, "square": 240, "triangle": 120, "star": 60}
TEST_COUNT = 50
SIDE = 64
# The distance of each corner from the centre, going round.
OUTLINES = {
    "circle": [0.9] * 32,
    "square": [1.1] * 4,
    "triangle": [1.2] * 3,
    "star": [1.2, 0.5] * 5,
}


def draw_ground(rng: np.random.Generator, size: tuple[int, int]) -> Image.Image:
    """A dark, blotchy picture."""
    ground = Image.fromarray(rng.integers(0, 110, (4, 4, 3), np.uint8))
    return ground.resize(size, Image.Resampling.BICUBIC)


def place_outline(
    name: str, rng: np.random.Generator, half_side: float
) -> list[tuple[float, float]]:
    """The corners of a shape of any size and angle, near the middle of a square."""
    radii = np.array(OUTLINES[name]) * rng.uniform(0.5, 0.7) * half_side
    angles = rng.uniform(0, math.tau) + np.linspace(0, math.tau, len(radii), endpoint=False)
    x, y = rng.uniform(0.85, 1.15, 2) * half_side
    return list(zip(x + radii * np.cos(angles), y + radii * np.sin(angles), strict=True))


def draw_shape(
    name: str, rng: np.random.Generator, colour: tuple[int, int, int] | None = None
) -> Image.Image:
    """A light shape on a dark ground."""
    image = draw_ground(rng, (2 * SIDE, 2 * SIDE))
    corners = place_outline(name, rng, SIDE)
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


def draw_folder(root: Path) -> None:
    """Writes the folder of `datamodules demo`."""
    draw_classes(root, TRAINING_COUNTS, TEST_COUNT)
    _add_faults(root / "train", root / "test")


def _add_faults(train: Path, test: Path) -> None:
    whole = (train / "circle/000.jpg").read_bytes()
    (train / "circle/half_downloaded.jpg").write_bytes(whole[: len(whole) * 6 // 10])
    (train / "square/empty.jpg").touch()
    (train / "star/not_found.jpg").write_text("<!DOCTYPE html><title>404</title>")
    with Image.open(train / "square/001.jpg") as image:
        image.save(train / "square/001_exported.png")
    shutil.copy(train / "triangle/002.jpg", train / "star/misfiled.jpg")
    shutil.copy(test / "star/003.jpg", train / "star/also_in_test.jpg")
    edits = {
        "circle/004": ("smaller", lambda image: image.resize((56, 56))),
        "star/005": ("brighter", lambda image: image.point(lambda value: value + 15)),
    }
    for name, (suffix, edit) in edits.items():
        with Image.open(train / f"{name}.jpg") as image:
            edit(image).save(train / f"{name}_{suffix}.jpg")
    rng = np.random.default_rng(1)
    draw_shape("star", rng).filter(ImageFilter.GaussianBlur(5)).save(train / "star/shaken.jpg")
    draw_shape("square", rng).point(lambda value: value // 9).save(train / "square/at_night.jpg")
    (train / "circle/.DS_Store").touch()
    (train / "notes.txt").write_text("Shapes drawn by `datamodules demo`.\n")
