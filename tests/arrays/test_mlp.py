import csv
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

import recipes
from datamodules import MemmapDataModule
from recipes.command_line.cli import RecipeCLI
from recipes.mlp import MLP
from tests.arrays.reading import saved
from tests.training import quiet_trainer

QUIET = ["--trainer.accelerator=cpu", "--trainer.enable_progress_bar=false"]


@pytest.fixture
def recipe(tmp_path, monkeypatch):
    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["memmap.py", *map(str, arguments), *QUIET])
        defaults = Path(recipes.__file__).with_name("memmap.yaml")
        return RecipeCLI(MLP, MemmapDataModule, defaults).trainer

    monkeypatch.chdir(tmp_path)
    return run


def test_regression_predicts_new_rows_in_the_targets_own_units(recipe, tmp_path):
    x = np.random.default_rng(0).normal(50, [1, 100], (620, 2))
    prices = 3e5 + x @ [2e4, 200]
    np.savez(tmp_path / "houses.npz", x=x[20:], price=prices[20:])
    options = ["--data.labels=price", "--data.batch_size=32", "--model.hidden=[32]"]
    trainer = recipe("fit", "--data.data=houses.npz", "--model.lr=0.02", *options)
    assert trainer.callback_metrics["val_r2"] > 0.97
    assert 100 < trainer.callback_metrics["val_rmse"] < 5000
    recipe("predict", "--data.data", saved(tmp_path, "new", x[:20]))
    with open("predictions.csv") as file:
        predicted = [float(row["prediction"]) for row in csv.DictReader(file)]
    assert np.abs(predicted - prices[:20]).mean() < 5000


def test_a_table_is_classified_through_embeddings(recipe, tmp_path):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"town": rng.choice(list("uvwx"), 420), "size": rng.normal(size=420)})
    frame["kind"] = np.where(frame.town.isin(["u", "x"]), "near", "far")
    frame[20:].to_csv(tmp_path / "towns.csv", index=False)
    frame[["size", "town"]][:20].to_csv(tmp_path / "new.csv", index=False)
    options = ["--data.labels=kind", "--data.categorical=codes", "--data.batch_size=64"]
    trainer = recipe(
        "fit", "--data.data=towns.csv", "--model.hidden=[16]", "--model.lr=0.02", *options
    )
    assert trainer.lightning_module.embeddings[0].num_embeddings == 5
    recipe("predict", "--data.data=new.csv")
    assert pd.read_csv("predictions.csv")["class"].tolist() == frame.kind[:20].tolist()


def test_windows_are_forecast(recipe, tmp_path):
    steps = np.arange(400)
    frame = pd.DataFrame(
        {"level": 50 + np.sin(steps / 3), "shift": np.array(["am", "pm"])[steps % 2]}
    )
    frame.to_csv(tmp_path / "levels.csv", index=False)
    frame[-10:-2].to_csv(tmp_path / "latest.csv", index=False)
    options = ["--data.labels=level", "--data.window=8", "--data.horizon=2", "--data.batch_size=32"]
    options += ["--data.categorical=codes", "--model.hidden=[32]", "--model.lr=0.02"]
    assert recipe("fit", "--data.data=levels.csv", *options).callback_metrics["val_r2"] > 0.95
    recipe("predict", "--data.data=latest.csv")
    assert np.allclose(
        pd.read_csv("predictions.csv").iloc[0, 1:].tolist(), frame.level[-2:], atol=0.2
    )


def test_a_dict_of_arrays_is_classified():
    torch.manual_seed(0)
    a, b = np.random.default_rng(0).normal(size=(2, 600))
    arrays = {"a": a, "b": b[:, None], "sign": np.where(a + b > 0, "plus", "minus")}
    data = MemmapDataModule(arrays, "sign", batch_size=32)
    trainer = quiet_trainer(max_epochs=3)
    trainer.fit(MLP(data.num_features, data.num_outputs, data.task, [16], lr=0.03), data)
    assert trainer.callback_metrics["val_accuracy"] > 0.9


def test_the_recipe_learns_cifar10_saved_as_arrays(recipe, real_data, tmp_path):
    sheet = np.asarray(Image.open(real_data / "cifar10" / "data_batch_1.webp").convert("RGB"))
    x = sheet.reshape(100, 32, 100, 32, 3).swapaxes(1, 2).reshape(-1, 32, 32, 3)
    y = list(map(int, (real_data / "cifar10" / "data_batch_1.labels").read_text().strip()))
    files = ["--data.data", saved(tmp_path, "x", x), "--data.labels", saved(tmp_path, "y", y)]
    trainer = recipe("fit", *files, "--trainer.max_epochs=2", "--model.hidden=[64]")
    assert trainer.callback_metrics["val_accuracy"] > 0.33
