"""Lists the pictures that a data set's rows name or hold, before any chat is tokenised."""

import os
import pickle
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from datamodules.cache import Blobs, Cache, Draft, Entry, Unit, UnitResult, write_blobs
from datamodules.cache.listings import Listed
from datamodules.common.access import current_access
from datamodules.errors import DataError, MissingFileError
from datamodules.images.formats import Unavailable, Unreadable, read_file, refuse_large
from datamodules.images.samples.originals import is_denied
from datamodules.loading.hashing import hash_names
from datamodules.readers.origins import Namer, Origin
from datamodules.sources.backends import size_in
from datamodules.sources.files import File, ListedFiles, absolute, map_files, unless_unreadable
from datamodules.text.chat.formats.chat import BadChat
from datamodules.text.chat.formats.names import RowFormat
from datamodules.text.chat.formats.pictures import PICTURE_COLUMNS, PictureReader, PictureSource
from datamodules.text.chat.formats.reader import ChatReader
from datamodules.text.parallel import map_on_processes

_VERSION = 3
_NOT_FETCHED = "not fetched"
_LINE = np.dtype([("key", "u8"), ("is_path", "?")])


def folder_of(namer: Namer) -> str:
    """The folder of the data file whose rows these are; "" for rows in memory."""
    return File(namer.origin).parent.identity if namer.is_file else ""


def key_of(source: PictureSource, folder: str) -> int:
    return xxhash.xxh3_64_intdigest(_as_blob(source, folder))


def _as_blob(source: PictureSource, folder: str) -> bytes:
    if isinstance(source, bytes):
        return source
    return f"{folder}\0{source}".encode(errors="surrogatepass")


class ChatOriginals:
    """Each distinct picture's file, for the image cache.

    Args:
        listed: From `_list`.
        entry: Holds the pictures that lie in the data itself. None if the source is missing.

    Attributes:
        keys: From `key_of`, ascending.
        positions: Where each first appears in the data. It also numbers the entry's blobs.
        names: Each one's path, or "" for a picture that lies in the data itself.
        versions: A uint64 for each, which changes when the picture does.
        marked_origins: The names of the origins whose rows mark their pictures' places.
    """

    def __init__(self, listed: Listed, entry: Entry | None) -> None:
        table = listed.tables["pictures"]
        self.keys, self.positions = table["key"].to_numpy(), table["blob"].to_numpy()
        self.names: Sequence[str] = table["name"].to_pylist()
        stamps = table["stamp"].to_pylist()
        self.versions = hash_names(f"{key} {s}" for key, s in zip(self.keys, stamps, strict=True))
        self.marked_origins = set(listed.details["marked"])
        self._files = ListedFiles(self.names, stamps, current_access())
        self._blobs = None if entry is None else Blobs(entry)

    def read(self, row: int) -> bytes:
        path, stamp = self.names[row], self._files.stamps[row]
        if self._blobs is None:
            raise MissingFileError(f"{path or 'A picture'} is needed, but only its cache is here.")
        if not path:
            return self._blobs[int(self.positions[row])].tobytes()
        if stamp == _NOT_FETCHED:
            raise Unreadable("a URL, which is not fetched; download it, and give its path")
        if stamp and not os.path.exists(path):
            refuse_large(size_in(stamp))
            return self._files.read(row)
        if "\0" in path or not os.path.lexists(path):
            raise Unavailable("a missing file")
        return read_file(path)

    def denied(self) -> np.ndarray:
        files = zip(self.names, self._files.stamps, strict=True) if self._blobs is not None else ()
        return np.flatnonzero([bool(stamp) and is_denied(path) for path, stamp in files])


def list_pictures(
    cache: Cache, source: str, origins: Sequence[Origin], row_format: RowFormat, workers: int | None
) -> ChatOriginals:
    entry = None

    def look() -> Listed:
        nonlocal entry
        settings = {"version": _VERSION, "rows": row_format.key()}
        stamp = [[origin.identity, origin.stamp] for origin in origins]
        build = partial(_read_rows, origins, row_format, workers)
        entry = cache.entry("chat-pictures", source, settings, stamp, build)
        return _list(entry, origins)

    listed = cache.listings.listed("pictures", row_format.key(), look)
    return ChatOriginals(listed, entry)


