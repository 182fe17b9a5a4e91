"""Files on a local disk. fsspec is slower at them, and gives their times less exactly."""

import os
import stat
from dataclasses import dataclass
from typing import IO

from datamodules.sources.stores.stored import BROKEN_LINK, FOLDER, Children


def local_stamp(status: os.stat_result) -> str:
    """The change time and inode tell a file from another that has its size and date."""
    return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns} {status.st_ino}"


@dataclass(frozen=True)
class OnDisk:
    path: str

    def status(self) -> str | None:
        """A pipe is no file, since opening it would never return."""
        try:
            status = os.stat(self.path)
        except (OSError, ValueError):
            return None
        if stat.S_ISREG(status.st_mode):
            return local_stamp(status)
        return FOLDER if stat.S_ISDIR(status.st_mode) else None

    def children(self, deep: bool) -> Children:
        found = Children()
        with os.scandir(self.path) as entries:
            for entry in entries:
                try:
                    if entry.is_dir():
                        found.folders[entry.name] = entry.is_symlink()
                    else:
                        found.files[entry.name] = local_stamp(entry.stat())
                except OSError:
                    found.files[entry.name] = BROKEN_LINK
        return found

    def open(self, stamp: str) -> IO[bytes]:
        return open(self.path, "rb")

    def read(self, stamp: str) -> bytes:
        with open(self.path, "rb", buffering=0) as file:
            return file.read()

    def read_range(self, start: int, stop: int) -> bytes:
        # Without a buffer there are fewer system calls, but one read gives at most 2 GiB.
        with open(self.path, "rb", buffering=0 if stop - start < 2**30 else -1) as file:
            file.seek(start)
            return file.read(stop - start)
