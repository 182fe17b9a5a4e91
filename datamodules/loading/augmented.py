"""Sources that wrap others: to augment batches, to give several views, or to add extra values."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from augment import Augmentation, Compose, Normalize
from augment.fields import Fields, Sort, sort_of
from augment.padded import columns_of, is_padded
from datamodules.errors import DataError
from datamodules.loading.hashing import derive_key
from datamodules.loading.source import Source, Step

_INPUT_KEYS = ("image", "img", "pixel_values", "x")
LABEL_KEYS = ("label", "labels", "y")
_TARGET_NAME = re.compile(r"label|target|class(?!_?name)", re.IGNORECASE)


class BatchAugmenter:
    """Applies `ops` to a batch that is `x`, a tuple that begins with `x`, or a dict with an image.

    Masks and boxes follow the images, and what an operation cannot treat rightly is refused. Other
    parts of a batch, such as ids and file names, stay with their sample. Mixing is switched off
    from the epoch `mix_until` on.
    """

    def __init__(self, ops: Sequence[Augmentation], mix_until: int | None = None) -> None:
        self.op, self.mix_until = Compose(ops), mix_until
        self.unmixed_op = self.op.without_mixing()
        # The steps that only convert a batch, such as its memory layout, say so themselves.
        self.rowwise = all(isinstance(op, Normalize) or getattr(op, "rowwise", False) for op in ops)

    def __call__(self, batch: Any, step: Step) -> Any:
        mixes = self.mix_until is None or step.epoch < self.mix_until
        op, rng = self.op if mixes else self.unmixed_op, step.rng("finish")
        if isinstance(batch, PendingViews):
            return batch.augmented(op, rng)
        if isinstance(batch, tuple) and batch and isinstance(batch[0], PendingViews):
            return batch[0].augmented(op, rng), *batch[1:]
        if isinstance(batch, torch.Tensor):
            return op(batch, None, rng)[0]
        if isinstance(batch, tuple | list) and len(batch) == 2:
            return op(batch[0], batch[1], rng)
        if isinstance(batch, tuple | list) and batch and isinstance(batch[0], torch.Tensor):
            parts = {f"batch[{place}]": part for place, part in enumerate(batch)}
            return tuple((parts | op.on_fields(_fields_of_tuple(parts, op), rng).values).values())
        if isinstance(batch, Mapping) and is_padded(batch):
            objects = {k: v for k, v in columns_of(batch).items() if k not in _INPUT_KEYS}
            rest = {key: value for key, value in batch.items() if key not in objects}
            objects |= {key: batch[key] for key in ["flip_order"] if key in batch}
            changed = self({**rest, "boxes": objects}, step)
            changed |= changed["boxes"]
            return {key: changed[key] for key in batch}
        if isinstance(batch, Mapping) and (fields := _fields_of_dict(batch, op)):
            changed = op.on_fields(fields, rng).values
            return {key: changed.get(key, value) for key, value in batch.items()}
        raise DataError(
            "mixup, cutmix and augment need batches of (x, y), of x alone, or dicts with one of "
            f"{_INPUT_KEYS} and one of {LABEL_KEYS}. These are a {type(batch).__name__} of "
            f"{list(batch) if isinstance(batch, Mapping) else len(batch)}."
        )


def _fields_of_tuple(parts: dict[str, Any], op: Augmentation) -> Fields:
    """For any length but two. Nothing but its shape tells what a part is."""
    (x_name, x), *others = parts.items()
    sorts: dict[str, Sort] = {name: sort_of(name, part, x) for name, part in others}
    for name, part in others:
        if sorts[name] == "mask" and getattr(part, "shape", None) == x.shape and x.shape[1] == 3:
            raise DataError(
                f"augment cannot tell whether {name} is a second image or a target. Give batches "
                "of (x, y), or augment in your own transform."
            )
    labels = [name for name in sorts if sorts[name] in ("class", "values")]
    if op.mixes_labels and len(labels) > 1:
        raise DataError(
            f"mixup and cutmix cannot tell which of {' and '.join(labels)} holds the labels. "
            "Give batches of (x, y), or dicts with the keys 'image' and 'label'."
        )
    return _fields(parts, x_name, next(iter(labels), None), sorts)


def _fields_of_dict(batch: Mapping[str, Any], op: Augmentation) -> Fields | None:
    """None if it has no images, or nothing to mix with them."""
    x_key = next((key for key in _INPUT_KEYS if key in batch), None)
    y_key = next((key for key in LABEL_KEYS if key in batch), None)
    if x_key is None:
        return None
    op.check(batch[x_key])
    sorts = {key: sort_of(str(key), batch[key], batch[x_key]) for key in batch if key != x_key}
    if op.mixes_labels:
        if y_key is None and not {"mask", "boxes"} & set(sorts.values()):
            return None
        for key, sort in sorts.items():
            is_number = sort in ("class", "values")
            if is_number and key != y_key and _TARGET_NAME.search(str(key)):
                raise DataError(
                    f"mixup and cutmix mix only the first of {LABEL_KEYS}, so they would leave "
                    f"{key!r} unmixed. Rename it, or leave it out of the batch."
                )
    return _fields(batch, x_key, y_key, sorts)


def _fields(
    parts: Mapping[str, Any], x_name: str, target: str | None, sorts: Mapping[str, Sort]
) -> Fields:
    """The images, the target, and all that lies on the images."""
    chosen: dict[str, Sort] = {x_name: "image"}
    for name, sort in sorts.items():
        if name == target or sort in ("mask", "boxes"):
            chosen[name] = sort
    return Fields({name: parts[name] for name in chosen}, chosen, target)


@dataclass(eq=False)
class Augmented(Source):
    """A source, followed by an augmenter, and then by `arrange`.

    Attributes:
        extras: By name, a value for each row. Batches end with a dict of them, which no
            augmentation sees, so it is never mixed.
    """

    source: Source
    augmenter: BatchAugmenter | None
    arrange: Callable[[Any], Any] | None
    extras: Mapping[str, np.ndarray] | None

    def __post_init__(self) -> None:
        source = self.source
        self.row_bytes, self.work = source.row_bytes, source.work
        self.thread_safe, self.prefers_no_workers = source.thread_safe, source.prefers_no_workers
        mixes_rows = self.augmenter and not self.augmenter.rowwise
        self.rowwise = source.rowwise and not (mixes_rows or self.arrange or self.extras)

    def read(self, step: Step) -> Any:
        batch = self.source.read(step)
        if not self.extras:
            return batch
        return batch, {name: torch.from_numpy(v[step.rows]) for name, v in self.extras.items()}

    def finish(self, batch: Any, step: Step) -> Any:
        batch, extras = batch if self.extras else (batch, None)
        batch = self.source.finish(batch, step)
        if self.augmenter:
            batch = self.augmenter(batch, step)
        if self.arrange:
            batch = self.arrange(batch)
        if extras is None:
            return batch
        return (*batch, extras) if isinstance(batch, tuple) else (batch, extras)

    def for_predicting(self, batch: Any, index: torch.Tensor) -> Any:
        if self.extras:
            return batch[0], index, batch[-1]
        return self.source.for_predicting(batch, index)

    def look_ahead(self, steps: Iterator[Step]) -> Iterator[Step]:
        return self.source.look_ahead(steps)

    def resident(self, device: torch.device) -> Source | None:
        resident = None if self.extras else self.source.resident(device)
        return None if resident is None else replace(self, source=resident)


@dataclass(frozen=True)
class PendingViews:
    """Stands for `x` until the augmenter, since each view's own operations share its `Compose`."""

    images: Sequence[torch.Tensor]
    operations: Sequence[Augmentation]

    def augmented(self, shared: Augmentation, rng: np.random.Generator) -> list[torch.Tensor]:
        pairs = zip(self.images, self.operations, strict=True)
        return [Compose([own, shared])(x, None, rng)[0] for x, own in pairs]


class ViewsSource(Source):
    """Reads each source with draws of its own, and gives its view the operation of that place.

    Each source gives `x`, or a tuple that begins with it. All but `x` comes from the first.
    """

    def __init__(self, sources: Sequence[Source], operations: Sequence[Augmentation]) -> None:
        self.sources, self.operations = sources, operations
        self.row_bytes = sum(source.row_bytes for source in sources)
        self.work, self.thread_safe = sources[0].work, sources[0].thread_safe

    def read(self, step: Step) -> Any:
        return [
            source.read(replace(step, key=derive_key(step.key, "view", number)))
            for number, source in enumerate(self.sources)
        ]

    def finish(self, batch: Any, step: Step) -> Any:
        if isinstance(batch[0], torch.Tensor):
            return PendingViews(batch, self.operations)
        return PendingViews([view[0] for view in batch], self.operations), *batch[0][1:]
