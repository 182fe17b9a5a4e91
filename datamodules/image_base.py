"""What the image DataModules share: normalisation, layout and the user's transforms."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from augment import Augmentation, Normalize
from datamodules.common import checks
from datamodules.errors import DataError
from datamodules.images import finish
from datamodules.images.transform import ReadImage, Scale, TransformSource, UserTransform
from datamodules.labelled import LabelledDataModule
from datamodules.loading.source import Source, Split, Step
from datamodules.preparing.split_data import SplitData


class _View(NamedTuple):
    """What a split's images look like to the model."""

    shape: tuple[int, ...]
    scale: Scale | None
    is_final: bool


class ImageDataModule(LabelledDataModule):
    """A subclass supplies uint8 pixels; this class finishes them.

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

    def __init__(
        self,
        normalize: str | Sequence[float | Sequence[float]] = "dataset",
        crop: bool = True,
        flip: bool = True,
        transform: Any = None,
        eval_transform: Any = None,
        channels_last: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(**options)
        self.normalize = finish.check_normalize(normalize)
        self.crop = checks.switch("crop", crop)
        self.flip = checks.switch("flip", flip)
        self.channels_last = checks.switch("channels_last", channels_last)
        self.transform = _check_transform("transform", transform)
        self.eval_transform = _check_transform("eval_transform", eval_transform)

    @property
    @abstractmethod
    def image_shape(self) -> tuple[int, int, int]:
        """Channels, height and width of the built-in view."""

    @abstractmethod
    def _pixels(self, split: Split, part: SplitData[Any]) -> Source:
        """The built-in view as `(x, y)` or `x`: uint8 NCHW, cropped and flipped in training."""

    @abstractmethod
    def _image_reader(self, part: SplitData[Any]) -> ReadImage:
        """A picklable function from a row to its whole image: uint8 (height, width, channels)."""

    @abstractmethod
    def _channel_moments(self, part: SplitData[Any]) -> tuple[np.ndarray, np.ndarray]:
        """Mean and mean square, on the 0 to 1 scale, of each image in use: (rows, channels)."""

    def _targets(self, part: SplitData[Any]) -> np.ndarray | None:
        """Each row's `y`: int64 class numbers, float32 rows, or None."""
        return None if part.labels is None else part.labels.astype(np.int64, copy=False)

    @property
    def in_channels(self) -> int:
        return self.image_shape[0]

    @property
    def mean(self) -> tuple[float, ...]:
        """What is subtracted from each channel, on the 0 to 1 scale."""
        return tuple(self.statistics["mean"])

    @property
    def std(self) -> tuple[float, ...]:
        """What each channel is then divided by."""
        return tuple(self.statistics["std"])

    def _measure(self, train: SplitData[Any]) -> dict[str, Any]:
        if self.normalize == "dataset":
            scale = finish.pooled_mean_and_std(*self._channel_moments(train))
        elif isinstance(self.normalize, str):
            scale = finish.NAMED_SCALES[self.normalize]
        else:
            scale = self.normalize
        mean, std = (finish.for_channels(values, self.image_shape[0]) for values in scale)
        return {**super()._measure(train), "mean": list(mean), "std": list(std)}

    def _source(self, split: Split, part: SplitData[Any]) -> Source:
        source = self._transformed(split == "train", part) or self._pixels(split, part)
        view = self._view(split == "train", part)
        if split != "train" and (self.transform is not None or self.eval_transform is not None):
            self._refuse_mismatch(self._view(True, self.parts.get("train", part)), view)
        source.row_bytes = int(np.prod(view.shape)) * (1 if self.normalize == "raw" else 4)
        last: Augmentation = finish.MemoryLayout(self.channels_last)
        if not view.is_final and self.normalize != "raw":
            mean, std = (finish.for_channels(v, view.shape[0]) for v in (self.mean, self.std))
            last = Normalize(mean, std, self.channels_last)
        return self._augmented(source, split, then=[last])

    def _transformed(self, training: bool, part: SplitData[Any]) -> TransformSource | None:
        pipeline = self.transform if training else self.eval_transform
        if pipeline is None:
            used = self._restored.get("settings", {}).get("eval_transform", "None")
            if not training and used != "None":
                raise DataError(
                    f"The checkpoint was trained with eval_transform={used:.60}, which it cannot "
                    "hold. Give eval_transform again, for example with --config and the same YAML."
                )
            return None
        reader = self._image_reader(part)
        return TransformSource(reader, self._targets(part), part.names, UserTransform(pipeline))

    def _view(self, training: bool, part: SplitData[Any]) -> _View:
        ours = ([0.0], [1 / 255]) if self.normalize == "raw" else (self.mean, self.std)
        source = self._transformed(training, part)
        if source is None:
            return _View(self.image_shape, ours, is_final=False)
        first = np.zeros(1, np.int64)
        image = source.images(Step(part.rows.take(first), first, "train"))[0]
        if image.dtype == torch.uint8:
            return _View(tuple(image.shape), ours, is_final=False)
        return _View(tuple(image.shape), source.transform.float_scale(image), is_final=True)

    def _refuse_mismatch(self, train: _View, evaluation: _View) -> None:
        if train.shape != evaluation.shape and self.eval_transform is None:
            raise DataError(
                f"transform gives images of shape {train.shape}, but evaluation would get "
                f"{evaluation.shape}. Give an eval_transform too, or make the sizes agree."
            )
        if train.is_final != evaluation.is_final and not _same_scale(train.scale, evaluation.scale):
            given, missing = ("transform", "eval_transform")[:: 1 if train.is_final else -1]
            raise DataError(
                f"{given} returns floats, which are final, but the other splits would be scaled "
                f"by normalize={self.normalize!r}. Give a matching {missing}, or let {given} "
                "return uint8 images."
            )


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
