"""The issues of each kind, and the worst few of them drawn."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from datamodules.inspection.markup import Html, number, shortened, tag
from datamodules.inspection.viewers import Viewer
from datamodules.preparing.report import Finding, Report, kind_title
from datamodules.preparing.split_data import Selection, SplitData

_ORDER = ("dropped", "flagged", "cut", "changed", "noted", "skipped")
_MOST_FIGURES = 480
# Figures of one kind, in whole lines of the grid.
_FIGURES = {"cases": 12, "texts": 4}

Place = tuple[SplitData[Any], int]


class Case(NamedTuple):
    finding: Finding
    position: int

    @property
    def reason(self) -> str:
        reasons = self.finding.reasons
        return str(reasons if isinstance(reasons, str) else reasons[self.position])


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


class Gallery:
    """Chooses the cases to show, within a budget for the whole page, and draws them."""

    def __init__(self, viewer: Viewer, groups: list[Group]) -> None:
        self._viewer = viewer
        figures = min(_FIGURES[viewer.layout], _MOST_FIGURES // max(len(groups), 1))
        self._cases = {id(g): g.worst(figures // (1 + g.has_twins) or 1) for g in groups}
        self._places = self._locate([case for some in self._cases.values() for case in some])
        self._folder = _shared_folder(viewer)

    def short(self, text: str, most: int = 200) -> str:
        """Without the folder that all items share."""
        return shortened(text.replace(self._folder, ""), most)

    def example(self, group: Group) -> str:
        case = self._cases[id(group)][0]
        return f"{self.short(case.finding.items[case.position], 60)}: {self.short(case.reason, 90)}"

    def draw(self, group: Group) -> list[Html]:
        cases, drawn, listed = self._cases[id(group)], [], []
        pairs: set[tuple[str, str]] = set()
        for case in cases:
            finding, at = case
            if finding.twins is not None:  # Both sides of a conflict are one pair.
                if (finding.twins[at], finding.items[at]) in pairs:
                    continue
                pairs.add((finding.items[at], finding.twins[at]))
            own = self._figure(str(finding.items[at]), group.kind)
            twin = None if finding.twins is None else self._figure(finding.twins[at], group.kind)
            why = self.short(case.reason, 300)
            is_graded = finding.scores is not None and np.ptp(finding.scores) > 0
            if finding.scores is not None and is_graded and not any(map(str.isdigit, why)):
                why += f" (score {number(finding.scores[at])})"
            if own is None:
                listed.append(tag("tr", tag("td", self.short(finding.items[at])), tag("td", why)))
            else:
                drawn.append(
                    tag("div", tag("div.pair", own, twin) if twin else own, tag("p.why", why))
                )
        grid = f"div.grid.{self._viewer.layout}" + ".pairs" * group.has_twins
        which = "worst" if group.has_scores else "first"
        rest = f"The {which} {len(cases)} of {group.count:,}. All are in issues.csv."
        parts = (drawn, tag(grid, drawn)), (listed, tag("table.listed", listed))
        more = [tag("p.muted", rest)] * (group.count > len(cases))
        return [markup for content, markup in parts if content] + more

    def _figure(self, name: str, kind: str) -> Html | None:
        if (place := self._places.get(name)) is None:
            return None
        if (figure := self._viewer.figure(*place, kind)) is None:
            return None
        caption, label = self.short(name, 80), self._viewer.label(*place)
        if isinstance(label, str) and label not in caption:
            caption += f" · {shortened(label, 60)}"
        return tag("figure", figure, tag("figcaption", caption))

    def _locate(self, cases: list[Case]) -> dict[str, Place]:
        parts = {id(part.names): part for part in self._viewer.parts.values()}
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
    ends = [part.names[at] for part in viewer.parts.values() for at in (0, len(part.names) - 1)]
    if not ends or not all(map(os.path.isabs, ends)):
        return ""
    folder = os.path.commonpath([os.path.dirname(end) for end in ends])
    return folder + os.sep if os.path.dirname(folder) != folder else ""
