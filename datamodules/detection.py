"""Images with boxes, in the layouts in which such sets are downloaded."""

from collections.abc import Sequence
from dataclasses import KW_ONLY
from pathlib import Path
from typing import Any

import numpy as np
import torch

from augment.objects import map_boxes
from datamodules.base import BaseDataModule
from datamodules.errors import DataError
from datamodules.images.annotations.options import BoxFormat
from datamodules.images.boxes import scoring
from datamodules.images.boxes.formats import TargetFormat
from datamodules.images.boxes.kind import Detection
from datamodules.images.boxes.source import Framing
from datamodules.images.photos import PhotoArguments, Place
from datamodules.images.pipeline import ImageArguments
from datamodules.images.properties import ImageProperties
from datamodules.loading.source import Split
from datamodules.preparing.class_settings import ClassArguments


class DetectionDataModule(
    PhotoArguments, ImageArguments, ClassArguments, BaseDataModule, ImageProperties
):
    """Images with boxes, from COCO, YOLO, Pascal VOC, CSV and other annotations.

    A batch is `(x, targets)`, with a dict of `boxes`, `labels` and `image_id` for each image.

    Args:
        root: A folder of images and their annotations, or a file of annotations in it, such as
            `data.yaml`. Or a Hugging Face data set: an object, a name, or parquet files.
        annotations: Where they are, if that is not recognised: a file, a folder, such paths by
            split, a data set's column, or a format: "coco", "voc", "yolo", "csv", "jsonl",
            "createml", "keras" or "labelme".
        image_size: The side of a square, or height and width. By default that of a loaded
            checkpoint, else 640.
        target_format: "xyxy" gives corners in the pixels of `x`, and indices into `classes`.
            "torchvision" and "transformers" give what those libraries' models take.
        classes: The classes to use, in label order. By default those of a loaded checkpoint, else
            all. Objects of other classes are left out.
        scale_jitter: The range of zooms in training, where 1 just fits the whole image.
        mosaic: The probability that a training image is a mosaic of four images.
        instance_masks: Add `masks`, uint8 (objects, height, width), from polygons or run lengths.
        keypoints: Add `keypoints`, float32 (objects, keypoints, 3): x, y and visibility.
        box_format: "xyxy", "xywh" or "cxcywh", where a table or a data set does not show which.
        image_column: The column of images in a table or a data set, if it is not recognised.
        label_column: The column or key of the classes there, if it is not recognised.
        thresholds: The scores from which images are flagged, by kind, as for image folders.
    """

    kind_type = Detection
    location_arguments = ("annotations",)

    root: Place
    annotations: str | Path | dict[str, str] | None = None
    image_size: int | tuple[int, int] | None = None
    target_format: TargetFormat = "xyxy"
    _: KW_ONLY
    batch_size: int = 16
    classes: list[str] | None = None  # type: ignore[assignment]
    scale_jitter: tuple[float, float] = (0.5, 1.5)
    mosaic: float = 0.0
    instance_masks: bool = False
    keypoints: bool = False
    box_format: BoxFormat | None = None
    image_column: str | None = None
    label_column: str | None = None
    thresholds: dict[str, float | None] | None = None

    def to_original(self, boxes: torch.Tensor, image_id: int, split: Split = "val") -> torch.Tensor:
        """Converts xyxy boxes from an evaluation batch's pixels to the original image's.

        `image_id` is a target's "image_id", or the index that comes with a batch to predict.
        """
        if self.eval_transform is not None:
            raise DataError(
                "What eval_transform does to an image cannot be undone. Leave it out, to get "
                "results in the original image's coordinates."
            )
        records = self._split(split).data.store.records[[int(image_id)]]
        tiles = Framing(self.image_shape[1:]).draw(records["shape"], np.random.default_rng(0))
        matrix = tiles.matrices(records["shape"] / records["original_shape"])[0]
        undone = np.linalg.inv(np.vstack([matrix, (0, 0, 1)]))[:2]
        corners = map_boxes(boxes.detach().cpu().double().numpy(), undone)
        height, width = records["original_shape"][0]
        return torch.from_numpy(corners.clip(0, (width, height, width, height))).float()

    def to_coco(
        self,
        image_id: int,
        boxes: torch.Tensor,
        labels: torch.Tensor,
        scores: torch.Tensor,
        split: Split = "val",
    ) -> list[dict[str, Any]]:
        """One image's detections as COCO results. `labels` are indices into `classes`."""
        corners = self.to_original(boxes, image_id, split).tolist()
        image = {"image_id": self._coco_id(int(image_id), split)}
        image["file_name"] = self._split(split).data.listing.short_names[int(image_id)]
        ids = self.model_metadata["class_ids"]
        return [
            {**image, "category_id": ids[label], "bbox": scoring.coco_box(box), "score": score}
            for box, label, score in zip(corners, labels.tolist(), scores.tolist(), strict=True)
        ]

    def ground_truth(self, split: Split = "val") -> dict[str, Any]:
        """The split's cleaned boxes as a COCO file, in the original images' coordinates."""
        data = self._split(split)
        pairs = zip(self.model_metadata["class_ids"], self.classes or (), strict=True)
        categories = [{"id": number, "name": name} for number, name in pairs]
        image_ids = {row: self._coco_id(row, split) for row in data.rows.array().tolist()}
        if len(set(image_ids.values())) < len(image_ids):
            raise DataError(
                f"Two images of the {split} split have one id, as they come from different COCO "
                "files. Give the images distinct ids."
            )
        return scoring.ground_truth(data.data.targets, image_ids, categories)

    def mean_average_precision(
        self, results: Sequence[dict[str, Any]], split: Split = "val"
    ) -> dict[str, float]:
        """COCO's "map", "map_50" and "map_75" of what `to_coco` gave for a whole split."""
        return scoring.mean_average_precision(self.ground_truth(split), results)

    def _split(self, split: Split) -> Any:
        return self._data_state.prepared_for(split).split(split)

    def _coco_id(self, row: int, split: Split) -> Any:
        """The id in the user's COCO file, if there is one."""
        given = self._data_state.kind.annotated_id(
            row, self._data_state.prepared_for(split).settings
        )
        return row if given is None else given
