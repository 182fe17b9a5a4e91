"""What was found in the data, and what was done about it."""

import copy
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice, repeat
from typing import Any, Literal, NamedTuple

import numpy as np

from datamodules.common.plain_text import printable
from datamodules.errors import DataError
from datamodules.preparing.split_data import Selection
from datamodules.sources.ledger import Ledger

# "skipped" is for what was never data, such as a licence file among photos.
# "noted" is for information: neither `drop` nor `exclude` acts on it.
Action = Literal["dropped", "cut", "changed", "flagged", "noted", "skipped"]

# These actions leave the data as it is.
REMARKS = ("flagged", "noted")

_EXAMPLES = 3
_LONGEST_EXAMPLE = 200
_BUILT_IN_WITH_UNDERSCORES = (
    "low_resolution",
    "odd_aspect_ratio",
    "near_duplicate",
    "suspect_label",
)


def kind_title(kind: str) -> str:
    """As people read it: built-in kinds have spaces, and a scorer keeps the name it was given."""
    return kind.replace("_", " ") if kind in _BUILT_IN_WITH_UNDERSCORES else kind


class Issue(NamedTuple):
    item: str
    split: str
    issue: str
    action: str
    score: float | None
    reason: str


@dataclass(frozen=True)
class Scores:
    """What a check or scorer gave each of `items`, flagged or not. Higher is worse.

    Attributes:
        source: The scores, or a function that looks them up, so that they take no memory.
    """

    items: Sequence[str]
    source: np.ndarray | Callable[[], np.ndarray]
    threshold: float

    @cached_property
    def values(self) -> np.ndarray:
        return self.source() if callable(self.source) else self.source


class Described(Sequence[str]):
    """A reason for each of some rows, worded only when it is shown."""

    def __init__(self, rows: np.ndarray, describe: Callable[[int], str]) -> None:
        self._rows, self._describe = rows, describe

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, position: Any) -> Any:
        return self._describe(int(self._rows[position]))


@dataclass
class Finding:
    """Issues of one kind in one split, kept as columns since there may be millions."""

    kind: str
    action: Action
    split: str
    items: Sequence[str]
    reasons: str | Sequence[str]
    scores: Sequence[float] | np.ndarray | None = None
    rows: np.ndarray | None = None
    requested: bool = False
    remedy: str = ""
    twins: Sequence[str] | None = None

    def __iter__(self) -> Iterator[Issue]:
        reasons = repeat(self.reasons) if isinstance(self.reasons, str) else self.reasons
        scores = repeat(None) if self.scores is None else map(float, self.scores)
        for item, score, reason in zip(self.items, scores, reasons, strict=False):
            yield Issue(str(item), self.split, self.kind, self.action, score, str(reason))

    def only(self, positions: np.ndarray) -> "Finding":
        """The issues at these positions."""
        reasons = self.reasons
        return replace(
            self,
            items=_picked(self.items, positions),
            reasons=reasons if isinstance(reasons, str) else _picked(reasons, positions),
            scores=None if self.scores is None else np.asarray(self.scores)[positions],
            rows=None if self.rows is None else self.rows[positions],
            twins=None if self.twins is None else _picked(self.twins, positions),
        )


