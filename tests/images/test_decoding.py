import io
import os
import struct
import zlib
from itertools import product
from pathlib import Path

import cv2
import numpy as np
import pytest
import tifffile
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps, PngImagePlugin

from datamodules.images.formats import Unreadable, read_file
from datamodules.images.storage.decode import decode, read_header
from datamodules.images.storage.decoders import decoded as decoding
from tests.images.photos import decibels, encoded, picture, pixels_of, plain, put, write

PHOTO = picture(0, 48, 64)


@pytest.mark.parametrize(
    ("kind", "mode", "options"),
    [
        *((kind, "RGB", {}) for kind in ("JPEG", "PNG", "WEBP", "BMP", "TIFF", "AVIF", "PPM")),
        ("JPEG", "RGB", {"progressive": True}),
        ("JPEG", "L", {}),
        ("JPEG", "CMYK", {}),
        ("TIFF", "CMYK", {}),
        ("GIF", "P", {}),
        ("PNG", "1", {}),
        ("PNG", "LA", {}),
    ],
)
def test_ordinary_formats_show_their_picture(kind, mode, options):
    image = PHOTO.convert(mode)
    pixels = decode(encoded(image, kind, **options)).pixels
    assert decibels(pixels, image.convert("RGB")) > 30


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF"])
@pytest.mark.parametrize("orientation", range(9))
def test_every_exif_orientation_comes_out_upright(tmp_path, kind, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    data = encoded(PHOTO, kind, exif=exif)
    with Image.open(put(tmp_path / "photo", data)) as image:
        upright = np.asarray(ImageOps.exif_transpose(image))
    assert upright.shape == ((64, 48, 3) if orientation > 4 else (48, 64, 3))
    assert decibels(decode(data).pixels, upright) > 45
    assert read_header(data).shape == upright.shape[:2]


def test_transparent_pixels_are_laid_on_white():
    noise = np.random.default_rng(0).integers(0, 256, (4, 4, 4), np.uint8)
    noise[..., 3] = 0
    noise[0, 0] = 0, 0, 0, 128
    pixels = decode(encoded(Image.fromarray(noise))).pixels
    assert (pixels[1:] == 255).all()
    assert pixels[0, 0].tolist() == [127] * 3


@pytest.mark.parametrize("progressive", [False, True])
def test_a_cut_jpeg_is_unreadable_even_with_an_end_marker(progressive):
    whole = encoded(picture(0, 200, 200), "JPEG", progressive=progressive)
    for data in (
        whole[: len(whole) * 6 // 10],
        whole[: len(whole) * 6 // 10] + b"\xff\xd9",
        whole[: len(whole) * 6 // 10] + bytes(100_000),
        whole[:99],
    ):
        with pytest.raises(Unreadable, match="truncated"):
            decode(data)


def test_harmless_flaws_leave_a_jpeg_readable():
    whole = encoded(PHOTO, "JPEG")
    broken_exif = whole[:2] + b"\xff\xe1\x00\x0cExif\0\0junk" + whole[2:]
    for data in (
        whole[:-2],
        whole + bytes(999),
        whole + b"trailer",
        whole[:-2] + bytes(40) + whole[-2:],
        broken_exif,
    ):
        assert np.array_equal(decode(data).pixels, decode(whole).pixels)


def test_an_image_over_the_pixel_limit_is_refused_from_its_header():
    png, jpeg = bytearray(encoded(PHOTO)), bytearray(encoded(PHOTO, "JPEG"))
    png[16:24] = struct.pack(">II", 60_000, 60_000)
    png[29:33] = struct.pack(">I", zlib.crc32(png[12:29]))
    frame = jpeg.index(b"\xff\xc0")
    jpeg[frame + 5 : frame + 9] = struct.pack(">HH", 60_000, 60_000)
    tiff = io.BytesIO(encoded(PHOTO, "TIFF"))
    with tifffile.TiffFile(tiff, mode="r+b") as file:
        for side in ("ImageWidth", "ImageLength"):
            file.pages.first.tags[side].overwrite(60_000)
    for data, read in product((png, jpeg, tiff.getvalue()), (decode, read_header)):
        with pytest.raises(Unreadable, match="60000 x 60000 is over the limit of 500,000,000"):
            read(bytes(data))
    jpeg[frame + 5 : frame + 9] = struct.pack(">HH", 12_240, 16_320)
    assert read_header(bytes(jpeg)).shape == (12_240, 16_320)


@pytest.mark.filterwarnings("ignore")
@given(
    st.sampled_from(["JPEG", "PNG", "GIF", "BMP", "WEBP"]),
    st.integers(0, 10**6),
    st.binary(max_size=4),
)
def test_a_damaged_file_gives_an_image_or_a_reason(kind, place, junk):
    whole = encoded(PHOTO, kind)
    place %= len(whole)
    try:
        assert decode(whole[:place] + junk + whole[place + 4 :]).pixels.ndim == 3
    except Unreadable as reason:
        assert str(reason)


def ramp(top, dtype=np.uint16, bottom=0):
    return np.tile(np.linspace(bottom, top, 256), (2, 1)).astype(dtype)


@pytest.mark.parametrize("storage", ["raw", "jpeg", "none"])
@pytest.mark.parametrize(
    ("suffix", "levels"),
    [
        ("png", ramp(65535)),
        ("png", ramp(4095)),
        ("png", np.dstack([ramp(4095), ramp(4095), ramp(4094)])),
        ("tif", ramp(1, np.float32)),
        ("tif", ramp(3000, np.int16, -1000)),
    ],
)
def test_a_deep_ramp_has_256_levels(tmp_path, storage, suffix, levels):
    cv2.imwrite(tmp_path / f"ramp.{suffix}", levels)
    dm = plain(tmp_path, image_size=(2, 256), storage=storage)
    assert pixels_of(dm)[f"ramp.{suffix}"][0, :, 2].tolist() == list(range(256))


@pytest.fixture
def scans(tmp_path):
    for name, top in {"train/dim.png": 1000, "train/bright.png": 4000, "val/hot.png": 8000}.items():
        put(tmp_path / name, Image.fromarray(ramp(top)))
    return tmp_path


def brightest(dm):
    return [int(pixels.max()) for pixels in pixels_of(dm).values()]


def test_deep_images_share_the_range_of_the_training_set(scans):
    assert brightest(plain(scans, image_size=(2, 256))) == [255, 64, 255]
    assert brightest(plain(scans, image_size=(2, 256), value_range=(0, 10_000))) == [102, 26, 204]


def test_a_checkpoint_carries_the_range_to_new_images(scans, tmp_path_factory):
    new = put(tmp_path_factory.mktemp("new") / "a.png", Image.fromarray(ramp(1000))).parent
    dm = plain(new, image_size=(2, 256))
    dm.load_state_dict(plain(scans, image_size=(2, 256)).state_dict())
    assert brightest(dm) == [64]


def test_deep_and_ordinary_images_give_the_statistics_of_their_batches(scans):
    put(scans / "train/photo.png", picture(0, 2, 256))
    (x,) = plain(scans, image_size=(2, 256), normalize="dataset").train_dataloader()
    assert x.mean((0, 2, 3)).abs().max() < 0.01
    assert (x.std((0, 2, 3)) - 1).abs().max() < 0.01


@pytest.mark.parametrize("storage", ["raw", "jpeg", "none"])
def test_one_channel_training_sees_the_luminance(tmp_path, storage):
    dm = plain(write(tmp_path, "a.png"), image_size=(12, 16), channels=1, storage=storage)
    assert decibels(pixels_of(dm)["a.png"][..., 0], picture("a.png").convert("L")) > 38
    assert len(dm.mean) == 1


def test_the_public_test_suites_come_out_right(real_data):
    dm = plain(real_data / "formats", False, image_size=32, resize="stretch", clean=False)
    seen = pixels_of(dm)
    assert [issue.item.rpartition("/")[2] for issue in dm.report.dropped] == ["rgb32bf.bmp"]
    assert len(seen) == 121
    twins = {
        "exif-orientation/Landscape_": "exif-orientation/Landscape_1.jpg",
        "pillow/hopper": "pillow/hopper.png",
        "pillow/avif/hopper": "pillow/hopper.png",
        "pillow/pil_sample_cmyk": "pillow/pil_sample_rgb.jpg",
        "pillow/tiff_16bit_RGB": "pillow/tiff_16bit_RGB_target.png",
        "pillow/transparent.webp": "pillow/transparent.png",
        "pngsuite/tb": "pngsuite/tp1n3p08.png",
    }
    for start, twin in twins.items():
        alike = [name for name in seen if name.startswith(start)]
        colour = [name for name in alike if not any(g in name for g in ("gray", "g4", "n0g"))]
        assert min(decibels(seen[name], seen[twin]) for name in colour) > 22, start
    arrow = decode((real_data / "formats/heif/arrow.heic").read_bytes())
    assert arrow.size == (4032, 3024)


DEEP = np.random.default_rng(0).integers(1, 4096, (20, 24, 13), np.uint16)


def tiff_of(samples, **options):
    buffer = io.BytesIO()
    tifffile.imwrite(buffer, samples, **options)
    return buffer.getvalue()


@pytest.mark.parametrize("compression", [None, "lzw", "zlib", "packbits", "zstd"])
@pytest.mark.parametrize("layout", [{}, {"tile": (16, 16)}, {"byteorder": ">", "rowsperstrip": 3}])
@pytest.mark.parametrize("dtype", [np.uint8, np.uint16, np.int16, np.float32])
def test_a_tiff_gives_its_samples_in_any_layout(compression, layout, dtype):
    rgb = DEEP[..., :3].astype(dtype)
    options = {"compression": compression, "photometric": "rgb", **layout}
    planar = tiff_of(np.moveaxis(rgb, 2, 0), planarconfig="separate", **options)
    for data in (planar, tiff_of(rgb, **options)):
        assert np.array_equal(decode(data).pixels, rgb)
        with pytest.raises(Unreadable):
            decode(data[:-200])


@pytest.mark.parametrize(
    "tags",
    [
        {"photometric": "rgb", "extrasamples": ["unspecified"]},
        {"photometric": "rgb", "extrasamples": ["unassalpha"]},
        {"photometric": "minisblack", "planarconfig": "contig"},
    ],
)
def test_an_infrared_band_is_not_taken_for_transparency(tags):
    decoded = decode(tiff_of(DEEP[..., :4], **tags))
    assert np.array_equal(decoded.pixels, DEEP[..., :3]) and decoded.unused_bands == 1


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
def test_a_tiff_with_white_at_zero_is_not_inverted(dtype):
    grey = DEEP[..., 0].astype(dtype)
    assert np.array_equal(decode(tiff_of(~grey, photometric="miniswhite")).pixels[..., 0], grey)


def test_transparency_is_white_in_deep_artwork_and_a_gap_in_measurements():
    alpha = np.full((20, 24), 0xFFFF, np.uint16)
    alpha[0] = 0
    rgb = DEEP[..., :3]
    artwork, measured = (decode(tiff_of(np.dstack((own, alpha)))).pixels for own in (rgb * 16, rgb))
    assert (artwork[0] == 255).all() and np.array_equal(artwork[1:], rgb[1:] // 16)
    assert (measured[0] == rgb.min()).all() and np.array_equal(measured[1:], rgb[1:])


@pytest.mark.parametrize(
    ("dtype", "mark"), [(np.int16, -9999), (np.uint16, 65535), (np.float32, -3.4028235e38)]
)
def test_the_mark_for_missing_data_does_not_widen_the_range(dtype, mark):
    heights = DEEP[..., 0].astype(dtype)
    heights[0] = mark
    pixels = decode(tiff_of(heights, extratags=[(42113, "s", 0, str(mark))])).pixels[..., 0]
    assert (pixels[0] == heights[1:].min()).all() and np.array_equal(pixels[1:], heights[1:])


@pytest.mark.parametrize("options", [{"planarconfig": "contig"}, {}])
def test_a_tiff_of_many_bands_is_refused_for_what_it_is(options):
    with pytest.raises(Unreadable, match="a TIFF with 13 bands"):
        decode(tiff_of(DEEP, photometric="minisblack", **options))


def test_every_file_with_unused_frames_or_bands_is_named(tmp_path):
    for seed, kind in enumerate(("TIFF", "GIF", "PNG", "WEBP", "MPO", "AVIF")):
        first, *others = (picture((seed, frame)) for frame in range(5))
        data = encoded(first, kind, save_all=True, append_images=others)
        put(tmp_path / f"five.{kind.lower()}", data)
        put(tmp_path / f"one.{kind.lower()}", encoded(picture(seed), kind))
    put(tmp_path / "bands.tif", tiff_of(DEEP, photometric="rgb", planarconfig="contig"))
    with tifffile.TiffWriter(tmp_path / "pyramid.tif") as pyramid:
        pyramid.write(DEEP[..., 5])
        pyramid.write(DEEP[::2, ::2, 5], subfiletype=1)
    for _cold_then_warm in range(2):
        report = plain(tmp_path).report
        notes = {Path(i.item).name: i.reason for i in report if i.action == "noted"}
        assert "10 bands" in notes.pop("bands.tif") and len(notes) == 6 and not report.dropped
        assert all(name.startswith("five") and "5 pages" in notes[name] for name in notes)


def test_a_heif_sequence_counts_its_other_pictures(real_data):
    assert decode((real_data / "formats/heif/zPug_3.heic").read_bytes()).unused_frames == 2


def xmp_with(orientation, form='<rdf:Description tiff:Orientation="{}"/>'):
    return f"<x:xmpmeta>{form.format(orientation)}</x:xmpmeta>".encode()


@pytest.mark.parametrize("where", ["zTXt", "iTXt", "iCCP"])
def test_a_png_with_megabytes_of_metadata_is_kept_and_pillow_is_left_alone(where):
    limit, info, text = PngImagePlugin.MAX_TEXT_CHUNK, PngImagePlugin.PngInfo(), "x" * 3_000_000
    if where == "zTXt":
        info.add_text("workflow", text, zip=True)
    xmp = xmp_with(3).decode() + (text if where == "iTXt" else "")
    info.add_itxt("XML:com.adobe.xmp", xmp, zip=True)
    data = encoded(PHOTO, pnginfo=info, icc_profile=text.encode() if where == "iCCP" else None)
    assert np.array_equal(decode(data).pixels, PHOTO.rotate(180))
    assert limit == PngImagePlugin.MAX_TEXT_CHUNK


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF"])
@pytest.mark.parametrize(
    "form", ["<a tiff:Orientation='{}'/>", "<tiff:Orientation>{}</tiff:Orientation>"]
)
def test_a_rotation_that_only_xmp_gives_is_applied(kind, form):
    xmp, info = xmp_with(6, form), PngImagePlugin.PngInfo()
    info.add_itxt("XML:com.adobe.xmp", xmp.decode())
    data = encoded(PHOTO.rotate(90, expand=True), kind, xmp=xmp, pnginfo=info, tiffinfo={700: xmp})
    assert decibels(decode(data).pixels, PHOTO) > 30


def test_exif_outranks_xmp_and_is_found_in_the_text_of_a_png():
    exif, info = Image.Exif(), PngImagePlugin.PngInfo()
    exif[0x0112] = 1
    assert decode(encoded(PHOTO, "JPEG", exif=exif, xmp=xmp_with(6))).size == (48, 64)
    exif[0x0112] = 6
    info.add_text("Raw profile type exif", f"\nexif\n  32\n{exif.tobytes().hex()}\n", zip=True)
    assert decode(encoded(PHOTO, pnginfo=info)).size == (64, 48)


@pytest.mark.parametrize("mode", ["RGBA", "P", "L", "I;16"])
def test_a_large_image_is_converted_in_strips_to_the_same_pixels(monkeypatch, mode):
    image = Image.fromarray(DEEP[..., 0] if mode == "I;16" else DEEP[..., :4].astype(np.uint8))
    data = encoded(image.convert(mode))
    whole = decode(data).pixels
    monkeypatch.setattr(decoding, "_STRIP_PIXELS", 170)
    assert np.array_equal(decode(data).pixels, whole)


def test_an_image_that_would_take_gigabytes_is_refused_from_its_header():
    png = bytearray(encoded(PHOTO.convert("RGBA")))
    png[16:24] = struct.pack(">II", 20_000, 20_000)
    png[29:33] = struct.pack(">I", zlib.crc32(png[12:29]))
    with pytest.raises(Unreadable, match=r"takes 1,600 MB to decode.*limit of 800 MB"):
        decode(bytes(png))


@pytest.mark.parametrize(
    ("size", "reason"), [(6 * 10**9, "6,000 MB is over the limit"), (7 * 10**8, "not an image")]
)
def test_a_huge_file_is_refused_without_being_read(tmp_path, size, reason):
    os.truncate(put(tmp_path / "huge.jpg", b""), size)
    with pytest.raises(Unreadable, match=reason):
        read_file(str(tmp_path / "huge.jpg"))
