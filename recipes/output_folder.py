"""Writes a trained model into a folder, and never over an input or a file that we did not write."""

import json
import os
import shutil
import tempfile
from collections.abc import Callable, Collection
from fnmatch import fnmatch
from pathlib import Path

from datamodules.errors import DataError

# The list of the files that we wrote in a folder.
MANIFEST = ".datamodules.json"

_UNFINISHED = ".saving-"
_HARMLESS = (f"{_UNFINISHED}*", "*.ckpt", "config.yaml", "hparams.yaml", "metrics.csv", "events.*")
# What `from_pretrained` would read along with our files, or what ours might replace.
_MODEL_FILES = ("*.safetensors*", "*.bin", "*config.json", "tokenizer*", "*chat_template*")
_ADVICE = "Name a new or empty folder with output_dir= (--model.output_dir)."


def refuse_unsafe(folder: Path, inputs: Collection[str], run_folders: Collection[str]) -> None:
    """Raises `DataError` unless a model can be saved in `folder` without harm.

    Args:
        folder: It may be missing, empty, or one that `write` filled.
        inputs: The names or folders of the run's model and tokenizer.
        run_folders: Where the run keeps its logs and checkpoints, which may be inside `folder`.
    """
    existing = next(path for path in (folder, *folder.absolute().parents) if os.path.lexists(path))
    cannot = f"The model cannot be saved to {folder}"
    if not existing.is_dir():
        raise DataError(f"{cannot}: {existing} is a file, not a folder. {_ADVICE}")
    if not os.access(existing, os.W_OK | os.X_OK):
        raise DataError(f"{cannot}: there is no permission to write in {existing}. {_ADVICE}")
    if existing != folder:
        return
    if any(os.path.isdir(name) and folder.samefile(name) for name in inputs):
        raise DataError(f"{cannot}: the run reads its base model or tokenizer there. {_ADVICE}")
    ours = _written_names(folder)
    for path in sorted(folder.iterdir()):
        holds_run = any(Path(run).resolve().is_relative_to(path.resolve()) for run in run_folders)
        if path.name in ours or holds_run or _matches(path.name, _HARMLESS):
            continue
        if not ours or _matches(path.name, _MODEL_FILES):
            raise DataError(
                f"{cannot}: it holds {path.name!r}, which no recipe is known to have written. "
                f"{_ADVICE}"
            )


def write(folder: Path, save: Callable[[Path], None]) -> None:
    """Has `save` fill a temporary folder, and only then moves its files over the earlier ones."""
    folder.mkdir(parents=True, exist_ok=True)
    staging = Path(tempfile.mkdtemp(prefix=_UNFINISHED, dir=folder))
    try:
        save(staging)
        for path in staging.rglob("*"):
            if path.is_file():
                with path.open("rb+") as file:
                    os.fsync(file.fileno())
    except BaseException:
        shutil.rmtree(staging, ignore_errors=True)
        raise
    new = {path.name for path in staging.iterdir()}
    earlier = _written_names(folder)
    if clashes := sorted(name for name in new - earlier if os.path.lexists(folder / name)):
        raise DataError(
            f"{folder / clashes[0]} is not ours to replace, so the trained model is in {staging}."
        )
    # If this is cut short, the folder is still known as ours, and `staging` has what is missing.
    _list_written(folder, new | earlier, staging)
    for name in sorted(new):
        if (folder / name).is_dir():
            shutil.rmtree(folder / name)
        os.replace(staging / name, folder / name)
    for path in list(folder.iterdir()):
        if path.name in earlier - new - {MANIFEST}:
            if path.is_dir():
                shutil.rmtree(path)
            else:
                path.unlink()
    _list_written(folder, new, staging)
    staging.rmdir()


def _written_names(folder: Path) -> set[str]:
    try:
        return {MANIFEST, *json.loads((folder / MANIFEST).read_bytes())["files"]}
    except (OSError, ValueError, KeyError, TypeError):
        return set()


def _list_written(folder: Path, names: set[str], staging: Path) -> None:
    (staging / MANIFEST).write_text(json.dumps({"files": sorted(names - {MANIFEST})}, indent=1))
    os.replace(staging / MANIFEST, folder / MANIFEST)


def _matches(name: str, patterns: Collection[str]) -> bool:
    return any(fnmatch(name, pattern) for pattern in patterns)
