import shutil

import numpy as np
import pytest
from PIL import ExifTags, Image

from datamodules import DataError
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


def write_turned(root, orientation, stored, kinds):
    """Each mask is "upright", "stored" like its image, or stored with an EXIF "tag" of its own."""
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    for number, kind in enumerate(kinds):
        image, labels = scene(number)
        photo = encoded(image.transpose(stored), "JPEG", exif=exif, subsampling=0)
        mask = Image.fromarray(labels)
        mask = mask if kind == "upright" else mask.transpose(stored)
        put(root / f"images/{number}.jpg", photo)
        put(root / f"masks/{number}.png", encoded(mask, **{"exif": exif} if kind == "tag" else {}))
    return root


def test_sizes_show_whether_a_mask_followed_a_quarter_turn(tmp_path):
    data = plain(write_turned(tmp_path, 6, Image.Transpose.ROTATE_90, ["upright", "stored", "tag"]))
    assert agreement(data) > 0.995
    assert issues(data, "changed").keys() == {("1.jpg", "exif rotation")}


def test_only_an_argument_turns_a_mask_by_half(tmp_path):
    half = Image.Transpose.ROTATE_180
    data = plain(write_turned(tmp_path / "a", 3, half, ["upright", "upright", "tag"]))
    assert agreement(data) > 0.995 and ("1.jpg", "exif rotation") in issues(data, "flagged")
    root = write_turned(tmp_path / "b", 3, half, ["stored", "stored", "tag"])
    with pytest.raises(DataError, match="0.png.*mask_orientation='stored'"):
        plain(root).prepare_data()
    assert agreement(plain(root, mask_orientation="stored")) > 0.995
    assert agreement(plain(root, mask_orientation="upright")) < 0.8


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
