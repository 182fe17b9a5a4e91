"""Whether two sketches show one picture: lay one over the other, then compare their detail.

A warp is (scale across, shift across, scale down, shift down) on coordinates from -1 to 1. It
undoes a crop, and is found by Lucas-Kanade steps, first on half-size copies.
"""

import numpy as np
from numpy import float32, uint64

from augment.kernels.jit import helper
from datamodules.images.quality.layout import BLUE_AT, BOX_AT, COLOUR_SIDE, FILLED_AT, RED_AT, SIDE
from datamodules.images.quality.sketches import colour_spread

Box = tuple[int, int, int, int]  # Top, bottom, left and right.

LARGEST_CROP = 0.2  # How far an edge may move, as a share of the side.
LARGEST_GAIN = 2.2
LEAST_CORRELATIONS = (0.3, 0.45, 0.6, 0.7, 0.75, 0.8, 0.8, 0.8, 0.8, 0.8)  # Before each step.
SETTLED = 0.005  # A shorter step ends the search for the warp.
FAINT_SLOPES = 32  # The squared slopes, in levels, at which a pixel's detail counts half.
AMPLE_DETAIL = 390  # In pixels of a sketch.
PAPER_LEVEL, PAPER_COLOUR = 150, 6  # Half of a sheet is so bright, and its colour varies less.
FAINT_MARKS, FEWEST_MARKS = 8, 4  # As `FAINT_SLOPES` and `AMPLE_DETAIL`, for marks on paper.
LEAST_SHARED_MARKS = 0.6


