"""Batches and operations that the augmentation tests share."""

import numpy as np
import torch

import augment as A

EVERY_OP = [
    A.Crop(padding=3, fill=1),
    A.Crop(size=(5, 6), padding=2, padding_mode="reflect"),
    A.Crop(padding=2, padding_mode="edge"),
    A.Flip(),
    A.Flip(vertical=True),
    A.Rotate(40),
    A.Affine(20, 0.2, 0.3, 10, 5, fill=1),
    A.Brightness(),
    A.Contrast(),
    A.Saturation(),
    A.ColorJitter(p=0.8),
    A.Cutout(4),
    A.MixUp(1.0, num_classes=10),
    A.CutMix(num_classes=10),
    A.Mosaic(num_classes=10, p=0.8),
    A.TrivialAugment(interpolation="bilinear"),
    A.RandAugment(),
    A.AutoAugment("3a"),
    A.RandomErasing(0.6, count=2),
    A.GaussianBlur(p=0.7),
    A.Grayscale(0.5),
    A.Solarize(p=0.5),
    A.Hue(0.4),
    A.OneOf([A.MixUp(num_classes=10), A.CutMix(), A.Flip()]),
    A.Compose([A.Crop(), A.Flip(), A.CutMix(), A.MixUp()]).with_num_classes(10),
]


def name_of(op):
    return type(op).__name__


def rng(seed=0):
    return np.random.default_rng(seed)


def noise(count=6, channels=3, height=13, width=18, dtype=torch.uint8, channels_last=False):
    x = torch.from_numpy(rng(7).integers(256, size=(count, channels, height, width), dtype="uint8"))
    x = x if dtype == torch.uint8 else (x / 255).to(dtype)
    return x.contiguous(memory_format=torch.channels_last) if channels_last else x


def labels(count=6):
    return torch.arange(count) % 10


def flat(count, height, width, channels=3):
    """Images whose every value is their class, and those classes."""
    y = torch.arange(count)
    return y.byte().view(-1, 1, 1, 1).repeat(1, channels, height, width), y


def levels_apart(a, b):
    """The differences between two batches, in 255ths of the range from black to white."""
    assert (a.shape, a.dtype) == (b.shape, b.dtype)
    return (a.double() - b.double()).abs() * (1 if a.dtype == torch.uint8 else 255)
