"""The engine in plain torch. It never reads a value back from the device."""

from augment.pixels.portable.blending import blend, normalize
from augment.pixels.portable.moving import paste

__all__ = ["blend", "normalize", "paste"]
