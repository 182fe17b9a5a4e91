"""The engine for a CPU: Numba kernels that release the GIL and write to recycled memory."""

from augment.pixels.compiled.blending import blend, normalize
from augment.pixels.compiled.moving import paste

__all__ = ["blend", "normalize", "paste"]
