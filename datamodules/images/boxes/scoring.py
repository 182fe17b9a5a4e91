"""Detections in COCO's terms, and their mean average precision."""

import contextlib
import copy
import io
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from datamodules.images.annotations.shapes import pycocotools
from datamodules.images.boxes.target import Boxes


def coco_box(corners: Sequence[float]) -> list[float]:
    left, top, right, bottom = corners
    return [round(value, 3) for value in (left, top, right - left, bottom - top)]


def ground_truth(
    target: Boxes, image_ids: Mapping[int, Any], categories: list[dict[str, Any]]
) -> dict[str, Any]:
    """A COCO file of the rows in `image_ids`, after cleaning."""
    images: list[dict[str, Any]] = []
    annotations: list[dict[str, Any]] = []
    for row, image_id in image_ids.items():
        height, width = target.shapes[row].tolist()
        images.append({"id": image_id, "height": height, "width": width})
        for number in target.span(row).tolist():
            box = coco_box(target.boxes[number].tolist())
            area = float(target.objects.areas[target.numbers[number]])
            annotation = {
                "id": len(annotations) + 1,
                "image_id": image_id,
                "category_id": categories[target.object_labels[number]]["id"],
                "bbox": box,
                "area": box[2] * box[3] if np.isnan(area) else area,
                "iscrowd": int(target.is_crowd[number]),
            }
            annotations.append(annotation)
    return {"info": {}, "images": images, "annotations": annotations, "categories": categories}


def mean_average_precision(
    truth: dict[str, Any], results: Sequence[dict[str, Any]]
) -> dict[str, float]:
    """COCO's "map" over the IoUs from 0.5 to 0.95, "map_50" and "map_75"."""
    if not results or not truth["annotations"]:
        return {"map": 0.0, "map_50": 0.0, "map_75": 0.0}
    ids = [annotation["image_id"] for annotation in truth["annotations"]]
    with contextlib.redirect_stdout(io.StringIO()):
        coco = pycocotools("coco").COCO()
        coco.dataset = copy.deepcopy(truth)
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
