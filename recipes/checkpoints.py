"""What the command line takes from a checkpoint, so that it need not be typed again."""

import json
import pickle
from pathlib import Path
from typing import Any

import torch

from datamodules.base import BaseDataModule
from datamodules.errors import DataError, MissingFileError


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
        states = (
            (name, state)
            for name, state in self.content.items()
            if isinstance(state, dict) and {"facts", "statistics"} <= state.keys()
        )
        self.data_class, self.data_state = next(states, (None, None))
        self.model_class = self.content.get("hyper_parameters", {}).get("_class_path")

    def model_arguments(self, linked: tuple[str, ...]) -> list[str]:
        return _as_options("model", self.content.get("hyper_parameters", {}), skip=linked)

    def data_arguments(self, with_location: bool) -> list[str]:
        """How the data was split and batched and, if asked, where it was."""
        skip = BaseDataModule.machine_arguments + (
            () if with_location else BaseDataModule.location_arguments
        )
        return _as_options("data", self.content.get("datamodule_hyper_parameters", {}), skip)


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