@helper
def similarity(one: np.ndarray, other: np.ndarray) -> float:
    """1 for the same picture, about 0.9 for an edited copy, and 0 for another picture."""
    warp = np.zeros(4)
    warp[0] = warp[2] = 1
    for pool in range(2, 0, -1):
        a, b = _plane(one, SIDE // pool, pool), _plane(other, SIDE // pool, pool)
        for least in LEAST_CORRELATIONS:
            laid, box = _laid_over(b, warp)
            gain, offset, correlation = _match_tone(a, laid, box)
            if not correlation > least:
                return 0.0
            if _improve(warp, a, laid, box, gain, offset) < SETTLED * pool:
                break
    crop = max(abs(warp[0] - 1) + abs(warp[1]), abs(warp[2] - 1) + abs(warp[3])) / 2
    for at in range(BOX_AT, FILLED_AT):
        crop = max(crop, abs(np.int64(one[at]) - np.int64(other[at])) / 255)
    unlike, detail, worst, brightening = _compare_detail(a, laid, box, gain, offset)
    for at in range(FILLED_AT, FILLED_AT + 2):
        detail *= max(one[at], other[at]) / SIDE
    # Simple pictures, such as digits and drawn shapes, can be alike by chance.
    tolerance = min(max(detail / AMPLE_DETAIL, 0.2), 1.0) ** 2
    if not (crop <= LARGEST_CROP * tolerance and max(gain, 1 / gain) <= LARGEST_GAIN):
        return 0.0
    if (
        _is_paper(one)
        and _is_paper(other)
        and _shared_marks(a, laid, box, gain) < LEAST_SHARED_MARKS
    ):
        return 0.0
    # One spot tells two things before one backdrop apart. Brightening clips, which makes spots too.
    spot = worst / (30 + 1.5 * brightening)
    distance = unlike + 0.6 * _compare_colour(one, other, warp) + 0.25 * spot**2
    return max(1 - distance / tolerance, 0.0)


@helper
def _compare_detail(
    a: np.ndarray, b: np.ndarray, box: Box, gain: float, offset: float
) -> tuple[float, float, float, float]:
    """The share of detail that differs, the amount of it, the worst spot, and the brightening.

    A faint slope counts nearly as much as a steep one, so that a shared outline is not enough.
    """
    top, bottom, left, right = box
    unlike = detail = worst = brightening = 0.0
    for y in range(top, bottom - 1):
        for x in range(left, right - 1):
            ax, ay = a[y, x + 1] - a[y, x], a[y + 1, x] - a[y, x]
            bx, by = gain * (b[y, x + 1] - b[y, x]), gain * (b[y + 1, x] - b[y, x])
            slopes = ax * ax + ay * ay + bx * bx + by * by
            weight = 1 / (slopes + FAINT_SLOPES)
            unlike += ((ax - bx) ** 2 + (ay - by) ** 2) * weight
            detail += slopes * weight
            spot_a = a[y, x] + a[y, x + 1] + a[y + 1, x] + a[y + 1, x + 1]
            spot_b = b[y, x] + b[y, x + 1] + b[y + 1, x] + b[y + 1, x + 1]
            worst = max(worst, abs((spot_a - gain * spot_b) / 4 - offset))
            brightening += a[y, x] - b[y, x]
    return (
        unlike / (detail + 1),
        detail,
        worst,
        abs(brightening) / ((bottom - top) * (right - left)),
    )


@helper
def _is_paper(sketch: np.ndarray) -> bool:
    bright = 0
    for at in range(RED_AT):
        bright += sketch[at] >= PAPER_LEVEL
    return 2 * bright > RED_AT and colour_spread(sketch) < PAPER_COLOUR


@helper
def _shared_marks(a: np.ndarray, b: np.ndarray, box: Box, gain: float) -> float:
    """How far two sheets agree in what is written on them, from 0 to 1.

    Different sheets share their shading, margins and rows of text. The slope across of the slope
    down is blind to all of those, and sees the words.
    """
    top, bottom, left, right = box
    shared = marks = 0.0
    for y in range(top, bottom - 1):
        for x in range(left, right - 1):
            mark_a = a[y, x] - a[y, x + 1] - a[y + 1, x] + a[y + 1, x + 1]
            mark_b = gain * (b[y, x] - b[y, x + 1] - b[y + 1, x] + b[y + 1, x + 1])
            squares = mark_a * mark_a + mark_b * mark_b
            shared += 2 * mark_a * mark_b / (squares + FAINT_MARKS)
            marks += squares / (squares + FAINT_MARKS)
    return shared / (marks + FEWEST_MARKS)


@helper
def _compare_colour(one: np.ndarray, other: np.ndarray, warp: np.ndarray) -> float:
    """The share of colour that differs. A copy that was made grey has none to compare."""
    if min(colour_spread(one), colour_spread(other)) == 0:
        return 0.0
    unlike = total = 0.0
    for at in (RED_AT, BLUE_AT):
        a = _plane(one[at:], COLOUR_SIDE, 1)
        b, (top, bottom, left, right) = _laid_over(_plane(other[at:], COLOUR_SIDE, 1), warp)
        for y in range(top, bottom):
            for x in range(left, right):
                unlike += (a[y, x] - b[y, x]) ** 2
                total += (a[y, x] - 128) ** 2 + (b[y, x] - 128) ** 2 + 8
    return unlike / total


@helper
def _plane(values: np.ndarray, side: int, pool: int) -> np.ndarray:
    plane = np.zeros((side, side), float32)
    for y in range(side * pool):
        row, target = values[y * side * pool :], plane[y // pool]
        for shift in range(pool):
            for x in range(side):
                target[x] += float32(row[uint64(x * pool + shift)]) * float32(1 / pool**2)
    return plane


@helper
def _taps(side: int, scale: float, shift: float) -> tuple[np.ndarray, int, int]:
    """Where each position falls in the other image, and the range of those that fall inside."""
    places, first, end = np.zeros(side, float32), side, 0
    middle, margin = (side - 1) / 2, side // SIDE  # The rim may hold a trace of the background.
    for at in range(side):
        place = (at - middle) * scale + shift * side / 2 + middle
        places[at] = min(place, side - 1.001) if place > 0 else 0
        if margin - 0.25 <= min(place, at) and max(place, at) <= side - 0.75 - margin:
            first, end = min(first, at), at + 1
    return places, first, end


@helper
def _laid_over(image: np.ndarray, warp: np.ndarray) -> tuple[np.ndarray, Box]:
    """The warped image, and the box that it covers."""
    side = len(image)
    columns, left, right = _taps(side, warp[0], warp[1])
    rows, top, bottom = _taps(side, warp[2], warp[3])
    laid, line = np.empty((side, side), float32), np.empty(side, float32)
    for y in range(side):
        above, below, part = (
            image[int(rows[y])],
            image[int(rows[y]) + 1],
            rows[y] - np.floor(rows[y]),
        )
        for x in range(side):
            line[x] = above[x] + part * (below[x] - above[x])
        for x in range(side):
            at = uint64(int(columns[x]))
            laid[y, x] = line[at] + (columns[x] - float32(at)) * (line[at + uint64(1)] - line[at])
    return laid, (top, bottom, left, right)


@helper
def _match_tone(a: np.ndarray, b: np.ndarray, box: Box) -> tuple[float, float, float]:
    """The gain and offset that give `b` the mean and spread of `a`, and their correlation."""
    top, bottom, left, right = box
    sum_a = sum_b = aa = bb = ab = 0.0
    for y in range(top, bottom):
        for x in range(uint64(left), uint64(right)):
            p, q = np.float64(a[y, x]), np.float64(b[y, x])
            sum_a, sum_b, aa, bb, ab = sum_a + p, sum_b + q, aa + p * p, bb + q * q, ab + p * q
    count = max((bottom - top) * (right - left), 1)
    aa, bb = aa - sum_a**2 / count + 1, bb - sum_b**2 / count + 1
    gain = np.sqrt(aa / bb)
    return gain, (sum_a - gain * sum_b) / count, (ab - sum_a * sum_b / count) / np.sqrt(aa * bb)


@helper
def _improve(
    warp: np.ndarray, a: np.ndarray, laid: np.ndarray, box: Box, gain: float, offset: float
) -> float:
    """Takes one step with the `warp` that gave `laid`, and returns the step's length."""
    top, bottom, left, right = box
    side = len(a)
    # For each axis and position along it: the slopes squared, and the slopes times the errors.
    sums = np.zeros((2, 2, side))
    for y in range(top + 1, bottom - 1):
        slopes = errors = 0.0
        for x in range(left + 1, right - 1):
            error = a[y, x] - gain * laid[y, x] - offset
            across = a[y, x + 1] - a[y, x - 1] + gain * (laid[y, x + 1] - laid[y, x - 1])
            down = a[y + 1, x] - a[y - 1, x] + gain * (laid[y + 1, x] - laid[y - 1, x])
            sums[0, 0, x] += across * across
            sums[0, 1, x] += across * error
            slopes, errors = slopes + down * down, errors + down * error
        sums[1, 0, y], sums[1, 1, y] = slopes, errors
    step = 0.0
    for axis in range(2):
        s0 = s2 = 1.0
        s1 = e0 = e1 = 0.0
        for at in range(side):
            u, slopes, errors = (2 * at + 1) / side - 1, sums[axis, 0, at], sums[axis, 1, at]
            s0, s1, s2 = s0 + slopes, s1 + slopes * u, s2 + slopes * u * u
            e0, e1 = e0 + errors, e1 + errors * u
        size = warp[2 * axis] * 8 / side / (s0 * s2 - s1 * s1)
        scale, shift = (s0 * e1 - s1 * e0) * size, (s2 * e0 - s1 * e1) * size
        warp[2 * axis] += scale
        warp[2 * axis + 1] += shift
        step = max(step, abs(scale) + abs(shift))
    return step
