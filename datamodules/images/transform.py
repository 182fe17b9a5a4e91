"""The user's albumentations or torchvision pipeline, applied to each image and what lies on it."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Protocol

import numpy as np
import torch
from PIL import Image

from datamodules.common.plain_text import printable
from datamodules.errors import DataError
from datamodules.loading import user_code
from datamodules.loading.source import Source, Step

ReadImage = Callable[[int], np.ndarray]
Scale = tuple[Sequence[float], Sequence[float]]
# Either a "mask" of (height, width), or "boxes" in pixels with "labels" and perhaps "masks".
Parts = dict[str, np.ndarray]

_TAKE_PIL = {"ToTensor", "PILToTensor", "ToImage", "MaybeToTensor", "MaybePILToTensor"}
_TAKE_TENSORS = {"ToDtype", "ConvertImageDtype", "Normalize", "RandomErasing", "ToPILImage"}


class Movable(Protocol):
    """A target that lies on its image, so that a transform must move it too."""

    def parts(self, row: int, shape: tuple[int, int]) -> Parts:
        """The target of the whole image, at this height and width."""
        ...

    def from_parts(self, row: int, parts: Parts) -> Any:
        """A sample's `y`, from its moved parts. Tensors are stacked, and dicts are listed."""
        ...


@dataclass(frozen=True)
class Blank:
    """Stands in for the target of images to predict, since the pipeline expects one."""

    part: Literal["mask", "boxes"]

    def parts(self, row: int, shape: tuple[int, int]) -> Parts:
        if self.part == "mask":
            return {"mask": np.zeros(shape, np.int32)}
        return {"boxes": np.zeros((0, 4), np.float32), "labels": np.zeros(0, np.int64)}

    def from_parts(self, row: int, parts: Parts) -> None:
        return None


def check_moves(argument: str, pipeline: Any, part: Literal["mask", "boxes"]) -> None:
    """Refuses a pipeline that would change the image and leave this part behind."""
    for op in _flattened(pipeline):
        if type(op).__module__ == "torchvision.transforms.transforms":
            raise DataError(
                f"{argument} holds a {type(op).__name__} from torchvision.transforms, which would "
                f"leave the {part} behind. Take it from torchvision.transforms.v2."
            )
    lacks_boxes = part == "boxes" and "bboxes" not in getattr(pipeline, "processors", ())
    if lacks_boxes and UserTransform(pipeline).is_albumentations:
        raise DataError(
            f"{argument} would leave the boxes behind. Give its Compose "
            "bbox_params=A.BboxParams('pascal_voc', label_fields=['labels'])."
        )


class UserTransform:
    """Gives a pipeline the kind of image that it expects, and makes a tensor of its result."""

    def __init__(self, pipeline: Callable[..., Any]) -> None:
        self.pipeline: Any = pipeline
        self.is_albumentations = hasattr(pipeline, "set_random_seed")
        names = (type(op).__name__ for op in _flattened(pipeline))
        telling = next((name for name in names if name in _TAKE_PIL | _TAKE_TENSORS), None)
        self._takes_tensor = telling in _TAKE_TENSORS

    def __call__(self, image: np.ndarray) -> torch.Tensor:
        """From uint8 (height, width, channels) to uint8 or float32 (channels, height, width)."""
        given = self._as_input(image)
        result = self.pipeline(image=given) if self.is_albumentations else self.pipeline(given)
        return self._as_tensor(result)

    def with_parts(self, image: np.ndarray, parts: Parts) -> tuple[torch.Tensor, Parts]:
        """The same, with the parts moved along. Objects that no longer show are left out."""
        if "mask" in parts:
            return self._with_mask(image, parts["mask"])
        move = self._albumentations_boxes if self.is_albumentations else self._torchvision_boxes
        x, boxes, numbers, masks = move(image, parts)
        _, height, width = x.shape
        boxes = boxes.clip(0, (width, height, width, height)).astype(np.float32)
        kept = (boxes[:, 2:] > boxes[:, :2]).all(1)
        moved = {"boxes": boxes[kept], "labels": parts["labels"][numbers[kept]]}
        if "masks" in parts:
            empty = np.zeros((0, height, width), np.uint8)
            moved["masks"] = empty if masks is None else masks[kept]
        return x, moved

    def float_scale(self, result: torch.Tensor) -> Scale | None:
        """The mean and std that the pipeline's float results were scaled by, if that is clear."""
        for op in _flattened(self.pipeline):
            if type(op).__name__ == "Normalize":
                standard = getattr(op, "normalization", "standard") == "standard"
                return (op.mean, op.std) if standard else None
        return ([0.0], [1.0]) if result.min() >= 0 and result.max() <= 1 else None

    def _as_input(self, image: np.ndarray) -> Any:
        if self.is_albumentations:
            return np.array(image)
        if self._takes_tensor:
            return torch.tensor(image).permute(2, 0, 1)
        return Image.fromarray(image[..., 0] if image.shape[2] == 1 else image)

    def _as_tensor(self, result: Any) -> torch.Tensor:
        """The image that the pipeline returned."""
        if isinstance(result, dict):
            result = result["image"]
        if isinstance(result, Image.Image | np.ndarray):
            result = torch.from_numpy(np.atleast_3d(np.array(result))).permute(2, 0, 1)
        if not isinstance(result, torch.Tensor) or result.ndim != 3:
            raise TypeError(f"the transform must return one image, not a {type(result).__name__}")
        result = result.as_subclass(torch.Tensor)
        return result if result.dtype == torch.uint8 else result.float()

    def _with_mask(self, image: np.ndarray, mask: np.ndarray) -> tuple[torch.Tensor, Parts]:
        if self.is_albumentations:
            named = self.pipeline(image=self._as_input(image), mask=mask)
            result = named["image"], named["mask"]
        else:
            from torchvision import tv_tensors

            result = self.pipeline(self._as_input(image), tv_tensors.Mask(mask[None]))
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise TypeError("the transform must return the image and its mask")
        x, moved = self._as_tensor(result[0]), np.asarray(result[1])
        size = tuple(x.shape[1:])
        if moved.shape not in (size, (1, *size), (*size, 1)):
            raise ValueError(f"the transform gave an image of {size}, but a mask of {moved.shape}")
        return x, {"mask": moved.reshape(size)}

    # A pipeline gets each object's number as its label, which shows what it has kept.

    def _albumentations_boxes(self, image: np.ndarray, parts: Parts) -> tuple[Any, ...]:
        from albumentations.core import bbox_utils

        params, size = self.pipeline.processors["bboxes"].params, image.shape[:2]
        boxes, numbers = parts["boxes"] / (size[::-1] * 2), np.arange(len(parts["boxes"]))
        if params.format != "albumentations":
            boxes = bbox_utils.convert_bboxes_from_albumentations(boxes, params.format, size)
        given: dict[str, Any] = {name: numbers.tolist() for name in params.label_fields or ()}
        if len(parts.get("masks", ())):
            given["masks"] = parts["masks"]
        given["bboxes"] = np.column_stack([boxes, numbers])
        result = self.pipeline(image=self._as_input(image), **given)
        x, moved = self._as_tensor(result), np.array(result["bboxes"], np.float64).reshape(-1, 5)
        boxes, numbers, size = moved[:, :4], moved[:, 4].round().astype(np.int64), x.shape[1:]
        if params.format != "albumentations":
            boxes = bbox_utils.convert_bboxes_to_albumentations(boxes, params.format, size)
        masks = np.asarray(result["masks"])[numbers] if "masks" in given else None
        return x, boxes * (tuple(size)[::-1] * 2), numbers, masks

    def _torchvision_boxes(self, image: np.ndarray, parts: Parts) -> tuple[Any, ...]:
        from torchvision import tv_tensors
        from torchvision.transforms.v2.functional import convert_bounding_box_format

        boxes = tv_tensors.BoundingBoxes(parts["boxes"], format="XYXY", canvas_size=image.shape[:2])
        target = {"boxes": boxes, "labels": torch.arange(len(boxes))}
        if len(parts.get("masks", ())):
            target["masks"] = tv_tensors.Mask(parts["masks"])
        changed, target = self.pipeline(self._as_input(image), target)
        boxes = convert_bounding_box_format(target["boxes"], new_format="XYXY")
        masks = target["masks"].byte().numpy() if "masks" in target else None
        return self._as_tensor(changed), boxes.numpy(), target["labels"].long().numpy(), masks


