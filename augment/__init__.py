"""Augmentations for whole batches, with a draw for each sample, on a CPU or a GPU."""

from augment.base import Augmentation, FieldAugmentation
from augment.checks import AugmentError
from augment.color import Brightness, ColorJitter, Contrast, Saturation
from augment.compose import Compose, OneOf
from augment.cutout import Cutout
from augment.geometry import Affine, Crop, Flip, Rotate
from augment.mixing import CutMix, MixUp, Mosaic
from augment.normalize import Normalize
from augment.text import ReorderSentences, ReplaceSynonyms, TextAugmentation
from augment.trivial import TrivialAugment

__all__ = [
    "Affine",
    "AugmentError",
    "Augmentation",
    "Brightness",
    "ColorJitter",
    "Compose",
    "Contrast",
    "Crop",
    "CutMix",
    "Cutout",
    "FieldAugmentation",
    "Flip",
    "MixUp",
    "Mosaic",
    "Normalize",
    "OneOf",
    "ReorderSentences",
    "ReplaceSynonyms",
    "Rotate",
    "Saturation",
    "TextAugmentation",
    "TrivialAugment",
]
