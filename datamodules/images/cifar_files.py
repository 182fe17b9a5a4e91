"""Finding and reading a copy of CIFAR-10, in any layout that users have it in."""

import io
import pickle
import re
from itertools import product
from typing import Any

import numpy as np

from datamodules.common import limits
from datamodules.errors import DataError, MissingFileError, SourceError
from datamodules.readers.parquet import open_parquet
from datamodules.sources.files import File, unless_unreadable
from datamodules.sources.splits import splits_of_files

BATCHES = {"train": [f"data_batch_{k}" for k in range(1, 6)], "test": ["test_batch"]}
IMAGE_SHAPE = (32, 32, 3)

_NAMES = [name for names in BATCHES.values() for name in names]
_ARCHIVE = re.compile(r"cifar[-_]?10(?!0).*\.(tar\.gz|tgz|tar|zip)", re.IGNORECASE)
_IMAGE_BYTES = 32 * 32 * 3
_REMEDY = "Replace it with a whole copy, or delete it to have CIFAR-10 downloaded."

Samples = tuple[np.ndarray, np.ndarray]


def find_copy(place: File) -> list[File]:
    """The six batches, the parquet files or the archive at `place`, or in a folder below it.

    Unpacked files are preferred. The list is empty if there is no copy.
    """
    if place.is_file():
        return [place]
    folders = _folders_below(place)
    batches = _fullest_set_of_batches(folders)
    if len(batches) == len(_NAMES):
        return batches
    for folder in folders:
        # Any data set has files of these names, so the folder's own name has to tell.
        below = folder.path[len(place.path) + 1 :].lower()
        if folder == place or below == "plain_text" or ("cifar" in below and "100" not in below):
            parquet = [f for f in _in(folder) if f.suffix == ".parquet" and f.name[0] != "."]
            train, test = (_of_split(parquet, split) for split in BATCHES)
            if train and test:
                return train + test
    archives = [f for folder in folders for f in _in(folder) if _ARCHIVE.fullmatch(f.name)]
    if batches and not archives:
        _refuse_incomplete(batches[0].parent, batches)
    return archives[:1]


def read_copy(files: list[File]) -> dict[str, Samples]:
    """Images as uint8 (count, 32, 32, 3), and labels, for "train" and "test"."""
    if files[0].suffix == ".parquet":
        return {
            split: _joined([_read_parquet(file) for file in _of_split(files, split)])
            for split in BATCHES
        }
    if len(files) == 1:
        archive, files = files[0], _fullest_set_of_batches(_folders_below(files[0]))
        _refuse_incomplete(archive, files)
    *train, test = map(_read_batch, files)
    return {"train": _joined(train), "test": _joined([test])}


def _folders_below(place: File) -> list[File]:
    """`place`, its folders, and the folders inside those that can only hold CIFAR."""
    inner = _in(place, folders=True)
    searched = [folder for folder in inner if "cifar" in folder.name.lower() or place.is_file()]
    return [place, *inner, *(below for folder in searched for below in _in(folder, folders=True))]


def _in(folder: File, folders: bool = False) -> list[File]:
    with unless_unreadable():
        if folder.is_folder():
            found = folder.children()
            return [folder / name for name in sorted(found.folders if folders else found.files)]
    return []


def _fullest_set_of_batches(folders: list[File]) -> list[File]:
    """The batches of one folder and one format, in order."""
    sets = (
        [file for name in _NAMES if (file := folder / f"{name}{suffix}").is_file()]
        for folder, suffix in product(folders, ("", ".bin"))
    )
    return max(sets, key=len)


def _refuse_incomplete(place: File, batches: list[File]) -> None:
    found = {file.name.removesuffix(".bin") for file in batches}
    if missing := [name for name in _NAMES if name not in found]:
        raise MissingFileError(f"{place} lacks CIFAR-10's {', '.join(missing)}. {_REMEDY}")


def _of_split(files: list[File], split: str) -> list[File]:
    named = splits_of_files([path.name for path in files])
    return [path for path, own in zip(files, named, strict=True) if own == split]


