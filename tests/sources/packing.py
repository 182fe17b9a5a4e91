"""Makes archives and pictures in memory."""

import io
import tarfile
import zipfile

import numpy as np
from PIL import Image


def packed(name, files):
    """The bytes of an archive whose name ends like `name`."""
    buffer = io.BytesIO()
    if name.endswith(".zip"):
        with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
            for member, content in files.items():
                archive.writestr(member, content)
    else:
        method = name.rpartition(".")[2].replace("tar", "").replace("tgz", "gz")
        with tarfile.open(fileobj=buffer, mode=f"w:{method}") as archive:
            for member, content in files.items():
                info = tarfile.TarInfo(member)
                info.size = len(content)
                archive.addfile(info, io.BytesIO(content))
    return buffer.getvalue()


def pack(path, files):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(packed(path.name, files))
    return path


def picture(seed):
    buffer = io.BytesIO()
    pixels = np.random.default_rng(seed).integers(0, 256, (16, 16, 3), np.uint8)
    Image.fromarray(pixels).save(buffer, "PNG")
    return buffer.getvalue()


def class_folders(count=8, prefix=""):
    return {f"{prefix}{'ab'[n % 2]}/{n}.png": picture(n) for n in range(count)}


PLAIN = {"image_size": 16, "crop": False, "flip": False, "normalize": "unit", "val_split": 0}
PLAIN |= {"shuffle": False, "num_workers": 0}


def samples_of(dm):
    """The class of each training image, by the seed of its `picture`."""
    seeds = {np.asarray(Image.open(io.BytesIO(picture(n)))).tobytes(): n for n in range(24)}
    found = {}
    for images, labels in dm.train_dataloader():
        pixels = (images * 255).round().byte().permute(0, 2, 3, 1).numpy()
        for image, label in zip(pixels, labels, strict=True):
            found[seeds[image.tobytes()]] = label if isinstance(label, str) else dm.classes[label]
    return found
