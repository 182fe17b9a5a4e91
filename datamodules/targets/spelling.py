"""Class names that differ only as hands slip: "cat", "Cat" and "cat."."""

import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

from datamodules.common.plain_text import some
from datamodules.targets.classes import Label, names_in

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


def usual_spellings(labels: Iterable[Label], distinct: Collection[str]) -> dict[str, str]:
    """The commonest spelling of each typed name, but for names that are known to be `distinct`."""
    counts = Counter(name for label in labels for name in names_in(label))
    by_rank = sorted(
        {*counts, *distinct}, key=lambda name: (name not in distinct, -counts[name], name)
    )
    return {name: usual for name, usual in _variants(by_rank).items() if name not in distinct}


def same_letters(names: Iterable[str], preferred: Iterable[str]) -> dict[str, str]:
    """For each name whose accents are only encoded otherwise, the first such preferred name.

    macOS writes "é" as two characters, and most other systems as one.
    """
    firsts: dict[str, str] = {}
    for name in preferred:
        firsts.setdefault(unicodedata.normalize("NFC", name), name)
    spellings = {name: firsts.get(unicodedata.normalize("NFC", name), name) for name in names}
    return {name: first for name, first in spellings.items() if name != first}


def respelt(labels: list[Label], spellings: Mapping[str, str]) -> list[Label]:
    """The labels, with each name that is a key of `spellings` replaced."""

    def respell(label: Label) -> Label:
        if isinstance(label, tuple):
            return tuple(sorted({spellings.get(name, name) for name in label}))
        return None if label is None else spellings.get(label, label)

    return list(map(respell, labels)) if spellings else labels


def notes_on_odd_classes(classes: Sequence[str]) -> Iterator[str]:
    if variants := _variants(classes):
        yield f"{some(variants)} and {some(variants.values())} are separate classes."
    words = [name for name in classes if not name.isdigit()]
    if 0 < 2 * len(words) < len(classes):
        yield f"All classes are whole numbers, except {some(words)}."
