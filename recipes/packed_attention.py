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
from datamodules.text.batches import NO_LOSS, packing_arguments
from datamodules.text.model_checks.probing import (
    NO_PACKING,
    keeps_sequences_apart,
    leak_error,
    made_up_ids,
    probing,
)
from recipes.token_loss import Batch, split_sequences

NAME = "per_sequence"
_LARGEST_FLASH_HEAD = 256
_MODEL_FAILURES = (RuntimeError, TypeError, ValueError, IndexError)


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
        with suppress(*_MODEL_FAILURES):
            if _gives_own_logits(model) and keeps_sequences_apart(model, arguments):
                return arguments
        model.set_attn_implementation("sdpa")
    try:
        if keeps_sequences_apart(model):
            return packing_arguments
    except torch.OutOfMemoryError:
        raise
    except _MODEL_FAILURES as error:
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
        query, key, value = (piece.transpose(0, 1)[None] for piece in (query, key, value))
        is_causal, is_grouped = mask is None, q.shape[1] != k.shape[1]
        out = F.scaled_dot_product_attention(
            query, key, value, mask, dropout, is_causal, scale=scale, enable_gqa=is_grouped
        )
        outputs.append(out[0].transpose(0, 1))
    return torch.cat(outputs)


# The prompt of a pair is run once: the rejected reply attends to the chosen chat's copy.


def with_shared_prompts(batch: Batch) -> tuple[Batch, Tensor]:
    """A packed batch of pairs without the second copy of each prompt, and the places that stay."""
    chats = split_sequences(batch)
    count = len(chats) // 2
    shared = [_shared_length(chats[pair], chats[count + pair]) for pair in range(count)]
    lengths = torch.tensor([len(ids) for ids, _ in chats])
    skipped = torch.tensor([0] * count + shared).repeat_interleave(lengths)
    positions = batch["position_ids"]
    kept = (positions[0] >= skipped).nonzero()[:, 0]
    sequences = Sequences((positions - skipped)[:, kept])
    sequences.prefixes = {count + pair: (pair, length) for pair, length in enumerate(shared)}
    shorter = {name: batch[name][:, kept] for name in ("input_ids", "labels", "position_ids")}
    return shorter | {"sequences": sequences}, kept


def can_share_prompts(model: Any) -> bool:
    """Whether the model, once prepared for packing, gives a reply the same logits either way."""
    if model.config._attn_implementation != NAME:
        return False
    length, prompt_length = 12, 8
    ids = made_up_ids(model, 2, length)
    if not ids.is_cpu:
        return False
    ids[1, :prompt_length] = ids[0, :prompt_length]
    positions = torch.arange(length).repeat(2, 1)
    labels = ids.masked_fill(positions < prompt_length, NO_LOSS)
    batch = {"input_ids": ids, "labels": labels, "position_ids": positions}
    shorter, _ = with_shared_prompts({name: rows.view(1, -1) for name, rows in batch.items()})
    del shorter["labels"]
    inputs = arguments(shorter["position_ids"]) | shorter
    reply = slice(prompt_length - length, None)
    with suppress(*_MODEL_FAILURES), probing(model), torch.autocast("cpu", enabled=False):
        alone = model(input_ids=ids[1:], use_cache=False).logits[:, reply]
        found = model(**inputs).logits[:, reply]
        limit = 1e-4 if alone.dtype == torch.float32 else 0.02
        return bool((found - alone).norm() <= limit * alone.norm())
    return False


def _shared_length(chosen: tuple[Tensor, Tensor], rejected: tuple[Tensor, Tensor]) -> int:
    """The equal tokens before any loss, less the last, which predicts the first with loss."""
    size = min(len(chosen[0]), len(rejected[0]))
    is_shared = (chosen[0][:size] == rejected[0][:size]) & (rejected[1][:size] == NO_LOSS)
    return max(int(is_shared.cumprod(0).sum()) - 1, 0)
