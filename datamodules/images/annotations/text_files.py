"""Small text files: lists of names, and files of one image's objects."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial

from datamodules.errors import DataError, SourceError
from datamodules.images.annotations.collector import BrokenAnnotation
from datamodules.sources.files import File, map_files


def read_bytes(path: str) -> bytes:
    try:
        return File(path).read()
    except SourceError:
        raise
    except DataError as error:
        raise BrokenAnnotation(f"it {str(error).removeprefix(path).strip(' .')}") from None


def read_all(paths: Sequence[str]) -> Iterator[Callable[[], bytes]]:
    """`read_bytes` for each path, which has begun already if the file is on a server."""

    def begun(path: str) -> Callable[[], bytes]:
        with suppress(BrokenAnnotation):
            return partial(bytes, read_bytes(path))
        return partial(read_bytes, path)

    return map_files(begun, paths)


def as_text(content: bytes) -> str:
    try:
        return content.decode("utf-8-sig")
    except UnicodeDecodeError:
        raise BrokenAnnotation("it is not UTF-8 text") from None


def read_shared_text(path: str) -> str:
    """A file on which the whole set depends, so that a fault in it is an error."""
    try:
        return as_text(read_bytes(path))
    except BrokenAnnotation as error:
        raise DataError(f"{path} is needed, but {error}.") from None


def read_lines(path: str) -> list[str]:
    return [line.strip() for line in read_shared_text(path).splitlines() if line.strip()]
