"""The engine in plain torch. It never reads a value back from the device.

On uint8, changes of colour round down, as torchvision's do.
"""

from collections.abc import Iterator

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from augment.kernels.transfer import channel_values, upload
from augment.pixels.engines import (
    LUMA,
    Blend,
    Edit,
    Erase,
    Overwrite,
    Paste,
    Scaling,
    Tones,
    Windows,
    is_channels_last,
    memory_format,
)


def blend(x: Tensor, blend: Blend) -> Tensor:
    """Blend each sample with its partner."""
    return _like(_blended(x, blend), x)


def normalize(x: Tensor, scaling: Scaling, channels_last: bool, edit: Edit | None) -> Tensor:
    """Scale each channel to float32, after `edit` if there is one."""
    if isinstance(edit, Blend):
        x = _blended(x, edit)
    elif edit:
        x = paste(x, edit) if isinstance(edit, Paste) else erase(x, edit)
    scales, shifts = (channel_values(values, x.device) for values in scaling)
    layout = memory_format(channels_last)
    if x.requires_grad:
        return torch.addcmul(shifts, x, scales).float().contiguous(memory_format=layout)
    # With `out`, one kernel converts the type, normalises and changes the layout.
    out = torch.empty_like(x, dtype=torch.float32, memory_format=layout)
    return torch.addcmul(shifts, x, scales, out=out)


def tally(indices: Tensor, sources: np.ndarray, shares: np.ndarray, num_classes: int) -> Tensor:
    """For each sample, the sum of the `shares` (patches, batch) that come from each class."""
    rows, weights = upload(indices.device, sources.T, shares.T)
    return weights.new_zeros(len(indices), num_classes).scatter_add_(1, indices.take(rows), weights)


def _blended(x: Tensor, blend: Blend) -> Tensor:
    one_for_each_sample = (len(x),) + (1,) * (x.ndim - 1)
    weights = np.stack([blend.kept, 1 - blend.kept]).reshape(2, *one_for_each_sample)
    partners, (kept, rest) = upload(x.device, blend.partners, weights)
    return torch.addcmul(x * kept, x[partners], rest)


def copy(x: Tensor) -> Tensor:
    """A copy for `put` to write into."""
    return _like(x.clone(), x)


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
    return _like(torch.where(_inside(x, paste.boxes), take(x, paste.partners), x), x)


def erase(x: Tensor, erase: Erase) -> Tensor:
    """Fill each image's box with a colour."""
    fill = channel_values(erase.fill, x.device, x.dtype)
    return _like(torch.where(_inside(x, erase.boxes), fill, x), x)


def flip(x: Tensor, flipped: np.ndarray, vertical: bool) -> Tensor:
    """Mirror the images where `flipped` is true."""
    mask = upload(x.device, flipped.reshape(-1, 1, 1, 1))[0]
    return _like(torch.where(mask, x.flip(2 if vertical else 3), x), x)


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
    return _like(every_window[samples, :, tops, lefts], x)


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
    return _like(x.permute(0, 2, 3, 1).reshape(-1, channels)[places].permute(0, 3, 1, 2), x)


def _inside(x: Tensor, boxes: np.ndarray) -> Tensor:
    """A mask of shape (batch, 1, height, width) that is true inside each box."""
    height, width = x.shape[2:]
    edges = upload(x.device, boxes.reshape(2, 2, -1, 1))[0]
    places = torch.arange(max(height, width), device=x.device)
    rows, columns = (places >= edges[0]) & (places < edges[1])
    return rows[:, None, :height, None] & columns[:, None, None, :width]


def brightness(x: Tensor, factors: np.ndarray) -> Tensor:
    """Scale each image's distance from black."""
    return _clipped(x * upload(x.device, factors.reshape(-1, 1, 1, 1))[0], x)


def contrast(x: Tensor, factors: np.ndarray) -> Tensor:
    """Scale each image's distance from its mean grey."""
    return _away_from(_grey(x).mean((1, 2, 3), keepdim=True), x, factors)


def saturation(x: Tensor, factors: np.ndarray) -> Tensor:
    """Scale each pixel's distance from its grey."""
    return x if x.shape[1] == 1 else _away_from(_grey(x), x, factors)


def color_jitter(
    x: Tensor, lights: np.ndarray, contrasts: np.ndarray, colours: np.ndarray, shifts: np.ndarray
) -> Tensor:
    """Change brightness, contrast, saturation and hue, in that order."""
    x = saturation(contrast(brightness(x, lights), contrasts), colours)
    return hue(x, shifts) if shifts.any() else x


