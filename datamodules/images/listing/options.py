"""The user's say on how labels are read."""

from collections.abc import Sequence
from dataclasses import dataclass

from datamodules.errors import DataError

IF_CLASSES = 'If the labels really are classes, pass task="classification".'


@dataclass(frozen=True)
class LabelOptions:
    """Arguments of `ImageFolderDataModule`, with None for "recognise it"."""

    image_column: str | None = None
    label_column: str | Sequence[str] | None = None
    label_separator: str | None = None
    group_by: str | None = None
    task: str | None = None
    classes: Sequence[str] = ()

    def __post_init__(self) -> None:
        for name in ("image_column", "label_column", "label_separator", "group_by"):
            value = getattr(self, name)
            is_list = name == "label_column" and isinstance(value, list | tuple) and value
            if not all(isinstance(text, str | None) for text in (value if is_list else [value])):
                raise DataError(f"{name} must be text, not {value!r}.")
        if self.task not in (None, "classification"):
            raise DataError(
                f'Image folders support only task="classification" so far, not {self.task!r}. '
                "MemmapDataModule regresses on images that are saved as arrays."
            )

    @property
    def confirms_classes(self) -> bool:
        """Whether the user has said that the labels are classes."""
        return self.task == "classification" or bool(self.classes)

    @property
    def label_columns(self) -> list[str]:
        if isinstance(self.label_column, str):
            return [self.label_column]
        return list(self.label_column or ())

    @property
    def reserved_columns(self) -> list[str]:
        """The columns that were named for the labels or the groups."""
        return [*self.label_columns, *filter(None, [self.group_by])]
