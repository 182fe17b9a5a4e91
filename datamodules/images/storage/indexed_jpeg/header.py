"""Reduces a JPEG's header to what a decoder needs, and finds in it what the kernels need."""

from functools import lru_cache

import numpy as np

from datamodules.images.storage.decoders.jpeg import START_OF_SCAN, segments
from datamodules.images.storage.indexed_jpeg import layout
from datamodules.images.storage.indexed_jpeg.huffman import COMPONENTS, DC_CATEGORIES, LONGEST_CODE

_SEQUENTIAL_FRAMES = (0xC0, 0xC1)
_HUFFMAN, _QUANTISATION, _RESTART_INTERVAL = 0xC4, 0xDB, 0xDD
_COLOUR_HINTS, _HINT_BYTES = {0xE0: b"JFIF\0", 0xEE: b"Adobe"}, 14
_AC = 0x10  # In the number of a Huffman table.
_CATEGORIES = bytes(range(DC_CATEGORIES))


def short_header(data: bytes) -> tuple[np.ndarray, bytes]:
    """The fields of `layout` but for the cells' width, and a header without restart markers.

    Raises:
        ValueError: The file is not of a kind that can be indexed.
    """
    frame, scan, others, tables = b"", b"", [], {}
    frame_marker = restart_mcus = end = 0
    for marker, start, end in segments(data):
        if marker in _SEQUENTIAL_FRAMES:
            frame_marker, frame = marker, data[start:end]
        elif marker == _HUFFMAN:
            tables.update(_split_tables(data[start:end]))
        elif marker == _QUANTISATION:
            others.append(_segment(marker, data[start:end]))
        elif marker == _RESTART_INTERVAL:
            restart_mcus = int.from_bytes(data[start:end][:2])
        elif marker in _COLOUR_HINTS and data.startswith(_COLOUR_HINTS[marker], start):
            others.append(_segment(marker, data[start:end][:_HINT_BYTES]))
        elif marker == START_OF_SCAN:
            scan = data[start:end]
    names, choices = frame[6::3], scan[2:-3:2]
    if len(frame) not in (9, 15) or len(scan) != 4 + 2 * len(names) or scan[1:-3:2] != names:
        raise ValueError("The JPEG is not sequential, or its first scan lacks a component.")
    sampling = frame[7::3] if len(names) > 1 else b"\x11"  # One component has no other to match.
    blocks = [(both >> 4) * (both & 15) for both in sampling]
    height, width = int.from_bytes(frame[1:3]), int.from_bytes(frame[3:5])
    if not (height and width and min(blocks) and sum(blocks) <= layout.MOST_BLOCKS):
        raise ValueError("The frame is damaged.")

    header = b"".join((b"\xff\xd8", _segment(frame_marker, frame), *others))
    choices = choices.ljust(COMPONENTS, choices[:1])
    numbers = [both >> 4 for both in choices] + [_AC | both & 15 for both in choices]
    places = {}
    for number in dict.fromkeys(numbers):
        if number not in tables:
            raise ValueError("A Huffman table is missing.")
        table = tables[number] if number & _AC else _with_all_categories(tables[number])
        header += _segment(_HUFFMAN, bytes([number]) + table)
        places[number] = len(header) - len(table)
    header += _segment(START_OF_SCAN, scan)

    mcu = 8 * max(both & 15 for both in sampling), 8 * (max(sampling) >> 4)
    blocks += [0] * (COMPONENTS - len(blocks))
    sizes = height, width, *mcu, 0, restart_mcus, len(header), min(end, len(data))
    return np.array([*sizes, *blocks, *map(places.get, numbers), 0], np.int32), header


def _segment(marker: int, content: bytes) -> bytes:
    return bytes((0xFF, marker)) + (len(content) + 2).to_bytes(2) + content


def _split_tables(content: bytes) -> dict[int, bytes]:
    """A table is a count of codes for each length, and then their symbols."""
    tables, start = {}, 1
    while start + LONGEST_CODE <= len(content):
        end = start + LONGEST_CODE + sum(content[start : start + LONGEST_CODE])
        tables[content[start - 1]], start = content[start:end], end + 1
    return tables


@lru_cache(maxsize=64)
def _with_all_categories(table: bytes) -> bytes:
    """A crop's first blocks need differences that an optimised DC table may have no code for.

    They are appended with the longest codes, which moves no other code.
    """
    missing = _CATEGORIES.translate(None, table[LONGEST_CODE:])
    counts = [*table[: LONGEST_CODE - 1], table[LONGEST_CODE - 1] + len(missing)]
    if sum(count << shift for shift, count in enumerate(counts[::-1])) >= 1 << LONGEST_CODE:
        raise ValueError("A DC table has no room for more codes.")
    return bytes(counts) + table[LONGEST_CODE:] + missing