def _flattened(pipeline: Any) -> Iterator[Any]:
    inner = pipeline if isinstance(pipeline, torch.nn.Sequential) else None
    for op in getattr(pipeline, "transforms", inner) or ():
        yield from _flattened(op)
    yield pipeline


class TransformSource(Source):
    """Batches of `(x, y)`, or of `x` if `targets` is None or `Blank`.

    Args:
        targets: Each row's `y`, or a target that moves with the image.
    """

    work = "python"
    thread_safe = False

    def __init__(
        self,
        read_image: ReadImage,
        targets: np.ndarray | Movable | None,
        names: Sequence[str],
        transform: UserTransform,
    ) -> None:
        self.read_image, self.targets, self.names = read_image, targets, names
        self.transform = transform
        self._generators = user_code.OwnGenerators(transform.pipeline)

    def images(self, step: Step) -> torch.Tensor:
        return self._samples(step)[0]

    def read(self, step: Step) -> Any:
        x, y = self._samples(step)
        if isinstance(self.targets, np.ndarray):
            return x, torch.from_numpy(self.targets[step.rows])
        if y[0] is None:
            return x
        return x, torch.stack(y) if isinstance(y[0], torch.Tensor) else y

    def _stacked(self, rows: Sequence[int], images: Sequence[torch.Tensor]) -> torch.Tensor:
        for row, image in zip(rows, images, strict=True):
            if (image.shape, image.dtype) != (images[0].shape, images[0].dtype):
                raise DataError(
                    f"The transform gives {printable(self.names[rows[0]])} as {_form(images[0])} "
                    f"but {printable(self.names[row])} as {_form(image)}. It must give one size "
                    "and type: add a resize or a crop to it."
                )
        if images[0].stride(0) == 1:  # Keep pixels interleaved, so that this is a plain copy.
            return torch.stack([image.permute(1, 2, 0) for image in images]).permute(0, 3, 1, 2)
        return torch.stack(list(images))

    def _samples(self, step: Step) -> tuple[torch.Tensor, list[Any]]:
        rows = step.rows.tolist()
        with user_code.seeded_for(step, self._generators):
            images, y = zip(*map(self._sample, rows), strict=True)
        return self._stacked(rows, images), list(y)

    def _sample(self, row: int) -> tuple[torch.Tensor, Any]:
        image = self.read_image(row)
        movable = None if isinstance(self.targets, np.ndarray) else self.targets
        parts = {} if movable is None else movable.parts(row, image.shape[:2])
        try:
            if movable is None:
                return self.transform(image), None
            x, moved = self.transform.with_parts(image, parts)
            return x, movable.from_parts(row, moved)
        except Exception as error:
            raise user_code.sample_error(self.names[row], error) from error


def _form(image: torch.Tensor) -> str:
    return f"{tuple(image.shape)} {image.dtype}"
