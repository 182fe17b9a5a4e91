"""`datamodules submit`: averages files of predictions, and fills in a sample submission."""

import argparse
import csv
import os
import re
import sys
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from datamodules.common.names import find_column
from datamodules.common.outputs import claim_file, existing_paths
from datamodules.common.plain_text import csv_cell, from_csv_cell, printable, some
from datamodules.errors import DataError
from datamodules.readers.delimited import is_number
from datamodules.readers.table import read_table
from datamodules.sources.files import File
from recipes.command_line.predictions import Cells, holds_predictions, mark_as_predictions

_PROBABILITY, _PREDICTION = "probability_", "prediction"


@dataclass(frozen=True)
class Predictions:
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
    try:
        inputs = existing_paths([*options.predictions, options.like])
        out = claim_file("out", options.out, holds_predictions, inputs)
        (id_column, ids), *to_fill = (sample := _read(options.like)).items()
        files = [_predictions(path, id_column, ids, options.like) for path in options.predictions]
        cells = _cells(dict(to_fill), _average(files, options.predictions), options.probability_of)
    except DataError as error:
        sys.exit("error: " + printable(error))
    with out.open("w", newline="", encoding="utf-8") as file:
        rows = ([name, *own] for name, own in zip(ids, cells, strict=True))
        csv.writer(file, lineterminator="\n").writerows([sample, *rows])
    mark_as_predictions(out)
    print(f"Wrote {len(ids):,} rows to {printable(out)}")


def _read(path: Path) -> Cells:
    columns = read_table(File.at(path), known=["path", "item"]).to_pydict()
    if len(columns) < 2 or not any(columns.values()):
        raise DataError(
            f"{path} must have a header, a column of ids, another column and some rows."
        )
    return {name: ["" if c is None else str(c) for c in cells] for name, cells in columns.items()}


def _predictions(path: Path, id_column: str, ids: list[str], sample: Path) -> Predictions:
    table = _read(path)
    columns = [name for name in table if name.startswith((_PROBABILITY, _PREDICTION))]
    if not columns and "class" not in table:
        raise DataError(f"{path} has no classes or values. Give a file that predict wrote.")
    key = find_column(table, [id_column, "path"])
    if key is None:
        raise DataError(
            f"The ids of {sample} are in {id_column!r}, but {path} has only {some(table, 10)}. "
            f"Predict on a table with that column, and a model that does not take it as an input "
            f"(--data.ignore {id_column})."
        )
    known = list(map(from_csv_cell, table[key]))
    finder, rows = _Finder(known, are_paths=key == "path"), []
    for name in ids:
        if len(found := finder.find(name)) != 1:
            raise DataError(
                f"{name!r} in {sample} fits {len(found)} of the rows of {path}, which are named "
                f"like {known[0]}. The sample's first column must name what was predicted."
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


class _Finder:
    """Finds ids. A path is also found by its last parts, without its ending or leading zeros."""

    def __init__(self, names: list[str], are_paths: bool) -> None:
        self._are_paths = are_paths
        self._exact: dict[str, list[int]] = defaultdict(list)
        self._loose: dict[str, list[int]] = defaultdict(list)
        for row, name in enumerate(names):
            parts = name.replace("\\", "/").split("/") if are_paths else [name]
            for start in range(len(parts)):
                self._exact[tail := "/".join(parts[start:])].append(row)
                self._loose[_loosely(os.path.splitext(tail)[0] if are_paths else tail)].append(row)

    def find(self, name: str) -> list[int]:
        name = name.replace("\\", "/").removeprefix("./") if self._are_paths else name
        return self._exact.get(name) or self._loose.get(_loosely(name), [])


def _loosely(name: str) -> str:
    """A spreadsheet strips the leading zeros of a number."""
    return re.sub(r"(?<![^/])0+(?=\d+$)", "", name.strip()).casefold()


def _average(files: list[Predictions], paths: Sequence[Path]) -> Predictions:
    first = files[0]
    if len(files) == 1:
        return first
    for path, file in zip(paths, files, strict=True):
        if not file.names:
            raise DataError(
                f"{path} has nothing to average. Write it with predict --probabilities."
            )
        if file.names != first.names:
            raise DataError(f"{path} has other columns than {paths[0]}, so they have no average.")
    values = np.mean([file.values for file in files], 0)
    if first.classes is None:
        return replace(first, values=values)
    names = np.array([name if is_number(name) else csv_cell(name) for name in first.names])
    if np.allclose(values.sum(1), 1, atol=1e-3):
        return Predictions(first.names, values, names[values.argmax(1)].tolist())
    return Predictions(first.names, values, ["|".join(names[row > 0.5]) for row in values])


def _cells(to_fill: Cells, found: Predictions, probability_of: str | None) -> list[list[str]]:
    """What each row gets in the sample's other columns, whose own cells are examples."""
    columns = list(to_fill)
    wants_probability = probability_of is not None or len(columns) > 1
    examples = set(to_fill[columns[0]]).difference(found.names, found.classes or ())
    has_fractions = any("." in cell and is_number(cell) for cell in examples)
    if not found.names and (wants_probability or has_fractions):
        raise DataError("The sample asks for probabilities. Run predict with --probabilities.")
    if probability_of is not None and (len(columns) != 1 or probability_of not in found.names):
        raise DataError(
            f"--probability_of needs a sample with one column to fill, and one of "
            f"{some(found.names, 10)}."
        )
    wanted = columns if probability_of is None else [probability_of]
    if len(columns) == len(found.names) == 1:
        wanted = found.names
    names = [find_column(found.names, [name]) for name in wanted]
    if None not in names:
        values = found.values[:, [found.names.index(str(name)) for name in names]]
        return [[f"{value:.7g}" for value in row] for row in values.tolist()]
    if len(columns) != 1 or found.classes is None:
        raise DataError(
            f"The sample has the columns {some(columns, 10)}, but the model predicts "
            f"{some(found.names, 10)}."
        )
    if has_fractions:
        raise DataError(
            f"The sample's {columns[0]!r} holds probabilities. Pass --probability_of with one of "
            f"{some(found.names, 10)}."
        )
    print(f"{printable(columns[0])} gets the classes. For a probability, see --probability_of.")
    return [[classes.replace("|", " ")] for classes in found.classes]
