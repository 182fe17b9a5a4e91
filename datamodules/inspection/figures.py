"""One sample as the templates draw it: a thumbnail with its masks and boxes, or some text."""

import base64
import colorsys
import io
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image, ImageDraw

from datamodules.preparing.viewer import Annotated, Overlay, Runs, Viewer

_THUMBNAIL_SIDE = 224
_MOST_THUMBNAIL_BYTES = 11_000
_SHOWS_PIXELS_BELOW = 64
_SMALLEST_PICTURE = 6
_SHOWN_VALUES, _SHOWN_FEATURES = 24, 9
_LONGEST_RUN, _LONGEST_LONE_RUN, _SHOWN_RUNS = 360, 900, 12
_FAULTS = {
    "broken encoding": re.compile(
        "(?:[\xc2-\xf4][\x80-\xbf\u0152-\u02dc\u2013-\u2122]{1,3}|\ufffd)+"
    ),
    "control characters": re.compile("[\x00-\x08\x0b\x0e-\x1f\x7f-\x9f]+"),
}
_GOLDEN_TURN = 0.381966  # Hues that are this far apart stay distinct for any number of classes.
_TINT = 0.4
_STRIPE_PIXELS = 4
_MOST_BOXES, _MOST_NAMED_BOXES, _LONGEST_NAME = 300, 12, 16

Colour = tuple[int, int, int]


class Thumbnail(NamedTuple):
    source: str
    is_tiny: bool


class Run(NamedTuple):
    """A stretch of text. Every second piece of it is a fault."""

    pieces: list[str]
    is_marked: bool = False


class Excerpt(NamedTuple):
    runs: list[Run]


class Captioned(NamedTuple):
    figure: Thumbnail | Excerpt
    caption: str
    pictures: Sequence[Thumbnail] = ()  # Those in a text.


def shortened(text: Any, most: int = 200) -> str:
    text = str(text)
    return text if len(text) <= most else f"{text[: most // 2]} […] {text[-(most // 2) :]}"


def number(value: float) -> str:
    value = float(value)
    return f"{value:,.0f}" if 999.5 <= abs(value) < 1e15 else f"{value:.3g}"


def numbers(values: np.ndarray, most: int, separator: str) -> str:
    """The first few values."""
    shown = separator.join(map(number, values.reshape(-1)[:most]))
    return f"{shown} …" if values.size > most else shown


def thumbnail(pixels: np.ndarray) -> Thumbnail:
    """A picture of uint8 (height, width, channels), small enough for hundreds to fit on a page."""
    image = _as_image(pixels)
    is_tiny = max(image.size) <= _SHOWS_PIXELS_BELOW
    image.thumbnail((_THUMBNAIL_SIDE, _THUMBNAIL_SIDE))
    attempts = [("jpeg", quality) for quality in (82, 60, 35, 12)]
    for kind, quality in [("png", 0), *attempts] if is_tiny else attempts:
        image.save(encoded := io.BytesIO(), kind, quality=quality)
        if encoded.tell() <= _MOST_THUMBNAIL_BYTES:
            break
    content = base64.b64encode(encoded.getvalue()).decode()
    return Thumbnail(f"data:image/{kind};base64,{content}", is_tiny)


def annotated_thumbnail(sample: Annotated, classes: Sequence[Any]) -> Thumbnail:
    return thumbnail(draw(sample.image, sample.overlay, classes, _THUMBNAIL_SIDE))


def sample_figure(sample: Any, viewer: Viewer) -> Thumbnail | Excerpt:
    """Any sample: as a picture where it looks like one, else as numbers or text."""
    if isinstance(sample, Annotated):
        return annotated_thumbnail(sample, viewer.classes)
    while isinstance(sample, tuple | dict) and sample:  # Its first part stands for it.
        sample = next(iter(sample.values() if isinstance(sample, dict) else sample))
    is_array = torch.is_tensor(sample) or hasattr(sample, "__array_interface__")
    if not is_array or (values := as_array(sample)).dtype.kind not in "biuf":
        text = shortened(sample, 300)
    elif (pictures := as_pictures(values[None])) is not None:
        return thumbnail(pictures[0])
    elif 0 < len(viewer.feature_names) <= _SHOWN_FEATURES:
        pairs = zip(viewer.feature_names, values, strict=False)
        text = "\n".join(f"{shortened(name, 30)} {number(value)}" for name, value in pairs)
    else:
        text = numbers(values, _SHOWN_VALUES, "  ")
    return Excerpt([Run([text])])


