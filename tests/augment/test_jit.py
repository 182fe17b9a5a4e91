"""Kernels are compiled once, and work where they cannot be kept."""

import numba
import numpy as np

from augment.jit import kernel


def doubled(values):
    out = np.empty(len(values), values.dtype)
    for i in range(len(values)):
        out[i] = 2 * values[i]
    return out


def test_a_kernel_is_loaded_from_disk_the_second_time(tmp_path, monkeypatch):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    first, second = kernel(doubled), kernel(doubled)
    assert first(np.arange(3)).tolist() == second(np.arange(3)).tolist() == [0, 2, 4]
    assert (len(first.stats.cache_hits), len(second.stats.cache_hits)) == (0, 1)


def test_a_kernel_that_has_no_place_for_a_cache_still_runs():
    assert kernel(eval("lambda value: value + 1"))(1) == 2
