"""From the data as it was found to the items in use: exclude, check and drop."""

import math
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from lightning.pytorch.utilities import rank_zero_warn

from datamodules.common import checks
from datamodules.common.names import column_key
from datamodules.common.plain_text import printable
from datamodules.errors import DataError
from datamodules.preparing.exclusions import Exclusions
from datamodules.preparing.report import Finding, Report
from datamodules.preparing.split_data import Splits


class Check(NamedTuple):
    """Work that flags these kinds in the report, and can wait until somebody needs them."""

    kinds: tuple[str, ...]
    run: Callable[[], None]


def run_checks(waiting: list[Check], only: Collection[str] | None = None) -> None:
    """Run the checks that flag one of the kinds in `only`, or all, and take them off the list."""
    for check in list(waiting):
        if only is None or set(check.kinds) & set(only):
            check.run()
            waiting.remove(check)


def kind_named(argument: str, name: Any, known: Collection[str]) -> str:
    """The kind that `name` spells: "near_duplicate" is "near duplicate"."""
    for kind in known:
        if column_key(kind) == column_key(str(name)):
            return kind
    choices = ", ".join(map(repr, known)) or "nothing"
    raise DataError(f"{argument} names {name!r}, but this DataModule flags {choices}.")


def kinds_to_drop(drop: Iterable[str] | None, known: Collection[str]) -> list[str]:
    names = [drop] if isinstance(drop, str) else drop or ()
    return [kind_named("drop", name, known) for name in names]


def chosen_thresholds(given: Any, defaults: Mapping[str, Any]) -> dict[str, Any]:
    """The defaults, with the user's own in their place. The user's None flags nothing."""
    if not isinstance(given, Mapping | None):
        raise DataError(f"thresholds must be a dict by kind, like {{{next(iter(defaults))!r}: 2}}.")
    chosen = dict(defaults)
    for name, value in (given or {}).items():
        is_off = value is None or value == math.inf
        kind = kind_named("thresholds", name, defaults)
        chosen[kind] = math.inf if is_off else checks.number(f"thresholds[{name!r}]", value)
    return chosen


def drop_flagged(
    parts: Splits, kinds: Collection[str], kept: Collection[str], report: Report
) -> None:
    """Drop flagged training rows, except `kept`. The user's own evaluation sets stay whole."""
    if not kinds or "train" not in parts:
        return
    spared = list(parts["train"].find(kept)) if kept else []
    findings: list[Finding] = []
    for finding in report.findings:
        if _flags_rows(finding, "train") and finding.kind in kinds:
            assert finding.rows is not None
            stays = np.isin(finding.rows, spared)
            parts["train"] = parts["train"].without(finding.rows[~stays])
            dropped = finding.only(np.flatnonzero(~stays))
            findings.append(replace(dropped, action="dropped", requested=True))
            finding = finding.only(np.flatnonzero(stays))
        findings.append(finding)
    report.findings = [finding for finding in findings if len(finding.items)]


def exclude_items(parts: Splits, exclusions: Exclusions, report: Report) -> None:
    """Leave items out. They are then reported as excluded, and no longer as flagged."""
    for warning in exclusions.warnings:
        _warn(warning, report)
    if not exclusions and not exclusions.kept:
        return
    lost = [f.items for f in report.findings if f.action in ("dropped", "skipped")]
    gone = {item for items in lost for item in items}
    if still_dropped := gone & exclusions.kept:
        _warn(
            f"{len(still_dropped):,} items marked keep stay out, such as {min(still_dropped)}: "
            "keep only overrules exclude and drop. To keep duplicates, pass clean=False.",
            report,
        )
    wanted = exclusions - gone
    unknown = set() if list(parts) == ["predict"] else set(wanted)  # The rest was not opened.
    for split, part in parts.items() if wanted else ():
        found = part.find(wanted)
        unknown -= set(found.values())
        rows = np.array(sorted(found), np.int64)
        parts[split] = part.without(rows)
        if len(parts[split].rows) != len(part.rows) - len(rows):  # Some belong to another split.
            rows = rows[np.isin(rows, part.rows.array())]
        _unflag(report, split, rows)
        names = part.names_of(rows)
        report.add("excluded", "dropped", split, names, "in exclude", rows=rows, requested=True)
        if len(rows) and split in ("val", "test"):
            _warn(
                f"exclude cuts {len(rows):,} of the {len(part.rows):,} samples of your own {split} "
                f"set, such as {names[0]}. Its scores are not comparable with those on the whole "
                "set. To keep it whole, take them out of exclude.",
                report,
            )
    if unknown := unknown and unknown - {item for f in report.findings for item in f.items}:
        example = next(iter(parts.values())).names[0]
        _warn(
            f"exclude names {len(unknown):,} items that the data lacks, such as {min(unknown)}. "
            f"Items are named like {example}.",
            report,
        )


def unflag_dropped(report: Report) -> None:
    """Rows that were flagged and then dropped as copies are reported only as dropped."""
    for finding in report.findings:
        if finding.action == "dropped" and finding.twins and finding.rows is not None:
            _unflag(report, finding.split, finding.rows)


def refuse_empty(parts: Splits) -> None:
    for split, part in parts.items():
        if not len(part.rows):
            raise DataError(f"No {split} samples are left. Check the data, drop and exclude.")


def _flags_rows(finding: Finding, split: str) -> bool:
    return (finding.action, finding.split) == ("flagged", split) and finding.rows is not None


def _unflag(report: Report, split: str, rows: np.ndarray) -> None:
    findings = (
        f.only(np.flatnonzero(~np.isin(np.asarray(f.rows), rows))) if _flags_rows(f, split) else f
        for f in report.findings
    )
    report.findings = [finding for finding in findings if len(finding.items)]


def _warn(message: str, report: Report) -> None:
    report.warn(message)
    rank_zero_warn(printable(message))
