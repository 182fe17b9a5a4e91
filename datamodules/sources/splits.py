"""The names by which files, folders, data sets and cells say which split they belong to."""

import re
from collections.abc import Sequence

from datamodules.common.names import SPLITS, split_named

SPLIT_WORDS = SPLITS
_WORD = re.compile(r"[a-z]+")
# The last word of a folder's or file's name, before any numbering such as "-00001-of-00004".
_LAST_WORD = re.compile(r"([a-z]+)(?:[^a-z./]|of)*(?:[./]|$)")


def split_mentioned(path: str, last_words_only: bool = False) -> str | None:
    """The split that a relative path mentions, as "en/chats_test-00001.jsonl" does.

    A folder or file that is called just that counts first, and then the first such word. Words
    such as "pred" are too common to count within a longer name.

    Args:
        path: It has "/" between its folders.
        last_words_only: Whether "test_pilots.txt" mentions none, while "pilots_test.txt" does.
    """
    for part in path.split("/"):
        if split := split_named(part.partition(".")[0]):
            return split
    words = (_LAST_WORD if last_words_only else _WORD).findall(path.lower())
    splits = map(split_named, words)
    return next((split for split in splits if split not in (None, "predict")), None)


def assign_splits(names: Sequence[str], asked: str) -> list[str | None]:
    """The split of each file of a folder, or of each part of a data set. One gets `asked`.

    Args:
        names: Relative paths, or the names of a `DatasetDict`.
        asked: The split that all of them were given for.

    Returns:
        None stands for the training files of data that was given for evaluation.
    """
    named = [split_mentioned(name) for name in names]
    if asked not in named:
        named = [split_mentioned(name, last_words_only=True) for name in names]
    unnamed = "train" if asked in named else asked
    splits: list[str | None] = [split or unnamed for split in named]
    if asked in splits:
        return splits
    if set(splits) == {"train"}:
        return [asked] * len(splits)
    return [None if split == "train" else asked for split in splits]
