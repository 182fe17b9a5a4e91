"""What the reader noted of an origin's rows, on its way from workers, through the cache, to users.

The cache knows a row only by the end of its name, such as ":7", since its file may be renamed.
"""

from collections.abc import Iterable, Mapping
from typing import Any

from datamodules.common.names import column_key
from datamodules.errors import DataError
from datamodules.readers.origins import Origin
from datamodules.sources.ledger import Ledger
from datamodules.text.chat.formats.columns import SHAPES
from datamodules.text.chat.formats.shapes import ChatReader
from datamodules.text.chat.store import ChatStore

Account = dict[str, Any]

_SPLIT_COLUMNS = ("split", "splitname", "datasplit", "datasetsplit", "partition", "subset", "set")


def account_of(reader: ChatReader, origin_name: str) -> Account:
    account = reader.reading.ledger.state()
    account |= {
        "columns_met": sorted(reader.columns_met),
        "split_cells": reader.reading.split_cells,
    }
    for key in ("unused", "split_cells"):
        account[key] = {
            group: {name: item.removeprefix(origin_name) for name, item in items.items()}
            for group, items in account[key].items()
        }
    return account


def combined(named_accounts: Iterable[tuple[str, Account]]) -> Account:
    """One account of all, with each account's name put before its rows."""
    ledger, columns_met = Ledger(), set()
    split_cells: dict[str, dict[str, str]] = {}
    for prefix, account in named_accounts:
        unused = {
            sort: {name: prefix + item for name, item in items.items()}
            for sort, items in account["unused"].items()
        }
        ledger.merge(account | {"unused": unused})
        columns_met.update(account["columns_met"])
        for column, items in account["split_cells"].items():
            for split, item in items.items():
                split_cells.setdefault(column, {}).setdefault(split, prefix + item)
    return ledger.state() | {"columns_met": sorted(columns_met), "split_cells": split_cells}


def account_for_fields(
    stores: Mapping[str, ChatStore],
    origins: Mapping[str, list[Origin]],
    columns: Mapping[str, str],
    ledger: Ledger,
) -> None:
    """Tells the ledger what was noted of all rows, and refuses what needs the user's decision."""
    accounts = {
        split: combined(
            zip((o.name for o in origins[split]), store.details["accounts"], strict=True)
        )
        for split, store in stores.items()
    }
    of_all = combined(("", account) for account in accounts.values())
    _refuse_absent_columns(of_all, columns)
    refuse_held_out_rows(accounts["train"]["split_cells"])
    ledger.merge(of_all)


def _refuse_absent_columns(account: Account, columns: Mapping[str, str]) -> None:
    """A mistyped name must not let a usual column stand in."""
    if absent := [name for field, name in columns.items() if field not in account["columns_met"]]:
        others = list(account["unused"].get("column", ()))
        hint = f" The columns that are not used are {others[:20]}." if others else ""
        raise DataError(
            f"columns names {absent}, which no row has. Check the spelling.{hint} {SHAPES}"
        )


def refuse_held_out_rows(split_cells: Mapping[str, Mapping[str, str]]) -> None:
    """A column of the training data must not say that some rows belong to another split."""
    for column, items in split_cells.items():
        is_split_column = column_key(column) in _SPLIT_COLUMNS or column.startswith("is_")
        for split in ("test", "val"):
            if split in items and (is_split_column or "train" in items):
                raise DataError(
                    f"{items[split]} would be trained on, but its column {column!r} puts it in the "
                    f"{split} split. Give each split's rows by themselves, as data, val= and "
                    f"test=. To train on all rows, pass ignore=[{column!r}]."
                )
