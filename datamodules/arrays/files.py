"""Finds array files and maps them: `.npy`, `.npz` and raw binary. Nothing is ever unpickled."""

import glob
import math
import os
import re
import shutil
import struct
import zipfile
import zlib
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from numbers import Integral
from pathlib import Path
from tokenize import TokenError
from typing import Any

import numpy as np
from numpy.lib import format as npy

from datamodules.arrays.shard import Shard, map_file
from datamodules.cache import Cache, Draft, file_stamp
from datamodules.errors import DataError, MissingFileError

SUFFIXES = (".npy", ".npz", ".bin", ".dat", ".raw", ".memmap", ".mmap")
_TABLES = (".csv", ".tsv", ".parquet", ".xlsx", ".json", ".jsonl", ".txt")
_MEMBER = re.compile(r"(.*\.npz):(.+)", re.IGNORECASE)
_ZIP_HEADER = struct.Struct("<26xHH")  # It ends with the lengths of two fields that follow.

Named = dict[str, Shard]


@dataclass(frozen=True)
class RawFormat:
    """What the user says that a file holds. The first of `shape` may be -1."""

    shape: tuple[int, ...] | None = None
    dtype: np.dtype | None = None

    @classmethod
    def parse(cls, shape: Any, dtype: Any) -> "RawFormat":
        if shape is not None:
            sizes = tuple(shape) if isinstance(shape, list | tuple) else (shape,)
            whole = sizes and all(isinstance(size, Integral) for size in sizes)
            if not whole or sizes[0] < -1 or any(size < 1 for size in sizes[1:]):
                raise DataError(f"shape must be like (1000, 64), or (-1, 64), not {shape!r}.")
            shape = tuple(map(int, sizes))
        return cls(shape, None if dtype is None else number_type("dtype", dtype))


def number_type(argument: str, dtype: Any) -> np.dtype:
    """A NumPy type from its name, or from a NumPy or torch type."""
    try:
        found = np.dtype(str(dtype)[6:] if str(dtype).startswith("torch.") else dtype)
    except (TypeError, ValueError, SyntaxError):
        found = None
    if found is None or found.kind not in "biufc":
        raise DataError(f"{argument} must be a NumPy number type such as 'float32', not {dtype!r}.")
    return found


def natural_key(path: object) -> list[Any]:
    """Sorts "x_2" before "x_10"."""
    pieces = re.split(r"(\d+)", str(path))
    return [[int(piece) if at % 2 else piece for at, piece in enumerate(pieces)], str(path)]


def find_files(given: str | os.PathLike[str]) -> list[tuple[Path, str | None]]:
    """The files of a path, folder or glob, each with the member that "a.npz:x" names."""
    name, member = os.path.expanduser(given), None
    if not os.path.exists(name) and (match := _MEMBER.fullmatch(name)):
        name, member = match.groups()
    paths: Iterable[Path]
    if os.path.isfile(name):
        return [(Path(name), member)]
    if os.path.isdir(name):
        paths = (path for path in Path(name).iterdir() if path.suffix.lower() in SUFFIXES)
    else:
        paths = map(Path, glob.glob(name, recursive=True))
    files = [path for path in paths if path.is_file() and not path.name.startswith(".")]
    if not files:
        raise MissingFileError(f"No array file matches {name}. Check the path.")
    if os.path.isdir(name) and len({re.sub(r"\d+", "", path.name) for path in files}) > 1:
        names = ", ".join(sorted(path.name for path in files)[:6])
        raise DataError(
            f"{name} holds files that are not numbered shards of one array: {names}. "
            "Name one, or give a glob or a list."
        )
    return [(path, member) for path in sorted(files, key=natural_key)]


