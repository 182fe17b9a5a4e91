"""An output never replaces an input, or a file that this package did not write."""

import os
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from datamodules.common import checks
from datamodules.errors import DataError

_MOST_LISTED_PATHS = 10_000


def claim_file(
    argument: str, given: Any, is_ours: Callable[[Path], bool], inputs: Iterable[Path] = ()
) -> Path:
    """The path of an output file, with its folder made. Call it before the work starts.

    Args:
        argument: The argument that named the file.
        given: Its value.
        is_ours: Tells whether a file that exists is an earlier output of the same sort.
        inputs: The files that are being read.
    """
    path = checks.path(argument, given)
    if path.is_dir():
        raise DataError(f"{argument} {path} is a folder. Name a file.")
    if path.is_file():  # A device, such as /dev/stdout, holds nothing that could be lost.
        if any(path.samefile(source) for source in inputs):
            raise DataError(f"{argument} {path} is one of the inputs. Name another file.")
        if path.stat().st_size and not is_ours(path):
            raise DataError(
                f"{argument} would overwrite {path}, which datamodules did not write. "
                "Name another place, or move that file away."
            )
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise DataError(
            f"{argument} {path.parent} cannot be made a folder: {error.strerror}."
        ) from None
    if not os.access(path if path.exists() else path.parent, os.W_OK):
        raise DataError(f"{argument} {path} cannot be written to. Name another place.")
    return path


def existing_paths(value: Any) -> list[Path]:
    """The files and folders that an argument names, also inside a list or a dict."""
    if isinstance(value, str | os.PathLike):
        path = os.path.expanduser(value)
        return [Path(path).absolute()] if os.path.exists(path) else []
    if isinstance(value, Mapping):
        value = list(value.values())
    if not isinstance(value, list | tuple) or len(value) > _MOST_LISTED_PATHS:
        return []
    named = (item for item in value if isinstance(item, str | os.PathLike))
    return [path for item in named for path in existing_paths(item)]
