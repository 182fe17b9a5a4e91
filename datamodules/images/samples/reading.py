"""What a kind declares to the join: its columns, where its annotations are, and its target."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from datamodules.errors import DataError
from datamodules.images.samples.listing import Annotations

OTHER_LAYOUTS = (
    'For any other layout, pass a table of samples as the root (see "The table of samples" in the '
    "manual)."
)


class MissingTarget(DataError):
    """The data lacks the target. That is an error in training, but the images can be predicted."""

    def __init__(self, message: str, not_samples: np.ndarray | None = None) -> None:
        super().__init__(message)
        self.not_samples = not_samples


@dataclass(frozen=True)
class ColumnOptions:
    """The arguments that name columns, and what the kind says of its own.

    Attributes:
        argument: The argument that gives the annotations, such as "labels", for messages.
        extras: The columns to keep for each sample, beside its target.
        target_names: The conventional names of the target's columns, which mark a header.
        named: The columns that the user named for the target. They have no other role.
        paired_names: The names of a column whose pictures go with the images, such as masks.
        skips_missing: Rows whose image is absent are no loss, as with a part of a large set.
    """

    argument: str
    image_column: str | None = None
    column_names: Sequence[str] | None = None
    split_column: str | None = None
    group_by: str | list[str] | None = None
    fold_column: str | None = None
    extras: Sequence[str] = ()
    target_names: Sequence[str] = ()
    named: Sequence[str] = ()
    paired_names: Sequence[str] = ()
    skips_missing: bool = False


class Selected(NamedTuple):
    """The target's part of some annotations.

    Attributes:
        rows: The target, in the kind's own columns and types.
        used: The columns of the annotations that it came from.
        parents: For each of `rows`, its row in the annotations. By default they are the same.
        details: JSON values to keep with the samples.
    """

    rows: pa.Table
    used: Collection[str]
    parents: np.ndarray | None = None
    details: Mapping[str, Any] | None = None


@dataclass(frozen=True)
class Reading:
    """Where a kind's annotations are, and how to read them. Making it should read little.

    Attributes:
        read: Reads them. It is called only if the cache lacks the result.
        files: The path of every file that `read` opens.
        choices: JSON values for whatever else `read` depends on, such as the split of each file.
        not_samples: Marks the listed pictures that are no samples, such as masks.
        split_lists: For each split, the folders and text files that list its images, if the format
            says so. By default they are found by their names.
        missing_target: Why there is nothing to read, if the images need a target.
        folder_splits: The split of each of the listing's folders, if the kind reads their names
            in its own way. A table or a list can still hold an image out.
        folder_target: A row for each folder. It counts in the splits that no table gives a target.
    """

    read: Callable[[], list[Annotations]]
    files: Sequence[str] = ()
    not_samples: np.ndarray | None = None
    split_lists: Mapping[str, Sequence[str]] | None = None
    missing_target: str | None = None
    choices: Any = None
    folder_splits: Sequence[str] | None = None
    folder_target: Selected | None = None


# Given annotations and those of their columns that have no other role. It may raise MissingTarget.
Select = Callable[[Annotations, list[str]], Selected]
