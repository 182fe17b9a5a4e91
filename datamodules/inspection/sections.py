"""The sections of the report."""

import os
from collections.abc import Iterator
from importlib import metadata
from typing import Any

import numpy as np
import torch

from datamodules.inspection.cases import Gallery, Group, groups_of
from datamodules.inspection.charts import class_bars, histogram
from datamodules.inspection.markup import Html, joined, number, shortened, tag
from datamodules.inspection.viewers import viewer_for
from datamodules.inspection.viewers.viewer import fields_of
from datamodules.loading.order import balanced_counts
from datamodules.loading.source import Split
from datamodules.preparing.report import Report, kind_title

_SPLIT_NAMES = {"train": "training", "val": "validation", "test": "test", "predict": "prediction"}
_MOST_NOTES, _MOST_SCORE_CHARTS = 40, 18
_FIT_A_SMALL_CARD = 2
_UNSET = ("None", "[]", "{}")


class Sections:
    def __init__(self, datamodule: Any, report: Report) -> None:
        self._datamodule, self._report = datamodule, report
        self._viewer = viewer_for(datamodule, datamodule._data().items)
        self._groups = groups_of(report)
        self._gallery = Gallery(self._viewer, self._groups)

    @property
    def title(self) -> str:
        """The name of the data's file or folder, if it has one."""
        given = self._datamodule.hparams
        place = given.get("root") or given.get("data")
        if isinstance(place, list) and all(isinstance(p, str) and os.path.exists(p) for p in place):
            return shortened(", ".join(map(_last_name, place)), 80)
        is_named = isinstance(place, str)
        return _last_name(place) if is_named else self._report.title

    def header(self) -> Html:
        noun = self._viewer.noun.replace("documents", "windows")
        tiles = [
            ("", n, f"{_SPLIT_NAMES[split]} {noun}") for split, n in self._report.counts.items()
        ]
        for action in ("dropped", "flagged"):
            count = self._distinct(action)
            tiles.append((f".{action}" * bool(count), count, action))
        return tag(
            "header",
            tag(
                "p.muted",
                "Data report",
                f" · {self._report.title}" * (self.title != self._report.title),
            ),
            tag("h1", self.title),
            tag(
                "div.tiles",
                (
                    tag(f"div.tile{c}", tag("b", f"{n:,}"), tag("span.muted", t))
                    for c, n, t in tiles
                ),
            ),
        )

    def overview(self) -> Html:
        if not self._groups:
            more = tag("p.muted", "Add checks of your own with ", tag("code", "scorers="), ".")
            nothing = tag("p", "Nothing was dropped, changed or flagged.")
            return _section("Issues", tag("div.card", nothing, more))
        titles = {
            "th": "Issue",
            "th.action": "Action",
            "th.count": "Count",
            "th.example": "Example",
        }
        head = tag("tr", map(tag, titles, titles.values()))
        lines = (
            tag(
                "tr",
                tag("td.kind", tag("a", group.title, href=f"#issue-{at}")),
                tag("td", _badge(group)),
                tag("td.count", f"{group.count:,}"),
                tag("td.muted.example", self._gallery.example(group)),
            )
            for at, group in enumerate(self._groups)
        )
        advice = tag(
            "p.muted",
            "Flagged items are still in use. Leave out a kind with ",
            tag("code", "drop="),
            ", or mark the rows to spare in issues.csv as keep and pass it as ",
            tag("code", "exclude="),
            ".",
        )
        is_flagged = any(group.action == "flagged" for group in self._groups)
        table = tag("table", head, lines)
        return _section("Issues", tag("div.card", table, advice if is_flagged else None))

    def cases(self) -> Html | None:
        cards = []
        for at, group in enumerate(self._groups):
            can_drop = group.action == "flagged" and any(
                finding.split == "train" and finding.rows is not None for finding in group.findings
            )
            splits = ", ".join(dict.fromkeys(finding.split for finding in group.findings))
            heading = tag(
                "div.heading",
                tag("h3", group.title),
                _badge(group),
                tag("span.muted", f"{group.count:,} in {splits}"),
                tag("code", f"drop=[{group.kind!r}]") if can_drop else None,
            )
            is_small = group.count <= _FIT_A_SMALL_CARD and self._viewer.layout == "cases"
            card = "div.card" + ".small" * is_small
            cards.append(tag(card, heading, self._gallery.draw(group), id=f"issue-{at}"))
        return _section("The worst cases", tag("div.cards", cards)) if cards else None

    def distributions(self, batch: Any) -> Html | None:
        datamodule, classes = self._datamodule, None
        train = datamodule.parts.get("train")
        if train is not None and (counts := self._viewer.class_counts(train)) is not None:
            is_balanced = datamodule.balance != "none"
            after = balanced_counts(counts, datamodule.balance) if is_balanced else None
            classes = class_bars(datamodule.classes, counts, after)
        charts = list(self._viewer.histograms(batch))
        for name, scores in list(self._report.scores.items())[:_MOST_SCORE_CHARTS]:
            if np.isin(scores.values, (0, 1)).all():  # A rule's count says it all.
                continue
            is_built_in = name not in datamodule.scorers and np.isfinite(scores.threshold)
            if is_built_in and not (scores.values >= scores.threshold).any():
                continue
            mark = ("flagged from", scores.threshold) if np.isfinite(scores.threshold) else None
            charts.append(
                histogram(f"Score: {shortened(kind_title(name), 60)}", scores.values, mark)
            )
        content = [classes, tag("div.charts", charts) if any(charts) else None]
        return _section("What the data holds", content) if any(content) else None

    def preparation(self) -> Html:
        datamodule = self._datamodule
        facts = [*self._steps(), *self._report.notes[:_MOST_NOTES]]
        notes = [tag("li", self._gallery.short(fact, 600)) for fact in facts]
        places = {
            name: shortened(value, 160)
            for name in datamodule.location_arguments
            if (value := datamodule.hparams.get(name)) not in (None, [])
        }
        settings = {name: value.strip("'") for name, value in datamodule._given_settings.items()}
        settings |= {"seed": datamodule.seed, "batch_size": datamodule.batch_size}
        settings["scorers"] = ", ".join(datamodule.scorers) or "None"
        for name in ("mean", "std"):
            if name in datamodule.statistics:
                settings[name] = ", ".join(map(number, datamodule.statistics[name]))
        entries = [tag("div.wide", tag("dt", name), tag("dd", v)) for name, v in places.items()]
        entries += [
            tag("div", tag("dt", name), tag("dd", shortened(value, 160)))
            for name, value in sorted(settings.items())
            if value not in _UNSET
        ]
        return _section(
            "How it was prepared",
            tag("div.card", tag("ul", notes)) if notes else None,
            tag("div.card", tag("dl", entries), tag("p.muted", _release())),
        )

    def _steps(self) -> Iterator[str]:
        items, counts = self._viewer.parts, self._report.counts
        if "train" in items:
            kinds = ", ".join(g.title for g in self._groups if g.action == "dropped")
            yield f"Left out: {kinds}." if kinds else "Nothing was left out."
        if "val" in items:
            yield "The validation split came with the data."
        elif "val" in counts:
            yield "The validation split was held out from the main data."

    def _distinct(self, action: str) -> int:
        """An item with two issues counts once."""
        findings = [finding for finding in self._report.findings if finding.action == action]
        count = sum(len(finding.items) for finding in findings if finding.rows is None)
        for split in {finding.split for finding in findings}:
            rows = [f.rows for f in findings if f.split == split and f.rows is not None]
            count += len(np.unique(np.concatenate(rows))) if rows else 0
        return count


def batch_section(datamodule: Any, batch: Any, split: Split, count: int) -> Html:
    viewer = viewer_for(datamodule, datamodule._data().items)
    shapes = " · ".join(
        f"{shortened(name, 40)}: {str(value.dtype).removeprefix('torch.')} {tuple(value.shape)}"
        for name, value in list(fields_of(batch))[:12]
        if torch.is_tensor(value)
    )
    card = tag("div.card", viewer.batch(batch, split, count), tag("p.muted", shapes))
    lead = tag("p.lead", "The start of the first batch, as the model gets it.")
    return _section(f"A {_SPLIT_NAMES[split]} batch", lead, card)


def _section(title: str, *content: Any) -> Html:
    return joined([tag("h2", title), content])


def _badge(group: Group) -> Html:
    return tag(f"span.badge.{group.action}", group.action)


def _last_name(path: str) -> str:
    return shortened(os.path.basename(os.path.abspath(path)) or path, 80)


def _release() -> str:
    found = next(iter(metadata.distributions(name="datamodules")), None)
    return f"Made by datamodules {found.version if found else ''}".strip() + "."
