"""A pretrained language model's loss, as a scorer."""

import os
import re
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from datamodules.cache import file_stamp
from datamodules.errors import DataError
from datamodules.preparing.scoring import Sample, Scorer
from datamodules.text.batches import NO_LOSS, padded_batch
from datamodules.text.tokenizer import load_tokenizer

_MOST_TOKENS = 512
_MOST_CHARACTERS_A_TOKEN = 16
_SORTED_TOGETHER = 128


def loss_scorer(model: str, data_tokenizer: Any, threshold: float | None) -> Scorer:
    folder = os.path.expanduser(model)
    files = sorted(entry.path for entry in os.scandir(folder)) if os.path.isdir(folder) else []
    version = f"{model} {file_stamp(files)}"
    return Scorer(LanguageModelLoss(folder, data_tokenizer), threshold, _SORTED_TOGETHER, version)


class LanguageModelLoss:
    """The mean loss, in nats a token, on the start of a document or of a chat's replies.

    The model may have another tokenizer than the data. It is loaded at the first call.
    """

    def __init__(self, model: str, data_tokenizer: Any) -> None:
        self._name, self._data_tokenizer = model, data_tokenizer

    def __call__(self, samples: Sequence[Sample]) -> np.ndarray:
        texts = [self._tokenised(sample.runs) for sample in samples]
        losses = np.empty(len(texts))
        for some in self._batches(np.array([len(ids) for ids, _ in texts])):
            ids, has_loss = zip(*(texts[at] for at in some), strict=True)
            lengths = np.array([len(one) for one in ids])
            batch = padded_batch(np.concatenate(ids), np.concatenate(has_loss), lengths, 0)
            batch = {name: value.to(self._model.device) for name, value in batch.items()}
            labels = batch.pop("labels")[:, 1:]
            counted = labels != NO_LOSS
            logits = self._model(**batch, use_cache=False).logits[:, :-1][counted]
            each = torch.zeros(labels.shape, device=labels.device)
            each[counted] = F.cross_entropy(logits.float(), labels[counted], reduction="none")
            losses[some] = (each.sum(1) / counted.sum(1)).cpu().numpy()
        return losses

    def _batches(self, lengths: np.ndarray) -> Iterator[np.ndarray]:
        """Texts of like length, few enough that their logits fit."""
        budget = _MOST_TOKENS * (16 if self._model.device.type == "cuda" else 1)
        order = np.argsort(-lengths)
        while len(order):
            count = budget // max(lengths[order[0]], 1)
            yield order[:count]
            order = order[count:]

    def _tokenised(self, runs: list[tuple[str, bool]]) -> tuple[np.ndarray, np.ndarray]:
        ids, has_loss = [], []
        config = self._model.config.get_text_config()
        most = min(_MOST_TOKENS, getattr(config, "max_position_embeddings", _MOST_TOKENS))
        for text, is_trained in runs:
            reach = most * _MOST_CHARACTERS_A_TOKEN
            text = self._foreign_markers.sub("", text[:reach] if is_trained else text[-reach:])
            run = self._tokenizer.encode(text, add_special_tokens=False, verbose=False)
            ids += run
            has_loss += [is_trained] * len(run)
        # A long prompt is cut at its start, to leave room for the reply.
        first = max(has_loss.index(True) - most // 2, 0) if True in has_loss else 0
        return np.array(ids[first:][:most], np.int64), np.array(has_loss[first:][:most], bool)

    @cached_property
    def _foreign_markers(self) -> re.Pattern[str]:
        """The data's special tokens that this model does not know, and would be surprised by."""
        theirs = self._data_tokenizer.added_tokens_decoder.values()
        markers = {t.content for t in theirs if t.special} - set(self._tokenizer.get_vocab())
        return re.compile("|".join(map(re.escape, markers)) or "(?!)")

    @cached_property
    def _tokenizer(self) -> Any:
        return load_tokenizer(self._name)

    @cached_property
    def _model(self) -> Any:
        from transformers import AutoModelForCausalLM

        on_gpu = torch.cuda.is_available()
        try:
            model: Any = AutoModelForCausalLM.from_pretrained(
                self._name, dtype="auto" if on_gpu else torch.float32
            )
        except (OSError, ValueError) as error:
            raise DataError(
                f"loss_model {self._name!r} cannot be loaded. Give a causal language model's Hub "
                f"name, or a folder written by save_pretrained. The cause: {error}"
            ) from None
        return model.to("cuda" if on_gpu else "cpu").eval()
