"""The user's own `Dataset` or stream as a kind of data."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import closing
from dataclasses import replace
from typing import Any

import numpy as np
from torch.utils.data import IterableDataset, Subset, TensorDataset

from augment import Augmentation, Normalize
from datamodules.arrays.copies import OVERLAP
from datamodules.common import checks
from datamodules.errors import DataError
from datamodules.loading import global_random
from datamodules.loading.augmented import LABEL_KEYS
from datamodules.loading.dataset_source import DatasetSource, TensorSource
from datamodules.loading.loader import Loader
from datamodules.loading.order import EveryRow
from datamodules.loading.plan import Plan
from datamodules.loading.rows import RowList, Rows
from datamodules.loading.run import Run
from datamodules.loading.settings import WorkerSettings
from datamodules.loading.source import Source, Split
from datamodules.loading.streams import Stream, is_datasets_stream
from datamodules.preparing.kind import Batches, Context, Kind, Prepared
from datamodules.preparing.report import Report
from datamodules.preparing.restored import Restored
from datamodules.preparing.settings import Settings
from datamodules.preparing.split_data import Numbered, SplitData, Splits
from datamodules.preparing.viewer import Viewer
from datamodules.targets.classes import UNLABELLED, are_class_numbers, encode_labels, label_array
from datamodules.user_datasets import stored
from datamodules.user_datasets.eval_transform import SAME, refuse_random_validation, with_transform
from datamodules.user_datasets.sampler import SamplerOrder, unsharded


class UserDatasets(Kind):
    """A split's data is the user's object, whose samples are not read until batches are."""

    flag_kinds = (OVERLAP,)

    def __init__(
        self,
        train: Any,
        val: Any,
        test: Any,
        labels: Any,
        sampler: Iterable[int] | None,
        collate_fn: Callable | None,
        predict: Any,
        num_classes: int | None,
        shard_streams: bool | None,
        eval_transform: Callable | str | None,
    ) -> None:
        given: dict[Split, Any] = {"train": train, "val": val, "test": test, "predict": predict}
        self.streams = {split: data for split, data in given.items() if _is_stream(data)}
        self.datasets = {
            split: _indexed(split, data)
            for split, data in given.items()
            if split not in self.streams and (data is not None or split == "train")
        }
        self.sampler, self.collate_fn = unsharded(sampler), collate_fn
        if collate_fn is not None and not callable(collate_fn):
            raise DataError(f"collate_fn must be a function, not {collate_fn!r}.")
        if not callable(eval_transform) and eval_transform not in (None, SAME):
            raise DataError(
                f"eval_transform must be a function or {SAME!r}, not {eval_transform!r}."
            )
        self.eval_transform = eval_transform if callable(eval_transform) else None
        self._may_validate_randomly = eval_transform == SAME
        self.shard_streams = checks.one_of("shard_streams", shard_streams, (None, True, False))
        self._given_classes = checks.optional_whole_number("num_classes", num_classes) or 0
        self._train, self.streamed = train, tuple(self.streams)
        self._has_given_labels = labels is not None
        self._labels = None if labels is None else label_array(labels)
        if "train" in self.datasets and self._labels is None:
            self._labels = stored.stored_labels(train)
        elif "train" in self.datasets and len(labels) != len(train):
            raise DataError(f"labels has {len(labels):,} values for {len(train):,} samples.")
        self._encoded: tuple[list[Any], np.ndarray | None] | None = None

    def check_settings(self, settings: Settings) -> None:
        rule, balances = settings.split_rule, settings.classes.balance != "none"
        needing_an_index = {
            "val_split": rule.val_split,
            "fold": rule.fold is not None,
            "subset": settings.subset is not None,
            "balance": balances,
            "sampler": self.sampler is not None,
            "labels": self._labels is not None,
            "exclude": settings.exclusions,
            "scorers": settings.scorers,
        }
        for name, is_given in needing_an_index.items():
            if is_given and "train" in self.streams:
                raise DataError(
                    f"{name} needs training data with a length and an index, but train is a "
                    "stream. Use the stream's own means (take, skip, filter), or load it in full."
                )
        if "predict" in self.streams:
            raise DataError("predict needs data with an index, since its batches carry each row's.")
        if "val" in self.streams and rule.fold is not None:
            raise DataError("fold and val both give the validation data. Leave one out.")
        if self.sampler is not None and balances:
            raise DataError("sampler and balance both decide the order: give only one of them.")
        given = self.datasets.keys() | self.streams.keys()
        evaluates = given != {"train"} or ("train" in self.datasets and self._holds_out(settings))
        if evaluates and _normalises(settings.classes.operations):
            raise DataError(
                "augment holds a Normalize, but acts on training alone, so evaluation would be "
                "scaled otherwise. Normalise in the data sets' transforms, or in the model."
            )

    def describe(self, settings: Settings, restored: Restored) -> dict[str, Any]:
        return {"classes": self.encoded(settings)[0]} if self._uses_classes(settings) else {}

    def open(self, context: Context) -> Splits:
        settings, report = context.settings, context.report
        if self.streams:
            report.note(f"Streamed in its own order, and not counted: {', '.join(self.streams)}.")
        labels = {}
        if self._uses_classes(settings):
            classes, labels["train"] = self.encoded(settings)
            # Samples carry their own class numbers, so the last classes may be missing from them.
            trained = list(context.classes)[: None if self._has_given_labels else len(classes)]
            if not context.only_predicts and classes != trained:
                context.restored.refuse_other_classes(classes)
        splits: Splits = {}
        for split, data in self.datasets.items():
            whole = SplitData(data, Rows(len(data)), Numbered(split, len(data)), labels.get(split))
            splits[split] = whole if split == "predict" else _labelled(whole, split, report)
        if "train" not in splits:
            return splits
        holds_out = self._holds_out(settings) and not context.only_predicts
        return stored.with_identities(splits, holds_out, settings.cache, report)

    def viewer(self, items: Splits, context: Context) -> Viewer:
        return DatasetViewer(items, context.classes)

    def notes(self, prepared: Prepared) -> Iterator[str]:
        if self.eval_transform is None:
            return
        given = {split: data.data for split, data in prepared.splits.items()} | self.streams
        replaced = [name for name, data in given.items() if self._for_split(name, data) is not data]
        if not replaced or (given.get("val") is self._train and "val" not in replaced):
            raise DataError(
                "eval_transform takes the place of a data set's `transform`, but the data to "
                "evaluate has none. Keep its transform in that attribute, or leave eval_transform "
                "out and give val."
            )
        yield f"eval_transform takes the place of the transform in: {', '.join(replaced)}."

    def batches(self, split: Split, prepared: Prepared, run: Run) -> Batches:
        settings = prepared.settings
        if split in self.streams:
            samples = self._for_split(split, self.streams[split])
            batching = settings.batch_size, settings.seed, settings.drop_last, self.collate_fn
            return Batches(Stream(samples, split, *batching, self.shard_streams))
        data, order = prepared.split(split), None
        if split == "train" and self.sampler is not None:
            order = SamplerOrder(self.sampler, data.rows, len(data.data))
        data = replace(data, data=self._for_split(split, data.data))
        source = self._source(split, data, prepared)
        if split == "val" and self._holds_out(settings) and not self._may_validate_randomly:
            in_worker = settings.workers.num_workers != 0 and not source.prefers_no_workers
            refuse_random_validation(self._train, data.rows, self.eval_transform, in_worker)
            self._may_validate_randomly = True  # Trying once is enough.
        is_whole = len(data.rows) == len(data.data)
        dataset = data.data if is_whole else Subset(data.data, RowList(data.rows))
        return Batches(source, order, dataset=dataset)

    def encoded(self, settings: Settings) -> tuple[list[Any], np.ndarray | None]:
        """The classes, and each training sample's place among them."""
        if self._encoded is None:
            self._encoded = self._encode(settings.workers)
        return self._encoded

    def _uses_classes(self, settings: Settings) -> bool:
        classes = settings.classes
        return self._labels is not None or classes.balance != "none" or classes.mixes_labels

    def _holds_out(self, settings: Settings) -> bool:
        has_val = "val" in self.datasets or "val" in self.streams
        return not has_val and settings.split_rule.val_split != 0

    def _for_split(self, split: Split, dataset: Any) -> Any:
        """In evaluation, a copy with `eval_transform`, unless the data has no transform."""
        if split == "train" or self.eval_transform is None:
            return dataset
        return with_transform(dataset, self.eval_transform)

    def _encode(self, workers: WorkerSettings) -> tuple[list[Any], np.ndarray | None]:
        labels = self._labels
        if labels is None and "train" in self.datasets:
            labels = self._read_labels(workers)
        names = stored.stored_class_names(self._train)
        count = self._given_classes
        if labels is not None:
            known = (
                labels[labels != UNLABELLED] if self._marks_unlabelled(labels, names) else labels
            )
            if not len(known) or not are_class_numbers(known):
                return encode_labels(labels)
            count, labels = max(count, int(known.max()) + 1), labels.astype(np.int64)
        return names if len(names) >= count else list(range(count)), labels

    def _marks_unlabelled(self, labels: np.ndarray, names: list[str]) -> bool:
        """-1 is no class if `datasets` says so, or if the declared classes are there without it."""
        if labels.dtype.kind != "i" or labels.min() != UNLABELLED:
            return False
        is_spare = labels.max() + 1 == (len(names) or self._given_classes)
        return bool(is_spare or len(stored.unlabelled_rows(self._train)))

    def _read_labels(self, workers: WorkerSettings) -> np.ndarray | None:
        """The last resort: one pass over the training data."""
        train = self.datasets["train"]
        source = DatasetSource(train, Numbered("train", len(train)), _labels_of)
        plan = Plan(EveryRow(Rows(len(train)), shuffle=False), "val", batch_size=256)
        labels = []
        with closing(Loader(source, plan, workers)) as loader:
            for batch in loader:
                if None in batch:
                    return None
                labels += batch
        return np.array(labels)

    def _source(self, split: Split, data: SplitData[Any], prepared: Prepared) -> Source:
        settings, workers = prepared.settings, prepared.settings.workers
        if type(data.data) is TensorDataset and self.collate_fn is None:
            return TensorSource(data.data)
        source = DatasetSource(data.data, data.names, self.collate_fn)
        if source.prefers_no_workers and workers.num_workers != 0:
            prepared.report.note(
                f"The {split} data holds a file that is open for reading and writing. Workers "
                "would share its position, so they are used only if you set num_workers."
            )
        wants_threads = workers.worker_type == "thread" and workers.num_workers != 0
        if wants_threads and not source.allow_threads(data.rows.spread(settings.batch_size)):
            prepared.report.note(
                f"The {split} data draws random numbers or holds a file, so it uses processes."
            )
        return source


