"""Gaussian blur."""

import math

import numpy as np
from torch import Tensor

from augment.base import FieldAugmentation, chosen
from augment.checks import AugmentError, as_list, checks
from augment.pixels.engines import engine

REACH_IN_SIGMAS = 3.5  # All that lies further out weighs an eighth of a level.
LARGEST_SIGMA = 100


class GaussianBlur(FieldAugmentation):
    """Blur each image, as torchvision's `GaussianBlur` does.

    Args:
        kernel_size: The odd width at which the kernel is cut off. By default it is not.
        sigma: The standard deviation in pixels: a range (low, high), or one fixed number.
        p: The chance that a sample is blurred.
    """

    keeps_places = True

    def __init__(
        self,
        kernel_size: int | None = None,
        sigma: float | tuple[float, float] = (0.1, 2.0),
        p: float = 1.0,
    ) -> None:
        self.kernel_size = checks.optional_whole_number("kernel_size", kernel_size)
        if self.kernel_size and self.kernel_size % 2 == 0:
            raise AugmentError(f"kernel_size must be odd, not {kernel_size}.")
        ends = as_list(sigma)
        ends = ends * 2 if len(ends) == 1 else ends
        self.sigma = checks.interval("sigma", ends, least=0, most=LARGEST_SIGMA)
        self.p = checks.probability("p", p)

    def draw(self, x: Tensor, rng: np.random.Generator) -> np.ndarray:
        return np.where(chosen(rng, len(x), self.p), rng.uniform(*self.sigma, len(x)), 0)

    def change_images(self, x: Tensor, sigmas: np.ndarray) -> Tensor:
        return engine(x).blur(x, gaussian(sigmas, self.kernel_size), "reflect")


def gaussian(sigmas: np.ndarray, kernel_size: int | None = None) -> np.ndarray:
    """For each sigma, the weight at each distance from 0 up. Both sides together sum to 1."""
    radius = math.ceil(REACH_IN_SIGMAS * sigmas.max())
    if kernel_size:
        radius = min(radius, kernel_size // 2)
    distances, sigmas = np.arange(radius + 1), np.maximum(sigmas, 0.01)[:, None]
    weights = np.exp(-0.5 * (distances / sigmas) ** 2)
    weights[distances > REACH_IN_SIGMAS * sigmas + 0.5] = 0
    return (weights / (2 * weights.sum(1, keepdims=True) - 1)).astype(np.float32)


def three_boxes(sigmas: np.ndarray) -> np.ndarray:
    """As `gaussian`, but Pillow's kernel: three boxes, whose outermost pixels count in part."""
    variances = sigmas[:, None] ** 2 / 3
    whole = (np.sqrt(12 * variances + 1) - 1) // 2
    part = (2 * whole + 1) * (3 * variances - whole * (whole + 1)) / ((whole + 1) ** 2 - variances)
    reach = int(whole.max()) + 1
    boxes = (whole + part / 6 + 1 - abs(np.arange(-reach, reach + 1))).clip(0, 1)
    boxes /= boxes.sum(1, keepdims=True)
    kernels = [np.convolve(np.convolve(box, box), box)[3 * reach :] for box in boxes]
    return np.array(kernels, np.float32)
