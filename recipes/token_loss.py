"""Finds the sequences in a padded or packed batch, and computes logits only where there is loss."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from datamodules.errors import DataError
from datamodules.text.batches import NO_LOSS, text_positions

Batch = dict[str, Any]
_MOST_FLOAT_LOGITS = 2**30


def sequence_numbers(batch: Batch) -> Tensor:
    """For each token of the flattened batch, the number of its sequence."""
    is_start = torch.zeros_like(batch["input_ids"], dtype=torch.bool)
    if "position_ids" in batch and "attention_mask" not in batch:
        is_start = text_positions(batch["position_ids"]) == 0
    is_start[:, 0] = True
    return is_start.flatten().cumsum(0) - 1


def count_tokens(batch: Batch) -> Tensor:
    """The tokens that are neither padding nor fillers."""
    numbers = sequence_numbers(batch)
    has_loss = (batch["labels"] != NO_LOSS).flatten().long()
    is_real = torch.zeros_like(numbers).index_add(0, numbers, has_loss)[numbers] > 0
    if "attention_mask" in batch:
        is_real &= batch["attention_mask"].flatten() != 0
    return is_real.sum()


def split_sequences(batch: Batch, one_a_row: bool = False) -> list[tuple[Tensor, Tensor]]:
    """The ids and labels of each sequence, on the CPU and without the padding of its row."""
    if one_a_row:
        batch = {name: value for name, value in batch.items() if name != "position_ids"}
    numbers, ids, labels = (
        x.flatten().cpu() for x in (sequence_numbers(batch), batch["input_ids"], batch["labels"])
    )
    if "attention_mask" in batch:
        is_real = batch["attention_mask"].flatten().cpu() != 0
        numbers, ids, labels = numbers[is_real], ids[is_real], labels[is_real]
    lengths = torch.bincount(numbers).tolist()
    return list(zip(ids.split(lengths), labels.split(lengths), strict=True))


class Losses(NamedTuple):
    """The losses of one batch.

    Attributes:
        tokens: The loss of each token that has one.
        places: Where each of those is predicted, in the flattened batch.
        is_right: Whether each was the likeliest token, if that was asked for.
        balancing: What a mixture of experts adds to its loss, to use its experts evenly.
    """

    tokens: Tensor
    places: Tensor
    is_right: Tensor | None
    balancing: Tensor | None


def batch_losses(
    model: Any, inputs: dict[str, Any], labels: Tensor, with_accuracy: bool = False
) -> Losses:
    """Runs the model on a batch.

    The model's own forward pass runs, so whatever it does to its logits (scaling, capping) holds.
    A hook hands its output layer only the places that count.
    """
    targets = F.pad(labels[:, 1:], (0, 1), value=NO_LOSS).flatten()
    places = (targets != NO_LOSS).nonzero()[:, 0]
    was_called = []

    def select(_: Any, arguments: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        if arguments[0].shape[:2] != labels.shape:  # The DataModule is trying the model out.
            return arguments
        was_called.append(True)
        return arguments[0].flatten(0, 1).index_select(0, places)[None], *arguments[1:]

    head = model.get_output_embeddings() or torch.nn.Identity()
    with head.register_forward_pre_hook(select):
        output = model(**inputs)
    logits = output.logits.flatten(0, 1)
    if not was_called:
        logits = logits[places]
    tokens = _cross_entropy_in_pieces(logits, targets[places])
    is_right = None
    if with_accuracy:  # On a CPU, `argmax` takes several times as long as this.
        scores = logits.detach()
        is_right = scores.gather(1, targets[places, None])[:, 0] >= scores.amax(1)
    return Losses(tokens, places, is_right, _balancing_loss(model, output))


def _balancing_loss(model: Any, output: Any) -> Tensor | None:
    """It is there when the model's config has `output_router_logits=True`."""
    loss = getattr(output, "aux_loss", None)
    if not isinstance(loss, Tensor):
        return None
    for owner in (model, model.config.get_text_config()):
        for name in ("router_aux_loss_coef", "aux_loss_coef"):
            if (weight := getattr(owner, name, None)) is not None:
                return weight * loss
    raise DataError(
        "The model gives a balancing loss, but its config has no router_aux_loss_coef to weigh it "
        "by. Set that, or output_router_logits=False."
    )


def _cross_entropy_in_pieces(logits: Tensor, targets: Tensor) -> Tensor:
    if logits.numel() <= _MOST_FLOAT_LOGITS:
        return _cross_entropy(logits, targets)
    # Three float32 copies of all logits would outweigh the model, so work through them in pieces.
    size = max(1, _MOST_FLOAT_LOGITS // 4 // logits.shape[1])
    pieces = zip(logits.split(size), targets.split(size), strict=True)
    return torch.cat([checkpoint(_cross_entropy, *piece, use_reentrant=False) for piece in pieces])


def _cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    wide = torch.promote_types(logits.dtype, torch.float32)
    return F.cross_entropy(logits.to(wide), targets, reduction="none")
