import csv
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import yaml

import recipes
from recipes.command import main
from tests import cifar_files

SCRIPT = Path(recipes.__file__).with_name("cifar10.py")
QUICK = ["--trainer.max_epochs=1", "--trainer.accelerator=cpu", "--model.widths=[24,24,24]"]
DATA = ["--data=CIFAR10DataModule", "--data.data_dir=data", "--data.download=false"]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    cifar_files.write_python(tmp_path / "data", *cifar_files.made_up())
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["datamodules"])
    return tmp_path


def script(*arguments):
    sys.argv[1:] = arguments
    runpy.run_path(str(SCRIPT), run_name="__main__")


def test_the_recipe_trains_and_then_tests_its_newest_checkpoint(capsys):
    script("fit", *QUICK, "--data.batch_size=8", "--effective_batch_size=32", "--lr_scaling=sqrt")
    assert "8 x 4 x 1 = 32, learning rate 0.16" in capsys.readouterr().out
    script("test")
    assert "test_recall/airplane" in capsys.readouterr().out


def test_the_94_percent_config_is_valid(capsys):
    with pytest.raises(SystemExit):
        script("fit", f"--config={SCRIPT.with_name('cifar10_94.yaml')}", "--print_config")
    config = yaml.safe_load(capsys.readouterr().out)
    assert config["model"]["tta"] == "shift" and config["data"]["alternate_flip"]


def test_a_checkpoint_alone_is_enough_to_predict_validate_and_resume(folder):
    cutout = '--data.augment=[{"class_path": "Cutout"}]'
    main(["fit", "--model=ImageClassifier", *QUICK, *DATA, "--data.split_seed=3", cutout])
    (checkpoint,) = folder.rglob("*.ckpt")
    assert torch.load(checkpoint, weights_only=True)["hyper_parameters"]["num_classes"] == 10
    main(["predict", f"--ckpt_path={checkpoint}", "--out=out/predicted.csv"])
    with open("out/predicted.csv") as file:
        rows = list(csv.DictReader(file))
    assert [row["item"] for row in rows] == [f"test/{i}" for i in range(10)]
    assert all(row["class"].isalpha() and 0 < float(row["confidence"]) <= 1 for row in rows)
    main(["validate", f"--ckpt_path={checkpoint}", "--data.data_dir=data/cifar-10-batches-py"])
    assert "split_seed: 3" in max(folder.rglob("config.yaml")).read_text()
    main(["fit", f"--ckpt_path={checkpoint}", "--trainer.max_epochs=2", cutout])
    assert list(folder.rglob("epoch=1-*.ckpt"))


def test_prepare_takes_the_config_of_a_run(folder, capsys):
    with pytest.raises(SystemExit):
        main(
            [
                "fit",
                "--model=ImageClassifier",
                *DATA,
                "--effective_batch_size=256",
                "--print_config",
            ]
        )
    (folder / "run.yaml").write_text(capsys.readouterr().out)
    main(["prepare", "--config=run.yaml"])
    assert "45 train, 5 val, 10 test" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--data.val_split=2"], "val_split"),
        (["--data.data_dir=nowhere"], "nowhere"),
        (["--effective_batch_size=200"], "not a multiple of batch_size 128"),
        (["--model.network=resnet19"], "resnet19"),
        (['--data.augment=[{"class_path": "MixUp", "init_args": {"alpha": -1}}]'], "alpha"),
        (["--ckpt_path=none.ckpt"], "none.ckpt"),
        (["--ckpt_path=data/cifar-10-batches-py/test_batch"], "not a checkpoint"),
    ],
)
def test_a_mistake_ends_in_a_message_without_a_traceback(arguments, message):
    with pytest.raises(SystemExit, match=f"^error: .*{message}"):
        main(["fit", "--model=ImageClassifier", *DATA, *QUICK, *arguments])


def test_help_does_not_wait_for_torch():
    code = "import sys, recipes.command as c; c.main(['--help']); assert 'torch' not in sys.modules"
    assert b"prepare" in subprocess.check_output([sys.executable, "-c", code])


def test_a_users_own_augment_module_is_named(folder):
    (folder / "augment.py").touch()
    result = subprocess.run([sys.executable, "-c", "import datamodules"], capture_output=True)
    assert b"augment.py hides the `augment` package" in result.stderr
