"""Shows chats, pairs, documents and token windows to scorers, to the report and in a terminal."""

import os
import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from datamodules.common.plain_text import printable
from datamodules.preparing.split_data import SplitData, Splits
from datamodules.preparing.viewer import Histogram, Runs, Viewer, sample_rows

_GREEN, _PLAIN = "\x1b[1;32m", "\x1b[0m"
_LONGEST_RUN = 600
_PREVIEWED_SEQUENCES = 3
_PICTURE_TOKENS = re.compile(r"(?:<[^<>\s]+>\n*){8,}")


class TextViewer(Viewer):
    """A split's data is a `TextStore`, or has its `noun`, `address`, `sequences` and `measures`.

    Args:
        tokenizer: None where there are only ids.
        limit: The argument that bounds a sequence's length, and its value.
        pictures: The `PictureStore`, if the texts have pictures.
    """

    is_text = True

    def __init__(
        self,
        items: Splits,
        tokenizer: Any,
        limit: tuple[str, int],
        highlights_loss: bool = False,
        pictures: Any = None,
    ) -> None:
        super().__init__(items)
        self.tokenizer, self.highlights_loss = tokenizer, highlights_loss
        self.noun = f"{items['train'].data.noun}s"
        self._limit, self._pictures = limit, pictures

    def data(self, split: SplitData[Any], row: int) -> Any:
        if split.data.address is None:  # It was never text.
            return split.data.sequences(row)[""][0].astype(np.int64)
        return "".join(text for text, _ in self.runs(split, row))

    def runs(self, split: SplitData[Any], row: int) -> Runs:
        runs = []
        for title, tokens in split.data.sequences(row).items():
            runs += [(f"\n[{title}]\n", False)] if title else []
            runs += self.decode(*tokens)
        return runs

    def pictures(self, split: SplitData[Any], row: int) -> list[np.ndarray]:
        if self._pictures is None:
            return []
        return self._pictures.first_few(split.data.pictures_of(np.array([row])))

    def decode(self, ids: np.ndarray, has_loss: np.ndarray) -> Runs:
        if not len(ids):
            return []
        if self.tokenizer is None:
            return super().decode(ids, has_loss)
        runs = list(loss_runs(self.tokenizer, ids, has_loss))
        if self._pictures is None:
            return runs
        return [(_PICTURE_TOKENS.sub("[picture]", text), flag) for text, flag in runs]

    def stamp(self, split: SplitData[Any]) -> Any:
        return split.data.address

    def histograms(self) -> Iterator[Histogram]:
        train = self.items["train"]
        for title, values in train.data.measures(sample_rows(train)).items():
            yield Histogram(title, values, self._limit if title.startswith("Tokens in a") else None)

    def preview(self, train: SplitData[Any]) -> str:
        shown: list[str] = []
        for row in train.rows.take(np.arange(min(_PREVIEWED_SEQUENCES, len(train.rows)))).tolist():
            if len(shown) >= _PREVIEWED_SEQUENCES:
                break
            for title, (ids, has_loss) in train.data.sequences(row).items():
                name = printable(train.names[row]) + (f", {title}" if title else "")
                loss = f", {has_loss.sum()} with loss" if self.highlights_loss else ""
                shown.append(f"{name}: {len(ids)} tokens{loss}\n{self._coloured(ids, has_loss)}")
        if self.highlights_loss:
            shown.insert(0, f"Tokens with loss are shown {_emphasised('like this')}.")
        return "\n\n".join(shown)

    def _coloured(self, ids: np.ndarray, has_loss: np.ndarray) -> str:
        shown = []
        for text, is_trained in self.decode(ids, has_loss):
            if len(text) > _LONGEST_RUN:
                half = _LONGEST_RUN // 2
                text = f"{text[:half]} … {text[-half:]}"
            text = printable(text, keep="\n\t")
            shown.append(_emphasised(text) if is_trained and self.highlights_loss else text)
        return "".join(shown).rstrip("\n")


def loss_runs(tokenizer: Any, ids: np.ndarray, has_loss: np.ndarray) -> Iterator[tuple[str, bool]]:
    """A sequence's text in stretches, each with whether it has loss."""
    cuts = np.flatnonzero(has_loss[1:] != has_loss[:-1]) + 1
    for run, flags in zip(np.split(ids, cuts), np.split(has_loss, cuts), strict=True):
        yield tokenizer.decode(run.tolist(), clean_up_tokenization_spaces=False), bool(flags[0])


def _emphasised(text: str) -> str:
    return f"⟦{text}⟧" if os.environ.get("NO_COLOR") else f"{_GREEN}{text}{_PLAIN}"
