import numpy as np
import pytest
import torch
from PIL import Image

from datamodules.errors import DataError
from datamodules.images.quality import suspects
from tests.images.photos import names_in, plain, put, reported
from tests.images.quality.scenes import flagged, folder_of

COLOURS = {"red": (200, 40, 40), "green": (40, 200, 40), "blue": (40, 40, 200)}


def tinted(colour, seed):
    values = np.random.default_rng(seed).normal(COLOURS[colour], 10, (8, 8, 3))
    return Image.fromarray(values.clip(0, 255).astype(np.uint8))


@pytest.fixture
def root(tmp_path):
    images = {f"train/{name}/{n}.png": tinted(name, n) for name in COLOURS for n in range(12)}
    images |= {"train/red/wrong.png": tinted("blue", 20), "val/red/right.png": tinted("red", 21)}
    return folder_of(tmp_path, images | {"val/blue/wrong.png": tinted("green", 22)})


@pytest.fixture
def embedded(monkeypatch):
    """A model that sees the mean colour. The list gets the size of each of its batches."""
    sizes = []

    def prepare(images):
        sizes.append(len(images))
        return torch.tensor(np.array(images)).float()

    monkeypatch.setattr(suspects, "_load", lambda *_: (prepare, lambda batch: batch.mean((1, 2))))
    return sizes


def test_wrong_labels_are_flagged_with_the_likelier_class(root, embedded):
    issues = [i for i in plain(root, label_model=True).report if i.issue == "suspect_label"]
    assert [(issue.split, issue.reason, issue.score) for issue in issues] == [
        ("train", "labelled red, but looks like blue", 1),
        ("val", "labelled blue, but looks like green", 1),
    ]


def test_nothing_is_embedded_unless_it_is_asked_for(root, embedded):
    assert not flagged(plain(root), "suspect_label") and not embedded


def test_naming_them_in_drop_asks_for_them_and_spares_validation(root, embedded):
    dm = plain(root, drop=["suspect_label"])
    assert reported(dm) == {"train/red/wrong.png": "suspect_label"}
    assert len(names_in(dm)) == 36 and len(names_in(dm, "val")) == 2


def test_only_new_images_are_embedded_after_a_label_is_mended(root, embedded):
    assert len(flagged(plain(root, label_model=True), "suspect_label")) == 2
    (root / "train/red/wrong.png").rename(root / "train/blue/mended.png")
    put(root / "train/green/new.png", tinted("red", 30))
    embedded.clear()
    found = flagged(plain(root, label_model=True), "suspect_label")
    assert found == {"train/green/new.png", "val/blue/wrong.png"} and embedded == [1]


def test_a_sample_of_voters_finds_them_too(root, embedded, monkeypatch):
    monkeypatch.setattr(suspects, "MOST_VOTERS", 24)
    found = flagged(plain(root, label_model=True), "suspect_label")
    assert found == {"train/red/wrong.png", "val/blue/wrong.png"}


def test_a_rare_class_is_not_outvoted_for_being_rare():
    labels = np.array([0] * 30 + [1] * 2 + [2])
    vectors = np.eye(3)[labels] + 0.3
    scores, _ = suspects.vote(vectors, labels, vectors, labels, np.arange(len(labels)))
    assert scores.max() < 1e-6


def test_images_without_labels_are_refused(root):
    with pytest.raises(DataError, match="one class for each image"):
        plain(root, False, label_model=True).prepare_data()


def test_an_unknown_model_is_named(root):
    with pytest.raises(DataError, match="label_model 'no_such_net' could not be loaded"):
        flagged(plain(root, label_model="no_such_net"))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_transformers_folder_embeds_grey_and_thin_images(tmp_path, monkeypatch, device):
    from transformers import BitImageProcessor, Dinov2Config, Dinov2Model

    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 28}
    Dinov2Model(Dinov2Config(**sizes)).save_pretrained(tmp_path)
    BitImageProcessor(size={"shortest_edge": 28}, crop_size=28).save_pretrained(tmp_path)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: device == "cuda")
    images = [np.full(shape, 90, np.uint8) for shape in ((3, 900, 1), (40, 30, 3))]
    images.append(np.asarray(tinted("red", 0)))
    state = torch.get_rng_state()
    grey, colour, red = suspects.embed(str(tmp_path), images.__getitem__, np.arange(3))
    assert grey @ colour == pytest.approx(1, abs=0.01) and not np.allclose(grey, red, atol=1e-3)
    assert torch.equal(state, torch.get_rng_state())
