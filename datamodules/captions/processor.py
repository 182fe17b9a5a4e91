"""What a Hugging Face processor does to images, as our own settings, and to captions, as ids."""

import os
from functools import cached_property, partial
from itertools import chain
from typing import Any

import numpy as np
import torch

from datamodules.cache import Cache, Draft
from datamodules.captions.target import Captions
from datamodules.common.plain_text import printable
from datamodules.errors import DataError
from datamodules.text.tokenizer import is_processor, padding_id, tokenizer_fingerprint

SIGLIP_LENGTH = 64
_FILTERS = {2: "bilinear", 3: "bicubic"}  # By Pillow's numbers.
_NO_LIMIT = 100_000  # A tokenizer without a limit states a huge one.

VERSION = 1
_IDS, _BOUNDS, _CUT = "ids.npy", "bounds.npy", "cut.npy"
_CAPTIONS_AT_ONCE = 4096


def load_pretrained(auto_class: Any, argument: str, name: str, **options: Any) -> Any:
    try:
        path = os.path.expanduser(name)
        return auto_class.from_pretrained(path, trust_remote_code=False, **options)
    except (OSError, ValueError, ImportError) as error:
        cause = printable(str(error).strip().partition("\n")[0])
        raise DataError(
            f"{argument}={name!r} cannot be loaded ({cause}). Give a model's Hub name, or a folder "
            "written by save_pretrained."
        ) from None


class Processor:
    """A processor that gives all images one size, as those of SigLIP, CLIP and BLIP do.

    Attributes:
        max_length: The most tokens of a caption, or None for no limit.
        pads_to_max_length: SigLIP reads a text at its last position, so it needs all of them.
    """

    def __init__(self, given: Any, max_length: int | None = None) -> None:
        loaded = given
        if isinstance(given, str | os.PathLike):
            from transformers import AutoProcessor

            loaded = load_pretrained(AutoProcessor, "processor", os.fspath(given))
        if not is_processor(loaded):
            raise DataError(
                "processor must be a transformers processor with a tokenizer and an image "
                f"processor, or the Hub name or folder of one, not {given!r:.60}."
            )
        self.name = type(loaded).__name__
        self.tokenizer, self.images = loaded.tokenizer, loaded.image_processor
        if getattr(loaded, "image_token", None):
            raise DataError(
                f"A {self.name} puts pictures into a prompt. Give it to ChatSFTDataModule, with "
                "each caption as a reply."
            )
        self.pads_to_max_length = "siglip" in self.name.lower()
        limit = self.tokenizer.model_max_length
        if limit >= _NO_LIMIT:
            limit = SIGLIP_LENGTH if self.pads_to_max_length else None
        if max_length and limit and max_length > limit:
            raise DataError(f"max_length={max_length}, but the processor allows {limit} tokens.")
        self.max_length = max_length or limit

    @cached_property
    def view(self) -> dict[str, Any]:
        """The metadata that give the processor's own view of an image."""
        images = self.images
        size, crop_size = (
            dict(getattr(images, name, None) or {}) for name in ("size", "crop_size")
        )
        view: dict[str, Any] = {"resize": "stretch", "crop_pct": 1.0}
        if getattr(images, "do_center_crop", False) and size.get("shortest_edge"):
            crop_pct = min(crop_size["height"], crop_size["width"]) / size["shortest_edge"]
            size, view = crop_size, {"resize": "crop", "crop_pct": min(crop_pct, 1.0)}
        elif getattr(images, "do_center_crop", False) and crop_size != size:
            size = {}
        view["interpolation"] = _FILTERS.get(getattr(images, "resample", 2))
        if not size.get("height") or not view["interpolation"]:
            raise DataError(
                f"A {type(images).__name__} does more than resize and crop images to one size with "
                "a bilinear or bicubic filter. Leave processor out, and call it on each batch."
            )
        return {**view, "image_size": (size["height"], size["width"])}

    @property
    def settings(self) -> str:
        """All that it does to an image, by which a checkpoint tells it from another processor."""
        return str({**self.view, **self.scale})

    @property
    def scale(self) -> dict[str, list[float]]:
        """Its mean and std, on the 0 to 1 scale."""
        images = self.images
        mean, std = (images.image_mean, images.image_std) if images.do_normalize else (0.0, 1.0)
        white = 255 * (images.rescale_factor if images.do_rescale else 1)
        return {"mean": _by_channel(mean, white), "std": _by_channel(std, white)}


def _by_channel(values: Any, white: float) -> list[float]:
    three = values if isinstance(values, list | tuple) else [values] * 3
    return [value / white for value in three]


class CaptionTokens:
    """The ids of all captions. It pickles as its paths. `source` names the cache."""

    def __init__(self, cache: Cache, source: str, captions: Captions, processor: Processor) -> None:
        tokenizer, limit = processor.tokenizer, processor.max_length
        build = partial(_tokenise, captions, tokenizer, limit)
        settings = {
            "version": VERSION,
            "tokenizer": tokenizer_fingerprint(tokenizer),
            "max_length": limit,
            "truncation_side": tokenizer.truncation_side,
        }
        entry = cache.entry("captions", source, settings, captions.digest, build)
        self._ids, self._bounds = entry.mapped(_IDS), entry.mapped(_BOUNDS)
        self.truncated = entry.mapped(_CUT)  # The numbers of the captions that were too long.
        self._width = limit if processor.pads_to_max_length else None
        self._padding_id, self._pads_left = padding_id(tokenizer), tokenizer.padding_side == "left"
        self._has_mask = "attention_mask" in tokenizer.model_input_names

    def padded(self, numbers: np.ndarray) -> dict[str, torch.Tensor]:
        """The text inputs of a model for these captions."""
        starts = self._bounds.array[numbers]
        lengths = self._bounds.array[numbers + 1] - starts
        width = self._width or max(int(lengths.max()), 1)
        positions = np.tile(np.arange(width), (len(numbers), 1))
        if self._pads_left:
            positions -= width - lengths[:, None]
        is_token = (positions >= 0) & (positions < lengths[:, None])
        ids = np.full(positions.shape, self._padding_id, np.int64)
        ids[is_token] = self._ids.array[(starts[:, None] + positions)[is_token]]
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
