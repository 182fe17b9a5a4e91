"""Balancing and batch augmentation, for data with classes."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, Self, get_args

import numpy as np
import torch

from augment import Augmentation, CutMix, MixUp, OneOf
from datamodules.common import checks
from datamodules.errors import DataError
from datamodules.loading.augmented import BatchAugmenter
from datamodules.loading.order import Balance, balanced_counts
from datamodules.loading.run import Run
from datamodules.preparing.arguments import ArgumentGroup
from datamodules.preparing.split_data import SplitData

_IMBALANCE_WORTH_A_NOTE = 3


class ClassArguments(ArgumentGroup):
    """The arguments of DataModules whose samples may have classes.

    Args:
        balance: "oversample" draws every class equally often, and "sqrt" by the square root of
            its size; both keep the epoch's length. "undersample" draws as many of each as the
            rarest has.
        mixup: The Beta alpha of MixUp, or 0 for none.
        cutmix: The Beta alpha of CutMix, or 0 for none. With both, one is drawn for each batch.
        augment: Further batch augmentations from `augment`, applied before mixup and cutmix.
        mix_off_epochs: Switch mixing off for this many of the Trainer's last epochs.
    """

    _: KW_ONLY
    balance: Balance = "none"
    mixup: float = 0.0
    cutmix: float = 0.0
    augment: list[Augmentation] | None = None
    mix_off_epochs: int = 0


@dataclass(frozen=True)
class ClassSettings:
    """`ClassArguments`, checked. The defaults neither balance nor augment.

    Attributes:
        operations: The augmentations of training, mixup and cutmix included.
    """

    balance: Balance = "none"
    operations: Sequence[Augmentation] = ()
    mix_off_epochs: int = 0

    @classmethod
    def check(cls, given: ClassArguments) -> Self:
        listed = given.augment if isinstance(given.augment, list | tuple) else [given.augment]
        operations = [operation for operation in listed if operation is not None]
        for operation in operations:
            if not isinstance(operation, Augmentation):
                raise DataError(
                    "augment takes batch augmentations from the `augment` package, not "
                    f"{operation!r}. A torchvision or albumentations pipeline goes in transform."
                )
        mixing: list[Augmentation] = []
        if alpha := checks.number("mixup", given.mixup):
            mixing.append(MixUp(alpha))
        if alpha := checks.number("cutmix", given.cutmix):
            mixing.append(CutMix(alpha))
        operations += [OneOf(mixing)] if len(mixing) > 1 else mixing
        return cls(
            checks.one_of("balance", given.balance, get_args(Balance)),
            operations,
            checks.whole_number("mix_off_epochs", given.mix_off_epochs, least=0),
        )

    @property
    def mixes_labels(self) -> bool:
        return any(operation.mixes_labels for operation in self.operations)

    def balanced_totals(self, train: SplitData[Any], num_classes: int) -> np.ndarray:
        """The samples, pixels or boxes of each class in an epoch."""
        counts = train.class_counts(num_classes)
        quotas = balanced_counts(counts, self.balance)
        if train.amounts is None or train.labels is None:
            return quotas
        rows = train.rows.array()
        return train.amounts.totals(rows, (quotas / np.maximum(counts, 1))[train.labels[rows]])

    def weights(self, train: SplitData[Any], num_classes: int) -> torch.Tensor:
        """Loss weights that even out the imbalance that `balance` leaves."""
        counts = self.balanced_totals(train, num_classes)
        even = counts.sum() / np.count_nonzero(counts)
        return torch.tensor(even / np.where(counts > 0, counts, even), dtype=torch.float32)

    def augmenter(
        self, training: bool, num_classes: int, run: Run, then: Sequence[Augmentation]
    ) -> BatchAugmenter | None:
        """The augmentations, if this is for training, followed in any case by `then`."""
        operations = self.operations if training else []
        if self.mixes_labels and num_classes:
            operations = [operation.with_num_classes(num_classes) for operation in operations]
        if not operations and not then:
            return None
        return BatchAugmenter([*operations, *then], self.mix_until(run) if training else None)

    def mix_until(self, run: Run) -> int | None:
        if not self.mix_off_epochs or run.epoch is None:
            return None
        if run.max_epochs in (None, -1):
            raise DataError("mix_off_epochs counts back from max_epochs: give the Trainer one.")
        return (run.max_epochs or 0) - self.mix_off_epochs

    def notes(self, train: SplitData[Any], classes: Sequence[Any]) -> list[str]:
        """What the summary says of the training split's classes."""
        counts = train.class_totals(len(classes))
        if not counts.any():
            return []
        fewest, most = counts[counts > 0].min(), counts.max()
        sizes = f"{most:,}" if fewest == most else f"{fewest:,} to {most:,}"
        unit = "samples" if train.amounts is None else train.amounts.unit
        counted = "1 class" if len(classes) == 1 else f"{len(classes):,} classes"
        sentence = f"{counted} of {sizes} training {unit}"
        if self.balance != "none":
            notes = [f"{sentence}, balance={self.balance}."]
        elif most >= _IMBALANCE_WORTH_A_NOTE * fewest:
            notes = [f"{sentence}. See balance and class_weights."]
        else:
            notes = [f"{sentence}."]
        if empty := [str(classes[label]) for label in np.flatnonzero(counts == 0).tolist()]:
            notes.append(f"{len(empty):,} classes have no training sample: {', '.join(empty[:5])}.")
        if self.mixes_labels and train.amounts is None:
            notes.append("Training labels are soft: give accuracy metrics y.argmax(1).")
        return notes
