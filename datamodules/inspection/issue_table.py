"""Writes issues.csv, which `exclusions` reads back."""

import codecs
import csv
from collections.abc import Collection
from pathlib import Path

from datamodules.common.plain_text import csv_cell, name_cell, printable
from datamodules.inspection.cases import groups_of, worst_first
from datamodules.preparing.exclusions import COLUMNS, KEEP, RELABELLED
from datamodules.preparing.report import Report, kind_title


def write_issues(report: Report, kept: Collection[str], path: Path) -> None:
    """Kind by kind, the worst first. Items in `kept` stay marked so, as do new labels."""
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(COLUMNS)
        for finding in (finding for group in groups_of(report) for finding in group.findings):
            finding = finding.only(worst_first(finding))
            kind, twins = name_cell(kind_title(finding.kind)), finding.twins
            for at, (item, split, _, action, score, reason) in enumerate(finding):
                if finding.kind == RELABELLED:  # Its reason is the new label.
                    written = f"label={reason}"
                elif item in kept and action != "dropped":
                    written = KEEP
                else:
                    written = action
                writer.writerow(
                    (
                        name_cell(item),
                        split,
                        kind,
                        written,
                        "" if score is None else f"{score:.6g}",
                        csv_cell(printable(reason)),
                        "" if twins is None else name_cell(str(twins[at])),
                    )
                )
    if not (content := path.read_bytes()).isascii():  # Without the mark, Excel garbles such names.
        path.write_bytes(codecs.BOM_UTF8 + content)
