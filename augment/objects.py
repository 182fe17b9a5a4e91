"""Moves boxes, instance masks and keypoints along with their images.

A batch's objects are a list with a dict for each image. Coordinates are pixels, counted from the
image's outer corner, so that a box around a whole image is (0, 0, width, height).
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from augment.checks import AugmentError

Objects = dict[str, np.ndarray]  # One image's. Every array has a row for each object.

LEAST_VISIBLE_SHARE = 0.1
LEAST_CUT_SIDE = 1.0
COCO_FLIP_ORDER = (0, 2, 1, 4, 3, 6, 5, 8, 7, 10, 9, 12, 11, 14, 13, 16, 15)
KEYS_OF_THE_IMAGE = ("image_id", "size", "orig_size", "flip_order")


class Placement(NamedTuple):
    """Where one source image goes in one new image.

    Attributes:
        matrix: 2 x 3, from a point (x, y, 1) of the source to its new place.
        window: Left, top, right and bottom of the part that it fills. None for all.
        hole: A box that something else is pasted over.
    """

    source: int
    matrix: np.ndarray
    window: Sequence[int] | None = None
    hole: Sequence[int] | None = None


def shift(right: float = 0, down: float = 0) -> np.ndarray:
    return np.array([[1, 0, right], [0, 1, down]], np.float64)


def from_source_maps(maps: np.ndarray) -> list[list[Placement]]:
    """The placements of a warp, whose maps lead from the middle of a new pixel to its source."""
    linear = np.linalg.inv(maps[:, :, :2])
    matrices = np.concatenate([linear, 0.5 - linear @ (maps[:, :, 2:] + 0.5)], axis=2)
    return [[Placement(source, matrix)] for source, matrix in enumerate(matrices)]


def map_boxes(boxes: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    """The upright boxes around the moved corners. There is one matrix, or one for each box."""
    linear, offset = matrix[..., :2], matrix[..., 2]
    first, second = linear * boxes[:, None, :2], linear * boxes[:, None, 2:]
    corners = np.minimum(first, second), np.maximum(first, second)
    return np.concatenate([own[..., 0] + own[..., 1] + offset for own in corners], axis=1)


def place(
    objects: Objects,
    placement: Placement,
    size: tuple[int, int],
    flip_order: Sequence[int] | None = None,
) -> Objects:
    """The objects that show in a new image of this height and width, clipped to their window."""
    window = (0, 0, size[1], size[0]) if placement.window is None else placement.window
    boxes, visible, kept = place_boxes(
        objects["boxes"], placement.matrix, np.array(window), placement.hole
    )
    moved = {key: values[kept] for key, values in objects.items()}
    moved["boxes"] = boxes[kept].astype(np.result_type(objects["boxes"].dtype, np.float32))
    if "area" in moved:
        moved["area"] = moved["area"] * (visible / _areas(objects["boxes"]).clip(1e-9))[kept]
    if "masks" in moved:
        moved["masks"] = _place_masks(moved["masks"], placement, window, size)
    if "keypoints" in moved:
        moved["keypoints"] = _place_keypoints(moved["keypoints"], placement, window, flip_order)
    return moved


def place_boxes(
    boxes: np.ndarray, matrix: np.ndarray, window: np.ndarray, hole: Sequence[int] | None = None
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The moved and clipped boxes, the area that shows of each, and whether it is kept.

    There is one matrix and one window, or one for each box.
    """
    whole = map_boxes(boxes, matrix)
    boxes = np.minimum(np.maximum(whole, window[..., [0, 1, 0, 1]]), window[..., [2, 3, 2, 3]])
    visible = _areas(boxes)
    if hole is not None:
        boxes, visible = _without_hole(boxes, np.array(hole))
    is_wide = (boxes[:, 2:] - boxes[:, :2]).min(1) >= LEAST_CUT_SIDE
    # However small an object is, it goes only if it was cut.
    least = _areas(whole) * np.where(is_wide, LEAST_VISIBLE_SHARE, 0.99)
    return boxes, visible, (visible > 0) & (visible >= least)


def joined(parts: Sequence[Objects]) -> Objects:
    if len(parts) == 1:
        return parts[0]
    return {key: np.concatenate([part[key] for part in parts]) for key in parts[0]}


def rearrange(
    targets: Sequence[Mapping[str, Any]],
    placements: Sequence[Sequence[Placement]],
    size: tuple[int, int],
) -> list[dict[str, Any]]:
    """The dicts of the new images. What belongs to an image as a whole stays with its sample."""
    keys = [key for key in targets[0] if all(_is_for_each_object(key, own) for own in targets)]
    arrays = [{key: own[key].detach().cpu().numpy() for key in keys} for own in targets]
    changed = []
    for own, parts in zip(targets, placements, strict=True):
        order = torch.as_tensor(own["flip_order"]).tolist() if "flip_order" in own else None
        moved = joined([place(arrays[part.source], part, size, order) for part in parts])
        tensors = {key: torch.from_numpy(moved[key]).to(own[key].device) for key in keys}
        changed.append({**own, **tensors})
    return changed


