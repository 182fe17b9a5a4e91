"""Keeps jobs that share a cache out of each other's way.

One job at a time writes to a slot, under the slot's lock. Any number read an entry, and each holds
a lease on it. An entry with a lease is never deleted, so workers that start later still find it.
"""

import os
import shutil
import sys
import uuid
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock

if sys.platform != "win32":
    import fcntl

LOCK = "lock"


@contextmanager
def locked(slot: Path, wait: bool = True) -> Iterator[None]:
    """Creates the slot and holds its lock. Without `wait`, a busy slot raises `Timeout`."""
    lock = FileLock(slot / LOCK)
    while not lock.is_locked:
        # `datamodules cache clear` may delete the slot at any moment until the lock is ours.
        with suppress(FileNotFoundError, FileExistsError):
            slot.mkdir(parents=True, exist_ok=True)
            lock.acquire(blocking=wait)
        if slot.is_file() or (slot.is_symlink() and not slot.exists()):
            raise NotADirectoryError(slot)
    try:
        yield
    finally:
        lock.release()


@contextmanager
def locked_file(path: Path) -> Iterator[int]:
    """Opens a file, and locks it. Unlike `FileLock`, this neither polls nor creates the folder."""
    file = os.open(path, os.O_RDWR | os.O_CREAT | getattr(os, "O_BINARY", 0), 0o666)
    try:
        if sys.platform == "win32":
            with FileLock(f"{path}.lock"):
                yield file
        else:
            fcntl.flock(file, fcntl.LOCK_EX)
            try:
                yield file
            finally:  # Closing alone would leave the lock with a process that was forked meanwhile.
                fcntl.flock(file, fcntl.LOCK_UN)
    finally:
        os.close(file)


def is_locked(path: Path, or_leased: bool = False) -> bool:
    if sys.platform == "win32":
        return False
    try:
        with path.open("rb") as file:
            fcntl.flock(file, (fcntl.LOCK_EX if or_leased else fcntl.LOCK_SH) | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


def lease(descriptor: int) -> None:
    """Leases an open file, until it and all of its maps are closed."""
    if sys.platform != "win32":  # There, an open file cannot be deleted anyway.
        with suppress(OSError):  # Some network file systems have no locks.
            fcntl.flock(descriptor, fcntl.LOCK_SH)


class Lease:
    """Keeps a file's folder from `remove_unless_leased` for as long as this object lives."""

    def __init__(self, path: Path) -> None:
        descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, descriptor)
        lease(descriptor)


def remove_unless_leased(path: Path) -> bool:
    """Deletes the folder of `path`, unless a `Lease` is held on `path`."""
    if sys.platform == "win32" or not path.exists():
        return remove(path.parent)
    with path.open("r+b") as file:  # NFS grants an exclusive lock only to a writer.
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        except OSError:  # This file system has no locks.
            pass
        return remove(path.parent)


def remove(folder: Path) -> bool:
    """Renames a folder before deleting it, so that nobody sees half of it."""
    try:
        renamed = folder.rename(folder.with_name(f"{uuid.uuid4().hex}.removed"))
    except OSError:
        return False
    shutil.rmtree(renamed, ignore_errors=True)
    return True
