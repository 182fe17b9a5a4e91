"""How well each caption fits its image, as a pretrained SigLIP model sees it."""

from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from tqdm.auto import tqdm

from datamodules.cache import Draft
from datamodules.captions.cleaning import SUSPECT, CaptionFindings
from datamodules.captions.processor import Processor, load_pretrained
from datamodules.captions.target import Captions
from datamodules.errors import DataError
from datamodules.images.transform import ReadImage
from datamodules.images.viewer import PhotoViewer
from datamodules.loading import global_random
from datamodules.loading.hashing import hash_names
from datamodules.preparing.report import Scores
from datamodules.sources.files import File

DEFAULT_MODEL = "google/siglip-base-patch16-224"
CAPTIONS_AT_ONCE = 64
OTHER_IMAGES = 32
_SCORES, _KEYS = "scores.npy", "keys.npy"


def flag_suspects(
    model: str, threshold: float, findings: CaptionFindings, viewer: PhotoViewer
) -> None:
    """Flags the images that have a caption whose score reaches `threshold`.

    The score is half of the caption's best logit with some other images, less that with its own.
    The first part spares a caption that the model finds unlikely for any image.
    """
    captions, train, in_use = findings.captions, findings.splits["train"], findings.rows
    numbers = captions.numbers_of(in_use)
    source, file_hashes = viewer.pixel_versions(train)
    # The lowest hashes are a random choice, which seldom changes as the data does.
    others = in_use[file_hashes[in_use].argsort(kind="stable")[:OTHER_IMAGES]]
    keys = hash_names(captions.texts(numbers)) ^ file_hashes[captions.image_rows[numbers]]
    keys += file_hashes[others].sum()
    files = sorted(Path(model).glob("*.*")) if Path(model).is_dir() else []
    settings = {"model": model, "weights": [File.at(path).stamp() for path in files]}
    score = partial(_scores, model, captions, viewer.reader(train), others)

    def build(draft: Draft) -> dict[str, Any]:
        """Pairs that the previous entry holds are not scored again."""
        own = np.full(len(keys), np.nan, np.float32)
        if draft.previous:
            known, known_scores = (draft.previous.mapped(name).array for name in (_KEYS, _SCORES))
            is_known, order = np.isin(keys, known), known.argsort()
            own[is_known] = known_scores[order[known.searchsorted(keys[is_known], sorter=order)]]
        if (is_new := np.isnan(own)).any():
            own[is_new] = score(numbers[is_new])
        np.save(draft.folder / _KEYS, keys)
        np.save(draft.folder / _SCORES, own)
        return {"captions": len(keys), "scored": int(is_new.sum())}

    stamp = [train.fingerprint, [split.rows.digest() for split in findings.splits.values()]]
    entry = findings.cache.entry("caption-fit", source, settings, stamp, build)
    scores = np.full(len(captions), -np.inf, np.float32)
    scores[numbers] = entry.mapped(_SCORES).array
    worst = np.full(len(train.names), -np.inf, np.float32)
    np.maximum.at(worst, captions.image_rows, scores)
    rows = train.rows.array()
    findings.report.scores[SUSPECT] = Scores(train.names_of(rows), worst[rows], threshold)
    suspects = np.flatnonzero(scores >= threshold)
    findings.add(SUSPECT, suspects, lambda _: "this caption does not fit the image", scores)


def _scores(
    name: str, captions: Captions, read_image: ReadImage, others: np.ndarray, numbers: np.ndarray
) -> np.ndarray:
    """`numbers` ascend, so the captions of an image lie together."""
    embedder = _Embedder(name)
    other_vectors = embedder.embed_images(map(read_image, others.tolist()))
    scores, starts = [], range(0, len(numbers), CAPTIONS_AT_ONCE)
    for start in tqdm(starts, "Checking captions", unit="batch", delay=1, leave=False):
        block = numbers[start : start + CAPTIONS_AT_ONCE]
        rows, owners = np.unique(captions.image_rows[block], return_inverse=True)
        image_vectors = embedder.embed_images(map(read_image, rows.tolist()))
        text_vectors = embedder.embed_texts(captions.texts(block))
        own = embedder.logits((text_vectors * image_vectors[owners]).sum(1))
        logits = embedder.logits(text_vectors @ other_vectors.T)
        logits[rows[owners, None] == others] = -np.inf
        best_other = logits.max(1) if len(others) > 1 else own
        scores.append(best_other / 2 - own)
    return np.concatenate(scores)


class _Embedder:
    """Turns images and texts into unit vectors, on a GPU if there is one."""

    def __init__(self, name: str) -> None:
        self.device = "cuda" if torch.cuda.is_available() else "cpu"
        self.model, self.processor = _load(name).to(self.device), Processor(name)

    @torch.inference_mode()
    def embed_images(self, arrays: Iterable[np.ndarray]) -> np.ndarray:
        images = [Image.fromarray(one.repeat(3 // one.shape[2], 2)) for one in arrays]
        pixels = self.processor.images(images, return_tensors="pt").to(self.device)
        return F.normalize(self.model.get_image_features(**pixels).pooler_output).cpu().numpy()

    @torch.inference_mode()
    def embed_texts(self, texts: list[str]) -> np.ndarray:
        ids = self.processor.tokenizer(
            [text.lower() for text in texts],  # SigLIP was trained on lower case.
            padding="max_length",
            truncation=True,
            max_length=self.processor.max_length,
            return_tensors="pt",
        )["input_ids"].to(self.device)
        return F.normalize(self.model.get_text_features(ids).pooler_output).cpu().numpy()

    def logits(self, cosines: np.ndarray) -> np.ndarray:
        """The log-odds that a caption belongs to an image."""
        return cosines * self.model.logit_scale.exp().item() + self.model.logit_bias.item()


def _load(name: str) -> Any:
    from transformers import AutoModel

    with global_random.seeded(0):  # Building a model draws from training's random state.
        model = load_pretrained(AutoModel, "label_model", name, dtype=torch.float32)
    if not hasattr(model, "logit_bias"):
        raise DataError(
            f"label_model {name!r} is a {type(model).__name__}, which gives no probability that a "
            f"caption fits an image. Name a SigLIP model, such as {DEFAULT_MODEL!r}."
        )
    return model.eval()
