"""Muon (Jordan and others, 2024) for convolution filters, with AdamW for the rest.

`torch.optim.Muon` takes only matrices, and cannot share an optimiser with other parameters.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

# A polynomial that drives every singular value towards 1 in few rounds.
_COEFFICIENTS = (3.4445, -4.7750, 2.0315)
_ROUNDS = 3


class FilterMuon(torch.optim.AdamW):
    """Groups with a `filter_momentum` get orthogonalised updates, and filters of constant norm."""

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = closure() if closure else None
        with torch.no_grad():
            for group in self.param_groups:
                for filters in group["params"] if "filter_momentum" in group else ():
                    if filters.grad is not None:
                        self._update(filters, filters.grad, group)
                        filters.grad = None  # So that AdamW passes it by.
        super().step()
        return loss

    def _update(self, filters: Tensor, gradient: Tensor, group: dict[str, Any]) -> None:
        state = self.state[filters]
        if not state:  # AdamW expects a step count in every state that it loads.
            state.update(step=torch.zeros(()), velocity=torch.zeros_like(filters))
        velocity = state["velocity"].mul_(group["filter_momentum"]).add_(gradient)
        direction = gradient.add(velocity, alpha=group["filter_momentum"])
        # A BatchNorm follows, so only their direction matters, and this fixes the step's angle.
        filters.mul_(len(filters) ** 0.5 / filters.norm())
        filters.sub_(_orthogonalised(direction.flatten(1)).view(filters.shape), alpha=group["lr"])


def _orthogonalised(matrix: Tensor) -> Tensor:
    a, b, c = _COEFFICIENTS
    matrix = matrix.bfloat16() if matrix.is_cuda else matrix
    matrix = matrix / (matrix.norm() + 1e-7)
    for _ in range(_ROUNDS):
        gram = matrix @ matrix.T
        matrix = torch.addmm(matrix, torch.addmm(gram, gram, gram, beta=b, alpha=c), matrix, beta=a)
    return matrix
