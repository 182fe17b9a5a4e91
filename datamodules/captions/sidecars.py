"""Captions in a text file for each image."""

import io
import os
from collections.abc import Iterable

from datamodules.captions.columns import LONGEST_CAPTION
from datamodules.captions.found import FoundCaptions
from datamodules.errors import DataError, SourceError
from datamodules.images.listing.listing import Listing
from datamodules.images.listing.matching import FileFinder
from datamodules.sources.files import File, map_files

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


def in_own_folder(folder: File, paths: Iterable[str], finder: FileFinder) -> dict[str, list[int]]:
    """The same for text files in a folder that mirrors that of the images."""
    found = {}
    for path in paths:
        found[path], _ = finder.find(os.path.splitext(path[len(os.path.join(folder, "")) :])[0])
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
    paths = [path for path, rows in files.items() if rows]
    for path, (text, fault) in zip(paths, map_files(_text_and_fault, paths), strict=True):
        rows = files[path]
        if fault:
            found.unreadable |= dict.fromkeys(rows, fault)
            continue
        lines = [line.strip() for line in text.split("\n") if line.strip()]
        if split_lines and len(lines) > 1:
            report.ledger.note_choice("a caption", "each line of a text file", "split_lines=False")
        for row in rows:
            found.by_image[row] += lines if split_lines and lines else [text.strip()]


def _text_and_fault(path: str) -> tuple[str, str | None]:
    try:
        with File(path).open() as stream:
            text = io.TextIOWrapper(stream, "utf-8-sig").read(LONGEST_CAPTION + 1)
    except SourceError:
        raise
    except DataError as error:
        return "", str(error)
    except UnicodeDecodeError:
        return "", f"{path} cannot be read: it is not UTF-8 text"
    if len(text) > LONGEST_CAPTION:
        return "", f"{path} has over {LONGEST_CAPTION:,} characters"
    return text, None
