"""Which data is a stream, and which arguments a stream cannot serve."""

from typing import Any

from torch.utils.data import IterableDataset

from datamodules.errors import DataError
from datamodules.loading.streams.reader import is_datasets_stream


def is_stream(data: Any) -> bool:
    return isinstance(data, IterableDataset) or is_datasets_stream(data)


def refuse_what_streams_lack(datamodule: Any, labels: Any) -> None:
    if "predict" in datamodule.streams:
        raise DataError("predict needs data with an index, since its batches carry each row's.")
    if "val" in datamodule.streams and datamodule.fold is not None:
        raise DataError("fold and val both give the validation data. Leave one out.")
    given = {
        "val_split": bool(datamodule.val_split),
        "fold": datamodule.fold is not None,
        "subset": datamodule.subset is not None,
        "balance": datamodule.balance != "none",
        "sampler": datamodule.sampler is not None,
        "labels": labels is not None,
        "exclude": bool(datamodule.exclude),
    }
    for name, is_given in given.items():
        if is_given and "train" in datamodule.streams:
            raise DataError(
                f"{name} needs training data with a length and an index, but train is a stream. "
                "Use the stream's own means (take, skip, filter), or load it in full."
            )
