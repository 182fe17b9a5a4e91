"""Objects in tensors of shape (batch, objects, ...), which short lists are padded to.

They are a dict with "boxes", or one tensor whose fifth column, if it has one, is the class. A row
of padding has a box of four zeros, or of four times -1.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from augment.objects import KEYS_OF_THE_IMAGE


def is_padded(value: Any) -> bool:
    widths = (4,) if isinstance(value, Mapping) else (4, 5)
    boxes = value.get("boxes") if isinstance(value, Mapping) else value
    return isinstance(boxes, Tensor) and boxes.ndim == 3 and boxes.shape[2] in widths


def columns_of(padded: Any) -> dict[str, Tensor]:
    """The tensors that have a row for each object."""
    if isinstance(padded, Tensor):
        return {"boxes": padded[..., :4], "labels": padded[..., 4:]}
    rows = padded["boxes"].shape[:2]
    return {
        key: value
        for key, value in padded.items()
        if isinstance(value, Tensor) and value.shape[:2] == rows and key not in KEYS_OF_THE_IMAGE
    }


def unpad(padded: Any) -> list[dict[str, Any]]:
    """A dict for each image."""
    columns = columns_of(padded)
    others = padded if isinstance(padded, Mapping) else {}
    targets = []
    for sample, kept in enumerate(~_is_padding(columns["boxes"])):
        own = {**others, **{key: value[sample, kept] for key, value in columns.items()}}
        if "flip_order" in own:  # Collating has repeated it for each sample.
            order = own["flip_order"]
            is_stacked = isinstance(order, Tensor) and order.ndim == 2
            places = order[0] if is_stacked else order
            own["flip_order"] = [int(torch.as_tensor(place).flatten()[0]) for place in places]
        targets.append(own)
    return targets


def pad_like(padded: Any, targets: Sequence[Mapping[str, Any]]) -> Any:
    """The dicts in the form of `padded`, with its padding. Rows are added only if they must be."""
    columns = columns_of(padded)
    is_padding = _is_padding(columns["boxes"])
    count = max(is_padding.shape[1], *(len(own["boxes"]) for own in targets))
    changed = {}
    for key, before in columns.items():
        after = before.new_zeros(len(targets), count, *targets[0][key].shape[1:])
        if is_padding.any() and key != "masks":
            after[:] = before[is_padding][0]
        elif key == "labels" and before.dtype.is_signed:
            after[:] = -1
        for row, own in zip(after, targets, strict=True):
            is_rounded = own[key].is_floating_point() and not after.is_floating_point()
            row[: len(own[key])] = own[key].round() if is_rounded else own[key]
        changed[key] = after
    if isinstance(padded, Tensor):
        return torch.cat([changed["boxes"], changed["labels"]], dim=2)
    return {**padded, **changed}


def why_not_padded(padded: Any, is_target: bool) -> str | None:
    """What keeps these boxes from being moved, beyond what holds for a list of dicts."""
    if isinstance(padded, Tensor) and not is_target:
        return "their labels would stay behind. Put both into a dict, as 'boxes' and 'labels'"
    boxes = columns_of(padded)["boxes"]
    if not ((boxes[..., 2:] > boxes[..., :2]).all(2) | _is_padding(boxes)).all():
        return "boxes must be left, top, right and bottom, and padding must be zeros"
    return None


def _is_padding(boxes: Tensor) -> Tensor:
    return (boxes == 0).all(2) | (boxes.float() == -1).all(2)
