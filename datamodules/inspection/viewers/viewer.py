"""What can be shown of any DataModule, knowing only its batches."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch

from datamodules.errors import DataError
from datamodules.inspection.charts import histogram
from datamodules.inspection.markup import Html, number, shortened, tag, thumbnail
from datamodules.loading.source import Split, Step
from datamodules.loading.transfer import tensors_in
from datamodules.preparing.split_data import SplitData, Splits

_SHOWN_ROWS, _SHOWN_VALUES, _SHOWN_CLASSES = 8, 10, 3
_SMALLEST_PICTURE = 6


class Viewer:
    """A subclass knows more about its rows.

    Attributes:
        noun: What the items are called.
        layout: The style of a grid of figures: "cases" for pictures, or "texts".
    """

    noun, layout = "samples", "texts"

    def __init__(self, datamodule: Any, parts: Splits) -> None:
        self.datamodule, self.parts = datamodule, parts

    def data(self, part: SplitData[Any], row: int) -> Any:
        """A row for a scorer, with no augmentation. Here it is a batch of one."""
        rows = np.array([row])
        return self.datamodule._source("val", part).read(Step(rows, rows, "val"))

    def label(self, part: SplitData[Any], row: int) -> Any:
        return None if part.labels is None else self.datamodule.classes[part.labels[row]]

    def runs(self, part: SplitData[Any], row: int) -> list[tuple[str, bool]]:
        raise DataError("A Sample has runs and a reply only if it is text. Use its data.")

    def stamp(self, part: SplitData[Any]) -> Any:
        """A JSON value that changes whenever `data` or `label` could, or None if none is sure."""
        return None

    def figure(self, part: SplitData[Any], row: int, kind: str) -> Html | None:
        """A row that has an issue of this kind, if there is anything to see."""
        return None

    def class_counts(self, train: SplitData[Any]) -> np.ndarray | None:
        return None if train.labels is None else self.datamodule.class_counts

    def histograms(self, batch: Any) -> Iterator[Html | None]:
        """Of the main data or, failing that, of a batch of it."""
        for values in list(tensors_in(batch))[:1]:
            yield histogram("Values in one batch", as_array(values))

    def batch(self, batch: Any, split: Split, count: int) -> Html:
        fields = dict(fields_of(batch))
        targets = fields.get("y", fields.get("label", fields.get("labels")))
        labels = self.label_texts(targets, count) if targets is not None else []
        for values in fields.values():
            if (pictures := self.pictures(values, split, count)) is not None:
                figures = (
                    tag("figure", thumbnail(picture), tag("figcaption", labels[at : at + 1]))
                    for at, picture in enumerate(pictures)
                )
                return tag("div.grid", figures)
        inputs = {name: v for name, v in fields.items() if v is not targets and _has_rows(v)}
        return self._table(inputs, labels, min(count, _SHOWN_ROWS))

    def pictures(self, values: Any, split: Split, count: int) -> np.ndarray | None:
        """uint8 (count, height, width, channels), if these look like images."""
        return as_pictures(as_array(values[:count])) if _is_tensor(values, 3) else None

    def column_names(self, field: str, count: int) -> list[str]:
        return [field] if count == 1 else [f"{field}[{at}]" for at in range(count)]

    def label_texts(self, targets: Any, count: int) -> list[str]:
        classes = self._known_classes()
        rows: Any = as_array(targets[:count]) if _is_tensor(targets, 1) else []
        return [_label_text(row, classes) for row in rows]

    def _known_classes(self) -> list[Any]:
        return self.datamodule._facts().get("classes", [])

    def _table(self, inputs: dict[str, Any], labels: list[str], count: int) -> Html:
        columns: list[tuple[str, list[Any]]] = [("label", labels[:count])] if labels else []
        for field, values in list(inputs.items())[:_SHOWN_VALUES]:
            if not torch.is_tensor(values):
                columns.append((field, [shortened(value, 60) for value in values[:count]]))
                continue
            flat = as_array(values[:count]).reshape(len(values[:count]), -1)
            names = self.column_names(field, flat.shape[1])[: _SHOWN_VALUES // len(inputs) or 1]
            columns += [(n, list(map(number, c))) for n, c in zip(names, flat.T, strict=False)]
        head = tag("tr", (tag("th", shortened(name, 30)) for name, _ in columns))
        rows = zip(*(cells for _, cells in columns), strict=False)
        body = (tag("tr", (tag("td", cell) for cell in row)) for row in rows)
        return tag("div.scroll", tag("table.values", head, body))


def fields_of(batch: Any) -> Iterator[tuple[str, Any]]:
    """The parts of a batch by name. Those of a pair are x and y."""
    if isinstance(batch, Mapping):
        yield from ((str(name), value) for name, value in batch.items())
    elif isinstance(batch, tuple | list) and any(True for _ in tensors_in(batch)):
        for at, value in enumerate(batch):
            name = "xy"[at] if at < 2 else f"[{at}]"
            yield from fields_of(value) if isinstance(value, Mapping) else [(name, value)]
    else:
        yield "x", batch


def as_array(values: Any) -> np.ndarray:
    if torch.is_tensor(values):
        values = values.detach().cpu().to_dense()
        values = (values.float() if values.is_floating_point() else values).numpy()
    return np.abs(values) if np.iscomplexobj(values) else np.asarray(values)


def as_pictures(values: np.ndarray) -> np.ndarray | None:
    """Rows of (height, width) with 1, 3 or 4 channels at either end or none, scaled to be seen."""
    if values.ndim == 3:
        values = values[..., None]
    elif values.ndim == 4 and values.shape[1] in (1, 3, 4):
        values = np.moveaxis(values, 1, -1)
    if values.ndim != 4 or values.shape[3] > 4 or min(values.shape[1:3]) < _SMALLEST_PICTURE:
        return None
    if values.dtype == np.uint8:
        return values
    finite = values[np.isfinite(values)].astype(np.float64)
    low, high = (finite.min(), finite.max()) if len(finite) else (0, 1)
    return to_bytes((values - low) / (high - low or 1))


def to_bytes(unit: np.ndarray) -> np.ndarray:
    return (np.nan_to_num(unit).clip(0, 1) * 255).round().astype(np.uint8)


def spread(part: SplitData[Any], most: int = 100_000) -> np.ndarray:
    """All rows in use or, if they are many, a fixed random sample."""
    if len(part.rows) <= most:
        return part.rows.array()
    return part.rows.take(np.sort(np.random.default_rng(0).integers(0, len(part.rows), most)))


def count_ones(read: Callable[[np.ndarray], np.ndarray], part: SplitData[Any]) -> np.ndarray:
    """The samples of each class, where labels are rows of zeros and ones."""
    return np.array([np.count_nonzero(read(rows), axis=0) for rows in part.rows.chunks()]).sum(0)


def _is_tensor(values: Any, least_dimensions: int) -> bool:
    return torch.is_tensor(values) and values.ndim >= least_dimensions


def _has_rows(values: Any) -> bool:
    return _is_tensor(values, 1) or isinstance(values, list | tuple)


def _label_text(label: np.ndarray, classes: list[Any]) -> str:
    if label.ndim == 0 and label.dtype.kind in "iu" and 0 <= label < len(classes):
        return shortened(classes[int(label)], 60)
    if label.shape == (len(classes),):  # Mixed labels, or several at once.
        top = [at for at in np.argsort(-label.astype(float))[:_SHOWN_CLASSES] if label[at] >= 0.005]
        shares = (f"\xa0{label[at]:.0%}" if label[at] < 0.995 else "" for at in top)
        return ", ".join(shortened(classes[at], 60) + s for at, s in zip(top, shares, strict=True))
    values = label.reshape(-1)
    return ", ".join(map(number, values[:_SHOWN_CLASSES])) + " …" * (len(values) > _SHOWN_CLASSES)
