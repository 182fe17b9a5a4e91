"""From a remote cache, every kind of bulk data is fetched ahead, and gives the right batches."""

import json
import threading
from collections import Counter

import numpy as np
import pytest

from datamodules import MemmapDataModule, TokenDataModule
from datamodules.cache import fetching, shards
from tests.cache.fetching import node  # noqa: F401
from tests.text.support import numbered_chats, usual_tokenizer
from tests.training import as_bytes, ready


@pytest.fixture
def check(node, tmp_path, monkeypatch):  # noqa: F811
    """Returns whether the order was by shards."""
    monkeypatch.setattr(shards, "SHARD_BYTES", 256)
    unplanned, read = [], fetching.ShardStore.read

    def noting_read(self, shard):
        is_ahead = threading.current_thread().name.startswith("read-ahead")
        if not (is_ahead or shard.name in self.opened):
            unplanned.append(shard)
        return read(self, shard)

    monkeypatch.setattr(fetching.ShardStore, "read", noting_read)

    def epoch(make, ids, **options):
        data = ready(make(val_split=0.2, batch_size=4, num_workers=0, **options))
        train, val = data.train_dataloader(), data.val_dataloader()
        for loader in (train, val):  # A short series is read whole with the first batch.
            next(iter(loader))
        unplanned.clear()
        samples, evaluated = [i for batch in train for i in ids(batch)], list(map(as_bytes, val))
        assert not unplanned
        return samples, evaluated, train.order.shard_rows

    def check(make, ids):
        samples, evaluated, _ = epoch(make, ids)
        remote = []
        for name in ("builder", "other"):
            node(name)
            remote.append(epoch(make, ids, cache_dir=f"file://{tmp_path}/bucket"))
        assert remote[0] == remote[1]
        assert Counter(remote[1][0]) == Counter(samples) and remote[1][1] == evaluated
        return remote[1][2] is not None

    return check


def test_each_datamodule(case, check):
    if not case.caches:
        pytest.skip("has no cache")
    check(lambda **options: case.make(**case.plain, **options), case.ids)


def test_tokenised_text(check, tmp_path):
    texts = [chat["messages"][1]["content"] * 3 for chat in numbered_chats(40)]
    path = tmp_path / "text.jsonl"
    path.write_text("\n".join(json.dumps({"text": text}) for text in texts))
    assert check(
        lambda **options: TokenDataModule(path, 16, tokenizer=usual_tokenizer(), **options),
        lambda batch: map(tuple, batch["input_ids"].tolist()),
    )


def test_a_compressed_npz(check, tmp_path):
    path = tmp_path / "data.npz"
    np.savez_compressed(path, x=np.random.default_rng(0).random((60, 20)), y=np.arange(60) % 3)
    assert check(
        lambda **options: MemmapDataModule(path, **options),
        lambda batch: map(tuple, batch["x"].tolist()),
    )
