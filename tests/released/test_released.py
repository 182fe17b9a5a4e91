"""Checkpoints, configs and issues.csv files that earlier releases wrote still work."""

from pathlib import Path

import pytest
import torch

from datamodules import ImageFolderDataModule
from tests.released.inputs import WRITERS, write_image_folder
from tests.released.make import FOLDER, SAVED, run_recipe

RUNS = sorted(SAVED.glob("*/*.ckpt"))
CPU = "--trainer.accelerator=cpu", "--trainer.precision=32-true"


@pytest.mark.parametrize("path", RUNS, ids=lambda path: f"{path.parent.name}-{path.stem}")
def test_a_released_checkpoint_evaluates_resumes_and_starts_a_run(path, tmp_path, monkeypatch):
    name, checkpoint, config = (
        path.stem,
        f"--ckpt_path={path}",
        f"--config={path.with_suffix('.yaml')}",
    )
    WRITERS[name](tmp_path)
    monkeypatch.chdir(tmp_path)
    expected = torch.load(path.with_name(f"{name}-results.pt"))
    final_weights = expected.pop("weights")

    # Only what was dropped anyway is excluded, so the split stays the same.
    issues = path.with_name(f"{name}-issues.csv")
    exclude = []
    if issues.exists():
        header, *lines = issues.read_text().replace(FOLDER, str(tmp_path)).splitlines(True)
        Path("issues.csv").write_text(header + "".join(own for own in lines if ",dropped," in own))
        exclude = ["--data.exclude=issues.csv"]
    scores = run_recipe(name, "validate", checkpoint, *exclude, *CPU).callback_metrics
    # The evaluation view of photos lay up to a pixel away from timm's in 0.1.0.
    tolerance = 5e-3 if (path.parent.name, name) == ("0.1.0", "image_folder") else 1e-4
    assert {key: float(scores[key]) for key in expected} == pytest.approx(expected, rel=tolerance)

    short = ["--model.max_new_tokens=1"] if name in ("chat_sft", "dpo", "pretrain") else []
    run_recipe(name, "predict", checkpoint, "--trainer.limit_predict_batches=1", *short, *CPU)
    assert list(tmp_path.glob("predictions*"))

    resumed = run_recipe(name, "fit", config, checkpoint).lightning_module
    torch.testing.assert_close(dict(resumed.state_dict()), final_weights, rtol=1e-3, atol=2e-4)

    new = run_recipe(name, "fit", config, f"--init_from={path}", "--trainer.fast_dev_run=true")
    assert new.global_step == 1
    if name == "detection":  # Its config says "dataset", which meant "unit" for torchvision.
        assert new.datamodule.statistics["std"] == [1, 1, 1]


def test_a_released_issues_table_still_excludes_its_items(tmp_path):
    write_image_folder(tmp_path)
    table = (SAVED / "0.1.0/issues.csv").read_bytes().replace(b"FOLDER", bytes(tmp_path))
    # As a user would, name one more file in a copy of a line.
    (damaged,) = (line for line in table.splitlines(keepends=True) if b"damaged.jpg" in line)
    (tmp_path / "issues.csv").write_bytes(table + damaged.replace(b"damaged.jpg", b"7.bmp"))

    def count(**options):
        data = ImageFolderDataModule(tmp_path / "photos", image_size=24, val_split=0, **options)
        return sum(len(labels) for _, labels in data.train_dataloader())

    assert (count(), count(exclude=tmp_path / "issues.csv")) == (40, 39)


def test_a_first_release_checkpoint_opens_though_its_template_has_new_markers(
    tmp_path, monkeypatch
):
    WRITERS["chat_sft"](tmp_path)
    monkeypatch.chdir(tmp_path)
    content = torch.load(SAVED / "0.1.0/chat_sft.ckpt")
    content["datamodule_hyper_parameters"]["chat_template"] = "llama3"
    torch.save(content, "old.ckpt")
    options = "--ckpt_path=old.ckpt", "--model.max_new_tokens=0", "--data.max_length=1024", *CPU
    assert "val_loss" in run_recipe("chat_sft", "validate", *options).callback_metrics
    with pytest.raises(SystemExit, match="does not fit.*size mismatch"):
        run_recipe("chat_sft", "validate", *options, "--data.add_tokens=true")
