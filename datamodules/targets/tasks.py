"""The tasks that are not classification, and what each one needs."""

from typing import Literal

from datamodules.errors import DataError

OtherTask = Literal["segmentation", "detection", "captioning", "regression"]

NEEDS: dict[OtherTask, str] = {
    "segmentation": "SegmentationDataModule",
    "detection": "DetectionDataModule",
    "captioning": "ImageCaptionDataModule",
    "regression": 'task="regression"',
}


def other_task_error(task: OtherTask, evidence: str, otherwise: str) -> DataError:
    """The error for data that would be trained as classes, but is made for another task.

    Args:
        task: What the data is made for.
        evidence: What was found and where, as a sentence without its full stop.
        otherwise: The sentence that says how to go on if the labels really are classes.
    """
    return DataError(f"{evidence}. That is data for {task}, which needs {NEEDS[task]}. {otherwise}")
