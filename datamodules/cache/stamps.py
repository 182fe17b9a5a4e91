"""Short names for settings, and for the present state of files."""

import hashlib
import json
import os
from collections.abc import Iterable
from typing import Any


def digest(value: Any) -> str:
    """A short name for any JSON value."""
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()[:20]


def file_stamp(paths: Iterable[str | os.PathLike[str]]) -> str:
    """Changes whenever one of the files does, even if its modification time is put back."""
    stats = ((os.fspath(path), os.stat(path)) for path in paths)
    return digest([(path, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for path, s in stats])
