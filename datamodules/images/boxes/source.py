"""Batches of images and their objects.

Mosaic, scale, position and flip come to one box of each source image and one place for it, so each
pixel of a batch is sampled once, straight from the cache.
"""

from dataclasses import dataclass
from itertools import pairwise
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch

from augment.kernels import buffers
from augment.mixing import draw_sources
from augment.objects import Placement, place_boxes, rearrange
from datamodules.images.boxes.target import Boxes
from datamodules.images.crops.boxes import centred_boxes, whole_boxes
from datamodules.loading.source import Source, Step

if TYPE_CHECKING:
    from datamodules.images.crops.reader import Reader

_MEETING_POINT = (0.25, 0.75)
# For a mosaic's four images: whether each lies below the meeting point, and right of it.
_BEYOND = np.array([[0, 0], [0, 1], [1, 0], [1, 1]], bool)


class Tiles(NamedTuple):
    """The box `boxes[i]` of sample `sources[i]` fills `places[i]` in the new image `targets[i]`.

    Boxes and places are top, left, height and width.
    """

    sources: np.ndarray
    targets: np.ndarray
    boxes: np.ndarray
    places: np.ndarray
    flips: np.ndarray

    def matrices(self, scales: np.ndarray) -> np.ndarray:
        """The maps from the originals. `scales` is each tile's stored over its original shape."""
        zooms = (self.places[:, 2:] / self.boxes[:, 2:])[:, ::-1]
        offsets = self.places[:, 1::-1] - self.boxes[:, 1::-1] * zooms
        matrices = np.zeros((len(zooms), 2, 3))
        matrices[:, [0, 1], [0, 1]], matrices[:, :, 2] = zooms * scales[:, ::-1], offsets
        matrices[self.flips, 0] *= -1
        matrices[self.flips, 0, 2] += (2 * self.places[:, 1] + self.places[:, 3])[self.flips]
        return matrices


@dataclass(frozen=True)
class Framing:
    """How images are laid on a frame of `size`. By default each is whole, and centred.

    Attributes:
        scale_jitter: The range of zooms, where 1 just fits the frame.
        mosaic: The chance that four images meet in one frame.
    """

    size: tuple[int, int]
    scale_jitter: tuple[float, float] | None = None
    flip: bool = False
    mosaic: float = 0.0

    def draw(self, shapes: np.ndarray, rng: np.random.Generator, may_mix: bool = True) -> Tiles:
        count, frame = len(shapes), np.array(self.size)
        samples, flips = np.arange(count), (rng.random(count) < 0.5) & self.flip
        if self.scale_jitter is None:
            places = centred_boxes(np.tile(frame, (count, 1)), shapes[:, 1] / shapes[:, 0])
            return Tiles(samples, samples, whole_boxes(shapes), places, flips)
        zooms = rng.uniform(*self.scale_jitter, count)
        is_mosaic = (rng.random(count) < self.mosaic) & may_mix
        partners = draw_sources(rng, count, 4) if is_mosaic.any() else np.tile(samples, (4, 1))
        targets, corners = np.nonzero(is_mosaic[:, None] | (np.arange(4) == 0))
        sources, in_mosaic = partners[corners, targets], is_mosaic[targets, None]
        shapes, flips = shapes[sources], flips[targets]
        scales = (frame / shapes).min(1, keepdims=True) * zooms[targets, None]

        meeting = (rng.uniform(*_MEETING_POINT, (count, 2)) * frame).round()[targets]
        beyond = _BEYOND[corners]
        room = np.where(in_mosaic, np.where(beyond, frame - meeting, meeting), frame)
        shown = np.minimum((shapes * scales).round().clip(1), room)
        taken = (shown / scales).round().clip(1, shapes)
        starts = np.floor(rng.random(shapes.shape) * (shapes - taken + 1))
        anywhere = np.floor(rng.random(shapes.shape) * (frame - shown + 1))
        origins = np.where(in_mosaic, np.where(beyond, meeting, meeting - shown), anywhere)
        boxes = np.hstack([starts, taken]).astype(np.int64)
        places = np.hstack([origins, shown]).astype(np.int64)
        is_used = (shown > 0).all(1)
        return Tiles(*(column[is_used] for column in (sources, targets, boxes, places, flips)))


class BoxedImages(Source):
    """Batches of `(x, targets)`, or of `x` if `objects` is None. `x` is uint8, channels last.

    Args:
        mix_until: The epoch from which there are no mosaics.
    """

    work = "native"

    def __init__(
        self,
        reader: "Reader",
        framing: Framing,
        objects: Boxes | None,
        mix_until: int | None = None,
    ) -> None:
        self.reader, self.framing, self.objects = reader, framing, objects
        self.mix_until = mix_until

    def read(self, step: Step) -> Any:
        records, size = self.reader.store.records[step.rows], self.framing.size
        may_mix = self.mix_until is None or step.epoch < self.mix_until
        tiles = self.framing.draw(records["shape"], step.rng(), may_mix)
        count, rows = len(step.rows), step.rows.tolist()
        pixels = buffers.empty((count, *size, self.reader.decoding.channels), np.uint8)
        covered = np.bincount(tiles.targets, tiles.places[:, 2:].prod(1), count)

        def fill(piece: slice) -> None:
            samples = np.arange(count)[piece]
            for sample in samples[covered[samples] < size[0] * size[1]]:
                pixels[sample].fill(0)
            own = Tiles(*(column[np.isin(tiles.targets, samples)] for column in tiles))
            taken = step.rows[own.sources]
            self.reader.crops(taken, own.boxes, own.flips, own.places, pixels, into=own.targets)

        step.in_pieces(fill)
        x = torch.from_numpy(pixels).permute(0, 3, 1, 2)
        if self.objects is None:
            return x
        matrices = tiles.matrices((records["shape"] / records["original_shape"])[tiles.sources])
        starts = tiles.places[:, 1::-1]
        windows = np.hstack([starts, starts + tiles.places[:, :1:-1]])
        if self.objects.has_masks or self.objects.flip_order is not None:
            placements: list[list[Placement]] = [[] for _ in range(count)]
            for at, (source, target) in enumerate(zip(tiles.sources, tiles.targets, strict=True)):
                placements[target].append(Placement(source, matrices[at], windows[at].tolist()))
            originals = [self.objects.from_parts(row, self.objects.of(row)) for row in rows]
            return x, rearrange(originals, placements, size)

        # The boxes of a whole batch at once, since a loop over its tiles would hold the GIL.
        numbers, own = self.objects.of_all(step.rows[tiles.sources])
        boxes, _, kept = place_boxes(self.objects.boxes[numbers], matrices[own], windows[own])
        boxes, labels = boxes[kept].astype(np.float32), self.objects.object_labels[numbers[kept]]
        bounds = np.searchsorted(tiles.targets[own[kept]], np.arange(count + 1)).tolist()
        parts = ({"boxes": boxes[a:b], "labels": labels[a:b]} for a, b in pairwise(bounds))
        return x, list(map(self.objects.from_parts, rows, parts))
