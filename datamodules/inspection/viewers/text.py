"""Chats and documents, with the tokens that have loss picked out."""

import re
from collections.abc import Iterator
from itertools import islice, pairwise
from typing import Any

import numpy as np

from datamodules.inspection.charts import histogram
from datamodules.inspection.markup import Html, joined, shortened, tag
from datamodules.inspection.viewers.viewer import Viewer, as_array, spread
from datamodules.loading.source import Split
from datamodules.preparing.split_data import SplitData, Splits
from datamodules.text.batches import NO_LOSS
from datamodules.text.preview import loss_runs

_LONGEST_RUN, _LONGEST_LONE_RUN, _SHOWN_RUNS = 360, 900, 12
_SHOWN_TEXTS, _SAMPLED_WINDOWS = 4, 256
_FAULTS = {
    "broken encoding": re.compile(
        "(?:[\xc2-\xf4][\x80-\xbf\u0152-\u02dc\u2013-\u2122]{1,3}|\ufffd)+"
    ),
    "control characters": re.compile("[\x00-\x08\x0b\x0e-\x1f\x7f-\x9f]+"),
}


class TextViewer(Viewer):
    def __init__(self, datamodule: Any, parts: Splits) -> None:
        super().__init__(datamodule, parts)
        self._corpora = {id(part.data): datamodule._corpus(part) for part in parts.values()}
        corpus = self._corpora[id(parts["train"].data)]
        self._is_chat = corpus is not None and corpus.is_chat
        self.noun = "chats" if self._is_chat else "documents" if corpus else "windows"

    def data(self, part: SplitData[Any], row: int) -> Any:
        if self._corpora[id(part.data)] is None:
            return self._tokens(part, row)[0].astype(np.int64)
        return "".join(text for text, _ in self.runs(part, row))

    def runs(self, part: SplitData[Any], row: int) -> list[tuple[str, bool]]:
        return self._decoded(*self._tokens(part, row))

    def stamp(self, part: SplitData[Any]) -> Any:
        corpus = self._corpora[id(part.data)]
        return corpus and str(corpus.folder)

    def figure(self, part: SplitData[Any], row: int, kind: str) -> Html | None:
        runs = self.runs(part, row)
        return self._excerpt(runs, _FAULTS.get(kind)) if runs else None

    def histograms(self, batch: Any) -> Iterator[Html | None]:
        part = self.parts["train"]
        if (corpus := self._corpora[id(part.data)]) is None:
            ids = [self._tokens(part, row)[0] for row in spread(part, _SAMPLED_WINDOWS).tolist()]
            yield histogram("Token ids", np.concatenate(ids))
            variety = [len(np.unique(window)) / len(window) for window in ids]
            yield histogram("Share of distinct tokens in a window", np.array(variety))
        elif self._is_chat:
            table = part.data.table[spread(part)]
            limit = "max_length", self.datamodule.max_length
            yield histogram("Tokens in a chat", table["full_length"], limit)
            yield histogram("Tokens with loss in a chat", table["loss_tokens"])
            yield histogram("Share of a chat with loss", table["loss_tokens"] / table["length"])
        else:
            window = "seq_len", self.datamodule.seq_len
            yield histogram("Tokens in a document", corpus.lengths[spread(part)], window)

    def batch(self, batch: Any, split: Split, count: int) -> Html:
        figures = []
        for place, ids, has_loss in islice(_sequences(batch), min(count, _SHOWN_TEXTS)):
            caption = f"{place}: {len(ids):,} tokens, {has_loss[1:].sum():,} with loss"
            excerpt = self._excerpt(self._decoded(ids, has_loss | (not self._is_chat)))
            figures.append(tag("figure", excerpt, tag("figcaption", caption)))
        legend = tag("p.muted", "Tokens with loss are ", tag("mark", "highlighted"), ".")
        return joined([legend if self._is_chat else None, tag("div.grid.texts", figures)])

    def _tokens(self, part: SplitData[Any], row: int) -> tuple[np.ndarray, np.ndarray]:
        if self._is_chat:  # Duplicates too, which the corpus leaves out.
            return part.data.read(np.array([row]))[:2]
        if corpus := self._corpora[id(part.data)]:
            return corpus.read(row)
        ids = part.data.windows.take(np.array([row]))[0][: part.data.lengths(np.array(row))]
        return ids, np.ones(len(ids), bool)

    def _decoded(self, ids: np.ndarray, has_loss: np.ndarray) -> list[tuple[str, bool]]:
        if not len(ids):
            return []
        if self.datamodule.tokenizer is None:
            return [(" ".join(map(str, ids.tolist())), True)]
        return list(loss_runs(self.datamodule.tokenizer, ids, has_loss))

    def _excerpt(self, runs: list[tuple[str, bool]], fault: re.Pattern[str] | None = None) -> Html:
        """It begins near the first fault, if there is one."""
        faulty = (at for at, (text, _) in enumerate(runs) if fault and fault.search(text))
        first = next(faulty, 0)
        most = _LONGEST_RUN if len(runs) > 1 else _LONGEST_LONE_RUN
        shown: list[Any] = ["… "] * (first > 0)
        for text, has_loss in runs[first : first + _SHOWN_RUNS]:
            content = _around(fault, text, most)
            shown.append(tag("mark", content) if has_loss and self._is_chat else content)
        return tag("div.text", shown, " …" * (len(runs) > first + _SHOWN_RUNS))


def _around(fault: re.Pattern[str] | None, text: str, most: int) -> list[str]:
    if fault is None or not (found := fault.search(text)):
        return [shortened(text, most)]
    start = max(found.start() - most // 4, 0)
    pieces = re.split(f"({fault.pattern})", text[start : start + most])
    marked = [tag("span.fault", piece) if at % 2 else piece for at, piece in enumerate(pieces)]
    return ["… " * (start > 0), *marked, " …" * (len(text) > start + most)]


def _sequences(batch: Any) -> Iterator[tuple[str, np.ndarray, np.ndarray]]:
    """Where each sequence of a padded or packed batch lies, its ids and its loss flags."""
    arrays = {name: as_array(value) for name, value in batch.items() if hasattr(value, "shape")}
    for row, ids in enumerate(arrays["input_ids"]):
        has_loss = arrays["labels"][row] != NO_LOSS
        if "position_ids" in arrays:
            bounds = [*np.flatnonzero(arrays["position_ids"][row] == 0), len(ids)]
        else:
            bounds = [0, arrays["attention_mask"][row].sum()]
        for start, stop in pairwise(bounds):
            if has_loss[start:stop].any():
                place = f"Row {row}" + f", from token {start:,}" * ("position_ids" in arrays)
                yield place, ids[start:stop], has_loss[start:stop]
