"""What an image folder's model learns from: classes or values, extra columns, and given folds."""

from dataclasses import KW_ONLY, replace
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from datamodules.common import checks
from datamodules.common.plain_text import some
from datamodules.errors import DataError
from datamodules.images import frames
from datamodules.images.folder_data import Images, keeps_released_split
from datamodules.images.listing.listing import Listing
from datamodules.images.listing.options import LabelOptions
from datamodules.preparing.arguments import ArgumentGroup
from datamodules.preparing.kind import Context
from datamodules.preparing.restored import Restored
from datamodules.preparing.split_data import Selection, SplitData, Splits
from datamodules.targets import extras
from datamodules.targets.classes import check_class_names
from datamodules.targets.spelling import notes_on_odd_classes
from datamodules.targets.values import Values

if TYPE_CHECKING:
    from datamodules.images.splits import PhotoSplitter


class TargetArguments(ArgumentGroup):
    """The arguments that say what an image folder's labels are.

    Args:
        classes: The classes to use, in label order. By default all, sorted as torchvision does.
        image_column: The column of file names or ids, if it is not recognised.
        label_column: The column of labels, if it is not recognised. Or a list of columns that
            hold 0 and 1, class probabilities, or regression targets.
        label_separator: What separates several labels in one cell, or "" never to split a cell.
            By default it is inferred from the cells.
        label_pattern: A regular expression whose brackets capture the label in each file's name,
            in place of `labels`. Named groups serve as columns.
        task: "regression" makes `y` float32 values. "classification" says that the labels are
            classes, even if they look like masks, boxes, captions or measurements. By default
            such data is an error.
        extras: Columns to add to each batch, as a dict of tensors. "index" is for `dm.items`.
        fold_column: The column that gives each image's fold, if it is not called "fold" or
            "kfold". `fold` says which to hold out.
        hold_out: Which images `val_split` or `fold` takes: "random" ones, or the "tail" of a
            video. By default the tail if the images look like a video's frames.
    """

    _: KW_ONLY
    classes: list[str] | None = None
    image_column: str | None = None
    label_column: str | list[str] | None = None
    label_separator: str | None = None
    label_pattern: str | None = None
    task: str | None = None
    extras: list[str] | None = None
    fold_column: str | None = None
    hold_out: Literal["random", "tail"] | None = None


class FolderTargets:
    """`TargetArguments`, checked, and all that follows from them once the images are listed."""

    def __init__(self, given: TargetArguments, group_by: str | None) -> None:
        self.classes = check_class_names(given.classes)
        self.extras = extras.check_extras(given.extras)
        self.hold_out = checks.one_of("hold_out", given.hold_out, ("random", "tail", None))
        self.options = LabelOptions(
            given.image_column,
            given.label_column,
            given.label_separator,
            group_by,
            given.task,
            self.classes or (),
            given.label_pattern,
            [name for name in self.extras if name != extras.INDEX],
            given.fold_column,
        )
        deciding = {
            "fold_column": given.fold_column is not None,
            "group_by": group_by is not None and (given.fold_column or self.hold_out == "tail"),
            "hold_out": self.hold_out is not None,
        }
        if len(names := [name for name, decides in deciding.items() if decides]) > 1:
            raise DataError(f"{' and '.join(names)} each decide the split: give only one.")

    def describe(self, listing: Listing) -> dict[str, Any]:
        """The metadata that the labels give."""
        values = listing.values
        if values is None:
            return {"classes": listing.classes(), "multi_label": listing.multi_label}
        if values.are_classes:
            return {"classes": values.names, "multi_label": values.is_multi_label}
        return {"classes": [], "multi_label": False, "target_names": values.names}

    def describe_extras(self, listing: Listing) -> dict[str, str | list[str]]:
        return {name: extras.describe_extra(listing.cells[name]) for name in self.options.extras}

    def check_checkpoint(self, restored: Restored) -> None:
        if "classes" not in restored.metadata:
            return
        trained = "regression" if restored.metadata.get("target_names") else "classification"
        if self.options.task not in (None, trained):
            raise DataError(
                f"task is {self.options.task!r}, but the checkpoint was trained for {trained}. "
                "Leave task out, or load only the weights."
            )

    def check_listing(self, listing: Listing, context: Context) -> None:
        """Refuse labels that do not fit the model, before any image is decoded."""
        from datamodules.images import cleaning

        listing.raise_objection()
        classes, values = context.classes, listing.values
        expected = context.metadata.get("target_names")
        if values is not None:
            expected = expected or classes
            if sorted(values.names) != sorted(expected):
                raise DataError(
                    f"The labels are the columns {some(values.names, 10)}, but classes or the "
                    f"checkpoint names {some(expected, 10)}. Pass those as label_column=."
                )
        elif expected and listing.has_classes:
            raise DataError(
                f"The checkpoint predicts the values {some(expected, 10)}, but the labels were "
                'read as classes. Pass task="regression".'
            )
        else:
            listing.encode_accents_like(classes)
            origin = "data" if classes == listing.classes() else "checkpoint"
            cleaning.check_classes(listing, classes, "argument" if self.classes else origin)

    def splits(self, splitter: "PhotoSplitter", context: Context) -> Splits:
        listing = splitter.listing
        if listing.values is not None:
            splits = _splits_with_values(splitter, listing.values, context)
        elif listing.has_classes:
            splits = _splits_with_classes(splitter, context)
        else:
            note = "There are no labels, so a batch is x alone. A label file goes in labels=."
            context.report.note(note)
            splits = splitter.splits()
        if "val" in splits and self.hold_out:
            raise DataError("hold_out needs data with no validation set of its own. Leave one out.")
        if "train" in splits and "val" not in splits:
            splits["train"] = self._with_hold_out(splits["train"], context)
        if listing.fold_column and ("train" not in splits or splits["train"].in_fold is None):
            context.report.ledger.close([listing.fold_column], "column", "the labels")
        return splits

    def with_extras(self, splits: Splits, context: Context) -> Splits:
        """Add the extra columns to what the splits share, and report their gaps."""
        if not self.extras:
            return splits
        images: Images = next(iter(splits.values())).data
        names = images.listing.originals.names
        encoded: dict[str, np.ndarray] = {}
        for name in self.extras:
            if name == extras.INDEX:
                encoded[name] = np.arange(len(names))
                continue
            cells, form = images.listing.cells[name], context.metadata["extras"][name]
            encoded[name], gaps = extras.encode_extra(name, cells, form, names)
            stand_in = "NaN" if form == "float32" else "-1"
            for split, data in splits.items():
                rows = data.rows.array()
                items = Selection(names, rows[gaps[rows]])
                reason = f"its {name!r} is missing or unknown, so it is {stand_in} in batches"
                context.report.add("missing extra", "noted", split, items, reason)
        images = replace(images, extras=encoded)
        return {split: replace(data, data=images) for split, data in splits.items()}

    def _with_hold_out(self, train: SplitData[Images], context: Context) -> SplitData[Images]:
        listing, rule, rows = train.data.listing, context.settings.split_rule, train.rows.array()
        if (column := self.options.fold_column) is not None:
            in_fold = extras.rows_in_fold(listing.cells[column], column, rule.fold, rule.num_folds)
            return replace(train, in_fold=in_fold)
        if self.hold_out == "tail" and len(rows):
            return _with_tail(train)
        is_open = self.hold_out is None and self.options.group_by is None and rule.val_split != 0
        if not is_open or keeps_released_split(context.restored):
            return train
        if (in_found_fold := _rows_in_found_fold(listing, context)) is not None:
            return replace(train, in_fold=in_found_fold)
        if listing.groups is None and frames.look_like_frames(train):
            taken = "the last images, since they look like a video's frames"
            context.report.ledger.note_choice(
                "the validation split", taken, "hold_out= or group_by="
            )
            return _with_tail(train)
        return train


