"""Builds the dicts that Hugging Face causal language models take as `model(**batch)`."""

from collections.abc import Sequence
from functools import lru_cache
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import torch

NO_LOSS = -100
PACKING_KEYS = (
    "position_ids",
    "use_cache",
    "cu_seq_lens_q",
    "cu_seq_lens_k",
    "max_length_q",
    "max_length_k",
)
PICTURE_KEYS = (
    "pixel_values",
    "pixel_attention_mask",
    "image_grid_thw",
    "token_type_ids",
    "mm_token_type_ids",
)


def padded_batch(
    ids: np.ndarray, has_loss: np.ndarray, lengths: np.ndarray, pad_id: int
) -> dict[str, Any]:
    """One sequence a row, padded on the right: `input_ids`, `labels` and `attention_mask`.

    `ids` and `has_loss` hold all sequences, one after another. A length of 0 makes a filler row.
    """
    filled = np.arange(max(lengths.max(), 2)) < lengths[:, None]
    ids = ids.astype(np.int64)
    input_ids = np.full(filled.shape, pad_id, np.int64)
    labels = np.full(filled.shape, NO_LOSS, np.int64)
    input_ids[filled] = ids
    labels[filled] = np.where(has_loss, ids, NO_LOSS)
    # A row that attends to nothing gives NaN in some models.
    filled[:, 0] = True
    arrays = {"input_ids": input_ids, "labels": labels, "attention_mask": filled.astype(np.int64)}
    return {name: torch.from_numpy(array) for name, array in arrays.items()}


def packed_batch(
    ids: np.ndarray,
    has_loss: np.ndarray,
    lengths: np.ndarray,
    counts: Sequence[int] | np.ndarray,
    pad_id: int,
) -> dict[str, Any]:
    """As `padded_batch`, with `counts` sequences in each row, and the `packing_arguments`.

    A row's padding is one more sequence. A sequence's first token has no loss: only its neighbour
    could predict it.

        lengths [3, 2, 4], counts [2, 1]  ->  position_ids [[0, 1, 2, 0, 1], [0, 1, 2, 3, 0]]
    """
    bounds = np.concatenate([[0], lengths.cumsum()])
    firsts = [0, *accumulate(np.asarray(counts).tolist())]
    row_bounds = bounds[firsts].tolist()
    width = max(2, *(stop - start for start, stop in pairwise(row_bounds)))
    input_ids = np.empty((len(counts), width), np.int64)
    is_trained = np.zeros(input_ids.shape, bool)
    starts = []  # Of the sequences and the padding, counted through the rows.
    for row, (start, stop) in enumerate(pairwise(row_bounds)):
        fill = stop - start
        input_ids[row, :fill], input_ids[row, fill:] = ids[start:stop], pad_id
        is_trained[row, :fill] = has_loss[start:stop]
        has_padding = fill < width
        starts.append(bounds[firsts[row] : firsts[row + 1] + has_padding] + (row * width - start))
    bounds = np.concatenate([*starts, [input_ids.size]])
    is_trained.ravel()[bounds[:-1]] = False
    return {
        "input_ids": torch.from_numpy(input_ids),
        "labels": torch.from_numpy(np.where(is_trained, input_ids, NO_LOSS)),
        **arguments_for_bounds(bounds, np.empty_like(input_ids)),
    }


def packing_arguments(position_ids: torch.Tensor) -> dict[str, Any]:
    """What makes transformers keep a row's sequences apart, as long as it gets no `attention_mask`.

    Most kinds of attention go by the restarts in `position_ids`, if the cache is off. Flash
    attention does so only for a single row. For several, it needs the bounds of all sequences,
    counted through the rows.
    """
    is_start = position_ids.cpu().numpy() == 0
    is_start[:, 0] = True
    return _arguments_for(position_ids, np.append(np.flatnonzero(is_start), is_start.size))


def arguments_for_bounds(bounds: np.ndarray, positions: np.ndarray) -> dict[str, Any]:
    """`packing_arguments` from the bounds of all sequences. It fills in `positions`."""
    flat, lengths = positions.ravel(), bounds[1:] - bounds[:-1]
    np.subtract(_counting(len(flat)), bounds[:-1].repeat(lengths), out=flat)
    return _arguments_for(torch.from_numpy(positions), bounds)


@lru_cache(maxsize=1)
def _counting(count: int) -> np.ndarray:
    return np.arange(count)


def _arguments_for(position_ids: torch.Tensor, bounds: np.ndarray) -> dict[str, Any]:
    longest = int((bounds[1:] - bounds[:-1]).max())
    return {
        "position_ids": position_ids,
        "use_cache": False,
        "cu_seq_lens_q": torch.from_numpy(bounds.astype(np.int32)).to(position_ids.device),
        "cu_seq_lens_k": torch.from_numpy(bounds.astype(np.int32)).to(position_ids.device),
        "max_length_q": longest,
        "max_length_k": longest,
    }


def text_positions(position_ids: torch.Tensor) -> torch.Tensor:
    """Each token's place in its sequence. Qwen-VL's `position_ids` have three more rows."""
    return position_ids[0] if position_ids.ndim == 3 else position_ids


def with_loss_divisor(batch: dict[str, Any], divisor: float | None) -> dict[str, Any]:
    """Adds what models divide their summed loss by: a float, as a tensor would be cast to bf16."""
    return batch if divisor is None else batch | {"num_items_in_batch": divisor}