def _read_batch(file: File) -> Samples:
    data = file.read(limit=limits.MAX_CIFAR_BATCH_BYTES)
    try:
        if file.suffix == ".bin":
            records = np.frombuffer(data, np.uint8).reshape(-1, 1 + _IMAGE_BYTES)
            pixels, labels = records[:, 1:], records[:, 0]
        else:
            batch = _ArraysOnly(io.BytesIO(data), encoding="bytes").load()
            batch = {key.decode() if isinstance(key, bytes) else key: batch[key] for key in batch}
            pixels, labels = batch["data"].array(), batch["labels"]
            labels = labels.array() if isinstance(labels, _PickledArray) else labels
        return _checked(pixels.reshape(len(pixels), 3, 32, 32).transpose(0, 2, 3, 1), labels)
    except Exception as error:  # A damaged pickle can raise nearly anything.
        raise DataError(f"{file} is not a CIFAR-10 batch ({error}). {_REMEDY}") from error


def _read_parquet(path: File) -> Samples:
    from PIL import Image

    try:
        with open_parquet(path) as parquet:
            table = parquet.read()
        cells = table["img" if "img" in table.column_names else "image"].to_pylist()
        images = np.empty((len(cells), *IMAGE_SHAPE), np.uint8)
        for pixels, cell in zip(images, cells, strict=True):
            image = Image.open(io.BytesIO(cell["bytes"]), formats=("PNG", "JPEG"))
            if image.size != IMAGE_SHAPE[:2]:
                raise ValueError(f"it has an image of size {image.size}")
            pixels[:] = np.asarray(image.convert("RGB"))
        return _checked(images, table["label"].to_numpy())
    except SourceError:
        raise
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise DataError(f"{path} is not CIFAR-10 as parquet ({error}). {_REMEDY}") from error


def _checked(images: np.ndarray, labels: Any) -> Samples:
    labels = np.asarray(labels)
    if images.dtype != np.uint8 or not len(images) or labels.shape != (len(images),):
        raise ValueError(f"it has {len(images)} {images.dtype} images and {labels.size} labels")
    if labels.dtype.kind not in "iu" or labels.min() < 0 or labels.max() > 9:
        raise ValueError("its labels are not from 0 to 9")
    return images, labels.astype(np.int64)


def _joined(batches: list[Samples]) -> Samples:
    labels = np.concatenate([labels for _, labels in batches])
    images = np.empty((len(labels), *IMAGE_SHAPE), np.uint8)
    return np.concatenate([images for images, _ in batches], out=images), labels


class _PickledType:
    """Stands in for `np.dtype` in a pickle."""

    def __init__(self, code: str | bytes, *_: Any) -> None:
        self.code = code.decode() if isinstance(code, bytes) else code

    def __setstate__(self, state: Any) -> None:
        pass


class _PickledArray:
    """Stands in for NumPy's own constructors, which can be made to treat bytes as objects."""

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        _, shape, kind, fortran, data = state
        self.arguments = data, kind, shape, "F" if fortran else "C"

    def array(self) -> np.ndarray:
        data, kind, shape, order = self.arguments
        return np.frombuffer(data, kind.code).reshape(shape, order=order)


def _latin1(text: str, _: str) -> bytes:
    return text.encode("latin1")


class _ArraysOnly(pickle.Unpickler):
    """Builds lists, dicts and arrays of numbers. Nothing that the pickle names is called."""

    def find_class(self, module: str, name: str) -> Any:
        is_numpy = module.partition(".")[0] == "numpy"
        if is_numpy and name == "dtype":
            return _PickledType
        if is_numpy and name in ("ndarray", "_reconstruct", "_frombuffer"):
            return _PickledArray
        if (module, name) == ("_codecs", "encode"):  # How protocol 2 writes bytes.
            return _latin1
        raise pickle.UnpicklingError(f"its pickle asks for {module}.{name}, which was refused")
