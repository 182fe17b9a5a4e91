"""Several archives that are read as one folder, such as the shards of a WebDataset."""

import os
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from datamodules.errors import DataError
from datamodules.sources.files import File, common_folder, map_files
from datamodules.sources.folders import Contents, children, list_folder, without_wrapper
from datamodules.sources.splits import assign_splits, splits_of_files


@dataclass(frozen=True)
class Shards(File):
    """The folder `path`, of which only some archives count.

    Attributes:
        names: The archives' paths below the folder.
        given: What the user wrote.
        are_one_split: They were listed one by one, so their names do not decide their splits.
    """

    names: tuple[str, ...] = ()
    given: str = ""
    are_one_split: bool = False

    @classmethod
    def of(cls, files: Sequence[File], given: str, are_one_split: bool) -> "Shards":
        top = common_folder([file.parent.path for file in files])
        if not top or top.endswith("://"):
            raise DataError(f"The archives {given} must lie on one disk or in one bucket.")
        names = tuple(dict.fromkeys(file.path[len(top) :] for file in files))
        if len(names) < len(files):
            raise DataError(f"{given} names an archive twice. Name each once.")
        return cls(File.at(top).path, files[0].access, names, given, are_one_split)

    def __str__(self) -> str:
        return self.given

    def is_folder(self) -> bool:
        return True


def archives_of(place: File) -> list[File]:
    return [place / name for name in place.names] if isinstance(place, Shards) else [place]


def list_shards(shards: Shards, split: str) -> tuple[Contents, dict[str, str | None]]:
    """All members by their paths below the folder, and the split of the prefix of each archive.

    Args:
        shards: The archives.
        split: What they were given for. Those for training may be named for other splits.
    """

    def listed(archive: File) -> tuple[str, Contents]:
        inner = without_wrapper(archive)
        top = inner if children(inner).folders else archive  # A folder of files may be a class.
        return top.path[len(os.path.join(shards, "")) :] + "/", list_folder(top)

    names = shards.names
    sides: Collection[str | None] = [split] * len(names)
    if not shards.are_one_split:
        sides = [
            own if split in ("train", own) else None
            for own in assign_splits(splits_of_files(names), split)
        ]
    stamps, skipped, splits = {}, {}, {}
    for (prefix, inner), side in zip(map_files(listed, archives_of(shards)), sides, strict=True):
        stamps.update({prefix + name: stamp for name, stamp in inner.stamps.items()})
        skipped.update({prefix + name: reason for name, reason in inner.skipped.items()})
        splits[prefix] = side
    return Contents(stamps, skipped), splits
