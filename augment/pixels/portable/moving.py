"""Operations that move pixels without changing their values."""

from __future__ import annotations

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from augment.kernels.transfer import channel_values, upload
from augment.pixels.parameters import Erase, Overwrite, Paste, Windows
from augment.pixels.portable.tensors import like


def copy(x: Tensor) -> Tensor:
    """A copy for `put` to write into."""
    return like(x.clone(), x)


def take(x: Tensor, rows: np.ndarray) -> Tensor:
    """The samples at `rows`."""
    return x[upload(x.device, rows)[0]]


def put(out: Tensor, rows: np.ndarray, part: Tensor) -> None:
    """Write `part` over the samples at `rows`."""
    out.index_copy_(0, upload(out.device, rows)[0], part)


def overwrite(x: Tensor, boxes: Overwrite) -> None:
    """Write new values into boxes of `x` itself."""
    values = upload(x.device, boxes.values)[0]
    for index, part, shape in boxes.regions(x.shape[1]):
        x[index] = values[part].view(shape)


def paste(x: Tensor, paste: Paste) -> Tensor:
    """Fill each image's box with the same box of its partner."""
    return like(torch.where(_inside(x, paste.boxes), take(x, paste.partners), x), x)


def erase(x: Tensor, erase: Erase) -> Tensor:
    """Fill each image's box with a colour."""
    fill = channel_values(erase.fill, x.device, x.dtype)
    return like(torch.where(_inside(x, erase.boxes), fill, x), x)


def flip(x: Tensor, flipped: np.ndarray, vertical: bool) -> Tensor:
    """Mirror the images where `flipped` is true."""
    mask = upload(x.device, flipped.reshape(-1, 1, 1, 1))[0]
    return like(torch.where(mask, x.flip(2 if vertical else 3), x), x)


def crop(x: Tensor, windows: Windows) -> Tensor:
    """Pad the images and cut a window from each."""
    count, channels, height, width = x.shape
    pad = windows.padding
    if windows.padding_mode == "constant":
        fill = channel_values(windows.fill, x.device, x.dtype)
        padded = fill.expand(count, channels, height + 2 * pad, width + 2 * pad).clone()
        padded[:, :, pad : pad + height, pad : pad + width] = x
    else:
        padded = F.pad(
            x, [pad] * 4, "reflect" if windows.padding_mode == "reflect" else "replicate"
        )
    every_window = padded.unfold(2, windows.size[0], 1).unfold(3, windows.size[1], 1)
    places = np.stack([np.arange(count), windows.tops, windows.lefts])
    samples, tops, lefts = upload(x.device, places)[0]
    return like(every_window[samples, :, tops, lefts], x)


def mosaic(x: Tensor, sources: np.ndarray, boxes: np.ndarray, shifts: np.ndarray) -> Tensor:
    """Join four crops into each image, given as in `Patches` and in reading order."""
    _, channels, height, width = x.shape
    # How far each tile's pixels lie from their source, with all pixels of the batch in one line.
    jumps = (sources * height + shifts[0]) * width + shifts[1]
    packed = np.concatenate([boxes[2:, 0], jumps])[..., None, None]
    row, column, top_left, top_right, bottom_left, bottom_right = upload(x.device, packed)[0]
    rows = torch.arange(height, device=x.device)[:, None]
    columns = torch.arange(width, device=x.device)
    on_left = columns < column
    upper = torch.where(on_left, top_left, top_right) + columns
    lower = torch.where(on_left, bottom_left, bottom_right) + columns
    places = torch.where(rows < row, upper, lower).add_(rows, alpha=width)
    return like(x.permute(0, 2, 3, 1).reshape(-1, channels)[places].permute(0, 3, 1, 2), x)


def _inside(x: Tensor, boxes: np.ndarray) -> Tensor:
    """A mask of shape (batch, 1, height, width) that is true inside each box."""
    height, width = x.shape[2:]
    edges = upload(x.device, boxes.reshape(2, 2, -1, 1))[0]
    places = torch.arange(max(height, width), device=x.device)
    rows, columns = (places >= edges[0]) & (places < edges[1])
    return rows[:, None, :height, None] & columns[:, None, None, :width]
