"""A DataModule that is given its `SplitData`, to try the shared code without any reader."""

from dataclasses import fields
from typing import Any

import numpy as np
import torch

from datamodules import BaseDataModule, Batches, Kind, Source, SplitData
from datamodules.loading.rows import Rows
from datamodules.preparing.split_data import Copies, Identities, Numbered


class RowNumbers(Source):
    def read(self, step):
        return torch.tensor(step.rows)


class GivenKind(Kind):
    def __init__(self, splits, names, remedies):
        self.splits, self.names, self.remedies = splits, names, remedies or {}

    def describe(self, settings, restored):
        return {"classes": self.names} if self.names else {}

    def open(self, context):
        return self.splits

    def batches(self, split, prepared, run):
        return Batches(RowNumbers())


class Given(BaseDataModule):
    kind_type = GivenKind
    location_arguments = ("splits",)
    splits: Any
    names: list[str] | None = None
    fold_column: str | None = None
    remedies: dict[str, str] | None = None


def part(hashes, groups=None, *, count=None, name="train", labels=None, **more):
    """`more` are further fields of `Identities` or of `SplitData`."""
    if not isinstance(hashes, Copies):
        hashes = np.array(hashes, np.uint64)
        count = len(hashes)
        more.setdefault("fingerprint", str(hash(tuple(hashes.tolist()))))
    own = {f.name: more.pop(f.name) for f in fields(Identities) if f.name in more}
    if labels is not None:
        own["targets_agree"] = lambda one, other: labels[one] == labels[other]
    identities = Identities(hashes, None if groups is None else np.array(groups, np.uint64), **own)
    names = Numbered(name, count)
    return SplitData(range(count), Rows(count), names, labels, identities=identities, **more)


def sides(data):
    """The training rows and the validation rows."""
    return tuple(
        data.parts[split].rows.array().tolist() if split in data.parts else []
        for split in ("train", "val")
    )


def issues(data):
    """The rows that have each kind of issue."""
    return {f.kind: f.rows.tolist() for f in data.report.findings if f.rows is not None}
