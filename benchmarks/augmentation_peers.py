"""The augmentations of other libraries, each set up to make a finished batch as fast as it can.

Conversions to a library's own input type happen before the clock starts. Per-image libraries
stack uint8 images and normalise the whole batch in place, unless they have a faster way.
"""

import os
from importlib.util import find_spec

import numpy as np
import torch

os.environ.setdefault("NO_ALBUMENTATIONS_UPDATE", "1")

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
NUM_CLASSES = 10
TIMM_DEFAULT = "timm, one draw a batch"
TIMM_COLLATE = "timm, uint8 collate, one draw a batch"


def installed():
    return [name for name in LIBRARIES if find_spec(name)]


def offering(name, x, y):
    """The peers' ways to apply the operation `name` to the batch, by label."""
    usable = [library for library in installed() if x.is_cpu or library in ("timm", "kornia")]
    return {key: way for library in usable for key, way in LIBRARIES[library](name, x, y).items()}


def normalizer(device, white=255):
    mean, std = (torch.tensor(values, device=device).view(1, 3, 1, 1) for values in (MEAN, STD))
    scale, shift = 1 / (white * std), -mean / std

    def normalize(x):
        x = x.to(torch.float32, memory_format=torch.contiguous_format, copy=white == 255)
        return x.mul_(scale).add_(shift)

    return normalize


def stacked(arrays):
    return torch.from_numpy(np.stack(arrays)).permute(0, 3, 1, 2)


def torchvision_ways(name, x, y):
    from torchvision.transforms import InterpolationMode, v2

    bilinear = InterpolationMode.BILINEAR
    op = {
        "Crop": v2.RandomCrop(x.shape[2], padding=4),
        "Flip": v2.RandomHorizontalFlip(),
        "Rotate": v2.RandomRotation(30, bilinear),
        "Affine": v2.RandomAffine(20, (0.1, 0.1), (0.8, 1.2), 10, bilinear),
        "Brightness": v2.ColorJitter(brightness=0.4),
        "Contrast": v2.ColorJitter(contrast=0.4),
        "Saturation": v2.ColorJitter(saturation=0.4),
        "ColorJitter": v2.ColorJitter(0.4, 0.4, 0.4),
        "Cutout": v2.RandomErasing(1, (0.2, 0.2), (1, 1)),
        "TrivialAugment": v2.TrivialAugmentWide(),
    }.get(name)
    if op is None:
        return {}
    normalize, tensors = normalizer(x.device), list(x)
    ways = {"torchvision": lambda: normalize(torch.stack([op(image) for image in tensors]))}
    if name != "Cutout":
        images = [v2.functional.to_pil_image(image) for image in x]
        ways["torchvision, Pillow"] = lambda: normalize(stacked([op(image) for image in images]))
    return ways


def timm_ways(name, x, y):
    from timm.data import FastCollateMixup, Mixup
    from timm.data.random_erasing import RandomErasing

    normalize = normalizer(x.device)
    if name == "Cutout":
        erase = RandomErasing(1, 0.2, 0.2, 1, device=x.device)
        return {"timm": lambda: erase(normalize(x))}
    if name not in ("MixUp", "CutMix"):
        return {}
    alphas = (0.2, 0) if name == "MixUp" else (0, 1.0)

    def on_floats(mode):
        mix = Mixup(*alphas, mode=mode, num_classes=NUM_CLASSES)
        return lambda: mix(normalize(x), y)[0]

    def on_uint8(mode):
        collate = FastCollateMixup(*alphas, mode=mode, num_classes=NUM_CLASSES)
        samples = list(zip(x.numpy(), y.tolist(), strict=True))
        return lambda: normalize(collate(samples)[0])

    ways = {"timm": on_floats("elem"), TIMM_DEFAULT: on_floats("batch")}
    if x.is_cpu:
        ways |= {"timm, uint8 collate": on_uint8("elem"), TIMM_COLLATE: on_uint8("batch")}
    return ways


def kornia_ways(name, x, y):
    import kornia.augmentation as K

    factors, size = (0.6, 1.4), tuple(x.shape[2:])
    build = {
        "Crop": lambda: K.RandomCrop(size, padding=4),
        "Flip": K.RandomHorizontalFlip,
        "Rotate": lambda: K.RandomRotation(30, p=1),
        "Affine": lambda: K.RandomAffine(20, (0.1, 0.1), (0.8, 1.2), 10, p=1),
        "Brightness": lambda: K.RandomBrightness(factors),
        "Contrast": lambda: K.RandomContrast(factors),
        "Saturation": lambda: K.RandomSaturation(factors),
        "ColorJitter": lambda: K.ColorJitter(0.4, 0.4, 0.4),
        "Cutout": lambda: K.RandomErasing((0.2, 0.2), (1, 1), p=1),
        "MixUp": lambda: K.RandomMixUpV2(data_keys=["input"]),
        "CutMix": lambda: K.RandomCutMixV2(data_keys=["input"]),
        "Mosaic": lambda: K.RandomMosaic(size, p=1, data_keys=["input"]),
    }.get(name)
    if build is None:
        return {}
    op, normalize = build(), normalizer(x.device, white=1)
    return {"kornia": lambda: normalize(op(x.float().div_(255)))}


def albumentations_ways(name, x, y):
    import albumentations as A

    side, factors = x.shape[2], (0.6, 1.4)
    build = {
        "Crop": lambda: [A.Pad(4), A.RandomCrop(side, side)],
        "Flip": lambda: [A.HorizontalFlip()],
        "Rotate": lambda: [A.Rotate(30, p=1)],
        "Affine": lambda: [A.Affine((0.8, 1.2), (-0.1, 0.1), None, (-20, 20), (-10, 10), p=1)],
        "Brightness": lambda: [A.RandomBrightnessContrast(0.4, 0, p=1)],
        "Contrast": lambda: [A.RandomBrightnessContrast(0, 0.4, p=1)],
        "Saturation": lambda: [A.ColorJitter((1, 1), (1, 1), factors, (0, 0), p=1)],
        "ColorJitter": lambda: [A.ColorJitter(factors, factors, factors, (0, 0), p=1)],
        "Cutout": lambda: [A.CoarseDropout((1, 1), (0.45, 0.45), (0.45, 0.45), p=1)],
        "Mosaic": lambda: [A.Mosaic(target_size=(side, side), cell_shape=(side, side), p=1)],
    }.get(name)
    if build is None:
        return {}
    ops, normalize, own_normalize = build(), normalizer(x.device), A.Normalize(MEAN, STD)
    images = list(x.permute(0, 2, 3, 1).contiguous().numpy())
    extra = {"mosaic_metadata": [{"image": i} for i in images[:3]]} if name == "Mosaic" else {}

    def augmented(image):
        for op in ops:  # Called directly, which skips the checks in Compose.
            image = op(image=image, **extra)["image"]
        return image

    def normalized_one_by_one():
        return stacked([own_normalize(image=augmented(image))["image"] for image in images])

    return {
        "albumentations": lambda: normalize(stacked([augmented(image) for image in images])),
        "albumentations, own Normalize": normalized_one_by_one,
    }


LIBRARIES = {
    "torchvision": torchvision_ways,
    "timm": timm_ways,
    "kornia": kornia_ways,
    "albumentations": albumentations_ways,
}
