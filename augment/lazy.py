from augment.kernels.lazy import lazy_kernel  # noqa: F401
