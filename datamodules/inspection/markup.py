"""HTML in which all that is not marked as `Html` is text."""

import base64
import io
from collections.abc import Iterable
from html import escape
from typing import Any

import numpy as np

from datamodules.common.plain_text import printable

_VOID = ("img", "meta", "link")
_THUMBNAIL_SIDE = 224
_MOST_THUMBNAIL_BYTES = 11_000
_SHOWS_PIXELS_BELOW = 64


class Html(str):
    """Markup that this package wrote."""


def tag(element: str, /, *children: Any, **attributes: Any) -> Html:
    """`tag("p.note", "a < b")` gives `<p class="note">a &lt; b</p>`. None is left out."""
    name, *classes = element.split(".")
    attributes["class"] = " ".join(classes) or None
    written = (f' {key}="{_text(value)}"' for key, value in attributes.items() if value is not None)
    opening = f"<{name}{''.join(written)}>"
    return Html(opening if name in _VOID else f"{opening}{joined(children)}</{name}>")


def joined(children: Any) -> Html:
    if isinstance(children, Html):
        return children
    if isinstance(children, Iterable) and not isinstance(children, str):
        return Html("".join(map(joined, children)))
    return Html("" if children is None else _text(children))


def shortened(text: Any, most: int = 200) -> str:
    text = str(text)
    return text if len(text) <= most else f"{text[: most // 2]} […] {text[-(most // 2) :]}"


def number(value: float) -> str:
    value = float(value)
    return f"{value:,.0f}" if 999.5 <= abs(value) < 1e15 else f"{value:.3g}"


def thumbnail(pixels: np.ndarray) -> Html:
    """A picture of uint8 (height, width, channels), small enough for hundreds to fit on a page."""
    from PIL import Image

    image = Image.fromarray(pixels[..., :3] if pixels.shape[2] >= 3 else pixels[..., 0])
    is_tiny = max(image.size) <= _SHOWS_PIXELS_BELOW
    image.thumbnail((_THUMBNAIL_SIDE, _THUMBNAIL_SIDE))
    attempts = [("png", 0)] * is_tiny + [("jpeg", quality) for quality in (82, 60, 35, 12)]
    for kind, quality in attempts:
        image.save(encoded := io.BytesIO(), kind, quality=quality)
        if encoded.tell() <= _MOST_THUMBNAIL_BYTES:
            break
    source = f"data:image/{kind};base64,{base64.b64encode(encoded.getvalue()).decode()}"
    return tag("img.pixels" if is_tiny else "img", src=source, alt="")


def _text(value: Any) -> str:
    return escape(printable(value, keep="\n\t"))