class Report:
    """Iterate it for every issue; `str(report)` is a short summary.

    Attributes:
        counts: Samples in each split, after cleaning and splitting.
        ledger: What the readers guessed, and what they left unused.
        notes: Facts about the data as a whole.
        warnings: Those of the notes that could point to a mistake.
        scores: By the name of a scorer or check, its score for every sample of the main data.
    """

    def __init__(self, title: str = "", ignore: Collection[str] = ()) -> None:
        self.title = title
        self.ledger = Ledger(ignore)
        self.counts: dict[str, int] = {}
        self.notes: list[str] = []
        self.warnings: list[str] = []
        self.findings: list[Finding] = []
        self.scores: dict[str, Scores] = {}
        self.render: Callable[[], str] | None = None

    def add(
        self,
        kind: str,
        action: Action,
        split: str,
        items: Sequence[str],
        reasons: str | Sequence[str],
        *,
        scores: Sequence[float] | np.ndarray | None = None,
        rows: np.ndarray | None = None,
        requested: bool = False,
        remedy: str = "",
        twins: Sequence[str] | None = None,
    ) -> None:
        """Record issues of one kind.

        Args:
            kind: Their name, such as "unreadable".
            action: What was done with the items.
            split: The data they came from: "train" for the main data, even if later held out.
            items: Their names.
            reasons: One for all, or one each.
            scores: How bad each is. Higher is worse.
            rows: Their row numbers, by which `drop=` can drop flagged items.
            requested: The user asked for this loss, so it may exceed half of the data.
            remedy: What to advise if it does exceed half.
            twins: For duplicates and leaks, the name of each item's counterpart, in any split.
        """
        if len(items):
            self.findings.append(
                Finding(kind, action, split, items, reasons, scores, rows, requested, remedy, twins)
            )

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)

    def warn(self, text: str) -> None:
        """Note what could be a mistake. Every run shows it, and first."""
        self.note(text)
        if text not in self.warnings:
            self.warnings.append(text)

    def __iter__(self) -> Iterator[Issue]:
        return (issue for finding in self.findings for issue in finding)

    @property
    def dropped(self) -> list[Issue]:
        return [issue for f in self.findings if f.action == "dropped" for issue in f]

    @property
    def flagged(self) -> list[Issue]:
        return [issue for f in self.findings if f.action == "flagged" for issue in f]

    def refuse_heavy_loss(self, split: str, kept: int) -> None:
        """Raise if more of a split was dropped, unasked, than was kept."""
        losses = [
            f
            for f in self.findings
            if (f.split, f.action, f.requested) == (split, "dropped", False)
        ]
        lost = sum(len(finding.items) for finding in losses)
        if lost > kept:
            worst = max(losses, key=lambda finding: len(finding.items))
            raise DataError(
                f"{lost:,} of {lost + kept:,} {split} samples would be dropped, "
                f"{len(worst.items):,} of them as {worst.kind}: {_example(next(iter(worst)))}. "
                + (worst.remedy or "Fix or remove them.")
            )

    def without_flags_on(self, items: Collection[str]) -> "Report":
        """A copy in which these items are not flagged."""
        other = copy.copy(self)
        other.findings = []
        for finding in self.findings:
            if items and finding.action == "flagged":
                finding = finding.only(np.flatnonzero([i not in items for i in finding.items]))
            if len(finding.items):
                other.findings.append(finding)
        return other

    def headline(self) -> str:
        counts = ", ".join(f"{count:,} {split}" for split, count in self.counts.items())
        return f"{self.title}: {counts}".rstrip()

    def totals(self) -> Counter[tuple[str, str]]:
        """The number of issues of each action and kind."""
        totals: Counter[tuple[str, str]] = Counter()
        for finding in self.findings:
            totals[finding.action, finding.kind] += len(finding.items)
        return totals

    def lines(self, counted: Collection[tuple[str, str]] = ()) -> list[str]:
        """The report as text, with what may be a mistake first, and mere remarks last.

        Args:
            counted: The actions and kinds of issue to leave out, since the caller counts them.
        """
        usual = (note for note in self.notes if note not in self.warnings)
        notes = [*self.warnings, *self.ledger.sentences(), *usual]
        lines = [self.headline(), *(f"  {printable(note)}" for note in notes)]
        totals = self.totals()
        for action, kind in sorted(totals, key=lambda key: key[0] in REMARKS):
            if (action, kind) in counted:
                continue
            total = totals[action, kind]
            lines.append(f"  {action} {total:,} {printable(kind_title(kind))}")
            issues = (i for f in self.findings if (f.action, f.kind) == (action, kind) for i in f)
            lines += [f"    {_example(issue)}" for issue in islice(issues, _EXAMPLES)]
            if total > _EXAMPLES:
                lines.append(f"    and {total - _EXAMPLES:,} more")
        return lines

    def __str__(self) -> str:
        return "\n".join(self.lines())

    __repr__ = __str__

    def _repr_html_(self) -> str | None:
        return self.render and self.render()

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "render": None}


def _picked(texts: Sequence[str], positions: np.ndarray) -> Sequence[str]:
    if isinstance(texts, Selection):
        return Selection(texts.names, texts.rows[positions])
    return Selection(texts, positions)


def _example(issue: Issue) -> str:
    return printable(f"{issue.item} ({issue.reason[:_LONGEST_EXAMPLE]})")
