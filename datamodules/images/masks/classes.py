"""Which class each mask value is: by default, or as the `classes` argument says."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from datamodules.common.plain_text import some
from datamodules.errors import DataError
from datamodules.images.masks import colours
from datamodules.images.masks.originals import BACKGROUND, FOREGROUND, MaskListing
from datamodules.images.masks.store import MaskStore
from datamodules.images.masks.values import WHITE, FoundValues

# A mask value (see `colours`), or the name of a category where masks are drawn from shapes.
Key = int | str
# The class of each key, or None for void. Classes are numbered as they first occur in it.
Naming = dict[Key, str | None]
ClassesArgument = list[str] | dict[str, str | None]

MOST_CLASSES = 10_000
_VOC_BORDER = colours.COLOUR + 0xE0E0C0
_VOID_NAMES = ("void", "ignore", "_ignore_", "__ignore__")


def check_argument(given: Any) -> ClassesArgument | None:
    """`classes` as plain values: a list of names, or a dict from spelt values to names."""
    if given is None:
        return None
    if isinstance(given, list | tuple) and given and all(isinstance(n, str | int) for n in given):
        return list(map(str, given))
    is_dict = isinstance(given, Mapping) and any(name is not None for name in given.values())
    if is_dict and all(isinstance(name, str | None) for name in given.values()):
        return {_spelt_key(key): name for key, name in given.items()}
    raise DataError(
        "classes must be a list of names in the order of the mask values, or a dict from values "
        f"to names, such as {{0: 'sky', 128: 'cell', 255: None}}, not {given!r:.80}."
    )


def _spelt_key(key: Any) -> str:
    if isinstance(key, str):
        return key
    if (value := colours.parse(key)) is None:
        raise DataError(f"classes has the key {key!r}, which is no number, colour or name.")
    return colours.spelt(value)


def class_names(naming: Naming) -> list[str]:
    return [name for name in dict.fromkeys(naming.values()) if name is not None]


@dataclass(frozen=True)
class ClassChooser:
    """Names the values that were found in `store`."""

    listing: MaskListing
    store: MaskStore
    found: FoundValues

    def choose(self, given: ClassesArgument | None) -> Naming:
        if given is None:
            self._refuse_two_foregrounds()
            naming = self._usual()
        elif isinstance(given, dict):
            naming = self._by_dict(given)
        elif self._has_names:
            naming = self._selected(given)
        else:
            naming = self._renamed(given)
        if len(class_names(naming)) > MOST_CLASSES:
            raise DataError(
                f"The masks in {self.listing.images.source} have over {MOST_CLASSES:,} values. "
                "They may number objects, not classes. Pass the masks of classes as masks=."
            )
        return naming

    @property
    def _categories(self) -> Sequence[str] | None:
        return self.listing.masks.categories if self.listing.masks else None

    @property
    def _has_names(self) -> bool:
        names = set(self._categories or self.listing.names.values()) - {BACKGROUND, FOREGROUND}
        return not all(map(str.isdecimal, names))

    def _usual(self) -> Naming:
        if self._categories is not None:
            return {name: name for name in self._categories}
        meant = self.found.meant
        naming: Naming = {
            value: None if name.lower() in _VOID_NAMES else name
            for value, name in self.listing.names.items()
        }
        if set(meant) == {0, WHITE} and set(naming) == {0, 1}:  # Saved so that they can be seen.
            return {0: naming[0], WHITE: naming[1]}
        if not naming and set(meant) in ({0, 1}, {0, WHITE}):
            return {0: BACKGROUND, meant[1]: FOREGROUND}
        for value, name in colours.spellings(meant).items():
            is_void = value in (colours.NEGATIVE, _VOC_BORDER)
            is_void |= value == WHITE and self.found.are_indices
            naming.setdefault(value, None if is_void else name)
        return naming

    def _refuse_two_foregrounds(self) -> None:
        if self._categories is not None or self.found.meant != [0, 1, WHITE]:
            return
        rows, values = self.store.rows_of_values(), self.found.of_masks
        if (
            WHITE not in self.listing.names
            and not np.isin(rows[values == 1], rows[values == WHITE]).any()
        ):
            raise DataError(
                f"Some masks in {self.listing.images.source} hold 1 and others 255, but none holds "
                "both. If both mark the object, pass classes={0: 'background', 1: 'object', "
                "255: 'object'}. If 255 is void, give it None there."
            )

    def _by_dict(self, given: dict[str, str | None]) -> Naming:
        usual = self._usual()
        naming: Naming = {}
        for text, name in given.items():
            value = None if self._categories is not None else colours.parse(text)
            keys = [value] if value is not None else [k for k, own in usual.items() if own == text]
            if not keys:
                raise self._unknown_names([text])
            naming |= dict.fromkeys(keys, name)
        if self._categories is not None:
            return self._with_background(naming)
        return naming | {key: None for key in usual if usual[key] is None and key not in naming}

    def _selected(self, given: list[str]) -> Naming:
        usual = self._usual()
        if unknown := [name for name in given if name not in usual.values()]:
            raise self._unknown_names(unknown)
        return self._with_background({k: name for name in given for k in usual if usual[k] == name})

    def _with_background(self, naming: Naming) -> Naming:
        """Adds all that was not listed, as the background, which is then class 0."""
        usual = self._usual()
        key = BACKGROUND if self._categories is not None else 0
        name = naming[key] if key in naming else usual.get(key, BACKGROUND)
        rest = {other: usual[other] and name for other in usual if other not in naming}
        return naming | rest if key in naming else rest | naming

    def _renamed(self, given: list[str]) -> Naming:
        usual = self._usual()
        keys = [key for key, name in usual.items() if name is not None]
        void: Naming = {key: None for key, name in usual.items() if name is None}
        if len(given) == len(keys):
            return {**dict(zip(keys, given, strict=True)), **void}
        are_indices = self._categories is None and self.found.are_indices
        largest = max((key for key in keys if isinstance(key, int)), default=0)
        may_name_white = WHITE in void and len(given) == len(keys) + 1 == largest + 2
        if are_indices and largest < len(given) and not may_name_white:
            return {**dict(enumerate(given)), **void}
        raise DataError(
            f"classes has {len(given)} names, but the masks have {len(keys)} classes: "
            f"{some(colours.spellings(keys).values(), 12)}. Give a name for each, or a dict from "
            "values to names, with None for void."
        )

    def _unknown_names(self, names: list[str]) -> DataError:
        known = class_names(self._usual())
        return DataError(
            f"classes names {some(names)}, but the data has {some(known, 12)}. "
            "Check the spelling. To rename or merge classes, pass a dict from old names to new."
        )
