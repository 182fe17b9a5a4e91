"""What is known about a set of images before any is decoded: names, splits, labels and groups."""

import io
import os
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import compress, islice, pairwise
from typing import Any, Protocol

import numpy as np

from datamodules.errors import DataError
from datamodules.loading.hashing import hash_names
from datamodules.preparing.report import Report
from datamodules.targets.classes import Label, class_numbers, in_numeric_order, multi_hot, names_in
from datamodules.targets.spelling import respelt, same_letters
from datamodules.targets.values import Values

_NAMES_AT_ONCE = 4096
OTHER_FILES = "non-image"


class PackedNames(Sequence[str]):
    """Names in one buffer. Each forked worker would end up with its own copy of a list."""

    def __init__(self, names: Iterable[str]) -> None:
        text, bounds, waiting = io.BytesIO(), [np.zeros(1, np.int64)], iter(names)
        text.write(b"\0")
        while chunk := list(islice(waiting, _NAMES_AT_ONCE)):
            packed = os.fsencode("\0".join((*chunk, "")))
            bounds.append(text.tell() + np.flatnonzero(np.frombuffer(packed, np.uint8) == 0))
            text.write(packed)
        self._text = text.getvalue()
        self._bounds = np.concatenate(bounds).astype(np.min_scalar_type(len(self._text)))

    def __len__(self) -> int:
        return len(self._bounds) - 1

    def __iter__(self) -> Iterator[str]:
        for start, end in pairwise((*self._bounds[:-1:_NAMES_AT_ONCE], self._bounds[-1])):
            yield from os.fsdecode(self._text[start + 1 : end]).split("\0")

    def __getitem__(self, row: Any) -> Any:
        row = range(len(self))[row]
        return os.fsdecode(self._text[self._bounds[row] + 1 : self._bounds[row + 1]])


class Originals(Protocol):
    """The user's encoded images, by row number.

    Attributes:
        names: Each image's path or id.
        versions: A uint64 for each, which changes when the image does.
    """

    names: Sequence[str]
    versions: np.ndarray

    def read(self, row: int) -> bytes: ...

    def denied(self) -> np.ndarray:
        """The rows whose files this user may not read."""
        ...


@dataclass
class Listing:
    """One entry in each list for every image.

    Attributes:
        source: Where the images are, which names their cache.
        short_names: Paths below their root, or ids.
        roots: The folders that were listed, if the images are files.
        splits: "train", "val", "test" or "predict".
        labels: Text, as found.
        declared_classes: The classes in the data's own order, if it gives one.
        values: The labels, if they are numbers. `labels` then has none.
        cells: By name, the columns that `extras` and `fold_column` ask for.
        table_rows: Each image's first row in the label file, or -1.
        groups: The cells of the `group_by` column, if that is a column, or of `group_column`.
        group_column: A column that the user did not name, but whose name says that it has groups.
        fold_column: Likewise for folds. Its cells are in `cells`.
        why_unlabelled: The reason to report for an image without a label.
        labels_select: The labels come from a table, which may list only some images on purpose.
        disputed: For each image that has no label because it was given several, the reason.
        objection: Why the data must not be trained on as it was read. Predicting is still fine.
        report: What was passed over or assumed while listing.
    """

    source: str
    originals: Originals
    short_names: Sequence[str]
    splits: list[str]
    labels: list[Label]
    declared_classes: list[str] | None = None
    groups: list[str] | None = None
    why_unlabelled: str = "it has no label"
    labels_select: bool = False
    disputed: dict[int, str] = field(default_factory=dict)
    roots: Sequence[str] = ()
    objection: DataError | None = None
    report: Report = field(default_factory=Report)
    values: Values | None = None
    cells: dict[str, list[Any]] = field(default_factory=dict)
    table_rows: np.ndarray | None = None
    group_column: str | None = None
    fold_column: str | None = None

    def raise_objection(self) -> None:
        if self.objection is not None:
            raise self.objection

    def other_files(self) -> list[str]:
        """The paths that were passed over because they are no images."""
        skipped = (found for found in self.report.findings if found.kind == OTHER_FILES)
        return [path for found in skipped for path in found.items]

    def mark_used(self, paths: Collection[str]) -> None:
        """Takes files that were read after all, such as annotations, out of `other_files`."""
        findings = []
        for found in self.report.findings:
            if found.kind == OTHER_FILES:
                found = found.only(np.flatnonzero([path not in paths for path in found.items]))
            if len(found.items):
                findings.append(found)
        self.report.findings = findings

    def rows_of(self, split: str) -> np.ndarray:
        return np.flatnonzero([own == split for own in self.splits])

    def is_in_table(self, row: int) -> bool:
        return self.labels_select and (self.table_rows is None or self.table_rows[row] >= 0)

    @property
    def has_classes(self) -> bool:
        return any(label is not None for label in self.labels)

    @property
    def multi_label(self) -> bool:
        return tuple in set(map(type, self.labels))

    def classes_in(self, split: str) -> set[str]:
        labels = set(compress(self.labels, [own == split for own in self.splits]))
        return {name for label in labels for name in names_in(label)}

    def classes(self) -> list[str]:
        """Folder names in torchvision's order; a table's numbers in theirs."""
        if self.declared_classes is not None:
            return self.declared_classes
        names = self.classes_in("train") or self.classes_in("val") | self.classes_in("test")
        return in_numeric_order(names) if self.labels_select else sorted(names)

    def encode_accents_like(self, classes: Sequence[str]) -> None:
        """Gives each class one name: that in `classes`, or else that in the training split."""
        names = {name for label in set(self.labels) for name in names_in(label)}
        if all(map(str.isascii, names)):
            return
        preferred = (*classes, *sorted(self.classes_in("train")), *sorted(names))
        self.labels = respelt(self.labels, same_letters(names, preferred))

    def encode(self, classes: Sequence[str]) -> np.ndarray:
        """Class numbers, with -1 for none; or, for multi-label data, float32 rows of 0 and 1."""
        if self.multi_label:
            return multi_hot(self.labels, classes)
        return class_numbers(self.labels, classes)

    def group_keys(self, group_by: str) -> np.ndarray:
        """A uint64 for each image's group, or 0 if it has none."""
        groups = self.groups if self.groups is not None else self._groups_by_name(group_by)
        return np.where([bool(group) for group in groups], hash_names(groups), np.uint64(0))

    def _groups_by_name(self, group_by: str) -> list[str]:
        try:
            pattern = re.compile(group_by)
        except re.error as error:
            raise DataError(
                f"group_by={group_by!r} is neither a column of the labels nor a regular "
                f"expression ({error}). An example: r'(patient\\d+)_'."
            ) from None
        paths = list(self.short_names)
        for names in ([path.rpartition("/")[2] for path in paths], paths):
            matches = (pattern.search(name) for name in names)
            groups = [
                "/".join(match.groups("") or [match[0]]) if match else "" for match in matches
            ]
            if len(set(groups) - {""}) > 1:
                return groups
        raise DataError(
            f"group_by={group_by!r} is no column of the labels, and as a regular expression it "
            f"finds fewer than two groups in names like {paths[0]!r}. "
            "Put the part that names the group in brackets, as in r'(patient\\d+)_'."
        )
