"""Small made-up data in CIFAR-10's file layouts."""

import io
import pickle

import numpy as np
from PIL import Image

NAMES = [f"data_batch_{k}" for k in range(1, 6)] + ["test_batch"]


def made_up(per_batch=10, seed=0):
    """Images and labels for each of the six batches."""
    rng = np.random.default_rng(seed)
    images = rng.integers(1, 256, (6, per_batch, 32, 32, 3), np.uint8)
    return images, np.tile(np.arange(per_batch) % 10, (6, 1))


def planar(images):
    return images.transpose(0, 3, 1, 2).reshape(len(images), -1)


def write_python(folder, images, labels, protocol=3):
    folder = folder / "cifar-10-batches-py"
    folder.mkdir(parents=True, exist_ok=True)
    for name, x, y in zip(NAMES, images, labels, strict=True):
        batch = {b"data": planar(x), b"labels": y.tolist()}
        (folder / name).write_bytes(pickle.dumps(batch, protocol))
    return folder


def write_binary(folder, images, labels):
    folder = folder / "cifar-10-batches-bin"
    folder.mkdir(parents=True, exist_ok=True)
    for name, x, y in zip(NAMES, images, labels, strict=True):
        np.column_stack([y.astype(np.uint8), planar(x)]).tofile(folder / f"{name}.bin")
    return folder


def write_parquet(folder, images, labels):
    import pyarrow as pa
    import pyarrow.parquet as pq

    def png(image):
        Image.fromarray(image).save(buffer := io.BytesIO(), "PNG")
        return {"bytes": buffer.getvalue(), "path": None}

    folder.mkdir(parents=True, exist_ok=True)
    for split, part in (("train", slice(5)), ("test", slice(5, 6))):
        columns = {
            "img": list(map(png, np.concatenate(images[part]))),
            "label": labels[part].ravel(),
        }
        pq.write_table(pa.table(columns), folder / f"{split}-00000-of-00001.parquet")
    return folder
