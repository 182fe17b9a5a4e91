import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageFilter, ImageOps

from datamodules import ImageFolderDataModule
from datamodules.errors import DataError
from datamodules.images.quality.kinds import THRESHOLDS
from datamodules.images.quality.layout import MEASURES, PIXEL_KINDS, SKETCH_BYTES
from datamodules.images.quality.measure import measure_quality
from datamodules.images.storage import build
from tests.images.photos import any_classes, names_in, put, reported
from tests.images.quality.scenes import changed, flagged, folder_of, on_background, scene

GRAIN = np.random.default_rng(0).normal(0, 25, (120, 160, 3))
FAULTS = {
    "low_resolution": lambda image: image.resize((48, 36)),
    "blurry": lambda image: image.filter(ImageFilter.GaussianBlur(2.5)),
    "noisy": lambda image: changed(image, lambda values: values + GRAIN),
    "overexposed": lambda image: changed(image, lambda values: values * 3),
    "dark": lambda image: changed(image, lambda values: values * 0.2),
    "blank": lambda image: changed(image, lambda values: 120 + GRAIN / 20),
    "odd_aspect_ratio": lambda image: scene(99, width=400, height=80),
}


@pytest.fixture(scope="module")
def faulty(tmp_path_factory):
    images = {f"a/{kind}.png": FAULTS[kind](scene(n)) for n, kind in enumerate(FAULTS)}
    images |= {f"b/{n}.jpg": scene(n) for n in range(10, 20)}
    return folder_of(tmp_path_factory.mktemp("faulty"), images)


@pytest.mark.parametrize("storage", ["raw", "jpeg", "none"])
def test_each_fault_is_flagged_as_its_own_kind_and_kept(faulty, storage):
    dm = any_classes(faulty, image_size=64, storage=storage)
    found = [(issue.item, issue.issue) for issue in dm.report]
    assert sorted(found) == sorted((str(faulty / f"a/{kind}.png"), kind) for kind in FAULTS)
    assert all(issue.score >= THRESHOLDS[issue.issue] for issue in dm.report)
    assert len(names_in(dm)) == 17


def test_the_scores_do_not_depend_on_the_image_size(tmp_path):
    soft = scene(0, 500, 375).filter(ImageFilter.GaussianBlur(2))
    folder_of(tmp_path, {"a/soft.jpg": soft, "a/large.jpg": scene(1, 1200, 900)})
    first, *others = (
        any_classes(tmp_path, image_size=side).report.scores for side in (224, 16, 64, 512)
    )
    for kind in PIXEL_KINDS:
        assert all(np.array_equal(own[kind].values, first[kind].values) for own in others)


@pytest.mark.parametrize(
    ("gain", "offset", "is_overexposed"),
    [(0.2, 140, False), (0.25, 160, False), (4, 130, True), (0.25, 195, True)],
)
def test_a_dull_photo_is_not_overexposed_but_a_washed_out_one_is(
    tmp_path, gain, offset, is_overexposed
):
    images = [ImageOps.autocontrast(scene(n)) for n in range(6)]
    folder_of(tmp_path, [changed(image, lambda v: gain * v + offset) for image in images])
    assert len(flagged(any_classes(tmp_path), "overexposed")) == (6 if is_overexposed else 0)


def test_only_the_named_kinds_are_dropped(faulty):
    dm = any_classes(faulty, drop=["blurry", "odd aspect ratio"])
    assert reported(dm) == {f"a/{kind}.png": kind for kind in ("blurry", "odd_aspect_ratio")}
    assert len(names_in(dm)) == 15 and "a/dark.png" in names_in(dm)


