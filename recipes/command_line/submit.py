"""`datamodules submit`: averages files of predictions, and fills in a sample submission."""

import argparse
import os
import re
from collections import defaultdict
from collections.abc import Hashable, Sequence
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

import numpy as np

from datamodules.common.names import COLUMNS, find_column, find_columns
from datamodules.common.outputs import claim_file, existing_paths
from datamodules.common.plain_text import csv_cell, from_csv_cell, printable, some
from datamodules.errors import DataError
from datamodules.readers.delimited import is_number
from datamodules.readers.table import read_table
from datamodules.sources.files import File
from recipes.command_line.predictions import Cells, holds_predictions, write_rows

_PROBABILITY, _PREDICTION = "probability_", "prediction"


class Predictions(NamedTuple):
    """What was predicted for the rows of a sample submission, in its order.

    Attributes:
        names: The classes or targets that `values` has a column for.
        values: Probabilities or predicted values. Without them, it has no columns.
        classes: The predicted classes, if the model has classes.
    """

    names: list[str]
    values: np.ndarray
    classes: list[str] | None


def main(argv: Sequence[str]) -> None:
    parser = argparse.ArgumentParser("datamodules submit", description=__doc__)
    parser.add_argument("predictions", nargs="+", type=Path, help="files that predict wrote")
    parser.add_argument("--like", type=Path, required=True, help="the sample submission")
    parser.add_argument("--out", default="submission.csv", help="the file to write")
    parser.add_argument("--probability_of", metavar="CLASS", help="write this, and not the class")
    options = parser.parse_args(argv)
    inputs = existing_paths([*options.predictions, options.like])
    out = claim_file("out", options.out, holds_predictions, inputs)
    sample, tables = _read(options.like), {path: _read(path) for path in options.predictions}
    id_column = _id_column(sample, tables[options.predictions[0]])
    ids, to_fill = sample[id_column], {n: cells for n, cells in sample.items() if n != id_column}
    files = [_predictions(path, tables[path], id_column, ids) for path in options.predictions]
    sample |= _filled(to_fill, _average(files, options.predictions), options.probability_of)
    write_rows(out, [sample, *zip(*sample.values(), strict=True)], lineterminator="\n")
    print(f"Wrote {len(ids):,} rows to {printable(out)}")


def _read(path: Path) -> Cells:
    columns = read_table(File.at(path), known=["path", "item"]).to_pydict()
    if len(columns) < 2 or not any(columns.values()):
        raise DataError(f"{path} needs a header, a column of ids, another column and some rows.")
    return {name: ["" if c is None else str(c) for c in cells] for name, cells in columns.items()}


def _id_column(sample: Cells, predicted: Cells) -> str:
    """One that the predictions have before their results, else one named like an id or an image."""
    keys = takewhile(lambda name: not name.startswith(("class", _PREDICTION)), predicted)
    named = find_columns(sample, [*COLUMNS["image"], *COLUMNS["id"]]) or sample
    return find_column(sample, keys) or next(name for name in sample if name in named)


def _predictions(path: Path, table: Cells, id_column: str, ids: list[str]) -> Predictions:
    columns = [name for name in table if name.startswith((_PROBABILITY, _PREDICTION))]
    if not columns and "class" not in table:
        raise DataError(f"{path} has no classes or values. Give a file that predict wrote.")
    key = find_column(table, [id_column, "path"])
    if key is None:
        raise DataError(
            f"The sample's ids are in {id_column!r}, but {path} has only {some(table, 10)}. "
            f"Predict on a table with that column, and a model that does not take it as an input "
            f"(--data.ignore {id_column})."
        )
    known = list(map(from_csv_cell, table[key]))
    index, rows = _index_of(known, are_paths=key == "path"), []
    for name in ids:
        spelt = name.replace("\\", "/").removeprefix("./") if key == "path" else name
        if len(found := index.get(spelt) or index.get(_loosely(spelt), [])) != 1:
            raise DataError(
                f"{name!r} in the sample fits {len(found)} of the rows of {path}, which are named "
                f"like {known[0]}. The sample's {id_column!r} must name what was predicted."
            )
        if "reason" in table and (reason := table["reason"][found[0]]):
            raise DataError(f"{name!r} has no prediction in {path} ({reason}). Fix that input.")
        rows += found
    try:
        values = np.array([[float(table[name][row]) for name in columns] for row in rows])
    except ValueError as error:
        raise DataError(f"{path} has a prediction that is no number ({error}).") from None
    classes = [table["class"][row] for row in rows] if "class" in table else None
    return Predictions([name.split("_", 1)[-1] for name in columns], values, classes)


def _index_of(names: list[str], are_paths: bool) -> dict[Hashable, list[int]]:
    """The rows by their ids. A path is also found by its last parts, and without its ending."""
    index: dict[Hashable, list[int]] = defaultdict(list)
    for row, name in enumerate(names):
        parts = name.replace("\\", "/").split("/") if are_paths else [name]
        for start in range(len(parts)):
            tail = "/".join(parts[start:])
            for key in (tail, _loosely(os.path.splitext(tail)[0] if are_paths else tail)):
                index[key].append(row)
    return index


def _loosely(name: str) -> tuple[str]:
    """A key that is never an exact name. A spreadsheet strips the leading zeros of a number."""
    return (re.sub(r"(?<![^/])0+(?=\d+$)", "", name.strip()).casefold(),)


def _average(files: list[Predictions], paths: Sequence[Path]) -> Predictions:
    first = files[0]
    if len(files) == 1:
        return first
    for path, file in zip(paths, files, strict=True):
        if not file.names:
            raise DataError(f"{path} has nothing to average. Run predict with --probabilities.")
        if file.names != first.names:
            raise DataError(f"{path} has other columns than {paths[0]}, so they have no average.")
    values = np.mean([file.values for file in files], 0)
    if first.classes is None:
        return first._replace(values=values)
    names = np.array([name if is_number(name) else csv_cell(name) for name in first.names])
    if np.allclose(values.sum(1), 1, atol=1e-3):
        return Predictions(first.names, values, names[values.argmax(1)].tolist())
    return Predictions(first.names, values, ["|".join(names[row > 0.5]) for row in values])


def _filled(to_fill: Cells, found: Predictions, probability_of: str | None) -> Cells:
    """What goes into the sample's other columns, whose own cells are examples."""
    columns = list(to_fill)
    examples = set(to_fill[columns[0]]).difference(found.names, found.classes or ())
    has_fractions = any("." in cell and is_number(cell) for cell in examples)
    wanted = columns if probability_of is None else [probability_of]
    if len(columns) == len(found.names) == 1 and probability_of is None:
        wanted = found.names
    names = find_columns(found.names, wanted)
    if len(names) == len(columns) == len(wanted):
        values = found.values[:, [found.names.index(name) for name in names]]
        return {n: [f"{v:.7g}" for v in own] for n, own in zip(columns, values.T, strict=True)}
    if len(columns) > 1 or found.classes is None or probability_of is not None or has_fractions:
        if not found.names:
            raise DataError("The sample asks for probabilities. Run predict with --probabilities.")
        raise DataError(
            f"The sample asks for {some(wanted, 10)}, but the model predicts "
            f"{some(found.names, 10)}. Name the sample's columns after those or, for one column "
            "of probabilities, name its class with --probability_of."
        )
    print(f"{printable(columns[0])} gets the classes. For a probability, see --probability_of.")
    return {columns[0]: [classes.replace("|", " ") for classes in found.classes]}
