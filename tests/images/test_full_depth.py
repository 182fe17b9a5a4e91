import cv2
import numpy as np
import pytest
import tifffile
import torch
from torchvision.transforms import v2

import augment
from datamodules import DataError, ImageFolderDataModule
from datamodules.images.storage.ingest import DecodeSettings
from tests.images.photos import any_classes, decibels, picture, put, reported

SAVERS = {
    "interleaved": lambda path, a: tifffile.imwrite(
        path, a, photometric="minisblack", planarconfig="contig"
    ),
    "planes": lambda path, a: tifffile.imwrite(
        path, np.moveaxis(a, 2, 0), photometric="minisblack", planarconfig="separate"
    ),
    "channels last": tifffile.imwrite,
    "channels first": lambda path, a: tifffile.imwrite(path, np.moveaxis(a, 2, 0)),
}


def scenes(root, bands, dtype=np.uint16, save=SAVERS["interleaved"], suffix="tif"):
    """Each band has a scale of its own."""
    scales = np.geomspace(20, 250 if dtype == np.uint8 else 60_000, bands)
    arrays = (np.random.default_rng(0).random((6, 16, 20, bands)) * scales).astype(dtype)
    for number, array in enumerate(arrays):
        (root / "ab"[number // 3]).mkdir(exist_ok=True)
        save(root / "ab"[number // 3] / f"{number}.{suffix}", array)
    return arrays


def standardised(arrays):
    return (arrays - arrays.mean((0, 1, 2), float)) / arrays.std((0, 1, 2), float)


def first_batch(root, **options):
    dm = any_classes(root, **{"image_size": (16, 20), "normalize": "dataset"} | options)
    return dm, next(iter(dm.train_dataloader()))[0].permute(0, 2, 3, 1).numpy()


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("layout", SAVERS)
@pytest.mark.parametrize(("bands", "dtype"), [(13, np.uint16), (4, np.uint8), (5, np.float32)])
def test_every_band_arrives_whole_and_standardised(tmp_path, layout, bands, dtype):
    arrays = scenes(tmp_path, bands, dtype, SAVERS[layout])
    dm, x = first_batch(tmp_path, channels=bands)
    np.testing.assert_allclose(x, standardised(arrays), atol=1e-4)
    assert len(dm.mean) == dm.in_channels == bands and not reported(dm, "noted")


@pytest.mark.parametrize("bands", [1, 3, 4])
def test_all_16_bits_of_a_png_arrive(tmp_path, bands):
    def save(path, array):
        cv2.imwrite(str(path), array[..., [2, 1, 0, 3][:bands]] if bands > 1 else array)

    arrays = scenes(tmp_path, bands, save=save, suffix="png")
    options = {"full_depth": True, "value_range": (0, 65535), "normalize": "unit"}
    _, x = first_batch(tmp_path, channels=bands, **options)
    assert np.array_equal(np.rint(x * 65535), arrays)


@pytest.mark.parametrize(
    "view", [{"crop": True, "flip": True}, {"resize": "pad"}, {"crop_pct": 0.8}, {"max_size": 12}]
)
def test_crops_are_those_of_the_8_bit_path(tmp_path, view):
    for number in range(4):
        put(tmp_path / "a" / f"{number}.png", picture(number, 30, 44))
    options = {"image_size": 14, "normalize": "unit", "interpolation": "bicubic", **view}
    ours, usual = (first_batch(tmp_path, full_depth=on, **options)[1] for on in (True, False))
    assert decibels(255 * ours, 255 * usual) > 45


def test_a_checkpoint_carries_the_scale_of_each_band(tmp_path):
    for name in ("old", "new"):
        (tmp_path / name).mkdir()
    arrays = scenes(tmp_path / "old", 13)
    trained, x = first_batch(tmp_path / "old", channels=13)
    SAVERS["planes"](tmp_path / "new/0.tif", arrays[0])
    dm = ImageFolderDataModule(tmp_path / "new")
    dm.load_state_dict(trained.state_dict())
    expected = torch.from_numpy(x[0]).permute(2, 0, 1)
    assert torch.equal(dm.preprocess(tmp_path / "new/0.tif"), expected)
    assert torch.equal(next(iter(dm.predict_dataloader()))[0][0], expected)


def test_bands_are_shrunk_augmented_and_shown(tmp_path):
    scenes(tmp_path, 13)
    SAVERS["planes"](tmp_path / "a/other.tif", np.ones((16, 20, 12), np.uint16))
    operations = [augment.RandomErasing(p=1), augment.Flip()]
    dm = ImageFolderDataModule(tmp_path, None, 6, channels=13, mixup=1, augment=operations)
    x, _ = next(iter(dm.train_dataloader()))
    assert x.shape[1:] == (13, 6, 6) and x.isfinite().all()
    assert "12 bands, but channels=13" in dm.report.dropped[0].reason
    dm.inspect(tmp_path.parent / "report")
    assert "<img" in (tmp_path.parent / "report/report.html").read_text()


def test_a_gap_takes_the_lowest_value_of_its_own_band(tmp_path):
    arrays = scenes(tmp_path, 5, np.float32)
    arrays[0, ..., 4] += 1000
    arrays[0, 0, 0, 4] = np.nan
    SAVERS["planes"](tmp_path / "a/0.tif", arrays[0])
    _, x = first_batch(tmp_path, channels=5)
    assert x[0, 0, 0, 4] == x[0, ..., 4].ravel()[1:].min()


@pytest.mark.parametrize(
    "options",
    [{"storage": "jpeg"}, {"normalize": "raw"}, {"transform": v2.Resize(8)}, {"full_depth": False}],
)
def test_what_would_lose_depth_is_refused(tmp_path, options):
    with pytest.raises(DataError, match=f"channels=13.*{next(iter(options))}"):
        ImageFolderDataModule(tmp_path, channels=13, **options)


def test_deep_colour_is_made_grey_at_its_full_depth():
    pixels = np.array([[[60_000, 0, 0], [0, 1000, 0], [65_535] * 3]], np.uint16)
    grey = DecodeSettings(None, 1, None, 90).convert(pixels)
    assert grey.dtype == np.uint16 and grey.tolist() == [[[17_940], [587], [65_535]]]
