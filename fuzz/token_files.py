"""Fuzzes the readers of nanoGPT, llm.c, lit-gpt, Megatron and .npy token files."""

import io
import struct
from pathlib import Path

import numpy as np

from datamodules import TokenDataModule
from fuzz import harness

_IDS = (np.arange(1, 91) * 37 % 300).astype("<u2")
_IDS[9::10] = 0
_npy = io.BytesIO()
np.save(_npy, _IDS.reshape(9, 10).astype("<i4"))
EXAMPLES = [
    _IDS.tobytes(),
    struct.pack("<iiI1012x", 20240520, 1, 90) + _IDS.tobytes(),
    struct.pack("<7sQBQ", b"LITPKDS", 1, 8, 100) + _IDS.tobytes() + bytes(20),
    struct.pack("<9sQBQQ3i3q3q", b"MMIDIDX", 1, 8, 3, 3, 10, 20, 60, 0, 20, 60, 0, 2, 3),
    _npy.getvalue(),
]
TOKENS = [b"LITPKDS", b"\1", b"\4", b"\5", b"\x0a", b"-", b"()", b"0", struct.pack("<i", 20240801)]


def read(data: bytes, folder: Path) -> None:
    tokens, index = folder / "tokens.bin", folder / "tokens.idx"
    for path in (tokens, index):
        path.unlink(missing_ok=True)  # An earlier input may still be mapped.
    if data.startswith(b"MMID"):
        index.write_bytes(data)
        data = _IDS.tobytes()
    tokens.write_bytes(data)
    module = TokenDataModule(
        tokens, 16, isolate_documents=True, eos_token_id=0, num_workers=0, cache_dir=folder
    )
    for batch in module.train_dataloader():
        assert batch["input_ids"].shape[1] == 16 and batch["input_ids"].min() >= 0


if __name__ == "__main__":
    harness.run(read, EXAMPLES, TOKENS)
