"""Uploads a build's packs as they are finished, so that the local disk need not hold them all."""

from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from datamodules.cache import entries
from datamodules.cache.remote import RemoteFolder

_CONCURRENT_PACKS = 8


class PackSender:
    """The first packs stay, up to a quarter of `limit`. Another quarter may wait to be uploaded.

    Attributes:
        sent: The size of each pack that is not to be looked for on the local disk.
    """

    def __init__(self, remote: RemoteFolder, limit: int) -> None:
        self.remote, self.limit = remote, limit
        self._pool = ThreadPoolExecutor(_CONCURRENT_PACKS, "datamodules-upload")
        self._waiting: deque[tuple[Future[None], int]] = deque()
        self.begin()

    def begin(self) -> None:
        """Starts a build, or starts it again."""
        self.sent: dict[str, int] = {}
        self._kept_bytes = 0

    def takes(self, pack: Path) -> bool:
        """Whether this pack is uploaded and deleted. It blocks while too much is waiting."""
        size = pack.stat().st_size
        # An entry that is small enough to be verified on opening must be whole on the disk.
        room = max(self.limit // 4, entries.MOST_BULK_BYTES_VERIFIED_ON_OPENING)
        if not size or (self._kept_bytes + size <= room and not self.sent):
            self._kept_bytes += size
            return False
        self.sent[pack.name] = size
        self._waiting.append((self._pool.submit(self._send, pack), size))
        self.wait(most_bytes=self.limit // 4)
        return True

    def wait(self, most_bytes: int = 0) -> None:
        """Until no more than so much is left to upload. A failed upload raises here."""
        while sum(size for _, size in self._waiting) > most_bytes:
            self._waiting.popleft()[0].result()

    def _send(self, pack: Path) -> None:
        self.remote.upload(pack.name, pack)
        pack.unlink()
