"""`memcpy` for kernels: Numba's own slice assignment is many times slower on short rows."""

from __future__ import annotations

from typing import Any

from numba import types
from numba.core import cgutils
from numba.extending import intrinsic


def _copy_run(typing: Any, target: Any, to: Any, source: Any, start: Any, count: Any) -> Any:
    """Copy `count` values between contiguous arrays of one dtype, at flat offsets, unchecked."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        def address(place: int) -> Any:
            array = context.make_array(signature.args[place])(context, builder, arguments[place])
            return builder.gep(array.data, [arguments[place + 1]])

        size = target.dtype.bitwidth // 8
        cgutils.raw_memcpy(builder, address(0), address(2), arguments[4], size)

    return types.void(target, types.intp, source, types.intp, types.intp), generate


copy_run: Any = intrinsic(_copy_run)
