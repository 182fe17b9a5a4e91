"""Where labels come from, if not from the folders' names: a file, a DataFrame or the file names."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from datamodules.errors import DataError
from datamodules.readers.delimited import refuse_repeated_columns
from datamodules.sources.files import File
from datamodules.sources.hub import is_instance
from datamodules.targets.label_columns import Columns


class DataFrame(Protocol):
    """A pandas DataFrame, named without importing that library."""

    def reset_index(self) -> Any: ...


def is_frame(table: Any) -> bool:
    return any(is_instance(table, "pandas", name) for name in ("DataFrame", "Series"))


@dataclass(frozen=True, eq=False)
class LabelFrame:
    """A pandas DataFrame or Series in the place of a label file."""

    frame: Any
    name: str = "the DataFrame"

    def __str__(self) -> str:
        return self.name

    def columns(self) -> Columns:
        """Its index counts as a column, unless it only numbers the rows."""
        frame = self.frame.to_frame() if self.frame.ndim == 1 else self.frame
        index = frame.index
        counts_rows = index.name is None and index.dtype.kind in "iu" and frame.shape[1] > 1
        if not counts_rows and index.name not in frame.columns:
            frame = frame.reset_index()
        names = [str(name).strip() for name in frame.columns]
        refuse_repeated_columns(names, self.name)
        cells = (frame.iloc[:, place].tolist() for place in range(len(names)))
        return {name: list(map(_plain, own)) for name, own in zip(names, cells, strict=True)}


def _plain(cell: Any) -> Any:
    if isinstance(cell, np.ndarray):
        return cell.tolist()
    return list(cell) if isinstance(cell, tuple | set) else cell


@dataclass(frozen=True)
class NamePattern:
    """A regular expression whose brackets capture the labels in each image's name."""

    pattern: re.Pattern[str]
    name: str = "label_pattern"

    @classmethod
    def of(cls, text: Any) -> "NamePattern":
        example = r"An example: r'^(\w+)_\d+'."
        try:
            pattern = re.compile(text)
        except (re.error, TypeError) as error:
            raise DataError(
                f"label_pattern={text!r} is no regular expression ({error}). {example}"
            ) from None
        if not pattern.groupindex and pattern.groups != 1:
            raise DataError(
                f"label_pattern={text!r} needs one pair of brackets around the label, or named "
                f"groups such as (?P<age>...). {example}"
            )
        return cls(pattern)

    def match(self, paths: Sequence[str]) -> tuple[list[int], Columns]:
        """The images whose file names fit, or else their paths, and a column for each group."""
        groups: dict[str, int] = dict(self.pattern.groupindex) or {"label": 1}
        for names in ((path.rpartition("/")[2] for path in paths), paths):
            matches = enumerate(map(self.pattern.search, names))
            if found := {image: match for image, match in matches if match}:
                columns = {name: [one[at] for one in found.values()] for name, at in groups.items()}
                return list(found), columns
        raise DataError(
            f"label_pattern={self.pattern.pattern!r} fits none of the names, such as {paths[0]!r}."
        )


LabelSource = File | LabelFrame | NamePattern
