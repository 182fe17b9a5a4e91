"""The summary of the data: ranked lines, which a run shortens if they are not news."""

import getpass
import logging
import os
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from lightning.pytorch.utilities import rank_zero_only

from datamodules.cache import digest
from datamodules.cache.slots import TAG
from datamodules.common.plain_text import printable
from datamodules.preparing.kind import Prepared
from datamodules.preparing.report import REMARKS, Report, kind_title
from datamodules.preparing.selection import Check
from datamodules.preparing.viewer import sample_rows

# In the cache, this folder has a digest of the summary that each user last saw of each source.
_FOLDER = "summaries"
_SHORT_LINES = 3
# These flags mean that evaluation flatters the model, so they are never reduced to a count.
_LEAKS = ("leak", "overlap", "shared group")
_SHARE_LOST_BY_MISTAKE = 0.1
_SHOWN_TARGETS = 5
_log = logging.getLogger("lightning.pytorch.utilities.rank_zero")


def summary(report: Report, waiting: list[Check]) -> str:
    """First what may be a mistake, then what changes the training, then a line of counts."""
    remarks = {
        (action, kind): total
        for (action, kind), total in report.totals().items()
        if action in REMARKS and kind not in _LEAKS
    }
    lines = report.lines(counted=remarks)
    if remarks:
        lines.append(f"  Still in use: {_counts(remarks)}. See dm.report.")
    if kinds := [printable(kind_title(kind)) for check in waiting for kind in check.kinds]:
        lines.append(
            f"  Checked by `datamodules inspect` or dm.report, not here: {', '.join(kinds)}."
        )
    return "\n".join(lines)


def describe_targets(prepared: Prepared) -> None:
    """Note the sizes of the training split's classes, or the range of its regression targets."""
    train, report = prepared.splits.get("train"), prepared.report
    if train is not None and train.labels is not None:
        report.notes += prepared.settings.classes.notes(train, prepared.classes)
    if train is None or train.target_values is None:
        return
    rows = sample_rows(train)
    values = np.asarray(train.target_values(rows), np.float64).reshape(len(rows), -1)
    names = list(prepared.metadata.get("target_names", ()))
    columns = {"The target": values.ravel()}
    if len(names) == values.shape[1] <= _SHOWN_TARGETS:
        columns = {f"The target {name!r}": own for name, own in zip(names, values.T, strict=True)}
    where = "training" if len(rows) == len(train.rows) else f"{len(rows):,} training samples"
    for subject, column in columns.items():
        if not len(known := column[np.isfinite(column)]):
            continue
        low, high, mean = known.min(), known.max(), known.mean()
        if low == high and len(known) > 1:
            report.warn(f"{subject} is always {low:,.6g} in {where}, so there is nothing to learn.")
        else:
            report.note(
                f"{subject} ranges from {low:,.6g} to {high:,.6g} in {where} (mean {mean:,.6g})."
            )


@rank_zero_only
def announce(prepared: Prepared, places: Any) -> None:
    """Log the summary, without the items that are marked keep. `places` say where the data is."""
    if not _log.isEnabledFor(logging.INFO):  # What nobody sees must not count as seen.
        return
    report = prepared.report.without_flags_on(prepared.settings.exclusions.kept)
    text = summary(report, prepared.waiting)
    root = prepared.settings.cache.root
    # Without the tag, the folder is not there or also holds the user's files.
    if len(text.splitlines()) > _SHORT_LINES and os.path.exists(root / TAG):
        name = digest([_user(), report.title, list(report.counts), places])
        if _is_repeated(root / _FOLDER / name, digest(text)):
            text = _shortened(report)
    _log.info(text)


def _is_repeated(path: Path, content: str) -> bool:
    """Whether the file has this content. If not it gets it, unless the cache is read-only."""
    with suppress(OSError):
        if path.read_bytes() == content.encode():
            return True
    with suppress(OSError):
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(content.encode())
    return False


def _shortened(report: Report) -> str:
    """What may be a mistake stays. The rest becomes one line."""
    totals, many = report.totals(), _SHARE_LOST_BY_MISTAKE * sum(report.counts.values())
    unasked = {(f.action, f.kind) for f in report.findings if not f.requested}
    doubtful = {
        (action, kind): total
        for (action, kind), total in totals.items()
        if (kind in _LEAKS if action in REMARKS else total > many and (action, kind) in unasked)
    }
    lines = [report.headline(), *map(printable, report.warnings)]
    if doubtful:
        lines.append(f"Check this: {_counts(doubtful)}.")
    facts = [_counts({key: total for key, total in totals.items() if key not in doubtful})]
    if notes := len(report.ledger.sentences()) + len(report.notes) - len(report.warnings):
        facts.append(f"{notes} note{'s' if notes > 1 else ''}")
    if any(facts):
        lines.append(f"Unchanged since the last run: {'; '.join(filter(None, facts))}.")
    lines.append("To see it whole, print(dm.summary()) or run the prepare command.")
    return "\n  ".join(lines)


def _counts(totals: Mapping[tuple[str, str], int]) -> str:
    kinds = defaultdict(list)
    for (action, kind), total in totals.items():
        kinds[action].append(f"{total:,} {printable(kind_title(kind))}")
    return "; ".join(f"{action} {', '.join(counts)}" for action, counts in kinds.items())


def _user() -> str:
    with suppress(OSError, KeyError):  # A container's user may have no name.
        return getpass.getuser()
    return ""
