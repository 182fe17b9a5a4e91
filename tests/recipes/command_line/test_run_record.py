"""A run's config.yaml says what the run used, and repeats it."""

from pathlib import Path
from unittest import mock

import pytest
import torch
import yaml

from recipes.image_classifier import ImageClassifier
from tests.recipes.command_line.support import ARRAYS, run, stopped, weights
from tests.released.inputs import write_image_folder

PHOTOS = (
    *("--model.network=small", "--model.pretrained=false", "--model.widths=[4,4,4]"),
    *("--data.root=photos", "--data.image_size=24", "--data.batch_size=8", "--trainer.max_steps=4"),
)


@pytest.fixture
def pretrained(project):
    """The small network claims to have been trained on another scale and crop."""
    write_image_folder(project)
    view = {"crop_pct": 0.9, "interpolation": "bilinear"}
    view["normalize"] = (0.5, 0.5, 0.5), (0.25, 0.25, 0.25)
    with mock.patch.multiple(ImageClassifier, pretrained_view=view):
        yield


def config_of(trainer):
    return Path(trainer.log_dir, "config.yaml")


def test_the_trainers_choices_are_recorded_and_repeated(project):
    open_options = "--trainer.max_epochs=null", "--seed_everything=true"
    first = run("fit", *ARRAYS, *open_options, "--effective_batch_size=32")
    config = yaml.safe_load(config_of(first).read_text())
    used = {"max_epochs": 10, "precision": "32-true", "accumulate_grad_batches": 4}
    assert used.items() <= config["trainer"].items()
    assert config["seed_everything"] == first.datamodule.seed
    assert '#   data.task: "classification"' in config_of(first).read_text()
    assert torch.equal(weights(run("fit", f"--config={config_of(first)}")), weights(first))
    larger = "--data.batch_size=16", "--trainer.max_epochs=1"
    assert run("fit", f"--config={config_of(first)}", *larger).accumulate_grad_batches == 2


def test_what_a_pretrained_model_asked_for_is_recorded_and_can_be_resumed(pretrained):
    checkpoint = stopped(*PHOTOS, recipe="image_folder")
    path = checkpoint.parents[1] / "config.yaml"
    data = yaml.safe_load(path.read_text())["data"]
    assert (data["normalize"], data["crop_pct"]) == ([[0.5] * 3, [0.25] * 3], 0.9)
    assert "#   model.lr: 0.08" in path.read_text()
    resumed = run("fit", f"--config={path}", f"--ckpt_path={checkpoint}", recipe="image_folder")
    again = run("fit", f"--config={path}", recipe="image_folder")
    assert torch.equal(weights(resumed), weights(again))


def test_a_normalisation_that_the_user_chose_is_repeated(pretrained):
    first = run("fit", *PHOTOS, "--data.normalize=dataset", recipe="image_folder")
    again = run("fit", f"--config={config_of(first)}", recipe="image_folder")
    assert again.datamodule.mean == first.datamodule.mean != (0.5, 0.5, 0.5)
    assert f"#   mean: {list(first.datamodule.mean)}" in config_of(first).read_text()
