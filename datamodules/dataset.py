"""The split, balancing, mixing, loading and resuming for any torch `Dataset`."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import closing
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
from torch.utils.data import (
    BatchSampler,
    DistributedSampler,
    Subset,
    TensorDataset,
    default_collate,
)

from datamodules.common import checks
from datamodules.errors import DataError
from datamodules.labelled import LabelledDataModule
from datamodules.loading.dataset_source import DatasetSource, TensorSource
from datamodules.loading.loader import Loader
from datamodules.loading.order import EveryRow, Order
from datamodules.loading.plan import Plan
from datamodules.loading.resume import ExactResume
from datamodules.loading.rows import RowList, Rows
from datamodules.loading.run import running
from datamodules.loading.sampler_order import SamplerOrder
from datamodules.loading.source import Source, Split, Step
from datamodules.loading.streams.loader import Stream, StreamLoader
from datamodules.preparing.report import Report
from datamodules.preparing.split import SplitRule
from datamodules.preparing.split_data import Numbered, SplitData, Splits
from datamodules.targets.classes import encode_labels, label_array
from datamodules.targets.sampler import BalancedSampler
from datamodules.user_datasets import labels as dataset_labels
from datamodules.user_datasets.stream_arguments import is_stream, refuse_what_streams_lack


class DatasetDataModule(LabelledDataModule):
    """Batches from your own `Dataset`. It also takes the arguments of every DataModule.

    Args:
        train: The training data: anything with a length and an index, or a stream (an
            `IterableDataset`, from torch or from `datasets`).
        val: The validation data. By default it is held out from `train`.
        test: The test data.
        labels: The class of each sample of `train`, for balancing and a stratified split. By
            default its `targets` or `labels`, if it has them.
        sampler: Decides the training order, as indices into `train`.
        collate_fn: Makes a batch from a list of samples.
        predict: The data to predict on. By default `test`, else all of `train`.
        num_classes: For a stream that does not name its classes, or labels that lack the last.
        shard_streams: False says that a stream shards itself, by rank and by worker. By default
            it is sharded here, after a check that it begins alike on all ranks; True skips that.
    """

    def __init__(
        self,
        train: Any,
        val: Any = None,
        test: Any = None,
        labels: Any = None,
        sampler: Iterable[int] | None = None,
        collate_fn: Callable | None = None,
        predict: Any = None,
        num_classes: int | None = None,
        shard_streams: bool | None = None,
        **options: Any,
    ) -> None:
        super().__init__(**options)
        given: dict[Split, Any] = {"train": train, "val": val, "test": test, "predict": predict}
        self.streams = {split: data for split, data in given.items() if is_stream(data)}
        self.datasets = {
            split: _indexed(split, data)
            for split, data in given.items()
            if split not in self.streams and (data is not None or split == "train")
        }
        self.sampler, self.collate_fn = _whole_sampler(sampler), collate_fn
        if collate_fn is not None and not callable(collate_fn):
            raise DataError(f"collate_fn must be a function, not {collate_fn!r}.")
        self.shard_streams = checks.one_of("shard_streams", shard_streams, (None, True, False))
        self._given_classes = checks.optional_whole_number("num_classes", num_classes) or 0
        self._train = train
        refuse_what_streams_lack(self, labels)
        if sampler is not None and self.balance != "none":
            raise DataError("sampler and balance both decide the order: give only one of them.")
        self._labels = None if labels is None else label_array(labels)
        if self._labels is None and "train" in self.datasets:
            self._labels = dataset_labels.stored_labels(train)
        if self._labels is not None and len(self._labels) != len(train):
            raise DataError(f"labels has {len(self._labels):,} values for {len(train):,} samples.")
        self._uses_classes = (
            self._labels is not None or self.balance != "none" or self._mixes_labels
        )

    @property
    def split_rule(self) -> SplitRule:
        rule = super().split_rule
        # The base checks its arguments before there are any streams.
        return replace(rule, val_split=0) if "val" in getattr(self, "streams", ()) else rule

    @cached_property
    def _encoded(self) -> tuple[list[Any], np.ndarray | None]:
        labels = self._labels
        if labels is None and "train" in self.datasets:
            labels = self._read_labels()
        if labels is not None and not dataset_labels.are_class_numbers(labels):
            return encode_labels(labels)
        count = max(self._given_classes, 0 if labels is None else labels.max() + 1)
        names = dataset_labels.stored_class_names(self._train)
        classes = names if len(names) >= count else list(range(count))
        return classes, None if labels is None else labels.astype(np.int64)

    def _read_labels(self) -> np.ndarray | None:
        """The last resort: one pass over the training data."""
        train = self.datasets["train"]
        source = DatasetSource(train, Numbered("train", len(train)), dataset_labels.labels_of)
        plan = Plan(EveryRow(Rows(len(train)), shuffle=False), "val", batch_size=256)
        labels = []
        with closing(Loader(source, plan, self.workers)) as loader:
            for batch in loader:
                if None in batch:
                    return None
                labels += batch
        return np.array(labels)

    def _list_classes(self) -> list[Any]:
        return self._encoded[0]

    def _facts(self) -> dict[str, Any]:
        return super()._facts() if self._uses_classes else {}

    def _open(self, report: Report) -> Splits:
        if self.streams:
            report.note(f"Streamed in its own order, and not counted: {', '.join(self.streams)}.")
        labels = {"train": self._encoded[1]} if self._uses_classes else {}
        return {
            split: SplitData(data, Rows(len(data)), Numbered(split, len(data)), labels.get(split))
            for split, data in self.datasets.items()
        }

    def _summarise(self, parts: Splits, report: Report) -> None:
        super()._summarise(parts, report)
        if (
            "val" in parts
            and "val" not in self.datasets
            and getattr(self._train, "transform", None)
        ):
            report.note("Validation goes through train's transform. If that augments, give val.")

    def _has(self, split: Split) -> bool:
        return split in self.streams or super()._has(split)

    def _loader(self, split: Split) -> Any:
        if split in self.streams:
            return self._stream_loader(split)
        loader, part = super()._loader(split), self._part(split)
        is_whole = len(part.rows) == len(part.data)
        loader.dataset = part.data if is_whole else Subset(part.data, RowList(part.rows))
        return loader

    def _stream_loader(self, split: Split) -> StreamLoader:
        stream = Stream(
            self.streams[split],
            split,
            self.batch_size,
            self.seed,
            self.drop_last,
            self.collate_fn or default_collate,
            self.shard_streams,
            self._augmenter(split),
        )
        resumed = None
        if split == "train" and (trainer := running(self.trainer)):
            callback = ExactResume.of(trainer)
            resumed = callback.stream_start(trainer) if callback else None
        loader = StreamLoader(stream, self.workers, self._run, resumed)
        self._keep_track(loader, split)
        return loader

    def _order(self, split: Split, part: SplitData[Any]) -> Order:
        if split == "train" and self.sampler is not None:
            return SamplerOrder(self.sampler, part.rows, len(part.data))
        return super()._order(split, part)

    def _source(self, split: Split, part: SplitData[Any]) -> Source:
        if type(part.data) is TensorDataset and self.collate_fn is None:
            return self._augmented(TensorSource(part.data), split)
        source = DatasetSource(part.data, part.names, self.collate_fn)
        if self.worker_type == "thread" and self.num_workers != 0:
            positions = np.arange(min(self.batch_size, len(part.rows)))
            if not source.allow_threads(Step(part.rows.take(positions), positions, split)):
                self._data().report.note(
                    f"The {split} data draws random numbers, so it uses processes."
                )
        return self._augmented(source, split)


def _whole_sampler(sampler: Any) -> Iterable[int] | None:
    """The sampler, drawing for all ranks: the plan deals its draws out."""
    if isinstance(sampler, BalancedSampler):
        return sampler.unsharded()
    if isinstance(sampler, DistributedSampler) and sampler.num_replicas > 1:
        raise DataError("sampler must not shard the data: DatasetDataModule does that.")
    if isinstance(sampler, Iterator | BatchSampler):
        raise DataError(
            "sampler must give single indices anew in each epoch, as a Sampler or a list does. "
            f"A {type(sampler).__name__} does not."
        )
    return sampler


def _indexed(name: str, data: Any) -> Any:
    if hasattr(data, "iloc") or (isinstance(data, Mapping) and 0 not in data):
        raise DataError(
            f"{name} is a {type(data).__name__}, whose index gives no sample. Pick one split of "
            "it, or give tables and arrays to MemmapDataModule."
        )
    if isinstance(data, str | bytes) or not (
        hasattr(data, "__len__") and hasattr(data, "__getitem__")
    ):
        raise DataError(
            f"{name} must be a Dataset with a length and an index, or an IterableDataset, "
            f"not a {type(data).__name__}."
        )
    return data
