"""The values in a set's masks, and which class each is: by default, or as `classes` says."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from augment.fields import VOID
from datamodules.common.plain_text import some
from datamodules.errors import DataError
from datamodules.images.annotations.objects import VOID_NAME
from datamodules.images.masks import colours
from datamodules.images.masks.originals import BACKGROUND, FOREGROUND, MaskMode, MaskOriginals
from datamodules.images.masks.store import MaskStore
from datamodules.preparing.split_record import NEW_RUN

# A mask value (see `colours`), or the name of a category where masks are drawn from shapes.
Key = int | str
# The class of each key, or None for void. Classes are numbered as they first occur in it.
Naming = dict[Key, str | None]
ClassesArgument = list[str] | dict[str, str | None]

WHITE = 255
OTHER_MODES = (
    "If the masks were resized smoothly, pass mask_mode='lossy'. If they are cut-outs, pass "
    "mask_mode='alpha'."
)

_VOC_BORDER = colours.COLOUR + 0xE0E0C0
_VOID_NAMES = ("void", "ignore", "_ignore_", VOID_NAME)
_LARGEST_SURE_INDEX = 31
# JPEG moves the colour of a flat region by less than the first. Past the second, any class may be.
_NEAR, FAR = 12, 32
_SOLID_SHARE, _VERY_SOLID_SHARE = 0.25, 0.6  # Of a value's pixels, those inside its regions.
_LEAST_LOSSY_SHARE = 1e-3
_MOST_LOSSY_CLASSES = 256
_FEW_THIN_VALUES, _MOST_THIN_VALUES = 6, 63
_SHOWN_CLASSES, _SHOWN_VALUES = 40, 4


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


class MaskValues:
    """The values of a whole set. Each value of a lossless mask counts.

    Args:
        wants_colours: Palettes are read by their colours, and not by their indices.

    Attributes:
        entries: The value of each of `MaskStore.values`: its palette index, if those are used.
        is_lossy: Marks the entries of masks whose values may be off.
        drawn: The values that somebody drew, in order.
        are_indices: They count classes, and are not grey levels or colours.
    """

    def __init__(
        self, store: MaskStore, masks: MaskOriginals, mode: MaskMode | None, wants_colours: bool
    ) -> None:
        self.store, self.masks, self.mode = store, masks, mode
        self.rows, self.entries = store.rows_of_values(), store.values["value"]
        self.is_lossy = store.records["is_lossy"][self.rows]
        if mode is not None:
            self.is_lossy[:] = mode == "lossy"
        self.are_indices = masks.categories is not None
        if not wants_colours and mode != "lossy" and _palette_indices_count(store.values):
            indices = store.values["palette_index"]
            self.entries = np.where(indices >= 0, indices, self.entries)
            self.are_indices = bool(((indices >= 0) | (self.entries == 0)).all())
        self.drawn: list[int] = np.unique(self.entries[~self.is_lossy]).tolist()
        if self.is_lossy.any():
            self._add_lossy_classes()
        self.are_indices |= _count_up(self.drawn)

    def _totals(self, among: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The distinct values of some entries, their pixels, and the share inside regions."""
        values, places = np.unique(self.entries[among], return_inverse=True)
        own = self.store.values[among]
        pixels = np.bincount(places, own["pixels"])
        return values, pixels, np.bincount(places, own["inner_pixels"]) / pixels

    def _add_lossy_classes(self) -> None:
        """In a lossy file, a class is a value that fills regions and is near no larger one."""
        values, pixels, solidity = self._totals(self.is_lossy)
        is_large = pixels >= _LEAST_LOSSY_SHARE * pixels.sum()
        is_solid = solidity >= np.where(is_large, _SOLID_SHARE, _VERY_SOLID_SHARE)
        near = 0 if values.max() <= _LARGEST_SURE_INDEX else _NEAR
        waiting = values[is_solid][np.argsort(-pixels[is_solid], kind="stable")]
        waiting = waiting[self._nearest(waiting, self.drawn)[1] > near]
        while len(waiting) and len(self.drawn) <= _MOST_LOSSY_CLASSES:
            self.drawn.append(int(waiting[0]))
            waiting = waiting[self._nearest(waiting, self.drawn[-1:])[1] > near]
        if len(self.drawn) < 2:  # Thin lines, such as cracks, are nothing but border.
            ends = values[np.isin(values, (0, WHITE))]
            self.drawn += ends[self._nearest(ends, self.drawn)[1] > near].tolist()
        self.drawn.sort()

    def _nearest(self, values: np.ndarray, among: Sequence[int]) -> tuple[np.ndarray, np.ndarray]:
        """For each value, the place of the closest of `among`, and its worst channel's distance."""
        if len(values) and len(among) > _MOST_LOSSY_CLASSES:
            raise DataError(
                f"{self.masks.name(self.rows[self.is_lossy.argmax()])} is lossy, so over "
                f"{_MOST_LOSSY_CLASSES} classes cannot be told apart in it. Save the masks as PNG."
            )
        own = colours.channels(values)
        places, distances = np.zeros(len(own), np.int64), np.full(len(own), np.iinfo(np.int64).max)
        for place, other in enumerate(colours.channels(np.array(among)) if len(own) else ()):
            distance = np.abs(own - other).max(1)
            places[distance < distances] = place
            distances = np.minimum(distances, distance)
        return places, distances

    def mask_with(self, value: int) -> str:
        """The name of the first mask that holds the value."""
        is_own = (self.entries == value) & self.masks.is_annotated[self.rows]
        return self.masks.name(self.rows[is_own.argmax()]) if is_own.any() else "An empty mask"

    def refuse_blends(self, named: Naming) -> None:
        """Values that only line regions are rarely classes if they are many, or everywhere."""
        if self.mode is not None or self.masks.categories is not None or self.is_lossy.all():
            return
        values, _, solidity = self._totals(~self.is_lossy)
        thin = values[(solidity < _SOLID_SHARE) & ~np.isin(values, list(named))]
        others = len(values) - len(thin)
        most = max(_FEW_THIN_VALUES if others > 1 else _MOST_THIN_VALUES, others)
        # A blend is a step from one class to another. A lane has one class on both of its sides.
        is_ramp = np.isin(self.entries, thin) & (self.store.values["ramp_share"] > 0.5)
        with_edges = np.count_nonzero(self.store.records["num_values"] > 1)
        is_everywhere = 2 * len(np.unique(self.rows[is_ramp])) > with_edges
        are_small = values[values != WHITE].max(initial=0) <= _MOST_THIN_VALUES  # As indices are.
        if (len(thin) > most or is_everywhere) and not are_small:
            raise DataError(
                f"The masks have values that fill no region ({len(thin):,} in all), such as "
                f"{colours.spelt(int(thin[0]))} in {self.mask_with(thin[0])}. {OTHER_MODES} If "
                "each value is a class, pass mask_mode='exact'."
            )

    def refuse_two_foregrounds(self, named: Naming) -> None:
        if self.masks.categories is None and self.drawn == [0, 1, WHITE] and WHITE not in named:
            with_one, with_white = (self.rows[self.entries == value] for value in (1, WHITE))
            if not np.isin(with_one, with_white).any():
                raise DataError(
                    f"{self.mask_with(1)} holds 1 and {self.mask_with(WHITE)} holds 255, but no "
                    "mask holds both. If both mark the object, pass classes={0: 'background', "
                    "1: 'object', 255: 'object'}. If 255 is void, give it None there."
                )

    def seem_to_number_objects(self) -> bool:
        """Each mask counts from 1 to a number of its own, or nearly each value is in one mask."""
        is_object = (self.entries > 0) & (self.entries < colours.COLOUR) & (self.entries != WHITE)
        is_object &= ~self.is_lossy
        rows, values = self.rows[is_object], self.entries[is_object]
        counts = np.bincount(rows)
        count_up_in_each = (values <= counts[rows]).all()
        varies = len(set(counts.tolist()) - {0}) > 2
        holders = np.unique(values, return_counts=True)[1]
        is_unique = len(holders) > _LARGEST_SURE_INDEX and (holders == 1).mean() > 0.9
        has_dozens = count_up_in_each and counts.max(initial=0) > _LARGEST_SURE_INDEX
        return bool((count_up_in_each and varies) or has_dozens or is_unique)

    def labels(self, naming: Naming, remedy: str) -> tuple[np.ndarray, np.ndarray]:
        """The class number or `VOID` of each entry, and its distance from the nearest class.

        A value of a lossy mask takes the nearest class if that is safe, and is otherwise void.
        """
        numbers: dict[Any, int] = {name: number for number, name in enumerate(class_names(naming))}
        categories = self.masks.categories
        key_of: dict[int, Key] = {key: key for key in naming if isinstance(key, int)}
        if categories is not None:
            key_of = {value: name for value, name in enumerate(categories) if name in naming}
        by_value = {value: numbers.get(naming[key], VOID) for value, key in key_of.items()}
        values, places = np.unique(self.entries, return_inverse=True)
        labels = np.array([by_value.get(value, VOID) for value in values.tolist()], np.int16)
        is_unknown, distances = ~np.isin(values, list(by_value)), np.zeros(len(values), np.int64)
        is_exact = np.bincount(places, ~self.is_lossy) > 0
        distances[is_unknown], is_stray = np.iinfo(np.int64).max, is_unknown & ~is_exact
        closest, distances[is_stray] = self._nearest(values[is_stray], list(by_value))
        for value in values[np.isin(values, self.drawn) & (distances > _NEAR)][:1].tolist():
            key = value if categories is None else categories[value]
            raise DataError(
                f"{self.mask_with(value)} holds {colours.spelt(key)!r}, but there are classes only "
                f"for {some(colours.spellings(naming).values(), 12)}. {remedy}"
            )
        if not self.are_indices:  # Neighbouring indices have nothing in common.
            labels[is_stray] = np.array([*by_value.values(), VOID])[closest]
            labels[(distances > FAR) & (len(by_value) > 2)] = VOID
        return labels[places], distances[places]


