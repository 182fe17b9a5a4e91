"""Makes small data behave like large data in a remote cache."""

import os
from contextlib import ExitStack, suppress

import pytest

from datamodules.cache import entries, local_disk, locks, shards
from datamodules.loading import shard_shuffle


@pytest.fixture
def node(tmp_path, monkeypatch):
    """Goes over to the machine with this name, and returns its local folder."""
    monkeypatch.setattr(entries, "MOST_BULK_BYTES_VERIFIED_ON_OPENING", 0)
    monkeypatch.setattr(shards, "SHARD_BYTES", 1 << 19)
    monkeypatch.setattr(shard_shuffle, "LEAST_POOL_SHARDS", 4)

    def use(name):
        monkeypatch.setenv("DATAMODULES_CACHE", str(tmp_path / name))
        return tmp_path / name

    return use


def bytes_on_disk(folder):
    """Holds the mirror's lock, or it could count both a shard and the one that evicts it."""
    total = 0
    with ExitStack() as held:
        for counter in list(folder.rglob(local_disk._USED_BYTES)):
            held.enter_context(locks.locked_file(counter))
        for parent, _, names in os.walk(folder):
            for name in names:
                with suppress(FileNotFoundError):  # A finished download has been renamed.
                    total += os.stat(os.path.join(parent, name)).st_blocks * 512
    return total


def objects_in(bucket):
    """The size of each, by its path and the time when it was written."""
    found = ((path, path.stat()) for path in bucket.rglob("*") if path.is_file())
    return {(path, status.st_mtime_ns): status.st_size for path, status in found}


def uploaded_since(before, bucket):
    return sum(size for key, size in objects_in(bucket).items() if key not in before)
