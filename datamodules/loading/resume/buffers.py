"""Copies of a model's buffers, such as BatchNorm's statistics, which a forward pass changes."""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn

# A copy is made for every optimiser step. The smallest buffers come first.
_MOST_VALUES = 1 << 22


class Buffers:
    """The buffers of a model, grouped so that copying them is quick."""

    def __init__(self, model: nn.Module) -> None:
        found = [
            (buffer.numel(), f"{path}.{name}", module, name)
            for path, module in model.named_modules()
            for name, buffer in module.named_buffers(recurse=False)
            if _is_ordinary(buffer)
        ]
        self._groups: dict[Any, dict[str, tuple[nn.Module, str]]] = defaultdict(dict)
        values = 0
        for count, key, module, name in sorted(found, key=lambda entry: entry[:2]):
            values += count
            if values > _MOST_VALUES:
                break
            buffer = getattr(module, name)
            self._groups[buffer.dtype, buffer.device][key] = module, name

    def copy(self) -> list[tuple[dict[str, int], Tensor]]:
        """For each group, the buffers' names and sizes, and their values end to end."""
        copies = []
        for group in self._groups.values():
            flat = {
                key: buffer.flatten()
                for key, (module, name) in group.items()
                if (buffer := getattr(module, name, None)) is not None
            }
            if flat:
                sizes = {key: values.numel() for key, values in flat.items()}
                copies.append((sizes, torch.cat(list(flat.values())).detach()))
        return copies

    @torch.no_grad()
    def restore(self, copies: list[tuple[dict[str, int], Tensor]]) -> None:
        owners = {key: owner for group in self._groups.values() for key, owner in group.items()}
        for sizes, values in copies:
            for key, saved in zip(sizes, values.split(list(sizes.values())), strict=True):
                buffer = getattr(*owners[key]) if key in owners else None
                if buffer is not None and buffer.numel() == saved.numel():
                    buffer.copy_(saved.view(buffer.shape))


def _is_ordinary(buffer: Tensor) -> bool:
    is_plain = type(buffer) is Tensor and buffer.layout == torch.strided
    return is_plain and not (buffer.is_meta or buffer.is_quantized or buffer.is_inference())
