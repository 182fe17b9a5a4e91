"""Images as unit vectors, by a pretrained model."""

import os
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from datamodules.common.plain_text import printable
from datamodules.errors import DataError
from datamodules.images.transform import ReadImage
from datamodules.loading import global_random
from datamodules.loading.machine import usable_cores
from datamodules.loading.threads import map_on_threads

BATCH_SIZE = 32

# From a list of Pillow images to a batch, and from that to a vector for each.
Steps = tuple[Callable[[list[Any]], torch.Tensor], Callable[[torch.Tensor], torch.Tensor]]


def embed(model_name: str, read_image: ReadImage, rows: np.ndarray) -> np.ndarray:
    """A float16 row for each of `rows`. The model runs on a GPU if there is one."""
    from PIL import Image
    from tqdm.auto import tqdm

    device = "cuda" if torch.cuda.is_available() else "cpu"
    prepare, forward = _load(model_name, device)

    def read(start: int) -> torch.Tensor:
        images = (read_image(row) for row in rows[start : start + BATCH_SIZE].tolist())
        squares = (_centre(pixels.repeat(3 // pixels.shape[2], 2)) for pixels in images)
        return prepare([Image.fromarray(pixels) for pixels in squares])

    workers = min(usable_cores(), 8) if device == "cuda" else 1
    batches = map_on_threads(read, range(0, len(rows), BATCH_SIZE), workers, ahead=workers)
    vectors = []
    progress = tqdm(total=len(rows), desc="Embedding images", unit="img", delay=1, leave=False)
    with progress, torch.inference_mode(), torch.autocast("cuda", enabled=device == "cuda"):
        for batch in batches:
            features = forward(batch.to(device)).float()
            vectors.append(torch.nn.functional.normalize(features).half().cpu().numpy())
            progress.update(len(batch))
    return np.concatenate(vectors)


def _centre(pixels: np.ndarray) -> np.ndarray:
    """Models see no more than this, and would first enlarge a thin strip to a huge size."""
    height, width, _ = pixels.shape
    side = min(height, width)
    return pixels[(height - side) // 2 :, (width - side) // 2 :][:side, :side]


def _load(name: str, device: str) -> Steps:
    is_timm = not os.path.isdir(name) and (
        "/" not in name or name.startswith(("timm/", "hf-hub:", "hf_hub:", "local-dir:"))
    )
    try:
        with global_random.seeded(0):  # Building a model draws from training's random state.
            return (_from_timm if is_timm else _from_transformers)(name, device)
    except Exception as error:  # Both libraries raise many types for a name that they cannot use.
        cause = str(error).strip().partition("\n")[0]
        raise DataError(
            printable(
                f"label_model {name!r} could not be loaded ({cause}). Name a timm or transformers "
                "image model, or without a network give the folder of one."
            )
        ) from error


def _from_timm(name: str, device: str) -> Steps:
    import timm
    from timm.data import create_transform, resolve_model_data_config

    model = timm.create_model(name.removeprefix("timm/"), pretrained=True, num_classes=0)
    transform: Any = create_transform(**resolve_model_data_config(model))
    return lambda images: torch.stack(list(map(transform, images))), model.eval().to(device)


def _from_transformers(name: str, device: str) -> Steps:
    from transformers import AutoImageProcessor, AutoModel

    processor = AutoImageProcessor.from_pretrained(name, trust_remote_code=False)
    model = AutoModel.from_pretrained(name, dtype=torch.float32, trust_remote_code=False)
    model = getattr(model, "vision_model", model).eval().to(device)
    keys = [key for key, _ in model.named_parameters()]
    has_class_token = any(key.endswith(("cls_token", "class_embedding")) for key in keys)

    def forward(batch: torch.Tensor) -> torch.Tensor:
        # Not the pooler's output: a classifier's checkpoint leaves that layer untrained.
        hidden = model(pixel_values=batch).last_hidden_state
        if hidden.ndim == 4:
            return hidden.mean((2, 3))
        return hidden[:, 0] if has_class_token else hidden.mean(1)

    return lambda images: processor(images, return_tensors="pt")["pixel_values"], forward
