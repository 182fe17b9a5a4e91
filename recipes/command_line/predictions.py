"""Writes a model's predictions: as a table, as COCO results, or as masks."""

import csv
import hashlib
import json
import os
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import lightning as L
import numpy as np
import torch
import xxhash
from lightning.pytorch.utilities import rank_zero_info, rank_zero_warn
from PIL import Image, PngImagePlugin

from datamodules.base import BaseDataModule
from datamodules.common import checks
from datamodules.common.outputs import claim_file
from datamodules.common.plain_text import csv_cell, printable, some
from datamodules.errors import DataError
from datamodules.images.masks import colours
from datamodules.loading.loader import Loader
from datamodules.loading.run import gather_from_all_ranks, trainer_run
from datamodules.sources.files import common_folder

Cells = dict[str, list[str]]
ResultsByImage = dict[int, list[dict[str, Any]]]

_RECIPES_HEADER = re.compile(
    rb"(path|item),([^,]*,){0,4}(class,confidence|loss,tokens|chosen_reward,rejected_reward"
    rb'|prediction|"?prediction_[^,]*)(,"?(probability|prediction)_.*|(,reply|,label|,fold|,reason)*)'
    rb"\r\n|path,reason\r\n"
)
# The user's own model may write any columns, even those of a label file. Its file is known by a
# digest of the content, in an extended attribute.
_DIGEST_ATTRIBUTE = "user.datamodules.predictions"
# A mask of ours carries a digest of its pixels, so one that somebody has corrected is theirs.
_DIGEST_KEY = "datamodules prediction"
_BOX_KEYS = ["image_id", "file_name", "category_id", "bbox", "score"]


def writer_for(options: Any, model: Any, inputs: list[Path]) -> L.Callback:
    """A model whose predictions are no table brings its own. `inputs` are never overwritten."""
    if options.probabilities:
        if not hasattr(model, "predicts_probabilities") or getattr(model, "regresses", False):
            raise DataError("--probabilities needs one of the recipes' models, with classes.")
        model.predicts_probabilities = True
    if hasattr(model, "prediction_writer"):
        if options.append:
            raise DataError("--append needs a model whose predictions are a CSV file.")
        return model.prediction_writer(options.out, inputs)
    path = "predictions.csv" if options.out is None else options.out
    return PredictionWriter(path, inputs, options.append)


# Tables.


