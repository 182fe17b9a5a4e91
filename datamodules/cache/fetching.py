"""Fetches the blocks of a remote entry's bulk files into the local mirror, and verifies them."""

import errno
import os
import threading
import warnings
from collections import deque
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from xxhash import xxh3_64_intdigest

from datamodules.cache.checksums import BLOCK_BYTES, Checksums, DamagedCacheError
from datamodules.cache.local_disk import BulkFiles, Hold, LocalDisk
from datamodules.cache.remote import PART_BYTES, RemoteFolder, UnreachableError, concurrently
from datamodules.errors import DataError

# A run is worth more than a quick error, so it waits two minutes beyond the library's own retries.
RETRY_PAUSES_SECONDS = (0.5, 1.5, 3, 5, 10, 10, 15, 15, 20, 20, 20)
_PAUSE_WORTH_A_WARNING_SECONDS = 5
_TRIES_OF_A_WRONG_REPLY = 3
_RECENT_READS_HELD = 4

# It is given an event that tells it to give up.
Request = Callable[[threading.Event], None]


class Fetcher(Checksums):
    """The checksums of an entry whose bulk files come and go.

    A bulk block is flagged as `verified` only while this process holds it for a loader. Any other
    is fetched when it is read, and is then held for that thread's next few reads.
    """

    def __init__(self, folder: Path, digest: str, remote: RemoteFolder, disk: LocalDisk) -> None:
        super().__init__(folder, digest)
        self.remote, self.disk, self._files = remote, disk, BulkFiles(folder)
        disk.adopt(self._files)
        self._loaders_holding = np.zeros(len(self.expected), np.int16)
        self._lock = threading.RLock()
        self._thread = threading.local()
        self._kept: dict[int, Hold] = {}

    def fetches(self, block: int) -> bool:
        return len(self._files.among(np.array([block]))) > 0

    def fetch(self, blocks: np.ndarray, for_good: bool = False) -> None:
        if not len(blocks) or (for_good and int(blocks[0]) in self._kept):
            return
        # A forked worker cannot rely on the holds of its parent, which may end them at any time.
        own = f"recent in {os.getpid()}"
        recent = vars(self._thread).setdefault(own, deque(maxlen=_RECENT_READS_HELD))
        known = next((read for read in recent if np.array_equal(read[0], blocks)), None)
        if known is None:
            # Looking up the room takes longer than reading a few blocks.
            if (size := len(blocks) * BLOCK_BYTES) > PART_BYTES and size > self.disk.room():
                raise self.disk.refuse(f"Reading from {self.remote} at once", size)
            hold, requests = self.hold(blocks)
            concurrently(lambda request: request(threading.Event()), requests)
            known = blocks, hold
        recent.append(known)
        if for_good:
            self._kept[int(blocks[0])] = known[1]

    def hold(self, blocks: np.ndarray) -> tuple[Hold, list[Request]]:
        """Once the requests have been made, the blocks may be read while the hold lives."""
        blocks = self._files.among(blocks)
        try:
            hold = self.disk.hold(self._files, blocks)
        except OSError as error:
            raise self._unwritable(error) from error
        return hold, [
            partial(self._provide, hold, was_there, *run)
            for was_there in (False, True)
            for run in self._files.runs(
                blocks[hold.was_there == was_there], PART_BYTES // BLOCK_BYTES
            )
        ]

    def vouch(self, blocks: np.ndarray, change: int) -> None:
        """Counts one more loader, or one fewer, that has these blocks held and verified."""
        blocks = self._files.among(blocks)
        with self._lock:
            self._loaders_holding[blocks] += change
            self.verified[blocks] = self._loaders_holding[blocks] > 0

    def __reduce__(self) -> tuple[Any, ...]:
        return Fetcher, (self.folder, self.digest, self.remote, self.disk)

    def _provide(
        self,
        hold: Hold,  # A request that outlives its loader must still write to held blocks.
        was_there: bool,
        name: str,
        start: int,
        stop: int,
        first_block: int,
        give_up: threading.Event,
    ) -> None:
        try:
            with (self.folder / name).open("r+b") as file:
                # Readers have mapped the old files, and would find holes where these have data.
                if not self._lease.is_in_place():
                    self._refuse_replaced()
                file.seek(start)
                # Whoever fetched it before may not have finished, and a local disk may fail too.
                if was_there and self._matches(file.read(stop - start), stop - start, first_block):
                    return
                content = self._download(name, start, stop, first_block, give_up)
                file.seek(start)
                file.write(content)
        except OSError as error:
            raise self._unwritable(error) from error

    def _download(
        self, name: str, start: int, stop: int, first_block: int, give_up: threading.Event
    ) -> bytes:
        pauses, wrong_replies = iter(RETRY_PAUSES_SECONDS), 0
        while wrong_replies < _TRIES_OF_A_WRONG_REPLY:
            try:
                content = self.remote.read(name, start, stop)
            except UnreachableError:
                if (pause := next(pauses, None)) is None:
                    raise
                if pause >= _PAUSE_WORTH_A_WARNING_SECONDS:
                    warnings.warn(f"{self.remote} cannot be reached. Waiting for it.", stacklevel=1)
                if give_up.wait(pause):
                    raise
                continue
            if self._matches(content, stop - start, first_block):
                return content
            wrong_replies += 1
        raise DamagedCacheError(
            f"The cache {self.remote} is damaged: {name} is not as it was written. Delete that "
            "folder, and prepare the data again."
        )

    def _matches(self, content: bytes, size: int, first_block: int) -> bool:
        view, starts = memoryview(content), range(0, size, BLOCK_BYTES)
        found = [xxh3_64_intdigest(view[at : at + BLOCK_BYTES]) for at in starts]
        return found == self.expected[first_block : first_block + len(found)].tolist()

    def _unwritable(self, error: OSError) -> DataError:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            return DataError(f"The disk of {self.disk.root} is full. Lower local_cache_size.")
        return DataError(f"The cache {self.folder} cannot be written to ({error}). Start again.")
