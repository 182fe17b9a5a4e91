"""Attention for packed rows that computes each sequence alone, with no dense mask.

On CUDA in half precision it is one call of the variable-length flash kernel that torch ships.
Elsewhere it is one `scaled_dot_product_attention` for each sequence.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from datamodules.errors import DataError
from datamodules.text.batches import packing_arguments
from datamodules.text.model_checks.probing import (
    NO_PACKING,
    keeps_sequences_apart,
    leak_error,
    made_up_ids,
    probing,
)

NAME = "per_sequence"
_LARGEST_FLASH_HEAD = 256
MODEL_FAILURES = (RuntimeError, TypeError, ValueError, IndexError)


class Sequences:
    """Where the sequences lie in a batch whose rows are laid end to end.

    Attributes:
        lengths: On the host.
        bounds: 0 and each sequence's end, as int32 on the batch's device.
        prefixes: For a sequence that goes on from the start of another, that one's number and how
            many of its tokens come first. The flash kernel is not used then.
    """

    def __init__(self, position_ids: Tensor) -> None:
        is_start = position_ids == 0
        is_start[:, 0] = True  # A row may begin in the middle of a document.
        starts = is_start.flatten().nonzero()[:, 0]
        self.bounds = F.pad(starts, (0, 1), value=position_ids.numel()).int()
        self.lengths: list[int] = self.bounds.diff().tolist()
        self.prefixes: dict[int, tuple[int, int]] = {}


class _Options(NamedTuple):
    dropout: float
    scale: float | None
    window: int | None


def prepare_for_packing(model: Any) -> Callable[[Tensor], dict[str, Any]]:
    """Returns what gives the model's arguments for a packed batch's `position_ids`.

    The model gets this attention if that gives its own results, and else keeps its own.
    Raises `DataError` if neither keeps the sequences apart.
    """
    from transformers import AttentionInterface, AttentionMaskInterface

    if model.config._attn_implementation == "sdpa":
        AttentionInterface.register(NAME, _attention)
        AttentionMaskInterface.register(NAME, AttentionMaskInterface()["sdpa"])
        model.set_attn_implementation(NAME)
    if model.config._attn_implementation == NAME:
        with suppress(*MODEL_FAILURES):
            if _gives_own_logits(model) and keeps_sequences_apart(model, arguments):
                return arguments
        model.set_attn_implementation("sdpa")
    try:
        if keeps_sequences_apart(model):
            return packing_arguments
    except torch.OutOfMemoryError:
        raise
    except MODEL_FAILURES as error:
        raise DataError(
            f"This {model.config.model_type} model fails on packed rows: {error!r}. {NO_PACKING}"
        ) from error
    raise leak_error(model)


def arguments(position_ids: Tensor) -> dict[str, Any]:
    # transformers passes a 4-D mask on unread, in place of building one. It has a place for each
    # token, since a mixture of experts weighs its balancing loss by it.
    no_mask = torch.ones_like(position_ids, dtype=torch.bool)[:, None, None]
    return {
        "position_ids": position_ids,
        "use_cache": False,
        "attention_mask": no_mask,
        "sequences": Sequences(position_ids),
    }


def _gives_own_logits(model: Any) -> bool:
    """Whether a sequence that is packed after another has the logits that it has alone."""
    first, second = 10, 6
    ids = made_up_ids(model, 1, first + second)
    positions = torch.tensor([[*range(first), *range(second)]], device=ids.device)
    with probing(model):
        alone = model(input_ids=ids[:, first:], use_cache=False).logits
        joined = model(input_ids=ids, use_cache=False).logits[:, first:]
        packed = model(input_ids=ids, **arguments(positions)).logits[:, first:]
    is_half = alone.dtype != torch.float32 or torch.is_autocast_enabled(ids.device.type)
    # The difference is measured against what a whole leak does, so no scale of logits is assumed.
    limit = (0.3 if is_half else 0.05) * F.l1_loss(joined.float(), alone.float())
    return bool(F.l1_loss(packed.float(), alone.float()) <= limit)


def _attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    sequences: Sequences | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    """Takes (batch, heads, tokens, size), and returns (batch, tokens, heads, size).

    Batches that are not packed get "sdpa".
    """
    if sequences is None:
        from transformers.integrations.sdpa_attention import sdpa_attention_forward

        return sdpa_attention_forward(module, query, key, value, attention_mask, **options)
    _refuse_other_attention(module, options)
    device = query.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else value.dtype
    q, k, v = (x.transpose(1, 2).to(dtype).flatten(0, 1).contiguous() for x in (query, key, value))
    window = options.get("sliding_window")
    if not sequences.prefixes and window and window >= max(sequences.lengths):
        window = None
    attend = _flash if _suits_flash(q, v) and not sequences.prefixes else _one_by_one
    chosen = _Options(options.get("dropout", 0.0), options.get("scaling"), window)
    return attend(q, k, v, sequences, chosen).unflatten(0, (len(query), -1)), None


def _refuse_other_attention(module: nn.Module, options: dict[str, Any]) -> None:
    config = getattr(module, "config", None)
    window_is_in_mask = "sliding_window" not in options and getattr(config, "sliding_window", None)
    if (
        window_is_in_mask
        or getattr(config, "attention_chunk_size", None)
        or not getattr(module, "is_causal", True)
        or any(options.get(name) is not None for name in ("softcap", "s_aux", "position_bias"))
    ):
        raise NotImplementedError("this model's attention is more than causal attention")


def _suits_flash(q: Tensor, v: Tensor) -> bool:
    size = q.shape[-1]
    return (
        q.is_cuda
        and q.dtype in (torch.float16, torch.bfloat16)
        and size == v.shape[-1] <= _LARGEST_FLASH_HEAD
        and size % 8 == 0
        and torch.cuda.get_device_capability(q.device) >= (8, 0)
        and torch.backends.cuda.is_flash_attention_available()
    )


def _flash(q: Tensor, k: Tensor, v: Tensor, sequences: Sequences, options: _Options) -> Tensor:
    dropout, scale, window = options
    # The operator behind torch.nn.attention.varlen, whose own signature changes by release.
    bounds, longest = sequences.bounds, max(2, *sequences.lengths)
    limits = {"window_size_left": window - 1, "window_size_right": 0} if window else {}
    return torch.ops.aten._flash_attention_forward(
        q, k, v, bounds, bounds, longest, longest, dropout, True, False, scale=scale, **limits
    )[0]


def _one_by_one(q: Tensor, k: Tensor, v: Tensor, sequences: Sequences, options: _Options) -> Tensor:
    dropout, scale, window = options
    outputs = []
    queries, keys, values = (x.split(sequences.lengths) for x in (q, k, v))
    for number, (query, key, value) in enumerate(zip(queries, keys, values, strict=True)):
        other, shared = sequences.prefixes.get(number, (number, 0))
        if shared:
            key = torch.cat([keys[other][:shared], key])
            value = torch.cat([values[other][:shared], value])
        mask = None
        if shared or (window and len(key) > window):
            mask = q.new_ones((len(query), len(key)), dtype=torch.bool).tril(shared)
            mask = mask.triu(shared + 1 - window) if window else mask
        heads_first = [piece.transpose(0, 1)[None] for piece in (query, key, value)]
        out = F.scaled_dot_product_attention(
            heads_first[0],
            heads_first[1],
            heads_first[2],
            attn_mask=mask,
            dropout_p=dropout,
            is_causal=mask is None,
            scale=scale,
            enable_gqa=q.shape[1] != k.shape[1],
        )
        outputs.append(out[0].transpose(0, 1))
    return torch.cat(outputs)
