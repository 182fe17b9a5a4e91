"""Huffman tables, and the codes of one block. No table or stream is trusted.

`tables` has a row for each component's DC table, and then one for each component's AC table.
"""

# Numba's integers are all one type.
# mypy: disable-error-code="arg-type, assignment, operator, return-value"

import numpy as np
from numpy import int64, uint64

from augment.kernels.jit import helper
from datamodules.images.storage.indexed_jpeg.bits import highest, peek, put

COMPONENTS, COEFFICIENTS = 3, 64
LONGEST_CODE, DC_CATEGORIES = 16, 12
INVALID = 0x100  # The symbol of bits that are no code.
_SIXTEEN_ZEROS = 0xF0
_QUICK_BITS = 9

# The parts of a row. It begins with `length << 9 | symbol` for each value of the next 9 bits.
_LIMITS = 1 << _QUICK_BITS  # For each length, the 16-bit value at which its codes end.
_OFFSETS = _LIMITS + LONGEST_CODE + 1  # For each length, what turns a code into its place.
_SYMBOLS = _OFFSETS + LONGEST_CODE + 1  # In the order of their codes.
_CODES = _SYMBOLS + 256  # `code << 8 | length` for each DC category.
_ROW = _CODES + DC_CATEGORIES


@helper
def read_tables(header: np.ndarray, places: np.ndarray) -> np.ndarray:
    """The tables whose counts of codes, followed by their symbols, lie at `places`."""
    tables = np.zeros((len(places), _ROW), np.int32)
    for row in range(len(places)):
        table, source = tables[row], header[max(places[row], 0) :]
        code = count = 0
        for length in range(1, min(LONGEST_CODE, len(source)) + 1):
            table[_OFFSETS + length] = _SYMBOLS + count - code
            for _ in range(source[length - 1]):
                if code >> length or count == 256 or LONGEST_CODE + count >= len(source):
                    raise ValueError("A Huffman table is damaged.")
                symbol = table[_SYMBOLS + count] = source[LONGEST_CODE + count]
                if symbol < DC_CATEGORIES:
                    table[_CODES + symbol] = code << 8 | length
                if length <= _QUICK_BITS:
                    spare = _QUICK_BITS - length
                    for window in range(code << spare, (code + 1) << spare):
                        table[uint64(window)] = length << _QUICK_BITS | symbol
                code, count = code + 1, count + 1
            table[_LIMITS + length] = code << (LONGEST_CODE - length)
            code *= 2
    return tables


@helper
def read_symbol(tables: np.ndarray, row: int, word: int) -> tuple[int, int]:
    """The symbol that a word begins with, and the length of its code."""
    quick = int64(tables[uint64(row), uint64(highest(word, _QUICK_BITS))])
    symbol, length = quick & ((1 << _QUICK_BITS) - 1), quick >> _QUICK_BITS
    if not quick:
        length, window = _QUICK_BITS + 1, highest(word, LONGEST_CODE)
        while length < LONGEST_CODE and window >= tables[row, _LIMITS + length]:
            length += 1
        symbol = INVALID
        if window < tables[row, _LIMITS + length]:
            symbol = tables[row, tables[row, _OFFSETS + length] + highest(word, length)]
    return symbol, length


@helper
def read_dc(tables: np.ndarray, component: int, word: int) -> tuple[int, int]:
    """The difference that a word begins with, and the bits that it takes, or 0 if it is invalid."""
    category, length = read_symbol(tables, component, word)
    size = category & 15
    value = highest(word << length, size + 1) >> 1
    is_negative = 2 * value < 1 << size
    return value - is_negative * ((1 << size) - 1), (length + size) * (category < DC_CATEGORIES)


@helper
def write_dc(tables: np.ndarray, component: int, stream: np.ndarray, to: int, value: int) -> int:
    """Appends a difference, and returns the position after it."""
    size = 0
    while abs(value) >> size and size < DC_CATEGORIES - 1:
        size += 1
    code = int64(tables[component, _CODES + size])
    bits = (value - (value < 0)) & ((1 << size) - 1)
    length = max((code & 0xFF) + size, 1)
    put(stream, to, (code >> 8 << size | bits) << (64 - length))
    return to + length


@helper
def coefficients_in(symbol: int) -> int:
    """How far an AC symbol moves through its block. All but one without a value end the block."""
    return (symbol >> 4) + 1 if symbol & 15 or symbol == _SIXTEEN_ZEROS else COEFFICIENTS


@helper
def skip_ac(tables: np.ndarray, component: int, stream: np.ndarray, position: int) -> int:
    """The position after the AC coefficients of a block."""
    done = 1
    while done < COEFFICIENTS:
        symbol, length = read_symbol(tables, COMPONENTS + component, peek(stream, position))
        position += length + (symbol & 15)
        done += coefficients_in(symbol)
    return position
