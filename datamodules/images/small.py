"""Batches from an array of small RGB images of one size: gather, shift and mirror at once."""

from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F

from augment.kernels import buffers
from augment.kernels.transfer import upload
from datamodules.cache import Mapped
from datamodules.loading import transfer
from datamodules.loading.hashing import derive_key, hash_numbers
from datamodules.loading.source import Source, Step


@dataclass(frozen=True)
class Jitter:
    """The random view of training.

    Attributes:
        padding: Pad by this much and crop back, which is a shift of up to so many pixels.
        reflect: Pad with the mirrored edge, not with black.
        flip: Mirror half of the images.
        alternate_from: With this seed, mirror each image in every other epoch, not at random.
    """

    padding: int = 0
    reflect: bool = False
    flip: bool = False
    alternate_from: int | None = None

    def draw(self, step: Step) -> np.ndarray:
        """Four lines with a column for each image: row, top and left in the padding, flip."""
        bits = step.row_bits().view(np.uint16).reshape(-1, 4).T.astype(np.int64, order="C")
        bits[0] = step.rows
        bits[1:3] = bits[1:3] * (2 * self.padding + 1) >> 16
        if self.alternate_from is not None:
            first = hash_numbers(derive_key(self.alternate_from, "flip"), step.rows)
            bits[3] = first.view(np.int64) ^ step.epoch
        bits[3] &= self.flip
        return bits

    def padded_axis(self, size: int) -> np.ndarray:
        """For each place along a padded axis, the place that it shows, or -1 for black."""
        if self.reflect:
            return np.pad(np.arange(size), self.padding, mode="reflect")
        return np.pad(np.arange(size), self.padding, constant_values=-1)


class SmallImages(Source):
    rowwise = True

    def __init__(self, images: Mapped, labels: np.ndarray, jitter: Jitter) -> None:
        self.images, self.labels, self.jitter = images, labels, jitter
        self._axes = [jitter.padded_axis(size) for size in images.array.shape[1:3]]

    def read(self, step: Step) -> tuple[torch.Tensor, torch.Tensor]:
        images = self.images.array
        x = buffers.empty((len(step.rows), *images.shape[1:]), np.uint8)
        if self.jitter.padding or self.jitter.flip:
            from datamodules.images.small_kernel import gather_jittered

            gather_jittered(images, self.jitter.draw(step), *self._axes, x)
        else:
            images.take(step.rows, axis=0, out=x, mode="clip")
        return torch.from_numpy(x).permute(0, 3, 1, 2), torch.from_numpy(self.labels[step.rows])

    def resident(self, device: torch.device) -> Source | None:
        padded_bytes = len(self.images) * len(self._axes[0]) * len(self._axes[1]) * 4
        return ResidentSmallImages(self, device) if transfer.fits_on(device, padded_bytes) else None


class ResidentSmallImages(Source):
    """The same batches from a padded copy on a device. Only the draws cross over."""

    rowwise = True

    def __init__(self, source: SmallImages, device: torch.device) -> None:
        self.jitter, self.row_bytes, self.device = source.jitter, source.row_bytes, device
        images = torch.tensor(source.images.array, device=device)
        down, across = (torch.tensor(axis, device=device) for axis in source._axes)
        # A fourth byte makes a pixel one int32, and so the gather a third of the work.
        self.padded = F.pad(images, (0, 1)).view(torch.int32)[:, down[:, None], across, 0]
        self.padded *= (down[:, None] >= 0) & (across >= 0)
        self.labels = torch.tensor(source.labels, device=device)
        self.down, self.across = (torch.arange(size, device=device) for size in images.shape[1:3])
        self.mirrored = self.across.flip(0)

    def read(self, step: Step) -> tuple[torch.Tensor, torch.Tensor]:
        rows, tops, lefts, flips = upload(self.device, self.jitter.draw(step))[0][:, :, None, None]
        across = lefts + torch.where(flips > 0, self.mirrored, self.across)
        pixels = self.padded[rows, tops + self.down[:, None], across]
        x = pixels[..., None].view(torch.uint8)[..., :3]
        return x.permute(0, 3, 1, 2), self.labels[rows.view(-1)]
