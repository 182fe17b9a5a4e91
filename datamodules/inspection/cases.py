"""The issues of each kind, and the worst few of them drawn."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from datamodules.inspection.figures import (
    Captioned,
    Excerpt,
    Thumbnail,
    annotated_thumbnail,
    excerpt,
    number,
    sample_figure,
    shortened,
    thumbnail,
)
from datamodules.preparing.report import Finding, Report, kind_title
from datamodules.preparing.split_data import Selection, SplitData
from datamodules.preparing.viewer import Annotated, Viewer

_ORDER = ("dropped", "flagged", "cut", "changed", "noted", "skipped")
_MOST_FIGURES = 480
# Figures of one kind, in whole lines of the grid.
_PICTURES_OF_A_KIND, _TEXTS_OF_A_KIND = 12, 4

Place = tuple[SplitData[Any], int]


class Case(NamedTuple):
    finding: Finding
    position: int

    @property
    def reason(self) -> str:
        reasons = self.finding.reasons
        return str(reasons if isinstance(reasons, str) else reasons[self.position])


class Example(NamedTuple):
    """A case as the page shows it. Without a figure, it is a line of a table."""

    item: str
    reason: str
    figure: Captioned | None
    twin: Captioned | None


@dataclass
class Group:
    """The findings of one kind and action, in all splits."""

    kind: str
    action: str
    findings: list[Finding]

    @property
    def title(self) -> str:
        return shortened(kind_title(self.kind), 60)

    @property
    def count(self) -> int:
        return sum(len(finding.items) for finding in self.findings)

    @property
    def has_twins(self) -> bool:
        return any(finding.twins is not None for finding in self.findings)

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

    def worst(self, count: int) -> list[Case]:
        """Those with the highest scores, or the first."""
        cases = [Case(f, at) for f in self.findings for at in worst_first(f)[:count].tolist()]
        if self.has_scores:
            cases.sort(key=lambda case: -case.finding.scores[case.position])  # type: ignore[index]
        return cases[:count]


def worst_first(finding: Finding) -> np.ndarray:
    if finding.scores is None:
        return np.arange(len(finding.items))
    return np.argsort(-np.asarray(finding.scores, np.float64), kind="stable")


def groups_of(report: Report) -> list[Group]:
    groups: dict[tuple[str, str], Group] = {}
    for finding in report.findings:
        key = finding.kind, finding.action
        groups.setdefault(key, Group(*key, [])).findings.append(finding)
    return sorted(groups.values(), key=lambda group: (_ORDER.index(group.action), -group.count))


def count_items(report: Report, action: str) -> int:
    """The items that were treated so. One with two issues counts once."""
    findings = [finding for finding in report.findings if finding.action == action]
    count = sum(len(finding.items) for finding in findings if finding.rows is None)
    for split in {finding.split for finding in findings}:
        rows = [f.rows for f in findings if f.split == split and f.rows is not None]
        count += len(np.unique(np.concatenate(rows))) if rows else 0
    return count


class Gallery:
    """Chooses the cases to show, within a budget for the whole page, and draws them."""

    def __init__(self, viewer: Viewer, groups: list[Group]) -> None:
        self._viewer = viewer
        wanted = _TEXTS_OF_A_KIND if viewer.is_text else _PICTURES_OF_A_KIND
        figures = min(wanted, _MOST_FIGURES // max(len(groups), 1))
        self._cases = {id(g): g.worst(figures // (1 + g.has_twins) or 1) for g in groups}
        self._places = self._locate([case for some in self._cases.values() for case in some])
        self._folder = _shared_folder(viewer)

    def short(self, text: str, most: int = 200) -> str:
        """Without the folder that all items share."""
        return shortened(text.replace(self._folder, ""), most)

    def example(self, group: Group) -> str:
        case = self._cases[id(group)][0]
        return f"{self.short(case.finding.items[case.position], 60)}: {self.short(case.reason, 90)}"

    def shown(self, group: Group) -> int:
        return len(self._cases[id(group)])

    def examples(self, group: Group) -> list[Example]:
        examples = []
        pairs: set[tuple[str, str]] = set()
        for case in self._cases[id(group)]:
            finding, at = case
            item, twin = str(finding.items[at]), None
            if finding.twins is not None:
                if (finding.twins[at], item) in pairs:  # Both sides of a conflict are one pair.
                    continue
                pairs.add((item, finding.twins[at]))
                twin = self._figure(finding.twins[at], group.kind)
            why = self.short(case.reason, 300)
            is_graded = finding.scores is not None and np.ptp(finding.scores) > 0
            if finding.scores is not None and is_graded and not any(map(str.isdigit, why)):
                why += f" (score {number(finding.scores[at])})"
            examples.append(Example(self.short(item), why, self._figure(item, group.kind), twin))
        return examples

    def _figure(self, name: str, kind: str) -> Captioned | None:
        if (place := self._places.get(name)) is None:
            return None
        viewer = self._viewer
        figure: Thumbnail | Excerpt
        if viewer.is_text:
            if not (runs := viewer.runs(*place)):
                return None
            figure = excerpt(runs, viewer.highlights_loss, kind)
        else:
            if (sample := viewer.figure(*place, kind)) is None:
                return None
            if isinstance(sample, Annotated):
                figure = annotated_thumbnail(sample, viewer.classes)
            else:
                figure = sample_figure(sample, viewer.feature_names)
        caption, label = self.short(name, 80), viewer.label(*place)
        if isinstance(label, str) and label not in caption:
            caption += f" · {shortened(label, 60)}"
        return Captioned(figure, caption, list(map(thumbnail, viewer.pictures(*place))))

    def _locate(self, cases: list[Case]) -> dict[str, Place]:
        parts = {id(part.names): part for part in self._viewer.items.values()}
        places: dict[str, Place] = {}
        unplaced = set()
        for finding, at in cases:
            names: Sequence[str] | None
            for names in (finding.items, finding.twins):
                if isinstance(names, Selection) and id(names.names) in parts:
                    places[names[at]] = parts[id(names.names)], int(names.rows[at])
                elif names is not None and finding.action != "skipped":
                    unplaced.add(str(names[at]))
        for part in parts.values() if unplaced else ():  # This may go through every name.
            places |= {name: (part, row) for row, name in part.find(unplaced).items()}
        return places


def _shared_folder(viewer: Viewer) -> str:
    ends = [part.names[at] for part in viewer.items.values() for at in (0, len(part.names) - 1)]
    if not ends or not all(map(os.path.isabs, ends)):
        return ""
    folder = os.path.commonpath([os.path.dirname(end) for end in ends])
    return folder + os.sep if os.path.dirname(folder) != folder else ""
