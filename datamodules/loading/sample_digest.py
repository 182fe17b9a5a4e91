"""Tells whether two of the user's samples are equal, whatever they are made of."""

import io
import pickle
from typing import Any

import torch
import xxhash


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return NotImplemented
        # A tensor's own pickle holds its address in memory.
        flat = value.detach().cpu().to_dense().reshape(-1).contiguous()
        return tuple, ((tuple(value.shape), flat.view(torch.uint8).numpy().tobytes()),)


def sample_digest(sample: Any) -> int:
    """A number that is the same for equal samples, also in another process."""
    pickler = _Pickler(pickled := io.BytesIO())
    pickler.fast = True  # Without it, the bytes would show which equal parts are one object.
    pickler.dump(sample)
    return xxhash.xxh3_64_intdigest(pickled.getbuffer()) >> 1
