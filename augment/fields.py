"""A batch as named fields, each of a sort that says what an augmentation must do with it."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

# "boxes" stands for all coordinates on the image, keypoints too. "mask" stands for all that has a
# value for each pixel, depth maps too.
Sort = Literal["image", "mask", "boxes", "class", "values", "text"]
VOID = -100  # In a mask, where there is no source pixel. `F.cross_entropy` ignores it.

_BOX_NAME = re.compile(r"box|key_?point|landmark|polygon|(?<![a-z])kpts?(?![a-z])", re.IGNORECASE)
_MASK_NAME = re.compile(r"mask|seg|depth|heat_?map|label|target|^y$|^batch\[", re.IGNORECASE)
_COORDINATES = range(2, 7)  # From a point's two to a box's four with a class and a score.


class Fields(NamedTuple):
    """A batch. Its first field holds the images that parameters are drawn for.

    Attributes:
        target: The name of the field that `Augmentation.apply` is given as `y`, if there is one.
    """

    values: dict[str, Any]
    sorts: dict[str, Sort]
    target: str | None = None

    @classmethod
    def of(cls, x: Tensor, y: Any) -> Fields:
        if y is None:
            return cls({"x": x}, {"x": "image"})
        return cls({"x": x, "y": y}, {"x": "image", "y": sort_of("y", y, x)}, "y")

    @property
    def x(self) -> Tensor:
        return next(iter(self.values.values()))

    @property
    def y(self) -> Any:
        return None if self.target is None else self.values[self.target]

    def with_pair(self, x: Tensor, y: Any) -> Fields:
        """These fields with other images and another target."""
        values = {**self.values, next(iter(self.values)): x}
        if self.target is None and y is None:
            return Fields(values, self.sorts)
        target = self.target or "y"
        sorts = {**self.sorts, target: sort_of(target, y, x)}
        return Fields({**values, target: y}, sorts, target)

    def change(self, sort: Sort, function: Callable[..., Any], *arguments: Any) -> Fields:
        """These fields, with `function(value, *arguments)` in place of each value of this sort."""
        if sort not in self.sorts.values():
            return self
        values = self.values.copy()
        for name, own_sort in self.sorts.items():
            if own_sort == sort:
                values[name] = function(values[name], *arguments)
        return Fields(values, self.sorts, self.target)


def sort_of(name: str, value: Any, x: Tensor) -> Sort:
    """The sort of a field beside the images `x`, going by its shape and its name."""
    if isinstance(value, Tensor) and value.ndim == 1:
        return "values" if value.is_floating_point() else "class"
    if isinstance(value, list) and value and isinstance(value[0], dict) and "boxes" in value[0]:
        return "boxes"
    if isinstance(value, Mapping):
        return _sort_of_parts({sort_of(str(key), part, x) for key, part in value.items()})
    if isinstance(value, str):
        return "text"
    if isinstance(value, Tensor | np.ndarray) and value.ndim > 2:
        if value.shape[-2:] == x.shape[2:]:
            return "mask"
        if _BOX_NAME.search(name) or value.shape[-1] in _COORDINATES:
            return "boxes"
        return "mask" if _MASK_NAME.search(name) else "values"
    if isinstance(value, list | tuple):
        # Each part may be one sample's, which lacks the batch's axis, or a whole field.
        arrays = (part[None] if getattr(part, "ndim", 0) == 2 else part for part in value)
        return _sort_of_parts({sort_of(name, part, x) for part in arrays})
    return "boxes" if value is not None and _BOX_NAME.search(name) else "values"


def _sort_of_parts(sorts: set[Sort]) -> Sort:
    by_precedence: tuple[Sort, ...] = ("boxes", "mask", "text")
    return next((sort for sort in by_precedence if sort in sorts), "values")


def holds_class_indices(masks: Tensor) -> bool:
    """Whether `VOID` has a meaning in these masks."""
    has_one_channel = masks.ndim == 3 or masks.shape[1] == 1
    return has_one_channel and not masks.is_floating_point() and masks.dtype != torch.bool


def with_room_for_void(masks: Any) -> Any:
    is_unsigned = isinstance(masks, Tensor) and not masks.dtype.is_signed
    return masks.long() if is_unsigned else masks


def as_images(masks: Tensor, change: Callable[[Tensor, Any], Tensor], drawn: Any) -> Tensor:
    """Calls `change` on masks as numbers of shape (batch, channels, height, width)."""
    planes = masks[:, None] if masks.ndim == 3 else masks
    changed = change(planes.byte() if masks.dtype == torch.bool else planes, drawn).to(masks.dtype)
    return changed[:, 0] if masks.ndim == 3 else changed
