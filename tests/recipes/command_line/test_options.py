"""What was typed beside a checkpoint is obeyed or refused."""

import shutil
from pathlib import Path
from unittest import mock

import pytest
import torch

from tests.recipes.command_line.support import ARRAYS, finished, run, stopped, weights
from tests.released.inputs import write_chat_sft, write_image_folder, write_segmentation
from tests.released.make import OPTIONS, run_recipe

CHATS = ("--model.model=base", "--data.data=chats.jsonl", "--data.max_length=192")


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


def test_a_run_with_a_scaled_rate_resumes_with_its_own_options(project):
    write_segmentation(project)
    scaled = "--model.lr=0.001", "--effective_batch_size=12", "--lr_scaling=linear"
    options = *OPTIONS["segmentation"].split(), *scaled, "--trainer.limit_val_batches=0"
    checkpoint = finished(*options, "--trainer.max_steps=1", recipe="segmentation")
    resumed = run("fit", checkpoint, *options, "--trainer.max_steps=2", recipe="segmentation")
    assert resumed.optimizers[0].param_groups[0]["initial_lr"] == 0.002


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
    assert count_and_size("--data.root", "project/photos/", "--data.image_size=32") == (35, 32)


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


def test_a_limit_of_steps_replaces_the_recipes_epochs(project):
    assert run("fit", *ARRAYS, "--data.batch_size=64", "--trainer.max_steps=12").global_step == 12
    both = "--trainer.max_steps=12", "--trainer.max_epochs=2"
    assert run("fit", *ARRAYS, "--data.batch_size=64", *both).global_step == 2


def test_data_that_is_named_twice_is_refused_and_a_list_is_read(project):
    for start, name in ((0, "a"), (8, "b")):
        rows = (f"{number}.5,{number % 2}\n" for number in range(start, start + 8))
        Path(f"{name}.csv").write_text("x,y\n" + "".join(rows))
    with pytest.raises(SystemExit, match=r"given twice.*\[a, b\]"):
        run("fit", "--data.data", "a.csv", "--data.data", "b.csv")
    with pytest.raises(SystemExit, match="given twice"):
        run("fit", "--data.data", "a.csv", "--data.init_args.data", "b.csv")
    options = "--data.labels=y", "--data.val_split=0", "--trainer.max_steps=1"
    data = run("fit", "--data.data", "[a.csv, b.csv]", *options).datamodule
    assert data.report.counts == {"train": 16}


def test_a_run_with_no_steps_left_is_refused(project):
    checkpoint = finished(*ARRAYS, "--trainer.max_epochs=1")
    with pytest.raises(SystemExit, match="no steps left.*max_epochs above 1.*--init_from"):
        run("fit", checkpoint)
    saved = torch.load(checkpoint.partition("=")[2])["state_dict"]["net.0.weight"]
    longer = run("fit", checkpoint, "--trainer.max_steps=8")
    assert longer.global_step == 8 and not longer.lightning_module.net[0].weight.equal(saved)
    with pytest.raises(SystemExit, match="would take no step"):
        run("fit", *ARRAYS, "--trainer.max_epochs=0")


def test_a_run_that_was_stopped_in_its_last_step_can_still_end(project):
    checkpoint = stopped(*ARRAYS, "--trainer.max_epochs=1", after_steps=6)
    assert "val_loss" in run("fit", f"--ckpt_path={checkpoint}").callback_metrics


def test_a_schedule_that_has_ended_is_refused(project):
    checkpoint = finished(*ARRAYS, "--trainer.max_epochs=1")
    with pytest.raises(SystemExit, match="schedule ends at step 4, .* at step 7.*--init_from"):
        run("fit", checkpoint, "--trainer.max_epochs=2", "--data.batch_size=32")


def test_a_smaller_file_on_which_the_schedule_would_run_out_is_refused(project):
    write_chat_sft(project)
    small = "--data.batch_size=2", "--data.packing=false", "--model.max_new_tokens=0"
    checkpoint = finished(*CHATS, *small, recipe="chat_sft")
    Path("few.jsonl").write_text("".join(Path("chats.jsonl").read_text().splitlines(True)[:16]))
    with pytest.raises(SystemExit, match="a rate of 0.*--init_from"):
        run("fit", checkpoint, "--data.data=few.jsonl", "--trainer.max_epochs=3", recipe="chat_sft")


def test_the_config_of_a_new_run_repeats_it_and_resumes_it(project):
    initial = finished(*ARRAYS, "--trainer.max_steps=3").replace("ckpt_path", "init_from")
    checkpoint = stopped(*ARRAYS[:3], initial, "--trainer.max_epochs=1")
    config = f"--config={checkpoint.parents[1] / 'config.yaml'}"
    resumed = run("fit", config, f"--ckpt_path={checkpoint}")
    assert torch.equal(weights(resumed), weights(run("fit", config)))
    with pytest.raises(SystemExit, match="not both"):
        run("fit", initial, f"--ckpt_path={checkpoint}")


def test_prepare_keeps_the_models_tokenizer_beside_a_config_of_other_model_options(project, capsys):
    write_chat_sft(project)
    Path("lora.yaml").write_text("model: {lora_rank: 2}")
    run_recipe("chat_sft", "prepare", *CHATS, "--config=lora.yaml")
    assert "36 train" in capsys.readouterr().out


def test_tune_takes_the_config_of_a_run(project):
    config = Path(run("fit", *ARRAYS, "--trainer.max_steps=1").log_dir, "config.yaml")
    with mock.patch("datamodules.tuning.search.tune") as tune:
        run("tune", f"--config={config}")
    data, model = tune.call_args.args[:2]
    assert (data.batch_size, model.hparams.hidden) == (8, [4])