def _read_rows(
    origins: Sequence[Origin], row_format: RowFormat, workers: int | None, draft: Draft
) -> dict[str, Any]:
    origin_of_unit: list[int] = []

    def units() -> Iterator[Unit]:
        for number, origin in enumerate(origins):
            folder = folder_of(origin.namer)
            chunks = origin.chunks((*row_format.known_columns, *PICTURE_COLUMNS))
            # The empty chunk makes sure that the entry has its files.
            for pickled in map(pickle.dumps, chain([()], chunks)):
                origin_of_unit.append(number)
                yield Unit([folder, xxhash.xxh3_128_hexdigest(pickled)], (folder, pickled))

    work = partial(_read_chunk, draft.inbox, row_format)
    built = draft.build_units(units(), work, map_here=partial(map_on_processes, workers=workers))
    pairs = zip(origin_of_unit, built, strict=True)
    return {"marked": sorted({number for number, unit in pairs if unit.details["marks"]})}


def _read_chunk(inbox: Path, row_format: RowFormat, task: tuple[str, bytes]) -> UnitResult:
    folder, pickled = task
    pictures = PictureReader()
    # Whatever is wrong with a row is reported when it is read again, to be tokenised.
    reader = ChatReader(row_format, lambda role, key: True, takes_prompts=True, pictures=pictures)
    sources: dict[PictureSource, None] = {}
    for _, row in pickle.loads(pickled):
        with suppress(BadChat, DataError, UnicodeEncodeError, RecursionError):
            reader.read(row)
        sources |= dict.fromkeys(pictures.sources)
    lines = [(key_of(source, folder), isinstance(source, str)) for source in sources]
    blobs = write_blobs(inbox, (_as_blob(source, folder) for source in sources))
    return UnitResult(
        {"pictures.npy": np.array(lines, _LINE)}, {"marks": pictures.saw_marks}, blobs
    )


def _list(entry: Entry, origins: Sequence[Origin]) -> Listed:
    """Finds the files of the entry's pictures, and their stamps."""
    import pyarrow as pa

    blobs, lines = Blobs(entry), entry.mapped("pictures.npy").array
    keys, numbers = np.unique(lines["key"], return_index=True)
    written: dict[str, dict[int, str]] = {}
    for row in np.flatnonzero(lines["is_path"][numbers]).tolist():
        text = blobs[int(numbers[row])].tobytes().decode(errors="replace")
        folder, _, path = text.partition("\0")
        written.setdefault(folder, {})[row] = path
    names = [""] * len(keys)
    for folder, paths in written.items():
        for row, name in zip(paths, _locate(paths.values(), folder), strict=True):
            names[row] = name
    # Pictures are fetched only from below the folder or archive of the data that names them.
    folders = tuple({os.path.join(o.file.parent.identity, "") for o in origins if o.file})
    stamps = list(map_files(partial(_stamp, folders), names))
    table = pa.table({"key": keys, "blob": numbers, "name": names, "stamp": stamps})
    marked = [origins[number].name for number in entry.details["marked"]]
    return Listed({"marked": marked}, {"pictures": table})


def _locate(written: Iterable[str], folder: str) -> list[str]:
    """All paths start from their data file's folder or, if none is there, the working one."""
    paths = [path.removeprefix("file://") for path in written]
    # Windows writes backslashes.
    paths = [p if "://" in p else os.path.expanduser(p.replace("\\", "/")) for p in paths]
    relative = [path for path in paths if "://" not in path and not os.path.isabs(path)]
    beside = (File(os.path.join(folder, path)).exists() for path in relative)
    if not folder or (any(map(os.path.exists, relative)) and not any(beside)):
        folder = os.getcwd()
    joined = (path if "://" in path else os.path.join(folder, path) for path in paths)
    return [
        full if "://" in path or os.path.exists(full) else absolute(full)
        for path, full in zip(paths, joined, strict=True)
    ]


def _stamp(folders: tuple[str, ...], path: str) -> str:
    if "://" in path and not path.startswith(folders):
        return _NOT_FETCHED
    with unless_unreadable():
        return File(path).stamp()
    return ""
