"""Boxes in the forms that the libraries' models take and back, and their mAP in COCO's terms."""

import contextlib
import io
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
import torch

from augment.objects import Objects
from datamodules.images.annotations.shapes import pycocotools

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


def coco_box(corners: Sequence[float]) -> list[float]:
    left, top, right, bottom = corners
    return [round(value, 3) for value in (left, top, right - left, bottom - top)]


def mean_average_precision(
    truth: dict[str, Any], results: Sequence[dict[str, Any]]
) -> dict[str, float]:
    """COCO's "map" over the IoUs from 0.5 to 0.95, "map_50" and "map_75"."""
    if not results or not truth["annotations"]:
        return {"map": 0.0, "map_50": 0.0, "map_75": 0.0}
    ids = [annotation["image_id"] for annotation in truth["annotations"]]
    with contextlib.redirect_stdout(io.StringIO()):
        coco = pycocotools("coco").COCO()
        coco.dataset = truth
        coco.createIndex()
        found = coco.loadRes([dict(result) for result in results])
        scorer = pycocotools("cocoeval").COCOeval(coco, found, "bbox")
        # COCO's limit of 100 detections would keep a crowded image from a perfect score.
        scorer.params.maxDets = [max(100, int(np.unique(ids, return_counts=True)[1].max()))]
        scorer.params.areaRng, scorer.params.areaRngLbl = scorer.params.areaRng[:1], ["all"]
        scorer.evaluate()
        scorer.accumulate()
    precision = scorer.eval["precision"]
    parts = {"map": precision, "map_50": precision[0], "map_75": precision[5]}
    return {name: float(p[p >= 0].sum() / max((p >= 0).sum(), 1)) for name, p in parts.items()}
