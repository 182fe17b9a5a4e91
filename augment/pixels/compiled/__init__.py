"""The engine for a CPU: Numba kernels that release the GIL and write to recycled memory."""

from augment.pixels.compiled.blending import blend, normalize, tally
from augment.pixels.compiled.blurring import blur
from augment.pixels.compiled.boxes import erase, paste
from augment.pixels.compiled.coloring import (
    brightness,
    color_jitter,
    contrast,
    histograms,
    hue,
    look_up,
    retone,
    saturation,
    sharpness,
)
from augment.pixels.compiled.moving import copy, crop, flip, mosaic, overwrite, put, take
from augment.pixels.compiled.warping import warp, warp_masks, warp_with_hard_edges

__all__ = [
    "blend",
    "blur",
    "brightness",
    "color_jitter",
    "contrast",
    "copy",
    "crop",
    "erase",
    "flip",
    "histograms",
    "hue",
    "look_up",
    "mosaic",
    "normalize",
    "overwrite",
    "paste",
    "put",
    "retone",
    "saturation",
    "sharpness",
    "take",
    "tally",
    "warp",
    "warp_masks",
    "warp_with_hard_edges",
]
