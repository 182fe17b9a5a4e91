"""Small text files: lists of names, and files of one image's objects."""

from datamodules.errors import DataError
from datamodules.images.annotations.collector import BrokenAnnotation


def read_bytes(path: str) -> bytes:
    try:
        with open(path, "rb") as file:
            return file.read()
    except OSError as error:
        raise BrokenAnnotation(f"it cannot be read ({error.strerror})") from None


def read_text(path: str) -> str:
    try:
        return read_bytes(path).decode("utf-8-sig")
    except UnicodeDecodeError:
        raise BrokenAnnotation("it is not UTF-8 text") from None


def read_shared_text(path: str) -> str:
    """A file on which the whole set depends, so that a fault in it is an error."""
    try:
        return read_text(path)
    except BrokenAnnotation as error:
        raise DataError(f"{path} is needed, but {error}.") from None


def read_lines(path: str) -> list[str]:
    return [line.strip() for line in read_shared_text(path).splitlines() if line.strip()]
