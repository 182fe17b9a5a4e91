"""From a table to the cleaned rows of a split."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from datamodules.arrays.cleaning import Faults, largest_in
from datamodules.arrays.column import Column
from datamodules.arrays.features import Features
from datamodules.arrays.source import Field
from datamodules.arrays.table import Table
from datamodules.arrays.targets import Targets, group_keys
from datamodules.cache import Cache, digest
from datamodules.loading.rows import Rows
from datamodules.preparing.report import Action, Report
from datamodules.preparing.split_data import Numbered, Selection, SplitData

NOT_FINITE, UNLABELLED = "not finite", "unlabelled"
_FEW_VALUES = 20


@dataclass(frozen=True)
class Arrays:
    """A table, with its labels as batches hold them."""

    table: Table
    labels: Field | None


@dataclass(frozen=True)
class PartMaker:
    """Numbers the labels, and leaves out what a model cannot learn from."""

    features: Features
    targets: Targets | None
    label_out_dtype: np.dtype | None
    clean: bool
    cache: Cache

    def part(self, split: str, table: Table, report: Report) -> SplitData[Arrays]:
        names, lost = Numbered(split, len(table)), np.empty(0, np.int64)
        labels, numbers = None, None

        def record(kind: str, action: Action, rows: np.ndarray, reasons: Any, remedy: str) -> None:
            report.add(kind, action, split, Selection(names, rows), reasons, remedy=remedy)

        if table.labels is not None and self.targets is not None:
            column = table.labels
            dtype: np.dtype = np.dtype(np.int64)
            reasons: Any = f"no label in {column.name}"
            if self.targets.is_numbered:
                shard, lost = self.targets.number(column, self.cache)
                column, numbers = Column([shard]), shard.array
            elif self.targets.form != "ids":
                dtype = np.dtype(np.float32)
            labels = Field(column, self.label_out_dtype or dtype)
            if self.clean and not self.targets.is_numbered:
                reasons = Faults.find(column, largest_in(labels.dtype), self.cache)
                lost = reasons.rows
            record(UNLABELLED, "dropped", lost, reasons, "Label them, or leave them out.")
        for key, column in table.inputs.items() if self.clean else ():
            faults = self.features.faults(key, table, self.cache).besides(lost)
            is_filled = self.features.fills(key, column)
            remedy = "Set fill='mean' (or 'median', or a number), or drop those features."
            record(NOT_FINITE, "changed" if is_filled else "dropped", faults.rows, faults, remedy)
            lost = lost if is_filled else np.concatenate([lost, faults.rows])
        keys = None if table.groups is None else group_keys(table.groups, self.cache)
        fingerprint = digest([column.fingerprint for column in table.columns()])
        rows = Rows(len(table)).without(lost)
        return SplitData(Arrays(table, labels), rows, names, numbers, keys, fingerprint)


def describe_task(targets: Targets, labels: Column, was_asked: bool) -> str:
    """What the labels were taken for, and how to say otherwise."""
    has_gaps = targets.task == "classification" and labels.dtype.kind == "f"
    stored = "whole numbers" if has_gaps else labels.dtype
    text = f"task={targets.task}" + ("" if was_asked else f", since the labels are {stored}")
    if targets.form == "values":
        values = np.unique(next(labels.blocks())[1])
        values = values[np.isfinite(values)]
        looks_like_classes = len(values) <= _FEW_VALUES and (values == values.round()).all()
        hint = ". If they are classes, set task='classification'"
        return text + hint * bool(looks_like_classes and not was_asked) + "."
    if targets.form == "classes":
        if targets.classes != list(range(len(targets.classes))):
            place = next(at for at, label in enumerate(targets.classes) if label != at)
            text += ". Labels are numbered by their place in `classes`"
            text += f", so {targets.classes[place]!r} arrives as {place}"
        is_numeric = labels.dtype.kind in "iuf" and not was_asked
        if is_numeric and len(targets.classes) > max(_FEW_VALUES, len(labels) // 5):
            text += ". If they are quantities, set task='regression'"
        return text + "."
    return (
        f"{text}. "
        + {
            "one-hot": "One-hot rows arrive as class numbers.",
            "multi-label": "A sample can have several classes: labels are rows of zeros and ones.",
            "soft": "Labels are rows of class probabilities.",
            "ids": f"Labels arrive as they are, in shape {labels.row_shape}.",
        }[targets.form]
    )
