"""Classes and values as the target of photos."""

import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from datamodules.common.missing import cell_text
from datamodules.common.plain_text import some
from datamodules.errors import DataError
from datamodules.images.labels.columns import value_columns
from datamodules.images.samples.matching import find_items
from datamodules.images.samples.table import Samples
from datamodules.images.target import ANNOTATED_SPLITS, Candidates, Target
from datamodules.preparing.exclusions import RELABELLED
from datamodules.preparing.kind import Context
from datamodules.preparing.split_columns import SPLITS
from datamodules.preparing.viewer import Histogram
from datamodules.readers.cells import to_numbers
from datamodules.readers.table import distinct_cells
from datamodules.targets.classes import UNLABELLED, class_numbers, in_numeric_order

_CHARTED_VALUES = 4
# Probabilities that were rounded to two places do not quite add up to 1.
_ROUNDING = 0.0051
_NO_LABEL = "Sort them into class folders, pass a label file as labels=, or labels=False for none."


@dataclass
class Labels(Target):
    """The `y` of every sample.

    Attributes:
        y: int64 class numbers, or float32 rows with a number for each of `names`.
        names: The classes, or the values to predict.
        form: "class", "tags" for rows of 0 and 1, "soft" for probabilities, or "values".
    """

    y: np.ndarray
    names: list[str]
    form: str
    labels: np.ndarray | None = None

    @property
    def for_batches(self) -> np.ndarray:
        return self.y[:, 0] if self.form == "values" and len(self.names) == 1 else self.y

    def regression_targets(self) -> np.ndarray | None:
        return self.for_batches if self.form == "values" else None

    def content(self) -> memoryview:
        return self.y.data

    def agree(self, row: int, other: int) -> bool:
        return bool(np.array_equal(self.y[row], self.y[other]))

    def label(self, row: int) -> Any:
        if self.form == "class":
            return None if self.y[row] == UNLABELLED else self.names[self.y[row]]
        if self.form == "tags":
            return tuple(sorted(self.names[number] for number in np.flatnonzero(self.y[row])))
        return self.for_batches[row].tolist()

    def to_table(self, samples: Samples) -> tuple[np.ndarray, dict[str, Any]]:
        every = np.arange(len(self.y))
        if self.form == "class":
            numbers = pa.array(self.y, mask=self.y == UNLABELLED)
            classes = pa.DictionaryArray.from_arrays(numbers, self.names, ordered=True)
            return every, {"label": classes}
        if self.form == "tags":
            rows, numbers = np.nonzero(self.y)
            tags = pa.DictionaryArray.from_arrays(numbers, self.names, ordered=True)
            starts = rows.searchsorted(np.arange(len(self.y) + 1)).astype(np.int32)
            return every, {"label": pa.ListArray.from_arrays(starts, tags)}
        return every, {name: pa.array(own) for name, own in zip(self.names, self.y.T, strict=True)}

    def class_counts(self, rows: np.ndarray) -> np.ndarray | None:
        return self.y[rows].sum(0).round().astype(int) if self.form in ("tags", "soft") else None

    def histograms(self, rows: np.ndarray) -> Iterator[Histogram]:
        for name, column in zip(self.names[:_CHARTED_VALUES], self.y.T, strict=False):
            if self.form == "values":
                yield Histogram(f"The target {name}", column[rows][~np.isnan(column[rows])])


def describe_labels(samples: Samples) -> dict[str, Any]:
    """The metadata that the labels give."""
    values = samples.detail("values")
    if samples.detail("are_classes"):
        errors = abs(_values_in(samples, values)[0].sum(1) - 1)
        return {"classes": values, "multi_label": bool((errors > _ROUNDING * len(values)).any())}
    if values:
        return {"classes": [], "multi_label": False, "target_names": values}
    if "label" not in samples.rows.column_names:
        return {"classes": [], "multi_label": False}
    found = _FoundClasses(samples)
    names = found.in_split("train") or found.in_split("val") | found.in_split("test")
    if found.are_folders("train"):  # They are sorted as torchvision sorts them.
        classes = sorted(names)
    else:
        classes = samples.detail("classes") or in_numeric_order(names)
    return {"classes": classes, "multi_label": bool(samples.detail("multi_label"))}


def from_folders(samples: Samples) -> np.ndarray:
    """Marks the rows of the target that a class folder gives."""
    if "is_folder" not in samples.rows.column_names:
        return np.zeros(len(samples.rows), bool)
    return np.asarray(samples.rows["is_folder"].fill_null(False))


