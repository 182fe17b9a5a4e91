"""The user's albumentations or torchvision pipeline, applied to each image."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image

from datamodules.common.plain_text import printable
from datamodules.errors import DataError
from datamodules.loading import user_code
from datamodules.loading.source import Source, Step

ReadImage = Callable[[int], np.ndarray]
Scale = tuple[Sequence[float], Sequence[float]]

_TAKE_PIL = {"ToTensor", "PILToTensor", "ToImage", "MaybeToTensor", "MaybePILToTensor"}
_TAKE_TENSORS = {"ToDtype", "ConvertImageDtype", "Normalize", "RandomErasing", "ToPILImage"}


class UserTransform:
    """Gives a pipeline the kind of image that it expects, and makes a tensor of its result."""

    def __init__(self, pipeline: Callable[..., Any]) -> None:
        self.pipeline = pipeline
        self.is_albumentations = hasattr(pipeline, "set_random_seed")
        names = (type(op).__name__ for op in _flattened(pipeline))
        telling = next((name for name in names if name in _TAKE_PIL | _TAKE_TENSORS), None)
        self._takes_tensor = telling in _TAKE_TENSORS

    def __call__(self, image: np.ndarray) -> torch.Tensor:
        """From uint8 (height, width, channels) to uint8 or float32 (channels, height, width)."""
        given = self.as_input(image)
        result = self.pipeline(image=given) if self.is_albumentations else self.pipeline(given)
        return self.as_tensor(result)

    def as_input(self, image: np.ndarray) -> Any:
        if self.is_albumentations:
            return np.array(image)
        if self._takes_tensor:
            return torch.tensor(image).permute(2, 0, 1)
        return Image.fromarray(image[..., 0] if image.shape[2] == 1 else image)

    def as_tensor(self, result: Any) -> torch.Tensor:
        """The image that the pipeline returned."""
        if isinstance(result, dict):
            result = result["image"]
        if isinstance(result, Image.Image | np.ndarray):
            result = torch.from_numpy(np.atleast_3d(np.array(result))).permute(2, 0, 1)
        if not isinstance(result, torch.Tensor) or result.ndim != 3:
            raise TypeError(f"the transform must return one image, not a {type(result).__name__}")
        result = result.as_subclass(torch.Tensor)
        return result if result.dtype == torch.uint8 else result.float()

    def float_scale(self, result: torch.Tensor) -> Scale | None:
        """The mean and std that the pipeline's float results were scaled by, if that is clear."""
        for op in _flattened(self.pipeline):
            if type(op).__name__ == "Normalize":
                standard = getattr(op, "normalization", "standard") == "standard"
                return (op.mean, op.std) if standard else None
        return ([0.0], [1.0]) if result.min() >= 0 and result.max() <= 1 else None


def _flattened(pipeline: Any) -> Iterator[Any]:
    inner = pipeline if isinstance(pipeline, torch.nn.Sequential) else None
    for op in getattr(pipeline, "transforms", inner) or ():
        yield from _flattened(op)
    yield pipeline


class TransformSource(Source):
    """Batches of `(x, y)`, or of `x` if `labels` is None."""

    work = "python"
    thread_safe = False

    def __init__(
        self,
        read_image: ReadImage,
        labels: np.ndarray | None,
        names: Sequence[str],
        transform: UserTransform,
    ) -> None:
        self.read_image, self.labels, self.names = read_image, labels, names
        self.transform = transform
        self._generators = user_code.OwnGenerators(transform.pipeline)

    def images(self, step: Step) -> torch.Tensor:
        rows = step.rows.tolist()
        with user_code.seeded_for(step, self._generators):
            images = [self._transformed(row) for row in rows]
        return self.stacked(rows, images)

    def stacked(self, rows: Sequence[int], images: list[torch.Tensor]) -> torch.Tensor:
        for row, image in zip(rows, images, strict=True):
            if (image.shape, image.dtype) != (images[0].shape, images[0].dtype):
                raise DataError(
                    f"The transform gives {printable(self.names[rows[0]])} as {_form(images[0])} "
                    f"but {printable(self.names[row])} as {_form(image)}. It must give one size "
                    "and type: add a resize or a crop to it."
                )
        if images[0].stride(0) == 1:  # Keep pixels interleaved, so that this is a plain copy.
            return torch.stack([image.permute(1, 2, 0) for image in images]).permute(0, 3, 1, 2)
        return torch.stack(images)

    def read(self, step: Step) -> Any:
        x = self.images(step)
        return x if self.labels is None else (x, torch.from_numpy(self.labels[step.rows]))

    def _transformed(self, row: int) -> torch.Tensor:
        image = self.read_image(row)
        try:
            return self.transform(image)
        except Exception as error:
            raise user_code.sample_error(self.names[row], error) from error


def _form(image: torch.Tensor) -> str:
    return f"{tuple(image.shape)} {image.dtype}"
