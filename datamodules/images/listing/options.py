"""The user's say on how labels are read."""

from collections.abc import Sequence
from dataclasses import dataclass

from datamodules.common import checks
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
    label_pattern: str | None = None
    extras: Sequence[str] = ()
    fold_column: str | None = None

    def __post_init__(self) -> None:
        for name in ("image_column", "label_column", "label_separator", "group_by", "fold_column"):
            value = getattr(self, name)
            is_list = name == "label_column" and isinstance(value, list | tuple) and value
            if not all(isinstance(text, str | None) for text in (value if is_list else [value])):
                raise DataError(f"{name} must be text, not {value!r}.")
        checks.one_of("task", self.task, ("classification", "regression", None))
        if self.regresses and (self.classes or self.label_separator):
            name = "classes" if self.classes else "label_separator"
            raise DataError(f'{name} does not go with task="regression". Leave one out.')

    @property
    def confirms_classes(self) -> bool:
        """Whether the user has said that the labels are classes."""
        return self.task == "classification" or bool(self.classes)

    @property
    def regresses(self) -> bool:
        return self.task == "regression"

    @property
    def further_columns(self) -> dict[str, str]:
        """The columns that are wanted beside the labels, each with the argument that names it."""
        named = dict.fromkeys(self.extras, "extras")
        if self.fold_column is not None:
            named[self.fold_column] = "fold_column"
        return named

    @property
    def label_columns(self) -> list[str]:
        if isinstance(self.label_column, str):
            return [self.label_column]
        return list(self.label_column or ())

    @property
    def reserved_columns(self) -> list[str]:
        """The columns that were named for the labels, the groups, the extras or the folds."""
        return [*self.label_columns, *filter(None, [self.group_by]), *self.further_columns]
