"""Small image folders for tests, and ways to look at what a DataModule made of them."""

import io
import os
import zlib
from pathlib import Path

import numpy as np
from PIL import Image

from datamodules import ImageFolderDataModule


def picture(seed, height=12, width=16):
    """Smooth, colourful pixels that no other seed gives."""
    seed = zlib.crc32(str(seed).encode())
    corners = np.random.default_rng(seed).integers(0, 256, (3, 4, 3), np.uint8)
    return Image.fromarray(corners).resize((width, height), Image.Resampling.BICUBIC)


def encoded(image, kind="PNG", **options):
    buffer = io.BytesIO()
    image.save(buffer, kind, **options)
    return buffer.getvalue()


def write(root, *names):
    """A distinct PNG, whatever its extension, for each name."""
    for name in names:
        put(root / name, encoded(picture(name)))
    return root


def put(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, Image.Image):
        content.save(path)
    else:
        path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def plain(root, *arguments, **options):
    """Every image as it is, in order."""
    defaults = {"image_size": 8, "normalize": "raw", "crop": False, "flip": False, "shuffle": False}
    defaults |= {"num_workers": 0, "batch_size": 1000} | (
        {} if "fold" in options else {"val_split": 0}
    )
    return ImageFolderDataModule(root, *arguments, **defaults | options)


def any_classes(root, *arguments, **options):
    """As `plain`, for tests of pixels, whose images may all lie in one folder."""
    return plain(root, *arguments, task="classification", **options)


def short(dm, item):
    return (
        os.path.relpath(item, dm.root)
        if isinstance(dm.root, Path) and os.path.isabs(item)
        else item
    )


def names_in(dm, split="train"):
    data = dm.parts[split]
    return [short(dm, item) for item in data.names_of(data.rows.array())]


def labels_in(dm, split="train"):
    """For each image of a split, the class or the set of classes that its batch gives it."""
    ((_, y),) = getattr(dm, f"{split}_dataloader")()
    if y.ndim == 1:
        labels = [dm.classes[label] for label in y.tolist()]
    else:
        labels = [{dm.classes[i] for i in np.flatnonzero(row.numpy())} for row in y]
    return dict(zip(names_in(dm, split), labels, strict=True))


def reported(dm, action="dropped"):
    return {short(dm, issue.item): issue.issue for issue in dm.report if issue.action == action}


def pixels_of(dm):
    """Each file's evaluation view, as (height, width, channels)."""
    return {
        short(dm, item): image.permute(1, 2, 0).numpy()
        for x, index in dm.predict_dataloader()
        for item, image in zip(dm.items(index), x, strict=True)
    }


def decibels(one, other):
    error = np.mean((np.asarray(one, float) - np.asarray(other, float)) ** 2)
    return 10 * np.log10(255**2 / max(error, 1e-9))
