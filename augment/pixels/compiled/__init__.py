"""The engine for a CPU: Numba kernels that release the GIL and write to recycled memory."""

from augment.pixels.compiled.blending import blend, normalize, tally
from augment.pixels.compiled.boxes import erase, paste
from augment.pixels.compiled.coloring import (
    brightness,
    contrast,
    histograms,
    look_up,
    saturation,
    sharpness,
)
from augment.pixels.compiled.moving import copy, crop, flip, mosaic, put, take
from augment.pixels.compiled.warping import warp, warp_masks

__all__ = [
    "blend",
    "brightness",
    "contrast",
    "copy",
    "crop",
    "erase",
    "flip",
    "histograms",
    "look_up",
    "mosaic",
    "normalize",
    "paste",
    "put",
    "saturation",
    "sharpness",
    "take",
    "tally",
    "warp",
    "warp_masks",
]
