"""Lets one kernel serve three kinds of batch. Numba picks the code by type, when it compiles.

| Batch  | Its `plan`                    | One image's `mix`              |
|--------|-------------------------------|--------------------------------|
| plain  | None                          | None                           |
| MixUp  | the share each image keeps    | the share that it keeps        |
| CutMix | boxes, a grid, a spare mask   | a mask of its partner's pixels |
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from numba import types
from numba.extending import overload

from augment.pixels.compiled.boxes import mark


def _by_type(choose: Callable[..., Any]) -> Any:
    """A function for kernels whose body `choose` returns, given the types of its arguments."""
    overload(choose, strict=False, jit_options={"forceinline": True})(choose)
    return choose


@_by_type
def mix_for(plan: Any, n: Any) -> Any:
    """The mix of image `n`."""

    def masked(plan: Any, n: Any) -> Any:
        boxes, grid, mask = plan
        mark(mask, grid, boxes[:, n])
        return mask

    if isinstance(plan, types.NoneType):
        return lambda plan, n: None
    return (lambda plan, n: plan[n]) if isinstance(plan, types.Array) else masked


@_by_type
def rest(mix: Any, start: Any) -> Any:
    """The mix for the part of a plane from `start` on."""
    if isinstance(mix, types.Array):
        return lambda mix, start: mix[start:]
    return lambda mix, start: mix


@_by_type
def mixed(own: Any, other: Any, mix: Any, i: Any) -> Any:
    """The value at place `i` as float32, from the image's own and its partner's."""
    if isinstance(mix, types.NoneType):
        return lambda own, other, mix, i: np.float32(own)
    if isinstance(mix, types.Array):
        return lambda own, other, mix, i: np.float32(other if mix[i] else own)
    return lambda own, other, mix, i: (
        np.float32(own) * mix + np.float32(other) * (np.float32(1) - mix)
    )
