"""Tells one model's weights from another's, and keeps frozen ones out of checkpoints."""

from collections.abc import Iterable
from typing import Any

import torch
import xxhash
from torch import Tensor, nn

_SAMPLED_VALUES = 4096


def digest_of(tensors: Iterable[Tensor]) -> str:
    digest = xxhash.xxh3_128()
    for tensor in tensors:
        if not tensor.is_meta:
            flat = tensor.detach().cpu().contiguous().view(-1)
            digest.update(flat.view(torch.uint8).numpy().data)
    return digest.hexdigest()


def fingerprint_of(model: nn.Module) -> str:
    """A quick digest of a part of each weight. Loading a model in bfloat16 does not change it."""
    return digest_of(p.flatten()[:_SAMPLED_VALUES].bfloat16() for p in model.parameters())


def drop_frozen(module: nn.Module, state: dict[str, Any]) -> None:
    for name in _frozen(module):
        state.pop(name, None)


def restore_frozen(module: nn.Module, state: dict[str, Any]) -> None:
    """Fills a checkpoint's state with the module's own frozen weights, where it has none."""
    for name, parameter in _frozen(module).items():
        state.setdefault(name, parameter.detach())


def _frozen(module: nn.Module) -> dict[str, Tensor]:
    named = module.named_parameters(remove_duplicate=False)
    return {name: parameter for name, parameter in named if not parameter.requires_grad}
