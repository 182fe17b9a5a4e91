"""The names by which files, folders, data sets and cells say which split they belong to."""

import re
from collections.abc import Iterable, Sequence

from datamodules.common.names import SPLITS, split_named, splits_of_paths
from datamodules.errors import DataError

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


def splits_of_files(paths: Sequence[str]) -> list[str | None]:
    """As `splits_of_paths`. Besides, "chats_test.jsonl" is a test file beside "chats.jsonl".

    Beside a training file, a name such as "test_hard.jsonl" is an error. It would be trained on.
    """
    named = splits_of_paths(paths)
    words = [_WORD.findall(path.lower()) for path in paths]
    all_names, has_training = set(map(tuple, words)), "train" in named
    for at, own in enumerate(words):
        held_out = [word for word in own if split_named(word) in ("val", "test")]
        if named[at] or not held_out:
            continue
        if tuple(word for word in own if word != held_out[-1]) in all_names:
            named[at] = split_named(held_out[-1])
        elif has_training:
            raise DataError(
                f"{paths[at]} lies beside {paths[named.index('train')]}, but its name gives no "
                "split. Pass the training files as a list, and the others as val= or test=."
            )
    return named


def splits_of_keys(keys: Iterable[str]) -> list[str | None]:
    """Each key of a `DatasetDict` is the name of a split, so any word counts: "test_sft"."""
    by_word = (map(split_named, [key, *_WORD.findall(key.lower())]) for key in keys)
    return [next(filter(None, splits), None) for splits in by_word]


def assign_splits(named: Sequence[str | None], asked: str) -> list[str | None]:
    """The split of each file of a folder, or of each part of a data set. One gets `asked`.

    Args:
        named: The split that each one's name gives, if any.
        asked: The split that all of them were given for.

    Returns:
        None stands for the training files of data that was given for evaluation.
    """
    unnamed = "train" if asked in named else asked
    splits: list[str | None] = [split or unnamed for split in named]
    if asked in splits:
        return splits
    if set(splits) == {"train"}:
        return [asked] * len(splits)
    return [None if split == "train" else asked for split in splits]
