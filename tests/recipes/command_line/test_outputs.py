"""No output replaces an input, or a file that the command line did not write."""

import json

import pytest

from recipes.command import main
from tests.recipes.command_line.support import ARRAYS, run
from tests.s3_server import SECRET


def test_predictions_replace_only_earlier_predictions(project):
    run("fit", *ARRAYS, "--trainer.max_steps=1")
    for _ in range(2):
        run("predict")
    (project / "labels.csv").write_text("item,class\r\n0,1\r\n")
    for name, message in [("y.npy", "one of the inputs"), ("labels.csv", "did not write")]:
        before = (project / name).read_bytes()
        with pytest.raises(SystemExit, match=f"^error: .*{message}"):
            run("predict", f"--out={name}")
        assert (project / name).read_bytes() == before


def test_a_run_without_a_logger_spares_the_users_config(project):
    (project / "config.yaml").write_text(own := "trainer: {logger: false, max_steps: 1}  # Mine.")
    run("fit", *ARRAYS, "--config=config.yaml")
    assert (project / "config.yaml").read_text() == own
    assert "x.npy" in (project / "config-1.yaml").read_text()


def test_the_demo_refuses_a_foreign_report_before_it_draws(project):
    (project / "report.html").write_text("<p>Mine.</p>")
    with pytest.raises(SystemExit, match="did not write"):
        main(["demo", "--report=.", "--out=shapes"])
    assert not (project / "shapes").exists()


def test_credentials_reach_no_file_of_a_run(project, s3):
    options = f"--data.storage_options={json.dumps(s3.options)}"
    data = f"--data.data={s3.upload(project / 'x.npy')}"
    trainer = run("fit", *ARRAYS[1:], data, options, "--trainer.max_steps=1")
    assert trainer.datamodule.storage_options == s3.options
    run("validate", options)
    files = [path for path in project.rglob("*") if path.is_file()]
    assert {".yaml", ".ckpt"} <= {path.suffix for path in files}
    assert not [path for path in files if SECRET.encode() in path.read_bytes()]


@pytest.mark.parametrize("mistake", [[], ["--data.batch_size=s3://key:hush@bucket/v.npy"]])
def test_credentials_are_not_printed(project, capsys, mistake):
    secrets = "--data.data=s3://key:hush@bucket/x.npy", '--data.storage_options={"secret": "hush"}'
    with pytest.raises(SystemExit):
        run("fit", *secrets, *mistake, "--print_config")
    printed = "".join(capsys.readouterr())
    assert "s3://bucket/" in printed and "hush" not in printed


def test_evaluations_write_beside_their_run(project):
    run("fit", *ARRAYS, "--trainer.max_steps=1")
    for command in ("validate", "validate", "predict"):
        run(command)
    (version,) = (project / "lightning_logs").iterdir()
    assert "val_loss" in (version / "evaluations/validate/metrics.csv").read_text()
    assert (version / "evaluations/predict/config.yaml").is_file()
    assert "ckpt_path: null" in (version / "config.yaml").read_text()
