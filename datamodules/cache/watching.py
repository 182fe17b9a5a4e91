"""Knows, for the price of one system call, that none of many mapped files was made shorter.

Linux tells of each write to a watched file through one descriptor for the whole process. The files
themselves are looked at only after such a write. Python has no binding for inotify, and its own
calls would hand the GIL to another thread for each batch, so the C library is called directly.
"""

import ctypes
import os
import sys
import threading
import weakref
from collections import Counter
from collections.abc import Sequence
from functools import cache

from datamodules.cache.mapped import Mapped

_IN_MODIFY = 2
_CHECKS_BEFORE_WATCHING = 8  # Files that are only opened and sampled are not worth a watch.


class Watch:
    """Vouches for some files, as long as nobody writes to them."""

    def __init__(self, files: Sequence[Mapped]) -> None:
        self._files = files
        self._checks_to_wait = _CHECKS_BEFORE_WATCHING
        self._asked: _Notifier | None = None
        self._watching: _Notifier | None = None
        self._writes_when_checked = -1

    def vouches(self) -> bool:
        """Whether all of each file is safe to read. False means that the caller has to check."""
        if self._checks_to_wait > 0:
            self._checks_to_wait -= 1
            return False
        notifier = _notifier()
        if notifier is not self._asked:
            self._asked = notifier
            self._start(notifier)
        if notifier is None or notifier is not self._watching:
            return False
        writes = notifier.count_writes()
        if writes != self._writes_when_checked:
            for file in self._files:
                file.array  # noqa: B018 (Asking for it checks it.)
            self._writes_when_checked = writes
        return True

    def _start(self, notifier: "_Notifier | None") -> None:
        if notifier is not None and all(notifier.add(file, self) for file in self._files):
            self._writes_when_checked = -1
            self._watching = notifier


class _Notifier:
    def __init__(self) -> None:
        self._libc = ctypes.PyDLL(None)
        self.descriptor = self._libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)
        self._events = ctypes.create_string_buffer(1 << 12)
        self._size = ctypes.c_size_t(len(self._events))
        self._lock, self._writes, self._process = threading.Lock(), 0, os.getpid()
        self._owners: Counter[int] = Counter()

    def add(self, file: Mapped, owner: object) -> bool:
        """Watch the file while `owner` lives. It fails if the system has no watches left."""
        number = self._libc.inotify_add_watch(self.descriptor, bytes(file.path), _IN_MODIFY)
        if number < 0:
            return False
        self._owners[number] += 1
        weakref.finalize(owner, self._remove, number)
        return file.is_still_at_its_path()

    def count_writes(self) -> int:
        """A number that grows whenever a watched file was written to since the last call."""
        with self._lock:
            if self._libc.read(self.descriptor, self._events, self._size) > 0:
                self._writes += 1
            return self._writes

    def _remove(self, number: int) -> None:
        self._owners[number] -= 1
        if not self._owners[number] and os.getpid() == self._process:
            self._libc.inotify_rm_watch(self.descriptor, number)


@cache
def _notifier() -> _Notifier | None:
    notifier = _Notifier() if sys.platform == "linux" else None
    return notifier if notifier and notifier.descriptor >= 0 else None


if sys.platform == "linux":
    # A child that read its parent's descriptor would take the parent's events away.
    os.register_at_fork(after_in_child=_notifier.cache_clear)
