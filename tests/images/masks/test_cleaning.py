import shutil

import numpy as np
import pytest
from PIL import ExifTags, Image

from tests.images.masks.scenes import agreement, issues, plain, scene, with_values, write
from tests.images.photos import encoded, picture, put


def test_each_fault_costs_only_its_image(tmp_path):
    write(tmp_path, seeds=range(16), paint=with_values(0, 128, 255))
    images, masks = tmp_path / "images", tmp_path / "masks"
    (masks / "0.png").unlink()
    (images / "1.png").unlink()
    put(masks / "2.png", (masks / "2.png").read_bytes()[:60])
    put(masks / "3.png", Image.new("L", (64, 20)))
    put(masks / "4.png", Image.open(masks / "4.png").resize((128, 96), Image.Resampling.NEAREST))
    put(masks / "5.png", picture(0, 48, 64))
    shutil.copy(images / "6.png", images / "7.png")
    put(masks / "7.png", Image.open(masks / "6.png").rotate(180))
    shutil.copy(images / "8.png", images / "9.png")
    put(masks / "9.png", Image.fromarray(np.roll(Image.open(masks / "8.png"), 1)))
    data = plain(tmp_path)
    assert issues(data, "dropped").keys() == {
        *(("0.png", "no mask"), ("2.png", "broken mask"), ("3.png", "mask size")),
        *(("5.png", "broken mask"), ("6.png", "conflict"), ("7.png", "conflict")),
        ("9.png", "duplicate"),
    }
    assert ("1.png", "no image") in issues(data, "skipped")
    assert ("4.png", "mask size") in issues(data, "flagged")
    assert data.num_classes == 3 and agreement(data) == 1
    assert "data:image" in data.inspect(None).body


def test_an_empty_mask_is_background_and_a_changed_one_is_read_again(tmp_path):
    assert plain(write(tmp_path)).original_mask(0, "train").any()
    put(tmp_path / "masks/0.png", Image.new("L", (64, 48)))
    data = plain(tmp_path)
    assert not data.report.dropped and not data.original_mask(0, "train").any()


@pytest.mark.parametrize(
    "orientation, stored", [(6, Image.Transpose.ROTATE_90), (3, Image.Transpose.ROTATE_180)]
)
def test_masks_fit_whether_or_not_they_followed_exif(tmp_path, orientation, stored):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    for number in range(3):
        image, labels = scene(number)
        mask = Image.fromarray(labels)
        put(
            tmp_path / f"images/{number}.jpg",
            encoded(image.transpose(stored), "JPEG", exif=exif, subsampling=0),
        )
        own_tag = {"exif": exif} if number == 2 else {}
        put(
            tmp_path / f"masks/{number}.png",
            encoded(mask.transpose(stored) if number else mask, **own_tag),
        )
    data = plain(tmp_path)
    assert agreement(data) > 0.995
    assert "turned" in (issues(data, "changed") | issues(data, "flagged"))["1.jpg", "exif rotation"]


def test_a_rare_class_is_on_both_sides_and_is_drawn_more_often(tmp_path):
    write(tmp_path, seeds=range(20), paint=with_values(0, 1, 0))
    write(tmp_path, seeds=range(2))
    options = {"val_split": 0.1, "thresholds": {"near_duplicate": None}}
    data, balanced = plain(tmp_path, **options), plain(tmp_path, balance="oversample", **options)

    def with_box(loader):
        return sum(int((y == 2).flatten(1).any(1).sum()) for _, y in loader)

    assert with_box(data.train_dataloader()) == with_box(data.val_dataloader()) == 1
    assert with_box(balanced.train_dataloader()) == 9
    pixels = np.bincount(np.concatenate([y.ravel() for _, y in data.train_dataloader()]))
    assert np.array_equal(data.class_counts, pixels)
    assert np.allclose(data.class_weights.numpy() * pixels, pixels.mean())
