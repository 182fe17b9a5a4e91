"""What all kinds of images share: normalisation, memory layout and the user's transforms."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY
from typing import Any, NamedTuple

import numpy as np
import torch

from augment import Augmentation, Normalize
from datamodules.common import checks
from datamodules.errors import DataError
from datamodules.images import finish
from datamodules.images.transform import ReadImage, Scale, TransformSource, UserTransform
from datamodules.loading.source import Source, Split, Step
from datamodules.preparing.arguments import ArgumentGroup
from datamodules.preparing.kind import Batches, Prepared
from datamodules.preparing.restored import Restored
from datamodules.preparing.split_data import SplitData


class ImageArguments(ArgumentGroup):
    """The arguments of DataModules for images.

    Args:
        normalize: "dataset" measures mean and std on the training split. Or "imagenet", "unit"
            (0 to 1), "raw" (uint8, untouched), or (mean, std) on the 0 to 1 scale.
        crop: Crop at random in training. False gives training the evaluation view.
        flip: Mirror half of the training images.
        transform: An albumentations or torchvision pipeline for training, in place of crop and
            flip. If it returns floats they are final, and are not normalised again.
        eval_transform: The same for validation, test and predict.
        channels_last: Hand batches over in channels-last memory, which convolutions like.
    """

    _: KW_ONLY
    normalize: str | Sequence[float | Sequence[float]] = "dataset"
    crop: bool = True
    flip: bool = True
    transform: Any = None
    eval_transform: Any = None
    channels_last: bool = False


class ImageSplit(NamedTuple):
    """What a kind of images supplies of one split.

    Attributes:
        data: The split.
        read_image: A picklable function from a row to its whole image.
        targets: Each row's `y`: int64 class numbers, float32 rows, or None.
    """

    data: SplitData[Any]
    read_image: ReadImage
    targets: np.ndarray | None


class _Appearance(NamedTuple):
    """What a split's images look like to the model."""

    shape: tuple[int, ...]
    scale: Scale | None
    is_final: bool


