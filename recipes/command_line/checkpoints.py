"""What the command line takes from a checkpoint, so that it need not be typed again."""

import json
import pickle
from pathlib import Path
from typing import Any

import torch

from datamodules.base import BaseDataModule
from datamodules.errors import DataError, MissingFileError
from recipes.command_line.overrides import CommandLineOverrides

# The other places, such as `labels` and `exclude`, hold only as long as this one does.
_MAIN_PLACES = {"data", "data_dir", "root", "train"}
# These are about the rows and labels of the training data, so new data to predict on has none.
_OF_TRAINING_DATA = (
    *("val_split", "fold", "num_folds", "hold_out", "group_by", "subset", "drop", "drop_last"),
    *("balance", "weights", "block_shuffle", "mixup", "cutmix", "mix_off_epochs", "variants"),
    *("task", "classes", "image_column", "label_column", "label_separator", "label_dtype"),
    *("label_out_dtype", "label_model", "loss_model"),
)


class Checkpoint:
    """The plain values in a checkpoint file. Its tensors stay on disk."""

    def __init__(self, path: str | Path) -> None:
        if not Path(path).is_file():
            raise MissingFileError(f"ckpt_path {path} does not exist. Check the path.")
        try:
            self.content = torch.load(path, "cpu", weights_only=True, mmap=True)
        except (RuntimeError, OSError, ValueError, EOFError, pickle.UnpicklingError) as error:
            raise DataError(
                f"ckpt_path {path} is damaged, or is not a checkpoint of plain values and tensors."
            ) from error
        if not isinstance(self.content, dict) or "state_dict" not in self.content:
            raise DataError(f"ckpt_path {path} is not a checkpoint that Lightning saved.")
        states = (
            (name, state)
            for name, state in self.content.items()
            if isinstance(state, dict) and {"facts", "statistics"} <= state.keys()
        )
        found: Any = next(states, (None, None))
        self.data_class: str | None = found[0]
        self.data_state: dict[str, Any] | None = found[1]
        self.model_class = self.content.get("hyper_parameters", {}).get("_class_path")

    def model_options(
        self, typed: CommandLineOverrides, fixed_class: bool, linked: tuple[str, ...]
    ) -> list[str]:
        """Options that rebuild the model. They go before the user's, which so take precedence."""
        options = _as_options("model", self.content.get("hyper_parameters", {}), skip=linked)
        if fixed_class:
            return options
        name = typed.model or self.model_class
        return [f"--model={name}", *options] if name else []

    def data_options(self, typed: CommandLineOverrides, fixed_class: Any) -> list[str]:
        """Options for the same split and batches and, unless other data is named, its place."""
        name = fixed_class.__name__ if fixed_class else typed.data or self.data_class
        options = [] if fixed_class or not name else [f"--data={name}"]
        if str(name).rpartition(".")[2] != self.data_class:
            return options
        # A run that was not to download must not start to when it is evaluated.
        skip = tuple(key for key in BaseDataModule.machine_arguments if key != "download")
        if (typed.names | typed.config_data_names) & _MAIN_PLACES:
            skip += BaseDataModule.location_arguments
            skip += _OF_TRAINING_DATA if typed.command == "predict" else ()
        return options + _as_options(
            "data", self.content.get("datamodule_hyper_parameters", {}), skip
        )


def newest_checkpoint(folder: Path, data_class: str) -> Path | None:
    """The latest one that a run with this DataModule left under `folder`."""
    paths = folder.glob("lightning_logs/*/checkpoints/*.ckpt")
    by_age = sorted(paths, key=lambda path: path.stat().st_mtime, reverse=True)
    return next((path for path in by_age if Checkpoint(path).data_class == data_class), None)


def _as_options(group: str, values: dict[str, Any], skip: tuple[str, ...]) -> list[str]:
    options = []
    for name, value in values.items():
        text = value if isinstance(value, str) else json.dumps(value, default=str)
        # A class_path would have the parser build whatever the file names.
        if not name.startswith("_") and name not in skip and "class_path" not in text:
            options.append(f"--{group}.{name}={text}")
    return options
