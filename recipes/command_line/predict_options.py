"""The options of `predict`, and the writer that they ask for."""

from pathlib import Path
from typing import Any

import lightning as L
from jsonargparse import ActionYesNo, ArgumentParser

from datamodules.errors import DataError
from recipes.command_line.predictions import PredictionWriter

_SWITCHES = {
    "--probabilities": "Also write every class's probability.",
    "--append": "Add to the predictions that the file has, such as those of other folds.",
}


def add_options(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--out",
        type=str | None,
        help="Where to write. By default predictions.csv, or predictions/ for masks.",
    )
    for name, text in _SWITCHES.items():
        parser.add_argument(name, action=ActionYesNo, nargs="?", default=False, help=text)


def writer_for(options: Any, model: Any, inputs: list[Path]) -> L.Callback:
    """A model whose predictions are no table brings its own. `inputs` are never overwritten."""
    if options.probabilities:
        if not hasattr(model, "predicts_probabilities") or getattr(model, "regresses", False):
            raise DataError("--probabilities needs one of the recipes' models, with classes.")
        model.predicts_probabilities = True
    if hasattr(model, "prediction_writer"):
        if options.append:
            raise DataError("--append needs a model whose predictions are a CSV file.")
        return model.prediction_writer(options.out, inputs)
    path = "predictions.csv" if options.out is None else options.out
    return PredictionWriter(path, inputs, options.append)
