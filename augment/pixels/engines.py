"""Chooses between two engines that offer the same functions.

`portable` is plain torch: it runs on any device and dtype, and passes gradients. `compiled` is its
fast twin for uint8 and float32 on a CPU.
"""

from __future__ import annotations

from functools import cache
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

COMPILED_DTYPES = (torch.uint8, torch.float32, torch.int64)  # int64 is for classes and masks.


def engine(x: Tensor) -> Any:
    """The fastest engine that takes `x`."""
    fast = x.is_cpu and x.dtype in COMPILED_DTYPES and not x.requires_grad
    return _load("compiled" if fast else "portable")


@cache
def _load(name: str) -> Any:
    return import_module(f"augment.pixels.{name}")
