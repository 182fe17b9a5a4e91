"""What a file is, judged by its first bytes."""

import re

HEAD_BYTES = 352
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
