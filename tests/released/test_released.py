"""Checkpoints, configs and an issues.csv that release 0.1.0 wrote still work."""

import pytest
import torch

from datamodules import ImageFolderDataModule
from recipes.command_line.checkpoints import Checkpoint
from tests.released import make
from tests.released.inputs import WRITERS, write_image_folder
from tests.released.make import run_recipe

SAVED = make.SAVED / "0.1.0"


@pytest.mark.parametrize("name", list(WRITERS)[:5])
def test_a_released_checkpoint_evaluates_and_resumes_as_it_did(name, tmp_path, monkeypatch):
    WRITERS[name](tmp_path)
    monkeypatch.chdir(tmp_path)
    expected = torch.load(SAVED / f"{name}-results.pt")
    checkpoint = f"--ckpt_path={SAVED / name}.ckpt"

    options = "--trainer.accelerator=cpu", "--trainer.precision=32-true"
    loss = run_recipe(name, "validate", checkpoint, *options).callback_metrics["val_loss"]
    # The evaluation view of photos lay up to a pixel away from timm's in that release.
    tolerance = 5e-3 if name == "image_folder" else 1e-4
    assert float(loss) == pytest.approx(expected["val_loss"], rel=tolerance)

    resumed = run_recipe(name, "fit", f"--config={SAVED / name}.yaml", checkpoint)
    weights = dict(resumed.lightning_module.state_dict())
    torch.testing.assert_close(weights, expected["weights"], rtol=1e-3, atol=2e-4)


def test_a_released_issues_table_still_excludes_its_items(tmp_path):
    write_image_folder(tmp_path)
    table = (SAVED / "issues.csv").read_bytes().replace(b"FOLDER", bytes(tmp_path))
    # As a user would, name one more file in a copy of a line.
    (damaged,) = (line for line in table.splitlines(keepends=True) if b"damaged.jpg" in line)
    (tmp_path / "issues.csv").write_bytes(table + damaged.replace(b"damaged.jpg", b"7.bmp"))

    def count(**options):
        data = ImageFolderDataModule(tmp_path / "photos", image_size=24, val_split=0, **options)
        return sum(len(labels) for _, labels in data.train_dataloader())

    assert (count(), count(exclude=tmp_path / "issues.csv")) == (40, 39)


def test_a_released_chat_checkpoint_gets_no_new_tokens():
    assert Checkpoint(SAVED / "chat_sft.ckpt").data_arguments["add_tokens"] is False
