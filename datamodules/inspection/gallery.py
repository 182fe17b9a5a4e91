"""The worst and the borderline cases of each kind of issue, drawn."""

import os
from itertools import starmap, zip_longest
from typing import Any, NamedTuple

import numpy as np

from datamodules.inspection import figures
from datamodules.inspection.figures import Captioned, number, shortened
from datamodules.inspection.issues import Group, worst_first
from datamodules.preparing.report import Finding, Issue
from datamodules.preparing.split_data import Selection, SplitData
from datamodules.preparing.viewer import Viewer

_MOST_FIGURES = 480
# Figures of one kind, in whole lines of the grid.
_PICTURES_OF_A_KIND, _TEXTS_OF_A_KIND = 12, 4
# Each side of a threshold gets this many, if the page has room.
_BORDERLINE_PICTURES, _BORDERLINE_TEXTS = 6, 2


class Case(NamedTuple):
    """One issue, and the name of its item's twin if it has one."""

    issue: Issue
    twin: str | None


class Card(NamedTuple):
    """What the page shows of a group. Each list has the worst case first.

    Attributes:
        mildest: The last to be flagged, unless they are among the worst already.
        near_misses: The items that were nearest to being flagged.
    """

    group: Group
    worst: list[Case]
    mildest: list[Case]
    near_misses: list[Case]


class Example(NamedTuple):
    """A case as the page shows it. Without a figure, it is a line of a table."""

    item: str
    reason: str
    place: str
    figure: Captioned | None
    twin: Captioned | None


class Gallery:
    """Chooses the cases to show, within a budget for the whole page, and draws them."""

    def __init__(self, viewer: Viewer, groups: list[Group]) -> None:
        self._viewer, self._folder = viewer, _shared_folder(viewer)
        self._parts = {id(part.names): part for part in viewer.items.values()}
        self._rows: dict[str, tuple[SplitData[Any], int]] = {}
        self._names_to_find: set[str] = set()
        wanted = _TEXTS_OF_A_KIND if viewer.is_text else _PICTURES_OF_A_KIND
        sections = len(groups) + sum(map(_has_borderline, groups))
        budget = min(wanted, _MOST_FIGURES // max(sections, 1))
        self.cards = [self._card(group, budget) for group in groups]
        if self._names_to_find:  # Finding may go through every name, so it is done once.
            for part in self._parts.values():
                for row, name in part.find(self._names_to_find).items():
                    self._rows[name] = part, row

    def short(self, text: str, most: int = 200) -> str:
        """Without the folder that all items share."""
        return shortened(text.replace(self._folder, ""), most)

    def examples(self, group: Group, cases: list[Case]) -> list[Example]:
        examples = []
        pairs: set[tuple[str | None, str | None]] = set()
        for issue, twin in cases:
            if (twin, issue.item) in pairs:  # Both sides of a conflict are one pair.
                continue
            pairs.add((issue.item, twin))
            place = ""
            if (ranking := group.ranking) and issue.score is not None:
                rank, total = ranking.ranks(issue.score), len(ranking.ascending)
                place = f"rank {rank:,} of {total:,}, score {number(issue.score)}"
            item, reason = self.short(issue.item), self.short(issue.reason, 300)
            drawn = self._figure(issue.item, group.kind), self._figure(twin, group.kind)
            examples.append(Example(item, reason, place, *drawn))
        return examples

    def _card(self, group: Group, budget: int) -> Card:
        figures_each = 2 if any(finding.twins is not None for finding in group.findings) else 1
        worst = self._cases(group, max(budget // figures_each, 1), from_worst=True)
        if not _has_borderline(group):
            return Card(group, worst, [], [])
        most = _BORDERLINE_TEXTS if self._viewer.is_text else _BORDERLINE_PICTURES
        most = min(most, budget // 2)
        count = min(most // figures_each, group.count - len(worst))
        mildest = self._cases(group, count, from_worst=False)[::-1]
        return Card(group, worst, mildest, self._near_misses(group, most))

    def _cases(self, group: Group, count: int, from_worst: bool) -> list[Case]:
        """The first `count` cases from one end of a group."""
        cases = []
        for finding in group.findings:
            order = worst_first(finding)
            cases += self._located(finding.only((order if from_worst else order[::-1])[:count]))
        if group.has_scores:
            cases.sort(key=lambda case: case.issue.score or 0, reverse=from_worst)
        return cases[:count]

    def _near_misses(self, group: Group, count: int) -> list[Case]:
        """The items just below the threshold. A score of 0 is no near miss."""
        if group.ranking is None or (scores := group.ranking.scores) is None:
            return []
        below = np.flatnonzero((scores.values < scores.threshold) & (scores.values != 0))
        nearest = below[np.argsort(-scores.values[below], kind="stable")[:count]]
        everything = Finding(group.kind, "noted", "train", scores.items, "", scores.values)
        return self._located(everything.only(nearest))

    def _located(self, finding: Finding) -> list[Case]:
        """The cases of a finding. It notes the rows of their items, or that those must be found."""
        for names in (finding.items, finding.twins or ()):
            if isinstance(names, Selection) and (part := self._parts.get(id(names.names))):
                self._rows |= {name: (part, int(names.rows[at])) for at, name in enumerate(names)}
            elif finding.action != "skipped":
                self._names_to_find.update(map(str, names))
        return list(starmap(Case, zip_longest(finding, finding.twins or ())))

    def _figure(self, name: str | None, kind: str) -> Captioned | None:
        if name is None or name not in self._rows:
            return None
        viewer, (part, row) = self._viewer, self._rows[name]
        figure: figures.Thumbnail | figures.Excerpt
        if viewer.is_text:
            if not (runs := viewer.runs(part, row)):
                return None
            figure = figures.excerpt(runs, viewer.highlights_loss, kind)
        else:
            if (sample := viewer.figure(part, row, kind)) is None:
                return None
            figure = figures.sample_figure(sample, viewer)
        caption, label = self.short(name, 80), viewer.label(part, row)
        if isinstance(label, str) and label not in caption:
            caption += f" · {shortened(label, 60)}"
        return Captioned(figure, caption, list(map(figures.thumbnail, viewer.pictures(part, row))))


def _has_borderline(group: Group) -> bool:
    return group.ranking is not None and group.action != "noted"


def _shared_folder(viewer: Viewer) -> str:
    ends = [part.names[at] for part in viewer.items.values() for at in (0, len(part.names) - 1)]
    if not ends or not all(map(os.path.isabs, ends)):
        return ""
    folder = os.path.commonpath([os.path.dirname(end) for end in ends])
    return folder + os.sep if os.path.dirname(folder) != folder else ""
