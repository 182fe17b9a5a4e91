from augment.kernels.memory import copy_run, prefetch  # noqa: F401
