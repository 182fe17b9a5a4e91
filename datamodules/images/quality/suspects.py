"""Images whose nearest training images, as a pretrained model sees them, have another label."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import xxhash

from datamodules.cache import Cache, Draft, Entry
from datamodules.images.quality import embedding
from datamodules.images.quality.kinds import SUSPECT_LABEL
from datamodules.images.transform import ReadImage
from datamodules.preparing.report import Described, Report, Scores
from datamodules.preparing.split import SplitRule
from datamodules.preparing.split_data import SplitData, Splits
from datamodules.sources.files import File

NEIGHBOURS = 10
MOST_VOTERS = 50_000  # More would make the search quadratic.
_PRODUCTS_AT_ONCE = 1 << 24
_VECTORS, _VERSIONS, _SCORES, _LIKELIER = (
    "vectors.npy",
    "versions.npy",
    "scores.npy",
    "likelier.npy",
)


@dataclass(frozen=True)
class Search:
    """Embeds each image once. New labels or a new threshold reuse the embeddings."""

    cache: Cache
    model: str
    reader: Callable[[SplitData[Any]], ReadImage]
    versions: Callable[[SplitData[Any]], tuple[str, np.ndarray]]

    def flag(self, parts: Splits, classes: Sequence[str], threshold: float, report: Report) -> None:
        judged = {split: part for split, part in parts.items() if split != "predict"}
        # All splits are judged before any is reported, so that a failure leaves no trace.
        verdicts = {split: self._verdicts(split, parts) for split in judged}
        for split, part in judged.items():
            scores, likelier = (verdicts[split].mapped(name).array for name in (_SCORES, _LIKELIER))
            rows, labels = part.rows.array(), _labels(part)
            if split == "train":
                report.scores[SUSPECT_LABEL] = Scores(part.names_of(rows), scores, threshold)
            bad = np.flatnonzero(scores >= threshold)
            bad = bad[np.argsort(-scores[bad], kind="stable")]
            reasons = Described(bad, partial(_reason, classes, labels, likelier))
            names = part.names_of(rows[bad])
            report.add(
                SUSPECT_LABEL, "flagged", split, names, reasons, scores=scores[bad], rows=rows[bad]
            )

    def _verdicts(self, split: Any, parts: Splits) -> Entry:
        """Only training images vote, so no evaluation label decides what is trained on."""
        part, train = parts[split], parts["train"]
        own, voting = self._vectors(split, part), self._vectors("train", train)

        def build(draft: Draft) -> dict[str, Any]:
            rows = train.rows.array()
            voters = np.arange(len(rows))
            if len(rows) > MOST_VOTERS:
                voters = rows.searchsorted(SplitRule(0, 0, None, None).subset(train, MOST_VOTERS))
            selves = np.full(len(part.rows), -1)
            if split == "train":
                selves[voters] = np.arange(len(voters))
            vectors, labels = own.mapped(_VECTORS).array, _labels(part)
            known = voting.mapped(_VECTORS)[voters], _labels(train)[voters]
            scores, likelier = vote(vectors, labels, *known, selves)
            np.save(draft.folder / _SCORES, scores)
            np.save(draft.folder / _LIKELIER, likelier)
            return {"images": len(scores)}

        labels = [xxhash.xxh3_64_hexdigest(_labels(one).data) for one in (part, train)]
        stamp = [own.key, voting.key, labels]
        source, settings = own.source, own.manifest["settings"]
        return self.cache.entry("suspects", source, settings, stamp, build)

    def _vectors(self, split: str, part: SplitData[Any]) -> Entry:
        rows, (source, versions) = part.rows.array(), self.versions(part)
        versions = versions[rows]

        def build(draft: Draft) -> dict[str, Any]:
            known, vectors = versions[:0], []
            if draft.previous:
                known = draft.previous.mapped(_VERSIONS).array
                vectors.append(draft.previous.mapped(_VECTORS).array)
            new = ~np.isin(versions, known)
            if new.any():
                vectors.append(embedding.embed(self.model, self.reader(part), rows[new]))
            known = np.concatenate((known, versions[new]))
            order = known.argsort(kind="stable")
            places = order[known.searchsorted(versions, sorter=order)]
            np.save(draft.folder / _VECTORS, np.concatenate(vectors)[places])
            np.save(draft.folder / _VERSIONS, versions)
            return {"images": len(rows), "embedded": int(new.sum())}

        folder = Path(self.model)
        files = sorted(folder.glob("*.*")) if folder.is_dir() else []
        weights = [File.at(path).stamp() for path in files]
        settings = {"model": self.model, "weights": weights, "split": split}
        stamp = xxhash.xxh3_128_hexdigest(versions.data)
        return self.cache.entry("embeddings", source, settings, stamp, build)


def vote(
    vectors: np.ndarray,
    labels: np.ndarray,
    voters: np.ndarray,
    voter_labels: np.ndarray,
    selves: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """How suspect each label is, and the likeliest other class.

    A score of 0 means that all neighbours agree with the label, 0.5 that another class has as many
    votes, and 1 that it has them all. `selves` has each image's place among the voters, or -1.
    """
    scores, likelier = np.zeros(len(labels), np.float32), labels.copy()
    count = min(NEIGHBOURS, len(voters) - 1)
    if count < 1:
        return scores, likelier
    known = torch.from_numpy(voters.astype(np.float32))
    class_sizes = np.bincount(voter_labels, minlength=labels.max() + 1)
    # An image of a rare class has few of its own to be near, so fewer neighbours are asked.
    asked = np.minimum(class_sizes[labels] - (selves >= 0), count)
    step = max(_PRODUCTS_AT_ONCE // len(voters), 1)
    for start in range(0, len(labels), step):
        some = slice(start, start + step)
        products = torch.from_numpy(vectors[some].astype(np.float32)) @ known.T
        among = np.flatnonzero(selves[some] >= 0)
        products[among, selves[some][among]] = -torch.inf
        choices = voter_labels[products.topk(count).indices.numpy()]
        weights = np.maximum(asked[some, None] - np.arange(count), 0) ** 0.5
        weights /= np.maximum(weights.sum(1, keepdims=True), 1)
        agrees = choices == labels[some, None]
        # Each neighbour stands for the whole vote of its class.
        votes = ((choices[:, :, None] == choices[:, None]) * weights[:, None]).sum(2) * ~agrees
        likelier[some] = np.take_along_axis(choices, votes.argmax(1)[:, None], 1)[:, 0]
        margin = votes.max(1) - (weights * agrees).sum(1)
        scores[some] = np.where(asked[some] > 0, (1 + margin) / 2, 0).clip(0, 1)
    return scores, likelier


def _labels(part: SplitData[Any]) -> np.ndarray:
    assert part.labels is not None
    return part.labels[part.rows.array()]


def _reason(classes: Sequence[str], labels: np.ndarray, likelier: np.ndarray, at: int) -> str:
    return f"labelled {classes[labels[at]]}, but looks like {classes[likelier[at]]}"
