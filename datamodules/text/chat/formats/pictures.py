"""Reads the pictures of a row: those in a column, and those that are parts of its messages."""

import base64
import io
import os
import re
from collections.abc import Mapping
from typing import Any

from datamodules.common.names import column_key
from datamodules.sources.hub import is_instance
from datamodules.text.chat.formats.chat import (
    PICTURE,
    BadChat,
    Chat,
    as_list,
    as_structure,
    is_empty,
    show_row,
)

PictureSource = str | bytes  # A path, or the content of a file.

PICTURE_COLUMNS = ("images", "image")
PICTURE_PARTS = ("image", "imageurl", "inputimage", "inlinedata")

_COLUMN = re.compile(r"(image|img|picture|photo|screenshot)s?(url|path|file|filename|bytes)?s?")
PICTURE_TAG = re.compile(r"<img>\s*([^<>\s][^<>\n]*)</img>")  # Qwen-VL writes paths into the text.
# A part that holds its picture has that picture's number between two reserved characters.
_PLACE = re.compile(f"<image>|{PICTURE}(?:(\\d+)\ufdd3)?")
_BASE64_KEYS = ("data", "base64", "bytes")
_HOLDING_KEYS = (
    *("bytes", "image", "image_url", "source", "url", "path", "value", "inline_data", "inlineData"),
)
PART_KEYS = frozenset(("type", *_BASE64_KEYS, *_HOLDING_KEYS))


class PictureReader:
    """Puts `PICTURE` into a chat's text wherever a picture stands.

    Args:
        needs_marks: Other rows mark their pictures' places, so a row without marks has lost them.

    Attributes:
        sources: The pictures of the row that is being read.
        saw_marks: Whether any row has marked the place of a picture from a column.
    """

    def __init__(self, needs_marks: bool = False) -> None:
        self._needs_marks = needs_marks
        self.sources: list[PictureSource] = []
        self._num_in_column = 0
        self.saw_marks = False

    def start_row(self, cells: dict[str, Any]) -> None:
        """Takes the column of pictures out of the row."""
        self.sources, self._num_in_column = [], 0
        columns = [name for name in cells if _COLUMN.fullmatch(column_key(name))]
        if not (columns := [name for name in columns if not is_empty(cells[name])]):
            return
        value = cells.pop(min(columns, key=len))  # "image" rather than "image_path".
        if isinstance(value, str) and value.lstrip().startswith("["):
            value = as_structure(value, "images")
        for item in as_list(value):
            if (source := _source_in(item)) is None:
                raise BadChat(f"{show_row(item)} is no path, data URL or picture")
            self.sources.append(source)
        self._num_in_column = len(self.sources)

    def place_of(self, part: Mapping[str, Any]) -> str:
        """What stands in the text for a part. One that holds no picture takes the column's next."""
        if (source := _source_in(part)) is None:
            return PICTURE
        if source not in self.sources:
            self.sources.append(source)
        return f"{PICTURE}{self.sources.index(source)}\ufdd3"

    def finish_row(self, chat: Chat) -> Chat:
        """The chat with its pictures in order. Unmarked ones open the first user turn."""
        order: list[int | None] = []

        def note(place: re.Match[str]) -> str:
            order.append(int(place[1]) if place[1] else None)
            return PICTURE

        messages = list(chat.messages)
        for at, message in enumerate(messages):
            text = message.get("content", "")
            if message["role"] == "user" and "</img>" in text:
                text = PICTURE_TAG.sub(lambda tag: self.place_of({"path": tag[1].strip()}), text)
            if message["role"] != "assistant" and _PLACE.search(text):
                messages[at] = message | {"content": _PLACE.sub(note, text)}
            elif PICTURE in text:
                raise BadChat("a reply has a picture, and only text can be learnt")
        marks = order.count(None)
        self.saw_marks |= marks > 0 and self._num_in_column > 0
        users = [at for at, message in enumerate(messages) if message["role"] == "user"]
        if self._num_in_column and users and not order and not self._needs_marks:
            first, marks = messages[users[0]], self._num_in_column
            messages[users[0]] = first | {"content": PICTURE * marks + first["content"]}
            order = [None] * marks
        unplaced = [n for n in range(self._num_in_column) if n not in order]
        if marks == self._num_in_column:
            unplaced = list(range(marks))
        if marks != len(unplaced) or any(n >= len(self.sources) for n in order if n):
            reason = f"it has {marks} marks for pictures, and {self._num_in_column} pictures"
            raise BadChat(reason, "unmatched pictures")
        pictures = tuple(self.sources[unplaced.pop(0) if n is None else n] for n in order)
        if not set(pictures).issuperset(self.sources):
            raise BadChat("a picture stands where the model would not see it", "unmatched pictures")
        return chat._replace(messages=messages, pictures=pictures)


def _source_in(value: Any) -> PictureSource | None:
    """The picture in a cell or a part, as OpenAI, Anthropic, Gemini or `datasets` write it."""
    if isinstance(value, Mapping):
        kind = value.get("mime_type") or value.get("mimeType") or value.get("media_type")
        if kind and not str(kind).startswith("image/"):
            raise BadChat(f"a message has a part of type {show_row(kind)}, which is no picture")
        for key in _BASE64_KEYS:
            if isinstance(value.get(key), str):
                return _from_base64(value[key])
        return next(filter(None, (_source_in(value.get(key)) for key in _HOLDING_KEYS)), None)
    if isinstance(value, str) and value.startswith("data:"):
        return _from_base64(value)
    if is_instance(value, "PIL.Image", "Image"):
        return _as_file(value)
    return value if isinstance(value, str | bytes) and value else None


def _from_base64(text: str) -> bytes:
    head, _, content = text.rpartition(",")
    if head.startswith(("data:audio", "data:video")):
        raise BadChat(f"it has {head[5:10]}, and only text and pictures can be trained on")
    try:
        return base64.b64decode(content)
    except ValueError:
        raise BadChat("a picture is not valid base64") from None


def _as_file(image: Any) -> bytes:
    """A Pillow image as a file that loses nothing."""
    file = io.BytesIO()
    try:
        if image.mode in ("1", "L", "LA", "P", "RGB", "RGBA"):
            image.save(file, "PNG", compress_level=1, exif=image.getexif())
        else:
            image.save(file, "TIFF")
    except (OSError, ValueError):  # It was opened from a damaged file.
        return b"damaged"
    return file.getvalue()


def as_plain_data(value: Any, is_in_row: bool = False) -> Any:
    """Rows in memory with their pictures as data URLs or text paths, since they travel as JSON."""
    if is_instance(value, "pandas", "DataFrame") and value.columns.is_unique:
        value = value.to_dict("records")
    if isinstance(value, dict) and not is_instance(value, "datasets", "DatasetDict"):
        return {key: as_plain_data(item, True) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [as_plain_data(item, is_in_row) for item in value]
    if is_instance(value, "PIL.Image", "Image"):
        value = _as_file(value)
    if is_in_row and isinstance(value, bytes):
        return f"data:image/*;base64,{base64.b64encode(value).decode()}"
    return os.fspath(value) if is_in_row and isinstance(value, os.PathLike) else value
