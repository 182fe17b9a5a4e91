"""Recognises columns that are no classes: boxes, masks, captions and measurements."""

import re
from collections import Counter
from collections.abc import Collection
from itertools import pairwise
from typing import Any

import numpy as np

from datamodules.common.missing import cell_text
from datamodules.common.names import column_key, find_column
from datamodules.common.plain_text import some
from datamodules.images.listing.matching import is_image_name
from datamodules.images.listing.options import IF_CLASSES
from datamodules.targets.label_columns import LABEL_NAMES, Columns
from datamodules.targets.tasks import OtherTask, other_task_error

_BOX_COLUMNS = (
    ("xmin", "ymin", "xmax", "ymax"),
    ("minx", "miny", "maxx", "maxy"),
    ("x0", "y0", "x1", "y1"),
    ("x1", "y1", "x2", "y2"),
    ("left", "top", "right", "bottom"),
    *(
        (*corner, *size)
        for corner in (
            *(("x", "y"), ("xmin", "ymin"), ("left", "top"), ("cx", "cy"), ("xc", "yc")),
            *(("xcenter", "ycenter"), ("centerx", "centery")),
        )
        for size in (("w", "h"), ("width", "height"))
    ),
)
_BOX_NAME = re.compile(r"(bounding|b)?box(es)?|objects|predictionstring|regionshapeattributes")
_MASK_NAME = re.compile(r"mask|segment|rle$|^rle|encodedpixels|annotation|^gt$|groundtruth")
_CAPTION_NAME = re.compile(r"caption|text|descri|prompt|sentence|transcri|report|comment")
_MEASUREMENT_WORDS = frozenset(
    (
        *("age", "ages", "boneage", "years", "months", "days", "count", "counts", "num", "price"),
        *("weight", "mass", "height", "length", "area", "volume", "distance", "depth", "bmi"),
        *("angle", "speed", "temperature", "score", "value", "amount", "percent", "kg", "cm"),
    )
)
_CLASS_WORDS = frozenset(("class", "category", "group", "id", "code", "species", "breed", "tags"))
_FEW_VALUES = 10
_GREATEST_AGE = 120
_CELLS_TO_TRY = 2000


def refuse_boxes_and_masks(columns: Columns, where: str) -> None:
    """Raises if any of the columns places an object in its image."""
    if names := _box_columns(columns):
        raise _error("detection", f"The columns {some(names)} of {where} hold boxes")
    for name, cells in columns.items():
        key = column_key(name)
        if _BOX_NAME.fullmatch(key) and any(map(_holds_several_numbers, _filled(cells))):
            raise _error("detection", f"The column {name!r} of {where} holds boxes")
        if _MASK_NAME.search(key) and any(map(_may_be_a_mask, _filled(cells))):
            raise _error("segmentation", f"The column {name!r} of {where} holds masks")


def refuse_other_targets(
    columns: Columns, possible: Collection[str], where: str, otherwise: str = IF_CLASSES
) -> None:
    """Raises if none of the `possible` label columns holds classes."""
    tasks = {name: _task_of_column(name, columns[name]) for name in possible}
    if not tasks or None in tasks.values():
        return
    name, task = next(iter(tasks.items()))
    assert task is not None
    what = {"segmentation": "masks", "captioning": "captions", "regression": "measurements"}[task]
    example = _filled(columns[name])[0]
    evidence = f"The column {name!r} of {where} holds {what}, such as {example!r:.60}"
    if task == "regression" and len(tasks) > 1 and otherwise == IF_CLASSES:
        otherwise = 'If the columns are the chances of classes, pass task="classification".'
    raise other_task_error(task, evidence, otherwise)


def is_named_for_masks(name: str) -> bool:
    return bool(_MASK_NAME.search(column_key(name)) or find_column([name], LABEL_NAMES))


def is_named_for_targets(name: str) -> bool:
    """Whether a column is surely meant to be predicted, if a data set has no classes."""
    return bool(_CAPTION_NAME.search(column_key(name))) or column_key(name) in ("age", "score")


def _error(task: OtherTask, evidence: str) -> Exception:
    return other_task_error(task, evidence, IF_CLASSES)


