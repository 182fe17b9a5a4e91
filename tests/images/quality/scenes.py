"""Drawn stand-ins for photos, and what a DataModule flags in them."""

import numpy as np
from PIL import Image, ImageDraw

from tests.images.photos import put, short


def scene(seed, width=160, height=120):
    """Sharp, well-exposed shapes all over, which no other seed gives."""
    rng = np.random.default_rng(seed)
    image = Image.fromarray(rng.integers(20, 220, (6, 8, 3), np.uint8)).resize((width, height))
    draw = ImageDraw.Draw(image)
    for _ in range(width * height // 300):
        x, y, radius = rng.uniform(0, width), rng.uniform(0, height), rng.uniform(4, 14)
        colour = tuple(rng.integers(10, 230, 3).tolist())
        draw.ellipse((x - radius, y - radius, x + radius, y + radius), colour)
    return image


def changed(image, change):
    return Image.fromarray(change(np.asarray(image, float)).clip(0, 255).astype(np.uint8))


def on_background(image, colour="white", side=60):
    canvas = Image.new("RGB", (160, 160), colour)
    canvas.paste(image.resize((side, side)), ((160 - side) // 2,) * 2)
    return canvas


def folder_of(root, images):
    """Saves a dict by name, or a list in the classes "a" and "b"."""
    if not isinstance(images, dict):
        images = {f"{'ab'[n % 2]}/{n:03}.png": image for n, image in enumerate(images)}
    for name, image in images.items():
        put(root / name, image)
    return root


def flagged(dm, kind=None):
    issues = dm.report.flagged
    return {short(dm, issue.item) for issue in issues if kind in (None, issue.issue)}
