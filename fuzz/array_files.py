"""Fuzzes the readers of .npy and .npz files, and the passes over what they give."""

import io
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from datamodules import MemmapDataModule
from fuzz import harness


def _saved(save: Callable[..., None], *arrays: Any, **named: Any) -> bytes:
    stream = io.BytesIO()
    save(stream, *arrays, **named)
    return stream.getvalue()


_X, _Y = np.arange(120).reshape(20, 2, 3) / 7, np.arange(20) % 3
EXAMPLES = [
    _saved(np.save, _X),
    _saved(np.save, np.asfortranarray(_X.astype(">i2"))),
    _saved(np.save, np.rec.fromarrays([_X[:, 0, 0], _Y.astype("U3")], [("x", "f8"), ("y", "U3")])),
    _saved(np.savez, x=_X.astype("f2"), y=_Y),
    _saved(np.savez_compressed, x=_X.astype("u1"), y=_Y / 2),
]
TOKENS = [
    *(b"-", b"0", b"9" * 19, b",", b"()", b"(2,)", b"True", b"'", b"[", b"PK", b".npy"),
    *(b"<c8", b"|b1", b"|O", b"|V0", b"<U0", b"|S2", b"<M8[s]", b"<f16", b"<u8", b"''"),
]


def read(data: bytes, folder: Path) -> None:
    path = folder / ("arrays.npz" if data.startswith(b"PK") else "array.npy")
    path.unlink(missing_ok=True)  # An earlier input may still be mapped.
    path.write_bytes(data)
    labels = "y" if b"'y'" in data or b"y.npy" in data else None
    module = MemmapDataModule(path, labels, normalize="standard", num_workers=0, cache_dir=folder)
    module.summary()
    for _ in module.train_dataloader():
        pass


if __name__ == "__main__":
    harness.run(read, EXAMPLES, TOKENS)
