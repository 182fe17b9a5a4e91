"""Finds array files and maps them: `.npy`, `.npz` and raw binary. Nothing is ever unpickled."""

import io
import lzma
import math
import os
import re
import shutil
import struct
import zipfile
import zlib
from dataclasses import dataclass
from numbers import Integral
from pathlib import Path
from tokenize import TokenError
from typing import Any

import numpy as np
from numpy.lib import format as npy

from datamodules.arrays.shard import Shard, map_file
from datamodules.cache import Cache, Draft, Mapped
from datamodules.common.names import splits_of_paths
from datamodules.errors import DataError
from datamodules.sources.backends import open_copy
from datamodules.sources.files import File
from datamodules.sources.finding import Address, find_files
from datamodules.sources.ledger import Ledger

SUFFIXES = (".npy", ".npz", ".bin", ".dat", ".raw", ".memmap", ".mmap")
_TABLES = (".csv", ".tsv", ".parquet", ".xlsx", ".json", ".jsonl", ".txt")
_MEMBER = re.compile(r"(.*\.npz):(.+)", re.IGNORECASE)
_ZIP_HEADER = struct.Struct("<26xHH")  # It ends with the lengths of two fields that follow.

_LONGEST_HEADER = 1 << 14  # NumPy refuses any of over 10,000 bytes.
# An unknown method or a password is a RuntimeError, and an offset outside the file an OSError.
_ZIP_ERRORS = (
    *(zipfile.BadZipFile, zlib.error, lzma.LZMAError, struct.error),
    *(EOFError, OSError, RuntimeError, ValueError),
)
_UNPACKED = "array.npy"

# How other formats start. Read as raw numbers, they would give nonsense.
_SIGNATURES = {
    "a file of torch.save, or a zip archive": rb"PK\x03\x04|\x80\x02\x8a\x0a|\x80[\x04\x05]\x95",
    "a file of another library": rb'\x89HDF\r\n|MATLAB |ARROW1|PAR1\x15|GGUF|MMIDIDX|.{4}\0{4}\{"',
    "compressed": rb"\x1f\x8b\x08[\x00\x08]|\x28\xb5\x2f\xfd|\xfd7zXZ|BZh91AY",
    "a Git LFS pointer (run `git lfs pull`)": rb"version https://git-lfs",
}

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


def split_member(name: str) -> tuple[str, str | None]:
    """The file and the array that "a.npz:x" names. Any other name is just a file."""
    match = _MEMBER.fullmatch(name)
    return (match[1], match[2]) if match and not os.path.exists(name) else (name, None)


def find_arrays(given: Address, ledger: Ledger) -> list[tuple[File, str | None]]:
    """The files of a path, folder or glob, each with the member that "a.npz:x" names."""
    name, member = split_member(File.at(given).path)
    found = find_files(name, SUFFIXES, natural=True, recursive=False)
    found.name_skipped(ledger)
    if found.kind == "folder" and len({re.sub(r"\d+", "", name) for name in found.names}) > 1:
        raise DataError(
            f"{name} holds files that are not numbered shards of one array: "
            f"{', '.join(found.names[:6])}. Name one, or give a glob or a list."
        )
    by_split = dict(zip(splits_of_paths(found.names), found.names, strict=True))
    if len(by_split) > 1 and (held_out := by_split.get("val") or by_split.get("test")):
        other = next(name for name in by_split.values() if name != held_out)
        raise DataError(
            f"{name} matches {held_out} as well as {other}, which belongs to another split. "
            "Give a glob for each of data, val and test, or a list if they are one array."
        )
    return [(file, member) for file in found.files]


def is_npy(path: File) -> bool:
    return path.head(len(npy.MAGIC_PREFIX)) == npy.MAGIC_PREFIX


def map_source(path: File) -> Mapped:
    """What lies on a server or in an archive is mapped from a copy in the cache."""
    return map_file(Path(path)) if path.is_on_disk else path.cached_copy()


def open_file(
    path: File, member: str | None, raw: RawFormat, cache: Cache, ledger: Ledger
) -> Shard | Named:
    """The array in a file, or by name if it holds several."""
    if path.suffix == ".npz":
        members = _open_npz(path, member, cache, ledger)
        return next(iter(members.values())) if len(members) == 1 else members
    if (path.suffix == ".npy" and raw.dtype is None) or is_npy(path):
        return _open_npy(map_source(path), str(path))
    return open_raw(path, raw)


