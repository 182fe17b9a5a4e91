"""A set's masks as class numbers, once each value has been given its class."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from augment.fields import VOID
from datamodules.common.plain_text import some
from datamodules.errors import DataError
from datamodules.images.masks import colours
from datamodules.images.masks.classes import Key, Naming, class_names
from datamodules.images.masks.originals import MaskOriginals
from datamodules.images.masks.store import ENCODED, MaskStore
from datamodules.images.masks.values import NEAR, WHITE, FoundValues, nearest
from datamodules.preparing.split_data import ClassAmounts

_FAR = 32  # A stray value that is further from every class says nothing about its class.
_SHOWN_CLASSES, _SHOWN_VALUES = 40, 4


@dataclass(frozen=True)
class LabelledMasks:
    """Reads cached masks. `labels` has a class number, or `VOID`, for each of `store.values`."""

    store: MaskStore
    labels: np.ndarray

    def has_mask(self, row: int) -> bool:
        return self.store.records["state"][row] == ENCODED

    def paint(
        self, rows: np.ndarray, crops: np.ndarray, places: np.ndarray, out: np.ndarray
    ) -> None:
        """See `painting.paint`. Every row must have a mask."""
        from datamodules.images.masks.painting import paint

        store, blobs = self.store, self.store.blobs
        where = blobs.addresses(rows), blobs.sizes[rows]
        masks = np.column_stack((*where, store.records["shape"][rows], store.first_values[rows]))
        paint(masks, self.labels, np.ascontiguousarray(crops), np.ascontiguousarray(places), out)

    def whole(self, row: int, shape: Sequence[int]) -> np.ndarray:
        """int16, resized to this height and width."""
        height, width = map(int, shape)
        out = np.empty((1, height, width), np.int16)
        crops, places = np.array([[1, 1, 0, 0, 1, 1, 0]]), np.array([[0, 0, height, width]])
        self.paint(np.array([row]), crops, places, out)
        return out[0]

    def amounts(self, num_classes: int) -> ClassAmounts:
        store, counts = self.store, self.labels != VOID
        rows, pixels = store.rows_of_values()[counts], store.values["pixels"][counts]
        labels = self.labels[counts].astype(np.int64)
        return ClassAmounts(rows, labels, pixels, len(store.records), num_classes, "pixels")


@dataclass(frozen=True)
class Strays:
    """For each of `MaskStore.values`: whether it is no class's own, and whether it is like none."""

    is_stray: np.ndarray
    is_far: np.ndarray


def label_masks(
    store: MaskStore, found: FoundValues, naming: Naming, originals: MaskOriginals, remedy: str
) -> tuple[LabelledMasks, Strays]:
    """A stray value takes the nearest class if that is safe, and is otherwise void."""
    numbers = {name: number for number, name in enumerate(class_names(naming))}
    by_key = {key: VOID if name is None else numbers[name] for key, name in naming.items()}
    if originals.categories is None:
        by_value = {key: label for key, label in by_key.items() if isinstance(key, int)}
    else:
        by_value = {v: by_key[n] for v, n in enumerate(originals.categories) if n in by_key}
    known = list(by_value)
    for value in found.meant:
        is_close = value in found.only_lossy and nearest(np.array([value]), known)[1][0] <= NEAR
        if value not in by_value and not is_close:
            row = int(store.rows_of_values()[np.argmax(found.of_masks == value)])
            key: Key = value if originals.categories is None else originals.categories[value]
            raise DataError(
                f"{originals.name(row)} holds {colours.spelt(key)!r}, but there are classes only "
                f"for {some(colours.spellings(naming).values(), 12)}. {remedy}"
            )

    values, places = np.unique(found.of_masks, return_inverse=True)
    closest, distances = nearest(values, known)
    labels = np.array([*by_value.values(), VOID], np.int16)[closest]
    if found.are_indices:  # Neighbouring indices have nothing in common.
        labels[distances > 0] = VOID
    elif len(known) > 2:
        labels[distances > _FAR] = VOID
    strays = Strays((distances > 0)[places], (distances > _FAR)[places])
    return LabelledMasks(store, labels[places]), strays


def describe_classes(naming: Naming, pixels: np.ndarray) -> Iterator[str]:
    """Sentences for the summary. `pixels` are those of each class in the training split."""
    keys: dict[str | None, list[str]] = {}
    spellings = colours.spellings(naming)
    for key, name in naming.items():
        keys.setdefault(name, []).append(spellings[key])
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
