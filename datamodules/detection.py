"""Images with boxes, in the layouts in which such sets are downloaded."""

from collections.abc import Sequence
from dataclasses import KW_ONLY
from pathlib import Path
from typing import Any, get_args

import numpy as np
import torch

from augment.objects import map_boxes
from datamodules.base import BaseDataModule
from datamodules.common import checks
from datamodules.errors import DataError
from datamodules.images.annotations.objects import BoxFormat
from datamodules.images.boxes import formats
from datamodules.images.boxes.formats import TargetFormat
from datamodules.images.boxes.kind import Detection
from datamodules.images.boxes.source import Framing
from datamodules.images.photos import PhotoArguments, Place, Table
from datamodules.images.pipeline import ImageArguments
from datamodules.images.properties import ImageProperties
from datamodules.images.target import Unannotated
from datamodules.loading.source import Split
from datamodules.preparing.class_settings import ClassArguments


class DetectionDataModule(  # type: ignore[misc]
    PhotoArguments, ImageArguments, ClassArguments, BaseDataModule, ImageProperties
):
    """Images with boxes, from COCO, YOLO, Pascal VOC, CSV and other annotations.

    A batch is `(x, targets)`, with a dict of `boxes`, `labels` and `image_id` for each image.

    Args:
        root: A folder of images and their annotations, or a file of annotations in it, such as
            `data.yaml`. Or a table with the columns `image`, `xmin`, `ymin`, `xmax`, `ymax` and
            `label`. Or a Hugging Face data set: an object, a name, or parquet files.
        annotations: Where they are, if that is not recognised: a file, a folder, a DataFrame, such
            by split, a data set's column, or a format: "coco", "voc", "yolo", "csv", "jsonl",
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
        box_format: "xyxy", "xywh" or "cxcywh", in pixels. For numbers from 0 to 1, put `relative_`
            in front. By default the file's format or the names of the columns decide.
        label_column: The column or key of the classes in a table or a data set. By default one
            with a conventional name, such as "label".
        unannotated: "drop" or "background", for images that no annotation names. By default what
            the format means, and it is an error if they are over half of a split.
        normalize: As for image folders. By default that of a loaded checkpoint, else "unit" for
            torchvision's models, "imagenet" for those of transformers, and otherwise "dataset".
        thresholds: The scores from which images are flagged, by kind, as for image folders.
    """

    kind_type = Detection
    location_arguments = ("annotations",)

    root: Place
    annotations: str | Path | Table | dict[str, str | Table] | None = None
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
    label_column: str | None = None
    unannotated: Unannotated | None = None
    normalize: str | Sequence[float | Sequence[float]] | None = None  # type: ignore[assignment]
    thresholds: dict[str, float | None] | None = None

    def to_original(
        self,
        boxes: torch.Tensor,
        image_id: int,
        split: Split = "val",
        target_format: TargetFormat | None = None,
    ) -> torch.Tensor:
        """Converts the boxes of an evaluation batch to corners in the original image's pixels.

        Args:
            image_id: A target's "image_id", or the index that comes with a batch to predict.
            target_format: That of `boxes`. By default they are corners in the pixels of `x`.
        """
        if self.eval_transform is not None:
            raise DataError(
                "What eval_transform does to an image cannot be undone. Leave it out, to get "
                "results in the original image's coordinates."
            )
        checks.one_of("target_format", target_format, (*get_args(TargetFormat), None))
        boxes, size = boxes.detach().cpu(), self.image_shape[1:]
        may_be_relative = target_format is None and self.target_format == "transformers"
        if target_format == "transformers":
            boxes = formats.from_transformers(boxes, *size)
        elif may_be_relative and len(boxes) and 0 < boxes.max() < 1.01:
            raise DataError(
                "These boxes run from 0 to 1, but corners in pixels are expected. For centres and "
                "sizes as in the batches, pass target_format='transformers' to this method."
            )
        records = self._split(split).data.store.records[[int(image_id)]]
        tiles = Framing(size).draw(records["shape"], np.random.default_rng(0))
        matrix = tiles.matrices(records["shape"] / records["original_shape"])[0]
        undone = np.linalg.inv(np.vstack([matrix, (0, 0, 1)]))[:2]
        corners = map_boxes(boxes.double().numpy(), undone)
        height, width = records["original_shape"][0]
        return torch.from_numpy(corners.clip(0, (width, height, width, height))).float()

    def to_coco(
        self,
        image_id: int,
        boxes: torch.Tensor,
        labels: torch.Tensor,
        scores: torch.Tensor,
        split: Split = "val",
        target_format: TargetFormat | None = None,
    ) -> list[dict[str, Any]]:
        """One image's detections as COCO results.

        Args:
            target_format: That of `boxes` and `labels`. By default the boxes are corners in the
                pixels of `x`, and the labels are indices into `classes`. It is required if the
                batches are torchvision's, since labels do not show whether they count from 1.
        """
        if target_format is None and self.target_format == "torchvision":
            raise DataError(
                "Pass to_coco target_format='torchvision' if the labels count from 1, as those of "
                "the batches and of the model do, or target_format='xyxy' if you subtracted 1."
            )
        corners = self.to_original(boxes, image_id, split, target_format).tolist()
        ids = dict(enumerate(self.model_metadata["class_ids"], target_format == "torchvision"))
        if unknown := set(labels.tolist()) - ids.keys():
            raise DataError(
                f"The label {min(unknown)} is not from {min(ids)} to {max(ids)}. Leave out the "
                "background, and check the target_format that is passed to to_coco."
            )
        image = {"image_id": self._coco_id(int(image_id), split)}
        image["file_name"] = self._split(split).data.samples.paths.short[int(image_id)]
        return [
            {**image, "category_id": ids[label], "bbox": formats.coco_box(box), "score": score}
            for box, label, score in zip(corners, labels.tolist(), scores.tolist(), strict=True)
        ]

    def ground_truth(self, split: Split = "val") -> dict[str, Any]:
        """The split's cleaned boxes as a COCO file, in the original images' coordinates."""
        data, ids = self._split(split), self.model_metadata["class_ids"]
        target, images = data.data.target, []
        annotations: list[dict[str, Any]] = []
        for row in data.rows.array().tolist():
            height, width = target.shapes[row].tolist()
            images.append({"id": self._coco_id(row, split), "height": height, "width": width})
            for number in target.span(row).tolist():
                box = formats.coco_box(target.boxes[number].tolist())
                area = float(target.objects.areas[target.numbers[number]])
                annotation = {
                    "id": len(annotations) + 1,
                    "image_id": images[-1]["id"],
                    "category_id": ids[target.object_labels[number]],
                    "bbox": box,
                    "area": box[2] * box[3] if np.isnan(area) else area,
                    "iscrowd": int(target.is_crowd[number]),
                }
                annotations.append(annotation)
        if len({image["id"] for image in images}) < len(images):
            raise DataError(
                f"Two images of the {split} split have one id, as they come from different COCO "
                "files. Give the images distinct ids."
            )
        categories = [
            {"id": id_, "name": name} for id_, name in zip(ids, self.classes or (), strict=True)
        ]
        return {"info": {}, "images": images, "annotations": annotations, "categories": categories}

    def mean_average_precision(
        self, results: Sequence[dict[str, Any]], split: Split = "val"
    ) -> dict[str, float]:
        """COCO's "map", "map_50" and "map_75" of what `to_coco` gave for a whole split."""
        return formats.mean_average_precision(self.ground_truth(split), results)

    def run_settings(self) -> dict[str, Any]:
        settings = super().run_settings()
        return settings | {"normalize": settings["normalize"] or "dataset"}

    def _split(self, split: Split) -> Any:
        return self._data_state.prepared_for(split).split(split)

    def _coco_id(self, row: int, split: Split) -> Any:
        """The id in the user's COCO file, if there is one."""
        objects = self._data_state.kind.objects(self._split(split).data.samples)
        given = objects and objects.image_id(row)
        return row if given is None else given
