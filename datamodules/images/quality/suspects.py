"""Images whose nearest training images, as a pretrained model sees them, have another label."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import xxhash

from datamodules.cache import Cache, Draft, Entry
from datamodules.common.plain_text import printable
from datamodules.errors import DataError
from datamodules.images.quality.kinds import SUSPECT_LABEL
from datamodules.images.transform import ReadImage
from datamodules.images.viewer import ImageViewer
from datamodules.loading import global_random
from datamodules.loading.machine import usable_cores
from datamodules.loading.threads import map_on_threads
from datamodules.preparing.report import Described, Report, Scores
from datamodules.preparing.split import SplitRule
from datamodules.preparing.split_data import SplitData
from datamodules.sources.files import File

NEIGHBOURS = 10
MOST_VOTERS = 50_000  # More would make the search quadratic.
_PRODUCTS_AT_ONCE = 1 << 24
_VECTORS, _VERSIONS = "vectors.npy", "versions.npy"
_SCORES, _LIKELIER = "scores.npy", "likelier.npy"
BATCH_SIZE = 32

# From a list of Pillow images to a batch, and from that to a vector for each.
Steps = tuple[Callable[[list[Any]], torch.Tensor], Callable[[torch.Tensor], torch.Tensor]]


@dataclass(frozen=True)
class Search:
    """Embeds each image once. New labels or a new threshold reuse the embeddings."""

    cache: Cache
    model: str
    viewer: ImageViewer

    def flag(self, classes: Sequence[str], threshold: float, report: Report) -> None:
        judged = {split: part for split, part in self.viewer.items.items() if split != "predict"}
        # All splits are judged before any is reported, so that a failure leaves no trace.
        verdicts = {split: self._verdicts(split) for split in judged}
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

    def _verdicts(self, split: Any) -> Entry:
        """Only training images vote, so no evaluation label decides what is trained on."""
        part, train = self.viewer.items[split], self.viewer.items["train"]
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
        rows, (source, versions) = part.rows.array(), self.viewer.pixel_versions(part)
        versions = versions[rows]

        def build(draft: Draft) -> dict[str, Any]:
            known, vectors = versions[:0], []
            if draft.previous:
                known = draft.previous.mapped(_VERSIONS).array
                vectors.append(draft.previous.mapped(_VECTORS).array)
            new = ~np.isin(versions, known)
            if new.any():
                vectors.append(embed(self.model, self.viewer.reader(part), rows[new]))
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


def embed(model_name: str, read_image: ReadImage, rows: np.ndarray) -> np.ndarray:
    """A float16 row for each of `rows`. The model runs on a GPU if there is one."""
    from PIL import Image
    from tqdm.auto import tqdm

    device = "cuda" if torch.cuda.is_available() else "cpu"
    prepare, forward = _load(model_name, device)

    def read(start: int) -> torch.Tensor:
        images = (read_image(row) for row in rows[start : start + BATCH_SIZE].tolist())
        squares = (_centre(pixels.repeat(3 // pixels.shape[2], 2)) for pixels in images)
        return prepare([Image.fromarray(pixels) for pixels in squares])

    workers = min(usable_cores(), 8) if device == "cuda" else 1
    batches = map_on_threads(read, range(0, len(rows), BATCH_SIZE), workers, ahead=workers)
    vectors = []
    progress = tqdm(total=len(rows), desc="Embedding images", unit="img", delay=1, leave=False)
    with progress, torch.inference_mode(), torch.autocast("cuda", enabled=device == "cuda"):
        for batch in batches:
            features = forward(batch.to(device)).float()
            vectors.append(torch.nn.functional.normalize(features).half().cpu().numpy())
            progress.update(len(batch))
    return np.concatenate(vectors)


def _centre(pixels: np.ndarray) -> np.ndarray:
    """Models see no more than this, and would first enlarge a thin strip to a huge size."""
    height, width, _ = pixels.shape
    side = min(height, width)
    return pixels[(height - side) // 2 :, (width - side) // 2 :][:side, :side]


def _load(name: str, device: str) -> Steps:
    is_timm = not os.path.isdir(name) and (
        "/" not in name or name.startswith(("timm/", "hf-hub:", "hf_hub:", "local-dir:"))
    )
    try:
        with global_random.seeded(0):  # Building a model draws from training's random state.
            return (_from_timm if is_timm else _from_transformers)(name, device)
    except Exception as error:  # Both libraries raise many types for a name that they cannot use.
        cause = str(error).strip().partition("\n")[0]
        raise DataError(
            printable(
                f"label_model {name!r} could not be loaded ({cause}). Name a timm or transformers "
                "image model, or without a network give the folder of one."
            )
        ) from error


def _from_timm(name: str, device: str) -> Steps:
    import timm
    from timm.data import create_transform, resolve_model_data_config

    model = timm.create_model(name.removeprefix("timm/"), pretrained=True, num_classes=0)
    transform: Any = create_transform(**resolve_model_data_config(model))
    return lambda images: torch.stack(list(map(transform, images))), model.eval().to(device)


def _from_transformers(name: str, device: str) -> Steps:
    from transformers import AutoImageProcessor, AutoModel

    processor = AutoImageProcessor.from_pretrained(name, trust_remote_code=False)
    model = AutoModel.from_pretrained(name, dtype=torch.float32, trust_remote_code=False)
    model = getattr(model, "vision_model", model).eval().to(device)
    keys = [key for key, _ in model.named_parameters()]
    has_class_token = any(key.endswith(("cls_token", "class_embedding")) for key in keys)

    def forward(batch: torch.Tensor) -> torch.Tensor:
        # Not the pooler's output: a classifier's checkpoint leaves that layer untrained.
        hidden = model(pixel_values=batch).last_hidden_state
        if hidden.ndim == 4:
            return hidden.mean((2, 3))
        return hidden[:, 0] if has_class_token else hidden.mean(1)

    return lambda images: processor(images, return_tensors="pt")["pixel_values"], forward
