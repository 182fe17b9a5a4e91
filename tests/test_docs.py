"""The manual's snippets run as written, its commands parse, and its links lead somewhere."""

import doctest
import json
import re
import runpy
import shlex
import sys
from pathlib import Path

import lightning as L
import numpy as np
import pandas as pd
import pytest
import torch
import transformers
from torch.utils.data import TensorDataset

import augment
import datamodules
from recipes import ImageClassifier
from recipes.command import main
from tests import cifar_files
from tests.images import photos
from tests.images.masks import scenes
from tests.text.preference.support import numbered_pairs
from tests.text.support import numbered_chats, usual_tokenizer
from tests.training import quiet_trainer

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
# Parts of a method, or snippets that need a download or a trained model.
FRAGMENTS = (
    "return loss /",
    "(...,",
    "load_dataset(",
    "from_checkpoint(",
    "label_model=",
    "preprocess(",
    "fineweb",
    "siglip",
    "SFTTrainer(",
    "Accelerator(",
)


def blocks(language):
    for page in PAGES:
        text = page.read_text(encoding="utf-8")
        for number, (found, code) in enumerate(re.findall(r"```(\w*)\n(.*?)```", text, re.DOTALL)):
            if re.fullmatch(language, found):
                yield f"{page.stem}-{number}", code


def commands():
    for name, code in blocks("sh|"):
        for line in code.replace("\\\n", " ").splitlines():
            program = r"datamodules|python recipes/\w+\.py|.*-m recipes\.\w+"
            pattern = rf"({program}) (fit|test|predict|inspect|prepare|tune)\b.*"
            if re.fullmatch(pattern, line) and not re.search(r"FILE|\.\.\.|tuned.yaml", line):
                yield pytest.param(line, id=name)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("docs"), np.random.default_rng(0)
    cifar_files.write_python(folder / "data", *cifar_files.made_up())
    photos.write(folder / "photos", *(f"{'ab'[n % 2]}/{n}.png" for n in range(12)))
    photos.write(folder / "captioned", *(f"{n}.png" for n in range(4)))
    for n in range(4):
        (folder / "captioned" / f"{n}.txt").write_text(f"picture {n}")
    (folder / "chats.jsonl").write_text("\n".join(map(json.dumps, numbered_chats(20))))
    (folder / "pairs.jsonl").write_text("\n".join(map(json.dumps, numbered_pairs(20))))
    scenes.write(folder / "cells", paint=scenes.with_values(0, 128, 255))
    (folder / "features").mkdir()
    for name in ("x.npy", "features/x_0.npy"):
        np.save(folder / name, rng.integers(256, size=(20, 8, 8, 3), dtype=np.uint8))
    np.save(folder / "y.npy", np.arange(20) % 2)
    np.ones((20, 64), np.float16).tofile(folder / "signal.bin")
    np.savetxt(folder / "sensors.csv", np.c_[rng.random((20, 3)), np.arange(20) % 2], delimiter=",")
    shops = {"shop": ["a", "b"] * 40, "sales": rng.random(80), "churned": [0, 0, 1, 1] * 20}
    for name in ("customers.csv", "sales.csv"):
        pd.DataFrame(shops).to_csv(folder / name, index=False)
    (folder / "recipes").symlink_to(ROOT / "recipes")
    return folder


@pytest.fixture
def names(files, monkeypatch):
    """What the snippets take for granted."""
    monkeypatch.chdir(files)
    monkeypatch.setattr(
        transformers.AutoTokenizer, "from_pretrained", lambda *_, **__: usual_tokenizer()
    )
    monkeypatch.setenv("PL_TRAINER_FAST_DEV_RUN", "1")
    monkeypatch.setenv("PL_TRAINER_ACCELERATOR", "cpu")
    samples = TensorDataset(torch.rand(20, 3, 32, 32), torch.arange(20) % 10)
    frame = pd.DataFrame({"age": np.arange(20.0), "churned": [0, 1] * 10, "customer": range(20)})
    return {
        **{name: getattr(p, name) for p in (augment, datamodules) for name in p.__all__},
        **{
            "L": L,
            "torch": torch,
            "F": torch.nn.functional,
            "DataLoader": torch.utils.data.DataLoader,
        },
        **{
            "MyModel": ImageClassifier,
            "model": ImageClassifier(10),
            "trainer": quiet_trainer(max_steps=1),
        },
        **{"train_set": samples, "val_set": samples, "labels": samples.tensors[1], "frame": frame},
        **{"dm": datamodules.CIFAR10DataModule("data"), "loader": [samples[:4]], "device": "cpu"},
    }


@pytest.mark.parametrize(
    "code",
    [pytest.param(c, id=n) for n, c in blocks("python") if not any(f in c for f in FRAGMENTS)],
)
def test_a_snippet_runs_and_its_datamodule_gives_batches(code, names):
    if code.startswith(">>>"):
        example = doctest.DocTestParser().get_doctest(code, {}, "snippet", None, 0)
        assert not doctest.DocTestRunner().run(example).failed
        return
    exec(code, names)
    data = names["SensorDataModule"]("sensors.csv") if "SensorDataModule" in names else names["dm"]
    assert len(list(data.train_dataloader())) > 0


@pytest.mark.parametrize("line", list(commands()))
def test_a_command_parses(line, files, monkeypatch, capsys):
    monkeypatch.chdir(files)
    recipe = re.search(r"recipes[/.](\w+)(?:\.py)? ", line)
    arguments = shlex.split(
        line[recipe.end() :] if recipe else line.partition(" ")[2], comments=True
    )
    monkeypatch.setattr(sys, "argv", ["datamodules", *arguments, "--print_config"])
    with pytest.raises(SystemExit) as ended:
        runpy.run_path(f"recipes/{recipe[1]}.py", run_name="__main__") if recipe else main()
    assert not ended.value.code and "batch_size" in capsys.readouterr().out


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_to_files_and_headings(page):
    links = re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8"))
    for name, anchor in links:
        target = page.parent / name if name else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
