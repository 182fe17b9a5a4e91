"""From the data as it was found to the splits in use: drop, exclude, hold out, subset."""

import os
from collections.abc import Collection, Iterable
from numbers import Integral
from typing import Any

import numpy as np
import torch
from lightning.pytorch.utilities import rank_zero_warn

from datamodules.errors import DataError
from datamodules.loading.source import Split
from datamodules.part import Part
from datamodules.plain_text import printable
from datamodules.report import Report

Parts = dict[Split, Part[Any]]


def kinds_to_drop(drop: Iterable[str] | None, known: Collection[str]) -> list[str]:
    kinds = [drop] if isinstance(drop, str) else list(drop or ())
    for kind in kinds:
        if kind not in known:
            choices = ", ".join(map(repr, known)) or "nothing"
            raise DataError(f"drop names {kind!r}, but this DataModule flags {choices}.")
    return kinds


def items_to_exclude(exclude: Any) -> set[str]:
    if isinstance(exclude, np.ndarray | torch.Tensor):
        exclude = exclude.tolist()
    items = [exclude] if isinstance(exclude, str | os.PathLike | int) else exclude or ()
    return {f"train/{item}" if isinstance(item, Integral) else str(item) for item in items}


def drop_flagged(parts: Parts, kinds: Collection[str], report: Report) -> None:
    """Drop flagged training rows. The user's own validation and test sets stay whole."""
    for finding in report.findings:
        flagged = finding.action == "flagged" and finding.split == "train"
        if flagged and finding.kind in kinds and finding.rows is not None:
            parts["train"] = parts["train"].without(finding.rows)
            finding.action, finding.requested = "dropped", True


def exclude_items(parts: Parts, items: Collection[str], report: Report) -> None:
    if not items:
        return
    unknown = set(items)
    for split, part in parts.items():
        found = part.find(items)
        unknown -= set(found.values())
        rows = np.array(sorted(found), np.int64)
        parts[split] = part.without(rows)
        report.add("excluded", "dropped", split, part.names_of(rows), "in exclude", requested=True)
    if unknown := unknown and unknown - {issue.item for issue in report}:
        example = next(iter(parts.values())).names[0]
        message = (
            f"exclude names {len(unknown):,} items that the data lacks, such as {min(unknown)}. "
            f"Items are named like {example}."
        )
        report.note(message)
        rank_zero_warn(printable(message))


def refuse_empty(parts: Parts) -> None:
    for split, part in parts.items():
        if not len(part.rows):
            raise DataError(f"No {split} samples are left. Check the data, drop and exclude.")
