"""The summary that a run prints: all of it if it is news, and three lines if it is not."""

import getpass
import logging
import os
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from typing import Any

from lightning.pytorch.utilities import rank_zero_only

from datamodules.cache import digest
from datamodules.cache.slots import TAG
from datamodules.common.plain_text import printable
from datamodules.preparing import selection
from datamodules.preparing.kind import Prepared
from datamodules.preparing.report import Report, kind_title

# In the cache, this folder has a digest of the summary that each user last saw of each source.
_FOLDER = "summaries"
_SHORT_LINES = 3
_log = logging.getLogger("lightning.pytorch.utilities.rank_zero")


@rank_zero_only
def announce(prepared: Prepared, places: Any) -> None:
    """Log the summary, without the items that are marked keep. `places` say where the data is."""
    if not _log.isEnabledFor(logging.INFO):  # What nobody sees must not count as seen.
        return
    report = prepared.report.without_flags_on(prepared.settings.exclusions.kept)
    text = selection.summary_so_far(report, prepared.waiting)
    root = prepared.settings.cache.root
    # Without the tag, the folder is not there or also holds the user's files.
    if len(text.splitlines()) > _SHORT_LINES and os.path.exists(root / TAG):
        name = digest([_user(), report.title, list(report.counts), places])
        if _is_repeated(root / _FOLDER / name, digest(text)):
            text = _in_three_lines(report)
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


def _in_three_lines(report: Report) -> str:
    kinds = defaultdict(list)
    for (action, kind), total in report.totals().items():
        kinds[action].append(f"{total:,} {printable(kind_title(kind))}")
    facts = [f"{action} {', '.join(counts)}" for action, counts in kinds.items()]
    if notes := len(report.ledger.sentences()) + len(report.notes):
        facts.append(f"{notes} note{'s' if notes > 1 else ''}")
    return (
        f"{report.headline()}\n  Unchanged since the last run: {'; '.join(facts)}.\n"
        "  To see it whole, print(dm.summary()) or run the prepare command."
    )


def _user() -> str:
    with suppress(OSError, KeyError):  # A container's user may have no name.
        return getpass.getuser()
    return ""
