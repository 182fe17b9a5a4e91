"""The user's albumentations or torchvision v2 pipeline, applied to each image with its mask."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from augment.fields import VOID
from datamodules.errors import DataError
from datamodules.images.masks.labels import LabelledMasks
from datamodules.images.transform import ReadImage, TransformSource, UserTransform
from datamodules.loading import user_code
from datamodules.loading.source import Step


def refuse_image_only(argument: str, pipeline: Any) -> None:
    """torchvision's first transforms take one image, so they would leave the mask behind."""
    if type(pipeline).__module__ == "torchvision.transforms.transforms":
        raise DataError(
            f"{argument} holds a {type(pipeline).__name__} from torchvision.transforms, which "
            "cannot move masks. Take it from torchvision.transforms.v2."
        )
    for part in getattr(pipeline, "transforms", ()):
        refuse_image_only(argument, part)


@dataclass(frozen=True)
class MaskTargets:
    """What a pipeline gets beside the images. `masks` is None where they are only predicted."""

    masks: LabelledMasks | None
    num_classes: int
    ignore_index: int


class MaskTransformSource(TransformSource):
    """The pipeline sees class numbers and `ignore_index`, as the loss will."""

    def __init__(
        self,
        read_image: ReadImage,
        names: Sequence[str],
        targets: MaskTargets,
        transform: UserTransform,
    ) -> None:
        super().__init__(read_image, None, names, transform)
        self.targets = targets

    def images(self, step: Step) -> Tensor:
        return self._pairs(step)[0]

    def read(self, step: Step) -> Any:
        return self.images(step) if self.targets.masks is None else self._pairs(step)

    def _pairs(self, step: Step) -> tuple[Tensor, Tensor]:
        rows = step.rows.tolist()
        with user_code.seeded_for(step, self._generators):
            images, masks = zip(*map(self._pair, rows), strict=True)
        return self.stacked(rows, list(images)), torch.stack(masks)

    def _pair(self, row: int) -> tuple[Tensor, Tensor]:
        image, mask = self.read_image(row), self.targets.masks
        shape = image.shape[:2]
        labels = np.zeros(shape, np.int32) if mask is None else mask.whole(row, shape)
        labels = np.where(labels == VOID, np.int32(self.targets.ignore_index), labels)
        try:
            changed, moved = self._call(self.transform.as_input(image), labels)
            x = self.transform.as_tensor(changed)
            return x, self._checked(moved, x)
        except Exception as error:
            raise user_code.sample_error(self.names[row], error) from error

    def _call(self, image: Any, mask: np.ndarray) -> tuple[Any, Any]:
        if self.transform.is_albumentations:
            result = self.transform.pipeline(image=image, mask=mask)
            return result["image"], result["mask"]
        from torchvision import tv_tensors

        result = self.transform.pipeline(image, tv_tensors.Mask(mask[None]))
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise TypeError("the transform must return the image and its mask")
        return result[0], result[1]

    def _checked(self, mask: Any, image: Tensor) -> Tensor:
        """int16, with `VOID` for `ignore_index`."""
        mask, size = np.asarray(mask), tuple(image.shape[1:])
        if mask.shape not in (size, (1, *size), (*size, 1)):
            raise ValueError(f"the transform gave an image of {size}, but a mask of {mask.shape}")
        is_ignored = mask == self.targets.ignore_index
        with np.errstate(invalid="ignore"):
            labels = mask.astype(np.int16)
        is_class = (labels == mask) & (labels >= 0) & (labels < self.targets.num_classes)
        if not (is_class | is_ignored).all():
            raise ValueError(
                f"the transform put {mask[~is_class & ~is_ignored][0]} in the mask, which is no "
                f"class. It must not blend masks, and should pad them with "
                f"ignore_index={self.targets.ignore_index}"
            )
        labels[is_ignored] = VOID
        return torch.from_numpy(labels.reshape(size))
