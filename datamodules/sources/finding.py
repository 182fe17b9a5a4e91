"""Turns a path, a folder, a glob or a list of those into files."""

import math
import os
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatch
from itertools import chain, product
from pathlib import Path
from typing import Any, Literal

from datamodules.common.limits import MAX_EXPANDED_NAMES
from datamodules.common.remote import concurrently
from datamodules.errors import DataError, MissingFileError
from datamodules.sources import archives, folders
from datamodules.sources.files import File, check_read_access, is_archive_name
from datamodules.sources.ledger import Ledger

Address = File | str | os.PathLike[str]

_WILDCARD = re.compile(r"[*?\[]")
_BRACES = re.compile(r"\{(\d{1,18}\.\.\d{1,18}|[^{},]*(?:,[^{},]*)+)\}")
_TRIED_NAMES = 32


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
    return isinstance(value, str | os.PathLike)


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
        given: A file, folder, archive or glob, or a list of those, whose order is kept.
        formats: The suffixes that a folder or archive is searched for. A glob or a name takes any
            file. With none, an archive is just a file.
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
    if place.is_file() and not (formats and place.is_archive()):
        return Found("file", [place], [place.name])
    if place.is_folder():
        found, base = Found("folder"), folders.without_wrapper(place)
        names = _names_in_folder(base, formats, recursive, found.skipped)
    else:
        found = Found("glob")
        base, names = _expand(place, found.skipped)
    check_read_access(base, names)
    for name in sorted(names, key=natural_key) if natural else names:
        if formats and is_archive_name(name):
            inner = find_files(base / name, formats, natural=natural, recursive=recursive)
            found.files.extend(inner.files)
            found.names.extend(f"{name}/{member}" for member in inner.names)
            found.skipped.update(inner.skipped)
        elif archives.EARLIER.search(name) and not (base / name).is_on_disk:
            found.skipped[str(base / name)] = "a later member of the archive replaces it"
        else:
            found.files.append(base / name)
            found.names.append(name)
    return found


def matches_something(given: Address) -> bool:
    """Whether the path exists, or is a glob that matches a file. No folder is searched further."""
    place = File.at(given)
    if place.exists():
        return True
    base, spellings = _split_pattern(place)
    # Each name may be a request, so only some of a long range are tried.
    tried = spellings[:: len(spellings) // _TRIED_NAMES + 1] if base.is_folder() else spellings[:1]
    return any(any(_matches(base, "", spelling.split("/"), {})) for spelling in tried)


def _names_in_folder(
    folder: File, formats: Collection[str], recursive: bool, skipped: dict[str, str]
) -> list[str]:
    """The files of these formats or, if there are none, the archives that may hold them."""
    contents = folders.list_folder(folder, recursive=recursive)
    names = [name for name in contents.stamps if File(name).format in formats]
    names = names or list(filter(is_archive_name, contents.stamps))
    if not names:
        raise MissingFileError(f"{folder} holds no {', '.join(formats)} file.")
    others = contents.stamps.keys() - names
    reasons = contents.skipped | dict.fromkeys(
        sorted(others), "it is read only if a glob or list names it"
    )
    skipped.update({str(folder / name): reason for name, reason in reasons.items()})
    return sorted(names, key=lambda name: name.split("/"))


def _expand(pattern: File, skipped: dict[str, str]) -> tuple[File, list[str]]:
    """The folder that a pattern starts from, and the files below it that match."""
    base, spellings = _split_pattern(pattern)

    def match(spelling: str) -> list[str]:
        if names := sorted(set(_matches(base, "", spelling.split("/"), skipped))):
            return names
        if len(spellings) > 1:
            raise MissingFileError(f"{base / spelling} is missing, though {pattern} names it.")
        raise MissingFileError(f"No file matches {pattern}. Check the path.")

    matches = map(match, spellings) if base.is_local else concurrently(match, spellings)
    return base, list(dict.fromkeys(chain.from_iterable(matches)))


def _spellings(pattern: str) -> list[str]:
    """What braces stand for, as in "train-{000..127}.tar" and "{a,b}.jsonl"."""
    pieces: list[Sequence[Any]] = []
    widths = []
    for at, text in enumerate(_BRACES.split(pattern)):
        first, _, last = text.partition("..")
        is_range = at % 2 and first.isdecimal() and last.isdecimal()
        widths.append(len(first) if is_range else 0)
        if is_range:
            pieces.append(range(min(int(first), int(last)), max(int(first), int(last)) + 1))
        else:
            pieces.append(text.split(",") if at % 2 else [text])
    if math.prod(map(len, pieces)) > MAX_EXPANDED_NAMES:
        raise DataError(f"{pattern} stands for more than {MAX_EXPANDED_NAMES:,} names. Check it.")
    return ["".join(map(str.zfill, map(str, one), widths)) for one in product(*pieces)]


def _split_pattern(pattern: File) -> tuple[File, list[str]]:
    """The deepest folder of the pattern that exists, and each spelling of what follows it."""
    if pattern.is_local:
        path = Path(pattern.path)
        base, parts = File.at(path.anchor), list(path.relative_to(path.anchor).parts)
    else:
        protocol, _, rest = pattern.path.partition("://")
        host, *parts = rest.split("/")
        base = File(f"{protocol}://{host}" if host else f"{protocol}:///", pattern.access)
        # The folders above the data may be closed to this user, or be no folders to the store.
        while len(parts) > 1 and not (_WILDCARD.search(parts[0]) or _BRACES.search(parts[0])):
            base /= parts.pop(0)
    while len(parts) > 1 and (base / parts[0]).is_folder():
        base /= parts.pop(0)
    return base, _spellings("/".join(parts))


def _matches(
    folder: File, prefix: str, patterns: list[str], skipped: dict[str, str]
) -> Iterator[str]:
    """The files below `folder` that match, each behind `prefix`.

    fsspec's glob does not follow links, cannot take "run[1]" literally, and lists every file at
    the pattern's depth: "*/1.x" among 10,000 files takes it 0.052 s, and this 0.001 s.
    """
    pattern, *deeper = patterns
    if pattern == "**":
        paths = (name.split("/") for name in folders.list_folder(folder).stamps)
        above = {"/".join(parts[:end]) for parts in paths for end in range(len(parts))}
        for inner in sorted(above):
            inner_prefix = f"{prefix}{inner}/" if inner else prefix
            yield from _matches(folder / inner, inner_prefix, deeper or ["*"], skipped)
        return
    if deeper and (folder / pattern).is_folder():
        yield from _matches(folder / pattern, f"{prefix}{pattern}/", deeper, skipped)
    elif (folder / pattern).is_file() and not deeper:
        yield prefix + pattern
    elif _WILDCARD.search(pattern) and folder.is_folder():
        found = folder.children()
        inner_folders = [*found.folders, *(found.files if is_archive_name(pattern) else ())]
        for name in inner_folders if deeper else found.files:
            if not fnmatch(name, pattern):
                continue
            if reason := _why_not_matched(folder, name, pattern, name in found.folders):
                skipped[str(folder / name)] = reason
            elif deeper:
                yield from _matches(folder / name, f"{prefix}{name}/", deeper, skipped)
            else:
                yield prefix + name


def _why_not_matched(folder: File, name: str, pattern: str, is_folder: bool) -> str | None:
    if pattern.startswith("."):  # Hidden files were asked for.
        return None
    if is_folder and (folder / name / folders.CACHE_TAG).is_file():
        return folders.CACHE
    return folders.why_passed_over(folder, name)
