"""The user's say on how annotations are read."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, get_args

from datamodules.common import checks
from datamodules.sources.files import File

BoxFormat = Literal["xyxy", "xywh", "cxcywh"]
_ANNOTATION_FILES = (".yaml", ".yml", ".json", ".jsonl", ".csv")


@dataclass(frozen=True)
class AnnotationOptions:
    """What to read beside the boxes, and what the files cannot say themselves.

    Attributes:
        shapes: Keep each object's polygons or run lengths.
        keypoints: Keep each object's keypoints.
        box_format: What four numbers mean in a COCO file, a table or a data set.
        image_column: The column of file names in a table.
        label_column: The column or key of the classes in a table or a data set.
        argument: The argument that names the annotations, for messages.
        classes: Names that the user gave, which are never taken for slips of the hand.
    """

    shapes: bool = False
    keypoints: bool = False
    box_format: BoxFormat | None = None
    image_column: str | None = None
    label_column: str | None = None
    argument: str = "annotations"
    classes: Sequence[str] | None = None

    def __post_init__(self) -> None:
        checks.one_of("box_format", self.box_format, (*get_args(BoxFormat), None))


def root_and_annotations(root: Any, annotations: Any) -> tuple[Any, Any]:
    """A file of annotations that is given as the root stands for itself and for its folder."""
    is_description = isinstance(root, str | Path) and Path(root).suffix in _ANNOTATION_FILES
    if not is_description or annotations is not None:
        return root, annotations
    file = File.at(str(root)).absolute()
    return file.parent, file
