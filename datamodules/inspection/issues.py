"""A report's issues by kind, ranked by their scores, and written as issues.csv."""

import codecs
import csv
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from datamodules.common.plain_text import csv_cell, name_cell, printable
from datamodules.inspection.figures import shortened
from datamodules.preparing.exclusions import COLUMNS, KEEP, RELABELLED
from datamodules.preparing.report import Finding, Report, Scores, kind_title

_ORDER = ("dropped", "flagged", "cut", "changed", "noted", "skipped")


@dataclass(frozen=True)
class Ranking:
    """The scores of one kind of issue. Rank 1 is the worst, and equal scores share a rank.

    Attributes:
        ascending: The scores that are ranked.
        scores: Those of all of the main data, if the check keeps them. Otherwise the flagged
            items are ranked among themselves.
    """

    ascending: np.ndarray
    scores: Scores | None

    @property
    def threshold(self) -> float | None:
        return None if self.scores is None else float(self.scores.threshold)

    def ranks(self, scores: Any) -> Any:
        """Of one score, or of many."""
        return 1 + len(self.ascending) - self.ascending.searchsorted(scores, side="right")


@dataclass
class Group:
    """The findings of one kind and action, in all splits. Graded scores have a ranking."""

    kind: str
    action: str
    findings: list[Finding]
    ranking: Ranking | None = None

    @property
    def title(self) -> str:
        return shortened(kind_title(self.kind), 60)

    @property
    def count(self) -> int:
        return sum(len(finding.items) for finding in self.findings)

    @property
    def has_scores(self) -> bool:
        return all(finding.scores is not None for finding in self.findings)

    @property
    def splits(self) -> list[str]:
        return list(dict.fromkeys(finding.split for finding in self.findings))

    @property
    def can_drop(self) -> bool:
        """Whether `drop` could name this kind."""
        has_rows = any(f.split == "train" and f.rows is not None for f in self.findings)
        return self.action == "flagged" and has_rows


def groups_of(report: Report) -> list[Group]:
    groups: dict[tuple[str, str], Group] = {}
    for finding in report.findings:
        key = finding.kind, finding.action
        groups.setdefault(key, Group(*key, [])).findings.append(finding)
    for group in groups.values():
        if group.has_scores:
            group.ranking = _ranking(report, group.kind)
    return sorted(groups.values(), key=lambda group: (_ORDER.index(group.action), -group.count))


def worst_first(finding: Finding) -> np.ndarray:
    """The positions of a finding's issues."""
    if finding.scores is None:
        return np.arange(len(finding.items))
    return np.argsort(-np.asarray(finding.scores, np.float64), kind="stable")


def count_items(report: Report, action: str) -> int:
    """The items that were treated so. One with two issues counts once."""
    findings = [finding for finding in report.findings if finding.action == action]
    count = sum(len(finding.items) for finding in findings if finding.rows is None)
    for split in {finding.split for finding in findings}:
        rows = [f.rows for f in findings if f.split == split and f.rows is not None]
        count += len(np.unique(np.concatenate(rows))) if rows else 0
    return count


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


def _ranking(report: Report, kind: str) -> Ranking | None:
    """None if the scores say no more than yes and no."""
    scores = report.scores.get(kind)
    flagged = [f.scores for f in report.findings if f.kind == kind and f.scores is not None]
    values = np.concatenate([scores.values] if scores else flagged, dtype=np.float64)
    values = np.sort(values[~np.isnan(values)])
    if np.isin(values, (0, 1)).all() or values[0] == values[-1]:
        return None
    return Ranking(values, scores)


def _rows(finding: Finding, ranking: Ranking | None, kept: Collection[str]) -> Iterator[tuple]:
    kind, twins = name_cell(kind_title(finding.kind)), finding.twins
    ranks = None if ranking is None else ranking.ranks(finding.scores)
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
