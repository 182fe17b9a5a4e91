"""Makes the index of a JPEG, in one pass over its scan."""

# Numba's integers are all one type.
# mypy: disable-error-code="arg-type, assignment, call-overload"

import numpy as np
from numpy import int64, uint64

from augment.kernels.jit import helper, kernel
from datamodules.images.storage.indexed_jpeg import bits, huffman, layout
from datamodules.images.storage.indexed_jpeg.bits import highest, peek
from datamodules.images.storage.indexed_jpeg.header import short_header
from datamodules.images.storage.indexed_jpeg.huffman import COEFFICIENTS, COMPONENTS

CELL_WIDTH = 16
_WINDOW_BITS = 11
# A jump passes all the AC symbols whose codes lie in a window of bits. Its three bytes hold the
# bits that they take, the coefficients in all of them, and the coefficients in all but the last.
_MOVED, _BEFORE_LAST = 8, 16
_NO_JUMP = COEFFICIENTS << _BEFORE_LAST


def index_of(data: bytes, reduction: int = 1, with_scan: bool = False) -> np.ndarray | None:
    """The index of a JPEG that decodes without complaint, or None if it cannot have one.

    Args:
        data: The file. Only a sequential JPEG in grey or three colours, with one scan, will do.
        reduction: By how much crops will be reduced as they are decoded, which widens the cells.
        with_scan: Append the scan, so that the result stands in for the file too.
    """
    try:
        fields, header = short_header(data)
        fields[layout.CELL_MCUS] = -(-CELL_WIDTH * reduction // fields[layout.MCU_WIDTH])
        scan = np.frombuffer(data, np.uint8)[fields[layout.SCAN_START] :]
        entries, scan_bytes = _scan(fields, np.frombuffer(header, np.uint8), scan)
    except ValueError:
        return None
    if with_scan:
        fields[layout.SCAN_START] = fields.nbytes + entries.nbytes + len(header)
    kept = scan[: scan_bytes if with_scan else 0]
    return np.frombuffer(b"".join((fields.data, entries.data, header, kept.data)), np.uint8)


@helper
def _fill_jumps(tables: np.ndarray, row: int, jumps: np.ndarray) -> None:
    """Those for windows of each width lie from `1 << width` on, and build on narrower ones."""
    jumps[1] = _NO_JUMP
    for width in range(1, _WINDOW_BITS + 1):
        window = 0
        while window < 1 << width:
            symbol, length = huffman.read_symbol(tables, row, window << 64 - width)
            at = (1 << width) + window
            if length > width or symbol == huffman.INVALID:  # All later codes are as long.
                jumps[at : 2 << width] = _NO_JUMP
                break
            taken, moved = length + (symbol & 15), huffman.coefficients_in(symbol)
            alone, count = taken | moved << _MOVED, 1 << width - length
            rest = 1 << max(width - taken, 0) if moved < COEFFICIENTS else 1
            for offset in range(count):
                further = jumps[uint64(rest + (offset & rest - 1))]
                joined = further + alone + (moved << _BEFORE_LAST)
                jumps[uint64(at + offset)] = joined if joined < _NO_JUMP else alone
            window += count


@kernel
def _scan(fields: np.ndarray, header: np.ndarray, scan: np.ndarray) -> tuple[np.ndarray, int]:
    """The entries, and how many bytes of `scan` belong to it."""
    stream, size, scan_bytes = bits.unstuff(scan, layout.MOST_SCAN_BYTES)
    rows, across, cells = layout.grid(fields)
    if rows * across > 4 * size:  # A block takes two bits at least.
        raise ValueError("The scan is too short.")
    places = fields[layout.TABLES :][: 2 * COMPONENTS]
    tables = huffman.read_tables(header, places)
    jumps = np.empty((COMPONENTS, 2 << _WINDOW_BITS), np.int32)
    jump_rows = np.arange(COMPONENTS)
    for component in range(COMPONENTS):
        if component and places[COMPONENTS + component] == places[COMPONENTS + component - 1]:
            jump_rows[component] = jump_rows[component - 1]
        else:
            _fill_jumps(tables, COMPONENTS + component, jumps[component])

    entries, dc = np.empty(rows * cells + 1, np.int64), np.zeros(COMPONENTS, np.int64)
    position = count = column = next_cell = 0
    next_restart = fields[layout.RESTART_MCUS] or -1
    is_sound = True
    for mcu in range(rows * across + 1):
        if not is_sound or position > 8 * size:
            raise ValueError("The scan is damaged.")
        if column == across:
            column = next_cell = 0
        if column == next_cell:
            entry = position << layout.POSITION_SHIFT
            for component in range(COMPONENTS):
                entry |= dc[component] - layout.LOWEST_DC << component * layout.DC_BITS
            entries[count] = entry
            count, next_cell = count + 1, next_cell + fields[layout.CELL_MCUS]
        column += 1
        if mcu == rows * across:
            break
        if mcu == next_restart:
            position, next_restart = (
                layout.after_restart(position),
                mcu + fields[layout.RESTART_MCUS],
            )
            is_sound = highest(peek(stream, position - 16), 13) << 3 == 0xFF00 | bits.FIRST_RESTART
            dc[:] = 0
        for component in range(COMPONENTS):
            own = uint64(jump_rows[component])
            for _ in range(fields[layout.BLOCKS + component]):
                word = peek(stream, position)
                difference, taken = huffman.read_dc(tables, component, word)
                dc[component] += difference
                is_sound &= (taken > 0) & (dc[component] - layout.LOWEST_DC >> layout.DC_BITS == 0)
                word, position, done = word << taken, position + taken, 1
                while done < COEFFICIENTS:
                    window = (1 << _WINDOW_BITS) + highest(word, _WINDOW_BITS)
                    jump = int64(jumps[own, uint64(window)])
                    word = peek(stream, position)  # It loads while the jump does.
                    if done + (jump >> _BEFORE_LAST) >= COEFFICIENTS:
                        # The code is long, or the block is full before the jump's last symbol.
                        symbol, length = huffman.read_symbol(tables, COMPONENTS + component, word)
                        is_sound &= symbol != huffman.INVALID
                        jump = length + (symbol & 15) | huffman.coefficients_in(symbol) << _MOVED
                    word <<= jump & 63
                    position += jump & 63
                    done += jump >> _MOVED & 0xFF
    return entries, scan_bytes
