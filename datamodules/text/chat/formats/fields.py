"""Accounts for every field of a row: it is used, named in the summary, or refused.

A reader copies a record, pops what it understands, and closes the rest. Rows are read in chunks,
on workers, so each chunk gives an account as JSON, and `check_fields` judges their sum.
"""

import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from xxhash import xxh3_64_hexdigest

from datamodules.common.plain_text import printable, some
from datamodules.errors import DataError
from datamodules.sources.ledger import Ledger
from datamodules.text.chat.formats.chat import BadChat, as_switch, is_empty, show_row
from datamodules.text.chat.formats.names import LONGEST_TAG, RowFormat, meaning_of
from datamodules.text.chat.formats.pictures import PictureReader

Account = dict[str, Any]

_MEDIA_FILE = re.compile(r"data:(image|audio|video)/|\S+\.(jpe?g|png|webp|wav|mp3|flac|mp4)$", re.I)
_NUMBER = re.compile(r"\s*([-+]?(\d+[.,]?\d*|\.\d+)(e[-+]?\d+)?|true|false)\s*", re.I | re.A)
_ONLY_TEXT = (
    "A reply may describe what the model never sees. Only text can be trained on and, if tokenizer "
    "is a vision-language processor, the pictures of one column named 'images' or 'image'."
)


class Reading:
    """The settings and the findings of one pass over rows.

    Args:
        row_format: The user's arguments.
        template_reads: Whether the template reads a key of a message, given the role and the key.
        trains_prompts: Whether prompts have loss too.
        takes_prompts: Whether a row may be a prompt with no reply, as in data to predict on.
        pictures: Reads pictures, if the model takes them.

    Attributes:
        item: The name of the row that is being read.
        columns_met: The fields of `columns` whose column some row had.
        values: By unused column, the hashes of up to two different values, each with its row.
    """

    def __init__(
        self,
        row_format: RowFormat | None = None,
        template_reads: Callable[[str, str], bool] = lambda role, key: False,
        trains_prompts: bool = False,
        takes_prompts: bool = False,
        pictures: PictureReader | None = None,
    ) -> None:
        self.format, self.template_reads = row_format or RowFormat(), template_reads
        self.trains_prompts, self.takes_prompts = trains_prompts, takes_prompts
        self.pictures, self.ledger, self.item = pictures, Ledger(self.format.ignore), "The row"
        self.columns_met: set[str] = set()
        self.values: dict[str, dict[str, str]] = {}

    def close(self, fields: Mapping[str, Any], sort: str) -> None:
        """Names the fields as unused, or refuses one that bears on what the model learns."""
        ledger = self.ledger
        for name, value in ledger.open(fields).items():
            if advice := _why_it_matters(name, value):
                ledger.close([name], sort, self.item, {name.lower(): advice})
            if name not in ledger.unused.get(sort, ()):
                ledger.close([name], sort, self.item)

    def ignores(self, kind: str) -> bool:
        """Whether `ignore` names this kind of part or item."""
        return not self.ledger.open({kind: None})

    def role(self, name: Any) -> str:
        """What a message's role stands for."""
        if not isinstance(name, str):
            raise BadChat("a message has no role")
        roles = self.format.roles
        key = name if name in roles else name.strip().lower()
        if key not in roles:
            raise self.error(
                f"a message with the unknown role {name[:60]!r}. Say what it means with "
                f"roles={{{name[:60]!r}: 'user'}}, or 'assistant', 'system' or 'tool'. "
                "None drops its chats."
            )
        if (role := roles[key]) is None:
            raise BadChat(f"roles leaves out chats with {name!r} messages", "unwanted role")
        return role

    def note_value(self, column: str, value: Any) -> None:
        """Remembers the value of an unused column, for `check_fields` to see whether it varies."""
        values = self.values.setdefault(column, {})
        if len(values) < 2:
            text = "" if is_empty(value) else repr(value)
            values.setdefault(xxh3_64_hexdigest(text.encode()), self.item)

    def error(self, what_it_has: str) -> DataError:
        return DataError(f"{printable(self.item)} has {what_it_has}")

    def account(self, origin_name: str) -> Account:
        """The cache knows a row by the end of its name, such as ":7", as a file may be renamed."""
        account = self.ledger.state()
        account |= {"columns_met": sorted(self.columns_met), "values": self.values}
        return _with_items(account, lambda item: item.removeprefix(origin_name))


def combined(named_accounts: Iterable[tuple[str, Account]]) -> Account:
    """One account of all, with each account's name put before its rows."""
    ledger, columns_met = Ledger(), set()
    values: dict[str, dict[str, str]] = {}
    for prefix, own in named_accounts:
        account = _with_items(own, prefix.__add__)
        ledger.merge(account)
        columns_met.update(account["columns_met"])
        for column, items in account["values"].items():
            known = values.setdefault(column, {})
            for digest, item in items.items():
                if len(known) < 2:
                    known.setdefault(digest, item)
    return ledger.state() | {"columns_met": sorted(columns_met), "values": values}


def check_fields(account: Account, row_format: RowFormat, ledger: Ledger) -> None:
    """Refuses what needs the user's decision, and tells the ledger the rest."""
    columns = row_format.columns
    if absent := [name for field, name in columns.items() if field not in account["columns_met"]]:
        others = account["unused"].get("column")
        hint = f" The unused columns are {some(others, 20)}." if others else ""
        raise DataError(f"columns names {absent}, which no row has. Check the spelling.{hint}")
    if varying := [name for name, values in account["values"].items() if len(values) > 1]:
        first, second = map(printable, account["values"][varying[0]].values())
        if row_format.names_replies:
            risk = "It may say which reply is better, or belong in the prompt. Use it with convert="
        else:
            risk = "The replies may depend on it. Put it into the chat with columns= or convert="
        raise DataError(
            f"{second} has the column {varying[0]!r:.100}, which differs from that of {first} and "
            f"would be left out. {risk}, or pass ignore={sorted(row_format.ignore) + varying[:30]}."
        )
    ledger.merge(account)


def _with_items(account: Account, change: Callable[[str], str]) -> Account:
    """The account with a change to the name of each row in it."""
    return account | {
        key: {
            group: {name: change(item) for name, item in items.items()}
            for group, items in account[key].items()
        }
        for key in ("unused", "values")
    }


def is_metadata(column: str, value: Any) -> bool:
    meaning = meaning_of(column)
    return meaning == "metadata" or (meaning == "tag" and len(str(value)) <= LONGEST_TAG)


def is_scalar(value: Any) -> bool:
    """Whether a cell is a number, a truth value or a date, also as a CSV file spells a number."""
    if type(value) is str:
        return len(value) <= LONGEST_TAG and _NUMBER.fullmatch(value) is not None
    return not isinstance(value, list | tuple | dict | bytes)


def _why_it_matters(name: str, value: Any) -> str | None:
    """The advice for a field that must not be left out unasked; None for any other field."""
    meaning = meaning_of(name)
    if meaning not in ("media", "earlier turns", "label", "mark", "mask"):
        return f"It holds {show_row(value)}. {_ONLY_TEXT}" if _is_media(value) else None
    if is_empty(value):
        return None
    if meaning == "media":
        return None if value is False or value == "[]" else _ONLY_TEXT
    if meaning == "earlier turns":
        return "The earlier turns are not in the row. Put them there, for example with convert=."
    if meaning == "label":
        is_harmless = str(value).lower() != "false"
    elif type(value) is str and as_switch(value) is None and value[0].isalpha():
        is_harmless = True  # Words are no mark, whatever their column is called.
    else:
        is_harmless = as_switch(value) is (meaning == "mark")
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
