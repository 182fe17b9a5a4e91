"""A small network that trains quickly on small images, and its optimiser.

Its ideas are from Keller Jordan, "94% on CIFAR-10 in 3.29 Seconds on a Single GPU" (arXiv
2404.00498), which builds on work by David Page and tysam-code: a frozen first layer that whitens
patches, filters that start as the identity, and normalisation without a learned scale.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_SIDES = (24, 64)
# A polynomial that drives every singular value towards 1 in few rounds.
_COEFFICIENTS = (3.4445, -4.7750, 2.0315)
_ROUNDS = 3


class Whitening(nn.Module):
    """Projects 2 x 2 patches on their principal axes, with both signs, at unit variance."""

    filters: Tensor

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.register_buffer("filters", torch.randn(8 * channels, channels, 2, 2) / 2)
        self.bias = nn.Parameter(torch.zeros(8 * channels))

    @torch.no_grad()
    def fit(self, images: Tensor) -> None:
        patches = F.unfold(images.cpu().double(), 2).transpose(1, 2).flatten(0, 1)
        variances, axes = torch.linalg.eigh(patches.T @ patches / len(patches))
        filters = (axes / (variances + 5e-4 * variances.mean() + 1e-12).sqrt()).T
        self.filters.copy_(torch.cat([filters, -filters]).view(self.filters.shape))

    def forward(self, images: Tensor) -> Tensor:
        return F.conv2d(images, self.filters, self.bias)


class SmallNet(nn.Module):
    """Six convolutions in three stages. Images outside 24 to 64 pixels are resized to that."""

    def __init__(self, num_classes: int, in_channels: int, widths: Sequence[int]) -> None:
        super().__init__()
        self.whitening = Whitening(in_channels)
        layers: list[nn.Module] = [nn.GELU()]
        for before, width in zip([8 * in_channels, *widths], widths, strict=False):
            layers += [_convolution(before, width), nn.MaxPool2d(2), _norm(width), nn.GELU()]
            layers += [_convolution(width, width), _norm(width), nn.GELU()]
        self.stages = nn.Sequential(*layers)
        self.head = nn.Linear(widths[-1], num_classes, bias=False)
        nn.init.normal_(self.head.weight)

    def fit_whitening(self, images: Tensor) -> None:
        """Unless the network is trained already: its later layers rely on these very filters."""
        if not self.whitening.bias.any():
            self.whitening.fit(_resized(images[:256]))

    def forward(self, images: Tensor) -> Tensor:
        features = self.stages(self.whitening(_resized(images)))
        return self.head(features.flatten(2).max(2).values) / self.head.in_features


def _resized(images: Tensor) -> Tensor:
    side = min(images.shape[2:])
    wanted = min(max(side, _SIDES[0]), _SIDES[1])
    if wanted == side:
        return images
    size = [round(length * wanted / side) for length in images.shape[2:]]
    return F.interpolate(images, size, mode="area")


def _convolution(before: int, after: int) -> nn.Conv2d:
    convolution = nn.Conv2d(before, after, 3, padding=1, bias=False)
    nn.init.dirac_(convolution.weight[:before])
    return convolution


def _norm(width: int) -> nn.BatchNorm2d:
    norm = nn.BatchNorm2d(width, momentum=0.4)
    norm.weight.requires_grad = False
    return norm


class FilterMuon(torch.optim.AdamW):
    """Muon (Jordan and others, 2024) for groups with a `filter_momentum`, and AdamW for the rest.

    `torch.optim.Muon` takes only matrices, and cannot share an optimiser with other parameters.
    """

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
