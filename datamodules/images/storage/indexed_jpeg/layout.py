"""The stored form of an index: int32 fields, an int64 entry for each cell, and a short header.

The entries run row by row, and one more marks the end. Each tells of the moment before its cell,
and before any restart marker there: the position above, and each component's DC value below.
"""

import numpy as np

from augment.kernels.jit import helper
from datamodules.images.storage.indexed_jpeg.huffman import COMPONENTS

HEIGHT, WIDTH, MCU_HEIGHT, MCU_WIDTH, CELL_MCUS, RESTART_MCUS, HEADER_BYTES, SCAN_START = range(8)
BLOCKS = 8  # For each component, its blocks in an MCU.
TABLES = BLOCKS + COMPONENTS  # Where in the header each Huffman table lies.
FIELDS = TABLES + 2 * COMPONENTS + 1  # The spare one keeps the entries aligned.

SIZE_AT = 7  # Of the height and the width in the header, which begins with its frame.
MOST_BLOCKS = 10
DC_BITS = 11
LOWEST_DC = -(1 << DC_BITS - 1)
POSITION_SHIFT = COMPONENTS * DC_BITS
MOST_SCAN_BYTES = (1 << 63 - POSITION_SHIFT - 3) - 1


@helper
def grid(fields: np.ndarray) -> tuple[int, int, int]:
    """The rows of MCUs, and the MCUs and the cells in each."""
    across = -(-fields[WIDTH] // fields[MCU_WIDTH])
    return -(-fields[HEIGHT] // fields[MCU_HEIGHT]), across, -(-across // fields[CELL_MCUS])


@helper
def dc_in(entry: int, component: int) -> int:
    return (entry >> component * DC_BITS & (1 << DC_BITS) - 1) + LOWEST_DC


@helper
def after_restart(position: int) -> int:
    """A restart marker takes the next two whole bytes."""
    return (position + 7 & -8) + 16