class _FoundClasses:
    """The class of each row of the target, by its name.

    Attributes:
        names: The distinct names. The last is "", which stands for none.
        indices: The index of each row's name.
    """

    def __init__(self, samples: Samples, preferred: Sequence[str] = ()) -> None:
        self.sample_of_row = samples.sample_of_row
        self.names, self.indices = distinct_cells(samples.rows["label"], str)
        self._splits = samples.splits[self.sample_of_row]
        self._is_folder = from_folders(samples)
        # macOS writes "é" as two characters, and most other systems as one.
        spellings = reversed([*preferred, *sorted(self.in_split("train")), *sorted(self.names)])
        first = {unicodedata.normalize("NFC", name): name for name in spellings}
        self.names = [first[unicodedata.normalize("NFC", name)] for name in self.names]
        # Folders such as test/images/ or test/batch1/ only hold the test images.
        known = self.in_split("train") or set(preferred)
        if known and self.are_folders("test") and known.isdisjoint(self.in_split("test")):
            is_test = self._splits == SPLITS.index("test")
            self.indices = np.where(is_test, len(self.names) - 1, self.indices)

    def in_split(self, split: str) -> set[str]:
        own = self.indices[self._splits == SPLITS.index(split)]
        return {self.names[index] for index in np.flatnonzero(np.bincount(own)).tolist()} - {""}

    def are_folders(self, split: str) -> bool:
        return bool(self._is_folder[self._splits == SPLITS.index(split)].any())


def encode_labels(candidates: Candidates, context: Context, are_chosen: bool) -> Labels:
    """`are_chosen` says that the user gave the classes."""
    samples, metadata = candidates.samples, context.metadata
    if from_folders(samples).any():
        context.report.ledger.note_choice("Labels", "the names of the folders", "labels=")
    new_labels = _new_labels(candidates, context.settings.exclusions.new_labels)
    if "label" not in samples.rows.column_names or "target_names" in metadata:
        return _encode_values(candidates, metadata, new_labels)
    found = _FoundClasses(samples, context.classes)
    _refuse_unknown_classes(found, context, are_chosen)
    return _encode_classes(candidates, found, metadata, new_labels)


def _new_labels(candidates: Candidates, by_item: Mapping[str, str]) -> dict[int, str]:
    """The labels that an edited issues.csv asks for, by row."""
    samples, report = candidates.samples, candidates.report
    found = find_items(samples.paths, by_item) if by_item else {}
    for number, split in enumerate(SPLITS):
        rows = [row for row in found if samples.splits[row] == number]
        names, labels = [samples.paths[row] for row in rows], [by_item[found[r]] for r in rows]
        report.add(RELABELLED, "changed", split, names, labels)
    if unknown := by_item.keys() - found.values():
        report.warn(
            f"exclude relabels {len(unknown):,} items that the data lacks, such as {min(unknown)}."
        )
    return {row: by_item[item] for row, item in found.items()}


def _encode_classes(
    candidates: Candidates,
    found: _FoundClasses,
    metadata: Mapping[str, Any],
    new_labels: Mapping[int, str],
) -> Labels:
    samples, classes, multi_label = candidates.samples, metadata["classes"], metadata["multi_label"]
    is_named = np.array(list(map(bool, found.names)))[found.indices]
    owners, indices = found.sample_of_row[is_named], found.indices[is_named]
    numbers = class_numbers(found.names, classes)[indices]
    has_label = np.zeros(len(samples), bool)
    has_label[owners] = has_label[list(new_labels)] = True
    _leave_out_bare_splits(candidates, has_label)

    y: np.ndarray
    if multi_label:
        y = np.zeros((len(samples), len(classes)), np.float32)
        y[owners[numbers >= 0], numbers[numbers >= 0]] = 1
        has_label |= samples.is_annotated & (np.diff(samples.starts) == 0)  # It is in no class.
        unlisted = sorted(found.in_split("train") - {*classes})
        candidates.report.ledger.close(unlisted, "label", "classes")
    else:
        y = np.full(len(samples), UNLABELLED)
        y[owners] = numbers
        conflicts = {}
        for row in np.flatnonzero((np.diff(owners) == 0) & (np.diff(indices) != 0)).tolist():
            both = sorted({found.names[index] for index in indices[row : row + 2]})
            if len(both) > 1 and owners[row] not in new_labels:
                conflicts[int(owners[row])] = f"it is labelled {some(both)}"
        remedy = "If an image may have several labels, pass label_separator='|'."
        candidates.drop("conflict", conflicts, remedy=remedy)
    for row, text in new_labels.items():
        y[row] = _new_class(samples.paths[row], text, list(classes), multi_label)

    _drop_unlabelled(candidates, has_label, found.are_folders("train"))
    if multi_label:
        return Labels(y, list(classes), "tags")
    candidates.drop("unlisted class", np.flatnonzero(y < 0), "not in classes", requested=True)
    return Labels(y, list(classes), "class", labels=y)


