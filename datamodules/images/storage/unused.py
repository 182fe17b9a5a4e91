"""Names the files of which some pages, frames or bands are not used."""

from collections.abc import Sequence

import numpy as np

from datamodules.images.storage.store import Store
from datamodules.preparing.report import Described, Report
from datamodules.preparing.split_columns import SPLITS
from datamodules.preparing.split_data import Selection


def note_unused_parts(
    store: Store, names: Sequence[str], splits: np.ndarray, report: Report
) -> None:
    for field, kind, describe in (
        ("unused_frames", "unused frames", _describe_frames),
        ("unused_bands", "unused bands", _describe_bands),
    ):
        counts = store.records[field]
        found = np.flatnonzero(counts)
        for split in np.unique(splits[found]).tolist():
            rows = found[splits[found] == split]
            reasons = Described(counts[rows], describe)
            report.add(kind, "noted", SPLITS[split], Selection(names, rows), reasons)


def _describe_frames(unused: int) -> str:
    return f"it has {unused + 1:,} pages or frames, of which only one is used"


def _describe_bands(unused: int) -> str:
    bands = "1 band, which is" if unused == 1 else f"{unused} bands, which are"
    return (
        f"beside its picture it has {bands} not used; ImageFolderDataModule trains on all bands "
        "if it is given their number, as in channels=4"
    )
