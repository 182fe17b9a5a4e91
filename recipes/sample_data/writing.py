"""Writes a sample data set whole or not at all, and never over anything."""

import csv
import json
import logging
import os
import tempfile
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

PathLike = str | os.PathLike[str]

_log = logging.getLogger(__name__)


def write_new(path: PathLike, write: Callable[[Path], None]) -> Path:
    """Has `write` make a file or folder, and moves it to `path` unless that is in use."""
    path = Path(path).expanduser()
    if not _is_free(path):
        _log.warning("%s already exists, so no sample data was written there.", path)
        return path
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".sample-", dir=path.parent) as scratch:
        draft = Path(scratch, "draft")
        write(draft)
        if draft.is_file() and path.is_dir():
            raise IsADirectoryError(f"{path} is a folder. Name a file for this sample data.")
        if path.is_dir():  # It is empty, and may be the working directory, so it is kept.
            for made in draft.iterdir():
                made.rename(path / made.name)
        else:
            draft.rename(path)
    return path


def _is_free(path: Path) -> bool:
    if path.is_dir():
        return not any(path.iterdir())
    return not os.path.lexists(path)


def write_jsonl(path: Path, rows: Iterable[dict[str, Any]]) -> None:
    path.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")


def write_csv(path: Path, rows: Sequence[dict[str, Any]]) -> None:
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)
