"""Runs the prompt of a packed pair once: the rejected reply attends to the chosen chat's copy."""

from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from datamodules.text.batches import NO_LOSS
from datamodules.text.model_checks.probing import made_up_ids, probing
from recipes import packed_attention
from recipes.sequences import Batch, split_sequences


def with_shared_prompts(batch: Batch) -> tuple[Batch, Tensor]:
    """A packed batch of pairs without the second copy of each prompt, and the places that stay."""
    chats = split_sequences(batch)
    count = len(chats) // 2
    shared = [_shared_length(chats[pair], chats[count + pair]) for pair in range(count)]
    lengths = torch.tensor([len(ids) for ids, _ in chats])
    skipped = torch.tensor([0] * count + shared).repeat_interleave(lengths)
    positions = batch["position_ids"]
    kept = (positions[0] >= skipped).nonzero()[:, 0]
    sequences = packed_attention.Sequences((positions - skipped)[:, kept])
    sequences.prefixes = {count + pair: (pair, length) for pair, length in enumerate(shared)}
    shorter = {name: batch[name][:, kept] for name in ("input_ids", "labels", "position_ids")}
    return shorter | {"sequences": sequences}, kept


def can_share_prompts(model: Any) -> bool:
    """Whether the model, once prepared for packing, gives a reply the same logits either way."""
    if model.config._attn_implementation != packed_attention.NAME:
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
    arguments = packed_attention.arguments(shorter["position_ids"]) | shorter
    reply = slice(prompt_length - length, None)
    with (
        suppress(*packed_attention.MODEL_FAILURES),
        probing(model),
        torch.autocast("cpu", enabled=False),
    ):
        alone = model(input_ids=ids[1:], use_cache=False).logits[:, reply]
        found = model(**arguments).logits[:, reply]
        limit = 1e-4 if alone.dtype == torch.float32 else 0.02
        return bool((found - alone).norm() <= limit * alone.norm())
    return False


def _shared_length(chosen: tuple[Tensor, Tensor], rejected: tuple[Tensor, Tensor]) -> int:
    """The equal tokens before any loss, less the last, which predicts the first with loss."""
    size = min(len(chosen[0]), len(rejected[0]))
    is_shared = (chosen[0][:size] == rejected[0][:size]) & (rejected[1][:size] == NO_LOSS)
    return max(int(is_shared.cumprod(0).sum()) - 1, 0)
