"""`datamodules demo`: draws a messy image folder, reports on it, and trains with mixup."""

import argparse
import io
import logging
import shutil
import tempfile
import time
import warnings
from collections.abc import Sequence
from contextlib import ExitStack, redirect_stdout
from pathlib import Path

import lightning as L
import numpy as np
from PIL import Image, ImageFilter

from datamodules import ImageFolderDataModule
from datamodules.inspection.show import claim_page
from recipes.image_classifier import ImageClassifier
from recipes.sample_data import draw_classes, draw_shape

_TRAINING_COUNTS = {"circle": 600, "square": 240, "triangle": 120, "star": 60}
_TEST_COUNT = 50


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("datamodules demo", description=__doc__)
    parser.add_argument("--out", type=Path, help="a new folder to keep the images in")
    parser.add_argument("--report", type=Path, default="demo-report", help="the report's folder")
    parser.add_argument("--epochs", type=int, default=5, help="epochs to train (default: 5)")
    args = parser.parse_args(argv)
    if args.epochs < 1:
        parser.error("--epochs must be 1 or more")
    if args.out and args.out.exists() and (args.out.is_file() or any(args.out.iterdir())):
        parser.error(f"--out {args.out} is in use. Name a new or empty folder.")

    start = time.perf_counter()
    claim_page(args.report)
    with (
        tempfile.TemporaryDirectory(prefix="demo-") as scratch,
        warnings.catch_warnings(),
        ExitStack() as quiet,
    ):
        # The demo prints its own account, without Lightning's tips and hardware notes.
        logger = logging.getLogger("lightning.pytorch")
        quiet.callback(logger.setLevel, logger.level)
        logger.setLevel(logging.ERROR)
        warnings.filterwarnings("ignore", module="lightning")
        root = (args.out or Path(scratch, "shapes")).absolute()
        counts = ", ".join(f"{count} {name}s" for name, count in _TRAINING_COUNTS.items())
        print(f"1. Drawing {counts}, a test set and some bad files", flush=True)
        draw_classes(root, _TRAINING_COUNTS, _TEST_COUNT)
        _add_faults(root / "train", root / "test")
        _clean_and_train(root, Path(scratch, "cache"), args.report, args.epochs)
    print(f"\nThat took {time.perf_counter() - start:.0f} s. Open {args.report / 'report.html'}.")
    print("For your own photos:")
    print("  datamodules inspect --data ImageFolderDataModule --data.root DIR --out report/")
    print("  datamodules fit --model ImageClassifier --data ImageFolderDataModule --data.root DIR")


def _add_faults(train: Path, test: Path) -> None:
    whole = (train / "circle/000.jpg").read_bytes()
    (train / "circle/half_downloaded.jpg").write_bytes(whole[: len(whole) * 6 // 10])
    (train / "square/empty.jpg").touch()
    (train / "star/not_found.jpg").write_text("<!DOCTYPE html><title>404</title>")
    with Image.open(train / "square/001.jpg") as image:
        image.save(train / "square/001_exported.png")
    shutil.copy(train / "triangle/002.jpg", train / "star/misfiled.jpg")
    shutil.copy(test / "star/003.jpg", train / "star/also_in_test.jpg")
    edits = {
        "circle/004": ("smaller", lambda image: image.resize((56, 56))),
        "star/005": ("brighter", lambda image: image.point(lambda value: value + 15)),
    }
    for name, (suffix, edit) in edits.items():
        with Image.open(train / f"{name}.jpg") as image:
            edit(image).save(train / f"{name}_{suffix}.jpg")
    rng = np.random.default_rng(1)
    draw_shape("star", rng).filter(ImageFilter.GaussianBlur(5)).save(train / "star/shaken.jpg")
    draw_shape("square", rng).point(lambda value: value // 9).save(train / "square/at_night.jpg")
    (train / "circle/.DS_Store").touch()
    (train / "notes.txt").write_text("Shapes drawn by `datamodules demo`.\n")


def _clean_and_train(root: Path, cache_dir: Path, report: Path, epochs: int) -> None:
    L.seed_everything(0, verbose=False)

    print("\n2. Cleaning, caching and writing the report", flush=True)
    data = ImageFolderDataModule(
        root,
        image_size=32,
        batch_size=32,
        crop_scale=(0.6, 1.0),
        balance="oversample",
        mixup=0.2,
        channels_last=True,
        cache_dir=cache_dir,
    )
    data.prepare_data()
    with redirect_stdout(summary := io.StringIO()):
        data.inspect(report)
    print(summary.getvalue().replace(str(root / "_")[:-1], ""), end="")

    class PrintEpochs(L.Callback):
        def on_validation_end(self, trainer: L.Trainer, model: L.LightningModule) -> None:
            accuracy = trainer.callback_metrics["val_accuracy"]
            print(f"  epoch {trainer.current_epoch + 1}: validation {accuracy:.1%}", flush=True)

    print("\n3. Training on balanced classes, with mixup", flush=True)
    model = ImageClassifier(data.num_classes, widths=(32, 64, 64))
    trainer = L.Trainer(
        max_epochs=epochs,
        devices=1,
        callbacks=[PrintEpochs()],
        num_sanity_val_steps=0,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(model, data)
    (scores,) = trainer.test(model, data, verbose=False)
    names = data.prepared.classes
    recalls = ", ".join(f"{name} {scores[f'test_recall/{name}']:.0%}" for name in names)
    print(f"\nTest accuracy: {scores['test_accuracy']:.1%} ({recalls})")