def why_not_objects(targets: Any, x: Tensor) -> str | None:
    """What keeps a field of boxes from being moved, if anything does."""
    is_list = isinstance(targets, list | tuple) and len(targets) == len(x)
    if not is_list or not all(isinstance(own, Mapping) and _has_boxes(own) for own in targets):
        return (
            "it needs a list with a dict for each image, whose 'boxes' is a tensor of (n, 4), "
            "or one dict whose 'boxes' is padded to (batch, n, 4)"
        )
    for own in targets:
        if getattr(getattr(own["boxes"], "format", None), "name", "XYXY") != "XYXY":
            return "boxes must be left, top, right and bottom"
        for key in ("labels", "masks", "keypoints"):
            if key in own and not _is_for_each_object(key, own):
                return f"{key!r} must be a tensor with a row for each box"
        if "masks" in own and own["masks"].shape[1:] != x.shape[2:]:
            return "'masks' must have the height and width of the images"
        if "keypoints" in own and own["keypoints"].shape[2:] != (3,):
            return "'keypoints' must hold x, y and visibility"
    boxes = torch.cat([own["boxes"].as_subclass(Tensor) for own in targets])
    if len(boxes) and ((boxes[:, 2:] < boxes[:, :2]).any() or boxes.max() <= 1):
        return "boxes must be left, top, right and bottom, in pixels"
    return None


def _has_boxes(own: Mapping[str, Any]) -> bool:
    return isinstance(own.get("boxes"), Tensor) and own["boxes"].shape[1:] == (4,)


def _is_for_each_object(key: str, own: Mapping[str, Any]) -> bool:
    value = own.get(key)
    has_rows = isinstance(value, Tensor) and value.shape[:1] == own["boxes"].shape[:1]
    return has_rows and key not in KEYS_OF_THE_IMAGE


def _areas(boxes: np.ndarray) -> np.ndarray:
    return (boxes[:, 2] - boxes[:, 0]) * (boxes[:, 3] - boxes[:, 1])


def _without_hole(boxes: np.ndarray, hole: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The boxes around what the hole leaves of each, and the area that it leaves."""
    covered = boxes.clip(hole[[0, 1, 0, 1]], hole[[2, 3, 2, 3]])
    reaches = (covered == boxes) & (_areas(covered) > 0)[:, None]
    left_over = boxes.copy()
    for side in range(4):
        is_cut_off = reaches[:, side] & reaches[:, (side + 1) % 4] & reaches[:, (side + 3) % 4]
        left_over[is_cut_off, side] = covered[is_cut_off, (side + 2) % 4]
    return left_over, _areas(boxes) - _areas(covered)


def warp_mask(mask: np.ndarray, matrix: np.ndarray, height: int, width: int) -> np.ndarray:
    """Each pixel takes the value that `matrix`, of shape (2, 3), moves onto its middle, or 0."""
    image = Image.fromarray(mask.astype(np.uint8 if mask.itemsize == 1 else np.float32, copy=False))
    inverse = np.linalg.inv(np.vstack((matrix, (0, 0, 1))))[:2].ravel().tolist()
    return np.asarray(image.transform((int(width), int(height)), Image.Transform.AFFINE, inverse))


def _place_masks(
    masks: np.ndarray, placement: Placement, window: Sequence[int], size: tuple[int, int]
) -> np.ndarray:
    left, top, right, bottom = window
    moved = np.zeros((len(masks), *size), masks.dtype)
    if right > left and bottom > top:
        matrix = placement.matrix.copy()
        matrix[:, 2] -= left, top
        for mask, into in zip(masks, moved, strict=True):
            into[top:bottom, left:right] = warp_mask(mask, matrix, bottom - top, right - left)
    if placement.hole is not None:
        left, top, right, bottom = placement.hole
        moved[:, top:bottom, left:right] = 0
    return moved


def _place_keypoints(
    keypoints: np.ndarray,
    placement: Placement,
    window: Sequence[int],
    flip_order: Sequence[int] | None,
) -> np.ndarray:
    """A keypoint that no longer shows becomes zeros, as COCO writes an unmarked one."""
    linear, offset = placement.matrix[:, :2], placement.matrix[:, 2]
    points = keypoints[..., :2] @ linear.T + offset
    shows = (keypoints[..., 2] > 0) & ((points >= window[:2]) & (points <= window[2:])).all(2)
    if placement.hole is not None:
        shows &= ~((points > placement.hole[:2]) & (points < placement.hole[2:])).all(2)
    moved = np.where(shows[..., None], np.dstack([points, keypoints[..., 2]]), 0).astype(np.float32)
    if np.linalg.det(linear) > 0:
        return moved
    if flip_order is None and keypoints.shape[1] != len(COCO_FLIP_ORDER):
        raise AugmentError(
            "A mirror swaps left and right keypoints. Give each image's dict a 'flip_order' that "
            "lists, for each keypoint, the one that takes its place."
        )
    return moved[:, list(COCO_FLIP_ORDER if flip_order is None else flip_order)]
