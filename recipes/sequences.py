"""Finds the sequences in a batch of tokens, be it padded or packed."""

from typing import Any

import torch
from torch import Tensor

from datamodules.text.batches import NO_LOSS, text_positions

Batch = dict[str, Any]


def labels_of(batch: Batch) -> Tensor:
    """A batch without labels has loss on all but its padding and each sequence's first token."""
    if "labels" in batch:
        return batch["labels"]
    labels = batch["input_ids"]
    for name in batch.keys() & {"attention_mask", "position_ids"}:
        labels = labels.masked_fill(batch[name] == 0, NO_LOSS)
    return labels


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
    has_loss = (labels_of(batch) != NO_LOSS).flatten().long()
    is_real = torch.zeros_like(numbers).index_add(0, numbers, has_loss)[numbers] > 0
    if "attention_mask" in batch:
        is_real &= batch["attention_mask"].flatten() != 0
    return is_real.sum()


def split_sequences(batch: Batch, one_a_row: bool = False) -> list[tuple[Tensor, Tensor]]:
    """The ids and labels of each sequence, on the CPU and without the padding of its row."""
    if one_a_row:
        batch = {"labels": labels_of(batch)} | {k: batch[k] for k in batch if k != "position_ids"}
    numbers, ids, labels = (
        x.flatten().cpu() for x in (sequence_numbers(batch), batch["input_ids"], labels_of(batch))
    )
    if "attention_mask" in batch:
        is_real = batch["attention_mask"].flatten().cpu() != 0
        numbers, ids, labels = numbers[is_real], ids[is_real], labels[is_real]
    lengths = torch.bincount(numbers).tolist()
    return list(zip(ids.split(lengths), labels.split(lengths), strict=True))
