import csv
import runpy
import sys
from pathlib import Path

import recipes
from recipes.command import main
from tests.captions.support import saved_siglip
from tests.images.photos import write

SCRIPT = str(Path(recipes.__file__).with_name("image_caption.py"))


def test_the_recipe_learns_the_captions_and_the_command_embeds_new_images(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for word in ("hello", "two", "four", "reply"):
        write(tmp_path / "photos", f"{word}.png")
        (tmp_path / "photos" / f"{word}.txt").write_text(word)
    options = f"--model.model {saved_siglip('model')} --model.lr 0.01 --data.root photos"
    options += " --data.val_split 0 --trainer.max_epochs 20 --trainer.enable_progress_bar false"
    monkeypatch.setattr(sys, "argv", [SCRIPT, "fit", *options.split()])
    runpy.run_path(SCRIPT, run_name="__main__")
    with next(tmp_path.rglob("metrics.csv")).open() as file:
        losses = [float(row["train_loss"]) for row in csv.DictReader(file) if row["train_loss"]]
    assert losses[-1] < losses[0]

    write(tmp_path / "new", "a.png", "b.png")
    monkeypatch.setattr(sys, "argv", ["datamodules"])
    main(["predict", "--ckpt_path", str(next(tmp_path.rglob("epoch*.ckpt"))), "--data.root", "new"])
    header, *rows = csv.reader((tmp_path / "predictions.csv").read_text().splitlines())
    assert header[:2] == ["path", "embedding_0"] and len(rows) == 2