def _filled(cells: list[Any]) -> list[Any]:
    """Some of the cells that have a value, from all over the column."""
    step = max(len(cells) // _CELLS_TO_TRY, 1)
    return [cell for cell in cells[::step] if cell_text(cell) and cell != []]


def _box_columns(columns: Columns) -> list[str]:
    by_key = {re.sub(r"^(bounding|b)?box", "", column_key(name)): name for name in columns}
    groups = [[by_key.get(key, "") for key in keys] for keys in _BOX_COLUMNS]
    unnamed = [name for name in columns if re.fullmatch(r"column \d+", name)]
    groups += [unnamed[start : start + 4] for start in range(len(unnamed) - 3)]
    for names in filter(all, groups):
        texts = {cell_text(cell) for name in names for cell in _filled(columns[name])}
        # Columns of 0 and 1 are classes, which may be called "left" and "right".
        if texts - {"0", "1", "-1"} and all(re.fullmatch(r"-?[\d.,e-]+", text) for text in texts):
            return names
    return []


def _holds_several_numbers(cell: Any) -> bool:
    return len(re.findall(r"\d+(?:\.\d+)?", str(cell)[:1000])) >= 4


def _may_be_a_mask(cell: Any) -> bool:
    """A column "mask" may also say whether somebody wears one."""
    if isinstance(cell, str):
        return is_image_name(cell) or bool(re.fullmatch(r"\d+( \d+)+", cell.strip()))
    return isinstance(cell, dict | list) and _holds_several_numbers(cell)


def _task_of_column(name: str, cells: list[Any]) -> OtherTask | None:
    items = (item for cell in _filled(cells) for item in (cell if type(cell) is list else [cell]))
    texts = [cell_text(item) for item in items if not isinstance(item, dict | list)]
    if not texts:
        return None
    if all(map(is_image_name, texts)) or _are_run_lengths(texts):
        return "segmentation"
    if _are_captions(name, texts):
        return "captioning"
    has_lists = list in map(type, cells)
    return "regression" if not has_lists and _are_measurements(name, texts) else None


def _are_run_lengths(texts: list[str]) -> bool:
    """Pairs of a start and a length. Lists of class numbers are not all of even length."""
    runs = [text.split() for text in texts if text != "-1"]
    if not all(len(run) % 2 == 0 and "".join(run).isdecimal() for run in runs):
        return False
    numbers = [[float(number) for number in run] for run in runs]
    starts_rise = all(a < b for run in numbers for a, b in pairwise(run[::2]))
    return starts_rise and any(len(run) >= 4 and run != sorted(run) for run in numbers)


def _are_captions(name: str, texts: list[str]) -> bool:
    distinct = set(texts)
    lengths = sorted(len(text.split()) for text in distinct)
    words = lengths[len(lengths) // 2]
    if _CAPTION_NAME.search(column_key(name)):
        return words >= 4 or len(distinct) > max(len(texts) / 2, _FEW_VALUES)
    is_plural = column_key(name).endswith("s") and find_column([name], LABEL_NAMES)
    has_tags = is_plural or any("|" in text for text in distinct)
    return not has_tags and words >= 4 and len(distinct) > 0.8 * len(texts)


def _are_measurements(name: str, texts: list[str]) -> bool:
    words = set(re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()))
    is_named_so = bool(words & _MEASUREMENT_WORDS) and not words & _CLASS_WORDS
    counts = Counter(texts)
    # Among labels, "1,2" is two classes.
    point = "[.]" if find_column([name], LABEL_NAMES) else "[.,]"
    fractions = [text for text in counts if re.fullmatch(rf"-?\d*{point}\d+([eE]-?\d+)?", text)]
    if len(fractions) > _FEW_VALUES:
        return True
    if len(fractions) > 2 and (is_named_so or len(fractions) > len(texts) / 2):
        return True
    numbers = sorted(int(text) for text in counts if re.fullmatch(r"0|-?[1-9]\d{0,17}", text))
    if len(numbers) < max(0.9 * len(counts), 3) or words & _CLASS_WORDS:
        return False
    are_class_numbers = numbers[0] in (-1, 0, 1) and numbers[-1] < 2 * len(numbers)
    if is_named_so:
        return len(numbers) > _FEW_VALUES or not are_class_numbers
    # Classes recur, but many of the values on a scale occur only once.
    seen_once = sum(count == 1 for count in counts.values())
    is_scale = numbers[-1] - numbers[0] < 20 * len(numbers) or not find_column([name], LABEL_NAMES)
    is_thin = len(numbers) > _FEW_VALUES and 5 * seen_once >= len(numbers)
    # Class numbers start at 0 or 1, and ages need not.
    may_be_ages = numbers[0] > 1 and numbers[-1] <= min(
        _GREATEST_AGE, numbers[0] + 2 * len(numbers)
    )
    if len(numbers) > _FEW_VALUES and may_be_ages:
        return True
    return (is_thin and is_scale and not are_class_numbers) or _form_a_hill(numbers, counts)


def _form_a_hill(numbers: list[int], counts: Counter[str]) -> bool:
    """Whether the counts rise and fall smoothly. Those of neighbouring classes are unrelated."""
    heights = np.log([counts[str(number)] for number in numbers])
    if len(numbers) < 3 * _FEW_VALUES or not 0.1 < heights.argmax() / len(numbers) < 0.9:
        return False
    # Differences between unrelated counts would have twice their variance.
    return bool(np.square(np.diff(heights)).mean() < 0.6 * heights.var())
