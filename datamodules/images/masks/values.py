"""What the values in a set's masks are, judged across the whole set."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from datamodules.images.masks import colours
from datamodules.images.masks.store import MaskStore

WHITE = 255
NEAR = 12  # JPEG moves the colour of a flat region by less than this.

_LARGEST_SURE_INDEX, _MOST_THIN_CLASSES = 31, 63
_SOLID_SHARE, _VERY_SOLID_SHARE = 0.25, 0.6  # Of a value's pixels, those inside its regions.
_THIN_VALUES_IN_A_SMEAR = 3
_LEAST_THIN_SHARE = 1e-4
_LEAST_LOSSY_SHARE = 1e-3


@dataclass(frozen=True)
class FoundValues:
    """The values of a set.

    Attributes:
        of_masks: The value of each of `MaskStore.values`: its palette index, if those are used.
        meant: Those that somebody drew, in order. The others come from JPEG or from resizing.
        only_lossy: Those that only lossy files have, so that they may be a little off.
        are_indices: They count classes from 0 or 1, and are not grey levels or colours.
    """

    of_masks: np.ndarray
    meant: list[int]
    only_lossy: frozenset[int] = frozenset()
    are_indices: bool = True


def find_values(store: MaskStore, are_drawn: bool, wants_colours: bool) -> FoundValues:
    """`are_drawn` says that we drew the masks, so that every value is exact."""
    of_masks, has_palette = store.values["value"], store.values["palette_index"] >= 0
    if not wants_colours and _palette_indices_count(store.values):
        of_masks = np.where(has_palette, store.values["palette_index"], of_masks)
        if has_palette.all():
            are_drawn = True  # Neither JPEG nor a smooth resize keeps a palette.
    values, places = np.unique(of_masks, return_inverse=True)
    if are_drawn:
        return FoundValues(of_masks, values.tolist())

    rows = store.rows_of_values()
    is_lossy = store.records["is_lossy"][rows]
    pixels = np.bincount(places, store.values["pixels"])
    solidity = np.bincount(places, store.values["inner_pixels"]) / pixels
    is_only_lossy = np.bincount(places, ~is_lossy) == 0
    is_solid = solidity >= _SOLID_SHARE
    if _are_all_indices(values, is_solid, pixels):
        return FoundValues(of_masks, values.tolist())

    # A smear shows as several values that only line the borders between the regions of others.
    thin_values, solid_values = (
        np.bincount(rows, ~is_solid[places]),
        np.bincount(rows, is_solid[places]),
    )
    is_smeared = (thin_values >= _THIN_VALUES_IN_A_SMEAR) & (solid_values > 0)
    is_smeared |= thin_values > _MOST_THIN_CLASSES
    in_clean_masks = np.bincount(places, store.values["pixels"] * ~(is_lossy | is_smeared[rows]))
    is_drawn_thin = in_clean_masks >= _LEAST_THIN_SHARE * pixels.sum()
    is_sure = is_solid & ~is_only_lossy & ((solidity >= _VERY_SOLID_SHARE) | (in_clean_masks > 0))
    is_possible = is_drawn_thin | (is_solid & ~is_only_lossy)
    is_possible |= is_solid & (
        (pixels >= _LEAST_LOSSY_SHARE * pixels.sum()) | (solidity >= _VERY_SOLID_SHARE)
    )

    meant = values[is_sure].tolist()
    for value in values[is_possible & ~is_sure][np.argsort(-pixels[is_possible & ~is_sure])]:
        if not meant or nearest(np.array([value]), meant)[1][0] > NEAR:
            meant.append(int(value))
    if len(meant) < 2:  # Thin lines, such as cracks, are nothing but border.
        ends = values[np.isin(values, (0, WHITE))].tolist()
        meant += [end for end in ends if all(abs(end - value) > NEAR for value in meant)]
    meant.sort()
    return FoundValues(of_masks, meant, frozenset(values[is_only_lossy].tolist()), _count_up(meant))


def nearest(values: np.ndarray, among: Sequence[int]) -> tuple[np.ndarray, np.ndarray]:
    """For each value, the place of the closest of `among`, and how far off its worst channel is."""
    own = colours.channels(values)
    places, distances = np.zeros(len(own), np.int64), np.full(len(own), np.iinfo(np.int64).max)
    for place, other in enumerate(colours.channels(np.array(among))):
        distance = np.abs(own - other).max(1)
        places[distance < distances] = place
        distances = np.minimum(distances, distance)
    return places, distances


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


def _are_all_indices(values: np.ndarray, is_solid: np.ndarray, pixels: np.ndarray) -> bool:
    """Among indices, even a class of a few pixels is a class."""
    is_index = values != WHITE
    if not _count_up(values.tolist()):
        return False
    is_small = values[is_index].max(initial=0) <= _MOST_THIN_CLASSES
    if is_small and WHITE in values and not is_solid[is_index & (values > 0)].any():
        # This may be a mask of 0 and 255 with some specks in it.
        return 5 * pixels[is_index & (values > 0)].sum() > pixels[~is_index].sum()
    return is_small or 2 * is_solid.sum() >= len(values)


def _count_up(values: Sequence[int]) -> bool:
    """Whether, 255 aside, they are small numbers or hold a run of neighbours."""
    others = [value for value in values if value != WHITE]
    largest = max(others, default=0)
    if largest >= colours.COLOUR or (largest <= 0 and WHITE in values):
        return False
    return largest <= _LARGEST_SURE_INDEX or bool((np.diff(others) == 1).any())
