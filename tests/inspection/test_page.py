import base64
import io
import os
import shutil
import subprocess

import numpy as np
import pytest
import torch
from PIL import Image

from datamodules import DataError, DatasetDataModule, ImageFolderDataModule, MemmapDataModule
from datamodules.inspection.charts import binned
from datamodules.preparing.scoring import Scorer
from datamodules.preparing.viewer import Histogram
from recipes.command import main
from tests.inspection.support import Parsed, numbers, read_issues, read_page
from tests.promises.case import all_cases
from tests.text.support import chat, module


def pictures(page):
    sources = [attributes["src"] for name, attributes in page.elements if name == "img"]
    return [np.array(Image.open(io.BytesIO(base64.b64decode(s.split(",")[1])))) for s in sources]


def is_large(sample):
    return sample.data[0] >= 17


@pytest.mark.parametrize("kind", all_cases(), ids=lambda kind: kind.__name__)
def test_every_datamodule_writes_a_report_that_stands_alone_and_can_be_taken_back(kind, tmp_path):
    (tmp_path / "data").mkdir()
    (case := kind(tmp_path / "data")).write()
    calls = iter(range(1000))
    first = {"first": lambda sample: sample.data is not None and next(calls) == 0}
    data = case.make(scorers=first, val_split=0, **case.augmented)
    data.inspect(out := tmp_path / "report")

    page, rows = read_page(out), read_issues(out / "issues.csv")
    links = [a[key] for _, a in page.elements for key in ("src", "href") if key in a]
    assert all(link.startswith(("data:", "#")) for link in links) and not page.count("script")
    for heading in ("What the data holds", "A training batch", "The worst", "How it was prepared"):
        assert heading in page.text
    assert list(rows[0])[:5] == ["item", "split", "issue", "action", "score"]
    (row,) = (row for row in rows if row["issue"] == "first")
    (out / "one.csv").write_text(f"item\n{row['item']}\n")
    assert case.make(exclude=out / "one.csv", val_split=0).report.counts["train"] == case.count - 1
    assert "first" in Parsed(data.report._repr_html_()).text


def test_class_counts_are_shown_before_and_after_balancing():
    labels = np.array(["common"] * 90 + ["rare"] * 10)
    data = MemmapDataModule(np.zeros((100, 2)), labels, balance="oversample", val_split=0)
    assert "common|90|50|rare|10|50|" in Parsed(data.inspect(None)._repr_html_()).text


def test_the_batch_shown_is_the_one_that_training_begins_with(tmp_path):
    rng = np.random.default_rng(0)
    for number in range(8):
        (tmp_path / "ab"[number % 2]).mkdir(exist_ok=True)
        pixels = rng.integers(0, 256, (24, 24, 3), np.uint8)
        Image.fromarray(pixels).save(tmp_path / "ab"[number % 2] / f"{number}.png")
    data = ImageFolderDataModule(tmp_path, image_size=16, val_split=0)
    loader = data.train_dataloader()
    page = Parsed(data.show_batch(count=5)._repr_html_())
    x, y = next(iter(loader))
    expected = (x[:5].movedim(1, -1).numpy() * data.std + data.mean) * 255
    np.testing.assert_allclose(np.stack(pictures(page)), expected, atol=0.6)
    assert "|".join(data.classes[label] for label in y[:5]) in page.text


@pytest.mark.parametrize("packing", [False, True])
def test_exactly_the_tokens_with_loss_are_highlighted(packing):
    data = module([chat("<b>Two?</b>", "<i>Four</i>"), chat("$x$", "y\x1b[0m")], packing=packing)
    page = Parsed(data.show_batch()._repr_html_())
    assert page.marked == ["highlighted", "<i>Four</i><|im_end|>", "y\\x1b[0m<|im_end|>"]
    assert "<b>Two?</b>" in page.text and not page.count("b")


def test_duplicates_stand_beside_their_twins():
    data = module([chat("a", "same"), chat("b", "other"), chat("a", "same")])
    page = Parsed(data.report._repr_html_())
    assert page.marked == ["same<|im_end|>"] * 2 and ("div", {"class": "pair"}) in page.elements


def test_the_worst_cases_come_first():
    data = numbers(100, scorers={"size": Scorer(lambda sample: sample.data[0], 50)})
    text = Parsed(data.report._repr_html_()).text
    assert text.index("train/99 ") < text.index("train/88 ") and "train/87" not in text


def test_the_page_is_small_however_much_is_wrong(tmp_path):
    noise = np.random.default_rng(0).integers(0, 256, (30, 256, 256, 3), np.uint8)
    data = MemmapDataModule(noise, scorers={f"rule {n}": lambda _: True for n in range(60)})
    data.report.add("odd", "flagged", "train", ["x" * 10**5] * 20, "y" * 10**5)
    data.inspect(tmp_path)
    assert (tmp_path / "report.html").stat().st_size < 10_000_000


def test_a_stream_is_shown_by_its_first_batch(tmp_path):
    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            return ({"value": torch.tensor([n + 0.5]), "word": f"w{n}"} for n in range(9))

    DatasetDataModule(Stream(), batch_size=2, num_workers=0).inspect(tmp_path)
    assert "value|word|0.5|w0|1.5|w1|" in read_page(tmp_path).text


@pytest.mark.parametrize("values", [[1, 1, 2, 70], [0.1, np.nan, np.inf, 0.3], [1, 2, 3, 1e9]])
def test_a_histogram_counts_every_finite_value(values):
    bars = binned(Histogram("", values)).bars
    assert sum(bar.samples for bar in bars) == np.isfinite(values).sum()


def test_bad_requests_name_their_cause(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(DataError, match="cannot be made a folder"):
        numbers().inspect(tmp_path / "file")
    with pytest.raises(DataError, match="no test data"):
        numbers().show_batch("test")


def test_the_command_writes_a_table_that_the_next_command_takes(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    np.save("x.npy", np.arange(20.0)[:, None])
    data = ["--data", "MemmapDataModule", "--data.data", "x.npy", "--data.val_split", "0"]
    scorers = ["--data.scorers", f"{{large: {__name__}.is_large}}"]
    main(["inspect", *data, *scorers, "--out", "report/"])
    assert "flagged 3 large" in capsys.readouterr().out and read_page(tmp_path / "report").text
    for more, left in [
        (["--data.exclude", "report/issues.csv"], 17),
        (["--data.exclude", "[1, train/2]"], 18),
        ([*scorers, "--data.drop", "large"], 17),
        ([*scorers, "--data.drop", "[large]"], 17),
    ]:
        main(["prepare", *data, *more])
        assert f"{left} train" in capsys.readouterr().out


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium on PATH")
def test_chromium_opens_the_page_without_a_complaint(tmp_path):
    images = np.zeros((9, 8, 8), np.uint8)
    MemmapDataModule(images, scorers={"<img src=a>": lambda _: True}).inspect(tmp_path)
    flags = ["headless", "disable-gpu", "disable-quic", "no-first-run", "disable-sync"]
    flags += ["disable-background-networking", "disable-component-update", "dump-dom"]
    flags += ["enable-logging=stderr", f"user-data-dir={tmp_path / 'profile'}"]
    flags += ["no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0)
    command = ["chromium", *(f"--{flag}" for flag in flags), (tmp_path / "report.html").as_uri()]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    # The page's policy forbids every request, so trying one would show in the console.
    assert "<img src=a>" in Parsed(result.stdout).text and ":CONSOLE" not in result.stderr
