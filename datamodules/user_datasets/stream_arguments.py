"""Which data is a stream, and which arguments a stream cannot serve."""

from collections.abc import Collection
from typing import Any

from torch.utils.data import IterableDataset

from datamodules.errors import DataError
from datamodules.loading.streams.datasets_streams import is_datasets_stream
from datamodules.preparing.settings import Settings


def is_stream(data: Any) -> bool:
    return isinstance(data, IterableDataset) or is_datasets_stream(data)


def refuse_what_streams_lack(
    streamed: Collection[str], settings: Settings, has_sampler: bool, has_labels: bool
) -> None:
    rule = settings.split_rule
    if "predict" in streamed:
        raise DataError("predict needs data with an index, since its batches carry each row's.")
    if "val" in streamed and rule.fold is not None:
        raise DataError("fold and val both give the validation data. Leave one out.")
    given = {
        "val_split": bool(rule.val_split),
        "fold": rule.fold is not None,
        "subset": settings.subset is not None,
        "balance": settings.classes.balance != "none",
        "sampler": has_sampler,
        "labels": has_labels,
        "exclude": bool(settings.exclusions),
        "scorers": bool(settings.scorers),
    }
    for name, is_given in given.items():
        if is_given and "train" in streamed:
            raise DataError(
                f"{name} needs training data with a length and an index, but train is a stream. "
                "Use the stream's own means (take, skip, filter), or load it in full."
            )
