"""Lets the image augmentations work on arrays, whichever way their rows are laid out."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from augment import Augmentation, Normalize
from augment.base import Batch
from datamodules.arrays.column import Column
from datamodules.arrays.scaler import Scaler
from datamodules.arrays.source import Field
from datamodules.arrays.split_arrays import ONLY, SplitArrays
from datamodules.errors import DataError
from datamodules.targets.forms import LabelForm

_SAMPLED_IMAGES = 16
_PIXEL_MARGIN = 0.25  # Resizing with a cubic filter overshoots a little.


@dataclass(frozen=True)
class Planes(Field):
    """Rows of (height, width) or (height, width, channels), seen with their channels first."""

    def finish(self, values: Tensor) -> Tensor:
        values = super().finish(values)
        return values[:, None] if values.ndim == 3 else values.permute(0, 3, 1, 2)


class Finish(Augmentation):
    """The last operation: back to the rows' own layout, and on to their normalisation and type."""

    keeps_places = True

    def __init__(self, field: Field, from_planes: bool) -> None:
        self.field, self.from_planes = field, from_planes

    def apply(self, x: Tensor, y: Tensor | None, rng: np.random.Generator) -> Batch:
        if self.from_planes:
            x = x[:, 0] if len(self.field.column.row_shape) == 2 else x.permute(0, 2, 3, 1)
        return self.field.finish(x).contiguous(), y


def needs_images(ops: Sequence[Augmentation]) -> bool:
    return any(op.needs_images for op in _leaves(ops))


def _leaves(ops: Sequence[Augmentation]) -> Iterator[Augmentation]:
    for op in ops:
        yield from _leaves(op.ops) if hasattr(op, "ops") else [op]


def around_augmentations(field: Field, axis: int | None) -> tuple[Field, Finish]:
    """The field as plain pixels, which colour changes need, and what finishes it afterwards."""
    column = field.column
    if len(column.row_shape) not in (2, 3):
        raise DataError(
            f"cutmix and image augmentations need rows that are images, but those of {column.name} "
            f"have shape {column.row_shape}. Reshape them, or use mixup, which takes any rows."
        )
    filler = None
    if field.scaler and (fill := field.scaler.fill) is not None:
        filler = Scaler(np.zeros_like(fill), np.ones_like(fill), fill, field.scaler.limit)
    dtype = column.dtype if column.dtype == np.uint8 else np.dtype(np.float32)
    as_planes = len(column.row_shape) == 2 or axis == 2
    plain = (Planes if as_planes else Field)(column, dtype, filler)
    return plain, Finish(field, as_planes)


def refuse_unfit(
    ops: Sequence[Augmentation], arrays: SplitArrays, form: LabelForm | None, collate_fn: Any
) -> None:
    if any(isinstance(op, Normalize) for op in _leaves(ops)):
        raise DataError(
            "augment applies to training alone, so Normalize would leave evaluation unscaled. "
            "Take it out, and pass normalize='standard'."
        )
    if not ops or collate_fn is not None:
        return
    if ONLY not in arrays.inputs:
        raise DataError("mixup, cutmix and augment need data that is one array, not a dict.")
    are_grids = arrays.labels and form and (form.form == "ids" or len(arrays.labels.row_shape) > 1)
    if arrays.labels and are_grids and not _follow(ops, arrays.labels, arrays.inputs[ONLY]):
        raise DataError(
            f"mixup, cutmix and augment would not change labels of shape {arrays.labels.row_shape} "
            "along with the inputs. Augment both in collate_fn or in the model."
        )
    for op in _leaves(ops):
        if op.needs_plain_pixels:
            _refuse_other_range(arrays.inputs[ONLY], op)


def _follow(ops: Sequence[Augmentation], labels: Column, images: Column) -> bool:
    """Whether the labels are masks or padded boxes, which these operations move along."""
    shape, sizes = labels.row_shape, [images.row_shape[-2:]]
    if needs_images(ops):
        sizes.append(images.row_shape[:2])
    elif len(images.row_shape) != 3 or images.row_shape[0] > min(images.row_shape[1:]):
        return False  # Mixup alone gets rows as they are stored, so channels must come first.
    are_masks = len(shape) in (2, 3) and shape[-2:] in sizes
    return are_masks or (len(shape) == 2 and shape[1] in (4, 5))


def _refuse_other_range(column: Column, op: Augmentation) -> None:
    if column.dtype == np.uint8:
        return
    pixels = column.take_few(column.spread_rows(_SAMPLED_IMAGES))
    pixels = np.nan_to_num(pixels.real, posinf=0, neginf=0)
    if pixels.min() < -_PIXEL_MARGIN or pixels.max() > 1 + _PIXEL_MARGIN:
        raise DataError(
            f"{type(op).__name__} clips pixels to the range from 0 to 1, but {column.name} holds "
            f"values from {pixels.min():g} to {pixels.max():g}. Save them as uint8, or as floats "
            "from 0 to 1, and leave the scaling to normalize."
        )
