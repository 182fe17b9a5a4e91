from augment.kernels.buffers import empty  # noqa: F401
