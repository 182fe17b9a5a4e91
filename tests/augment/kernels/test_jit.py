"""Kernels are compiled once, and work where they cannot be kept."""

import importlib
import sys

import numba
import numpy as np

from augment.kernels.jit import _announce_compiling, kernel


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


def test_a_terminal_is_told_once_that_kernels_are_compiled(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    for expected in (1, 0):  # The second time, they are loaded from disk.
        _announce_compiling.cache_clear()
        for dtype in (np.int64, np.uint8):
            kernel(doubled)(np.zeros(1, dtype))
        assert capsys.readouterr().err.count("Compiling") == expected


def test_a_kernel_that_has_no_place_for_a_cache_still_runs():
    assert kernel(eval("lambda value: value + 1"))(1) == 2


def test_a_kernel_follows_a_helper_and_a_constant_in_other_files(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    (tmp_path / "the_kernel.py").write_text(
        "from augment.kernels.jit import kernel\n"
        "from the_helper import changed\n"
        "run = kernel(lambda value: changed(value))\n"
    )

    def result(operator, constant):
        (tmp_path / "the_constant.py").write_text(f"STEP = {constant}")
        (tmp_path / "the_helper.py").write_text(
            "from augment.kernels.jit import helper\n"
            "from the_constant import STEP\n"
            f"changed = helper(lambda value: value {operator} STEP)\n"
        )
        importlib.invalidate_caches()
        run = importlib.import_module("the_kernel").run
        outcome = run(10), len(run.stats.cache_hits)
        for name in ("the_kernel", "the_helper", "the_constant"):
            del sys.modules[name]
        return outcome

    results = [result("+", 1), result("+", 1), result("-", 1), result("-", 2)]
    assert results == [(11, 0), (11, 1), (9, 0), (8, 0)]