def hue(x: Tensor, shifts: np.ndarray) -> Tensor:
    """Turn each image's colours by a share of the colour circle, from -0.5 to 0.5."""
    if x.shape[1] == 1:
        return x
    values = _floats(x)
    red, green, blue = values.split(1, 1)
    low, high = values.amin(1, keepdim=True), values.amax(1, keepdim=True)
    chroma = high - low
    # A place on the circle is measured in levels, and the circle is six times the chroma long.
    place = torch.where(high == green, 2 * chroma + blue - red, 4 * chroma + red - green)
    place = torch.where(high == red, green - blue, place)
    place = place + chroma * upload(x.device, 6 * shifts.reshape(-1, 1, 1, 1))[0]
    place = torch.where(place < 0, place + 6 * chroma, place)
    place = torch.where(place > 6 * chroma, place - 6 * chroma, place)
    reds = (place - 3 * chroma).abs() - chroma
    greens, blues = (2 * chroma - (place - at * chroma).abs() for at in (2, 4))
    return _like(low + torch.cat([reds, greens, blues], 1).clamp(min=0).minimum(chroma), x)


def retone(x: Tensor, tones: Tones) -> Tensor:
    """Change each level of uint8 images."""
    masks, thresholds, lifts = upload(x.device, *(part.reshape(-1, 1, 1, 1) for part in tones))
    lifted = torch.where(x < 128, x + lifts, x)
    return _like(torch.where(x >= thresholds, 255 - x, lifted) & masks, x)


def sharpness(x: Tensor, factors: np.ndarray) -> Tensor:
    """Scale each image's distance from a blurred copy. The outermost pixels stay."""
    if min(x.shape[2:]) < 3:
        return x
    values = _floats(x)
    inner = values[:, :, 1:-1, 1:-1]
    blurred = (F.avg_pool2d(values, 3, 1, divisor_override=1) + 4 * inner) / 13
    detail = inner - (blurred.round() if x.dtype == torch.uint8 else blurred)
    gains = upload(x.device, (factors - 1).reshape(-1, 1, 1, 1))[0]
    return _clipped(values + gains * F.pad(detail, [1] * 4), x)


def histograms(x: Tensor) -> Tensor:
    """For uint8 images, how many pixels have each level: int32 of shape (batch, channels, 256)."""
    levels = x.flatten(2).long()
    counts = torch.zeros(*x.shape[:2], 256, dtype=torch.int32, device=x.device)
    return counts.scatter_add_(2, levels, counts.new_ones(()).expand_as(levels))


def look_up(x: Tensor, tables: Tensor) -> Tensor:
    """Replace each level of uint8 images by its entry in `tables` (batch, channels, 256)."""
    return _like(tables.gather(2, x.flatten(2).long()).view(x.shape), x)


def _grey(x: Tensor) -> Tensor:
    if x.shape[1] == 1:
        return _floats(x)
    grey = (x * channel_values(LUMA, x.device)).sum(1, keepdim=True)
    return grey.floor() if x.dtype == torch.uint8 else grey


def _away_from(base: Tensor, x: Tensor, factors: np.ndarray) -> Tensor:
    own, rest = upload(x.device, np.stack([factors, 1 - factors]).reshape(2, -1, 1, 1, 1))[0]
    return _clipped(torch.addcmul(base * rest, x, own), x)


def _clipped(result: Tensor, x: Tensor) -> Tensor:
    return _like(result.clamp(0, 255).byte() if x.dtype == torch.uint8 else result.clamp(0, 1), x)


def blur(x: Tensor, weights: np.ndarray, padding_mode: str) -> Tensor:
    """Filter both ways with a kernel for each image: its `weights` at each distance from 0 up."""
    values, radius = _floats(x), weights.shape[1] - 1
    by_distance = upload(x.device, weights.T[..., None, None, None])[0]
    # Not a convolution, which autocast and TF32 would round.
    for axis in (2, 3):
        size = x.shape[axis]
        places = np.pad(np.arange(size), radius, padding_mode)  # type: ignore[call-overload]
        padded = values.index_select(axis, upload(x.device, places)[0])
        values = values * by_distance[0]
        for distance in range(1, radius + 1):
            before, after = (padded.narrow(axis, radius + d, size) for d in (-distance, distance))
            values = torch.addcmul(values, before + after, by_distance[distance])
    return _like(values, x)


