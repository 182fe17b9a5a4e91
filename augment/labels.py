"""The label arithmetic of every mixing augmentation."""

from __future__ import annotations

import numpy as np
from torch import Tensor

from augment import pixels
from augment.errors import AugmentError
from augment.kernels.transfer import upload
from augment.pieces import Pieces, layers


def mix_labels(y: Tensor | None, pieces: Pieces, num_classes: int | None) -> Tensor | None:
    """Give each sample the labels of its pieces, weighted by their shares, as float32.

    Class indices count as one-hot rows.
    """
    if y is None:
        return None
    count = pieces.sources.shape[1]
    _check(y, count, num_classes)
    if y.ndim == 1 and not y.is_floating_point():
        y = y.long()
        return pixels.engine(y).tally(y, pieces.sources, pieces.shares(), num_classes)
    rows, shares = upload(y.device, pieces.sources, pieces.shares())
    return (y.float()[rows] * (shares if y.ndim == 1 else shares[..., None])).sum(0)


def soft_labels(y: Tensor | None, count: int, num_classes: int | None) -> Tensor | None:
    """The labels of `count` unmixed samples, in the form that mixed labels have."""
    return mix_labels(y, layers(np.arange(count)[None], np.ones((1, count)), 1, 1), num_classes)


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
        if y.is_cpu and not 0 <= (indices := y.numpy()).min() <= indices.max() < num_classes:
            raise AugmentError(
                f"y holds class indices from {indices.min()} to {indices.max()}, "
                f"but num_classes={num_classes} allows 0 to {num_classes - 1}."
            )
