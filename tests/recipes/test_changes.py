"""Every recipe's checkpoint meets every change of its data, as --ckpt_path and as --init_from."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from tests.recipes.command_line.support import run
from tests.released.inputs import WORDS, WRITERS
from tests.released.make import OPTIONS, SAVED

COUNT = 24
# Each sample is made from its number and the number of classes.
CHANGES = {
    "same data": (range(COUNT), 2),
    "more files": (range(COUNT + 8), 2),
    "a new class": (range(COUNT + 9), 3),
    "other data": (range(100, 100 + COUNT), 2),
}
# The new class sorts first, so the others change their numbers.
CLASSES = ("cat", "dog", "ant")


def samples(numbers, classes):
    for number in numbers:
        label = 2 if classes == 3 and number >= COUNT else number % 2
        yield number, label, np.random.RandomState(number)


def save_picture(path, random):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(random.randint(0, 256, (8, 8, 3), np.uint8).repeat(4, 0).repeat(4, 1)).save(
        path
    )


def words(random):
    return " ".join(random.choice(WORDS, 6))


def write_cifar10(path, made):
    (path / "cifar-10-batches-bin").mkdir(parents=True)
    rows = np.array([[label, *random.randint(1, 256, 3072)] for _, label, random in made], np.uint8)
    names = [*(f"data_batch_{number}" for number in range(1, 6)), "test_batch"]
    for number, name in enumerate(names):
        rows[number::6].tofile(path / "cifar-10-batches-bin" / f"{name}.bin")


def write_image_folder(path, made):
    for number, label, random in made:
        save_picture(path / CLASSES[label] / f"{number}.bmp", random)


def write_segmentation(path, made):
    (path / "masks").mkdir(parents=True)
    for number, label, random in made:
        save_picture(path / f"images/{number}.bmp", random)
        mask = np.pad(np.full((16, 16), (2, 3, 1)[label], np.uint8), 8)
        Image.fromarray(mask).save(path / f"masks/{number}.png")


def write_detection(path, made):
    lines = ["image,xmin,ymin,xmax,ymax,label"]
    for number, label, random in made:
        save_picture(path / f"{number}.bmp", random)
        lines.append(f"{number}.bmp,4,4,24,20,{CLASSES[label]}")
    (path / "boxes.csv").write_text("\n".join(lines))


def write_image_caption(path, made):
    for number, _, random in made:
        save_picture(path / f"{number}.bmp", random)
        (path / f"{number}.txt").write_text(words(random)[:18])


def write_table(path, made):
    rows = (f"{random.rand()},{random.rand()},{CLASSES[label]}\n" for _, label, random in made)
    path.write_text("a,b,Survived\n" + "".join(rows))


def writer_of_rows(*keys):
    def write(path, made):
        rows = ({key: words(random) for key in keys} for _, _, random in made)
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))

    return write


# Each recipe's option for its data, that data's name and writer, and a recipe of another sort.
RECIPES = {
    "cifar10": ("data_dir", "set", write_cifar10, "image_folder"),
    "image_folder": ("root", "set", write_image_folder, "cifar10"),
    "segmentation": ("root", "set", write_segmentation, "image_folder"),
    "detection": ("root", "set", write_detection, "segmentation"),
    "image_caption": ("root", "set", write_image_caption, "chat_sft"),
    "table": ("data", "set.csv", write_table, "detection"),
    "chat_sft": ("data", "set.jsonl", writer_of_rows("prompt", "completion"), "pretrain"),
    "dpo": ("data", "set.jsonl", writer_of_rows("prompt", "chosen", "rejected"), "chat_sft"),
    "pretrain": ("data", "set.jsonl", writer_of_rows("text"), "table"),
}
WITH_CLASSES = ("image_folder", "segmentation", "detection", "table")
TAKES_OTHER_RECIPE = ("cifar10", "image_folder", "chat_sft", "dpo")
# These do not know their samples by content, so their runs cannot go on when the data changes.
REFUSES_CHANGED_DATA = ("cifar10", "pretrain")


def held_out(trainer):
    data = trainer.datamodule
    return set(data.items(range(len(data.parts["val"].rows)), "val"))


def parameters(trainer):
    return {name: own.detach() for name, own in trainer.lightning_module.named_parameters()}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", RECIPES)
def test_each_change_is_right_or_refused_by_name(name, tmp_path, monkeypatch):
    argument, place, write, other_recipe = RECIPES[name]
    WRITERS[name](tmp_path)  # For the models.
    monkeypatch.chdir(tmp_path)
    options = [own for own in OPTIONS[name].split() if not own.startswith(f"--data.{argument}=")]
    options += [
        f"--data.{argument}={place}",
        "--data.val_split=0.25",
        "--trainer.precision=32-true",
    ]
    options += ["--trainer.limit_val_batches=0", "--trainer.limit_train_batches=2"]
    data_options = [own for own in options if not own.startswith("--model")]
    still = *data_options, "--model.lr=0", "--trainer.max_steps=1"

    def write_data(numbers, classes):
        if Path(place).is_dir():
            shutil.rmtree(place)
        write(Path(place), samples(numbers, classes))

    write_data(*CHANGES["same data"])
    first = run("fit", *options, "--trainer.max_epochs=1", recipe=name)
    path, validated = first.checkpoint_callback.best_model_path, held_out(first)
    resume = "fit", f"--ckpt_path={path}", "--trainer.max_epochs=2"

    for change, (numbers, classes) in CHANGES.items():
        has_new_class = change == "a new class"
        if has_new_class and name not in WITH_CLASSES:
            continue
        write_data(numbers, classes)

        if has_new_class or (change != "same data" and name in REFUSES_CHANGED_DATA):
            with pytest.raises(SystemExit, match="^error: .*--init_from"):
                run(*resume, recipe=name)
        else:
            resumed = run(*resume, recipe=name)
            assert resumed.global_step == 2 * first.global_step, change
            assert held_out(resumed) == validated or change == "other data", change

        new = run("fit", f"--init_from={path}", *still, recipe=name)
        assert new.global_step == 1
        assert_same_outputs(name, first, new)

    foreign = SAVED / f"b4ce988/{other_recipe}.ckpt"
    for command in ("fit", "validate"):
        with pytest.raises(SystemExit, match="^error: .*same run.*--init_from"):
            run(command, f"--ckpt_path={foreign}", *data_options, recipe=name)
    if name in TAKES_OTHER_RECIPE:
        weights = parameters(run("fit", f"--init_from={foreign}", *still, recipe=name))
        saved = torch.load(foreign)["state_dict"]
        same = [key for key, own in weights.items() if own.equal(saved[key])]
        assert len(same) >= len(weights) - 1 - 6 * (name in ("cifar10", "image_folder"))
    else:
        with pytest.raises(SystemExit, match="^error: init_from .* do not fit"):
            run("fit", f"--init_from={foreign}", *still, recipe=name)


def assert_same_outputs(name, first, new):
    """With a learning rate of 0, the new run still has the weights that it started from."""
    before, after = first.lightning_module.eval(), new.lightning_module.eval()
    if name in ("chat_sft", "dpo", "pretrain"):
        ids = torch.arange(12)[None]
        torch.testing.assert_close(after(input_ids=ids).logits, before(input_ids=ids).logits)
        return
    old_classes, new_classes = first.datamodule.classes, new.datamodule.classes
    rows = [new_classes.index(own) for own in old_classes]
    if name == "detection":  # Its background comes first.
        rows = [0, *(row + 1 for row in rows)]
    for key, old in parameters(first).items():
        own = parameters(new)[key]
        if own.shape != old.shape:
            own = own.unflatten(0, (len(rows) + 1, -1))[rows].flatten(0, 1)
        if old.ndim == 4 and name in ("cifar10", "image_folder"):  # Muon rescales these filters.
            own, old = own / own.norm(), old / old.norm()
        torch.testing.assert_close(own, old, msg=key)
