"""Adds its chats' pictures to a batch of tokens."""

from typing import Any

import numpy as np
import torch

from datamodules.text.chat.pictures.store import PictureStore
from datamodules.text.chat.store import ChatStore

_GRIDS, _TOKEN_TYPES = "image_grid_thw", "mm_token_type_ids"


def with_pictures(
    batch: dict[str, Any], numbers: list[np.ndarray], pictures: PictureStore
) -> dict[str, Any]:
    """`numbers` are those of each row's pictures, in order."""
    rows = [[pictures.arrays(number) for number in row.tolist()] for row in numbers]
    arrays = pictures.processor.join(rows, pictures.layout["by_row"])
    for name, ids in pictures.layout["typed_ids"].items():
        arrays[name] = np.isin(batch["input_ids"].numpy(), ids).astype(np.int64)
    if "position_ids" in batch and _has_grid_positions(pictures):
        positions, merged = batch["position_ids"].numpy(), pictures.processor.images.merge_size
        grids = arrays.get(_GRIDS, np.empty((0, 3), np.int64))[:, 1:] // merged
        arrays["position_ids"] = grid_positions(positions, arrays[_TOKEN_TYPES] == 1, grids)
    return batch | {name: torch.from_numpy(values) for name, values in arrays.items()}


def picture_layouts(
    store: ChatStore, chats: np.ndarray, pictures: PictureStore
) -> np.ndarray | None:
    """For each chat, a number that is equal where its pictures' tokens lie at the same places.

    In Gemma 3, the tokens of a picture see each other. Its sliding layers look those tokens up by
    `position_ids`, and so always in a packed row's first chat. Under another layout, text would
    see the text after it. The result is None for models that have no such tokens.
    """
    ids = [token for some in pictures.layout["typed_ids"].values() for token in some]
    if not ids or _has_grid_positions(pictures):
        return None
    numbers, layouts = {b"": 0}, np.zeros(len(chats), np.int64)
    for at in np.flatnonzero(store.table["pictures"][chats]):
        is_picture = np.isin(store.read(chats[at, None])[0], ids)
        edges = np.flatnonzero(np.diff(is_picture, prepend=False, append=False))
        layouts[at] = numbers.setdefault(edges.tobytes(), len(numbers))
    return layouts


def _has_grid_positions(pictures: PictureStore) -> bool:
    """Whether tokens have places in their picture's grid, as in Qwen-VL, and not just in the text.

    Such a model needs to be told which tokens those are. VideoLLaMA3 has grids, but is not told.
    """
    has_grids = _GRIDS in pictures.processor.images.model_input_names
    return has_grids and _TOKEN_TYPES in pictures.layout["typed_ids"]


def grid_positions(positions: np.ndarray, is_picture: np.ndarray, grids: np.ndarray) -> np.ndarray:
    """Qwen-VL's four rows of positions: those that part the chats, then time, height and width.

    The model works them out by itself for padded rows, but would take a packed row for one chat.

    Args:
        positions: Each token's place in its chat, as (rows, length).
        is_picture: Whether it stands for a part of a picture.
        grids: Each picture's height and width in tokens.
    """
    flat = np.tile(positions.ravel(), (4, 1))
    places, chat_starts = np.flatnonzero(is_picture), np.flatnonzero(flat[0] == 0)
    chat_ends, done = np.append(chat_starts[1:], positions.size), 0
    for height, width in grids.tolist():
        start, size = places[done], height * width
        chat_end = chat_ends[chat_starts.searchsorted(start, side="right") - 1]
        flat[1:, start : start + size] = flat[1, start] + np.indices((1, height, width)).reshape(
            3, -1
        )
        # The text goes on after the picture's longer side.
        flat[1:, start + size : chat_end] -= size - max(height, width)
        done += size
    return flat.reshape(4, *positions.shape)
