"""How an epoch's positions are cut into batches and dealt to ranks."""

import numpy as np


class Layout:
    """Consecutive runs of positions go to rank 0, rank 1 and so on, step after step.

    The last steps are evened out, so that every rank has a batch of at least `least` in each.
    Nine positions in batches of 4, on two ranks, with `least=2`:

        step 0:  rank 0 has 0 1 2   rank 1 has 3 4
        step 1:  rank 0 has 5 6     rank 1 has 7 8

    Where that cannot work, `padding` further positions follow the last real one.
    """

    def __init__(self, count: int, batch_size: int, world_size: int, least: int) -> None:
        self.count, self.batch_size, self.world_size = count, batch_size, world_size
        self.steps = -(-count // (batch_size * world_size))
        batches = self.steps * world_size
        self.padding = max(0, least * batches - count)
        shortfall = batches * batch_size - count - self.padding
        slack_per_step = max(batch_size - least, 1) * world_size
        self._evened_batches = max(1, -(-shortfall // slack_per_step)) * world_size
        self._full_batches = batches - self._evened_batches
        evened_rows = count + self.padding - self._full_batches * batch_size
        self._evened_size, self._one_larger = divmod(evened_rows, self._evened_batches)

    def starts(self, batches: np.ndarray) -> np.ndarray:
        """The first position of each batch. A batch's number is `step * world_size + rank`."""
        evened = np.maximum(batches - self._full_batches, 0)
        full = (batches - evened) * self.batch_size
        return full + evened * self._evened_size + np.minimum(evened, self._one_larger)
