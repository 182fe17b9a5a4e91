"""The engine in plain torch. It never reads a value back from the device."""

from augment.pixels.portable.blending import blend, normalize, tally
from augment.pixels.portable.blurring import blur
from augment.pixels.portable.coloring import (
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
from augment.pixels.portable.moving import (
    copy,
    crop,
    erase,
    flip,
    mosaic,
    overwrite,
    paste,
    put,
    take,
)
from augment.pixels.portable.warping import warp, warp_masks, warp_with_hard_edges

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
