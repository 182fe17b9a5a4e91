"""The split, balancing, mixing, loading and resuming for any torch `Dataset`."""

from collections.abc import Callable, Iterable
from typing import Any

from datamodules.base import BaseDataModule
from datamodules.preparing.class_settings import ClassArguments
from datamodules.user_datasets.kind import UserDatasets


class DatasetDataModule(ClassArguments, BaseDataModule):
    """Batches from your own `Dataset` or stream, in place of a `DataLoader`.

    It adds a validation split, balancing, mixing, sharding across ranks and exact resuming.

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
        num_classes: The number of classes. It is needed for a stream that does not name them, or
            if the last class has no samples.
        shard_streams: False says that a stream shards itself, by rank and by worker. By default
            it is sharded here, after a check that it begins alike on all ranks; True skips that.
        eval_transform: Takes the place of the data set's `transform` in evaluation, on a copy.
            It is needed when validation is held out from a `train` that augments. "same" says
            that validation is meant to be as random as training.
    """

    kind_type = UserDatasets
    location_arguments = ("labels",)

    train: Any
    val: Any = None
    test: Any = None
    labels: Any = None
    sampler: Iterable[int] | None = None
    collate_fn: Callable | None = None
    predict: Any = None
    num_classes: int | None = None  # type: ignore[assignment]
    shard_streams: bool | None = None
    eval_transform: Callable | str | None = None

    @property
    def classes(self) -> list[Any]:
        """The class names in label order. Without stored labels, every sample is read once."""
        return super().classes or self._data_state.kind.encoded(self.checked_settings)[0]
