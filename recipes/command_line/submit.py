"""`datamodules submit`: averages files of predictions, and fills in a sample submission."""

import argparse
import csv
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from datamodules.common.names import find_column
from datamodules.common.outputs import claim_file, existing_paths
from datamodules.common.plain_text import csv_cell, printable, some
from datamodules.errors import DataError
from datamodules.images.listing.matching import FileFinder
from datamodules.readers.delimited import is_number, open_delimited
from recipes.command_line.predictions import holds_predictions, mark_as_predictions

_PROBABILITY, _PREDICTION = "probability_", "prediction"


@dataclass(frozen=True)
class Predictions:
    """A row of `values` for each path, and a column for each of the classes or targets `names`."""

    paths: list[str]
    names: list[str]
    values: np.ndarray
    are_probabilities: bool


def main(argv: Sequence[str]) -> None:
    parser = argparse.ArgumentParser("datamodules submit", description=__doc__)
    parser.add_argument("predictions", nargs="+", type=Path, help="files that predict wrote")
    parser.add_argument("--like", type=Path, required=True, help="the sample submission")
    parser.add_argument("--out", default="submission.csv", help="the file to write")
    parser.add_argument("--probability_of", metavar="CLASS", help="write this, and not the class")
    options = parser.parse_args(argv)
    try:
        out = claim_file(
            "out",
            options.out,
            holds_predictions,
            existing_paths([*options.predictions, options.like]),
        )
        rows = _filled_in(options.like, _average(options.predictions), options.probability_of)
    except DataError as error:
        sys.exit("error: " + printable(error))
    with out.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, lineterminator="\n").writerows(rows)
    mark_as_predictions(out)
    print(f"Wrote {len(rows) - 1:,} rows to {printable(out)}")


def _read(path: Path) -> Predictions:
    table = open_delimited(path, known=["path"])
    rows = sorted(cells for _, cells in table.rows())
    header = table.columns
    places = [at for at, name in enumerate(header) if name.startswith((_PROBABILITY, _PREDICTION))]
    if header[0] != "path" or not places or not rows:
        raise DataError(
            f"{path} has no predictions to average. Write it with predict --probabilities."
        )
    try:
        values = np.array([[float(row[at]) for at in places] for row in rows])
    except ValueError as error:
        raise DataError(f"{path} has a prediction that is no number ({error}).") from None
    names = [header[at].split("_", 1)[-1] for at in places]
    are_probabilities = header[places[0]].startswith(_PROBABILITY)
    return Predictions([row[0] for row in rows], names, values, are_probabilities)


def _average(paths: Sequence[Path]) -> Predictions:
    first, *others = files = list(map(_read, paths))
    for path, other in zip(paths[1:], others, strict=True):
        if (other.paths, other.names) != (first.paths, first.names):
            raise DataError(
                f"{path} has other images or columns than {paths[0]}, so they have no average."
            )
    return replace(first, values=np.mean([file.values for file in files], 0))


def _filled_in(sample: Path, found: Predictions, probability_of: str | None) -> list[list[str]]:
    """The sample's header and ids, in its order, with the predictions in its other columns."""
    finder = FileFinder(
        found.paths, [path.count("/") + 1 for path in found.paths], range(len(found.paths))
    )
    table = open_delimited(sample, is_data=finder.knows)
    rows = [cells for _, cells in table.rows()]
    examples = {cell for row in rows for cell in row[1:]}
    cells = _cells(table.columns[1:], examples, found, probability_of)
    filled = [table.columns]
    for image_id, *_ in rows:
        if len(matches := finder.find(image_id)[0]) != 1:
            raise DataError(
                f"{image_id!r} in {sample} fits {len(matches)} of the predicted images, which are "
                f"named like {found.paths[0]}. Its first column must name the images."
            )
        filled.append([image_id, *cells[matches[0]]])
    return filled


def _cells(
    columns: list[str], examples: set[str], found: Predictions, probability_of: str | None
) -> list[list[str]]:
    """What each image gets in the sample's `columns`. `examples` are the cells that those have."""
    if probability_of is not None and (len(columns) != 1 or probability_of not in found.names):
        raise DataError(
            f"--probability_of needs a sample with one column to fill, and one of "
            f"{some(found.names, 10)}."
        )
    wanted = columns if probability_of is None else [probability_of]
    if len(columns) == len(found.names) == 1:
        wanted = found.names
    names = [find_column(found.names, [name]) for name in wanted]
    if names and None not in names:
        values = found.values[:, [found.names.index(str(name)) for name in names]]
        return [[f"{value:.7g}" for value in row] for row in values.tolist()]
    if len(columns) != 1 or not found.are_probabilities:
        raise DataError(
            f"The sample has the columns {some(columns, 10)}, but the model predicts "
            f"{some(found.names, 10)}."
        )
    if any(is_number(cell) and "." in cell for cell in examples.difference(found.names)):
        raise DataError(
            f"The sample's {columns[0]!r} holds probabilities. Pass --probability_of with one of "
            f"{some(found.names, 10)}."
        )
    print(f"{printable(columns[0])} gets the classes. For a probability, see --probability_of.")
    classes = np.array([name if is_number(name) else csv_cell(name) for name in found.names])
    if np.allclose(found.values.sum(1), 1, atol=1e-3):
        return [[name] for name in classes[found.values.argmax(1)].tolist()]
    return [[" ".join(classes[row > 0.5])] for row in found.values]  # Several labels an image.
