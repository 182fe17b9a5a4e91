"""Draws masks and boxes over pictures."""

import colorsys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from datamodules.preparing.viewer import Overlay

if TYPE_CHECKING:
    from PIL import Image

_GOLDEN_TURN = 0.381966  # Hues that are this far apart stay distinct for any number of classes.
_TINT = 0.4
_STRIPE_PIXELS = 4
_MOST_BOXES, _MOST_NAMED_BOXES, _LONGEST_NAME = 300, 12, 16

Colour = tuple[int, int, int]


def class_colour(label: int) -> Colour:
    red, green, blue = colorsys.hsv_to_rgb((0.6 + label * _GOLDEN_TURN) % 1, 0.9, 1)
    return round(255 * red), round(255 * green), round(255 * blue)


def classes_in(overlay: Overlay, classes: Sequence[Any]) -> list[int]:
    """The labels that an overlay shows."""
    shown = [np.unique(some) for some in (overlay.mask, overlay.labels) if some is not None]
    return sorted({int(label) for some in shown for label in some if 0 <= label < len(classes)})


def draw(
    pixels: np.ndarray, overlay: Overlay, classes: Sequence[Any], longest_side: int
) -> np.ndarray:
    """uint8 (height, width, 3). It is resized first, so that lines and names stay sharp."""
    from PIL import Image, ImageDraw

    height, width = pixels.shape[:2]
    scale = longest_side / max(height, width)
    size = max(round(width * scale), 1), max(round(height * scale), 1)
    picture = Image.fromarray(pixels[..., :3] if pixels.shape[2] >= 3 else pixels[..., 0])
    picture = picture.convert("RGB").resize(size, Image.Resampling.BILINEAR)
    if overlay.mask is not None:
        mask = Image.fromarray(overlay.mask.astype(np.int32)).resize(size, Image.Resampling.NEAREST)
        picture = Image.fromarray(_tinted(np.array(picture), np.asarray(mask), len(classes)))
    if overlay.masks is not None and overlay.labels is not None:
        for own, label in zip(overlay.masks[:_MOST_BOXES], overlay.labels, strict=False):
            strength = Image.fromarray((own != 0) * np.uint8(255 * _TINT)).resize(size)
            picture.paste(class_colour(int(label)), mask=strength)
    if overlay.keypoints is not None:
        pen, points = ImageDraw.Draw(picture), overlay.keypoints.reshape(-1, 3)
        for x, y in (points[points[:, 2] > 0, :2] * scale).tolist():
            pen.ellipse((x - 2, y - 2, x + 2, y + 2), fill="white", outline="black")
    if overlay.boxes is not None:
        _outline(picture, np.asarray(overlay.boxes) * scale, overlay.labels, classes)
    return np.asarray(picture)


def _tinted(pixels: np.ndarray, mask: np.ndarray, num_classes: int) -> np.ndarray:
    """Each class gets a tint and a solid border. Ignored pixels get grey stripes."""
    is_class = (mask >= 0) & (mask < num_classes)
    labels, places = np.unique(mask, return_inverse=True)
    colours = np.array([class_colour(label) for label in labels.tolist()])[places]
    is_border = np.zeros(mask.shape, bool)
    for own, border in ((mask, is_border), (mask.T, is_border.T)):
        differs = own[1:] != own[:-1]
        border[1:] |= differs
        border[:-1] |= differs
    strength = (np.where(is_border, 1, _TINT) * is_class)[..., None]
    pixels = (pixels * (1 - strength) + colours * strength).astype(np.uint8)
    is_stripe = np.indices(mask.shape).sum(0) // _STRIPE_PIXELS % 2 == 0
    pixels[~is_class & is_stripe] = 128
    return pixels


def _outline(
    picture: "Image.Image", boxes: np.ndarray, labels: np.ndarray | None, classes: Sequence[Any]
) -> None:
    from PIL import ImageDraw

    pen = ImageDraw.Draw(picture)
    numbers = [-1] * len(boxes) if labels is None else np.asarray(labels).tolist()
    for box, label in zip(boxes[:_MOST_BOXES].tolist(), numbers, strict=False):
        left, top, right, bottom = box
        if not np.isfinite(box).all() or right < left or bottom < top:
            continue
        colour = class_colour(label)
        pen.rectangle(box, outline=colour, width=2)
        if len(boxes) <= _MOST_NAMED_BOXES and 0 <= label < len(classes):
            name, corner = str(classes[label])[:_LONGEST_NAME], (left + 2, top)
            pen.rectangle(pen.textbbox(corner, name), fill=colour)
            pen.text(corner, name, fill="black")
