"""Gives a forked worker its own place in each file that it inherits.

A fork shares the offset of every open file with its parent and its siblings. A data set that
seeks and then reads would get the rows that another worker sought.
"""

import os
import stat
import sys
from contextlib import suppress
from typing import NamedTuple

_DESCRIPTORS = "/proc/self/fd"


class OpenFile(NamedTuple):
    descriptor: int
    flags: int
    offset: int
    inode: int


def files_open_for_reading() -> list[OpenFile]:
    """This process's regular files, on Linux. Elsewhere, workers are not forked by default."""
    if sys.platform != "linux" or not os.path.isdir(_DESCRIPTORS):
        return []
    import fcntl

    found = []
    for descriptor in map(int, os.listdir(_DESCRIPTORS)):
        with suppress(OSError):  # It has been closed meanwhile, as that of the listing has.
            status, flags = os.fstat(descriptor), fcntl.fcntl(descriptor, fcntl.F_GETFL)
            is_readable = flags & os.O_ACCMODE != os.O_WRONLY
            if descriptor > 2 and stat.S_ISREG(status.st_mode) and is_readable:
                offset = os.lseek(descriptor, 0, os.SEEK_CUR)
                kept_flags = flags & (os.O_ACCMODE | os.O_APPEND | os.O_DIRECT)
                found.append(OpenFile(descriptor, kept_flags, offset, status.st_ino))
    return found


def reopen(files: list[OpenFile]) -> None:
    """In the worker: open each file anew under its old descriptor, at the offset that it had."""
    for file in files:
        # A file that was closed before the fork, or that may not be opened again, stays as it is.
        with suppress(OSError):
            if os.fstat(file.descriptor).st_ino != file.inode:
                continue
            own = os.open(f"{_DESCRIPTORS}/{file.descriptor}", file.flags)
            os.lseek(own, file.offset, os.SEEK_SET)
            os.dup2(own, file.descriptor, inheritable=os.get_inheritable(file.descriptor))
            os.close(own)
