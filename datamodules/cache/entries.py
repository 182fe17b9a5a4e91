"""The cache: folders of flat files that are either whole and current, or rebuilt.

    <root>/<kind>-<hash of source and settings>/<hash of stamp>/manifest.json, and the data

The stamp stands for the source's present state. A new stamp makes a new entry, which may reuse
the old one, and then replaces it.
"""

import errno
import hashlib
import json
import os
import shutil
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import platformdirs
from filelock import FileLock, Timeout
from numpy.typing import DTypeLike

from datamodules.cache.mapped import Mapped
from datamodules.errors import DataError

FORMAT_VERSION = 1
_MANIFEST = "manifest.json"
_DRAFT_SUFFIX = ".draft"
_REMEDY = "Free some space (see `datamodules cache`), or set cache_dir or DATAMODULES_CACHE."


def digest(value: Any) -> str:
    """A short name for any JSON value."""
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()[:20]


def file_stamp(paths: Iterable[str | os.PathLike[str]]) -> str:
    """Changes whenever one of the files does, even if its modification time is put back."""
    stats = ((os.fspath(path), os.stat(path)) for path in paths)
    return digest([(path, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for path, s in stats])


@dataclass(frozen=True)
class Entry:
    """A published cache folder."""

    folder: Path
    manifest: dict[str, Any]

    @property
    def details(self) -> dict[str, Any]:
        """What the builder returned: counts, statistics and the like."""
        return self.manifest["details"]

    def mapped(
        self, name: str, dtype: DTypeLike | None = None, shape: tuple[int, ...] | None = None
    ) -> Mapped:
        return Mapped(self.folder / name, dtype, shape)


@dataclass(frozen=True)
class Draft:
    """An entry under construction.

    Write with ordinary file calls: writing to a map on a full disk kills the process.
    """

    folder: Path
    previous: Entry | None

    def require_space(self, size: int) -> None:
        free = shutil.disk_usage(self.folder).free
        if size > free:
            raise DataError(
                f"The cache needs {size / 1e6:,.0f} MB, but the disk of {self.folder.parents[1]} "
                f"has {free / 1e6:,.0f} MB free. {_REMEDY}"
            )


class Cache:
    """The cache under `root`: by default `DATAMODULES_CACHE`, else the user's cache folder."""

    def __init__(self, root: str | os.PathLike[str] | None = None) -> None:
        if not isinstance(root, str | os.PathLike | None):
            raise DataError(f"cache_dir must be a path, not {root!r}.")
        chosen = root or os.environ.get("DATAMODULES_CACHE")
        self.root = (
            Path(chosen or platformdirs.user_cache_dir("datamodules")).expanduser().absolute()
        )

    def entry(
        self,
        kind: str,
        source: str,
        settings: Mapping[str, Any],
        stamp: Any,
        build: Callable[[Draft], Mapping[str, Any]],
        resumable: bool = False,
    ) -> Entry:
        """Open the entry for this state of the source, building it first if need be.

        Args:
            kind: What sort of data it holds.
            source: Where the data came from.
            settings: Every setting that shapes the files.
            stamp: A JSON value that changes with the source.
            build: Writes the files into the draft's folder, and returns the details.
            resumable: Give `build` the files of a build that was killed, not an empty folder.
        """
        slot = self.root / f"{kind}-{digest([source, dict(settings)])}"
        folder = slot / digest([FORMAT_VERSION, stamp])
        if entry := _open(folder):
            return entry
        header = {"format": FORMAT_VERSION, "kind": kind, "source": source, "settings": settings}
        try:
            self.root.mkdir(parents=True, exist_ok=True)
            with _lock(slot):
                return _open(folder) or _build(folder, header, build, resumable)
        except OSError as error:
            short_write = error.errno is None and "written" in str(error)  # As NumPy reports it.
            if short_write or error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                raise DataError(f"The disk of the cache {self.root} is full. {_REMEDY}") from error
            if not (self.root.is_dir() and os.access(self.root, os.W_OK)):
                raise DataError(
                    f"The cache folder {self.root} cannot be written to ({error.strerror}). "
                    "Set cache_dir or DATAMODULES_CACHE to one that can."
                ) from error
            raise

    def slots(self) -> dict[Path, Entry | None]:
        """The folder of each cached source, with its entry if that is whole and of this format."""
        folders = sorted(self.root.glob("*-" + "[0-9a-f]" * 20))
        return {slot: _newest(slot) for slot in folders if _lock_path(slot).exists()}

    def remove(self, slot: Path) -> bool:
        """Delete a slot, unless it is being built."""
        try:
            with _lock(slot).acquire(blocking=False):
                shutil.rmtree(slot)
        except Timeout:
            return False
        return True


def _lock_path(slot: Path) -> Path:
    return slot / "lock"


def _lock(slot: Path) -> FileLock:
    slot.mkdir(exist_ok=True)
    return FileLock(_lock_path(slot))


def _sizes(folder: Path) -> dict[str, int]:
    files = (path for path in folder.rglob("*") if path.is_file() and path.name != _MANIFEST)
    return {path.relative_to(folder).as_posix(): path.stat().st_size for path in files}


def _open(folder: Path) -> Entry | None:
    try:
        manifest = json.loads((folder / _MANIFEST).read_bytes())
        sizes = manifest["files"].items()
        whole = all((folder / name).stat().st_size == size for name, size in sizes)
        return Entry(folder, manifest) if whole and manifest["format"] == FORMAT_VERSION else None
    except (OSError, ValueError, KeyError, TypeError):
        return None


def _newest(slot: Path) -> Entry | None:
    published = (path for path in slot.iterdir() if path.suffix != _DRAFT_SUFFIX)
    return next(filter(None, map(_open, published)), None)


def _build(
    folder: Path,
    header: dict[str, Any],
    build: Callable[[Draft], Mapping[str, Any]],
    resumable: bool,
) -> Entry:
    slot, draft = folder.parent, folder.with_suffix(_DRAFT_SUFFIX)
    previous = _newest(slot)
    _remove_folders(
        slot, keep=[previous.folder if previous else None, draft if resumable else None]
    )
    draft.mkdir(exist_ok=True)
    try:
        details = dict(build(Draft(draft, previous)))
        text = json.dumps({**header, "details": details, "files": _sizes(draft)}, default=str)
        (draft / _MANIFEST).write_text(text, encoding="utf-8")
        draft.rename(folder)
    except BaseException:
        shutil.rmtree(draft, ignore_errors=True)
        raise
    _remove_folders(slot, keep=[folder])
    return Entry(folder, json.loads(text))


def _remove_folders(slot: Path, keep: list[Path | None]) -> None:
    for path in slot.iterdir():
        if path.is_dir() and path not in keep:
            shutil.rmtree(path, ignore_errors=True)
