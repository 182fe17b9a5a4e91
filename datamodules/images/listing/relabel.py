"""Gives images the labels that an edited issues.csv asks for."""

from collections.abc import Collection, Mapping

import numpy as np

from datamodules.common.missing import cell_text
from datamodules.common.plain_text import some
from datamodules.errors import DataError
from datamodules.images.listing.listing import Listing
from datamodules.images.listing.lookup import find_rows
from datamodules.preparing.exclusions import RELABELLED
from datamodules.targets.classes import Label, names_in
from datamodules.targets.values import Values, parse_numbers


def relabel(listing: Listing, new_labels: Mapping[str, str], classes: Collection[str]) -> None:
    """`new_labels` are by item, with "|" between several. `classes` are the user's, if any."""
    found = find_rows(listing, new_labels)
    known = {*classes, *(name for label in set(listing.labels) for name in names_in(label))}
    known.update(listing.declared_classes or ())
    is_multi_label = listing.multi_label
    changes: dict[str, dict[str, str]] = {}
    for row, item in found.items():
        text = new_labels[item]
        if listing.values is None:
            listing.labels[row] = _label(item, text, known, is_multi_label)
        else:
            listing.values.table[row] = _numbers(item, text, listing.values)
        listing.disputed.pop(row, None)
        changes.setdefault(listing.splits[row], {})[listing.originals.names[row]] = text
    for split, own in changes.items():
        listing.report.add(RELABELLED, "changed", split, list(own), list(own.values()))
    if unknown := new_labels.keys() - found.values():
        listing.report.note(
            f"exclude relabels {len(unknown):,} items that the data lacks, such as {min(unknown)}."
        )


def _label(item: str, text: str, known: Collection[str], is_multi_label: bool) -> Label:
    parts = text.split("|") if is_multi_label else [text]
    names = sorted({part if part in known else cell_text(part) for part in parts})
    if unknown := [name for name in names if name not in known]:
        raise DataError(
            f"exclude relabels {item} as {unknown[0]!r}, which is none of the classes "
            f"{some(sorted(known), 10)}. Check the spelling, or add it to classes=."
        )
    return tuple(names) if is_multi_label else names[0]


def _numbers(item: str, text: str, values: Values) -> np.ndarray:
    if values.are_classes and text in values.names:
        return np.array([name == text for name in values.names])
    numbers = parse_numbers(text.split("|"))[0]
    if len(numbers) != len(values.names) or np.isnan(numbers).any():
        raise DataError(
            f"exclude relabels {item} as {text!r}, but it needs a number for each of "
            f"{some(values.names, 10)}, with | between them."
        )
    return numbers