def _palette_indices_count(values: np.ndarray) -> bool:
    """They do not if each file has its own palette, as optimised PNGs do, or a grey one."""
    with_palette = values[values["palette_index"] >= 0]
    if not len(with_palette):
        return False
    indices, shown = np.unique([with_palette["palette_index"], with_palette["value"]], axis=1)
    if len(set(indices)) < len(indices):
        return False
    if len(set(shown)) < len(shown):  # Only the indices tell the classes apart.
        return True
    others = values["value"][values["palette_index"] < 0]
    return shown.max() >= colours.COLOUR and not (others >= colours.COLOUR).any()


def _count_up(values: Sequence[int]) -> bool:
    """Whether, 255 aside, they are small numbers or hold a run of neighbours."""
    others = [value for value in values if value != WHITE]
    largest = max(others, default=0)
    if largest >= colours.COLOUR or (largest <= 0 and WHITE in values):
        return False
    return largest <= _LARGEST_SURE_INDEX or bool((np.diff(others) == 1).any())


class ClassChooser:
    """Names the values that were found.

    Args:
        named: The classes that the data names.
        is_final: Those come from `to_table`, so even a class called "void" is one.
    """

    def __init__(self, found: MaskValues, named: Naming, is_final: bool) -> None:
        self.found, self.named, self.categories = found, named, found.masks.categories
        self.usual = named if is_final else self._usual()

    def choose(self, given: ClassesArgument | None) -> Naming:
        if isinstance(given, dict):
            return self._by_dict(given)
        self.found.refuse_blends(self.named)
        if given is None:
            self.found.refuse_two_foregrounds(self.named)
            return self.usual
        names = set(self.categories or filter(None, self.named.values())) - {BACKGROUND, FOREGROUND}
        if all(map(str.isdecimal, names)):
            return self._renamed(given)
        keys = self._keys_of(given)
        return self._with_background({key: name for name in given for key in keys[name]})

    def _usual(self) -> Naming:
        if self.categories is not None:
            return {name: None if name == VOID_NAME else name for name in self.categories}
        drawn = self.found.drawn
        naming: Naming = {
            value: None if str(name).lower() in _VOID_NAMES else name
            for value, name in self.named.items()
        }
        if drawn == [0, WHITE] and set(naming) == {0, 1}:  # Saved so that they can be seen.
            return {0: naming[0], WHITE: naming[1]}
        if not naming and drawn in ([0, 1], [0, WHITE]):
            return {0: BACKGROUND, drawn[1]: FOREGROUND}
        for value, name in colours.spellings(drawn).items():
            is_void = value in (colours.NEGATIVE, _VOC_BORDER)
            is_void |= value == WHITE and self.found.are_indices
            naming.setdefault(value, None if is_void else name)
        return naming

    def _keys_of(self, names: Sequence[str]) -> dict[str | None, list[Key]]:
        keys = _keys_by_class(self.usual)
        if unknown := [name for name in names if name not in keys]:
            raise DataError(
                f"classes names {some(unknown)}, but the data has "
                f"{some(class_names(self.usual), 12)}. Check the spelling. To rename or merge "
                "classes, pass a dict from old names to new."
            )
        return keys

    def _by_dict(self, given: dict[str, str | None]) -> Naming:
        values = {text: None if self.categories else colours.parse(text) for text in given}
        keys = self._keys_of([text for text, value in values.items() if value is None])
        naming: Naming = {}
        for text, value in values.items():
            naming |= dict.fromkeys(keys[text] if value is None else [value], given[text])
        if self.categories is not None:
            return self._with_background(naming)
        return naming | {key: None for key in keys.get(None, ()) if key not in naming}

    def _with_background(self, naming: Naming) -> Naming:
        """Adds all that was not listed, as the background, which is then class 0."""
        usual, key = self.usual, BACKGROUND if self.categories is not None else 0
        name = naming[key] if key in naming else usual.get(key, BACKGROUND)
        rest = {other: usual[other] and name for other in usual if other not in naming}
        return naming | rest if key in naming else rest | naming

    def _renamed(self, given: list[str]) -> Naming:
        keys = [key for key, name in self.usual.items() if name is not None]
        void: Naming = {key: None for key, name in self.usual.items() if name is None}
        if len(given) == len(keys):
            return {**dict(zip(keys, given, strict=True)), **void}
        are_indices = self.categories is None and self.found.are_indices
        largest = max((key for key in keys if isinstance(key, int)), default=0)
        may_name_white = WHITE in void and len(given) == len(keys) + 1 == largest + 2
        if are_indices and largest < len(given) and not may_name_white:
            return {**dict(enumerate(given)), **void}
        raise DataError(
            f"classes has {len(given)} names, but the masks have {len(keys)} classes: "
            f"{some(colours.spellings(keys).values(), 12)}. Give a name for each, or a dict from "
            "values to names, with None for void."
        )


