"""The global generators of Python, NumPy and torch, which users' own code draws from."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch.utils.data import get_worker_info


def capture(device: torch.device | None = None) -> dict[str, Any]:
    """Their states, in types that load with `weights_only=True`."""
    _, words, *rest = np.random.get_state()
    states = {
        "python": random.getstate(),
        "numpy": (torch.from_numpy(np.asarray(words, np.int64)), *rest),
        "torch": torch.get_rng_state(),
    }
    if device is not None and device.type != "cpu":
        states[device.type] = torch.get_device_module(device).get_rng_state(device)
    return states


def restore(states: dict[str, Any], device: torch.device | None = None) -> None:
    words, *rest = states["numpy"]
    random.setstate(states["python"])
    numpy_state: Any = ("MT19937", words.cpu().numpy().astype(np.uint32), *rest)
    np.random.set_state(numpy_state)
    torch.set_rng_state(states["torch"].cpu())
    if device is not None and device.type in states:
        torch.get_device_module(device).set_rng_state(states[device.type].cpu(), device)


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed them for a while, and then put them back as they were."""
    # A worker seeds them for every batch, so there is nothing to put back.
    states = None if get_worker_info() else capture()
    random.seed(seed)
    # Python and NumPy share an algorithm, so with one seed they would draw the same numbers.
    np.random.seed([seed >> 32, seed & 0xFFFFFFFF, 1])
    torch.default_generator.manual_seed(seed)
    try:
        yield
    finally:
        if states:
            restore(states)


def draw_from_each() -> tuple[float, float, float]:
    return random.random(), np.random.random(), torch.rand(()).item()
