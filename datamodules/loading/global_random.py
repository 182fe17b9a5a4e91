"""The global generators of Python, NumPy and torch, which users' own code draws from."""

import ctypes
import random
import struct
from typing import Any

import numpy as np
import torch
from torch.utils.data import get_worker_info

# How NumPy's MT19937 keeps its state: 624 words, and the place of the next one.
_TWISTER = struct.Struct("624Ii")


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


class seeded:
    """A context in which they are seeded. It puts them back as they were.

    A loader without workers enters it for every batch, so it is written for speed.
    """

    def __init__(self, seed: int) -> None:
        self._seed = seed
        self._states: tuple[Any, Any, Any] | None = None

    def __enter__(self) -> None:
        seed, torch_generator = self._seed, torch.default_generator
        if not get_worker_info():  # A worker seeds them for every batch, and keeps nothing.
            self._states = random.getstate(), _take_numpy_state(), torch_generator.get_state()
        random.seed(seed)
        # Python and NumPy share an algorithm, so with one seed they would draw the same numbers.
        np.random.seed(np.array([seed >> 32, seed & 0xFFFFFFFF, 1]))
        torch_generator.manual_seed(seed)

    def __exit__(self, *_: Any) -> None:
        if self._states:
            python_state, numpy_state, torch_state = self._states
            random.setstate(python_state)
            np.random.set_state(numpy_state)
            torch.default_generator.set_state(torch_state)


def _take_numpy_state() -> Any:
    """What `np.random.get_state` gives, in a form that is several times as fast to get and set.

    It may draw from the generator, which is about to be seeded.
    """
    bits = np.random.get_bit_generator()  # type: ignore[attr-defined]
    if type(bits) is not np.random.MT19937:
        return np.random.get_state(legacy=False)
    address = bits.ctypes.state_address
    before = ctypes.string_at(address, _TWISTER.size)
    # Normal numbers are made in pairs. If one was left over, drawing it changes no word.
    normal = np.random.standard_normal()
    was_left_over = ctypes.string_at(address, _TWISTER.size) == before
    words = _TWISTER.unpack(before)
    return "MT19937", words[:-1], words[-1], was_left_over, normal if was_left_over else 0.0


def have_drawn(seed: int) -> bool:
    """Within `seeded(seed)`, whether any of them has been used."""
    following = draw_from_each()
    with seeded(seed):
        return draw_from_each() != following


def draw_from_each() -> tuple[float, float, float]:
    return random.random(), np.random.random(), torch.rand(()).item()
