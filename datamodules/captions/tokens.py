"""Captions as token ids: made once, cached, and padded a batch at a time."""

from itertools import chain
from typing import Any

import numpy as np
import torch

from datamodules.cache import Cache, Draft
from datamodules.captions.processor import Processor
from datamodules.captions.texts import Captions
from datamodules.text.tokenizer import padding_id, tokenizer_fingerprint

VERSION = 1
_IDS, _BOUNDS, _CUT = "ids.npy", "bounds.npy", "cut.npy"
_CAPTIONS_AT_ONCE = 4096


class CaptionTokens:
    """The ids of all captions. It pickles as its paths. `source` names the cache."""

    def __init__(self, cache: Cache, source: str, captions: Captions, processor: Processor) -> None:
        tokenizer, limit = processor.tokenizer, processor.max_length

        def build(draft: Draft) -> dict[str, Any]:
            return _tokenise(captions, tokenizer, limit, draft)

        settings = {
            "version": VERSION,
            "tokenizer": tokenizer_fingerprint(tokenizer),
            "max_length": limit,
            "truncation_side": tokenizer.truncation_side,
        }
        entry = cache.entry("captions", source, settings, captions.digest, build)
        self._ids, self._bounds, self._cut = map(entry.mapped, (_IDS, _BOUNDS, _CUT))
        self._width = limit if processor.pads_to_max_length else None
        self._padding_id, self._pads_left = padding_id(tokenizer), tokenizer.padding_side == "left"
        self._has_mask = "attention_mask" in tokenizer.model_input_names

    @property
    def cut(self) -> np.ndarray:
        """The numbers of the captions that were too long."""
        return self._cut.array

    def padded(self, numbers: np.ndarray) -> dict[str, torch.Tensor]:
        """The text inputs of a model for these captions."""
        starts = self._bounds.array[numbers]
        lengths = self._bounds.array[numbers + 1] - starts
        width = self._width or max(int(lengths.max()), 1)
        places = np.tile(np.arange(width), (len(numbers), 1))
        if self._pads_left:
            places -= width - lengths[:, None]
        is_token = (places >= 0) & (places < lengths[:, None])
        ids = np.full(places.shape, self._padding_id, np.int64)
        ids[is_token] = self._ids.array[(starts[:, None] + places)[is_token]]
        inputs = {"input_ids": torch.from_numpy(ids)}
        if self._has_mask:
            inputs["attention_mask"] = torch.from_numpy(is_token.astype(np.int64))
        return inputs


def _tokenise(
    captions: Captions, tokenizer: Any, limit: int | None, draft: Draft
) -> dict[str, Any]:
    ids, lengths, cut = [np.empty(0, np.int32)], [0], []
    for start in range(0, len(captions), _CAPTIONS_AT_ONCE):
        texts = captions.texts(np.arange(start, min(start + _CAPTIONS_AT_ONCE, len(captions))))
        rows = tokenizer(texts, return_attention_mask=False, verbose=False)["input_ids"]
        for at, row in enumerate(rows):
            if limit and len(row) > limit:  # The tokenizer knows which tokens must stay at the end.
                rows[at] = tokenizer(texts[at], truncation=True, max_length=limit)["input_ids"]
                cut.append(start + at)
        ids.append(np.fromiter(chain.from_iterable(rows), np.int32))
        lengths += map(len, rows)
    np.save(draft.folder / _IDS, np.concatenate(ids))
    np.save(draft.folder / _BOUNDS, np.cumsum(lengths))
    np.save(draft.folder / _CUT, np.array(cut, np.int64))
    return {"captions": len(captions), "tokens": sum(lengths)}
