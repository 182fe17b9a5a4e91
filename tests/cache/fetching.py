"""Makes small data behave like large data in a remote cache."""

import pytest

from datamodules.cache import entries, fetch_ahead, fetching
from datamodules.loading import shard_shuffle


@pytest.fixture
def node(tmp_path, monkeypatch):
    """Goes over to the machine with this name, and returns its local folder."""
    monkeypatch.setattr(entries, "MOST_BULK_BYTES_VERIFIED_ON_OPENING", 0)
    monkeypatch.setattr(fetch_ahead, "SHARD_BYTES", 1 << 19)
    monkeypatch.setattr(shard_shuffle, "LEAST_POOL_SHARDS", 4)
    pauses = [0] * len(fetching.RETRY_PAUSES_SECONDS)
    monkeypatch.setattr(fetching, "RETRY_PAUSES_SECONDS", pauses)

    def use(name):
        monkeypatch.setenv("DATAMODULES_CACHE", str(tmp_path / name))
        return tmp_path / name

    return use
