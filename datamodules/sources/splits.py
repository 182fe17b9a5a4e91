"""The names by which files, folders, data sets and cells say which split they belong to."""

import re
from collections.abc import Iterable, Sequence

from datamodules.common.names import split_named, splits_of_paths
from datamodules.errors import DataError

_WORD = re.compile(r"[a-z]+")
_HELD_OUT_ENDING = re.compile(r"[ _.-](test|val|valid|validation)([\d_-]|of)*\.", re.IGNORECASE)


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


def refuse_doubtful_files(paths: Sequence[str], named: Sequence[str | None]) -> None:
    """Among training files, "gsm8k_test.jsonl" may be a test set, and "unit_test.jsonl" a topic."""
    unnamed = [path for path, split in zip(paths, named, strict=True) if split is None]
    doubtful = [path for path in unnamed if _HELD_OUT_ENDING.search(path)]
    if 0 < len(doubtful) < len(paths):
        raise DataError(
            f"{doubtful[0]} may be held-out data, but no training file is named like it. Pass the "
            "training files as a list, and any others as val= or test=."
        )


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
