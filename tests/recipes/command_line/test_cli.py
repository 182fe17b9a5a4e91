import csv
import runpy
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
import yaml

import recipes
from recipes.command import main
from recipes.command_line.predictions import PredictionWriter
from tests import cifar_files

SCRIPT = Path(recipes.__file__).with_name("cifar10.py")
QUICK = ["--trainer.max_epochs=1", "--trainer.accelerator=cpu", "--model.widths=[24,24,24]"]
LOCAL = ["--data.data_dir=data", "--data.download=false"]
DATA = ["--data=CIFAR10DataModule", *LOCAL]
BALANCED = ["--data.batch_size=9", "--data.balance=sqrt"]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    cifar_files.write_python(tmp_path / "data", *cifar_files.made_up())
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["datamodules"])
    return tmp_path


def script(*arguments):
    sys.argv[1:] = [*arguments, *LOCAL]
    runpy.run_path(str(SCRIPT), run_name="__main__")


def test_the_recipe_trains_and_then_tests_its_newest_checkpoint(capsys):
    script("fit", *QUICK, "--data.batch_size=8", "--effective_batch_size=32", "--lr_scaling=sqrt")
    assert "8 x 4 x 1 = 32, learning rate 0.16" in capsys.readouterr().out
    script("test")
    assert "test_recall/airplane" in capsys.readouterr().out


def test_a_model_argument_that_the_data_gives_is_refused_if_it_differs():
    fit = ["fit", "--model=ImageClassifier", *DATA, *QUICK, "--trainer.fast_dev_run=true"]
    with pytest.raises(SystemExit, match="num_classes comes from the data, which gives 10"):
        sys.argv[1:] = [*fit, "--model.num_classes=3"]
        main()
    sys.argv[1:] = [*fit, "--model.num_classes=10"]
    main()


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
    assert "split_seed: 3" in next(folder.rglob("validate/config.yaml")).read_text()
    main(["fit", f"--ckpt_path={checkpoint}", "--trainer.max_epochs=2", cutout])
    assert list(folder.rglob("epoch=1-*.ckpt"))


def test_other_places_keep_what_the_checkpoint_knows(folder):
    (folder / "data").rename(folder / "first")
    main(["fit", "--model=ImageClassifier", *QUICK, *DATA, "--data.data_dir=first", *BALANCED])
    checkpoint = f"--ckpt_path={next(folder.rglob('*.ckpt'))}"

    def data_of(*arguments):
        main([*arguments, checkpoint])
        (config,) = folder.rglob(f"{arguments[0]}/config.yaml")
        return yaml.safe_load(config.read_text())["data"]["init_args"]

    assert data_of("validate", "--data.exclude=[1]", "--data.download=false")["data_dir"] == "first"
    moved = data_of("predict", "--data.data_dir=first/cifar-10-batches-py")
    assert (moved["batch_size"], moved["balance"], moved["download"]) == (9, "none", False)
    torch.save(torch.ones(3), "tensor.ckpt")
    for arguments, message in [
        (["predict", checkpoint, "--out=first"], "is a folder"),
        (["test", checkpoint, "--model.widths=[8,8,8]"], "does not fit"),
        (["test", "--ckpt_path=tensor.ckpt"], "not a checkpoint"),
    ]:
        with pytest.raises(SystemExit, match=f"^error: .*{message}"):
            main(arguments)


def test_the_newest_checkpoint_is_sought_under_the_configs_root(folder):
    (folder / "run.yaml").write_text("trainer: {default_root_dir: runs}")
    script("fit", *QUICK, "--config=run.yaml")
    script("test", "--config=run.yaml")
    assert (folder / "runs/lightning_logs/version_0/evaluations/test/metrics.csv").is_file()


def test_predictions_that_cannot_be_written_are_warned_of():
    with pytest.warns(UserWarning, match="Nothing is written to .*out.csv"):
        PredictionWriter("out.csv").on_predict_batch_end(None, None, torch.ones(2))


def test_ctrl_c_during_the_imports_leaves_no_traceback(monkeypatch):
    monkeypatch.setattr("recipes.command._run", mock.Mock(side_effect=KeyboardInterrupt))
    with pytest.raises(SystemExit, match="130"):
        main(["fit"])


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
    with pytest.raises(SystemExit, match="^error: --ckpt_path is for fit.*config.yaml"):
        main(["prepare", "--config=run.yaml", "--ckpt_path=some.ckpt"])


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
        (["--trainer.accelerator=abacus"], "abacus"),
        (["--trainer.devices=0"], "devices"),
        (["--trainer.default_root_dir=data/cifar-10-batches-py/test_batch"], "test_batch"),
        (["--data.normalize=raw"], "normalize"),
        (["--model.widths=[]"], "widths"),
        (["--model.network=vit_tiny_patch16_224"], "image_size"),
        (["--lr_scaling=sqrt", "--lr_batch_size=-1"], "lr_batch_size"),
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
