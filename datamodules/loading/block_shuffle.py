"""An order that keeps neighbouring rows together."""

import numpy as np

from datamodules.loading.hashing import Permutation, derive_key, hash_numbers
from datamodules.loading.order import Order, RowsAt
from datamodules.loading.rows import Rows

BLOCKS_MIXED = 64


class BlockShuffle(Order):
    """Shuffles blocks of neighbouring rows, and then the rows within each 64 blocks."""

    def __init__(self, rows: Rows, block_rows: int) -> None:
        self.rows, self.block_rows = rows, block_rows

    def __len__(self) -> int:
        return len(self.rows)

    def as_stored(self, key: int) -> RowsAt:
        return self.rows.take

    def for_epoch(self, key: int) -> RowsAt:
        count, size = len(self.rows), self.block_rows
        pool = min(size * BLOCKS_MIXED, count)
        blocks = Permutation(derive_key(key, "blocks"), -(-count // size))
        shuffled = shuffled_blocks(blocks, count, size)
        mix_full, mix_last = Permutation(key, pool), Permutation(key, count % pool)

        def rows_at(positions: np.ndarray) -> np.ndarray:
            pools, places = np.divmod(positions, pool)
            full = pools < count // pool
            turns = (hash_numbers(key, pools[full]) % np.uint64(pool)).astype(np.int64)
            places[full] = mix_full((places[full] + turns) % pool)
            places[~full] = mix_last(places[~full])
            return self.rows.take(shuffled(pools * pool + places))

        return rows_at


def shuffled_blocks(blocks: RowsAt, count: int, size: int) -> RowsAt:
    """A shuffle of `range(count)` that keeps each block of `size` numbers together."""
    last = (count - 1) // size
    # The last block is short, so those that follow it in the shuffle move up.
    order = Rows(last + 1).chunks()
    short = next(int(at[0]) for c in order if len(at := c[blocks(c) == last]))
    lacking = -count % size

    def numbers_at(places: np.ndarray) -> np.ndarray:
        places = places + lacking * (places >= (short + 1) * size - lacking)
        return blocks(places // size) * size + places % size

    return numbers_at