class ImagePipeline:
    """Turns uint8 pixels into the `x` of a batch."""

    def __init__(self, given: ImageArguments) -> None:
        self.normalize = finish.check_normalize(given.normalize)
        self.crop = checks.switch("crop", given.crop)
        self.flip = checks.switch("flip", given.flip)
        self.channels_last = checks.switch("channels_last", given.channels_last)
        self.transform = _check_transform("transform", given.transform)
        self.eval_transform = _check_transform("eval_transform", given.eval_transform)

    @property
    def has_transform(self) -> bool:
        return self.transform is not None or self.eval_transform is not None

    @property
    def replaced(self) -> list[str]:
        """The statistics of a checkpoint that `normalize` overrules."""
        return [] if self.normalize == "dataset" else ["mean", "std"]

    def check_augmentations(self, operations: Iterable[Augmentation]) -> None:
        """`augment` acts on training alone, and before the normalisation that all splits get."""
        for operation in operations:
            if isinstance(operation, Normalize):
                raise DataError(
                    "augment holds a Normalize, which would scale training images otherwise than "
                    "validation and test images. Take it out, and pass "
                    f"normalize=({list(operation.mean)}, {list(operation.std)})."
                )
            self.check_augmentations(getattr(operation, "ops", ()))

    def is_raw(self, restored: Restored) -> bool:
        """Whether batches stay uint8. The default follows a checkpoint."""
        if self.normalize == "dataset":
            return restored.settings.get("normalize") == repr("raw")
        return self.normalize == "raw"

    def measure(
        self, moments: Callable[[], tuple[np.ndarray, np.ndarray]], channels: int
    ) -> dict[str, Any]:
        """`moments` gives each training image's mean and mean square by channel, from 0 to 1."""
        if self.normalize == "dataset":
            scale = finish.pooled_mean_and_std(*moments())
        elif isinstance(self.normalize, str):
            scale = finish.NAMED_SCALES[self.normalize]
        else:
            scale = self.normalize
        mean, std = (finish.for_channels(values, channels) for values in scale)
        return {"mean": list(mean), "std": list(std)}

    def batches(
        self, split: Split, prepared: Prepared, images: ImageSplit, built_in: Source
    ) -> Batches:
        """`built_in` gives uint8 batches, cropped and flipped, unless a transform replaces it."""
        training = split == "train"
        source = self._transformed(training, prepared, images) or built_in
        looks = self._appearance(training, prepared, images)
        if not training and self.has_transform:
            self._refuse_mismatch(self._appearance(True, prepared, images), looks)
        is_raw = self.is_raw(prepared.restored)
        source.row_bytes = math.prod(looks.shape) * (1 if is_raw else 4)
        last: Augmentation = finish.MemoryLayout(self.channels_last)
        if not looks.is_final and not is_raw:
            assert looks.scale is not None
            mean, std = (finish.for_channels(tuple(v), looks.shape[0]) for v in looks.scale)
            last = Normalize(mean, std, self.channels_last)
        return Batches(source, then=[last], pixel_scale=looks.scale)

    def _transformed(
        self, training: bool, prepared: Prepared, images: ImageSplit
    ) -> TransformSource | None:
        pipeline = self.transform if training else self.eval_transform
        if pipeline is not None:
            transform = UserTransform(pipeline)
            return TransformSource(images.read_image, images.targets, images.data.names, transform)
        used = prepared.restored.settings.get("eval_transform", "None")
        if not training and used != "None":
            raise DataError(
                f"The checkpoint was trained with eval_transform={used:.60}, which it cannot "
                "hold. Give eval_transform again, for example with --config and the same YAML."
            )
        return None

    def _appearance(self, training: bool, prepared: Prepared, images: ImageSplit) -> _Appearance:
        ours: Scale = prepared.statistics["mean"], prepared.statistics["std"]
        if self.is_raw(prepared.restored):
            ours = [0.0], [1 / 255]
        source = self._transformed(training, prepared, images)
        if source is None:
            return _Appearance(image_shape(prepared.metadata), ours, is_final=False)
        first = np.zeros(1, np.int64)
        image = source.images(Step(images.data.rows.take(first), first, "train"))[0]
        if image.dtype == torch.uint8:
            return _Appearance(tuple(image.shape), ours, is_final=False)
        return _Appearance(tuple(image.shape), source.transform.float_scale(image), is_final=True)

    def _refuse_mismatch(self, train: _Appearance, evaluation: _Appearance) -> None:
        if train.shape != evaluation.shape and self.eval_transform is None:
            raise DataError(
                f"transform gives images of shape {train.shape}, but evaluation would get "
                f"{evaluation.shape}. Give an eval_transform too, or make the sizes agree."
            )
        if train.is_final != evaluation.is_final and not _same_scale(train.scale, evaluation.scale):
            given = "transform" if train.is_final else "eval_transform"
            missing = "eval_transform" if train.is_final else "transform"
            raise DataError(
                f"{given} returns floats, which are final, but the other splits would be scaled "
                f"by normalize={self.normalize!r}. Give a matching {missing}, or let {given} "
                "return uint8 images."
            )
        if train.scale and evaluation.scale and not _same_scale(train.scale, evaluation.scale):
            raise DataError(
                f"transform scales images by the mean and std {train.scale}, but eval_transform "
                f"by {evaluation.scale}. Give both the same Normalize."
            )


def image_shape(metadata: Mapping[str, Any]) -> tuple[int, int, int]:
    """Channels, height and width of the built-in view."""
    height, width = metadata["image_size"]
    return metadata["channels"], height, width


def _same_scale(one: Scale | None, other: Scale | None) -> bool:
    if one is None or other is None:
        return False
    return all(np.allclose(a, b, atol=1e-4) for a, b in zip(one, other, strict=True))


def _check_transform(name: str, transform: Any) -> Callable[..., Any] | None:
    if transform is not None and not callable(transform):
        raise DataError(
            f"{name} must be an albumentations or torchvision pipeline, such as their Compose, "
            f"not a {type(transform).__name__}."
        )
    return transform
