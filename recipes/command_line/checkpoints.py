"""Reads the plain values in a checkpoint, and finds the files that they name."""

import glob
import os
import pickle
from pathlib import Path
from typing import Any

import torch

from datamodules.errors import DataError, MissingFileError

# Under this key, a checkpoint has the record of its run.
RUN_KEY = "datamodules_run"
_SHARDED_METADATA = "meta.pt"


class Checkpoint:
    """The plain values in a checkpoint. Its tensors stay on disk.

    Attributes:
        config: The options of the run, if the command line started it.
        config_files: The files that the run was given, and the one that it wrote.
        run_folder: The run's working folder.
    """

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser()
        self.content = content = _load(self.path)
        self.model_arguments: dict[str, Any] = dict(content.get("hyper_parameters", {}))
        self.model_class: str | None = self.model_arguments.get("_class_path")
        self.data_arguments: dict[str, Any] = dict(content.get("datamodule_hyper_parameters", {}))
        self.data_class: str | None = None
        self.data_state: dict[str, Any] | None = None
        for name, state in content.items():
            if isinstance(state, dict) and {"facts", "statistics"} <= state.keys():
                self.data_class, self.data_state = name, state
        if self.data_class == "ChatSFTDataModule":
            # Version 0.1.0 added no tokens, so its models have no embeddings for any.
            self.data_arguments.setdefault("add_tokens", False)
        record = content.get(RUN_KEY, {})
        self.config: dict[str, Any] = record.get("config", {})
        self.config_files = [Path(name) for name in record.get("config_files", [])]
        self.run_folder = Path(record["folder"]) if "folder" in record else None

    def locate_input(self, value: Any) -> Any:
        """The value, with each relative path in it made to name the run's file from here."""
        if isinstance(value, list):
            return [self.locate_input(item) for item in value]
        if isinstance(value, dict):
            return {key: self.locate_input(item) for key, item in value.items()}
        if not _is_relative(value):
            return value
        for folder in self._folders():
            if os.path.exists(folder / value) or next(glob.iglob(value, root_dir=folder), None):
                return value if folder == Path.cwd() else str(folder / value)
        return value

    def locate_output(self, value: Any) -> Any:
        folder = self._folders()[0]
        return str(folder / value) if _is_relative(value) and folder != Path.cwd() else value

    def _folders(self) -> list[Path]:
        """Where the run's relative paths may start from, the likeliest first."""
        here, own = Path.cwd(), self.path.resolve()
        folders = [here, *own.parents[:-1]]
        if self.run_folder is None or not self.run_folder.is_dir():
            return folders
        # A project that was copied with its checkpoints has its own copy of the data too.
        was_copied = own.is_relative_to(here) and not own.is_relative_to(self.run_folder)
        return [*folders, self.run_folder] if was_copied else [self.run_folder, *folders]


def newest_checkpoint(folder: Path, data_class: str) -> Checkpoint | None:
    """The latest one that a run with this DataModule left under `folder`."""
    paths = folder.glob("lightning_logs/*/checkpoints/*.ckpt")
    by_age = map(Checkpoint, sorted(paths, key=lambda path: path.stat().st_mtime, reverse=True))
    return next((found for found in by_age if found.data_class == data_class), None)


def _load(path: Path) -> dict[str, Any]:
    file = path / _SHARDED_METADATA if path.is_dir() else path
    if not file.is_file():
        problem = "is a folder, but no sharded checkpoint" if path.is_dir() else "does not exist"
        raise MissingFileError(f"ckpt_path {path} {problem}. Check the path.")
    try:
        content = torch.load(file, "cpu", weights_only=True, mmap=True)
    except (RuntimeError, OSError, ValueError, EOFError, pickle.UnpicklingError) as error:
        raise DataError(
            f"ckpt_path {path} is damaged, or is not a checkpoint of plain values and tensors."
        ) from error
    if not isinstance(content, dict) or not (path.is_dir() or "state_dict" in content):
        raise DataError(f"ckpt_path {path} is not a checkpoint that Lightning saved.")
    return content


def _is_relative(value: Any) -> bool:
    if not isinstance(value, str) or not value or "://" in value or "\n" in value:
        return False
    return not os.path.isabs(os.path.expanduser(value))
