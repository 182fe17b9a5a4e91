"""The checks on text that chats, pairs and documents share.

One pass over the cached tokens gives every score. Thresholds come later, so it is made once.
"""

import copy
import os
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import KW_ONLY
from functools import cached_property, partial
from itertools import chain
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from tqdm.auto import tqdm

from datamodules.arrays.derived import Results, cached_results
from datamodules.cache import Cache
from datamodules.errors import DataError
from datamodules.loading.threads import map_on_cores
from datamodules.preparing import scoring
from datamodules.preparing.arguments import ArgumentGroup
from datamodules.preparing.kind import Context
from datamodules.preparing.report import Report, Scores
from datamodules.preparing.selection import Check, chosen_thresholds
from datamodules.preparing.split_data import Splits
from datamodules.text import minhash
from datamodules.text.quality.loss import loss_scorer
from datamodules.text.store import TextStore, report_rows
from datamodules.text.viewer import TextViewer

T = TypeVar("T")

NEAR_DUPLICATE, OVERLAP, HIGH_LOSS = "near duplicate", "overlap", "high loss"
SEVERAL_ANSWERS = "several answers"
# In the order of `garbage_scores`.
GARBAGE = {
    "broken encoding": "it has wrongly decoded characters",
    "control characters": "it has control characters",
    "symbol soup": "{:.0%} of a passage is jumbled symbols",
    "repetition": "{:.0%} of a passage repeats itself",
}
THRESHOLDS: dict[str, float | None] = {
    **dict(zip(GARBAGE, (1, 1, 0.35, 0.3), strict=True)),
    NEAR_DUPLICATE: 0.7,
    OVERLAP: 0.7,
    HIGH_LOSS: None,
}

# Raise it when the same tokens would get other scores.
_VERSION = 4
_BLOCK_TOKENS = 1 << 18
_STOCK_SAMPLE_TEXTS, _STOCK_SAMPLE_TOKENS = 1000, 1 << 20


class TextArguments(ArgumentGroup):
    """The arguments of DataModules that check their text.

    Args:
        thresholds: The scores from which text is flagged, by kind: "broken encoding" and "control
            characters" (1), "symbol soup" (0.35), "repetition" (0.3), "near duplicate" and
            "overlap" (0.7), and "high loss" (far above the rest). None flags nothing.
        loss_model: A causal language model's Hub name or folder. It scores each text by its loss,
            and flags "high loss".
    """

    _: KW_ONLY
    thresholds: dict[str, float | None] | None = None
    loss_model: str | Path | None = None


class TextReview:
    """`TextArguments`, checked. `others` are the default thresholds of the data's own checks."""

    def __init__(self, given: TextArguments, others: Mapping[str, float] | None = None) -> None:
        self.thresholds = chosen_thresholds(given.thresholds, {**THRESHOLDS, **(others or {})})
        self.loss_model = given.loss_model and os.fspath(given.loss_model)

    def check_drop(self, drop: Collection[str]) -> None:
        if HIGH_LOSS in drop and not self.loss_model:
            raise DataError(f"drop names {HIGH_LOSS!r}, which needs a loss_model.")

    def checks(
        self,
        viewer: TextViewer,
        context: Context,
        is_chat: bool = False,
        marks_replies: bool = False,
    ) -> list[Check]:
        """The checks on the viewer's splits.

        Args:
            is_chat: Whether the texts share a template, and perhaps a system prompt.
            marks_replies: Whether only the replies have loss.
        """
        drop, cache, report = context.settings.drop, context.settings.cache, context.report
        parts: Splits = {}
        for split, part in viewer.items.items():
            if split != "predict" and isinstance(part.data, TextStore):
                # Rows that are not to be checked would all look like one empty text.
                checked = part.without(np.flatnonzero(part.data.checked_lengths(split) == 0))
                if len(checked.rows):
                    parts[split] = checked
        if "train" not in parts:
            if unchecked := [kind for kind in drop if kind in THRESHOLDS]:
                raise DataError(f"drop names {unchecked[0]!r}, but only text is checked for that.")
            return []
        scores = _Scores(parts, viewer.tokenizer, cache, is_chat, marks_replies)
        findings = _Findings(scores, parts, self.thresholds, report)
        waiting = [
            Check(tuple(GARBAGE), findings.garbage),
            Check((NEAR_DUPLICATE,), findings.near_duplicates),
        ]
        if scores.evaluation:
            waiting.append(Check((OVERLAP,), findings.overlap))
        if marks_replies:
            waiting.append(Check((), findings.several_answers))
        if "val" not in viewer.items and NEAR_DUPLICATE not in drop:
            waiting.append(Check((), partial(findings.note_split_twins, context.splits)))
        if self.loss_model:
            scorer = loss_scorer(self.loss_model, viewer.tokenizer, self.thresholds[HIGH_LOSS])
            text_viewer = copy.copy(viewer)
            text_viewer.items = parts
            waiting += scoring.checks({HIGH_LOSS: scorer}, text_viewer, cache, report)
        return waiting


