"""Flags the chats whose pictures the image checks find fault with."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from datamodules.images.quality.faults import AMPLE_SIDE, flag_faults
from datamodules.loading.rows import Rows
from datamodules.preparing.report import Report
from datamodules.preparing.split_data import Numbered, SplitData, Splits
from datamodules.text.chat.pictures.store import PictureStore


def flag_pictures(
    chats: Splits, pictures: PictureStore, thresholds: Mapping[str, float], report: Report
) -> None:
    """A chat is flagged once for each kind of fault, by its worst picture."""
    count, found = len(pictures.records), Report()
    every = SplitData(None, Rows(count), Numbered("picture", count))
    flag_faults({"train": every}, pictures.records, AMPLE_SIDE, thresholds, found)
    for finding in found.findings:
        assert finding.rows is not None
        ranks = np.full(count, count)  # A finding lists its worst pictures first.
        ranks[finding.rows] = np.arange(len(finding.rows))
        for split, part in chats.items():
            numbers, owners = part.data.pictures_and_chats()
            worst = np.full(len(part.data.table), count)
            np.minimum.at(worst, owners, ranks[numbers])
            rows = part.rows.array()
            rows = rows[worst[rows] < count]
            if len(rows):
                own = finding.only(worst[rows])
                report.findings.append(
                    replace(own, split=split, items=part.names_of(rows), rows=rows)
                )
