"""The label arithmetic of every mixing augmentation."""

from __future__ import annotations

import numpy as np
from torch import Tensor

from augment.checks import AugmentError
from augment.fields import Fields
from augment.kernels.transfer import upload
from augment.patches import Patches, layers
from augment.pixels.engines import engine


def mix_labels(fields: Fields, patches: Patches, num_classes: int | None) -> Fields:
    """Give each sample the labels of its patches, weighted by their shares, as float32.

    Class indices count as one-hot rows.
    """
    fields = fields.change("values", _mixed, patches, num_classes)
    return fields.change("class", _mixed, patches, num_classes)


def soft_labels(fields: Fields, num_classes: int | None) -> Fields:
    """The labels of unmixed samples, in the form that mixed labels have."""
    count = len(fields.x)
    whole_images = layers(np.arange(count)[None], np.ones((1, count)), 1, 1)
    return mix_labels(fields, whole_images, num_classes)


def _mixed(y: Tensor | None, patches: Patches, num_classes: int | None) -> Tensor | None:
    if y is None:
        return None
    count = patches.sources.shape[1]
    _check(y, count, num_classes)
    if y.ndim == 1 and not y.is_floating_point():
        y = y.long()
        return engine(y).tally(y, patches.sources, patches.shares(), num_classes)
    rows, shares = upload(y.device, patches.sources, patches.shares())
    return (y.float()[rows] * (shares if y.ndim == 1 else shares[..., None])).sum(0)


def _check(y: Tensor, count: int, num_classes: int | None) -> None:
    if not isinstance(y, Tensor):
        raise AugmentError(f"y must be a torch.Tensor to be mixed, but is a {type(y).__name__}.")
    if y.ndim not in (1, 2) or y.shape[0] != count:
        raise AugmentError(
            f"y must have shape ({count},) or ({count}, k) to match the {count} samples of x, "
            f"but has shape {tuple(y.shape)}."
        )
    if y.ndim == 2:
        if num_classes not in (None, y.shape[1]):
            raise AugmentError(
                f"y has {y.shape[1]} column(s), but num_classes is {num_classes}. "
                f"Give class indices of shape ({count},), or one column for each class."
            )
    elif not y.is_floating_point():
        if num_classes is None:
            raise AugmentError(
                "Mixing class indices needs num_classes, as in MixUp(num_classes=10). "
                "If y holds regression targets, pass it as floats."
            )
        # On a GPU this would wait for the device, whose own bounds check stops a wrong index.
        if not y.is_cpu:
            return
        indices = y.numpy()
        if indices.min() < 0 or indices.max() >= num_classes:
            raise AugmentError(
                f"y holds class indices from {indices.min()} to {indices.max()}, "
                f"but num_classes={num_classes} allows 0 to {num_classes - 1}."
            )
