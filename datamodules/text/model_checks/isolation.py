"""Finds out whether one sequence of a packed row changes a model's output for the next."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from datamodules.errors import DataError
from datamodules.text.batches import packing_arguments
from datamodules.text.model_checks.probing import made_up_ids, probing

NO_PACKING = "Use packing=False for chats (--data.packing false), or isolate_documents=False."

_ROWS, _LENGTH = 8, 4
_LEAST_TIMES_ROUNDING = 4
_LEAST_SHARE_OF_OUTPUT = 2e-6


def keeps_sequences_apart(
    model: Any, arguments_for: Callable[[Tensor], dict[str, Any]] = packing_arguments
) -> bool:
    """Whether a sequence's output stays the same when the one before it in its row is changed.

    Each row has three sequences, and the middle one is watched. Rows first trade their first
    sequences, and then their last ones, which cannot reach the middle. So the second trade shows
    how much mere rounding does, and that is nothing at all in most models. Even the faint leak of
    an untrained convolution stands out against it.

    Args:
        model: A Hugging Face language model, with or without its head.
        arguments_for: Gives what the model takes besides `input_ids`, from the `position_ids`.
    """
    first, middle, last = made_up_ids(model, _ROWS, 3 * _LENGTH).split(_LENGTH, dim=1)
    positions = torch.arange(_LENGTH, device=first.device).repeat(_ROWS, 3)

    def middle_output(before: Tensor, after: Tensor) -> Tensor:
        output = model(input_ids=torch.cat([before, middle, after], 1), **arguments_for(positions))
        values = output.logits if hasattr(output, "logits") else output[0]
        return values[:, _LENGTH : 2 * _LENGTH].flatten(1).float()

    # Half precision could round a faint leak away, but flash attention has no other.
    needs_half = "flash" in str(model.config._attn_implementation)
    precision = nullcontext() if needs_half else torch.autocast(first.device.type, enabled=False)
    with probing(model), precision:
        usual = middle_output(first, last)
        leak = (middle_output(first.roll(1, 0), last) - usual).abs().mean(1).median()
        rounding = (middle_output(first, last.roll(1, 0)) - usual).abs().mean(1).max()
    limit = _LEAST_TIMES_ROUNDING * rounding + _LEAST_SHARE_OF_OUTPUT * usual.abs().mean()
    return not bool(leak > limit)


def leak_error(model: Any) -> DataError:
    return DataError(
        f"This {model.config.model_type} model does not keep packed sequences apart: one changed "
        f"the output for the next. {NO_PACKING}"
    )
