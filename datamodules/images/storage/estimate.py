"""How large a cache will be, and so how to store it, from a sample of headers."""

from functools import partial

import numpy as np

from datamodules.images.formats import format_of
from datamodules.images.samples.originals import Originals
from datamodules.images.storage import store
from datamodules.images.storage.decode import read_shape
from datamodules.images.storage.ingest import DecodeSettings, Policy, encoding_for
from datamodules.loading.threads import map_on_threads

LARGEST_AUTO_RAW_BYTES = 4_000_000_000
FEWEST_SAMPLES, MOST_SAMPLES = 4, 200
JPEG_SHARE = 0.15  # Of the pixels' size, for a detailed photo at the default quality.
INDEX_SHARE = 0.15  # Of a JPEG's size.
_THREADS = 8  # Each file may take a request.


def choose_policy(storage: Policy | str, originals: Originals, decoding: DecodeSettings) -> Policy:
    """What "auto" means for this data. Nothing about the machine counts."""
    if decoding.full_depth:
        return "raw"
    if storage != "auto":
        return storage  # type: ignore[return-value]
    raw_bytes = stored_bytes(originals, np.arange(len(originals.names)), decoding, "raw")
    return "raw" if raw_bytes <= LARGEST_AUTO_RAW_BYTES else "mixed"


def stored_bytes(
    originals: Originals, rows: np.ndarray, decoding: DecodeSettings, policy: Policy
) -> int:
    if not len(rows):
        return 0
    count = min(FEWEST_SAMPLES + len(rows) // 50, MOST_SAMPLES, len(rows))
    sample = rows[(2 * np.arange(count) + 1) * len(rows) // (2 * count)]
    size = partial(_size, originals, decoding=decoding, policy=policy)
    sizes = list(map_on_threads(size, sample.tolist(), _THREADS, ahead=_THREADS))
    return int(np.mean(sizes) * len(rows))


def _size(originals: Originals, row: int, decoding: DecodeSettings, policy: Policy) -> float:
    try:
        data = originals.read(row)
        height, width, channels, depth = read_shape(data)
        shape = decoding.stored_shape(height, width)
    except Exception:  # The decode will say what is wrong with it.
        return 0
    if decoding.value_range is not None:
        depth = 1
    if decoding.channels != 3:
        channels = decoding.channels
    size = shape[0] * shape[1] * channels * depth
    kind = format_of(data)
    if policy == "none":
        return len(data) * INDEX_SHARE if kind == "JPEG" else 0
    if encoding_for(policy, kind, depth, shape) == store.PIXELS:
        return size
    is_kept = kind == "JPEG" and shape == (height, width)
    return len(data) * (1 + INDEX_SHARE) if is_kept else size * JPEG_SHARE
