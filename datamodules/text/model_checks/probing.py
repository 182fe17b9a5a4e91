"""Runs a model on made-up tokens to see how it behaves, and leaves no trace of that."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor

from datamodules.errors import DataError
from datamodules.text.batches import packing_arguments

# Larger buffers are quantised weights or fixed masks, which no forward pass changes.
_LARGEST_SAVED_BUFFER = 2**20
_COMMON_IDS = 1000
NO_PACKING = "Use packing=False for chats (--data.packing false), or isolate_documents=False."

_ROWS, _LENGTH = 8, 4
_LEAST_TIMES_ROUNDING = 4
_LEAST_SHARE_OF_OUTPUT = 2e-6


@contextmanager
def probing(model: Any) -> Iterator[None]:
    """Turns off gradients and dropout. Afterwards, buffers and random state are as they were."""
    modes = {module: module.training for module in model.modules()}
    buffers = {b: b.clone() for b in model.buffers() if b.numel() <= _LARGEST_SAVED_BUFFER}
    device = device_of(model)
    devices = [] if device.type == "cpu" else [device]
    for module in modes:
        module.training = False
    try:
        with (
            torch.no_grad(),
            torch.random.fork_rng(devices, device_type=device.type),
            torch.compiler.set_stance("force_eager"),
        ):
            yield
    finally:
        for module, mode in modes.items():
            module.training = mode
            if hasattr(module, "reshard"):  # FSDP2 may have kept the gathered weights.
                module.reshard()
        for buffer, before in buffers.items():
            if not buffer.equal(before):
                buffer.detach().copy_(before)
        torch.clear_autocast_cache()  # Weights that were cast without gradients would be reused.


def device_of(model: Any) -> torch.device:
    devices = (parameter.device for parameter in model.parameters())
    # Offloaded weights lie on the CPU, but the model runs where its others are.
    return next((d for d in devices if d.type not in ("cpu", "meta")), torch.device("cpu"))


def made_up_ids(model: Any, rows: int, length: int) -> Tensor:
    """Token ids, the same each time. They are low ones, since media tokens have high ids."""
    vocabulary = getattr(model.config.get_text_config(), "vocab_size", _COMMON_IDS)
    generator = torch.Generator().manual_seed(0)
    ids = torch.randint(min(vocabulary, _COMMON_IDS), (rows, length), generator=generator)
    return ids.to(device_of(model))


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


def loss_in(output: Any) -> Tensor | None:
    """The loss in a Hugging Face model's output, which may also be a tuple."""
    loss = output[0] if isinstance(output, tuple) else getattr(output, "loss", None)
    return loss if isinstance(loss, Tensor) and loss.ndim == 0 else None


def ignores_divisor(model: Any) -> bool:
    ids = made_up_ids(model, 1, 8)
    with probing(model):
        whole, quarter = (
            loss_in(model(input_ids=ids, labels=ids.clone(), num_items_in_batch=divisor))
            for divisor in (1.0, 4.0)
        )
    return whole is not None and quarter is not None and bool(quarter > 0.9 * whole)
