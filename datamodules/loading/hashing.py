"""Randomness as a function of position, the same on every machine and NumPy version."""

import math
from collections.abc import Iterable

import numpy as np
import xxhash

_LARGEST_LISTED_PERMUTATION = 4096
_FEISTEL_ROUNDS = 4


def derive_key(*parts: int | str) -> int:
    """A 64-bit key. Unlike `seed + epoch`, different parts do not collide."""
    return xxhash.xxh3_64_intdigest("/".join(map(str, parts)).encode())


def hash_numbers(key: int, numbers: np.ndarray) -> np.ndarray:
    """A well-mixed uint64 for each number (SplitMix64). Distinct numbers never collide."""
    mixed = numbers.astype(np.uint64)
    mixed *= np.uint64(0x9E3779B97F4A7C15)
    mixed += np.uint64(key)
    mixed ^= mixed >> np.uint64(30)
    mixed *= np.uint64(0xBF58476D1CE4E5B9)
    mixed ^= mixed >> np.uint64(27)
    mixed *= np.uint64(0x94D049BB133111EB)
    mixed ^= mixed >> np.uint64(31)
    return mixed


def hash_name(name: str) -> int:
    return xxhash.xxh3_64_intdigest(name.encode(errors="surrogatepass"))


def hash_names(names: Iterable[str]) -> np.ndarray:
    """A uint64 for each name."""
    return np.fromiter(map(hash_name, names), np.uint64)


class Permutation:
    """A shuffle of `range(count)` that can be read anywhere, in memory of about its square root.

    A number is a cell of a nearly square grid. Each round shifts every line of the grid by its own
    random amount and swaps the axes (a Feistel network). The few results that fall past `count`
    go through again.
    """

    def __init__(self, key: int, count: int) -> None:
        self.count = count
        self._listed = None
        if count <= _LARGEST_LISTED_PERMUTATION:  # Few rounds mix a tiny grid badly.
            self._listed = np.argsort(hash_numbers(key, np.arange(count)))
            return
        self._side = math.isqrt(count - 1) + 1
        shifts = hash_numbers(key, np.arange(_FEISTEL_ROUNDS * self._side)) % np.uint64(self._side)
        self._shifts = shifts.astype(np.uint32).reshape(_FEISTEL_ROUNDS, -1)

    def __call__(self, positions: np.ndarray) -> np.ndarray:
        if self._listed is not None:
            return self._listed[positions]
        shuffled = self._scramble(positions)
        outside = np.flatnonzero(shuffled >= self.count)
        while len(outside):
            shuffled[outside] = self._scramble(shuffled[outside])
            outside = outside[shuffled[outside] >= self.count]
        return shuffled

    def _scramble(self, numbers: np.ndarray) -> np.ndarray:
        side = np.uint32(self._side)
        lines = numbers // self._side
        left, right = lines.astype(np.uint32), (numbers - lines * self._side).astype(np.uint32)
        for shifts in self._shifts:
            left += shifts.take(right)
            # Subtracting wraps around unless it was due, so this is a modulo without division.
            left, right = right, np.minimum(left, left - side)
        return left.astype(np.int64) * self._side + right
