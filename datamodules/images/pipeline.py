"""What all kinds of images share: normalisation, memory layout and the user's transforms."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch

from augment import Augmentation, Normalize
from datamodules.common import checks
from datamodules.common.extras import require_library_of
from datamodules.errors import DataError
from datamodules.images import finish
from datamodules.images.target import ImageData
from datamodules.images.transform import Movable, ReadImage, Scale, TransformSource, UserTransform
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

    machine_arguments: ClassVar[tuple[str, ...]] = ("channels_last",)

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
        targets: Each row's `y`: int64 class numbers, float32 rows, a target that moves, or None.
    """

    data: SplitData[Any]
    read_image: ReadImage
    targets: np.ndarray | Movable | None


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
            return restored.settings.get("normalize") == "raw"
        return self.normalize == "raw"

    def measure(
        self, moments: Callable[[], tuple[np.ndarray, np.ndarray]], channels: int
    ) -> dict[str, Any]:
        """`moments` gives each training image's mean and mean square by channel, from 0 to 1."""
        if self.normalize != "dataset":
            return self.given_statistics(channels)
        mean, std = finish.pooled_mean_and_std(*moments())
        return {"mean": list(mean), "std": list(std)}

    def given_statistics(self, channels: int) -> dict[str, Any]:
        """The mean and std that `normalize` gives, unless it leaves them to the data."""
        if self.normalize == "dataset":
            return {}
        given = self.normalize
        scale = finish.NAMED_SCALES[given] if isinstance(given, str) else given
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
        last = self._last_step(None if looks.is_final or is_raw else looks.scale, looks.shape[0])
        shared = images.data.data
        stored = [shared.store.blobs.spans] if isinstance(shared, ImageData) else []
        return Batches(source, then=[last], pixel_scale=looks.scale, stored=stored)

    def evaluated(
        self, read_image: ReadImage, built_in: Source, restored: Restored, scale: Scale
    ) -> torch.Tensor:
        """Row 0 as evaluation gives it, without the batch's axis. `built_in` gives `x` alone."""
        first = np.zeros(1, np.int64)
        if transform := self._user_transform(False, restored):
            x = transform(read_image(0))[None]
        else:
            x = built_in.read(Step(first, first, "val"))
        is_final = (transform is not None and x.dtype != torch.uint8) or self.is_raw(restored)
        last = self._last_step(None if is_final else scale, x.shape[1])
        return last.apply(x, None, np.random.default_rng(0))[0][0]

    def _last_step(self, scale: Scale | None, channels: int) -> Augmentation:
        if scale is None:
            return finish.MemoryLayout(self.channels_last)
        mean, std = (finish.for_channels(tuple(values), channels) for values in scale)
        return Normalize(mean, std, self.channels_last)

    def _transformed(
        self, training: bool, prepared: Prepared, images: ImageSplit
    ) -> TransformSource | None:
        if transform := self._user_transform(training, prepared.restored):
            return TransformSource(images.read_image, images.targets, images.data.names, transform)
        return None

    def _user_transform(self, training: bool, restored: Restored) -> UserTransform | None:
        pipeline = self.transform if training else self.eval_transform
        if pipeline is not None:
            return UserTransform(pipeline)
        used = restored.settings.get("eval_transform")
        if not training and used is not None:
            raise DataError(
                f"The checkpoint was trained with eval_transform={used!s:.60}, which it cannot "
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
    if isinstance(transform, Mapping):  # The parser passes on a class that it cannot import.
        require_library_of(str(transform.get("class_path")))
    if transform is not None and not callable(transform):
        raise DataError(
            f"{name} must be an albumentations or torchvision pipeline, such as their Compose, "
            f"not a {type(transform).__name__}."
        )
    return transform
