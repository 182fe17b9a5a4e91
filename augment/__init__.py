"""Augmentations for whole batches, with a draw for each sample, on a CPU or a GPU."""

from augment.base import Augmentation, FieldAugmentation
from augment.blur import GaussianBlur
from augment.checks import AugmentError
from augment.color import Brightness, ColorJitter, Contrast, Grayscale, Hue, Saturation, Solarize
from augment.compose import Compose, OneOf
from augment.cutout import Cutout
from augment.erasing import RandomErasing
from augment.geometry import Affine, Crop, Flip, Rotate
from augment.mixing import CutMix, MixUp, Mosaic
from augment.normalize import Normalize
from augment.policies.timm_policies import AutoAugment, RandAugment
from augment.policies.trivial import TrivialAugment
from augment.text import ReorderSentences, ReplaceSynonyms, TextAugmentation

__all__ = [
    "Affine",
    "AugmentError",
    "Augmentation",
    "AutoAugment",
    "Brightness",
    "ColorJitter",
    "Compose",
    "Contrast",
    "Crop",
    "CutMix",
    "Cutout",
    "FieldAugmentation",
    "Flip",
    "GaussianBlur",
    "Grayscale",
    "Hue",
    "MixUp",
    "Mosaic",
    "Normalize",
    "OneOf",
    "RandAugment",
    "RandomErasing",
    "ReorderSentences",
    "ReplaceSynonyms",
    "Rotate",
    "Saturation",
    "Solarize",
    "TextAugmentation",
    "TrivialAugment",
]
