"""Captions in a text file for each image."""

import os
from collections.abc import Iterable
from pathlib import Path

from datamodules.captions.columns import LONGEST_CAPTION
from datamodules.captions.found import FoundCaptions
from datamodules.errors import DataError
from datamodules.images.listing.listing import Listing
from datamodules.images.listing.matching import FileFinder

SUFFIXES = (".txt", ".caption")


def beside_images(listing: Listing, paths: Iterable[str]) -> dict[str, list[int]]:
    """For each text file among `paths`, the images that it is named after, if any.

    "a.txt" and "a.jpg.txt" both belong to "a.jpg".
    """
    texts = [path for path in paths if path.lower().endswith(SUFFIXES)]
    rows_by_name: dict[str, list[int]] = {}
    for row, image in enumerate(listing.originals.names if texts else ()):
        for name in {image, os.path.splitext(image)[0]}:
            rows_by_name.setdefault(name, []).append(row)
    return {path: rows_by_name.get(os.path.splitext(path)[0], []) for path in texts}


def in_own_folder(folder: Path, paths: Iterable[str], finder: FileFinder) -> dict[str, list[int]]:
    """The same for text files in a folder that mirrors that of the images."""
    found = {}
    for path in paths:
        found[path], _ = finder.find(os.path.splitext(os.path.relpath(path, folder))[0])
        if len(found[path]) > 1:
            raise DataError(
                f"{path} may be the caption of several images. Give the folder of captions the "
                "same subfolders as that of the images."
            )
    return found


def read_sidecars(files: dict[str, list[int]], split_lines: bool, found: FoundCaptions) -> None:
    """Adds the captions in `files` to their images."""
    report = found.listing.report
    orphans = [path for path, rows in files.items() if not rows]
    # A README is a text file without an image too, so these cannot count as lost samples.
    reason = "a caption file, but no image has its name"
    report.add("missing", "dropped", "train", orphans, reason, requested=True)
    for path, rows in files.items():
        if not rows:
            continue
        try:
            with open(path, encoding="utf-8-sig") as file:
                text = file.read(LONGEST_CAPTION + 1)
        except (OSError, UnicodeDecodeError) as error:
            cause = error.strerror if isinstance(error, OSError) else "it is not UTF-8 text"
            found.unreadable |= dict.fromkeys(rows, f"{path} cannot be read: {cause}")
            continue
        if len(text) > LONGEST_CAPTION:
            reason = f"{path} has over {LONGEST_CAPTION:,} characters"
            found.unreadable |= dict.fromkeys(rows, reason)
            continue
        lines = [line.strip() for line in text.split("\n") if line.strip()]
        if split_lines and len(lines) > 1:
            report.ledger.guess("a caption", "each line of a text file", "split_lines=False")
        for row in rows:
            found.by_image[row] += lines if split_lines and lines else [text.strip()]
