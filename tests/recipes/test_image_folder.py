import csv
import runpy
import shutil
import sys
from pathlib import Path

import pytest
import torch
from PIL import Image

import recipes
from tests.images.photos import picture, put

SCRIPT = str(Path(recipes.__file__).with_name("image_folder.py"))
COLOURS = {"=red": (220, 30, 30), "blue": (30, 30, 220)}
TRANSFORM = """
data:
  transform:
    class_path: torchvision.transforms.v2.Compose
    init_args:
      transforms:
        - class_path: torchvision.transforms.v2.RandomResizedCrop
          init_args: {size: 32}
"""
ALBUMENTATIONS = """
data:
  transform:
    class_path: albumentations.Compose
    init_args:
      transforms:
        - class_path: albumentations.Resize
          init_args: {height: 32, width: 32}
"""


@pytest.fixture
def recipe(tmp_path, monkeypatch):
    """Runs the script beside a folder of red and blue pictures, with no weights to download."""
    import timm

    create = timm.create_model
    monkeypatch.setattr(timm, "create_model", lambda name, _, **options: create(name, **options))
    monkeypatch.chdir(tmp_path)
    for name, colour in COLOURS.items():
        for number in range(20):
            tinted = Image.blend(picture((name, number)), Image.new("RGB", (16, 12), colour), 0.8)
            put(tmp_path / "photos" / name / f"{number}.png", tinted)

    def run(*arguments):
        quiet = ["--trainer.accelerator=cpu", "--trainer.enable_progress_bar=false"]
        monkeypatch.setattr(sys, "argv", [SCRIPT, *arguments, *quiet])
        runpy.run_path(SCRIPT, run_name="__main__")

    return run


def fit(recipe, *arguments):
    small = ("--model.network=test_resnet.r160_in1k", "--data.image_size=32", "--data.batch_size=4")
    recipe("fit", "--data.root=photos", *small, *arguments)
    return next(Path().glob("lightning_logs/*/checkpoints/*.ckpt"))


def test_a_checkpoint_alone_predicts_class_names_for_new_photos(recipe):
    checkpoint = fit(recipe, "--trainer.max_epochs=6", "--model.lr=0.01")
    state = torch.load(checkpoint, weights_only=True)["ImageFolderDataModule"]
    assert state["statistics"]["mean"] == [0.5, 0.5, 0.5]  # This model's own, not ImageNet's.

    shutil.rmtree("photos")
    for name, colour in {"june/a.png": "blue", "june/b.png": "blue", "c.png": "=red"}.items():
        put(Path("new", name), Image.new("RGB", (50, 40), COLOURS[colour]))
    recipe("predict", f"--ckpt_path={checkpoint}", "--data.root=new")
    with open("predictions.csv", encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    found = {Path(row["path"]).name: row["class"] for row in rows}
    assert found == {"a.png": "blue", "b.png": "blue", "c.png": "'=red"}
    assert all(0.5 < float(row["confidence"]) <= 1 for row in rows)


@pytest.mark.parametrize(
    "config", [TRANSFORM, ALBUMENTATIONS], ids=["torchvision", "albumentations"]
)
def test_a_transform_can_be_given_in_yaml(recipe, config):
    put(Path("mine.yaml"), config)
    checkpoint = fit(recipe, "--config=mine.yaml", "--trainer.max_epochs=1", "--data.num_workers=0")
    state = torch.load(checkpoint, weights_only=True)["ImageFolderDataModule"]
    assert "Compose" in state["settings"]["transform"]


def test_a_multi_label_file_trains_a_one_channel_model(recipe):
    rows = (f"blue/{number},{('a|b', 'b', 'c')[number % 3]}\n" for number in range(20))
    put(Path("tags.csv"), "id,tags\n" + "".join(rows))
    fit(recipe, "--data.labels=tags.csv", "--data.channels=1", "--trainer.max_epochs=1")
    recipe("predict")
    with open("predictions.csv", encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    assert len(rows) == 40
    assert {tag for row in rows for tag in row["class"].split("|")} <= {"a", "b", "c", ""}
