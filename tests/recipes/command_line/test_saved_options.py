"""What was typed beside a checkpoint is obeyed or refused, and a checkpoint is never code."""

import shutil
from pathlib import Path

import pytest
import torch

from recipes.command_line.overrides import CommandLineOverrides
from recipes.command_line.trust import untrusted_part
from tests.recipes.command_line.support import ARRAYS, run, stopped, weights
from tests.released.inputs import write_chat_sft, write_image_folder

CHATS = ("--model.model=base", "--data.data=chats.jsonl", "--data.max_length=192")


class Marker:
    """Stands for any class that a checkpoint should not be able to have built."""

    def __init__(self):
        Path("built").touch()


def finished(*arguments, recipe="memmap"):
    trainer = run("fit", *arguments, recipe=recipe)
    return f"--ckpt_path={Path(trainer.checkpoint_callback.best_model_path).absolute()}"


def test_options_are_known_by_one_name_wherever_they_were_typed(project):
    (project / "a.yaml").write_text("data: {class_path: A, init_args: {root: r}}\ntrainer: {a: 1}")
    (project / "b.yaml").write_text("# lightning.pytorch==2\ntrainer: {b: 2}")
    arguments = ["--config", "a.yaml", "-c", "b.yaml", "--data.init_args.val", "-1"]
    typed = CommandLineOverrides(["fit", *arguments, "--trainer.callbacks+=C", '--model={"x": 3}'])
    assert typed.values == {
        **{"data": "A", "data.root": "r", "trainer.a": 1, "trainer.b": 2},
        **{"data.val": "-1", "trainer.callbacks": "C", "model.x": 3},
    }
    assert typed.on_command_line == {"data.val", "trainer.callbacks", "model.x"}
    assert typed.values.keys() - typed.chosen == {"trainer.b"}


def test_a_new_limit_and_a_new_accumulation_replace_the_runs(project):
    checkpoint = finished(*ARRAYS, "--trainer.max_steps=4", "--effective_batch_size=16")
    more = run("fit", checkpoint, "--trainer.max_epochs=2")
    assert (more.global_step, more.accumulate_grad_batches) == (8, 2)
    with pytest.warns(UserWarning, match="accumulate_grad_batches was 2 and is now 7"):
        more = run(
            "fit", checkpoint, "--trainer.max_steps=5", "--trainer.accumulate_grad_batches=7"
        )
    assert (more.global_step, more.current_epoch) == (5, 2)


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("--model.lr=0.5", "model.lr is 0.5"),
        ("--config=decay.yaml", "model.weight_decay is 0.5"),
        ("--seed_everything=9", "seed was 0 and is now 9"),
    ],
)
def test_what_a_resume_could_not_obey_is_refused(project, option, message):
    (project / "decay.yaml").write_text("model: {weight_decay: 0.5}")
    with pytest.raises(SystemExit, match=f"^error: .*{message}"):
        run("fit", f"--ckpt_path={stopped(*ARRAYS)}", option)


def test_typed_image_settings_and_a_relative_exclude_work_from_another_folder(project, monkeypatch):
    write_image_folder(project)
    (project / "out.csv").write_text("item\n" + "\n".join(f"cat/{i}.bmp" for i in range(5)))
    model = "--model.network=small", "--model.pretrained=false", "--model.widths=[4,4,4]"
    photos = "--data.root=photos", "--data.image_size=24", "--data.exclude=out.csv"
    checkpoint = finished(*model, *photos, "--trainer.max_steps=1", recipe="image_folder")
    monkeypatch.chdir(project.parent)
    Path("size.yaml").write_text("data: {image_size: 28}")

    def count_and_size(*options):
        data = run("validate", checkpoint, *options, recipe="image_folder").datamodule
        count = sum(len(data.parts[split].rows) for split in ("train", "val"))
        return count, next(iter(data.val_dataloader()))[0].shape[-1]

    assert count_and_size("--config=size.yaml") == (35, 28)
    assert count_and_size("--data.exclude", "null", "--data.image_size=32") == (40, 32)


def test_a_copied_project_reads_its_own_copy_of_the_data(project, monkeypatch):
    finished(*ARRAYS, "--trainer.max_steps=1")
    monkeypatch.chdir(shutil.copytree(project, project.with_name("copy")))
    assert Path.cwd() / "x.npy" in run("validate").datamodule.input_paths


def test_a_chat_run_resumes_from_another_folder_and_its_base_model_can_be_scored(
    project, monkeypatch
):
    def loss(*options):
        return float(run("validate", *options, recipe="chat_sft").callback_metrics["val_loss"])

    write_chat_sft(project)
    (project / "train.yaml").write_text("model: {model: base, lr: 0.01}\ndata: {batch_size: 2}")
    (project / "base.yaml").write_text("model: {model: base}")
    before = loss(*CHATS)
    checkpoint = f"--ckpt_path={stopped('--config=train.yaml', *CHATS[1:], recipe='chat_sft')}"
    unbroken = run("fit", "--config=train.yaml", *CHATS[1:], recipe="chat_sft")
    assert loss("--config=train.yaml") < before - 0.1
    assert loss("--model.model=base") == pytest.approx(before, rel=1e-3)
    assert loss("--config=base.yaml") == pytest.approx(before, rel=1e-3)
    shutil.copytree("base", "other")
    with pytest.raises(SystemExit, match="^error: .*its weights would be replaced"):
        loss(checkpoint, "--model.model=other")
    monkeypatch.chdir(project.parent)
    assert torch.equal(weights(run("fit", checkpoint, recipe="chat_sft")), weights(unbroken))


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("callbacks", [{"class_path": f"{__name__}.Marker"}]),
        ("logger", "lightning.pytorch.loggers.MLFlowLogger"),
    ],
)
def test_a_checkpoint_cannot_have_any_class_built(project, name, value):
    content = torch.load(path := stopped(*ARRAYS), weights_only=True)
    content["datamodules_run"]["config"]["trainer"][name] = value
    torch.save(content, path)
    with pytest.raises(SystemExit, match=f"^error: .*give --trainer.{name} yourself"):
        run("fit", f"--ckpt_path={path}")
    assert not Path("built").exists()


def test_only_classes_of_known_modules_are_trusted():
    assert not untrusted_part([{"class_path": "augment.Cutout", "init_args": {"size": 3}}, "text"])
    assert not untrusted_part({"class_path": "lightning.pytorch.loggers.CSVLogger"})
    for value in (
        {"class_path": "lightning.pytorch.cli.LightningCLI"},
        {"class_path": "lightning.pytorch.callbacks.model_checkpoint.Path"},
        {"class_path": "augment.Compose", "init_args": {"ops": [{"class_path": "a.B"}]}},
        {"trust_remote_code": True},
        {"check": print},
    ):
        assert untrusted_part(value)


def test_the_effective_batch_size_carries_an_epoch_over_to_another_batch_size(project):
    options = *ARRAYS, "--effective_batch_size=16", "--trainer.max_epochs=2"
    unbroken = run("fit", *options)
    resumed = run("fit", f"--ckpt_path={stopped(*options)}", "--data.batch_size=4")
    assert (resumed.accumulate_grad_batches, resumed.global_step) == (4, unbroken.global_step)


def test_only_a_model_with_no_trained_weights_is_warned_of(project, recwarn):
    write_chat_sft(project)
    run("validate", *CHATS, "--trainer.limit_val_batches=1", recipe="chat_sft")
    assert not any("initial weights" in str(warning.message) for warning in recwarn)
    with pytest.warns(UserWarning, match="only its initial weights"):
        run("validate", *ARRAYS)