def test_a_new_threshold_decodes_nothing(faulty, monkeypatch):
    any_classes(faulty).prepare_data()
    monkeypatch.setattr(build, "ingest", None)
    dm = any_classes(
        faulty, thresholds={"dark": None, "odd_aspect_ratio": 1.2, "near_duplicate": 0.9}
    )
    assert not flagged(dm, "dark") and len(flagged(dm, "odd_aspect_ratio")) == 17


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"thresholds": {"fuzzy": 1}}, "'fuzzy'.*'blurry'"),
        ({"thresholds": {"dark": "high"}}, "dark.*must be a number"),
        ({"thresholds": 0.5}, "dict by kind"),
        ({"thresholds": {"dark": None}, "drop": ["dark"]}, "turned off"),
        ({"label_model": False, "drop": ["suspect_label"]}, "turned off"),
        ({"label_model": 3}, "name or folder"),
    ],
)
def test_bad_settings_are_refused_at_once(faulty, options, message):
    with pytest.raises(DataError, match=message):
        any_classes(faulty, **options)


def test_a_trait_of_most_images_is_judged_against_the_set(tmp_path):
    for number in range(21):
        put(tmp_path / f"{number}.png", scene(number).resize((100 + number if number else 300, 25)))

    def odd(**options):
        report = any_classes(tmp_path, **options).report
        return [issue.item for issue in report if issue.issue == "odd_aspect_ratio"]

    assert odd() == [str(tmp_path / "0.png")]
    assert len(odd(thresholds={"odd aspect ratio": THRESHOLDS["odd_aspect_ratio"]})) == 21


def test_a_set_of_thumbnails_is_neither_small_nor_blurry(tmp_path):
    folder_of(tmp_path, [scene(n).resize((32, 32), Image.Resampling.BOX) for n in range(20)])
    assert not flagged(any_classes(tmp_path, image_size=224))


@pytest.mark.parametrize("colour", ["white", "black", "grey"])
def test_a_plain_background_is_no_fault(tmp_path, colour):
    folder_of(tmp_path, [on_background(scene(n), colour) for n in range(10)])
    assert not flagged(any_classes(tmp_path))


def test_a_sharp_subject_before_a_soft_background_is_not_blurry(tmp_path):
    image = scene(0).filter(ImageFilter.GaussianBlur(6))
    image.paste(scene(1).crop((0, 0, 40, 40)), (60, 40))
    assert not flagged(any_classes(folder_of(tmp_path, [image])))


def test_deep_images_have_no_exposure_but_can_be_blank(tmp_path):
    grey = np.asarray(scene(0).convert("L"), np.uint16)
    grey[:4, :4] = 4000
    put(tmp_path / "a/scan.png", Image.fromarray(grey))
    put(tmp_path / "a/flat.png", Image.fromarray(np.full_like(grey, 700)))
    assert reported(any_classes(tmp_path), "flagged") == {"a/flat.png": "blank"}


def test_the_findings_can_be_sent_to_another_process(faulty):
    findings = any_classes(faulty).report.findings
    assert list(map(list, pickle.loads(pickle.dumps(findings)))) == list(map(list, findings))


@given(st.integers(1, 300), st.integers(1, 300), st.sampled_from([1, 3]), st.integers(0, 255))
def test_any_shape_of_flat_image_is_blank_and_has_no_hash(height, width, channels, level):
    measures = np.zeros(1, MEASURES)[0]
    sketch = measure_quality(np.full((height, width, channels), level, np.uint8), measures)
    blurry, noisy, _, dark, blank = measures["scores"]
    assert (blurry, noisy, blank) == (0, 0, 1) and dark == pytest.approx(1 - level / 255)
    assert len(sketch) == SKETCH_BYTES and (sketch[:1024] == level).all()
    assert not measures["hash"].any()


@given(st.integers(1, 200), st.integers(1, 200), st.integers(0, 99))
def test_grey_scores_the_same_in_one_channel_and_in_three(height, width, seed):
    grey = np.random.default_rng(seed).integers(0, 256, (height, width, 1), np.uint8)
    one, three = np.zeros(2, MEASURES)
    assert (measure_quality(grey, one) == measure_quality(grey.repeat(3, 2), three)).all()
    assert one == three and np.isfinite(one["scores"]).all()


def test_few_real_photos_are_flagged(real_data):
    dm = ImageFolderDataModule(real_data / "flowers")
    assert len({issue.item for issue in dm.report.flagged}) < 0.02 * 635