def is_npy(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(len(npy.MAGIC_PREFIX)) == npy.MAGIC_PREFIX


def open_file(path: Path, member: str | None, raw: RawFormat, cache: Cache) -> Shard | Named:
    """The array in a file, or by name if it holds several."""
    if path.suffix.lower() == ".npz":
        members = _open_npz(path, member, cache)
        return next(iter(members.values())) if len(members) == 1 else members
    if (path.suffix.lower() == ".npy" and raw.dtype is None) or is_npy(path):
        return _open_npy(path, str(path))
    return open_raw(path, raw)


def open_raw(path: Path, raw: RawFormat, header_bytes: int = 0) -> Shard:
    if path.suffix.lower() in _TABLES:
        raise DataError(
            f"{path} is not an array file. Read it with pandas, and pass the DataFrame."
        )
    if raw.shape is None or raw.dtype is None:
        raise DataError(
            f"{path} is no .npy or .npz file. If it is raw binary, give its shape and dtype, as in "
            "shape=(-1, 64), dtype='float32', or label_dtype if it holds labels."
        )
    file = map_file(path)
    size, row_bytes = len(file) - header_bytes, math.prod(raw.shape[1:]) * raw.dtype.itemsize
    if size % row_bytes:
        needs = f"rows of {row_bytes:,} bytes"
        needs += f", {raw.shape[0] * row_bytes:,} in all" if raw.shape[0] >= 0 else ""
        raise DataError(
            f"{path} has {size:,} bytes, but shape {raw.shape} of {raw.dtype} needs {needs}. "
            "Check the shape and dtype, and that the file is whole."
        )
    shape = (size // row_bytes, *raw.shape[1:])
    return Shard.in_file(file, str(path), header_bytes, raw.dtype, shape)


def _open_npy(path: Path, name: str, start: int = 0, stop: int | None = None) -> Shard:
    with path.open("rb") as stream:
        stream.seek(start)
        try:
            old = npy.read_magic(stream) == (1, 0)
            read_header = npy.read_array_header_1_0 if old else npy.read_array_header_2_0
            shape, fortran, dtype = read_header(stream)
        except (ValueError, SyntaxError, TokenError):
            raise DataError(
                f"{name} has no valid .npy header. If np.memmap or tofile wrote it, give its shape "
                "and dtype. Otherwise save it again with np.save."
            ) from None
        offset = stream.tell()
    if dtype.hasobject:
        raise DataError(
            f"{name} holds Python objects, and loading them could run code. Save numbers or text "
            "instead, as in np.save(path, array.astype('float32')) or astype(str)."
        )
    file = map_file(path)
    size, needed = (stop or len(file)) - offset, math.prod(shape) * dtype.itemsize
    if size != needed:
        cause = "It was cut short" if size < needed else "More was appended to it"
        raise DataError(
            f"{name} has {size:,} bytes of data, but its shape {shape} of {dtype} needs "
            f"{needed:,}. {cause}: copy or save it again."
        )
    shard = Shard.in_file(file, name, offset, dtype, shape[::-1] if fortran else shape)
    return shard.view(shard.array.T) if fortran else shard


def _open_npz(path: Path, wanted: str | None, cache: Cache) -> Named:
    try:
        with zipfile.ZipFile(path) as archive:
            infos = {i.filename[:-4]: i for i in archive.infolist() if i.filename.endswith(".npy")}
            if not infos or wanted not in (None, *infos):
                raise DataError(f"{path} holds no array {wanted or ''}, only {list(infos)}.")
            keys = [wanted] if wanted else infos
            return {key: _open_member(path, archive, infos[key], cache) for key in keys}
    except (zipfile.BadZipFile, zlib.error, EOFError, struct.error) as error:
        raise DataError(f"{path} is not a whole .npz file ({error}). Copy it again.") from None


def _open_member(
    path: Path, archive: zipfile.ZipFile, info: zipfile.ZipInfo, cache: Cache
) -> Shard:
    name = f"{path}:{info.filename[:-4]}"
    if info.compress_type != zipfile.ZIP_STORED:
        settings, unpack = {"member": info.filename}, partial(_unpack, archive, info)
        entry = cache.entry("npz", str(path.resolve()), settings, file_stamp([path]), unpack)
        return _open_npy(entry.folder / "array.npy", name)
    with path.open("rb") as stream:
        stream.seek(info.header_offset)
        lengths = _ZIP_HEADER.unpack(stream.read(_ZIP_HEADER.size))
    start = info.header_offset + _ZIP_HEADER.size + sum(lengths)
    return _open_npy(path, name, start, start + info.file_size)


def _unpack(archive: zipfile.ZipFile, info: zipfile.ZipInfo, draft: Draft) -> dict[str, int]:
    draft.require_space(info.file_size)
    with archive.open(info) as packed, (draft.folder / "array.npy").open("wb") as unpacked:
        shutil.copyfileobj(packed, unpacked, 1 << 20)
    return {"bytes": info.file_size}
