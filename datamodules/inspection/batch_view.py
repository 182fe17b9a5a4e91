"""The start of a batch as the report shows it: as pictures, as text, or as a table."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice, pairwise
from typing import Any

import numpy as np
import torch

from datamodules.inspection import figures
from datamodules.inspection.figures import Captioned, as_array, shortened
from datamodules.loading.transfer import tensors_in
from datamodules.preparing.viewer import Annotated, Overlay, Viewer

_SHOWN_ROWS, _SHOWN_COLUMNS, _SHOWN_CLASSES, _SHOWN_TEXTS, _SHOWN_SHAPES = 8, 10, 3, 4, 12
_MOST_COLOURS = 40


@dataclass
class BatchView:
    """It has either `figures`, or a table of `header` and `rows`.

    Attributes:
        legend: The name and the CSS colour of each class that is drawn over the figures.
    """

    split: str
    shapes: list[str]
    is_text: bool
    highlights_loss: bool
    figures: list[Captioned] = field(default_factory=list)
    header: Sequence[str] = ()
    rows: Sequence[Sequence[str]] = ()
    legend: Sequence[tuple[str, str]] = ()


def view_batch(batch: Any, split: str, count: int, viewer: Viewer, pixel_scale: Any) -> BatchView:
    """`pixel_scale` is the mean and std by which images were normalised, if that is known."""
    fields = _fields_of(batch)
    shapes = [
        f"{shortened(name, 40)}: {str(value.dtype).removeprefix('torch.')} {tuple(value.shape)}"
        for name, value in islice(fields.items(), _SHOWN_SHAPES)
        if torch.is_tensor(value)
    ]
    view = BatchView(split, shapes, viewer.is_text, viewer.highlights_loss)
    if viewer.is_text:
        view.figures = list(islice(_texts(batch, viewer), min(count, _SHOWN_TEXTS)))
        return view
    if drawn := viewer.batch_overlays(batch)[:count]:
        images = fields["x"] if "x" in fields else fields["pixel_values"]
        _add_annotated(view, images, drawn, viewer.classes, pixel_scale)
        return view
    targets = fields.get("y", fields.get("label", fields.get("labels")))
    labels = []
    if torch.is_tensor(targets) and targets.ndim:
        labels = [_label_text(label, viewer.classes) for label in as_array(targets[:count])]
    elif isinstance(targets, list) and all(isinstance(text, str) for text in targets):
        labels = [shortened(text, 120) for text in targets[:count]]
    for values in fields.values():
        if (pictures := _pictures(values, count, pixel_scale)) is not None:
            captions = labels or [""] * len(pictures)
            view.figures = list(map(Captioned, map(figures.thumbnail, pictures), captions))
            return view
    inputs = {name: v for name, v in fields.items() if v is not targets and _has_rows(v)}
    columns = {"label": labels[:_SHOWN_ROWS]} if labels else {}
    columns |= _columns(inputs, min(count, _SHOWN_ROWS), viewer.feature_names)
    view.header, view.rows = list(columns), list(zip(*columns.values(), strict=False))
    return view


def _add_annotated(
    view: BatchView, images: Any, drawn: Sequence[Overlay], classes: Sequence[Any], pixel_scale: Any
) -> None:
    """`images` is one tensor, or a list with one for each sample."""
    shown: set[int] = set()
    for image, overlay in zip(images, drawn, strict=False):
        if (pictures := _pictures(image[None], 1, pixel_scale)) is None:
            continue
        shown.update(labels := figures.classes_in(overlay, classes))
        figure = figures.annotated_thumbnail(Annotated(pictures[0], overlay), classes)
        caption = shortened(", ".join(str(classes[label]) for label in labels), 80)
        view.figures.append(Captioned(figure, caption))
    view.legend = [
        (shortened(classes[label], 40), "#" + bytes(figures.class_colour(label)).hex())
        for label in sorted(shown)[:_MOST_COLOURS]
    ]


def _fields_of(batch: Any) -> dict[str, Any]:
    """The parts of a batch by name. Those of a pair are x and y, and views are x[0] and so on."""
    if not isinstance(batch, Mapping):
        has_parts = isinstance(batch, tuple | list) and any(True for _ in tensors_in(batch))
        parts = batch if has_parts and not _is_list_of_views(batch) else [batch]
        batch = {"xy"[at] if at < 2 else f"[{at}]": part for at, part in enumerate(parts)}
    fields: dict[str, Any] = {}
    for name, part in batch.items():
        if isinstance(part, Mapping):
            fields |= _fields_of(part)
        elif _is_list_of_views(part):
            fields |= {f"{name}[{number}]": view for number, view in enumerate(part)}
        else:
            fields[str(name)] = part
    return fields


def _is_list_of_views(x: Any) -> bool:
    return isinstance(x, list) and all(torch.is_tensor(view) and view.ndim == 4 for view in x)


def _pictures(values: Any, count: int, pixel_scale: Any) -> np.ndarray | None:
    if not torch.is_tensor(values) or values.ndim < 3:
        return None
    if pixel_scale is None or values.ndim != 4:
        return figures.as_pictures(as_array(values[:count]))
    mean, std = (np.asarray(some, np.float32) for some in pixel_scale)
    pixels = np.moveaxis(as_array(values[:count]), 1, -1) * std + mean
    return figures.to_bytes(pixels[..., : 3 if pixels.shape[-1] >= 3 else 1])  # Of many bands.


def _columns(inputs: dict[str, Any], count: int, features: Sequence[str]) -> dict[str, list[str]]:
    columns = {}
    for name, values in islice(inputs.items(), _SHOWN_COLUMNS):
        if not torch.is_tensor(values):
            columns[name] = [shortened(value, 60) for value in values[:count]]
            continue
        flat = as_array(values[:count]).reshape(len(values[:count]), -1)
        width = flat.shape[1]
        for at in range(min(width, _SHOWN_COLUMNS // len(inputs) or 1)):
            title = name if width == 1 else f"{name}[{at}]"
            title = features[at] if len(features) == width else title
            columns[title] = list(map(figures.number, flat[:, at]))
    return columns


def _texts(batch: Mapping[str, Any], viewer: Viewer) -> Iterator[Captioned]:
    """Each sequence of a padded or packed batch that has loss."""
    is_packed, positions = "position_ids" in batch, batch.get("position_ids", batch["input_ids"])
    positions = positions[0] if positions.ndim == 3 else positions  # Qwen-VL has four rows of them.
    for row, ids in enumerate(as_array(batch["input_ids"])):
        has_loss = as_array(batch["labels"][row]) >= 0
        if is_packed:
            bounds = [*np.flatnonzero(as_array(positions[row]) == 0), len(ids)]
        else:
            bounds = [0, int(batch["attention_mask"][row].sum())]
        for start, stop in pairwise(bounds):
            flags = has_loss[start:stop]
            if not flags.any():
                continue
            place = f"Row {row}, from token {start:,}" if is_packed else f"Row {row}"
            caption = f"{place}: {len(flags):,} tokens, {flags[1:].sum():,} with loss"
            shown = flags if viewer.highlights_loss else np.ones_like(flags)
            runs = viewer.decode(ids[start:stop], shown)
            yield Captioned(figures.excerpt(runs, viewer.highlights_loss), caption)


def _has_rows(values: Any) -> bool:
    return isinstance(values, list | tuple) or (torch.is_tensor(values) and values.ndim > 0)


def _label_text(label: np.ndarray, classes: Sequence[Any]) -> str:
    if label.ndim == 0 and label.dtype.kind in "iu" and 0 <= label < len(classes):
        return shortened(classes[int(label)], 60)
    if label.shape != (len(classes),):
        return figures.numbers(label, _SHOWN_CLASSES, ", ")
    names = []  # The labels are mixed, or a sample has several.
    for at in np.argsort(-label.astype(float))[:_SHOWN_CLASSES]:
        if label[at] >= 0.005:
            share = f"\xa0{label[at]:.0%}" if label[at] < 0.995 else ""
            names.append(shortened(classes[at], 60) + share)
    return ", ".join(names)
