"""Downloads files whose checksums are known. Unlike fsspec, urllib obeys a system's proxy."""

import hashlib
import shutil
import urllib.request
from collections.abc import Sequence
from http.client import HTTPException
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock
from tqdm.auto import tqdm

from datamodules.errors import DataError

TIMEOUT_SECONDS = 30


class Remote(NamedTuple):
    url: str
    md5: str


def download(mirrors: Sequence[Remote], target: Path) -> None:
    """Make `target` appear whole or not at all. The mirrors are tried in turn."""
    partial = target.with_name(f".{target.name}.part")
    failures: dict[str, str] = {}
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(target.with_name(f".{target.name}.lock")):
            if target.exists():  # Another process was first.
                return
            for mirror in mirrors:
                failure = _fetch(mirror, partial, target)
                if failure is None:
                    return
                failures[mirror.url] = failure
    except OSError as error:
        raise DataError(f"{target.parent} cannot be written to ({error.strerror}).") from error
    tried = "".join(f"\n  {url}: {failure}" for url, failure in failures.items())
    raise DataError(
        f"The download failed. Try again, or put a copy of {target.name} in {target.parent}.{tried}"
    )


def _fetch(mirror: Remote, partial: Path, target: Path) -> str | None:
    """What went wrong, if anything."""
    try:
        with partial.open("w+b") as file:
            try:
                with urllib.request.urlopen(mirror.url, timeout=TIMEOUT_SECONDS) as response:
                    size = int(response.headers.get("Content-Length", 0)) or None
                    with tqdm.wrapattr(response, "read", total=size, desc=target.name) as stream:
                        shutil.copyfileobj(stream, file)
            except (OSError, HTTPException) as error:
                return str(error)
            file.seek(0)
            md5 = hashlib.file_digest(file, lambda: hashlib.md5(usedforsecurity=False)).hexdigest()
        if md5 != mirror.md5:
            return f"the {partial.stat().st_size:,} bytes that came have the wrong checksum"
        partial.replace(target)
        return None
    finally:
        partial.unlink(missing_ok=True)
