from augment.kernels.transfer import channel_values, upload  # noqa: F401
