"""Lists the pictures that a data set's rows name or hold, before any chat is tokenised."""

import os
import pickle
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from datamodules.cache import Blobs, Cache, Draft, Entry, Unit, UnitResult, write_blobs
from datamodules.cache.listings import Form
from datamodules.common.access import current_access
from datamodules.errors import DataError
from datamodules.images.formats import Unavailable, Unreadable, read_file, refuse_large
from datamodules.images.listing.folders import is_denied
from datamodules.images.listing.stored import AbsentOriginals
from datamodules.loading.hashing import hash_names
from datamodules.readers.origins import Namer, Origin
from datamodules.sources.files import File, absolute, map_files, unless_unreadable
from datamodules.sources.read_ahead import ListedFiles
from datamodules.sources.stores.stored import size_in
from datamodules.text.chat.formats.chat import BadChat
from datamodules.text.chat.formats.messages import UnknownRole
from datamodules.text.chat.formats.pictures import PictureReader, PictureSource
from datamodules.text.chat.formats.shapes import ChatReader
from datamodules.text.parallel import map_on_processes

_VERSION = 1
_LINE = np.dtype([("key", "u8"), ("is_path", "?")])

NewReader = Callable[[PictureReader], ChatReader]


def folder_of(namer: Namer) -> str:
    """Where the relative paths of an origin's rows start."""
    return File(namer.origin).parent.identity if namer.is_file else ""


def key_of(source: PictureSource, folder: str) -> int:
    return xxhash.xxh3_64_intdigest(_as_blob(source, folder))


def _as_blob(source: PictureSource, folder: str) -> bytes:
    if isinstance(source, bytes):
        return source
    return f"{folder}\0{source}".encode(errors="surrogatepass")


class ChatOriginals:
    """Each distinct picture's file, for the image cache.

    Attributes:
        keys: From `key_of`, ascending.
        names: Each one's path, or "" for a picture that lies in the data itself.
        versions: A uint64 for each, which changes when the picture does.
        marked_origins: The names of the origins whose rows mark their pictures' places.
    """

    def __init__(self, entry: Entry, origins: Sequence[Origin]) -> None:
        self._blobs, lines = Blobs(entry), entry.mapped("pictures.npy").array
        self.keys, self._blob_numbers = np.unique(lines["key"], return_index=True)
        self.names: Sequence[str] = [
            _locate(self._blobs[number].tobytes()) if lines["is_path"][number] else ""
            for number in self._blob_numbers.tolist()
        ]
        # Pictures are fetched only from below the folder or archive of the data that names them.
        folders = tuple({os.path.join(folder_of(o.namer), "") for o in origins if o.file})
        is_near = ["://" not in path or path.startswith(folders) for path in self.names]
        near = [path if own else "" for path, own in zip(self.names, is_near, strict=True)]
        stamps = list(map_files(_stamp, near))
        self._files = ListedFiles(near, stamps, current_access())
        self.versions = hash_names(f"{key} {s}" for key, s in zip(self.keys, stamps, strict=True))
        self.marked_origins = {origins[number].name for number in entry.details["marked"]}

    def read(self, row: int) -> bytes:
        path = self.names[row]
        if not path:
            return self._blobs[int(self._blob_numbers[row])].tobytes()
        if not self._files.paths[row]:
            raise Unreadable("a URL, which is not fetched; download it, and give its path")
        if (stamp := self._files.stamps[row]) and not os.path.exists(path):
            refuse_large(size_in(stamp))
            return self._files.read(row)
        if "\0" in path or not os.path.lexists(path):
            raise Unavailable("a missing file")
        return read_file(path)

    def denied(self) -> np.ndarray:
        return np.flatnonzero(
            [
                bool(stamp) and is_denied(path)
                for path, stamp in zip(self.names, self._files.stamps, strict=True)
            ]
        )


@dataclass
class _AbsentPictures(AbsentOriginals):
    """Stands in for `ChatOriginals` where only their cache is at hand."""

    keys: np.ndarray
    marked_origins: set[str]


FORMS = [
    Form(
        ChatOriginals,
        lambda found: [found.names, found.versions, found.keys, found.marked_origins],
        _AbsentPictures,
    )
]


def list_pictures(
    cache: Cache,
    source: str,
    origins: Sequence[Origin],
    known_columns: Sequence[str],
    new_reader: NewReader,
    settings: Mapping[str, Any],
    workers: int | None,
) -> ChatOriginals:
    """`settings` are all those that decide how a row is read."""

    def build(draft: Draft) -> dict[str, Any]:
        origin_of_unit: list[int] = []

        def units() -> Iterator[Unit]:
            for number, origin in enumerate(origins):
                folder = folder_of(origin.namer)
                # The empty chunk makes sure that the entry has its files.
                for pickled in map(pickle.dumps, chain([()], origin.chunks(known_columns))):
                    origin_of_unit.append(number)
                    yield Unit([folder, xxhash.xxh3_128_hexdigest(pickled)], (folder, pickled))

        work = partial(_list_chunk, draft.inbox, new_reader)
        built = draft.build_units(
            units(), work, map_here=partial(map_on_processes, workers=workers)
        )
        pairs = zip(origin_of_unit, built, strict=True)
        return {"marked": sorted({number for number, unit in pairs if unit.details["marks"]})}

    stamp = [[origin.identity, origin.stamp, folder_of(origin.namer)] for origin in origins]
    entry = cache.entry("chat-pictures", source, {"version": _VERSION, **settings}, stamp, build)
    return ChatOriginals(entry, origins)


def _list_chunk(inbox: Path, new_reader: NewReader, task: tuple[str, bytes]) -> UnitResult:
    folder, pickled = task
    pictures = PictureReader()
    reader = new_reader(pictures)
    sources: dict[PictureSource, None] = {}
    for _, row in pickle.loads(pickled):
        # Whatever is wrong with a row is reported when it is read again, to be tokenised.
        with suppress(BadChat, DataError, UnknownRole, UnicodeEncodeError, RecursionError):
            reader.read(row)
        sources |= dict.fromkeys(pictures.sources)
    lines = [(key_of(source, folder), isinstance(source, str)) for source in sources]
    blobs = write_blobs(inbox, (_as_blob(source, folder) for source in sources))
    return UnitResult(
        {"pictures.npy": np.array(lines, _LINE)}, {"marks": pictures.saw_marks}, blobs
    )


def _locate(blob: bytes) -> str:
    """A path starts from the data file's folder or, if it is only there, from the working one."""
    folder, _, path = blob.decode(errors="replace").partition("\0")
    path = path.removeprefix("file://")
    if "://" in path:
        return path
    path = os.path.expanduser(path.replace("\\", "/"))  # As Windows writes them.
    beside = os.path.join(folder, path)
    is_elsewhere = os.path.exists(path) and not File(beside).exists()
    if is_elsewhere or not folder:
        return os.path.abspath(path)
    return beside if os.path.exists(beside) else absolute(beside)


def _stamp(path: str) -> str:
    with unless_unreadable():
        return File(path).stamp()
    return ""
