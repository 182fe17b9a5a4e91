"""The user's albumentations or torchvision v2 pipeline, applied to an image and its objects."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from augment.objects import Objects
from datamodules.errors import DataError
from datamodules.images.boxes.objects import ImageObjects
from datamodules.images.boxes.source import as_target
from datamodules.images.transform import ReadImage, TransformSource, UserTransform
from datamodules.loading import user_code
from datamodules.loading.source import Step


def check_transform(name: str, pipeline: Any, has_keypoints: bool) -> None:
    if pipeline is None:
        return
    if has_keypoints:
        raise DataError(
            f"{name} cannot be used with keypoints=True, since its flips would not swap left and "
            "right. Use augment= instead."
        )
    lacks_boxes = "bboxes" not in getattr(pipeline, "processors", ())
    if UserTransform(pipeline).is_albumentations and lacks_boxes:
        raise DataError(
            f"{name} would leave the boxes behind. Give its Compose "
            "bbox_params=A.BboxParams('pascal_voc', label_fields=['labels'])."
        )
    if type(pipeline).__module__ == "torchvision.transforms.transforms":
        raise DataError(f"{name} would leave the boxes behind. Use torchvision.transforms.v2.")


class TransformedBoxes(TransformSource):
    """The pipeline gets each object's number as its label, which shows what it has kept."""

    def __init__(
        self,
        read_image: ReadImage,
        names: Sequence[str],
        objects: ImageObjects | None,
        transform: UserTransform,
    ) -> None:
        super().__init__(read_image, None, names, transform)
        self.objects = objects

    def images(self, step: Step) -> torch.Tensor:
        return self._read(step)[0]

    def read(self, step: Step) -> Any:
        x, objects = self._read(step)
        if self.objects is None:
            return x
        pairs = zip(objects, step.rows.tolist(), strict=True)
        return x, [as_target(own, row, self.objects) for own, row in pairs]

    def _read(self, step: Step) -> tuple[torch.Tensor, list[Objects]]:
        rows = step.rows.tolist()
        with user_code.seeded_for(step, self._generators):
            samples = [self._sample(row) for row in rows]
        return self.stacked(rows, [image for image, _ in samples]), [own for _, own in samples]

    def _sample(self, row: int) -> tuple[torch.Tensor, Objects]:
        pixels = self.read_image(row)
        objects: Objects = {"boxes": np.zeros((0, 4), np.float32), "labels": np.zeros(0, np.int64)}
        if self.objects is not None:
            objects = self.objects.at_size(row, pixels.shape[:2])
        call = _albumentations if self.transform.is_albumentations else _torchvision
        try:
            image, boxes, numbers, masks = call(self.transform, pixels, objects)
        except Exception as error:
            raise user_code.sample_error(self.names[row], error) from error
        _, height, width = image.shape
        boxes = boxes.clip(0, (width, height, width, height)).astype(np.float32)
        kept = (boxes[:, 2:] > boxes[:, :2]).all(1)
        moved = {"boxes": boxes[kept], "labels": objects["labels"][numbers[kept]]}
        if "masks" in objects:
            moved["masks"] = (
                np.zeros((0, height, width), np.uint8) if masks is None else masks[kept]
            )
        return image, moved


_Result = tuple[torch.Tensor, np.ndarray, np.ndarray, np.ndarray | None]


def _albumentations(transform: UserTransform, pixels: np.ndarray, objects: Objects) -> _Result:
    from albumentations.core import bbox_utils

    params = transform.pipeline.processors["bboxes"].params  # type: ignore[attr-defined]
    height, width = pixels.shape[:2]
    boxes = objects["boxes"] / (width, height, width, height)
    if params.format != "albumentations":
        boxes = bbox_utils.convert_bboxes_from_albumentations(boxes, params.format, (height, width))
    numbers = np.arange(len(boxes))
    given: dict[str, Any] = {name: numbers.tolist() for name in params.label_fields or ()}
    if len(objects.get("masks", ())):
        given["masks"] = objects["masks"]
    result = transform.pipeline(image=pixels, bboxes=np.column_stack([boxes, numbers]), **given)
    image = transform.as_tensor(result)
    _, height, width = image.shape
    moved = np.array(result["bboxes"], np.float64).reshape(-1, 5)
    boxes, numbers = moved[:, :4], moved[:, 4].round().astype(np.int64)
    if params.format != "albumentations":
        boxes = bbox_utils.convert_bboxes_to_albumentations(boxes, params.format, (height, width))
    masks = np.asarray(result["masks"])[numbers] if "masks" in given else None
    return image, boxes * (width, height, width, height), numbers, masks


def _torchvision(transform: UserTransform, pixels: np.ndarray, objects: Objects) -> _Result:
    from torchvision import tv_tensors
    from torchvision.transforms.v2.functional import convert_bounding_box_format

    boxes = tv_tensors.BoundingBoxes(objects["boxes"], format="XYXY", canvas_size=pixels.shape[:2])
    target = {"boxes": boxes, "labels": torch.arange(len(boxes))}
    if len(objects.get("masks", ())):
        target["masks"] = tv_tensors.Mask(objects["masks"])
    image, target = transform.pipeline(transform.as_input(pixels), target)
    boxes = convert_bounding_box_format(target["boxes"], new_format="XYXY")
    masks = target["masks"].byte().numpy() if "masks" in target else None
    return transform.as_tensor(image), boxes.numpy(), target["labels"].long().numpy(), masks
