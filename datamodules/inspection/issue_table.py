"""Writes issues.csv, which `exclusions` reads back."""

import codecs
import csv
from collections.abc import Collection, Iterator
from pathlib import Path

from datamodules.common.plain_text import csv_cell, name_cell, printable
from datamodules.inspection.cases import groups_of, worst_first
from datamodules.inspection.ranking import Ranking
from datamodules.preparing.exclusions import COLUMNS, KEEP, RELABELLED
from datamodules.preparing.report import Finding, Report, kind_title


def write_issues(report: Report, kept: Collection[str], path: Path) -> None:
    """Kind by kind, the worst first. Items in `kept` stay marked so, as do new labels."""
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(COLUMNS)
        for group in groups_of(report):
            for finding in group.findings:
                writer.writerows(_rows(finding.only(worst_first(finding)), group.ranking, kept))
    if not (content := path.read_bytes()).isascii():  # Without the mark, Excel garbles such names.
        path.write_bytes(codecs.BOM_UTF8 + content)


def _rows(finding: Finding, ranking: Ranking | None, kept: Collection[str]) -> Iterator[tuple]:
    kind, twins = name_cell(kind_title(finding.kind)), finding.twins
    ranks = None if ranking is None or finding.scores is None else ranking.ranks(finding.scores)
    threshold = _score_cell(None if ranking is None else ranking.threshold)
    for at, (item, split, _, action, score, reason) in enumerate(finding):
        if finding.kind == RELABELLED:  # Its reason is the new label.
            action = f"label={reason}"
        elif item in kept and action != "dropped":
            action = KEEP
        yield (
            name_cell(item),
            split,
            kind,
            action,
            _score_cell(score),
            csv_cell(printable(reason)),
            "" if twins is None else name_cell(str(twins[at])),
            "" if ranks is None else ranks[at],
            threshold,
        )


def _score_cell(score: float | None) -> str:
    return "" if score is None else f"{score:.6g}"
