"""WebDataset's samples: "0001.jpg", "0001.cls" and "0001.json" are three keys of one sample."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from datamodules.common.limits import MAX_ROW_BYTES
from datamodules.errors import DataError
from datamodules.images.listing.label_file import columns_of_records
from datamodules.images.listing.label_sources import LabelFrame
from datamodules.images.listing.listing import Listing
from datamodules.readers.json_rows import TOO_LARGE, Unreadable, parse_line
from datamodules.sources.backends import size_in
from datamodules.sources.files import File, map_files
from datamodules.sources.ledger import Ledger
from datamodules.targets.label_columns import Columns

IMAGE_COLUMN, CLASS_KEY, JSON_KEY = "__key__", "cls", "json"
_IN_TAR = re.compile(r"\.(tar(\.\w+)?|tgz)/", re.IGNORECASE)
_KNOWN_ENDINGS = (".cls", ".json", ".txt")


def _sample_and_key(path: str) -> tuple[str, str]:
    """The sample's name ends at the first dot of the file's name."""
    dot = path.find(".", path.rfind("/") + 1)
    return (path, "") if dot < 0 else (path[:dot], path[dot + 1 :])


def _keys_by_sample(others: Collection[str]) -> dict[str, dict[str, str]]:
    """The file of each key. Outside a tar file, only a class says that files form a sample."""
    marks = (p for p in others if p.endswith(".cls") or (p.endswith(_KNOWN_ENDINGS) and _in_tar(p)))
    pairs = map(_sample_and_key, marks)
    found: dict[str, dict[str, str]] = {sample: {} for sample, key in pairs if "." not in key}
    for path in others if found else ():
        sample, key = _sample_and_key(path)
        if sample in found:
            found[sample][key] = path
    return found


def _in_tar(path: str) -> bool:
    return _IN_TAR.search(path) is not None


def ignored_images(images: Iterable[str], others: Collection[str], ledger: Ledger) -> set[str]:
    """The images whose keys `ignore` names. A sample with several others is a tie."""
    if not (samples := _keys_by_sample(others)):
        return set()
    pictures: dict[str, dict[str, str]] = defaultdict(dict)
    for path in images:
        sample, key = _sample_and_key(path)
        if sample in samples:
            pictures[sample][key] = path
    ignored: set[str] = set()
    for sample, own in pictures.items():
        first, *rest = [*ledger.open(own)] or [""]
        if rest:
            raise DataError(
                f"In the sample {sample}, the key {first!r} or {rest[0]!r} could be the image. "
                f"Leave out the others, as in ignore={rest}."
            )
        ignored.update(path for key, path in own.items() if key != first)
    return ignored


@dataclass(frozen=True, eq=False)
class SampleTable(LabelFrame):
    """The classes and the JSON fields of samples, as if they were a label file."""

    name: str = "the samples"

    def columns(self) -> Columns:
        return dict(self.frame)


class Samples:
    """The other files that belong to each image of a listing.

    Attributes:
        files: For each row that has any, the path of each key that is not ignored.
    """

    def __init__(self, listing: Listing) -> None:
        self.listing, ledger = listing, listing.report.ledger
        by_sample = _keys_by_sample(listing.other_files())
        self.files: dict[int, dict[str, str]] = {}
        self._all: set[str] = set()
        for row, path in enumerate(listing.originals.names if by_sample else ()):
            if own := by_sample.get(_sample_and_key(path)[0]):
                self.files[row] = ledger.open(own)
                self._all.update(own.values())

    def paths_of(self, key: str) -> dict[int, str]:
        return {row: own[key] for row, own in self.files.items() if key in own}

    def table(self, keys: Sequence[str]) -> SampleTable:
        """A row for each of `files`. The fields of JSON objects are columns of their own."""
        records: dict[int, dict[str, Any]] = {row: {} for row in self.files}
        for key in keys:
            paths = self.paths_of(key)
            for row, value in zip(paths, map_files(_value_in, [*paths.values()]), strict=True):
                records[row] |= value if isinstance(value, dict) else {key: value}
        columns = columns_of_records(list(records.values()), self.listing.source)
        names = [self.listing.originals.names[row] for row in self.files]
        return SampleTable(columns | {IMAGE_COLUMN: names})

    def account(self, used: Collection[str]) -> None:
        """Names each key that is not `used` once, and not each of its files."""
        ledger = self.listing.report.ledger
        examples = {key: path for own in self.files.values() for key, path in own.items()}
        for key, path in examples.items():
            if key not in used:
                ledger.close([key], "key", path)
        self.listing.mark_used(self._all)


def _value_in(path: str) -> Any:
    file = File(path)
    stamp = file.stamp()
    value: Any = Unreadable(TOO_LARGE) if size_in(stamp) > MAX_ROW_BYTES else file.read(stamp)
    if isinstance(value, bytes) and path.endswith(CLASS_KEY):
        try:
            return value.decode("utf-8-sig").strip() or None
        except UnicodeDecodeError:
            value = Unreadable("it is not UTF-8 text")
    if isinstance(value, bytes):
        value = parse_line(value) if value.strip() else None
    if isinstance(value, Unreadable):
        key = _sample_and_key(path)[1]
        raise DataError(f"{path} cannot be read: {value.reason}. Mend it, or pass ignore={[key]}.")
    return value
