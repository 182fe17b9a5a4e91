"""Class names that differ only as hands slip: "cat", "Cat" and "cat."."""

import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable, Sequence

from datamodules.images.listing.label_columns import Label
from datamodules.images.listing.listing import names_in, some
from datamodules.preparing.report import Report

_LONGEST_SYMBOL = 2  # "A" and "a", or "CO" and "Co", are different things.


def _variants(names: Iterable[str]) -> dict[str, str]:
    """For each name that is another spelling of an earlier one, that earlier one."""
    firsts: dict[str, str] = {}
    variants = {}
    for name in names:
        key = re.sub(r"[\x00-\x20.]+$", "", unicodedata.normalize("NFKC", name)).casefold()
        if len(key) > _LONGEST_SYMBOL and firsts.setdefault(key, name) != name:
            variants[name] = firsts[key]
    return variants


def in_one_spelling(labels: list[Label], distinct: Collection[str], report: Report) -> list[Label]:
    """Typed labels in their commonest spelling, but for those that are known to be `distinct`."""
    counts = Counter(name for label in labels for name in names_in(label))
    by_rank = sorted(counts, key=lambda name: (name not in distinct, -counts[name], name))
    usual = {name: first for name, first in _variants(by_rank).items() if name not in distinct}
    if not usual:
        return labels
    report.note(
        f"The labels {some(usual)} were read as {some(usual.values())}. "
        "To keep them apart, list them all in classes=."
    )
    return [
        tuple(sorted({usual.get(name, name) for name in label}))
        if isinstance(label, tuple)
        else label and usual.get(label, label)
        for label in labels
    ]


def note_odd_classes(classes: Sequence[str], report: Report) -> None:
    if variants := _variants(classes):
        report.note(f"{some(variants)} and {some(variants.values())} are separate classes.")
    words = [name for name in classes if not name.isdigit()]
    if 0 < 2 * len(words) < len(classes):
        report.note(f"All classes are whole numbers, except {some(words)}.")