def refuse_other_names(trained: Naming, named: Mapping[int, str]) -> None:
    """An export with other classes may give the same values to other names."""
    unnamed = {None, BACKGROUND, FOREGROUND, *colours.spellings(trained).values()}
    for value, name in named.items():
        if (own := trained.get(value)) != name and own not in unnamed:
            raise DataError(
                f"The data calls the value {colours.spelt(value)} {name!r}, but the checkpoint "
                f"calls it {own!r}. {NEW_RUN}"
            )


def _keys_by_class(naming: Naming) -> dict[str | None, list[Key]]:
    keys = defaultdict(list)
    for key, name in naming.items():
        keys[name].append(key)
    return dict(keys)


def describe_classes(naming: Naming, pixels: np.ndarray) -> Iterator[str]:
    """Sentences for the summary. `pixels` are those of each class in the training split."""
    spellings = colours.spellings(naming)
    keys = {name: [spellings[key] for key in own] for name, own in _keys_by_class(naming).items()}
    names, parts = class_names(naming), []
    for name, share in zip(names[:_SHOWN_CLASSES], pixels / max(pixels.sum(), 1), strict=False):
        own = ", ".join(keys[name][:_SHOWN_VALUES])
        own += " and more" if len(keys[name]) > _SHOWN_VALUES else ""
        percent = f"{share:.1%}" if share >= 0.001 or not share else "under 0.1%"
        parts.append(f"{name}: {percent}" if own == name else f"{name} ({own}): {percent}")
    more = f"; and {len(names) - _SHOWN_CLASSES:,} more" if len(names) > _SHOWN_CLASSES else ""
    yield f"Each class's value in the masks and share of the pixels: {'; '.join(parts)}{more}."
    if None in keys:
        void = ", ".join(keys[None][:_SHOWN_CLASSES])
        yield f"Void, which the loss ignores: {void}. To change that, pass classes=."
    if naming.get(WHITE) is not None:
        white = spellings[WHITE]
        yield f"{white} is a class, and was not taken for void. To change that, pass classes=."
