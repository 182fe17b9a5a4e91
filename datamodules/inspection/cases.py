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
    sample_figure,
    shortened,
    thumbnail,
)
from datamodules.inspection.ranking import Ranking
from datamodules.preparing.report import Finding, Report, kind_title
from datamodules.preparing.split_data import Selection, SplitData
from datamodules.preparing.viewer import Annotated, Viewer

_ORDER = ("dropped", "flagged", "cut", "changed", "noted", "skipped")
_MOST_FIGURES = 480
# Figures of one kind, in whole lines of the grid.
_PICTURES_OF_A_KIND, _TEXTS_OF_A_KIND = 12, 4
# Each side of a threshold gets this many, if the page has room.
_BORDERLINE_PICTURES, _BORDERLINE_TEXTS = 6, 2

Place = tuple[SplitData[Any], int]


class Case(NamedTuple):
    finding: Finding
    position: int

    @property
    def score(self) -> float:
        assert self.finding.scores is not None
        return float(self.finding.scores[self.position])

    @property
    def reason(self) -> str:
        reasons = self.finding.reasons
        return str(reasons if isinstance(reasons, str) else reasons[self.position])


class Example(NamedTuple):
    """A case as the page shows it. Without a figure, it is a line of a table."""

    item: str
    reason: str
    place: str
    figure: Captioned | None
    twin: Captioned | None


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
            cases.sort(key=lambda case: -case.score)
        return cases[:count]

    def mildest(self, count: int) -> list[Case]:
        """Those with the lowest scores, the worst first."""
        cases = [Case(f, at) for f in self.findings for at in worst_first(f)[::-1][:count].tolist()]
        return sorted(cases, key=lambda case: case.score)[:count][::-1]

    def near_misses(self, count: int) -> list[Case]:
        """The items that were nearest to being flagged."""
        finding = self.ranking and self.ranking.nearest_unflagged(self.kind, count)
        return [Case(finding, at) for at in range(len(finding.items))] if finding else []


def worst_first(finding: Finding) -> np.ndarray:
    if finding.scores is None:
        return np.arange(len(finding.items))
    return np.argsort(-np.asarray(finding.scores, np.float64), kind="stable")


def groups_of(report: Report) -> list[Group]:
    groups: dict[tuple[str, str], Group] = {}
    for finding in report.findings:
        key = finding.kind, finding.action
        groups.setdefault(key, Group(*key, [])).findings.append(finding)
    for group in groups.values():
        if group.has_scores:
            scored = [f for f in report.findings if f.kind == group.kind and f.scores is not None]
            ranking = Ranking(scored, report.scores.get(group.kind))
            group.ranking = ranking if ranking.is_graded else None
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
        ranked = [group for group in groups if group.ranking and group.action != "noted"]
        figures = min(wanted, _MOST_FIGURES // max(len(groups) + len(ranked), 1))
        self._cases = {id(g): g.worst(figures // (1 + g.has_twins) or 1) for g in groups}
        a_side = min(_BORDERLINE_TEXTS if viewer.is_text else _BORDERLINE_PICTURES, figures // 2)
        self._mildest, self._near_misses = {}, {}
        for group in ranked:
            unshown = group.count - self.shown(group)
            self._mildest[id(group)] = group.mildest(min(a_side // (1 + group.has_twins), unshown))
            self._near_misses[id(group)] = group.near_misses(a_side)
        chosen = (*self._cases.values(), *self._mildest.values(), *self._near_misses.values())
        self._places = self._locate([case for some in chosen for case in some])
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
        return self._examples(group, self._cases[id(group)])

    def mildest(self, group: Group) -> list[Example]:
        """The last to be flagged, unless they are among the worst already."""
        return self._examples(group, self._mildest.get(id(group), []))

    def near_misses(self, group: Group) -> list[Example]:
        return self._examples(group, self._near_misses.get(id(group), []))

    def _examples(self, group: Group, cases: list[Case]) -> list[Example]:
        examples = []
        pairs: set[tuple[str, str]] = set()
        for case in cases:
            finding, at = case
            item, twin = str(finding.items[at]), None
            if finding.twins is not None:
                if (finding.twins[at], item) in pairs:  # Both sides of a conflict are one pair.
                    continue
                pairs.add((item, finding.twins[at]))
                twin = self._figure(finding.twins[at], group.kind)
            why = self.short(case.reason, 300)
            place = group.ranking.place(case.score) if group.ranking else ""
            figure = self._figure(item, group.kind)
            examples.append(Example(self.short(item), why, place, figure, twin))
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
