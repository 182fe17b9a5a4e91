"""Finished batches in the forms that the libraries' models take, and back."""

from typing import Any, Literal

import torch

from augment.objects import Objects

TargetFormat = Literal["xyxy", "torchvision", "transformers"]
# torchvision's models normalise images themselves, and DETR expects ImageNet's statistics.
USUAL_SCALES = {"xyxy": None, "torchvision": "unit", "transformers": "imagenet"}


def for_torchvision(batch: Any) -> Any:
    """Its models keep the label 0 for the background."""
    x, targets = batch
    return list(x), [{**own, "labels": own["labels"] + 1} for own in targets]


def for_transformers(batch: Any) -> Any:
    """The padding counts as part of the image, so boxes are shares of all of `pixel_values`."""
    x, targets = batch
    count, _, height, width = x.shape
    sides = torch.tensor([width, height, width, height], device=x.device)
    labels = []
    for target in targets:
        own = dict(target)
        starts, ends = own["boxes"].split(2, dim=1)
        own["boxes"] = torch.cat([(starts + ends) / 2, ends - starts], dim=1) / sides
        own["class_labels"] = own.pop("labels")
        labels.append(own)
    pixel_mask = torch.ones((count, height, width), dtype=torch.int64, device=x.device)
    return {"pixel_values": x, "pixel_mask": pixel_mask, "labels": labels}


def from_transformers(boxes: torch.Tensor, height: int, width: int) -> torch.Tensor:
    """Corners in pixels, from centres and sizes that run from 0 to 1."""
    centres, sizes = (boxes.float() * torch.tensor([width, height] * 2)).split(2, 1)
    return torch.cat([centres - sizes / 2, centres + sizes / 2], dim=1)


def plain_objects(batch: Any) -> list[Objects]:
    """Each image's objects as the format "xyxy" has them, from a batch of any format."""
    plain = []
    for own in batch["labels"] if isinstance(batch, dict) else batch[1]:
        objects = {key: own[key].cpu() for key in ("boxes", "masks", "keypoints") if key in own}
        if isinstance(batch, dict):
            objects["boxes"] = from_transformers(objects["boxes"], *batch["pixel_values"].shape[2:])
            objects["labels"] = own["class_labels"].cpu()
        else:
            first_label = 1 if isinstance(batch[0], list) else 0
            objects["labels"] = own["labels"].cpu() - first_label
        plain.append({key: values.numpy() for key, values in objects.items()})
    return plain


ARRANGERS = {"xyxy": None, "torchvision": for_torchvision, "transformers": for_transformers}
