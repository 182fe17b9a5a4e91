from augment.kernels.jit import helper, kernel  # noqa: F401
