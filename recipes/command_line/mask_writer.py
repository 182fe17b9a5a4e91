"""Writes a model's predictions as PNG masks, with the values of those that it was trained on."""

import os
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import lightning as L
import numpy as np
import xxhash
from lightning.pytorch.utilities import rank_zero_info
from PIL import Image, PngImagePlugin

from datamodules.common import checks
from datamodules.common.outputs import claim_file
from datamodules.common.plain_text import printable
from datamodules.errors import DataError
from datamodules.images.listing.matching import stem_of
from datamodules.images.masks import colours
from datamodules.sources.files import common_folder

# A mask of ours carries a digest of its pixels, so one that somebody has corrected is theirs.
_DIGEST_KEY = "datamodules prediction"


class MaskWriter(L.Callback):
    """One file an image, named and nested like it, from a `predict_step` of masks by index."""

    def __init__(self, folder: str | Path, inputs: Iterable[Path] = ()) -> None:
        self.folder = checks.path("out", folder)
        for place in inputs:
            if self.folder.resolve().is_relative_to(place.resolve()):
                raise DataError(
                    f"out {self.folder} lies in {place}, where predictions would be taken for "
                    "data. Name a folder outside it."
                )
        self._paths: dict[int, Path] = {}
        self._pixels = np.empty(0)

    def on_predict_start(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        data = trainer.datamodule  # type: ignore[attr-defined]
        rows = data.parts["predict"].rows.array().tolist()
        paths = [self.folder / name for name in _file_names(data.items(rows))]
        self._paths = {
            row: claim_file("out", path, _is_our_mask)
            for row, path in zip(rows, paths, strict=True)
        }
        self._pixels = _pixel_of_each_class(data.classes, data.mask_values)
        trainer.strategy.barrier()  # No rank may find another's file half written.

    def on_predict_batch_end(
        self, trainer: L.Trainer, pl_module: L.LightningModule, outputs: Any, *_: Any, **__: Any
    ) -> None:
        for row in list(outputs):
            mask = outputs.pop(row)  # Or the Trainer would keep every mask in memory.
            image, info = (
                Image.fromarray(self._pixels[mask.cpu().numpy()]),
                PngImagePlugin.PngInfo(),
            )
            info.add_text(_DIGEST_KEY, _digest(image))
            image.save(self._paths[row], pnginfo=info)

    def on_predict_end(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        rank_zero_info(printable(f"Wrote {len(self._paths):,} masks to {self.folder}"))


def _file_names(items: list[str]) -> list[str]:
    """Relative paths. "a.jpg" gives "a.png", or "a.jpg.png" if another image has its stem."""
    top = common_folder([os.path.dirname(item) for item in items])
    # The names in a data set are anybody's text, and must not lead out of the folder.
    names = [
        re.sub(r"(?<![^/\\])\.\.(?![^/\\])", "_", item[len(top) :]).lstrip("/\\") for item in items
    ]
    stems = Counter(stem_of(name).casefold() for name in names)
    return [
        f"{stem_of(name) if stems[stem_of(name).casefold()] == 1 else name}.png" for name in names
    ]


def _pixel_of_each_class(classes: list[str], mask_values: Mapping[Any, str | None]) -> np.ndarray:
    """Its first value in the training masks or, where those were drawn from shapes, its number."""
    first = {name: value for value, name in reversed(list(mask_values.items()))}
    values = np.array([first[name] for name in classes])
    if values.dtype.kind == "i" and values.max() >= colours.COLOUR:
        return colours.channels(values).astype(np.uint8)
    if values.dtype.kind != "i" or not 0 <= values.min() <= values.max() < 1 << 16:
        values = np.arange(len(classes))
    return values.astype(np.uint8 if values.max() < 256 else np.uint16)


def _digest(image: Image.Image) -> str:
    return xxhash.xxh3_64_hexdigest(image.tobytes())


def _is_our_mask(path: Path) -> bool:
    try:
        with Image.open(path, formats=["PNG"]) as image:
            return _DIGEST_KEY in image.info and image.info[_DIGEST_KEY] == _digest(image)
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError):
        return False
