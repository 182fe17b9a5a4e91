"""One sample as the templates draw it: a thumbnail, or an excerpt of text."""

import base64
import io
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from datamodules.inspection import overlays
from datamodules.preparing.viewer import Annotated, Runs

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
    from PIL import Image

    image = Image.fromarray(pixels[..., :3] if pixels.shape[2] >= 3 else pixels[..., 0])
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
    return thumbnail(overlays.draw(sample.image, sample.overlay, classes, _THUMBNAIL_SIDE))


def sample_figure(sample: Any, feature_names: Sequence[str]) -> Thumbnail | Excerpt:
    """Any sample: as a picture where it looks like one, else as numbers or text."""
    while isinstance(sample, tuple | dict) and sample:  # Its first part stands for it.
        sample = next(iter(sample.values() if isinstance(sample, dict) else sample))
    is_array = torch.is_tensor(sample) or hasattr(sample, "__array_interface__")
    if not is_array or (values := as_array(sample)).dtype.kind not in "biuf":
        text = shortened(sample, 300)
    elif (pictures := as_pictures(values[None])) is not None:
        return thumbnail(pictures[0])
    elif 0 < len(feature_names) <= _SHOWN_FEATURES:
        pairs = zip(feature_names, values, strict=False)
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