def _leave_out_bare_splits(candidates: Candidates, has_label: np.ndarray) -> None:
    for split in ("train", "val"):
        rows = candidates.samples.in_split(split)
        if len(rows) and not has_label[rows].any():
            raise DataError(
                f"None of the {split} images has a label, such as "
                f"{candidates.samples.paths[rows[0]]}. Sort them into class folders, or pass a "
                f"label file as labels={{{split!r}: FILE}}, or labels=False for none."
            )
    candidates.leave_out_bare_splits(has_label)


def _drop_unlabelled(candidates: Candidates, has_label: np.ndarray, are_folders: bool) -> None:
    """A table may leave images out on purpose."""
    reason = "it lies beside the class folders" if are_folders else "no row gives it a label"
    bare = np.flatnonzero(~has_label)
    candidates.drop("unlabelled", bare, reason, _NO_LABEL, requested=not are_folders)


def _refuse_unknown_classes(found: _FoundClasses, context: Context, are_chosen: bool) -> None:
    by_split = {split: found.in_split(split) for split in ANNOTATED_SPLITS}
    unused = [name for name in context.classes if not any(name in own for own in by_split.values())]
    for split, names in by_split.items():
        unknown = sorted(names.difference(context.classes))
        if unknown and are_chosen and unused:
            raise DataError(
                f"classes names {some(unused)}, which no image has, and leaves out "
                f"{some(unknown)}. Check the spelling."
            )
        if unknown and not are_chosen:
            context.restored.refuse_new_classes(unknown)
            raise DataError(
                f"The {split} data has the class {some(unknown)}, which the training data lacks. "
                f"Correct it, add a label file for {split!r} to labels=, or name the classes to "
                "use in classes=."
            )


def _new_class(item: str, text: str, classes: list[str], multi_label: bool) -> Any:
    parts = text.split("|") if multi_label else [text]
    names = [part if part in classes else cell_text(part) for part in parts]
    if unknown := [name for name in names if name not in classes]:
        raise DataError(
            f"exclude relabels {item} as {unknown[0]!r}, which is none of the classes "
            f"{some(classes, 10)}. Check the spelling, or add it to classes=."
        )
    return [name in names for name in classes] if multi_label else classes.index(names[0])


def _encode_values(
    candidates: Candidates, metadata: Mapping[str, Any], new_labels: Mapping[int, str]
) -> Labels:
    """Values to regress on, or soft labels."""
    samples, found = candidates.samples, candidates.samples.detail("values") or []
    names = list(metadata.get("target_names") or metadata["classes"])
    if sorted(found) != sorted(names):
        raise DataError(
            f"The checkpoint or classes= asks for the columns {some(names, 10)}, but the labels "
            f"are {some(found, 10) or 'classes'}. Pass label_column= and, for values, "
            'task="regression".'
        )
    y, conflicts = _values_in(samples, names)
    are_classes = "target_names" not in metadata
    for row, text in new_labels.items():
        y[row] = _new_values(samples.paths[row], text, names, are_classes)
    gaps = np.isnan(y)
    _leave_out_bare_splits(candidates, ~gaps.all(1))
    conflicts = np.setdiff1d(conflicts, list(new_labels))
    candidates.drop("conflict", conflicts, "its rows give different values", "Give each one row.")
    _drop_unlabelled(candidates, samples.is_annotated | ~gaps.any(1), are_folders=False)
    lacking = np.flatnonzero(gaps.any(1)).tolist()
    reasons = {row: f"it has no number for {names[gaps[row].argmax()]!r}" for row in lacking}
    candidates.drop("missing target", reasons, remedy="Fill those cells in, or remove their rows.")
    if not are_classes:
        return Labels(y, names, "values")
    # The likeliest class of a soft label serves to stratify and to balance.
    return Labels(y, names, "soft", None if metadata["multi_label"] else y.argmax(1))


def _values_in(samples: Samples, names: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
    """float32 rows with NaN where there is no finite number, and the samples whose rows differ."""
    owners = samples.sample_of_row
    with np.errstate(over="ignore"):
        columns = [np.asarray(samples.rows[name]) for name in value_columns(names)]
        rows = np.column_stack(columns).astype(np.float32)
    rows[np.isinf(rows)] = np.nan
    y = np.full((len(samples), len(names)), np.nan, np.float32)
    is_whole = ~np.isnan(rows).any(1)
    y[owners] = rows
    y[owners[is_whole]] = rows[is_whole]
    return y, np.unique(owners[is_whole & (y[owners] != rows).any(1)])


def _new_values(item: str, text: str, names: list[str], are_classes: bool) -> Any:
    if are_classes and text in names:
        return [name == text for name in names]
    numbers = to_numbers(pa.array(text.split("|")), f"The new label of {item} in exclude")
    if len(numbers) != len(names) or np.isnan(numbers).any():
        raise DataError(
            f"exclude relabels {item} as {text!r}, but it needs a number for each of "
            f"{some(names, 10)}, with | between them."
        )
    return numbers
