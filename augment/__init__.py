"""Augmentations for whole batches, with a draw for each sample, on a CPU or a GPU."""

from augment.base import Augmentation
from augment.compose import Compose, OneOf
from augment.errors import AugmentError
from augment.mixing import CutMix, MixUp
from augment.normalize import Normalize

__all__ = ["AugmentError", "Augmentation", "Compose", "CutMix", "MixUp", "Normalize", "OneOf"]
