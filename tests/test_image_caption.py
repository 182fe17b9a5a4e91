import numpy as np
import pytest
import torch
from PIL import Image
from torchvision.transforms import v2
from transformers import CLIPImageProcessor, CLIPProcessor

from datamodules import DataError, ImageCaptionDataModule
from tests.captions.support import LENGTH, captioned, issues, tiny_processor, tiny_siglip
from tests.images.photos import decibels, picture, put
from tests.text.support import make_tokenizer

SHAPES = [(20, 40), (30, 30), (40, 20)]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    folder = tmp_path_factory.mktemp("photos")
    for number in range(18):
        put(folder / f"{number:02}.png", picture(number, *SHAPES[number % 3]))
        (folder / f"{number:02}.txt").write_text(f"{number}{' two' * number}\n{number} other")
    return folder


def number_of(caption):
    return int(caption.split()[0])


def test_training_draws_from_an_images_captions_and_evaluation_takes_the_first(root):
    dm = captioned(root, val_split=0.3, shuffle=True, crop=False, normalize="raw")
    pixels = {
        n: image
        for x, index in dm.predict_dataloader()
        for image, n in zip(x, index.tolist(), strict=True)
    }
    loader, seen = dm.train_dataloader(), set()
    for _ in range(12):
        for x, captions in loader:
            seen.update(captions)
            assert torch.equal(x, torch.stack([pixels[number_of(text)] for text in captions]))
    assert len(seen) == 2 * dm.report.counts["train"]
    ((_, held_out),) = dm.val_dataloader()
    assert not any("other" in text for text in held_out)
    assert set(map(number_of, held_out)).isdisjoint(map(number_of, seen))


@pytest.mark.parametrize("buckets", [True, 3, [0.5, 1, 2], [(8, 16), (12, 12), (16, 8)]])
def test_each_image_comes_in_the_shape_nearest_to_its_own(root, buckets):
    size = None if isinstance(buckets, list) and isinstance(buckets[0], tuple) else 12
    dm = captioned(root, buckets=buckets, image_size=size, batch_size=4, val_split=0.3)
    for loader in (dm.train_dataloader(), dm.val_dataloader()):
        for x, captions in loader:
            for height, width in (SHAPES[number_of(text) % 3] for text in captions):
                assert x.shape[3] / x.shape[2] == pytest.approx(width / height, rel=0.07)
    in_loader = [f"{number_of(text):02}.png" for _, own in dm.val_dataloader() for text in own]
    assert [name[-6:] for name in dm.items(range(len(in_loader)), "val")] == in_loader


def test_a_bucket_too_small_for_a_batch_joins_its_neighbour(root):
    dm = captioned(root, buckets=3, batch_size=9, drop_last=True)
    assert [len(x) for x, _ in dm.train_dataloader()] == [9, 9]


def clip_processor():
    images = CLIPImageProcessor(size={"shortest_edge": 18}, crop_size={"height": 16, "width": 16})
    return CLIPProcessor(images, make_tokenizer(pad_token="</s>", model_max_length=LENGTH))


@pytest.mark.parametrize(
    ("make", "padding"), [(tiny_processor, "max_length"), (clip_processor, "longest")]
)
def test_batches_are_what_the_processor_gives(root, make, padding):
    processor = make()
    dm = captioned(root, processor=processor, image_size=None, crop=False, batch_size=6)
    for start, batch in zip((0, 6, 12), dm.train_dataloader(), strict=True):
        paths = [root / f"{number:02}" for number in range(start, start + 6)]
        images = [Image.open(path.with_suffix(".png")) for path in paths]
        texts = processor.tokenizer.batch_decode(batch["input_ids"], skip_special_tokens=True)
        lines = [path.with_suffix(".txt").read_text().split("\n") for path in paths]
        drawn = [own["other" in text] for own, text in zip(lines, texts, strict=True)]
        expected = processor(images, drawn, padding=padding, truncation=True, return_tensors="pt")
        assert batch.keys() == expected.keys()
        assert all(torch.equal(batch[key], expected[key]) for key in batch if key != "pixel_values")
        levels = 255 * np.array(dm.std)[:, None, None]
        ours, theirs = (one["pixel_values"].numpy() * levels for one in (batch, expected))
        assert decibels(ours, theirs) > 40
    assert issues(dm, "long caption")["17.png"].action == "cut"


def test_a_model_takes_batches_in_buckets(root):
    dm = captioned(root, processor=tiny_processor(), buckets=3, image_size=None, batch_size=6)
    losses = [tiny_siglip()(**batch, return_loss=True).loss for batch in dm.train_dataloader()]
    assert len(losses) == 3 and all(loss.isfinite() for loss in losses)


def test_arguments_come_before_a_checkpoint_and_that_before_the_processor(root):
    def restored(state, **options):
        dm = ImageCaptionDataModule(root, processor=tiny_processor(), **options)
        dm.load_state_dict(state)
        return dm

    state = captioned(root, processor=tiny_processor(), image_size=24).state_dict()
    assert (restored(state).image_size, restored(state).interpolation) == (24, "bicubic")
    assert restored(state, interpolation="bilinear").interpolation == "bilinear"
    assert restored(state, normalize="dataset").std != restored(state).std == (0.5, 0.5, 0.5)
    without = captioned(root).state_dict()
    assert (restored(without).image_size, restored(without).std) == (16, (0.5, 0.5, 0.5))


@pytest.mark.parametrize(
    "options",
    [
        {"mixup": 0.2},
        {"balance": "sqrt"},
        {"max_length": 5},
        {"buckets": "many"},
        {"buckets": [(8, 8)], "image_size": 8},
        {"buckets": True, "transform": v2.Resize((8, 8))},
        {"caption_column": "text"},
        {"captions": 3},
        {"processor": 3},
    ],
    ids=str,
)
def test_settings_that_cannot_work_are_refused_by_name(root, options):
    with pytest.raises(DataError) as error:
        captioned(root, **options).prepare_data()
    assert all(name in str(error.value) for name in options)
