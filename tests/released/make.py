"""Makes the files in saved/. Run it as a script, with PYTHONPATH at a checkout of release 0.1.0.

For each recipe it keeps the run's config, a checkpoint from the middle of the first epoch, that
checkpoint's validation loss, and the weights at the end of the unbroken run.
"""

import contextlib
import runpy
import shutil
import sys
import tempfile
from pathlib import Path
from unittest import mock

import lightning as L
import torch
from lightning.pytorch.strategies import Strategy

SAVED = Path(__file__).resolve().with_name("saved")
COMMON = "--trainer.max_epochs=2 --trainer.accelerator=cpu --trainer.precision=32-true"
OPTIONS = {
    "cifar10": """--model.widths=[4,4,4] --model.lr=0.01 --data.data_dir=cifar --data.download=false
        --data.batch_size=8 --data.augment=[{"class_path":"Cutout"}]""",
    "image_folder": """--model.network=small --model.pretrained=false --model.widths=[4,4,4]
        --model.lr=0.01 --data.root=photos --data.image_size=24 --data.batch_size=6
        --data.mixup=0.2 --data.balance=oversample""",
    "memmap": """--model.hidden=[8] --data.data=x.npy --data.labels=y.npy --data.batch_size=4
        --effective_batch_size=8 --seed_everything=5""",
    "chat_sft": """--model.model=base --model.lr=0.003 --data.data=chats.jsonl --data.batch_size=2
        --data.max_length=192""",
    "pretrain": """--model.model=base --model.lr=0.003 --data.data=tokens.npy --data.seq_len=16
        --data.batch_size=4 --trainer.accumulate_grad_batches=2""",
}


def run_recipe(name, *arguments):
    """Run a recipe's command line in this process, and return its Trainer."""
    connect = mock.patch.object(Strategy, "connect", autospec=True, side_effect=Strategy.connect)
    with mock.patch.object(sys, "argv", [name, *arguments]), connect as connected:
        runpy.run_module(f"recipes.{name}", run_name="__main__")
    _, model = connected.call_args.args
    return model.trainer


def save_after_two_steps(model, *_):
    if model.global_step == 2 and not Path("middle.ckpt").exists():
        model.trainer.save_checkpoint("middle.ckpt")


def save_recipe(name):
    with mock.patch.object(L.LightningModule, "on_train_batch_end", save_after_two_steps):
        trainer = run_recipe(name, "fit", *COMMON.split(), *OPTIONS[name].split())
    shutil.copy(Path(trainer.log_dir, "config.yaml"), SAVED / f"{name}.yaml")
    shutil.copy("middle.ckpt", SAVED / f"{name}.ckpt")
    validated = run_recipe(name, "validate", "--ckpt_path=middle.ckpt", *COMMON.split())
    results = {
        "weights": dict(trainer.lightning_module.state_dict()),
        "val_loss": float(validated.callback_metrics["val_loss"]),
    }
    torch.save(results, SAVED / f"{name}-results.pt")


def save_issues():
    """The report names files by their whole paths, so "FOLDER" stands for where they lie."""
    from datamodules import ImageFolderDataModule

    ImageFolderDataModule("photos", image_size=24).inspect("report")
    table = Path("report/issues.csv").read_bytes()
    (SAVED / "issues.csv").write_bytes(table.replace(bytes(Path.cwd()), b"FOLDER"))


if __name__ == "__main__":
    from inputs import WRITERS

    torch.set_num_threads(1)
    for name, write in WRITERS.items():
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
            write(Path.cwd())
            save_recipe(name)
            if name == "image_folder":
                save_issues()
