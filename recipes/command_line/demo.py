"""`datamodules demo`: draws a messy image folder, reports on it, and trains with mixup."""

import argparse
import importlib
import io
import logging
import tempfile
import time
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from pathlib import Path

from recipes.sample_data.shapes import TRAINING_COUNTS, draw_folder


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("datamodules demo", description=__doc__)
    parser.add_argument("--out", type=Path, help="a new folder to keep the images in")
    parser.add_argument(
        "--report",
        type=Path,
        default="demo-report",
        help="the report's folder (default: %(default)s)",
    )
    parser.add_argument("--epochs", type=int, default=5, help="epochs to train (default: 5)")
    args = parser.parse_args(argv)
    if args.epochs < 1:
        parser.error("--epochs must be 1 or more")
    if args.report.is_file():
        parser.error(f"--report {args.report} is a file. Name a folder.")
    if args.out and args.out.exists() and (args.out.is_file() or any(args.out.iterdir())):
        parser.error(f"--out {args.out} is in use. Name a new or empty folder.")

    start = time.perf_counter()
    from datamodules.errors import DataError
    from datamodules.inspection.show import claim_page

    try:
        claim_page(args.report)
    except DataError as error:
        parser.error(f"--report cannot be used: {error}")
    with tempfile.TemporaryDirectory(prefix="demo-") as scratch, _without_lightnings_notes():
        root = (args.out or Path(scratch, "shapes")).absolute()
        counts = ", ".join(f"{count} {name}s" for name, count in TRAINING_COUNTS.items())
        print(f"1. Drawing {counts}, a test set and some bad files", flush=True)
        draw_folder(root)
        clean_and_train(root, Path(scratch, "cache"), args.report, args.epochs)
    print(f"\nThat took {time.perf_counter() - start:.0f} s. Open {args.report / 'report.html'}.")
    print("For your own photos:")
    print("  datamodules inspect --data ImageFolderDataModule --data.root DIR --out report/")
    print("  datamodules fit --model ImageClassifier --data ImageFolderDataModule --data.root DIR")


@contextmanager
def _without_lightnings_notes() -> Iterator[None]:
    """The demo prints its own account, without Lightning's tips and hardware notes."""
    importlib.import_module("lightning.pytorch")  # It sets its logger's level when it is imported.
    logger = logging.getLogger("lightning.pytorch")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module="lightning")
            yield
    finally:
        logger.setLevel(level)


def clean_and_train(root: Path, cache_dir: Path, report: Path, epochs: int) -> None:
    import lightning as L

    from datamodules import ImageFolderDataModule
    from recipes.image_classifier import ImageClassifier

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
    recalls = ", ".join(
        f"{name} {scores[f'test_recall/{name}']:.0%}" for name in data.prepared.classes
    )
    print(f"\nTest accuracy: {scores['test_accuracy']:.1%} ({recalls})")