class DatasetViewer(Viewer):
    def figure(self, split: SplitData[Any], row: int, issue: str) -> Any:
        if issue == "excluded":  # It may be excluded because reading it fails.
            return None
        with global_random.seeded(0):
            return self.data(split, row)


def _labelled(data: SplitData[Any], split: Split, report: Report) -> SplitData[Any]:
    """Without the samples that are marked as unlabelled. They can still be predicted."""
    if data.labels is None:
        rows = stored.unlabelled_rows(data.data)
    else:
        rows = np.flatnonzero(data.labels == UNLABELLED)
    if not len(rows):
        return data
    if len(rows) == len(data.rows):
        report.note(f"No {split} sample has a label: all are -1, so do not compute a loss on them.")
        return data
    report.add(
        "unlabelled", "dropped", split, data.names_of(rows), "its label is -1", requested=True
    )
    return replace(data.without(rows), rows_to_predict=data.rows)


def _normalises(operations: Iterable[Augmentation]) -> bool:
    return any(
        isinstance(operation, Normalize) or _normalises(getattr(operation, "ops", ()))
        for operation in operations
    )


def _indexed(name: str, data: Any) -> Any:
    has_index = hasattr(data, "__len__") and hasattr(data, "__getitem__")
    is_keyed = hasattr(data, "iloc") or (isinstance(data, Mapping) and 0 not in data)
    if not has_index or is_keyed or isinstance(data, str | bytes):
        raise DataError(
            f"{name} must be a Dataset whose index gives a sample, or an IterableDataset, not a "
            f"{type(data).__name__}. Pick one split of a dict, and give tables to MemmapDataModule."
        )
    return data


def _is_stream(data: Any) -> bool:
    return isinstance(data, IterableDataset) or is_datasets_stream(data)


def _labels_of(samples: list[Any]) -> list[Any]:
    """A `collate_fn` that keeps only each sample's class, or None where it has no single one."""
    return [_label_of(sample) for sample in samples]


def _label_of(sample: Any) -> int | str | None:
    label: Any = None
    if isinstance(sample, Mapping):
        label = next((sample[key] for key in LABEL_KEYS if key in sample), None)
    elif isinstance(sample, tuple | list) and len(sample) > 1:
        label = sample[1]
    if getattr(label, "shape", None) in ((), (1,)):
        label = label.item()
    return label if isinstance(label, int | str) else None