class PredictionWriter(L.Callback):
    """One row for each input, in the data's order, from a `predict_step` that returns columns.

    The column "index" becomes the item's path or ids, and "class" the class's name. Held-out data
    also gets its `label` and `fold`. An input that could not be read gets only a `reason`.

    Args:
        path: The file to write.
        inputs: The files that are being read.
        append: Keep the file's rows for other items.
    """

    def __init__(self, path: str | Path, inputs: Iterable[Path] = (), append: bool = False) -> None:
        self.append = append
        self.path = claim_file("out", path, holds_predictions, inputs)
        self._batches: list[dict[str, Any]] = []

    def on_predict_batch_end(
        self, trainer: L.Trainer, pl_module: L.LightningModule, outputs: Any, *_: Any, **__: Any
    ) -> None:
        if isinstance(outputs, dict) and "index" in outputs:
            self._batches.append(
                {name: own if isinstance(own, list) else own.cpu() for name, own in outputs.items()}
            )
        else:
            rank_zero_warn(
                f"Nothing is written to {self.path}: predict_step must return a dict of tensors "
                'with the batch\'s index, such as {"index": index, "class": logits.argmax(1)}.'
            )

    def on_predict_end(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        data = trainer.datamodule  # type: ignore[attr-defined]
        own, self._batches = self._batches, []
        batches = [batch for rank in gather_from_all_ranks(own) for batch in rank]
        if not batches:
            return
        has_targets = not batches[0].keys().isdisjoint(("class", "prediction"))
        truth = _held_out_targets(trainer, data) if has_targets else {}
        if trainer.is_global_zero:
            self._write(_table(batches, truth, data))

    def _write(self, table: Cells) -> None:
        count = len(next(iter(table.values())))
        if self.append and self.path.is_file() and self.path.stat().st_size:
            table = self._after_earlier_rows(table)
        write_rows(self.path, [table, *zip(*table.values(), strict=True)])
        rank_zero_info(printable(f"Wrote {count:,} rows to {self.path}"))
        if score := _score(table):
            print(printable(f"Over all {len(next(iter(table.values()))):,} rows there: {score}"))

    def _after_earlier_rows(self, table: Cells) -> Cells:
        with self.path.open(newline="", encoding="utf-8", errors="surrogateescape") as file:
            header, *rows = csv.reader(file)
        if not {*header} ^ {*table} <= {"reason"}:
            raise DataError(
                f"--append cannot add the columns {some(table)} to {self.path}, which has "
                f"{some(header)}. Name another file with --out."
            )
        items = table[header[0]]
        replaced = set(items)
        kept = [dict(zip(header, row, strict=True)) for row in rows if row[0] not in replaced]
        if len(kept) < len(rows):
            rank_zero_warn(
                f"--append replaces the earlier rows of {len(rows) - len(kept):,} items. To "
                "average several models, write a file for each and run `datamodules submit`."
            )
        return {
            name: [row.get(name, "") for row in kept] + table.get(name, [""] * len(items))
            for name in dict.fromkeys([*header, *table])
        }


def _table(batches: list[dict[str, Any]], truth: dict[str, torch.Tensor], data: Any) -> Cells:
    index, order = torch.cat([batch["index"] for batch in batches]).sort()
    index, order = index[index >= 0], order[index >= 0]
    items = data.items(index)
    results: Cells = {}
    for name in batches[0]:
        parts = [batch[name] for batch in batches]
        if isinstance(parts[0], list):
            texts = [text for part in parts for text in part]
            results[name] = [csv_cell(texts[at]) for at in order.tolist()]
        elif name != "index":
            results |= _cells(name, torch.cat(parts)[order], data, is_class=name == "class")
    if truth:
        targets = torch.stack([truth[item] for item in items])
        results |= _cells("label", targets, data, is_class="class" in results)
    if getattr(data, "predict_split", None) == "val" and data.fold is not None:
        results["fold"] = [str(data.fold)] * len(items)

    rows = index.tolist()
    if reasons := _reasons_for_others(data, set(items)):
        rank_zero_warn(f"{len(reasons):,} inputs have no prediction. See the column `reason`.")
        known = {name: row for row, name in data.parts["predict"].find(reasons).items()}
        results = {name: cells + [""] * len(reasons) for name, cells in results.items()}
        results["reason"] = [""] * len(items) + [csv_cell(printable(r)) for r in reasons.values()]
        rows, items = rows + [known.get(name, -1) for name in reasons], [*items, *reasons]
    table = {"path" if hasattr(data, "root") else "item": list(map(csv_cell, items))}
    if hasattr(data, "keys_of") and min(rows) >= 0:
        for name, keys in data.keys_of(np.array(rows)).to_pydict().items():
            title = f"data_{name}" if name in (*table, *results) else csv_cell(printable(name))
            table[title] = ["" if key is None else csv_cell(key) for key in keys]
    in_order = sorted(range(len(rows)), key=lambda at: (rows[at] < 0, rows[at]))
    return {name: [cells[at] for at in in_order] for name, cells in (table | results).items()}


def _cells(name: str, column: torch.Tensor, data: Any, is_class: bool) -> Cells:
    if is_class:
        classes = [printable(label) for label in data.classes]
        if column.ndim == 1:
            names = [classes[int(label)] for label in column.tolist()]
        else:
            names = ["|".join(classes[i] for i in (row > 0.5).nonzero()[:, 0]) for row in column]
        numeric = all(isinstance(label, int | float) for label in data.classes)
        return {name: names if numeric else list(map(csv_cell, names))}
    values = column.reshape(len(column), -1).T.tolist()
    parts = {"probability": "classes", "prediction": "target_names", "label": "target_names"}
    suffixes = getattr(data, parts[name], ()) if name in parts else ()
    if len(suffixes) != len(values):
        suffixes = range(len(values))
    names = [name] if len(values) == 1 else [f"{name}_{printable(end)}" for end in suffixes]
    return {key: [f"{v:.7g}" for v in row] for key, row in zip(names, values, strict=True)}


def _held_out_targets(trainer: L.Trainer, data: Any) -> dict[str, torch.Tensor]:
    """Each item's target as validation sees it, if validation data is being predicted."""
    loader = data.val_dataloader() if getattr(data, "predict_split", None) == "val" else None
    if not isinstance(loader, Loader):
        return {}
    own: dict[str, torch.Tensor] = {}
    for step, batch in zip(loader.plan(trainer_run(trainer)).steps(0), loader, strict=True):
        if isinstance(batch, dict):
            targets = batch.get(getattr(data, "label_key", None))
        else:
            targets = batch[1] if isinstance(batch, tuple | list) else None
        if isinstance(targets, torch.Tensor):
            own.update(zip(data.items(step.positions, "val"), targets.cpu().clone(), strict=True))
    return {item: y for rank in gather_from_all_ranks(own) for item, y in rank.items()}


def _reasons_for_others(data: Any, predicted: set[str]) -> dict[str, str]:
    """Why each of the other inputs has no prediction. What cleaning dropped is in no fold."""
    if not isinstance(data, BaseDataModule) or getattr(data, "predict_split", None) == "val":
        return {}
    report = data.prepared.report
    split = getattr(data, "predict_split", None)
    split = split or next(n for n in ("predict", "test", "train", "val") if n in report.counts)
    dropped = (issue for issue in report.dropped if issue.split == split)
    return {one.item: f"{one.issue}: {one.reason}" for one in dropped if one.item not in predicted}


def _write_reasons(trainer: Any, path: Path) -> None:
    """COCO's results and masks have no place for a reason, so a table beside them has it."""
    data = trainer.datamodule
    reasons = _reasons_for_others(data, set(data.items(data.parts["predict"].rows.array())))
    if reasons and trainer.is_global_zero:
        rank_zero_warn(printable(f"{len(reasons):,} images have no prediction. See {path}"))
        rows = ([csv_cell(item), csv_cell(printable(why))] for item, why in reasons.items())
        write_rows(claim_file("out", path, holds_predictions), [["path", "reason"], *rows])
    elif trainer.is_global_zero and path.is_file() and holds_predictions(path):
        path.unlink()


def _score(table: Cells) -> str | None:
    """Of held-out rows. With a file of all folds, that is the out-of-fold score."""
    if "class" in table and "label" in table:
        return f"accuracy {np.mean(np.array(table['class']) == np.array(table['label'])):.4f}"
    errors = [
        np.array(cells, float) - np.array(table[label], float)
        for name, cells in table.items()
        if name.startswith("prediction")
        and (label := name.replace("prediction", "label", 1)) in table
    ]
    return f"RMSE {np.sqrt(np.mean(np.square(errors))):.6g}" if errors else None


def write_rows(path: Path, rows: Iterable[Iterable[str]], **dialect: Any) -> None:
    """Writes a CSV file that `holds_predictions` knows again."""
    with path.open("w", newline="", encoding="utf-8", errors="surrogateescape") as file:
        csv.writer(file, **dialect).writerows(rows)
    with suppress(OSError, AttributeError):  # Not every system has extended attributes.
        if path.is_file():
            os.setxattr(path, _DIGEST_ATTRIBUTE, _file_digest(path))


def holds_predictions(path: Path) -> bool:
    """A file that has been edited since it was written is the user's."""
    with suppress(OSError, AttributeError):
        return os.getxattr(path, _DIGEST_ATTRIBUTE) == _file_digest(path)
    with path.open("rb") as file:
        return bool(_RECIPES_HEADER.fullmatch(file.readline(1 << 20)))


def _file_digest(path: Path) -> bytes:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()


# Boxes.


def from_all_ranks(own: ResultsByImage) -> list[dict[str, Any]]:
    """In the order of the images. One that several ranks have seen counts once."""
    parts = gather_from_all_ranks(own)
    by_image = {row: results for part in parts for row, results in part.items()}
    return [result for row in sorted(by_image) for result in by_image[row]]


class BoxWriter(L.Callback):
    """Collects what `predict_step` returns, which is COCO results by each image's index."""

    def __init__(self, path: str | Path | None, inputs: Iterable[Path] = ()) -> None:
        self.path = claim_file("out", path or "predictions.json", _is_our_results, inputs)
        self._results: ResultsByImage = {}

    def on_predict_start(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        _write_reasons(trainer, self.path.with_name(f"{self.path.stem}-reasons.csv"))

    def on_predict_batch_end(
        self, trainer: L.Trainer, pl_module: L.LightningModule, outputs: Any, *_: Any, **__: Any
    ) -> None:
        self._results.update(outputs)

    def on_predict_end(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        results = from_all_ranks(self._results)
        if trainer.is_global_zero:
            self.path.write_text(json.dumps(results), encoding="utf-8")
        rank_zero_info(printable(f"Wrote {len(results):,} boxes to {self.path}"))


def _is_our_results(path: Path) -> bool:
    try:
        results = json.loads(path.read_bytes())
        return isinstance(results, list) and all(list(result) == _BOX_KEYS for result in results)
    except (ValueError, TypeError, RecursionError):
        return False


# Masks.


class MaskWriter(L.Callback):
    """One file an image, named and nested like it, from a `predict_step` of masks by index."""

    def __init__(self, folder: str | Path | None, inputs: Iterable[Path] = ()) -> None:
        self.folder = checks.path("out", folder or "predictions")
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
        _write_reasons(trainer, self.folder / "reasons.csv")
        trainer.strategy.barrier()  # No rank may find another's file half written.

    def on_predict_batch_end(
        self, trainer: L.Trainer, pl_module: L.LightningModule, outputs: Any, *_: Any, **__: Any
    ) -> None:
        for row in list(outputs):
            mask = outputs.pop(row)  # Or the Trainer would keep every mask in memory.
            image = Image.fromarray(self._pixels[mask.cpu().numpy()])
            info = PngImagePlugin.PngInfo()
            info.add_text(_DIGEST_KEY, _pixel_digest(image))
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
    stems = [os.path.splitext(name)[0] for name in names]
    counts = Counter(map(str.casefold, stems))
    pairs = zip(stems, names, strict=True)
    return [f"{stem if counts[stem.casefold()] == 1 else name}.png" for stem, name in pairs]


def _pixel_of_each_class(classes: list[str], mask_values: Mapping[Any, str | None]) -> np.ndarray:
    """Its first value in the training masks or, where those were drawn from shapes, its number."""
    first = {name: value for value, name in reversed(list(mask_values.items()))}
    values = np.array([first[name] for name in classes])
    if values.dtype.kind == "i" and values.max() >= colours.COLOUR:
        return colours.channels(values).astype(np.uint8)
    if values.dtype.kind != "i" or not 0 <= values.min() <= values.max() < 1 << 16:
        values = np.arange(len(classes))
    return values.astype(np.uint8 if values.max() < 256 else np.uint16)


def _pixel_digest(image: Image.Image) -> str:
    return xxhash.xxh3_64_hexdigest(image.tobytes())


def _is_our_mask(path: Path) -> bool:
    try:
        with Image.open(path, formats=["PNG"]) as image:
            return _DIGEST_KEY in image.info and image.info[_DIGEST_KEY] == _pixel_digest(image)
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError):
        return False