def excerpt(runs: Runs, marks_loss: bool, issue: str = "") -> Excerpt:
    """The start of a text or, if the issue can be pointed at, the part where it first shows."""
    fault = _FAULTS.get(issue)
    first = next((at for at, (text, _) in enumerate(runs) if fault and fault.search(text)), 0)
    most = _LONGEST_RUN if len(runs) > 1 else _LONGEST_LONE_RUN
    shown = [Run(["… "])] if first else []
    for text, has_loss in runs[first : first + _SHOWN_RUNS]:
        shown.append(Run(_around(fault, text, most), has_loss and marks_loss))
    if len(runs) > first + _SHOWN_RUNS:
        shown.append(Run([" …"]))
    return Excerpt(shown)


def _around(fault: re.Pattern[str] | None, text: str, most: int) -> list[str]:
    if fault is None or not (found := fault.search(text)):
        return [shortened(text, most)]
    start = max(found.start() - most // 4, 0)
    before = "… " if start else ""
    after = " …" if len(text) > start + most else ""
    return re.split(f"({fault.pattern})", before + text[start : start + most] + after)


def as_array(values: Any) -> np.ndarray:
    if torch.is_tensor(values):
        values = values.detach().cpu().to_dense()
        values = (values.float() if values.is_floating_point() else values).numpy()
    return np.abs(values) if np.iscomplexobj(values) else np.asarray(values)


def as_pictures(values: np.ndarray) -> np.ndarray | None:
    """Rows of (height, width) with 1, 3 or 4 channels at either end or none, scaled to be seen."""
    if values.ndim == 3:
        values = values[..., None]
    elif values.ndim == 4 and values.shape[1] in (1, 3, 4) and values.shape[3] > 4:
        values = np.moveaxis(values, 1, -1)
    if values.ndim != 4 or values.shape[3] > 4:
        return None
    if min(values.shape[1:3]) < _SMALLEST_PICTURE and values.shape[3] != 3:
        return None
    if values.dtype == np.uint8:
        return values
    finite = values[np.isfinite(values)].astype(np.float64)
    low, high = (finite.min(), finite.max()) if len(finite) else (0, 1)
    return to_bytes((values - low) / (high - low or 1))


def to_bytes(unit: np.ndarray) -> np.ndarray:
    return (np.nan_to_num(unit).clip(0, 1) * 255).round().astype(np.uint8)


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
    height, width = pixels.shape[:2]
    scale = longest_side / max(height, width)
    size = max(round(width * scale), 1), max(round(height * scale), 1)
    picture = _as_image(pixels).convert("RGB").resize(size, Image.Resampling.BILINEAR)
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


def _as_image(pixels: np.ndarray) -> Image.Image:
    return Image.fromarray(pixels[..., :3] if pixels.shape[2] >= 3 else pixels[..., 0])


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
    picture: Image.Image, boxes: np.ndarray, labels: np.ndarray | None, classes: Sequence[Any]
) -> None:
    pen = ImageDraw.Draw(picture)
    box_labels = [-1] * len(boxes) if labels is None else np.asarray(labels).tolist()
    for box, label in zip(boxes[:_MOST_BOXES].tolist(), box_labels, strict=False):
        left, top, right, bottom = box
        if not np.isfinite(box).all() or right < left or bottom < top:
            continue
        colour = class_colour(label)
        pen.rectangle(box, outline=colour, width=2)
        if len(boxes) <= _MOST_NAMED_BOXES and 0 <= label < len(classes):
            name, corner = str(classes[label])[:_LONGEST_NAME], (left + 2, top)
            pen.rectangle(pen.textbbox(corner, name), fill=colour)
            pen.text(corner, name, fill="black")
