"""What `exclude=` takes: names, row numbers, and an issues.csv that somebody has edited."""

import os
import re
from numbers import Integral
from pathlib import Path
from typing import Any, get_args

from datamodules.common.names import column_key
from datamodules.common.plain_text import from_name_cell
from datamodules.errors import DataError, MissingFileError
from datamodules.preparing.report import Action
from datamodules.readers.delimited import open_delimited
from datamodules.sources.files import File, unless_unreadable

COLUMNS = ("item", "split", "issue", "action", "score", "reason", "twin", "rank", "threshold")
KEEP = "keep"
RELABELLED = "relabelled"

_NEW_LABEL = re.compile(r"\s*(?:re)?label\s*[=:]\s*(.*?)\s*", re.IGNORECASE | re.DOTALL)
_TABLES = (".csv", ".tsv", ".txt")
_WORKBOOKS = (".xlsx", ".xls", ".ods", ".numbers")
_MEANS_OUT = {*get_args(Action), "", "drop", "exclude", "remove", "delete"}


class Exclusions(set[str]):
    """The items to leave out.

    Attributes:
        kept: Items that a table marks "keep". `drop` spares them too.
        new_labels: The label that a table gives an item, as in "label=cat". It is kept too.
        tables: The files that were read.
        warnings: What the user should be warned of.
    """

    def __init__(self, *items: Any) -> None:
        super().__init__(*items)
        self.kept: set[str] = set()
        self.new_labels: dict[str, str] = {}
        self.tables: list[Path] = []
        self.warnings: list[str] = []

    @classmethod
    def of(cls, exclude: Any) -> "Exclusions":
        exclusions, named = cls(), set()
        given = exclude.tolist() if hasattr(exclude, "tolist") else exclude
        is_alone = isinstance(given, str | os.PathLike | int)
        for entry in [given] if is_alone else given or ():
            name = f"train/{entry}" if isinstance(entry, Integral) else str(entry)
            if is_alone and name.lower().endswith(_WORKBOOKS):
                raise DataError(f"exclude cannot read the workbook {name}. Save it as 'CSV UTF-8'.")
            # In a list, a table may also be an item: a stray file that the report named.
            if name.lower().endswith(_TABLES) and (is_alone or _lists_items(name)):
                exclusions._read(File.at(name))
            else:
                named.add(name)
        exclusions.kept -= named
        exclusions -= exclusions.kept  # An item with several issues needs only one "keep".
        exclusions |= named
        return exclusions

    def _read(self, path: File) -> None:
        if not path.is_file():
            raise MissingFileError(
                f"exclude names the table {path}, which is not there. `datamodules inspect` "
                "writes one."
            )
        table = open_delimited(path, COLUMNS)
        keys = [column_key(column) for column in table.columns]
        if keys.count("item") != 1 or keys.count("action") > 1:
            raise DataError(
                f"exclude needs one column named item, and at most one named action, but {path} "
                f"has {table.columns[:12]}. Keep the header that `datamodules inspect` wrote."
            )
        item_at, action_at = keys.index("item"), keys.index("action") if "action" in keys else None
        odd_actions = []
        for line, cells in table.rows():
            name = from_name_cell(cells[item_at])
            is_id = "issue" in keys and cells[keys.index("issue")] == "missing"  # In a label file.
            name = f"train/{int(name)}" if name.isdecimal() and not is_id else name
            action = "" if action_at is None else column_key(cells[action_at])
            if not name or action == "noted":
                continue
            if action_at is not None and (asked := _NEW_LABEL.fullmatch(cells[action_at])):
                if self.new_labels.setdefault(name, asked[1]) != asked[1]:
                    raise DataError(
                        f"{path}, line {line}: {name} is relabelled as {asked[1]!r}, but before "
                        f"as {self.new_labels[name]!r}. Give it one label."
                    )
                action = KEEP
            if action in (KEEP, "kept"):
                self.kept.add(name)
                continue
            self.add(name)
            if action not in _MEANS_OUT:
                odd_actions.append((line, action))
        self.tables.append(Path(path.identity))
        for line, action in odd_actions[:1]:
            self.warnings.append(
                f"{path}: {len(odd_actions):,} rows have an unknown action, such as {action!r} on "
                f"line {line}. They are left out; only {KEEP!r} keeps an item."
            )


def _lists_items(name: str) -> bool:
    path = File.at(name)
    with unless_unreadable(OSError):
        return "item" in map(column_key, open_delimited(path, COLUMNS).columns)
    return path.name == "issues.csv"  # So that reading it says what is wrong.
