"""Packs sequences into rows of a fixed capacity, best fit, longest first."""

from bisect import bisect_left, insort

import numpy as np


def best_fit(lengths: np.ndarray, capacity: int) -> np.ndarray:
    """The row of each sequence. No length may be 0 or above `capacity`.

    Sequences of one length are placed together, and rows with the same room are filled together,
    so the Python work grows with the capacity and not with the number of sequences.

        lengths [5, 2, 3, 4, 1], capacity 6  ->  rows [0, 1, 2, 1, 0]
    """
    order = np.argsort(-lengths.astype(np.int64), kind="stable")
    rows = np.empty(len(lengths), np.int64)
    shelf = _Shelf()
    num_rows = 0
    for waiting in np.split(order, np.flatnonzero(np.diff(lengths[order])) + 1):
        while len(waiting):
            length = int(lengths[waiting[0]])
            room = shelf.least_room(length)
            per_row = min((room or capacity) // length, len(waiting))
            wanted = len(waiting) // per_row
            if room:
                chosen = shelf.take(room, wanted)
            else:
                chosen = np.arange(num_rows, num_rows + wanted)
                num_rows += wanted
            placed = len(chosen) * per_row
            rows[waiting[:placed]] = np.repeat(chosen, per_row)
            waiting = waiting[placed:]
            shelf.put((room or capacity) - per_row * length, chosen)
    return rows


class _Shelf:
    """The rows that are not full, by the room left in them."""

    def __init__(self) -> None:
        self._rooms: list[int] = []
        self._groups: dict[int, list[np.ndarray]] = {}

    def least_room(self, needed: int) -> int | None:
        at = bisect_left(self._rooms, needed)
        return self._rooms[at] if at < len(self._rooms) else None

    def put(self, room: int, rows: np.ndarray) -> None:
        if room and len(rows):
            if room not in self._groups:
                insort(self._rooms, room)
            self._groups.setdefault(room, []).append(rows)

    def take(self, room: int, at_most: int) -> np.ndarray:
        rows = self._groups[room].pop()
        if not self._groups[room]:
            del self._groups[room], self._rooms[bisect_left(self._rooms, room)]
        self.put(room, rows[at_most:])
        return rows[:at_most]
