import os

import fsspec
import pytest

from recipes.command import main
from tests.recipes.command_line.support import run

CHOSEN = "prepare --data MemmapDataModule --data.data x.npy"


def complaint(capsys, command, *arguments):
    with pytest.raises(SystemExit, match="^2$"):
        command(*arguments)
    problem, advice = capsys.readouterr().err.splitlines()
    return f"{problem} | {advice}"


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("fitt", "no command 'fitt'. | Did you mean fit?"),
        ("prepare", "--data is required. | Give one of"),
        ("prepare --data MemmapDataModul", "| Did you mean MemmapDataModule?"),
        ("prepare --data MemmapDataModule", "--data.data is required. | --data.help Memmap"),
        (f"{CHOSEN} --data.batchsize 3", "--data.batchsize. | Did you mean --data.batch_size?"),
        (f"{CHOSEN} --batch_size 3", "no option --batch_size. | Did you mean --data.batch_size?"),
        (f"{CHOSEN} --data.batch_size a", "--data.batch_size: Expected int. Got value: a |"),
        ("prepare --config typo.yaml", "no option --data.lables. | Did you mean --data.labels?"),
        ("prepare --config class.yaml", "| Did you mean MemmapDataModule?"),
        ("prepare --data.data x.npy", "--data is required. | Give one of"),
    ],
)
def test_a_bad_option_gets_the_error_and_one_line_of_help(project, capsys, line, expected):
    config = "data: {class_path: MemmapDataModule, init_args: {data: x.npy, lables: y.npy}}"
    (project / "typo.yaml").write_text(config)
    (project / "class.yaml").write_text("data: {class_path: MemmapDataModul}")
    assert expected in complaint(capsys, main, line.split())


def test_a_recipe_names_its_nearest_option(project, capsys):
    said = complaint(capsys, run, "fit", "--data.data=x.npy", "--epochs=3")
    assert "no option --epochs. | Did you mean --trainer.max_epochs?" in said


def test_a_config_from_a_pipe_is_refused(project):
    reading, writing = os.pipe()
    with open(reading), pytest.raises(SystemExit, match="must be a file and not a pipe"):
        with open(writing, "w") as pipe:
            pipe.write("data: {val_split: 0.5}")
        run("fit", "--data.data=x.npy", f"--config=/dev/fd/{reading}")


def test_a_config_at_a_url_is_no_pipe(project):
    url = f"memory://{project.name}/run.yaml"
    with fsspec.open(url, "w") as config:
        config.write("data: {batch_size: 3}\ntrainer: {max_steps: 1}")
    data = run("fit", "--data.data=x.npy", "--data.labels=y.npy", f"--config={url}").datamodule
    assert data.batch_size == 3
