"""WebDataset's samples: "0001.jpg", "0001.cls" and "0001.json" are three keys of one sample."""

import re
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from datamodules.common.limits import MAX_ROW_BYTES
from datamodules.errors import DataError
from datamodules.images.samples.listing import Annotations, Listing
from datamodules.images.samples.reading import Reading
from datamodules.readers.json_rows import TOO_LARGE, Unreadable, parse_line
from datamodules.readers.table import from_records
from datamodules.sources.files import File, map_files

CLASS_KEY, JSON_KEY, TEXT_KEY = "cls", "json", "txt"
_IN_TAR = re.compile(r"\.(tar(\.\w+)?|tgz)/", re.IGNORECASE)


class SampleFiles:
    """The other files that belong to each image of a listing.

    Attributes:
        files: For each image that has any, the path of each key that is not ignored.
        keys: Each of those keys, with one of its files.
        paths: All files of the samples, also those that are ignored.
        ignored_images: Marks the images whose keys `ignore` names.
    """

    def __init__(self, listing: Listing) -> None:
        self._listing, ledger = listing, listing.report.ledger
        by_sample = _files_by_sample(listing)
        self.paths = [path for own in by_sample.values() for path in own.values()]
        pictures: dict[str, dict[str, int]] = defaultdict(dict)
        for image, path in enumerate(listing.images.names if by_sample else ()):
            sample, key = _sample_and_key(path)
            if sample in by_sample:
                pictures[sample][key] = image
        self.files: dict[int, dict[str, str]] = {}
        self.ignored_images = np.zeros(len(listing), bool)
        for sample, own in pictures.items():
            kept = ledger.open(own)
            if len(kept) > 1:
                first, *rest = kept
                raise DataError(
                    f"In the sample {sample}, the key {first!r} or {rest[0]!r} could be the image. "
                    f"Leave out the others, as in ignore={rest}."
                )
            self.ignored_images[[image for key, image in own.items() if key not in kept]] = True
            self.files |= {image: ledger.open(by_sample[sample]) for image in kept.values()}
        self.keys = {key: path for own in self.files.values() for key, path in own.items()}

    def reading(self, columns: dict[str, str]) -> Reading:
        """A row for each sample. The fields of its JSON are columns, as are the keys in `columns`.

        Args:
            columns: By key, the name of the column that gets the text of its files.
        """

        def read() -> list[Annotations]:
            records: dict[int, dict[str, Any]] = {image: {} for image in self.files}
            for key in (JSON_KEY, *columns):
                paths = {image: own[key] for image, own in self.files.items() if key in own}
                values = map_files(_value_in, list(paths.values()))
                for image, value in zip(paths, values, strict=True):
                    fields = value if isinstance(value, dict) else {columns.get(key, key): value}
                    records[image].update(fields)
            self.note_unused([JSON_KEY, *columns])
            rows = from_records(list(records.values()), self._listing.source)
            return [Annotations(rows, "the samples", np.array(list(records), np.int32))]

        return Reading(read, self.paths, not_samples=self.ignored_images)

    def note_unused(self, used: Sequence[str]) -> None:
        """Names each key that is not used once, and not each of its files."""
        for key, path in self.keys.items():
            if key not in used:
                self._listing.report.ledger.close([key], "key", path)


def _sample_and_key(path: str) -> tuple[str, str]:
    """The sample's name ends at the first dot of the file's name."""
    dot = path.find(".", path.rfind("/") + 1)
    return (path, "") if dot < 0 else (path[:dot], path[dot + 1 :].lower())


def _files_by_sample(listing: Listing) -> dict[str, dict[str, str]]:
    """The file of each key. Outside a tar file, only a class says that files form a sample."""
    found: dict[str, dict[str, str]] = {}
    for path in listing.other_files(f".{CLASS_KEY}", f".{JSON_KEY}", f".{TEXT_KEY}"):
        sample, key = _sample_and_key(path)
        if key == CLASS_KEY or (key in (JSON_KEY, TEXT_KEY) and _IN_TAR.search(path)):
            found[sample] = {}
    for path in listing.others if found else ():
        sample, key = _sample_and_key(path)
        if sample in found:
            found[sample][key] = path
    return found


def _value_in(path: str) -> Any:
    file, key = File(path), _sample_and_key(path)[1]
    if file.size() > MAX_ROW_BYTES:
        value = Unreadable(TOO_LARGE)
    elif key == JSON_KEY:
        value = parse_line(file.read().strip() or b"{}")
    else:
        try:
            return file.read().decode("utf-8-sig").strip()
        except UnicodeDecodeError:
            value = Unreadable("it is not UTF-8 text")
    if isinstance(value, Unreadable):
        raise DataError(f"{path} cannot be read: {value.reason}. Fix it, or pass ignore={[key]}.")
    return value
