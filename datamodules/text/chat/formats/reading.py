"""What the readers of rows, messages and parts share: settings, and the account of fields.

Each reader opens a record, pops what it understands, and closes the rest. Closing names the rest
as unused, or refuses a field whose absence would change what the model learns.
"""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

from datamodules.common.names import column_key, split_named
from datamodules.errors import DataError
from datamodules.sources.ledger import Ledger
from datamodules.text.chat.formats.pictures import PictureReader
from datamodules.text.chat.formats.values import as_switch, is_empty, show_row

# With 0 or false, these say "do not train on this". They are the marks of OpenAI, slime,
# LLaMA-Factory, ms-swift, verl and axolotl.
LOSS_MARKS = (
    "weight",
    "loss",
    "step_loss_mask",
    "loss_weight",
    "loss_scale",
    "loss_mask",
    "sample_weight",
    "train",
    "training",
    "trainable",
)
# The names below are matched as `column_key` spells them.
_MARK = re.compile("|".join(map(column_key, LOSS_MARKS)) + "|(use|is|should)(for)?train(ing)?")
_OTHER_MASK = re.compile(
    r"(do)?no?t?(train|loss)|skip(train(ing)?|loss)?|exclude[d]?|ignored?|(is)?mask(ed|s)?"
    r"|train(ing)?details?|(loss|turn|message)(weights|masks)|weights|(assistant|completion)masks?"
)
_MEDIA = re.compile(
    r"(input|output)?(image|img|picture|photo|screenshot|audio|video|attachment|pixelvalue)s?"
    r"(url|uri|path|file|filename|name|base64|b64|bytes|data|list)?s?\d*"
)
_MEDIA_FILE = re.compile(r"data:(image|audio|video)/|\S+\.(jpe?g|png|webp|wav|mp3|flac|mp4)$", re.I)
_LONGEST_SPLIT_NAME = 24
_ONLY_TEXT = (
    "A reply may describe what the model never sees. Only text can be trained on and, if tokenizer "
    "is a vision-language processor, the pictures of one column named 'images' or 'image'."
)


@dataclass
class Reading:
    """The state of one pass over rows.

    Attributes:
        roles: What each role means; None drops the chats that have it.
        ledger: Takes the guesses and the unused fields.
        template_reads: Whether the template reads a key of a message, given the role and the key.
        trains_prompts: Whether prompts have loss too.
        takes_prompts: Whether a row may be a prompt with no reply, as in data to predict on.
        pictures: Reads pictures, if the model takes them.
        item: The name of the row that is being read.
        split_cells: By unused column, each split that a cell of it named, and the first such row.
    """

    roles: Mapping[str, str | None]
    ledger: Ledger = field(default_factory=Ledger)
    template_reads: Callable[[str, str], bool] = lambda role, key: False
    trains_prompts: bool = False
    takes_prompts: bool = False
    pictures: PictureReader | None = None
    item: str = "The row"
    split_cells: dict[str, dict[str, str]] = field(default_factory=dict)
    _guesses: set[tuple[str, str]] = field(default_factory=set)

    def open(self, record: Mapping[str, Any]) -> dict[str, Any]:
        """A copy without the nulls with which Arrow fills records.

        Ignored names stay until `close`, since `ignore=["id"]` is not meant for a tool call's id.
        """
        return {name: value for name, value in record.items() if value is not None}

    def close(self, fields: Mapping[str, Any], sort: str) -> None:
        for name, value in self.ledger.open(fields).items():
            advice = _why_it_matters(str(name), value)
            self.ledger.close([name], sort, self.item, {name.lower(): advice} if advice else None)

    def close_row(self, columns: Mapping[str, Any]) -> None:
        """Closes a row's unused columns, and notes the splits that their cells name."""
        for column, value in columns.items():
            split = None
            if column.startswith("is_") and as_switch(value):
                split = split_named(column.removeprefix("is_"))
            elif type(value) is str and len(value) <= _LONGEST_SPLIT_NAME:
                split = split_named(value)
            if split:
                self.split_cells.setdefault(column, {}).setdefault(split, self.item)
        self.close(columns, "column")

    def guess(self, what: str, taken: str, argument: str) -> None:
        if (what, taken) not in self._guesses:
            self._guesses.add((what, taken))
            self.ledger.note_choice(what, taken, argument)

    def guess_column(self, field: str, column: str) -> None:
        if (field, column) not in self._guesses:
            self._guesses.add((field, column))
            self.ledger.note_choice(f"the {field}", repr(column), f"columns={{{field!r}: ...}}")

    def error(self, what_it_has: str) -> DataError:
        return DataError(f"{self.item} has {what_it_has}")


def _why_it_matters(name: str, value: Any) -> str | None:
    """The advice for a field that must not be left out unasked; None for any other field."""
    role = _role_of_name(name)
    if role is None:
        return f"It holds {show_row(value)}. {_ONLY_TEXT}" if _is_media(value) else None
    if is_empty(value):
        return None
    if role == "media":
        return None if value is False or value == "[]" else _ONLY_TEXT
    if role == "earlier turns":
        return "The earlier turns are not in the row. Put them there, for example with convert=."
    if role == "label":
        is_harmless = str(value).lower() != "false"
    elif type(value) is str and as_switch(value) is None and value[0].isalpha():
        is_harmless = True  # Words are no mark, whatever their column is called.
    else:
        is_harmless = as_switch(value) is (role == "mark")
    if is_harmless:
        return None
    return (
        f"It is {show_row(value)}, and may say what to train on. Only whole replies can be marked: "
        'give such a message "weight": 0 or 1, for example with convert=.'
    )


def _is_media(value: Any) -> bool:
    """Whether a value names or holds a picture, a sound or a film, or is a list of those."""
    if type(value) is list:
        value = value[0] if value else None
    if type(value) is str:
        return _MEDIA_FILE.match(value[:500]) is not None
    if type(value) is dict:  # As `datasets` saves them.
        return value.keys() == {"bytes", "path"} or "sampling_rate" in value
    return type(value).__module__.partition(".")[0] in ("PIL", "torchcodec")


@lru_cache(maxsize=4096)
def _role_of_name(name: str) -> str | None:
    key = column_key(name)
    if _MEDIA.fullmatch(key):
        return "media"
    if _MARK.fullmatch(key):
        return "mark"
    if key in ("label", "ktotag"):
        return "label"
    if _OTHER_MASK.fullmatch(key):
        return "mask"
    return "earlier turns" if key in ("previousresponseid", "cachedcontent") else None
