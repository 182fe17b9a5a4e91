import csv
import json
import runpy
import shutil
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
from PIL import Image
from timm import create_model
from timm.data import create_transform, resolve_data_config

import recipes
from datamodules import ImageFolderDataModule
from recipes.command import main
from tests.images.photos import picture, put
from tests.recipes.command_line.support import run, stopped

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
    tags = "--data.labels=tags.csv", "--data.label_separator=|"
    fit(recipe, *tags, "--data.channels=1", "--trainer.max_epochs=1")
    recipe("predict")
    with open("predictions.csv", encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    assert len(rows) == 40
    assert {tag for row in rows for tag in row["class"].split("|")} <= {"a", "b", "c", ""}


def predictions(name="predictions.csv"):
    with open(name, encoding="utf-8") as file:
        return list(csv.DictReader(file))


def exported_outputs(paths, mode="RGB"):
    """What timm alone makes of the files, and the names of its outputs."""
    main(["export"])
    model = create_model("local-dir:exported", pretrained=True).eval()
    transform = create_transform(**resolve_data_config(model=model))
    with torch.no_grad():
        outputs = model(torch.stack([transform(Image.open(path).convert(mode)) for path in paths]))
    return outputs, model.pretrained_cfg["label_names"]


def test_folds_give_out_of_fold_probabilities_that_the_export_agrees_with(recipe):
    for fold in range(2):
        fit(recipe, f"--data.fold={fold}", "--data.num_folds=2", "--trainer.max_epochs=2")
        recipe("predict", "--data.predict_split=val", "--probabilities", "--append=true")
    rows = predictions()
    assert len(rows) == len({row["path"] for row in rows}) == 40
    logits, classes = exported_outputs([row["path"] for row in rows[20:]])
    ours = [[float(row[f"probability_{name}"]) for name in classes] for row in rows[20:]]
    assert torch.allclose(logits.softmax(1), torch.tensor(ours), atol=0.01)
    view = json.loads(Path("exported/config.json").read_text())["pretrained_cfg"]
    assert (view["crop_pct"], view["interpolation"]) == (0.95, "bilinear")  # This model's own.

    put(Path("exported/config.json"), "{}")
    with pytest.raises(SystemExit, match="did not write"):
        main(["export"])


def test_regression_predicts_and_exports_in_the_targets_own_units(recipe):
    rows = (f"{path},{1000 + 50 * ('blue' in str(path))},-3\n" for path in Path().rglob("*.png"))
    put(Path("values.csv"), "file,price,offset\n" + "".join(rows))
    data = ("--data.labels=values.csv", "--data.label_column=[price,offset]", "--data.channels=1")
    model = ("--model.ema=0.9", "--model.lr=0.01", "--trainer.max_epochs=2")
    fit(recipe, "--data.task=regression", *data, *model)
    recipe("predict", "--data.root=photos/blue")
    rows = predictions()
    ours = torch.tensor(
        [[float(row[f"prediction_{n}"]) for n in ("price", "offset")] for row in rows]
    )
    assert torch.allclose(ours, torch.tensor([1025.0, -3.0]), atol=60)
    values, names = exported_outputs([row["path"] for row in rows], "L")
    assert names == ["price", "offset"]
    assert torch.allclose(values, ours, atol=1)


def test_the_imagenet_config_resumes_with_the_same_moving_average(recipe):
    config = f"--config={Path(SCRIPT).with_name('imagenet.yaml')}"
    small = ("--model.network=test_resnet", "--data.image_size=32", "--data.batch_size=12")
    options = (config, "--data.root=photos", *small, "--effective_batch_size=24")
    options += ("--trainer.max_epochs=2", "--model.drop_path=0")
    whole = run("fit", *options, recipe="image_folder").lightning_module
    checkpoint = stopped(*options, after_steps=5, recipe="image_folder")
    resumed = run("fit", f"--ckpt_path={checkpoint}", recipe="image_folder").lightning_module
    torch.testing.assert_close(resumed.state_dict(), whole.state_dict(), rtol=0, atol=0)
    assert not torch.equal(whole.evaluated_net.fc.weight, whole.net.fc.weight)


def test_a_model_that_was_evaluated_on_squashed_images_gets_them(recipe, monkeypatch):
    import timm

    create, view = timm.create_model, {"crop_mode": "squash"}
    monkeypatch.setattr(timm, "create_model", partial(create, pretrained_cfg_overlay=view))
    checkpoint = fit(recipe, "--trainer.max_steps=1")
    data = ImageFolderDataModule.load_from_checkpoint(checkpoint)
    wide = Image.linear_gradient("L").rotate(90).resize((96, 40)).convert("RGB")
    config = resolve_data_config({"img_size": 32}, model=create_model("test_resnet")) | view
    assert (data.preprocess(wide) - create_transform(**config)(wide)).abs().max() < 0.05


def test_a_new_run_starts_from_the_moving_average_and_keeps_its_normalisation(recipe):
    checkpoint = fit(recipe, "--trainer.max_steps=3", "--model.ema=0.9")
    options = "--data.root=photos", "--data.image_size=32", "--model.lr=0", "--trainer.max_steps=1"
    new = run("fit", f"--init_from={checkpoint}", *options, recipe="image_folder")
    saved = torch.load(checkpoint)["state_dict"]
    assert new.lightning_module.net.fc.weight.equal(saved["average.module.fc.weight"])
    assert (new.datamodule.mean, new.datamodule.crop_pct) == ((0.5, 0.5, 0.5), 0.95)
