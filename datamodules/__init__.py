"""PyTorch Lightning DataModules that give right batches by default, and give them fast."""

import importlib
import importlib.util
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from datamodules.base import BaseDataModule
    from datamodules.chat_sft import ChatSFTDataModule
    from datamodules.cifar10 import CIFAR10DataModule
    from datamodules.dataset import DatasetDataModule
    from datamodules.detection import DetectionDataModule
    from datamodules.errors import DataError
    from datamodules.image_caption import ImageCaptionDataModule
    from datamodules.image_folder import ImageFolderDataModule
    from datamodules.loading.rows import Rows
    from datamodules.loading.source import Source
    from datamodules.memmap import MemmapDataModule
    from datamodules.preference import PreferenceDataModule
    from datamodules.preparing.class_settings import ClassArguments
    from datamodules.preparing.kind import Batches, Kind
    from datamodules.preparing.scoring import Sample, Scorer
    from datamodules.preparing.split_data import Identities, SplitData
    from datamodules.segmentation import SegmentationDataModule
    from datamodules.targets.sampler import BalancedSampler
    from datamodules.token import TokenDataModule
    from datamodules.tuning.monitor import DataWaitMonitor

__all__ = [
    "BalancedSampler",
    "BaseDataModule",
    "Batches",
    "CIFAR10DataModule",
    "ChatSFTDataModule",
    "ClassArguments",
    "DataError",
    "DataWaitMonitor",
    "DatasetDataModule",
    "DetectionDataModule",
    "Identities",
    "ImageCaptionDataModule",
    "ImageFolderDataModule",
    "Kind",
    "MemmapDataModule",
    "PreferenceDataModule",
    "Rows",
    "Sample",
    "Scorer",
    "SegmentationDataModule",
    "Source",
    "SplitData",
    "TokenDataModule",
]

# Imported on first use, so that `datamodules cache` and `--help` need not wait for torch.
_HOMES = {
    "BalancedSampler": "targets.sampler",
    "BaseDataModule": "base",
    "Batches": "preparing.kind",
    "CIFAR10DataModule": "cifar10",
    "ChatSFTDataModule": "chat_sft",
    "ClassArguments": "preparing.class_settings",
    "DataError": "errors",
    "DataWaitMonitor": "tuning.monitor",
    "DatasetDataModule": "dataset",
    "DetectionDataModule": "detection",
    "Identities": "preparing.split_data",
    "ImageCaptionDataModule": "image_caption",
    "ImageFolderDataModule": "image_folder",
    "Kind": "preparing.kind",
    "MemmapDataModule": "memmap",
    "PreferenceDataModule": "preference",
    "Rows": "loading.rows",
    "Sample": "preparing.scoring",
    "Scorer": "preparing.scoring",
    "SegmentationDataModule": "segmentation",
    "Source": "loading.source",
    "SplitData": "preparing.split_data",
    "TokenDataModule": "token",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__


def _refuse_hidden_augment() -> None:
    from importlib.machinery import PathFinder

    spec = importlib.util.find_spec("augment")
    if spec and not PathFinder.find_spec("kernels", spec.submodule_search_locations or []):
        raise ImportError(
            f"{spec.origin or 'A folder named augment'} hides the `augment` package that "
            "datamodules needs. Rename it."
        )


_refuse_hidden_augment()
