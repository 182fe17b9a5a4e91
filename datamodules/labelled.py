"""What DataModules with classes share: balancing, class weights and batch augmentation."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, get_args

import numpy as np
import torch

from augment import Augmentation, CutMix, MixUp, OneOf
from datamodules.base import BaseDataModule
from datamodules.common import checks
from datamodules.errors import DataError
from datamodules.loading import run
from datamodules.loading.augmented import Augmented, BatchAugmenter
from datamodules.loading.order import Balance, ByQuota, Order, balanced_counts
from datamodules.loading.source import Source, Split
from datamodules.preparing.report import Report
from datamodules.preparing.split_data import SplitData, Splits

_IMBALANCE_WORTH_A_NOTE = 3


class LabelledDataModule(BaseDataModule):
    """A subclass also lists its classes (`_list_classes`), and numbers labels by `classes`.

    Args:
        balance: "oversample" draws every class equally often, and "sqrt" by the square root of
            its size; both keep the epoch's length. "undersample" draws as many of each as the
            rarest has.
        mixup: The Beta alpha of MixUp, or 0 for none.
        cutmix: The Beta alpha of CutMix, or 0 for none. With both, one is drawn for each batch.
        augment: Further batch augmentations from `augment`, applied before mixup and cutmix.
        mix_off_epochs: Switch mixing off for this many of the Trainer's last epochs.
    """

    def __init__(
        self,
        balance: Balance = "none",
        mixup: float = 0.0,
        cutmix: float = 0.0,
        augment: list[Augmentation] | None = None,
        mix_off_epochs: int = 0,
        **options: Any,
    ) -> None:
        super().__init__(**options)
        self.balance = checks.one_of("balance", balance, get_args(Balance))
        self.mixup = checks.number("mixup", mixup)
        self.cutmix = checks.number("cutmix", cutmix)
        self.mix_off_epochs = checks.whole_number("mix_off_epochs", mix_off_epochs, least=0)
        self.augment = list(augment) if isinstance(augment, list | tuple) else [augment]
        self.augment = [op for op in self.augment if op is not None]
        for op in self.augment:
            if not isinstance(op, Augmentation):
                raise DataError(
                    f"augment takes batch augmentations from the `augment` package, not {op!r}. "
                    "A torchvision or albumentations pipeline goes in transform."
                )

    @abstractmethod
    def _list_classes(self) -> Sequence[Any]:
        """The class names as plain values, in label order; empty if there are no classes."""

    @property
    def classes(self) -> list[Any]:
        """Those of a loaded checkpoint, else those of the data."""
        restored = self._restored_fact("classes")
        return list(self._list_classes() if restored is None else restored)

    @property
    def num_classes(self) -> int:
        return len(self.classes)

    @property
    def class_counts(self) -> np.ndarray:
        """Training samples of each class, before balancing."""
        train = self._part("train")
        if train.labels is None:
            raise DataError(
                "Balancing and class weights need one class label for each training sample, "
                "which this data lacks. See the labels argument."
            )
        return train.class_counts(self.num_classes)

    @property
    def class_weights(self) -> torch.Tensor:
        """Loss weights that even out whatever imbalance `balance` leaves. They average 1."""
        counts = balanced_counts(self.class_counts, self.balance)
        even = counts.sum() / np.count_nonzero(counts)
        return torch.tensor(even / np.where(counts > 0, counts, even), dtype=torch.float32)

    def _order(self, split: Split, part: SplitData[Any]) -> Order:
        if split != "train" or self.balance == "none":
            return super()._order(split, part)
        quotas = balanced_counts(self.class_counts, self.balance)
        assert part.labels is not None
        return ByQuota(part.rows, part.labels, quotas, self.shuffle)

    def _training_ops(self) -> list[Augmentation]:
        alphas = ((MixUp, self.mixup), (CutMix, self.cutmix))
        mixing: list[Augmentation] = [op(alpha) for op, alpha in alphas if alpha]
        return [*self.augment, *([OneOf(mixing)] if len(mixing) > 1 else mixing)]

    @property
    def _mixes_labels(self) -> bool:
        return any(op.mixes_labels for op in self._training_ops())

    def _augmenter(self, split: Split, then: Sequence[Augmentation] = ()) -> BatchAugmenter | None:
        """The augmentations in training, and then always `then`."""
        ops = self._training_ops() if split == "train" else []
        if ops and self._mixes_labels and (num_classes := self.num_classes):
            ops = [op.with_num_classes(num_classes) for op in ops]
        return BatchAugmenter([*ops, *then], self._mix_until()) if ops or then else None

    def _augmented(self, source: Source, split: Split, then: Sequence[Augmentation] = ()) -> Source:
        augmenter = self._augmenter(split, then)
        return Augmented(source, augmenter) if augmenter else source

    def _mix_until(self) -> int | None:
        trainer = run.running(self.trainer)
        if not self.mix_off_epochs or trainer is None:
            return None
        if trainer.max_epochs in (None, -1) and trainer.state.fn == "fit":
            raise DataError("mix_off_epochs counts back from max_epochs: give the Trainer one.")
        return (trainer.max_epochs or 0) - self.mix_off_epochs

    def _facts(self) -> dict[str, Any]:
        return {**super()._facts(), "classes": self.classes}

    def _summarise(self, parts: Splits, report: Report) -> None:
        super()._summarise(parts, report)
        train = parts.get("train")
        if train is None or train.labels is None:
            return
        classes = self.classes
        counts = train.class_counts(len(classes))
        fewest, most = counts[counts > 0].min(), counts.max()
        uneven = most >= _IMBALANCE_WORTH_A_NOTE * fewest and self.balance == "none"
        sizes = f"{most:,}" if fewest == most else f"{fewest:,} to {most:,}"
        report.note(
            f"{len(classes):,} classes of {sizes} training samples"
            + (f", balance={self.balance}." if self.balance != "none" else ".")
            + (" See balance and class_weights." if uneven else "")
        )
        if empty := [str(classes[label]) for label in np.flatnonzero(counts == 0)]:
            report.note(f"{len(empty):,} classes have no training sample: {', '.join(empty[:5])}.")
        if self._mixes_labels:
            report.note("Training labels are soft: give accuracy metrics y.argmax(1).")
