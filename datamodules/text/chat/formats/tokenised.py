"""Reads rows that already hold their tokens, as TRL, axolotl and LLaMA-Factory save them."""

from typing import Any

import numpy as np

from datamodules.text.chat.formats.chat import BadChat, TokenisedChat
from datamodules.text.chat.formats.reading import Reading
from datamodules.text.chat.formats.values import as_structure, is_empty

_NO_LOSS = -100
_MASK_COLUMNS = ("completion_mask", "assistant_masks", "loss_mask")


def read_tokenised(row: dict[str, Any], reading: Reading) -> TokenisedChat:
    """Takes its columns out of the row. A token has loss only if the labels and all masks agree."""
    ids = _pop_numbers(row, "input_ids")
    assert ids is not None
    masks = [_pop_numbers(row, name, len(ids)) for name in _MASK_COLUMNS]
    flags = [mask != 0 for mask in masks if mask is not None]
    if (labels := _pop_numbers(row, "labels", len(ids))) is not None:
        flags.append(labels != _NO_LOSS)
    if not flags and not reading.trains_prompts:
        raise reading.error(
            "input_ids but no labels, so nothing says which tokens are the reply. Add labels with "
            f"{_NO_LOSS} for the prompt, or pass train_on='all'."
        )
    attention = _pop_numbers(row, "attention_mask", len(ids))
    is_real = np.ones(len(ids), bool) if attention is None else attention != 0
    has_loss = np.logical_and.reduce([is_real, *flags])
    if labels is not None and (labels != ids)[has_loss].any():
        raise reading.error(
            f"labels that are neither {_NO_LOSS} nor the input_ids at the same place. The model "
            "shifts labels itself, so save them unshifted, or mend them with convert=."
        )
    positions = _pop_numbers(row, "position_ids", len(ids))
    lengths = _pop_numbers(row, "seq_lengths")
    if (
        (positions is not None and (np.diff(positions[is_real]) != 1).any())
        or (lengths is not None and len(lengths) > 1)
        or (attention is not None and attention.max() > 1)
    ):
        raise reading.error(
            "several chats packed into its input_ids, which would attend to each other. Save one "
            "chat in each row, and pass packing=True."
        )
    return TokenisedChat(ids[is_real], has_loss[is_real])


def _pop_numbers(row: dict[str, Any], name: str, length: int | None = None) -> np.ndarray | None:
    value = row.pop(name, None)
    if is_empty(value):
        return None
    listed = as_structure(value, name)
    if type(listed) is not list or not set(map(type, listed)) <= {int, bool}:
        raise BadChat(f"its {name} are not a list of whole numbers")
    if length not in (None, len(listed)):
        raise BadChat(f"it has {length:,} input_ids but {len(listed):,} {name}")
    try:
        return np.array(listed, np.int64)
    except OverflowError:
        raise BadChat(f"its {name} hold a number that is too large") from None
