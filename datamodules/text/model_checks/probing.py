"""Runs a model on made-up input and leaves no trace of that."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

# Larger buffers are quantised weights or fixed masks, which no forward pass changes.
_LARGEST_SAVED_BUFFER = 2**20
_COMMON_IDS = 1000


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
