"""The jobs of docs/command-line.md, from their first command to their result."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from recipes.command import main
from tests.recipes.command_line.support import finished, rows_of, run
from tests.released.inputs import (
    WRITERS,
    write_chat_sft,
    write_dpo,
    write_image_folder,
    write_table,
)
from tests.released.make import SAVED

SMALL = "--model.network=small", "--model.pretrained=false", "--model.widths=[4,4,4]"
PHOTOS = *SMALL, "--data.root=photos", "--data.image_size=24", "--trainer.max_steps=1"


@pytest.fixture(autouse=True)
def _in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def photos(*arguments):
    return run(*arguments, recipe="image_folder")


def test_a_table_becomes_a_submission_with_a_row_for_every_id(tmp_path):
    write_table(tmp_path)
    test = "PassengerId,Sex,Age,Fare\n892,male,,7\n893,female,40,\n894,male,9,8\n895,male,9,8\n"
    Path("test.csv").write_text(test)
    Path("sample.csv").write_text("PassengerId,Survived\n895,0\n894,0\n893,0\n892,0\n")
    run("fit", "--data.data=train.csv", "--data.labels=Survived", "--model.lr=0.02")
    run("predict", "--data.data=test.csv")
    as_main_data = [(row["class"], row["confidence"]) for row in rows_of()]
    run("predict", "--data.predict=test.csv")
    assert [(row["class"], row["confidence"]) for row in rows_of()] == as_main_data
    assert [row["PassengerId"] for row in rows_of()] == ["892", "893", "894", "895"]
    main(["submit", "predictions.csv", "--like", "sample.csv"])
    assert (
        Path("submission.csv").read_text() == "PassengerId,Survived\n895,0\n894,0\n893,1\n892,0\n"
    )


@pytest.mark.parametrize("target", ["Survived", "Fare"])
def test_folds_give_every_row_once_with_its_label_and_one_score(tmp_path, capsys, target):
    write_table(tmp_path)
    data = "--data.data=train.csv", f"--data.labels={target}", "--data.fill=median"
    for fold in range(3):
        run("fit", *data, f"--data.fold={fold}", "--data.num_folds=3", "--trainer.max_epochs=1")
        run("predict", "--data.predict_split=val", "--append", "--out=oof.csv")
    rows = rows_of("oof.csv")
    truth = {row["PassengerId"]: row[target] for row in rows_of("train.csv") if row["Survived"]}
    labels = {row["PassengerId"]: float(row["label"]) for row in rows if row["PassengerId"] != "7"}
    assert labels == pytest.approx({key: float(value) for key, value in truth.items()})
    assert len(rows) <= 60 and {row["fold"] for row in rows} == {"0", "1", "2"}
    if target == "Survived":
        score = np.mean([row["class"] == row["label"] for row in rows])
    else:
        score = np.mean([(float(r["prediction"]) - float(r["label"])) ** 2 for r in rows]) ** 0.5
    assert float(capsys.readouterr().out.split()[-1]) == pytest.approx(score, abs=1e-3)


def test_a_forecast_carries_its_series_and_its_time():
    days = [f"2024-01-{day:02}" for day in range(1, 29)]
    rows = [f"{day},{shop},{at % 7}.5\n" for shop in "ab" for at, day in enumerate(days)]
    Path("sales.csv").write_text("date,shop,sales\n" + "".join(rows))
    windows = "--data.labels=sales", "--data.group_by=shop", "--data.window=4", "--data.horizon=2"
    run("fit", "--data.data=sales.csv", *windows, "--trainer.max_steps=1")
    Path("latest.csv").write_text("date,shop,sales\n" + "".join(rows[24:28] + rows[-4:]))
    run("predict", "--data.data=latest.csv")
    assert [(row["shop"], row["date"][:10]) for row in rows_of()] == [(s, days[-1]) for s in "ab"]


def test_the_runs_own_path_typed_again_keeps_its_fold_and_exclusions(tmp_path):
    write_image_folder(tmp_path)
    Path("out.csv").write_text("item\n" + "\n".join(f"cat/{number}.bmp" for number in range(6)))
    fold = "--data.fold=1", "--data.num_folds=4"
    data = photos("fit", *PHOTOS, *fold, "--data.exclude=out.csv").datamodule
    held_out = sorted(data.items(range(len(data.parts["val"].rows)), "val"))
    photos("predict", f"--data.root={tmp_path}/photos/", "--data.predict_split=val")
    assert sorted(row["path"] for row in rows_of()) == held_out
    assert all(row["label"] == Path(row["path"]).parent.name for row in rows_of())
    again = photos("validate", "--data.root=./photos").datamodule
    assert again.report.counts == data.report.counts
    assert sorted(again.items(range(len(held_out)), "val")) == held_out
    with pytest.raises(SystemExit, match="^error: .*in that order"):
        photos("predict", "--data.classes=[dog,cat]")


def test_every_image_gets_a_row_and_class_names_are_escaped(tmp_path):
    write_image_folder(tmp_path)
    Path("photos/dog").rename("photos/d\x1b[2Jog")
    photos("fit", *PHOTOS)
    shutil.copytree("photos/cat", "new")
    with pytest.warns(UserWarning, match="1 inputs have no prediction"):
        photos("predict", "--data.root=new", "--probabilities")
    rows = {Path(row["path"]).name: row for row in rows_of()}
    assert len(rows) == 21 and "probability_d\\x1b[2Jog" in rows["0.bmp"]
    assert b"\x1b" not in Path("predictions.csv").read_bytes()
    assert rows["damaged.jpg"]["reason"].startswith("unreadable") and not rows["0.bmp"]["reason"]
    assert rows["0.bmp"]["class"] and not rows["damaged.jpg"]["class"]


def test_one_image_can_be_predicted(tmp_path):
    write_image_folder(tmp_path)
    photos("fit", *PHOTOS)
    photos("predict", "--data.root=photos/cat/3.bmp")
    assert [Path(row["path"]).name for row in rows_of()] == ["3.bmp"]


@pytest.mark.parametrize("name", ["detection", "segmentation"])
def test_each_image_gets_its_boxes_or_its_mask_or_a_reason(tmp_path, name):
    WRITERS[name](tmp_path)
    checkpoint = f"--ckpt_path={SAVED}/b4ce988/{name}.ckpt"
    Path("new").mkdir()
    shutil.copy("scenes/images/3.bmp", "new")
    Path("new/damaged.jpg").write_bytes(b"cut")
    with pytest.warns(UserWarning, match="1 images have no prediction"):
        run("predict", checkpoint, "--data.root=new", "--out=out", recipe=name)
    reasons = Path("out-reasons.csv" if name == "detection" else "out/reasons.csv")
    (row,) = rows_of(reasons)
    assert row["path"].endswith("damaged.jpg") and row["reason"].startswith("unreadable")

    run("predict", checkpoint, "--data.root=scenes/images/3.bmp", "--out=out", recipe=name)
    assert not reasons.exists()
    if name == "detection":
        assert {box["file_name"] for box in json.loads(Path("out").read_text())} == {"3.bmp"}
    else:
        assert [path.name for path in Path("out").iterdir()] == ["3.png"]


@pytest.mark.parametrize("adapter", [[], ["--model.lora_rank=2"]], ids=["whole", "LoRA"])
def test_dpo_starts_from_the_sft_model_and_has_it_as_its_reference(tmp_path, adapter):
    write_chat_sft(tmp_path)
    write_dpo(tmp_path)
    quick = "--data.max_length=192", "--model.max_new_tokens=0", "--trainer.precision=32-true"
    chats = "--model.model=base", "--data.data=chats.jsonl", "--data.chat_template=llama3"
    tuned = finished(*chats, *quick, *adapter, "--model.lr=0.02", recipe="chat_sft")
    pairs = "--data.data=pairs.jsonl", "--data.val_split=0.2", *quick
    with pytest.raises(SystemExit, match="^error: .*--init_from"):
        run("fit", tuned, *pairs, recipe="dpo")

    start = tuned.replace("ckpt_path", "init_from")
    trainer = run("fit", start, *pairs, *adapter, "--model.lr=0", recipe="dpo")
    assert trainer.global_step > 0 and trainer.datamodule.chat_template == "llama3"
    assert float(trainer.callback_metrics["val_chosen_reward"]) == pytest.approx(0, abs=1e-4)
    base, sft, result = (
        AutoModelForCausalLM.from_pretrained(folder)(torch.arange(9)[None]).logits[..., :256]
        for folder in ("base", "lightning_logs/version_0/model", f"{trainer.log_dir}/model")
    )
    assert torch.allclose(result, sft, atol=1e-5) and not torch.allclose(base, sft, atol=1e-2)

    Path("new.jsonl").write_text("".join(Path("pairs.jsonl").read_text().splitlines(True)[:2]))
    run("predict", "--data.predict=new.jsonl", "--trainer.precision=32-true", recipe="dpo")
    assert [float(row["chosen_reward"]) for row in rows_of()] == pytest.approx([0, 0], abs=1e-4)
