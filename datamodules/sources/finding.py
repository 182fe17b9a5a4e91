"""Turns a path, a folder, a glob or a list of those into files."""

import os
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatch
from pathlib import Path
from typing import Any, Literal

from datamodules.errors import MissingFileError
from datamodules.sources import folders
from datamodules.sources.files import File
from datamodules.sources.ledger import Ledger

Address = File | str | os.PathLike[str]

_WILDCARD = re.compile(r"[*?\[]")


@dataclass(frozen=True)
class Found:
    """The files that an argument stands for.

    Attributes:
        kind: What the argument was.
        files: In the order in which to read them.
        names: Each file's path below the folder, or below the part of the glob without wildcards.
        skipped: The path of everything that was passed over, with the reason.
    """

    kind: Literal["file", "folder", "glob", "list"]
    files: list[File] = field(default_factory=list)
    names: list[str] = field(default_factory=list)
    skipped: dict[str, str] = field(default_factory=dict)

    def name_skipped(self, ledger: Ledger) -> None:
        """Has the summary name what was passed over."""
        for path in self.skipped:
            ledger.close([path], "file", str(File(path).parent))


def is_address(value: Any) -> bool:
    return isinstance(value, File | str | os.PathLike)


def natural_key(path: object) -> list[Any]:
    """Sorts "x_2" before "x_10"."""
    pieces = re.split(r"(\d+)", str(path))
    return [[int(piece) if at % 2 else piece for at, piece in enumerate(pieces)], str(path)]


def find_files(
    given: Address | Sequence[Address],
    formats: Collection[str],
    *,
    natural: bool = False,
    recursive: bool = True,
) -> Found:
    """Finds at least one file, or raises `MissingFileError`. What exists is taken literally.

    Args:
        given: A file, folder or glob, or a list of those, whose order is kept.
        formats: The suffixes that a folder is searched for. A glob or a name takes any file.
        natural: Whether "x_2" comes before "x_10". Otherwise names are sorted as text.
        recursive: Whether the folders within a folder are searched too.
    """
    if isinstance(given, Sequence) and not isinstance(given, str):
        found = Found("list")
        for item in given:
            one = find_files(item, formats, natural=natural, recursive=recursive)
            found.files.extend(one.files)
            found.names.extend(one.names)
            found.skipped.update(one.skipped)
        return found
    place = File.at(given)
    if place.is_file():
        return Found("file", [place], [place.name])
    if place.is_folder():
        found, base = Found("folder"), place
        names = _names_in_folder(place, formats, recursive, found.skipped)
    else:
        found, (base, patterns) = Found("glob"), _split_pattern(place)
        names = sorted(set(_matches(base, "", patterns, found.skipped)))
        if not names:
            raise MissingFileError(f"No file matches {place}. Check the path.")
    found.names.extend(sorted(names, key=natural_key) if natural else names)
    found.files.extend(base / name for name in found.names)
    return found


def matches_something(given: Address) -> bool:
    """Whether the path exists, or is a glob that matches a file. No folder is searched further."""
    place = File.at(given)
    if place.exists():
        return True
    base, patterns = _split_pattern(place)
    return any(_matches(base, "", patterns, {}))


def _names_in_folder(
    folder: File, formats: Collection[str], recursive: bool, skipped: dict[str, str]
) -> list[str]:
    contents = folders.list_folder(folder, recursive=recursive)
    skipped.update({str(folder / name): reason for name, reason in contents.skipped.items()})
    names = []
    for name in contents.stamps:
        if File(name).format in formats:
            names.append(name)
        else:
            skipped[str(folder / name)] = "it is read only if a glob or list names it"
    if not names:
        raise MissingFileError(f"{folder} holds no {', '.join(formats)} file.")
    return sorted(names, key=lambda name: name.split("/"))


def _split_pattern(pattern: File) -> tuple[File, list[str]]:
    """The deepest folder of the pattern that exists, and the parts that follow it."""
    if pattern.is_local:
        path = Path(pattern.path)
        base, parts = File.at(path.anchor), list(path.relative_to(path.anchor).parts)
    else:
        protocol, _, rest = pattern.path.partition("://")
        host, *parts = rest.split("/")
        base = File(f"{protocol}://{host}" if host else f"{protocol}:///")
    while len(parts) > 1 and (base / parts[0]).is_folder():
        base /= parts.pop(0)
    return base, parts


def _matches(
    folder: File, prefix: str, patterns: list[str], skipped: dict[str, str]
) -> Iterator[str]:
    """The files below `folder` that match, each behind `prefix`.

    fsspec's glob cannot take a folder such as "run[1]" literally, and does not follow links.
    """
    if not patterns:
        return
    pattern, *deeper = patterns
    if pattern == "**":
        contents = folders.list_folder(folder)
        above = {"/".join(parts[:end]) for parts in _parts(contents) for end in range(len(parts))}
        for inner in sorted(above):
            inner_prefix = f"{prefix}{inner}/" if inner else prefix
            yield from _matches(folder / inner, inner_prefix, deeper or ["*"], skipped)
        return
    if (folder / pattern).is_folder():
        yield from _matches(folder / pattern, f"{prefix}{pattern}/", deeper, skipped)
    elif (folder / pattern).is_file() and not deeper:
        yield prefix + pattern
    elif _WILDCARD.search(pattern):
        found = folders.children(folder)
        for name in found.folders if deeper else found.files:
            if not fnmatch(name, pattern):
                continue
            if reason := _why_not_matched(folder, name, pattern):
                skipped[str(folder / name)] = reason
            elif deeper:
                yield from _matches(folder / name, f"{prefix}{name}/", deeper, skipped)
            else:
                yield prefix + name


def _parts(contents: folders.Contents) -> Iterator[list[str]]:
    return (name.split("/") for name in contents.stamps)


def _why_not_matched(folder: File, name: str, pattern: str) -> str | None:
    if pattern.startswith("."):  # Hidden files were asked for.
        return None
    if (folder / name / folders.CACHE_TAG).is_file():
        return folders.CACHE
    return folders.why_passed_over(folder, name)