def _with_tail(train: SplitData[Images]) -> SplitData[Images]:
    times = frames.times(train.data.listing, train.rows.array(), train.labels)
    return replace(train, hold_out="tail", times=times)


def _rows_in_found_fold(listing: Listing, context: Context) -> np.ndarray | None:
    """Follow a column that is named for folds, unless the arguments ask for other shares."""
    column, rule = listing.fold_column, context.settings.split_rule
    if column is None or rule.val_split is not None:
        return None
    folds = extras.fold_numbers(listing.cells[column])
    if len(folds) < 2 or rule.num_folds not in (None, len(folds)):
        return None
    name, number = list(folds.items())[rule.fold or 0]
    taken = f"the rows whose {column!r} is {name!r}"
    context.report.ledger.note_choice(
        "the validation split", taken, "fold_column= and fold=, or ignore="
    )
    return extras.rows_in_fold(listing.cells[column], column, number, None)


def _splits_with_classes(splitter: "PhotoSplitter", context: Context) -> Splits:
    listing, classes, report = splitter.listing, context.classes, context.report
    if all(listing.labels[row] is None for row in listing.rows_of("test").tolist()):
        splitter.test_is_for_predicting()
    for split, rows in splitter.rows.items():
        if split != "predict":
            splitter.rows[split] = splitter.cleaner.labelled(split, rows, classes)
    targets = listing.encode(classes)
    report.notes += notes_on_odd_classes(classes)
    if listing.multi_label and (left_out := listing.classes_in("train") - set(classes)):
        report.ledger.close(sorted(left_out), "label", "classes")
    return splitter.splits(targets, targets.data, None if listing.multi_label else targets)


def _splits_with_values(splitter: "PhotoSplitter", values: Values, context: Context) -> Splits:
    listing, metadata = splitter.listing, context.metadata
    names = metadata.get("target_names") or context.classes
    table = np.ascontiguousarray(values.table[:, [values.names.index(name) for name in names]])
    gaps = np.isnan(table)
    if gaps[listing.rows_of("test")].all():
        splitter.test_is_for_predicting()
    splitter.drop("conflict", listing.disputed, "Give each image one row.")
    lacking = np.flatnonzero(gaps.any(1)).tolist()
    unlisted = {row: listing.why_unlabelled for row in lacking if not listing.is_in_table(row)}
    splitter.drop("unlabelled", unlisted, "Give them labels.", listing.labels_select)
    reasons = {row: f"it has no number for {names[gaps[row].argmax()]!r}" for row in lacking}
    splitter.drop("missing target", reasons, "Fill those cells in, or remove their rows.")
    # The likeliest class of a soft label serves to stratify and to balance.
    has_one_class = values.are_classes and not metadata["multi_label"]
    labels = table.argmax(1) if has_one_class else None
    targets = table[:, 0] if len(names) == 1 else table
    return splitter.splits(targets, table.data, labels, list(map(tuple, table.tolist())))
