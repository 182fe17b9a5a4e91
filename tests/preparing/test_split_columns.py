import pyarrow as pa
import pytest

from datamodules import DataError
from datamodules.preparing.split_columns import SplitArguments, SplitColumns, refuse_row_filters
from datamodules.sources.ledger import Ledger


def splits(columns, split_column=None):
    table, given = pa.table(columns), SplitArguments(split_column=split_column)
    found = SplitColumns.find(table.column_names, given, Ledger(), "rows.csv")
    refuse_row_filters(table, set(columns) - set(found.used), "rows.csv")
    return found.splits(table, "rows.csv").tolist()


@pytest.mark.parametrize(
    ("name", "cells", "expected"),
    [
        ("part", ["", "holdout", None, ""], [-1, 2, -1, -1]),
        ("validation", [0, 1, 0, 0], [-1, 1, -1, -1]),
        ("test", [False, False, False, True], [-1, -1, -1, 2]),
        ("is_training_image", [1, 1, 0, 1], [0, 0, 2, 0]),
        ("is_valid", [1, 1, 0, 1], [1, 1, -1, 1]),
    ],
)
def test_a_column_that_may_give_the_split_must_be_named(name, cells, expected):
    with pytest.raises(DataError, match=f"split_column='{name}'"):
        splits({name: cells})
    assert splits({name: cells}, name) == expected


def test_other_columns_change_nothing():
    columns = {
        "vehicle": ["train", "bus", "test"],
        "origin": ["train"] * 3,
        "test": [0, 3, 1],
        "tags": [["val"], [], None],
        "is_valid": [0, 0, 1],
    }
    assert splits(columns) == [-1, -1, 1]