class _Findings:
    """Applies the thresholds to the scores, and tells the report. Each public method is a check."""

    def __init__(
        self, scores: "_Scores", parts: Splits, thresholds: Mapping[str, Any], report: Report
    ) -> None:
        self._scores, self._parts = scores, parts
        self._thresholds, self._report = thresholds, report
        self._train = parts["train"]

    def garbage(self) -> None:
        for split, part in self._parts.items():
            rows = part.rows.array()
            by_kind = self._scores.of(split)["garbage"].reshape(-1, len(GARBAGE))[rows].T
            for (kind, reason), scores in zip(GARBAGE.items(), by_kind, strict=True):
                self._keep_for_ranking(kind, split, scores)
                bad = self._reaches(kind, scores)
                self._add(kind, split, rows[bad], reason, scores[bad])

    def near_duplicates(self) -> None:
        rows, twins, scores = self._near_duplicates()
        reason, names = "it shares {:.0%} of its phrases with {twin}", self._train.names_of(twins)
        self._add(NEAR_DUPLICATE, "train", rows, reason, scores, twins=names)

    def overlap(self) -> None:
        rows = self._train.rows.array()
        for finding in self._report.findings:  # Exact copies may have been flagged already.
            if finding.kind == OVERLAP and finding.rows is not None:
                rows = rows[~np.isin(rows, finding.rows)]
        found = self._scores.of("train")
        twins, shares = found["contained"][rows], found["share"][rows]
        for split in self._scores.evaluation:  # Twins are counted through all of these.
            theirs = self._parts[split]
            bad = self._reaches(OVERLAP, shares) & (twins >= 0) & (twins < len(theirs.rows))
            names = theirs.names_of(theirs.rows.take(twins[bad]))
            reason = f"it holds {{:.0%}} of {{twin}}, or of its prompt, from the {split} data"
            self._add(OVERLAP, "train", rows[bad], reason, shares[bad], twins=names)
            twins = twins - len(theirs.rows)

    def several_answers(self) -> None:
        rows = self._train.rows.array()
        prompts, replies = self._scores.of("train")["exact"].reshape(-1, 2)[rows].T
        _, firsts, groups = np.unique(prompts, return_index=True, return_inverse=True)
        differs = replies != replies[firsts[groups]]
        counts = 1 + np.bincount(groups, differs)[groups[differs]]
        names = self._train.names_of(rows[firsts[groups[differs]]])
        reason = "one of {:.0f} answers to the prompt of {twin}"
        self._add(
            SEVERAL_ANSWERS, "train", rows[differs], reason, counts, action="noted", twins=names
        )

    def note_split_twins(self, splits: Splits) -> None:
        """Near-duplicates on both sides of a validation split that was taken from the data."""
        if "val" not in splits:
            return
        rows, twins, _ = self._near_duplicates()
        trained, held_out = (
            part.data.records_in(part.rows.array()) for part in (splits["train"], splits["val"])
        )
        spans_split = np.isin(rows, trained) & np.isin(twins, held_out)
        spans_split |= np.isin(rows, held_out) & np.isin(twins, trained)
        if count := np.count_nonzero(spans_split):
            self._report.note(
                f"Pairs of near duplicates with one side in the validation split: {count:,}. They "
                f"flatter its scores; drop=[{NEAR_DUPLICATE!r}] keeps one of each."
            )

    def _add(self, kind: str, split: Any, *details: Any, **options: Any) -> None:
        report_rows(self._report, kind, split, self._parts[split], *details, **options)

    def _near_duplicates(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        twins, scores = self._scores.closest_earlier()
        self._keep_for_ranking(NEAR_DUPLICATE, "train", scores)
        bad = self._reaches(NEAR_DUPLICATE, scores)
        return self._train.rows.array()[bad], twins[bad], scores[bad]

    def _keep_for_ranking(self, kind: str, split: Any, scores: np.ndarray) -> None:
        names = self._parts[split].names_of(self._parts[split].rows.array())
        self._report.scores.setdefault(kind, Scores(names, scores, self._thresholds[kind]))

    def _reaches(self, kind: str, scores: np.ndarray) -> np.ndarray:
        return (scores >= self._thresholds[kind]) & (scores > 0)


class _Scores:
    """The scores of each split's texts, from the cache if they are there.

    The kernels are imported only when they are needed, since that takes a while.
    """

    def __init__(
        self, parts: Splits, tokenizer: Any, cache: Cache, is_chat: bool, marks_replies: bool
    ) -> None:
        self._parts: Mapping[Any, Any] = parts
        self._tokenizer, self._cache = tokenizer, cache
        self._is_chat, self._marks_replies = is_chat, marks_replies
        self.evaluation = [split for split in parts if split != "train"]

    def of(self, split: str) -> dict[str, np.ndarray]:
        """Flat arrays by row. All but "garbage" are for the training split alone."""
        others = self.evaluation if split == "train" else []
        return self._cached("text-scores", split, others, partial(self._scan, split))

    def closest_earlier(self) -> tuple[np.ndarray, np.ndarray]:
        """For each training row in use: the most similar earlier one, and how similar it is."""

        def compute() -> Results:
            sketches = self.of("train")["sketches"].reshape(-1, 2 * minhash.REPORT_BINS)
            twins, scores = minhash.closest_earlier(sketches, self._parts["train"].rows.array())
            return [{"twins": twins, "similarity": scores}]

        arrays = self._cached("text-twins", "train", ["train"], compute)
        return arrays["twins"], arrays["similarity"]

    def _cached(
        self, kind: str, split: str, others: list[Any], compute: Callable[[], Results]
    ) -> dict[str, np.ndarray]:
        """`others` are the splits whose rows in use bear on the result."""
        slot, _, state = self._parts[split].data.address.partition("/")
        stamp = [
            state,
            [(self._parts[s].data.address, self._parts[s].rows.digest()) for s in others],
        ]
        settings = {"version": _VERSION, "split": split, "others": others}
        found = cached_results(self._cache, kind, slot, settings, stamp, compute)
        return {name: shard.checked() for name, shard in found.items()}

    def _scan(self, split: str) -> Results:
        from datamodules.text.quality.garbage import garbage_scores
        from datamodules.text.quality.phrases import phrases_of

        stock = self._stock if split == "train" else None
        index = self._evaluation_index() if split == "train" and self.evaluation else None

        def score(turns: Any) -> dict[str, np.ndarray]:
            arrays = {"garbage": garbage_scores(turns)}
            if stock is not None:
                hashes, in_reply, bounds, arrays["exact"] = phrases = phrases_of(turns, stock)
                arrays["sketches"] = minhash.sketch_phrases(hashes, in_reply, np.diff(bounds))
                if index is not None:
                    arrays["contained"], arrays["share"] = index.most_contained(phrases)
            return arrays

        return self._map(score, split, np.arange(len(self._lengths[split])))

    def _evaluation_index(self) -> Any:
        from datamodules.text.quality.phrases import EvaluationIndex, phrases_of

        texts = {split: self._parts[split].rows.array() for split in self.evaluation}
        phrases = partial(phrases_of, stock=self._stock)
        blocks = chain.from_iterable(self._map(phrases, *own) for own in texts.items())
        tokens = sum(int(self._lengths[split][rows].sum()) for split, rows in texts.items())
        return EvaluationIndex(blocks, tokens)

    @cached_property
    def _stock(self) -> np.ndarray:
        from datamodules.text.quality.phrases import NO_STOCK, phrases_of, stock_phrases

        if not self._is_chat:
            return NO_STOCK
        lengths = self._lengths["train"]
        rows = np.flatnonzero(lengths)
        rows = np.random.default_rng(0).choice(rows, min(len(rows), _STOCK_SAMPLE_TEXTS), False)
        rows = rows[: 1 + np.cumsum(lengths[rows]).searchsorted(_STOCK_SAMPLE_TOKENS)]
        return stock_phrases(phrases_of(self._turns("train", rows)))

    @cached_property
    def _lengths(self) -> dict[str, np.ndarray]:
        """For each split, the tokens to check in each row."""
        return {split: part.data.checked_lengths(split) for split, part in self._parts.items()}

    @cached_property
    def _speller(self) -> Any:
        from datamodules.text.quality.characters import Speller, character_tables

        character_tables()  # Before threads ask for them.
        return Speller(self._tokenizer)

    def _turns(self, split: str, rows: np.ndarray) -> Any:
        ids, has_loss, lengths = self._parts[split].data.read(rows, self._lengths[split][rows])
        if self._marks_replies:
            return self._speller(ids, has_loss, lengths)
        # A document counts as one reply. In a chat, nothing then tells replies from stock text.
        return self._speller(ids, np.full(len(ids), not self._is_chat), lengths)

    def _map(self, work: Callable[[Any], T], split: str, rows: np.ndarray) -> Iterator[T]:
        """`work` on the turns of one block of texts after another."""
        ends = np.cumsum(self._lengths[split][rows])
        blocks = np.split(rows, np.flatnonzero(np.diff(ends // _BLOCK_TOKENS)) + 1)
        self._speller  # noqa: B018 (The threads share it, so it is made before them.)
        done = map_on_cores(lambda block: work(self._turns(split, block)), blocks)
        return iter(tqdm(done, "Checking text", len(blocks), delay=2, disable=None, leave=False))
