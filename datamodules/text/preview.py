"""Shows a tokenised chat in a terminal, with the tokens that have loss picked out."""

import os
from collections.abc import Iterator
from typing import Any

import numpy as np

from datamodules.common.plain_text import printable

_GREEN, _PLAIN = "\x1b[1;32m", "\x1b[0m"
_LONGEST_RUN = 600


def loss_runs(tokenizer: Any, ids: np.ndarray, has_loss: np.ndarray) -> Iterator[tuple[str, bool]]:
    """A chat's text in stretches, each with whether it has loss."""
    cuts = np.flatnonzero(has_loss[1:] != has_loss[:-1]) + 1
    for run, flags in zip(np.split(ids, cuts), np.split(has_loss, cuts), strict=True):
        yield tokenizer.decode(run.tolist(), clean_up_tokenization_spaces=False), bool(flags[0])


def legend() -> str:
    return f"Tokens with loss are shown {_emphasise('like this')}."


def coloured(tokenizer: Any, ids: np.ndarray, has_loss: np.ndarray) -> str:
    shown = []
    for text, is_trained in loss_runs(tokenizer, ids, has_loss):
        if len(text) > _LONGEST_RUN:
            half = _LONGEST_RUN // 2
            text = f"{text[:half]} … {text[-half:]}"
        text = printable(text, keep="\n\t")
        shown.append(_emphasise(text) if is_trained else text)
    return "".join(shown).rstrip("\n")


def _emphasise(text: str) -> str:
    return f"⟦{text}⟧" if os.environ.get("NO_COLOR") else f"{_GREEN}{text}{_PLAIN}"
