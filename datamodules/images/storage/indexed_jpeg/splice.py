"""Cuts the small JPEG that covers a box out of an indexed one. Neither is trusted."""

# Numba calls an intrinsic without its first argument, and its integers are all one type.
# mypy: disable-error-code="call-arg, arg-type, assignment"

import numpy as np
from numba import carray

from augment.kernels.jit import helper, kernel
from augment.kernels.memory import copy_run
from datamodules.images.crops.resample import pointer
from datamodules.images.storage.indexed_jpeg import bits, huffman, layout
from datamodules.images.storage.indexed_jpeg.huffman import COMPONENTS

_END_OF_IMAGE = 0xD9
_LONGEST_SIDE = 0xFFFF
_GROWTH_BYTES = 4 * COMPONENTS  # Coding an MCU's differences again adds less than this.
# With so much to spare, libjpeg-turbo keeps to its fast Huffman decoder up to the last block.
_TRAILING_BYTES = 512 * layout.MOST_BLOCKS


@kernel
def splice(images: np.ndarray, boxes: np.ndarray, out: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Makes for each image a JPEG that covers its box.

    Args:
        images: Rows of the index's address and size, and the file's address and size.
        boxes: Rows of top, left, height and width, in pixels at full size.
        out: Receives the JPEGs end to end. If it is too small, a new array does.

    Returns:
        That array, and for each JPEG a row of the box that it covers and of where it starts.

    Raises:
        ValueError: An index does not fit its file, or a box is outside its image.
    """
    parts, end = np.empty((len(boxes), 5), np.int64), 0
    for at in range(len(boxes)):
        index = carray(pointer(images[at, 0]), images[at, 1])
        data = carray(pointer(images[at, 2]), images[at, 3])
        fields, entries, header = _open(index)
        rows, cells = _cover(fields, boxes[at], parts[at])
        stream = _cut(fields, entries, header, data[fields[layout.SCAN_START] :], rows, cells)
        needed = end + len(header) + 2 * len(stream) + _TRAILING_BYTES
        if needed > len(out):
            smaller, out = out, np.empty(2 * needed, np.uint8)
            copy_run(out, 0, smaller, 0, end)
        parts[at, 4] = end
        copy_run(out, end, header, 0, len(header))
        for side in range(2):
            size_at, size = end + layout.SIZE_AT + 2 * side, parts[at, 2 + side]
            out[size_at], out[size_at + 1] = size >> 8, size & 0xFF
        end = bits.stuff(out, end + len(header), stream) + 2
        out[end - 2], out[end - 1] = 0xFF, _END_OF_IMAGE
    return out, parts


@helper
def _open(index: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The fields, the entries and the header."""
    start = 4 * layout.FIELDS
    if len(index) < start:
        raise ValueError("The index is too short.")
    fields = index[:start].view(np.int32)
    is_sound = fields[layout.HEADER_BYTES] >= layout.SIZE_AT + 4
    for at in range(layout.FIELDS):
        is_sound &= fields[at] >= 0
        is_sound &= at > layout.CELL_MCUS or 0 < fields[at] <= _LONGEST_SIDE
    blocks = fields[layout.BLOCKS] + fields[layout.BLOCKS + 1] + fields[layout.BLOCKS + 2]
    if not is_sound or not 0 < blocks <= layout.MOST_BLOCKS:
        raise ValueError("The index is damaged.")
    rows, _, cells = layout.grid(fields)
    end = start + 8 * (rows * cells + 1)
    if len(index) < end + fields[layout.HEADER_BYTES]:
        raise ValueError("The index is too short.")
    return fields, index[start:end].view(np.int64), index[end : end + fields[layout.HEADER_BYTES]]


@helper
def _cover(
    fields: np.ndarray, box: np.ndarray, covered: np.ndarray
) -> tuple[tuple[int, int], tuple[int, int]]:
    """Fills in `covered`, and returns the first and the end of its rows and of its cells."""
    steps = fields[layout.MCU_HEIGHT] * 1, fields[layout.MCU_WIDTH] * fields[layout.CELL_MCUS]
    spans = np.empty((2, 2), np.int64)
    for axis in range(2):
        start, end, step = box[axis], box[axis] + box[axis + 2], steps[axis]
        side = fields[layout.HEIGHT + axis]
        if not 0 <= start < end <= side:
            raise ValueError("The box is not inside the image.")
        # Subsampled colour is smoothed with the next pixel's, unless the picture is very narrow.
        margin = 1 if fields[layout.MCU_HEIGHT + axis] > 8 else 0
        first = max(min(start - margin, side - 8), 0) // step
        last = min(end - 1 + margin, side - 1) // step
        spans[axis, 0], spans[axis, 1] = first, last + 1
        covered[axis], covered[axis + 2] = first * step, min((last + 1) * step, side) - first * step
    return (spans[0, 0], spans[0, 1]), (spans[1, 0], spans[1, 1])


@helper
def _cut(
    fields: np.ndarray,
    entries: np.ndarray,
    header: np.ndarray,
    scan: np.ndarray,
    rows: tuple[int, int],
    cells: tuple[int, int],
) -> np.ndarray:
    """The stream of these cells of these rows, without restart markers."""
    _, across, cells_across = layout.grid(fields)
    last = entries[(rows[1] - 1) * cells_across + cells[1]] >> layout.POSITION_SHIFT
    stream, size, _ = bits.unstuff(scan, max(last + 7 >> 3, 0))
    tables = huffman.read_tables(header, fields[layout.TABLES :][: 2 * COMPONENTS])
    interval = fields[layout.RESTART_MCUS]
    restarts = min((rows[1] - rows[0]) * across // interval, size) if interval else 0
    room = size + _GROWTH_BYTES * (2 * (rows[1] - rows[0]) + restarts)
    out, to = np.empty(room + bits.SLACK_BYTES, np.uint8), 0
    # Each component's last DC value, as the file has it and as a decoder of `out` has it.
    dc, written = np.empty(COMPONENTS, np.int64), np.zeros(COMPONENTS, np.int64)
    for row in range(rows[0], rows[1]):
        before = entries[row * cells_across + cells[0]]
        after = entries[row * cells_across + cells[1]]
        position, end = before >> layout.POSITION_SHIFT, after >> layout.POSITION_SHIFT
        for component in range(COMPONENTS):
            dc[component] = layout.dc_in(before, component)
        first_mcu = row * across + cells[0] * fields[layout.CELL_MCUS]
        last_mcu = row * across + min(cells[1] * fields[layout.CELL_MCUS], across) - 1
        # Differences change in the first MCU, and after restart markers. The rest is copied.
        last_changed = max(first_mcu, last_mcu - last_mcu % interval) if interval else first_mcu
        for mcu in range(first_mcu, last_changed + 1):
            if not 0 <= position <= 8 * size or to > 8 * room:
                raise ValueError("The index does not fit the scan.")
            if interval and mcu and mcu % interval == 0:
                position = layout.after_restart(position)
                dc[:] = 0
            for component in range(COMPONENTS):
                for _ in range(fields[layout.BLOCKS + component]):
                    word = bits.peek(stream, position)
                    difference, taken = huffman.read_dc(tables, component, word)
                    dc[component] += difference
                    difference = dc[component] - written[component]
                    to = huffman.write_dc(tables, component, out, to, difference)
                    written[component], start = dc[component], position + taken
                    position = huffman.skip_ac(tables, component, stream, start)
                    to = bits.copy_bits(out, to, stream, start, position)
        if not position <= end <= 8 * size or to + end - position > 8 * room:
            raise ValueError("The index does not fit the scan.")
        to = bits.copy_bits(out, to, stream, position, end)
        for component in range(COMPONENTS):
            written[component] = layout.dc_in(after, component)
    bits.put(out, to, -1)  # The last byte is filled with ones.
    return out[: to + 7 >> 3]
