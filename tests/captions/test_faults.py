import shutil

import numpy as np
import pytest

from datamodules.captions import matching
from tests.captions.support import (
    captioned,
    captions_in,
    issues,
    saved_siglip,
    tiny_processor,
    tiny_siglip,
)
from tests.images.photos import picture, write

TEXTS = {
    "fine": "Un café près de l’école, 3 €",
    "chinese": "一只猫在沙发上睡觉",
    "blank": " \n",
    "nan": "NaN",
    "misread": "Un cafÃ© prÃ¨s de la gare",
    "control": "a dog\x00\x01 runs",
    "loop": "a photo of " * 12,
    "stock": "Stock photo.",
    "stock2": "something else\nstock  photo",
    "original": "a red car",
    "twice": "said twice\nsaid twice",
}


@pytest.fixture
def root(tmp_path):
    for name, text in TEXTS.items():
        write(tmp_path / "photos", f"{name}.png")
        (tmp_path / "photos" / f"{name}.txt").write_text(text)
    shutil.copy(tmp_path / "photos/original.png", tmp_path / "photos/z.png")
    (tmp_path / "photos/z.txt").write_text("a bowl of soup")
    return tmp_path / "photos"


def test_each_fault_is_flagged_and_nothing_else(root):
    for _ in ("cold", "warm"):
        dm = captioned(root)
        assert set(issues(dm, "empty caption")) == {"blank.png", "nan.png"}
        assert set(issues(dm, "garbled caption")) == {"misread.png", "control.png", "loop.png"}
        assert set(issues(dm, "repeated caption")) == {"stock.png", "stock2.png"}
        (clash,) = issues(dm, "clashing captions").values()
        assert clash.item.endswith("original.png") and "z.png" in clash.reason
    assert captions_in(dm)["original.png"] == ["a red car", "a bowl of soup"]


def test_flagged_images_can_be_dropped(root):
    kinds = ["empty_caption", "garbled caption", "repeated caption", "clashing captions"]
    dm = captioned(root, drop=kinds, thresholds={"repeated caption": 3})
    assert {name[:-4] for name in captions_in(dm)} == {
        "fine",
        "chinese",
        "stock",
        "stock2",
        "twice",
    }


def test_copies_that_are_kept_stay_on_one_side(root):
    for seed in range(6):
        dm = captioned(root, clean=False, val_split=0.5, split_seed=seed)
        assert ("z.png" in captions_in(dm)) == ("original.png" in captions_in(dm))


def test_the_report_shows_captions_as_text(root, tmp_path):
    (root / "blank.txt").write_text("<b>bold</b> words")
    captioned(root).inspect(tmp_path / "report")
    page = (tmp_path / "report/report.html").read_text()
    assert "&lt;b&gt;bold" in page and "<b>bold" not in page


def test_a_suspects_score_is_the_models_own_and_is_worked_out_once(tmp_path, monkeypatch):
    texts = {"a": ["hello", "the user"], "b": ["two"], "c": ["four", "reply", "how"]}
    for name, own in texts.items():
        write(tmp_path / "photos", f"{name}.png")
        (tmp_path / "photos" / f"{name}.txt").write_text("\n".join(own))
    expected, images = {}, [picture(f"{name}.png") for name in texts]
    for at, (name, own) in enumerate(texts.items()):
        inputs = tiny_processor()(images, own, padding="max_length", return_tensors="pt")
        logits = tiny_siglip().eval()(**inputs).logits_per_image.detach().numpy()
        expected[f"{name}.png"] = max(np.delete(logits, at, 0).max(0) / 2 - logits[at])
    monkeypatch.setattr(matching, "CAPTIONS_AT_ONCE", 2)
    best, *worse = sorted(expected, key=expected.get)
    threshold = {"suspect caption": (expected[best] + expected[worse[0]]) / 2}
    options = {"label_model": saved_siglip(tmp_path / "model"), "thresholds": threshold}
    found = issues(captioned(tmp_path / "photos", **options), "suspect caption")
    scores = {name: one.score for name, one in found.items()}
    assert scores == pytest.approx({name: expected[name] for name in worse}, abs=1e-4)

    monkeypatch.setattr(matching, "_load", None)
    dm = captioned(tmp_path / "photos", drop="suspect caption", **options)
    assert list(captions_in(dm)) == [best]
