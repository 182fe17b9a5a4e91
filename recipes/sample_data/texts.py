"""Chats and preference pairs about sums, and a corpus of very short stories."""

import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from recipes.sample_data.writing import PathLike, write_jsonl, write_new

_ANIMALS = ("fox", "heron", "badger", "goat", "mouse", "toad", "crow", "hare")
_DEEDS = ("walked to", "slept by", "ran past", "looked at", "waited near", "dreamt of")
_PLACES = ("river", "mill", "orchard", "bridge", "barn", "harbour", "hill", "market")
_TIMES = ("At dawn", "At noon", "Later", "That evening", "In the night", "The next day")


def chat(question: str, answer: str) -> dict[str, Any]:
    return {
        "messages": [
            {"role": "user", "content": question},
            {"role": "assistant", "content": answer},
        ]
    }


def chats(path: PathLike = "chats.jsonl") -> Path:
    """Writes 100 chats of a question and its answer, as `messages` in JSON Lines."""
    rows = [chat(question, right) for question, right, _ in _sums()]
    return write_new(path, lambda file: write_jsonl(file, rows))


def preferences(path: PathLike = "pairs.jsonl") -> Path:
    """Writes 100 rows of `prompt`, `chosen` and `rejected`, in JSON Lines."""
    rows = [
        {"prompt": question, "chosen": right, "rejected": wrong}
        for question, right, wrong in _sums()
    ]
    return write_new(path, lambda file: write_jsonl(file, rows))


def corpus(path: PathLike = "corpus.jsonl") -> Path:
    """Writes 200 documents of a few sentences, as `text` in JSON Lines."""
    rng = np.random.default_rng(0)

    def sentence() -> str:
        time, animal, deed, place = map(rng.choice, (_TIMES, _ANIMALS, _DEEDS, _PLACES))
        return f"{time} the {animal} {deed} the {place}."

    rows = [{"text": " ".join(sentence() for _ in range(rng.integers(4, 12)))} for _ in range(200)]
    return write_new(path, lambda file: write_jsonl(file, rows))


def _sums() -> Iterator[tuple[str, str, str]]:
    """Yields a question, its right answer and a wrong one."""
    for a, b in itertools.product(range(12, 92, 8), range(3, 53, 5)):
        yield f"What is {a} plus {b}?", f"It is {a + b}.", f"It is {a + b + 1}."
