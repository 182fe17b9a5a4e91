"""The engine in plain torch. It never reads a value back from the device."""

from augment.pixels.portable.blending import blend, normalize, tally
from augment.pixels.portable.coloring import (
    brightness,
    contrast,
    histograms,
    look_up,
    saturation,
    sharpness,
)
from augment.pixels.portable.moving import copy, crop, erase, flip, mosaic, paste, put, take
from augment.pixels.portable.warping import warp, warp_masks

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
