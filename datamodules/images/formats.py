"""What a file is, judged by its first bytes, and whether it is worth reading."""

import errno
import math
import os
import re
import stat

from datamodules.common import limits
from datamodules.errors import DataError

HEAD_BYTES = 352
_READ_WITHOUT_A_LOOK_BYTES = 16_000_000
NO_PERMISSION = "no permission to read it"
MEDICAL = ("DICOM", "NIfTI")

# The names are Pillow's. Only these decoders ever see a user's file.
_SIGNATURES = {
    "JPEG": rb"\xff\xd8\xff",
    "PNG": rb"\x89PNG\r\n\x1a\n",
    "DICOM": rb".{128}DICM",  # Before TIFF: a DICOM file may open with a TIFF header.
    "WEBP": rb"RIFF....WEBP",
    "GIF": rb"GIF8[79]a",
    "BMP": rb"BM.{12}[\x0c\x10\x28\x34\x38\x40\x6c\x7c]\0\0\0",
    "TIFF": rb"II[*+]\0|MM\0[*+]",
    "AVIF": rb"....ftyp(?:avi[fs]|m[is]f1(?:....){1,6}avi[fs])",
    "HEIF": rb"....ftyp(?:hei[cxms]|hev[cxms]|m[is]f1)",
    "PPM": rb"P[1-6]\s+(?:#[^\n]*\n\s*)*\d+\s+\d+\s",
    "JPEG2000": rb"\0\0\0\x0cjP  |\xff\x4f\xff\x51",
    "NIfTI": rb".{344}n[i+]1\0|....n[i+]2\0\r\n",
}
_SIGNATURE = re.compile(
    b"|".join(b"(?P<%s>%s)" % (name.encode(), start) for name, start in _SIGNATURES.items()),
    re.DOTALL,
)

IMAGE_SUFFIXES = frozenset(
    (
        *("jpg", "jpeg", "jpe", "jfif", "mpo", "png", "webp", "gif", "bmp", "tif", "tiff"),
        *("avif", "heic", "heif", "hif", "ppm", "pgm", "pbm", "jp2"),
    )
)
# These open with a TIFF header, behind which Pillow finds only a thumbnail.
CAMERA_RAW_SUFFIXES = frozenset(("dng", "cr2", "nef", "nrw", "arw", "pef", "srw", "3fr"))


class Unreadable(Exception):
    """The file gives no image. The message is the reason, worded for the report."""


class Unavailable(Unreadable):
    """The file gives no image to this user at this moment. It is tried again at each start."""


def read_file(path: str) -> bytes:
    """The bytes of a local file that should be an image. A large one is judged by its start."""
    try:
        status = os.stat(path)
        if not stat.S_ISREG(status.st_mode):  # Opening a pipe would never return.
            raise Unreadable("not a regular file")
        with open(path, "rb", buffering=0) as file:
            refuse_large(status.st_size)
            if status.st_size > _READ_WITHOUT_A_LOOK_BYTES:
                image_format(file.read(HEAD_BYTES))
                file.seek(0)
            return file.read()
    except PermissionError:
        raise Unavailable(NO_PERMISSION) from None
    except OSError as error:
        if error.errno in (errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.ENAMETOOLONG):
            raise Unavailable("a missing file, or a broken link") from None
        # This may pass, so it must not be cached as the file's fault.
        raise DataError(f"{path} cannot be read ({error.strerror}). Check the disk.") from error


def refuse_large(size: int) -> None:
    if size > limits.MAX_IMAGE_FILE_BYTES:
        megabytes, limit = math.ceil(size / 1e6), limits.MAX_IMAGE_FILE_BYTES // 10**6
        raise Unreadable(f"a file of {megabytes:,} MB is over the limit of {limit} MB")


def image_format(data: bytes) -> str:
    """The format of an image that can be decoded. For anything else, says what it is."""
    kind = format_of(data)
    if kind in MEDICAL:
        raise Unreadable(medical_advice(kind))
    if kind is not None:
        return kind
    if not data:
        raise Unreadable("an empty file")
    if data.startswith(b"version https://git-lfs"):
        raise Unreadable("a Git LFS pointer; fetch the image with `git lfs pull`")
    if data[:64].lstrip().lower().startswith((b"<!doctype html", b"<html")):
        raise Unreadable("a web page, not an image")
    raise Unreadable("not an image in any supported format")


def format_of(data: bytes) -> str | None:
    """The format that `data` starts like, or None."""
    match = _SIGNATURE.match(data, 0, HEAD_BYTES)
    return match.lastgroup if match else None


def suffix_of(name: str) -> str:
    """The extension in lower case, without its dot."""
    _, dot, suffix = name.rpartition(".")
    return suffix.lower() if dot else ""


def medical_advice(name: str) -> str:
    """Why a DICOM or NIfTI file is not read, and what to do."""
    tool = "pydicom" if name == "DICOM" else "nibabel"
    return (
        f"{name} needs choices of slice and window that are yours to make; "
        f"export the images as 16-bit PNG or TIFF, for example with {tool}"
    )
