"""A language model's loss, with logits only where a token has loss."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from datamodules.text.batches import NO_LOSS

_MOST_FLOAT_LOGITS = 2**30


def token_losses(model: Any, inputs: dict[str, Any], labels: Tensor) -> tuple[Tensor, Tensor]:
    """The loss of each token that has one, and the place in the flattened batch that predicts it.

    The model's own forward pass runs, so whatever it does to its logits (scaling, capping) holds.
    A hook hands its output layer only the places that count.
    """
    targets = F.pad(labels[:, 1:], (0, 1), value=NO_LOSS).flatten()
    places = (targets != NO_LOSS).nonzero()[:, 0]
    was_called = []

    def select(_: Any, arguments: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        was_called.append(True)
        return arguments[0].flatten(0, 1).index_select(0, places)[None], *arguments[1:]

    head = model.get_output_embeddings() or torch.nn.Identity()
    with head.register_forward_pre_hook(select):
        logits = model(**inputs).logits.flatten(0, 1)
    logits, targets = logits if was_called else logits[places], targets[places]
    if logits.numel() <= _MOST_FLOAT_LOGITS:
        return _cross_entropy(logits, targets), places
    # Three float32 copies of all logits would outweigh the model, so work through them in pieces.
    size = max(1, _MOST_FLOAT_LOGITS // 4 // logits.shape[1])
    pieces = zip(logits.split(size), targets.split(size), strict=True)
    return torch.cat([checkpoint(_cross_entropy, *p, use_reentrant=False) for p in pieces]), places


def _cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    wide = torch.promote_types(logits.dtype, torch.float32)
    return F.cross_entropy(logits.to(wide), targets, reduction="none")
