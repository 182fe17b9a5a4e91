"""One pass over the cached tokens gives every score. Thresholds come later, so it is made once."""

from collections.abc import Callable, Iterator, Mapping
from functools import cached_property, partial
from typing import Any, TypeVar

import numpy as np
from tqdm.auto import tqdm

from datamodules.arrays.cleaning import scanning_threads
from datamodules.arrays.derived import Results, cached_results
from datamodules.cache import Cache, address_of
from datamodules.loading.rows import Rows
from datamodules.loading.threads import map_on_threads
from datamodules.text.quality.corpus import MOST_TOKENS, Corpus

T = TypeVar("T")

# Raise it when the same tokens would get other scores.
VERSION = 3
_BLOCK_TOKENS = 1 << 18
_STOCK_SAMPLE_TEXTS, _STOCK_SAMPLE_TOKENS = 1000, 1 << 20


class TextScores:
    """The scores of each split's texts, from the cache if they are there.

    Args:
        corpora: The texts by split.
        rows: Those of each split that are in use.
    """

    def __init__(
        self, corpora: Mapping[Any, Corpus], rows: Mapping[Any, Rows], tokenizer: Any, cache: Cache
    ) -> None:
        self._corpora, self._rows, self._tokenizer, self._cache = corpora, rows, tokenizer, cache
        self.evaluation = [split for split in corpora if split != "train"]

    def garbage(self, split: str) -> np.ndarray:
        """By row: broken encoding, control characters, symbol soup and repetition."""
        return self._scores(split)["garbage"].reshape(-1, 4)

    def exact_hashes(self) -> np.ndarray:
        """By training row: a hash of its prompts, and one of its replies."""
        return self._scores("train")["exact"].reshape(-1, 2)

    def overlaps(self) -> tuple[np.ndarray, np.ndarray]:
        """By training row: an evaluation text, counted through all in use, and the share held."""
        scores = self._scores("train")
        return scores["contained"], scores["share"]

    def near_duplicates(self) -> tuple[np.ndarray, np.ndarray]:
        """For each training row in use: the most similar earlier one, and how similar it is."""

        def compute() -> Results:
            from datamodules.text.quality.likeness import SIGNATURE_BYTES, closest_earlier

            signatures = self._scores("train")["signatures"].reshape(-1, SIGNATURE_BYTES)
            found = closest_earlier(signatures, self._rows["train"].array())
            return [dict(zip(("twins", "similarity"), found, strict=True))]

        arrays = self._cached("text-twins", "train", ["train"], compute)
        return arrays["twins"], arrays["similarity"]

    def _scores(self, split: str) -> dict[str, np.ndarray]:
        others = self.evaluation if split == "train" else []
        return self._cached("text-scores", split, others, partial(self._scan, split))

    def _cached(
        self, kind: str, split: str, others: list[str], compute: Callable[[], Results]
    ) -> dict[str, np.ndarray]:
        """`others` are the splits whose rows in use bear on the result."""
        folder = self._corpora[split].folder
        stamp = [
            folder.name,
            [(address_of(self._corpora[s].folder), self._rows[s].digest()) for s in others],
        ]
        settings = {"version": VERSION, "split": split, "others": others}
        found = cached_results(self._cache, kind, folder.parent.name, settings, stamp, compute)
        return {name: shard.checked() for name, shard in found.items()}

    def _scan(self, split: str) -> Results:
        from datamodules.text.quality.garbage import garbage_scores
        from datamodules.text.quality.likeness import signatures
        from datamodules.text.quality.phrases import phrases_of

        corpus, is_training = self._corpora[split], split == "train"
        stock = self._stock if is_training else None
        index = self._evaluation_index() if is_training and self.evaluation else None

        def score(turns: Any) -> dict[str, np.ndarray]:
            arrays = {"garbage": garbage_scores(turns)}
            if stock is not None:
                phrases = phrases_of(turns, stock)
                arrays |= {"signatures": signatures(phrases), "exact": phrases.exact}
                if index is not None:
                    arrays["contained"], arrays["share"] = index.most_contained(phrases)
            return arrays

        return self._map(score, corpus, np.arange(len(corpus.lengths)))

    def _evaluation_index(self) -> Any:
        from datamodules.text.quality.overlap import EvaluationIndex
        from datamodules.text.quality.phrases import phrases_of

        texts = [(self._corpora[split], self._rows[split].array()) for split in self.evaluation]
        phrases = partial(phrases_of, stock=self._stock)
        blocks = (block for corpus, rows in texts for block in self._map(phrases, corpus, rows))
        return EvaluationIndex(blocks, sum(int(_sizes(*some).sum()) for some in texts))

    @cached_property
    def _stock(self) -> np.ndarray:
        from datamodules.text.quality.phrases import NO_STOCK, phrases_of, stock_phrases

        corpus = self._corpora["train"]
        if not corpus.is_chat:
            return NO_STOCK
        rows = np.flatnonzero(corpus.lengths)
        rows = np.random.default_rng(0).choice(rows, min(len(rows), _STOCK_SAMPLE_TEXTS), False)
        rows = rows[: 1 + np.cumsum(_sizes(corpus, rows)).searchsorted(_STOCK_SAMPLE_TOKENS)]
        return stock_phrases(phrases_of(self._turns(corpus, rows)))

    @cached_property
    def _speller(self) -> Any:
        from datamodules.text.quality.characters import Speller, character_tables

        character_tables()  # Before threads ask for them.
        return Speller(self._tokenizer)

    def _turns(self, corpus: Corpus, rows: np.ndarray) -> Any:
        turns = self._speller(corpus, rows)
        if corpus.is_chat and corpus.has_loss is None:  # Nothing tells replies from stock text.
            turns.is_reply[:] = False
        return turns

    def _map(self, work: Callable[[Any], T], corpus: Corpus, rows: np.ndarray) -> Iterator[T]:
        """`work` on the turns of one block of texts after another."""
        ends = np.cumsum(_sizes(corpus, rows))
        blocks = np.split(rows, np.flatnonzero(np.diff(ends // _BLOCK_TOKENS)) + 1)
        threads, _ = scanning_threads(), self._speller
        done = map_on_threads(lambda b: work(self._turns(corpus, b)), blocks, threads, 2 * threads)
        return iter(tqdm(done, "Checking text", len(blocks), delay=2, disable=None, leave=False))


def _sizes(corpus: Corpus, rows: np.ndarray) -> np.ndarray:
    return np.minimum(corpus.lengths[rows], MOST_TOKENS, dtype=np.int64)
