import csv
import os
import signal
from pathlib import Path
from unittest import mock

import lightning as L
import pytest
import torch

from tests.released.make import run_recipe

ARRAYS = ("--data.data=x.npy", "--data.labels=y.npy", "--data.batch_size=8", "--model.hidden=[4]")
QUIET = ("--trainer.enable_progress_bar=false", "--trainer.enable_model_summary=false")


def run(*arguments, recipe="memmap"):
    """As a new process would, with no seed left over."""
    os.environ.pop("PL_GLOBAL_SEED", None)
    return run_recipe(recipe, *arguments, *QUIET, "--trainer.accelerator=cpu")


def stopped(*arguments, after_steps=2, by=signal.SIGTERM, recipe="memmap"):
    """The checkpoint that a fit leaves when it gets a signal in the middle of a batch."""

    def send(model, *_):
        if model.global_step == after_steps:
            os.kill(os.getpid(), by)

    with (
        mock.patch.object(L.LightningModule, "on_before_backward", send),
        pytest.raises(SystemExit, match=str(128 + by)),
    ):
        run("fit", *arguments, recipe=recipe)
    return max(Path.cwd().rglob("stopped-*.ckpt"))


def weights(trainer):
    return torch.cat([weight.flatten() for weight in trainer.lightning_module.parameters()])


def finished(*arguments, recipe="memmap"):
    """The option that names the last checkpoint of a whole fit."""
    trainer = run("fit", *arguments, recipe=recipe)
    return f"--ckpt_path={Path(trainer.checkpoint_callback.best_model_path).absolute()}"


def rows_of(path="predictions.csv"):
    with open(path, encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))
