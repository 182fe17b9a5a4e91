"""Hands tokenised chats to other trainers."""

from typing import Any

import numpy as np

from datamodules.text.batches import NO_LOSS
from datamodules.text.chat.store import ChatStore

_TOKENS_AT_ONCE = 1 << 22


def as_dataset(store: ChatStore, rows: np.ndarray) -> Any:
    """A `datasets.Dataset` in memory, with the `input_ids` and `labels` of these rows."""
    import datasets
    import pyarrow
    from xxhash import xxh3_64

    blocks = np.cumsum(store.table["length"][rows], dtype=np.int64) // _TOKENS_AT_ONCE
    tables, content = [], xxh3_64()
    for some in np.split(rows, np.flatnonzero(np.diff(blocks)) + 1):
        ids, has_loss, lengths = store.read(some)
        ids = ids.astype(np.int32)
        bounds = np.concatenate([[0], np.cumsum(lengths)]).astype(np.int32)
        columns = {"input_ids": ids, "labels": np.where(has_loss, ids, np.int32(NO_LOSS))}
        lists = {name: pyarrow.ListArray.from_arrays(bounds, v) for name, v in columns.items()}
        tables.append(pyarrow.table(lists))
        for array in (bounds, *columns.values()):
            content.update(array.data)
    # Without a fingerprint, `datasets` would pickle the whole table to make one.
    return datasets.Dataset(pyarrow.concat_tables(tables), fingerprint=content.hexdigest())