def open_raw(path: File, raw: RawFormat) -> Shard:
    file = map_source(path)
    for kind, start in _SIGNATURES.items():
        if re.match(start, file[:32].tobytes(), re.DOTALL):
            raise DataError(f"{path} is {kind}, not raw numbers. Save its values with np.save.")
    if raw.shape is None or raw.dtype is None or path.suffix in _TABLES:
        raise DataError(
            f"{path} is no .npy or .npz file. If it is raw binary, give its shape and dtype, as in "
            "shape=(-1, 64), dtype='float32', or label_dtype if it holds labels. A table must be "
            "the whole of data, val, test or predict, and may need column_names=."
        )
    size, row_bytes = len(file), math.prod(raw.shape[1:]) * raw.dtype.itemsize
    if size % row_bytes:
        raise DataError(
            f"{path} has {size:,} bytes, but shape {raw.shape} of {raw.dtype} needs rows of "
            f"{row_bytes:,} bytes. Check the shape and dtype, and that the file is whole."
        )
    shape = (size // row_bytes, *raw.shape[1:])
    return Shard.in_file(file, str(path), 0, raw.dtype, shape)


def _open_npy(file: Mapped, name: str, start: int = 0, stop: int | None = None) -> Shard:
    with io.BytesIO(file[start : start + _LONGEST_HEADER].tobytes()) as stream:
        try:
            old = npy.read_magic(stream) == (1, 0)
            read_header = npy.read_array_header_1_0 if old else npy.read_array_header_2_0
            shape, fortran, dtype = read_header(stream)
            np.broadcast_to(False, shape)  # It raises if no array can have that shape.
        except (ValueError, TypeError, SyntaxError, RecursionError, TokenError):
            raise DataError(
                f"{name} has no valid .npy header. If np.memmap or tofile wrote it, give its shape "
                "and dtype. Otherwise save it again with np.save."
            ) from None
        offset = start + stream.tell()
    if dtype.hasobject:
        raise DataError(
            f"{name} holds Python objects, and loading them could run code. Save numbers or text "
            "instead, as in np.save(path, array.astype('float32')) or astype(str)."
        )
    size, needed = min(stop or len(file), len(file)) - offset, math.prod(shape) * dtype.itemsize
    if size != needed:
        cause = "It was cut short" if size < needed else "More was appended to it"
        raise DataError(
            f"{name} has {size:,} bytes of data, but its shape {shape} of {dtype} needs "
            f"{needed:,}. {cause}: copy or save it again."
        )
    shard = Shard.in_file(file, name, offset, dtype, shape[::-1] if fortran else shape)
    return shard.view(shard.array.T) if fortran else shard


def _open_npz(path: File, wanted: str | None, cache: Cache, ledger: Ledger) -> Named:
    try:
        source = path.path if path.is_on_disk else open_copy(path.cached_copy())
        with zipfile.ZipFile(source) as archive:
            infos = {i.filename[:-4]: i for i in archive.infolist() if i.filename.endswith(".npy")}
            if not infos or wanted not in (None, *infos):
                raise DataError(f"{path} holds no array {wanted or ''}, only {list(infos)}.")
            keys = list(ledger.open(infos))
            if wanted:  # The caller takes those off the list again that any argument reads.
                ledger.close((f"{path.name}:{key}" for key in keys), "array", str(path))
                keys = [wanted]
            if not keys:
                raise DataError(f"ignore names all the arrays of {path}: {list(infos)}.")
            return {key: _open_member(path, archive, infos[key], cache) for key in keys}
    except DataError:
        raise
    except _ZIP_ERRORS as error:
        raise DataError(f"{path} is not a whole .npz file ({error}). Copy it again.") from None


def _open_member(
    path: File, archive: zipfile.ZipFile, info: zipfile.ZipInfo, cache: Cache
) -> Shard:
    def unpack(draft: Draft) -> dict[str, int]:
        draft.require_space(info.file_size)
        with archive.open(info) as packed, (draft.folder / _UNPACKED).open("wb") as unpacked:
            shutil.copyfileobj(packed, unpacked, 1 << 20)
        return {}

    name = f"{path}:{info.filename[:-4]}"
    if info.compress_type != zipfile.ZIP_STORED:
        settings = {"member": info.filename}
        entry = cache.entry("npz", path.identity, settings, path.stamp(), unpack, [_UNPACKED])
        return _open_npy(entry.mapped(_UNPACKED, np.uint8), name)
    file = map_source(path)
    header = file[info.header_offset : info.header_offset + _ZIP_HEADER.size]
    lengths = _ZIP_HEADER.unpack(header.tobytes())
    start = info.header_offset + _ZIP_HEADER.size + sum(lengths)
    return _open_npy(file, name, start, start + info.file_size)
