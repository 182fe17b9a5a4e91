"""Crops of indexed JPEGs beside full decodes, and what the cache makes of each kind of JPEG."""

import numpy as np
import pytest
import simplejpeg
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from datamodules.images.crops import reader
from datamodules.images.crops.boxes import random_boxes
from datamodules.images.storage import store
from datamodules.images.storage.indexed_jpeg.index import index_of
from datamodules.images.storage.indexed_jpeg.splice import splice
from tests.images.photos import decibels, encoded, picture, pixels_of, plain, put

SIDES = st.integers(1, 90)
OPTIONS = st.fixed_dictionaries(
    {
        "quality": st.sampled_from([5, 75, 100]),
        "subsampling": st.sampled_from(["4:4:4", "4:2:2", "4:2:0"]),
        "optimize": st.booleans(),
        "restart_marker_blocks": st.sampled_from([0, 0, 1, 3, 4, 12]),
    }
)


def grainy(seed, height, width, grain=30):
    noise = np.random.default_rng(seed).normal(0, grain, (height, width, 3))
    return Image.fromarray((picture(seed, height, width) + noise).clip(0, 255).astype(np.uint8))


def crop_of(index, data, box):
    data = np.frombuffer(data, np.uint8)
    images = np.array([[index.ctypes.data, len(index), data.ctypes.data, len(data)]])
    jpeg, ((top, left, *_),) = splice(images, np.array([box]), np.empty(0, np.uint8))
    return simplejpeg.decode_jpeg(jpeg)[box[0] - top :, box[1] - left :][: box[2], : box[3]]


@settings(max_examples=300)
@given(SIDES, SIDES, st.sampled_from(["L", "RGB"]), OPTIONS, st.integers(0, 999))
def test_a_crop_is_exactly_that_of_a_full_decode(height, width, mode, options, seed):
    image = grainy(seed, height, width, grain=seed % 3 * 60).convert(mode)
    data = encoded(image, "JPEG", **options)
    whole, index, stored = simplejpeg.decode_jpeg(data), index_of(data), index_of(data, 1, True)
    shapes, rng = np.tile((height, width), (4, 1)), np.random.default_rng(seed)
    corner = (height - 1, width - 1, 1, 1)
    for box in (*random_boxes(shapes, (8, 8), (0.01, 1), rng), corner, (0, 0, height, width)):
        wanted = whole[box[0] :, box[1] :][: box[2], : box[3]]
        assert np.array_equal(crop_of(index, data, box), wanted)
        assert np.array_equal(crop_of(stored, stored, box), wanted)


def test_a_damaged_file_or_index_is_refused():
    data = encoded(grainy(0, 40, 50), "JPEG")
    index, box = index_of(data), (20, 20, 20, 30)
    assert index_of(data[:-100]) is None
    for arguments in (
        (index[:-1], data, box),
        (index, data[:-100], box),
        (index, data, (1, 0, 40, 5)),
    ):
        with pytest.raises(ValueError, match=r"index|box"):
            crop_of(*arguments)


@pytest.mark.parametrize("storage", ["jpeg", "none"])
def test_photos_that_need_no_shrinking_keep_their_very_pixels(tmp_path, monkeypatch, storage):
    monkeypatch.setattr(reader, "PIXELS_SPLICED_AT_ONCE", 3 * 37 * 50)
    monkeypatch.setattr(reader, "BYTES_DECODED_AT_ONCE", 5 * 37 * 50)
    kinds = [
        {},
        {"subsampling": 0, "optimize": True},
        {"restart_marker_rows": 1},
        {"keep_rgb": True},
    ]
    for number, options in enumerate(kinds):
        put(tmp_path / f"{number}.jpg", encoded(grainy(number, 37, 50), "JPEG", **options))
    put(tmp_path / "grey.jpg", grainy(9, 37, 50).convert("L").convert("RGB"))
    dm = plain(tmp_path, image_size=(37, 50), storage=storage, jpeg_quality=10)
    assert dm.parts["train"].data.store.blobs.sizes.all()
    for name, seen in pixels_of(dm).items():
        assert np.array_equal(seen, Image.open(tmp_path / name)), name


def test_other_files_are_encoded_into_the_same_form(tmp_path):
    image, exif = picture(0, 40, 40), Image.Exif()
    exif[0x0112] = 6
    put(tmp_path / "progressive.jpg", encoded(image, "JPEG", progressive=True, quality=95))
    put(tmp_path / "cmyk.jpg", encoded(image.convert("CMYK"), "JPEG", quality=95))
    put(tmp_path / "turned.jpg", encoded(image.rotate(90), "JPEG", exif=exif, quality=95))
    put(tmp_path / "large.jpg", picture(0, 400, 400))
    put(tmp_path / "lossless.png", image)
    dm = plain(tmp_path, image_size=40, storage="jpeg", clean=False)
    assert dm.parts["train"].data.store.records["encoding"].tolist() == [store.JPEG] * 5
    assert min(decibels(seen, image) for seen in pixels_of(dm).values()) > 30
