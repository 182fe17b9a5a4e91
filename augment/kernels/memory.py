"""What kernels need of memory that Numba lacks: a fast `memcpy`, and prefetching."""

from typing import Any

from llvmlite import ir
from numba import extending, types
from numba.core import cgutils

intrinsic: Any = extending.intrinsic  # Its own types count the typing context as an argument.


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


@intrinsic
def prefetch(context: Any, address: Any) -> Any:
    """Asks the processor to start loading an address. Any address is safe."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        byte_pointer, int32 = ir.IntType(8).as_pointer(), ir.IntType(32)
        kind = ir.FunctionType(ir.VoidType(), [byte_pointer, int32, int32, int32])
        function = builder.module.declare_intrinsic("llvm.prefetch", [byte_pointer], kind)
        builder.call(function, [builder.inttoptr(args[0], byte_pointer), *map(int32, (0, 2, 1))])

    return types.void(types.int64), generate


@intrinsic
def keep_alive(typing: Any, *arrays: Any) -> Any:
    """Does nothing. Numba frees an array after its last use, even if its address lives on."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        return None

    return types.void(types.StarArgTuple.from_types(arrays)), generate
