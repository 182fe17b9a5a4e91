"""What numeric labels mean: classes, rows of several classes, or values to regress on."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from datamodules.errors import DataError

Task = Literal["classification", "regression"]
Form = Literal["classes", "one-hot", "multi-label", "soft", "ids", "values"]


@dataclass(frozen=True)
class LabelForm:
    """How labels become `y`.

    Attributes:
        form: "classes" and "one-hot" become class numbers. "multi-label" and "soft" rows stay
            rows, as float32. "ids", such as masks, stay as they are, and "values" are regressed on.
        classes: The names, in label order.
    """

    form: Form
    classes: list[Any] = field(default_factory=list)

    @property
    def task(self) -> Task:
        return "regression" if self.form == "values" else "classification"

    @property
    def is_numbered(self) -> bool:
        return self.form in ("classes", "one-hot")

    def named(self, classes: list[Any] | None) -> "LabelForm":
        """With the user's own list of classes, if there is one."""
        if classes is None:
            return self
        if self.form != "classes" and len(self.classes) != len(classes):
            raise DataError(
                f"classes names {len(classes):,} classes, but the labels have "
                f"{len(self.classes):,}. Fix the list, or leave it out."
            )
        return LabelForm(self.form, classes)


def form_of_rows(blocks: Iterable[np.ndarray]) -> Form:
    """The form of labels that have a column for each class, given as blocks of rows."""
    has_one_each = True
    for block in blocks:
        rows = block[np.isfinite(block).all(1)]
        if not ((rows == 0) | (rows == 1)).all():
            return "soft" if block.dtype.kind == "f" else "ids"
        has_one_each = has_one_each and bool((np.count_nonzero(rows, axis=1) == 1).all())
    return "one-hot" if has_one_each else "multi-label"
