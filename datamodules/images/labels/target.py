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
from datamodules.images.samples.table import Samples
from datamodules.images.target import ANNOTATED_SPLITS, Candidates, Target
from datamodules.preparing.viewer import Histogram
from datamodules.readers.cells import to_numbers
from datamodules.readers.table import distinct_cells
from datamodules.targets.classes import UNLABELLED, in_numeric_order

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
            return every, {
                "label": pa.DictionaryArray.from_arrays(numbers, self.names, ordered=True)
            }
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


def _detail(samples: Samples, name: str) -> Any:
    return next((own[name] for own in samples.details if own.get(name)), None)


def describe_labels(samples: Samples) -> dict[str, Any]:
    """The metadata that the labels give."""
    if names := _detail(samples, "values"):
        if not _detail(samples, "are_classes"):
            return {"classes": [], "multi_label": False, "target_names": names}
        sums = _values_in(samples, names)[0].sum(1)
        return {
            "classes": names,
            "multi_label": bool((abs(sums - 1) > _ROUNDING * len(names)).any()),
        }
    multi_label = bool(_detail(samples, "multi_label"))
    if "label" not in samples.rows.column_names:
        return {"classes": [], "multi_label": False}
    found = FoundClasses(samples)
    names = found.in_split("train") or found.in_split("val") | found.in_split("test")
    # Folders are sorted as torchvision sorts them, and a table's numbers by their value.
    in_order = sorted(names) if found.are_folders("train") else in_numeric_order(names)
    declared = None if found.are_folders("train") else _detail(samples, "classes")
    return {"classes": declared or in_order, "multi_label": multi_label}


def from_folders(samples: Samples) -> np.ndarray:
    """Marks the rows of the target that a class folder gives."""
    if "is_folder" not in samples.rows.column_names:
        return np.zeros(len(samples.rows), bool)
    return np.asarray(samples.rows["is_folder"].fill_null(False))


class FoundClasses:
    """The class of each row of the target, by its name.

    Attributes:
        names: The distinct names. The last is "", which stands for none.
        indices: The index of each row's name.
    """

    def __init__(self, samples: Samples, preferred: Sequence[str] = ()) -> None:
        self.samples, self.sample_of_row = samples, samples.sample_of_row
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
            is_test = self._splits == ANNOTATED_SPLITS.index("test")
            self.indices = np.where(is_test, len(self.names) - 1, self.indices)

    def in_split(self, split: str) -> set[str]:
        own = self.indices[self._splits == ANNOTATED_SPLITS.index(split)]  # type: ignore[arg-type]
        return {self.names[index] for index in np.flatnonzero(np.bincount(own)).tolist()} - {""}

    def are_folders(self, split: str) -> bool:
        return bool(self._is_folder[self._splits == ANNOTATED_SPLITS.index(split)].any())  # type: ignore[arg-type]


def encode_classes(
    candidates: Candidates,
    metadata: Mapping[str, Any],
    new_labels: Mapping[int, str],
    are_chosen: bool,
) -> Labels:
    """`new_labels` are those of `exclude`. `are_chosen` says that the user gave the classes."""
    samples, classes = candidates.samples, list(metadata["classes"])
    found = FoundClasses(samples, classes)
    _refuse_unknown_classes(found, classes, are_chosen)
    number_of = {name: number for number, name in enumerate(classes)}
    numbers = np.array([number_of.get(name, UNLABELLED) for name in found.names])[found.indices]
    is_named = np.array(list(map(bool, found.names)))[found.indices]
    owners = found.sample_of_row
    has_label = np.zeros(len(samples), bool)
    has_label[owners[is_named]] = True
    conflicts: dict[int, str] = {}
    y: np.ndarray
    if metadata["multi_label"]:
        y = np.zeros((len(samples), len(classes)), np.float32)
        y[owners[numbers >= 0], numbers[numbers >= 0]] = 1
        has_any, has_no_rows = has_label.copy(), np.diff(samples.starts) == 0
        has_label |= samples.is_annotated & has_no_rows  # It has none of the classes.
        candidates.report.ledger.close(
            sorted(found.in_split("train") - {*classes}), "label", "classes"
        )
    else:
        y, names = np.full(len(samples), UNLABELLED), np.zeros(len(samples), np.int32)
        y[owners[is_named]], names[owners[is_named]] = numbers[is_named], found.indices[is_named]
        for row in np.flatnonzero(is_named & (names[owners] != found.indices)).tolist():
            both = sorted({found.names[found.indices[row]], found.names[names[owners[row]]]})
            if len(both) > 1:
                conflicts[int(owners[row])] = f"it is labelled {some(both)}"
        has_any = has_label
    for row, text in new_labels.items():
        y[row] = _new_class(samples.paths[row], text, classes, metadata["multi_label"])
        has_label[row] = has_any[row] = True
        conflicts.pop(row, None)

    _leave_out_bare_splits(candidates, has_any)
    remedy = "If an image may have several labels, pass label_separator='|'."
    candidates.drop("conflict", conflicts, remedy=remedy)
    _drop_unlabelled(candidates, has_label, found.are_folders("train"))
    if metadata["multi_label"]:
        return Labels(y, classes, "tags")
    unlisted = np.flatnonzero(y == UNLABELLED)
    candidates.drop("unlisted class", unlisted, "not in classes", requested=True)
    return Labels(y, classes, "class", labels=y)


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


def _refuse_unknown_classes(found: FoundClasses, classes: list[str], are_chosen: bool) -> None:
    by_split = {split: found.in_split(split) for split in ANNOTATED_SPLITS}
    unused = [name for name in classes if not any(name in own for own in by_split.values())]
    for split, names in by_split.items():
        unknown = sorted(names - set(classes))
        if unknown and are_chosen and unused:
            raise DataError(
                f"classes names {some(unused)}, which no image has, and leaves out "
                f"{some(unknown)}. Check the spelling."
            )
        if unknown and not are_chosen and set(classes) == by_split["train"]:
            needs_file = found.are_folders(split) and not found.are_folders("train")
            advice = f"Add a label file for {split!r} to labels=" if needs_file else "Correct it"
            raise DataError(
                f"The {split} data has the class {some(unknown)}, which the training data lacks. "
                f"{advice}, or name the classes to use in classes=."
            )
        if unknown and not are_chosen:
            raise DataError(
                f"The {split} data has the class {some(unknown)}, but the checkpoint's classes are "
                f"{some(classes)}. To train on other classes, start a new run with --init_from. "
                "To leave those images out, pass the checkpoint's classes as classes=."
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


def encode_values(
    candidates: Candidates, metadata: Mapping[str, Any], new_labels: Mapping[int, str]
) -> Labels:
    """Values to regress on, or soft labels."""
    samples, found = candidates.samples, _detail(candidates.samples, "values")
    names = list(metadata.get("target_names") or metadata["classes"])
    if sorted(found) != sorted(names):
        raise DataError(
            f"The labels are the columns {some(found, 10)}, but classes or the checkpoint names "
            f"{some(names, 10)}. Pass those as label_column=."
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
    found, owners = _detail(samples, "values"), samples.sample_of_row
    with np.errstate(over="ignore"):
        columns = [np.asarray(samples.rows[f"value {found.index(name)}"]) for name in names]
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
