"""Drawn images whose colours show their classes, so that a batch can be checked by itself."""

import numpy as np
from PIL import Image, ImageDraw

from datamodules import SegmentationDataModule
from tests.images.photos import put

COLOURS = np.array([(20, 20, 220), (220, 20, 20), (20, 220, 20)], np.uint8)


def scene(seed, height=48, width=64):
    """A picture, and the class of each of its pixels: an oval of 1 and a box of 2, on 0."""
    rng, mask = np.random.default_rng(seed), Image.new("L", (width, height))
    pen, size = ImageDraw.Draw(mask), np.array([width, height] * 2)
    pen.ellipse((size * (rng.uniform(0, 0.1, 4) + np.array([0, 0, 0.45, 0.6]))).tolist(), 1)
    pen.rectangle((size * (rng.uniform(0, 0.1, 4) + np.array([0.55, 0.4, 0.9, 0.9]))).tolist(), 2)
    labels = np.array(mask)
    noise = rng.integers(0, 12, (height, width, 3), np.uint8)
    return Image.fromarray(COLOURS[labels] + noise), labels


def write(root, image="images/{}.png", mask="masks/{}.png", seeds=range(4), paint=None, **size):
    """Files are numbered from 0. `paint` turns a mask's classes into its picture."""
    for number, seed in enumerate(seeds):
        picture, labels = scene(seed, **size)
        put(root / image.format(number), picture)
        if mask:
            painted = paint(labels) if paint else labels
            is_array = isinstance(painted, np.ndarray)
            put(root / mask.format(number), Image.fromarray(painted) if is_array else painted)
    return root


def with_values(*values):
    return lambda labels: np.array(values, np.uint8)[labels]


def with_palette(labels, colours=((0, 0, 0), (128, 0, 0), (0, 128, 0))):
    picture = Image.fromarray(labels)
    picture.putpalette(np.resize(np.ravel(colours), 768).astype(np.uint8).tobytes())
    return picture


def plain(root, *arguments, **options):
    usual = {"image_size": (48, 64), "normalize": "raw", "crop": False, "flip": False}
    usual |= {"val_split": 0, "shuffle": False, "num_workers": 0}
    return SegmentationDataModule(root, *arguments, **usual | options)


def shown(x):
    """The class that each pixel's colour shows."""
    return np.array([1, 2, 0])[x.numpy().argmax(1)]


def agreement(data, split="train", labels=(0, 1, 2)):
    """The share of pixels in which the mask has `labels[c]` where the image shows class c."""
    batches = list(getattr(data, f"{split}_dataloader")())
    return np.concatenate([np.array(labels)[shown(x)] == y.numpy() for x, y in batches]).mean()


def issues(data, action):
    found = (issue for issue in data.report if issue.action == action)
    return {(issue.item.rpartition("/")[2], issue.issue): issue.reason for issue in found}


def run_lengths(pixels, order="F"):
    edges = np.flatnonzero(np.diff(pixels.ravel(order), prepend=False, append=False)) + 1
    edges[1::2] -= edges[::2]
    return " ".join(map(str, edges))