def warp(x: Tensor, maps: np.ndarray, nearest: bool, fill: tuple[float, ...]) -> Tensor:
    """Read output pixel (x, y) of image i from ``maps[i] @ (x, y, 1)``, with `fill` outside."""
    height, width = x.shape[2:]
    values = _floats(x)
    scaled = (maps + np.array([0, 0, 0.5])) * [[2 / width], [2 / height]] - [0, 0, 1]
    parts = upload(x.device, scaled.transpose(2, 0, 1)[:, :, None, None])[0]
    across, down, origin = parts.to(values.dtype)
    places = torch.arange(max(height, width), dtype=values.dtype, device=x.device)
    # Not `affine_grid`: its matrix product loses whole pixels under autocast or TF32.
    grid = torch.addcmul(origin, across, places[:width, None])
    grid = torch.addcmul(grid, down, places[:height, None, None])
    mode = "nearest" if nearest else "bilinear"
    if not any(fill):
        return _like(F.grid_sample(values, grid, mode, align_corners=False), x)
    outside = channel_values(fill, x.device, values.dtype)
    return _like(F.grid_sample(values - outside, grid, mode, align_corners=False) + outside, x)


def warp_with_hard_edges(
    x: Tensor, maps: np.ndarray, cubic: bool, fill: tuple[float, ...]
) -> Tensor:
    """As `warp`, but as Pillow does it: bicubic or bilinear, and never blended with `fill`."""
    count, channels, height, width = x.shape
    columns, rows = _places(x, maps)
    flat, result = x.flatten(2), torch.zeros((), device=x.device)
    across = list(_taps(columns, width, cubic))
    for row, row_weight in _taps(rows, height, cubic):
        for column, column_weight in across:
            places = (row * width + column).view(count, 1, -1).expand(-1, channels, -1)
            values = _floats(flat.gather(2, places).view(x.shape))
            result = torch.addcmul(result, values, (row_weight * column_weight)[:, None])
    is_inside = (columns >= -0.5) & (columns < width - 0.5) & (rows >= -0.5) & (rows < height - 0.5)
    result = result.clamp(0, 1 if x.is_floating_point() else 255)
    return _like(torch.where(is_inside[:, None], result, channel_values(fill, x.device)), x)


def warp_masks(masks: Tensor, maps: np.ndarray, fill: int) -> Tensor:
    """Like a nearest `warp`, for one channel of integers of any size."""
    height, width = masks.shape[2:]
    x, y = _places(masks, maps).round().long()
    is_inside = (x >= 0) & (x < width) & (y >= 0) & (y < height)
    sources = torch.where(is_inside, y * width + x, 0)
    values = masks.flatten(1).gather(1, sources.flatten(1)).view_as(sources)
    return torch.where(is_inside, values, fill)[:, None]


def _places(x: Tensor, maps: np.ndarray) -> Tensor:
    """The column and the row that each pixel is read from, with shape (2, batch, height, width)."""
    height, width = x.shape[2:]
    parts = upload(x.device, maps.astype(np.float32).transpose(2, 1, 0)[..., None, None])[0]
    across, down, origin = parts
    places = torch.arange(max(height, width), dtype=torch.float32, device=x.device)
    return across * places[:width] + down * places[:height, None] + origin


def _taps(places: Tensor, size: int, cubic: bool) -> Iterator[tuple[Tensor, Tensor]]:
    """Along one axis, each neighbour of the places and its weight."""
    before = places.floor()
    past = places - before
    short = 1 - past
    weights = {0: short, 1: past}
    if cubic:
        first, last = -past * short * short, -past * past * short
        weights = {-1: first, 0: short - first, 1: past - last, 2: last}
    for offset, weight in weights.items():
        yield (before.long() + offset).clamp(0, size - 1), weight


def _floats(x: Tensor) -> Tensor:
    """`x` on its own scale, in a type exact enough to compute with."""
    return x if x.dtype == torch.float64 else x.float()


def _like(result: Tensor, x: Tensor) -> Tensor:
    """`result` in the dtype and layout of `x`, rounded if that is uint8."""
    if x.dtype == torch.uint8 and result.is_floating_point():
        result = result.round()
    layout = memory_format(is_channels_last(x))
    return result.to(x.dtype, memory_format=layout).contiguous(memory_format=layout)
