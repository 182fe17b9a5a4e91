"""Hashes the stored rows of a `datasets.Dataset`, without decoding or transforming them."""

from collections.abc import Iterator
from typing import Any

import msgspec
import numpy as np
import pyarrow
import xxhash

from datamodules.arrays.derived import cached_results
from datamodules.cache import Cache
from datamodules.loading.augmented import LABEL_KEYS
from datamodules.sources.hub import dataset_identity, dataset_stamp

_ROWS_AT_ONCE = 256
_MEDIA_FEATURES = ("Image", "Audio", "Video")
# Copies of a row usually differ in these columns.
_ID_COLUMNS = ("id", "idx", "index", "uid", "uuid", "__index_level_0__")


def row_hashes(dataset: Any, cache: Cache) -> np.ndarray | None:
    """A uint64 for each row, which rows with equal inputs share. None if it has no inputs."""
    media = [n for n, kind in dataset.features.items() if type(kind).__name__ in _MEDIA_FEATURES]
    others = [n for n in dataset.column_names if n.lower() not in (*LABEL_KEYS, *_ID_COLUMNS)]
    names = media or others
    if not names or not len(dataset):
        return None

    def hash_all() -> Iterator[dict[str, np.ndarray]]:
        encode = msgspec.msgpack.Encoder(enc_hook=_plain).encode
        for table in dataset.with_format("arrow").select_columns(names).iter(_ROWS_AT_ONCE):
            rows = zip(*(_cells(table[name], name in media) for name in names), strict=True)
            hashes = [xxhash.xxh3_64_intdigest(encode(row)) for row in rows]
            yield {"hashes": np.array(hashes, np.uint64)}

    if not dataset.cache_files:  # It lies in memory, so it is small.
        return np.concatenate([result["hashes"] for result in hash_all()])
    source, stamp = dataset_identity(dataset), dataset_stamp(dataset)
    cached = cached_results(cache, "row-hashes", source, {}, stamp, hash_all)
    return np.array(cached["hashes"].array)


def _cells(column: pyarrow.ChunkedArray, is_media: bool) -> list[Any]:
    if is_media:  # A file is known by its content, whatever it was called.
        return [cell and (cell["bytes"] or cell["path"]) for cell in column.to_pylist()]
    if pyarrow.types.is_list(column.type) and not column.combine_chunks().flatten().null_count:
        return column.to_numpy().tolist()  # This makes no Python object of each token.
    return column.to_pylist()


def _plain(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return value.tolist() if value.dtype == object else value.tobytes()
    return str(value)
