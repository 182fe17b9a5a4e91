import numpy as np
import pytest
from PIL import Image, ImageDraw

from datamodules.images.quality import search
from datamodules.images.quality.layout import HASH_BYTES, HASH_NORM, MEASURES
from datamodules.images.quality.measure import measure_quality
from recipes.sample_data import draw_shape
from tests.images.photos import any_classes, encoded, names_in, put, reported
from tests.images.quality.scenes import changed, flagged, folder_of, on_background, scene

EDITS = {
    "resized": lambda image: image.resize((100, 75)),
    "encoded": lambda image: encoded(image.resize((159, 119)), "JPEG", quality=30),
    "cropped": lambda image: image.crop((8, 6, 152, 114)),
    "cornered": lambda image: image.crop((12, 9, 160, 120)),
    "brightened": lambda image: changed(image.resize((150, 112)), lambda values: values * 1.3),
}


def twins_of(dm, kind):
    findings = (finding for finding in dm.report.findings if finding.kind == kind)
    return {item: twin for f in findings for item, twin in zip(f.items, f.twins, strict=True)}


@pytest.fixture(scope="module")
def edited(tmp_path_factory):
    images = {}
    for n in range(12):
        images[f"{'ab'[n % 2]}/{n}_whole.png"] = scene(n)
        images |= {f"{'ab'[n % 2]}/{n}_{name}.png": edit(scene(n)) for name, edit in EDITS.items()}
    return folder_of(tmp_path_factory.mktemp("edited"), images)


def test_every_edited_copy_is_flagged_beside_its_largest_version(edited):
    copies = [str(path) for path in edited.glob("*/*") if "whole" not in path.name]
    wanted = {copy: copy.rpartition("_")[0] + "_whole.png" for copy in copies}
    assert twins_of(any_classes(edited), "near_duplicate") == wanted


def test_dropping_them_keeps_one_of_each(edited):
    kept = names_in(any_classes(edited, drop=["near_duplicate"]))
    assert len(kept) == 12 and all("whole" in name for name in kept)


def test_the_one_that_stays_is_not_a_faulty_one(tmp_path):
    dim = changed(scene(0), lambda values: values * 0.6)
    folder_of(tmp_path, {"a/large.png": dim, "a/small.png": scene(0).resize((120, 90))})
    dm = any_classes(tmp_path, drop=["near_duplicate", "dark"], thresholds={"dark": 0.4})
    assert names_in(dm) == ["a/small.png"]


@pytest.mark.parametrize(
    "options",
    [{"val_split": 0.3, "split_seed": seed} for seed in range(3)] + [{"fold": 1, "num_folds": 3}],
)
def test_they_stay_on_one_side_of_a_carved_split(edited, options):
    dm = any_classes(edited, **options)
    train, val = ({name.split("_")[0] for name in names_in(dm, s)} for s in ("train", "val"))
    assert len(val) == 4 and len(train) == 8 and not train & val


@pytest.mark.parametrize("background", [False, True])
def test_mirrored_turned_and_grey_copies_stay_on_one_side(tmp_path, background):
    images = {}
    for n in range(7):
        image = scene(n)
        if background:
            image = on_background(image, side=90).crop((0, 10, 150, 135))
        turned = image.transpose(Image.Transpose(n))
        images[f"a/{n}_whole.png"] = image
        images[f"a/{n}_exported.jpg"] = turned.resize((128, 128))
        images[f"a/{n + 10}_whole.png"] = scene(n + 10)
        images[f"a/{n + 10}_grey.png"] = scene(n + 10).convert("L")
    dm = any_classes(folder_of(tmp_path, images), val_split=0.5)
    train, val = ({name.split("_")[0] for name in names_in(dm, s)} for s in ("train", "val"))
    assert len(flagged(dm, "near_duplicate")) == 14 and val and not train & val


@pytest.mark.parametrize("count", [2, 30_000])
def test_turned_hashes_are_proposed_in_a_set_of_any_size(count):
    measures = np.zeros(2, MEASURES)
    measure_quality(np.asarray(scene(0)), measures[0])
    others = np.random.default_rng(0).normal(0, 22, (count - 2, HASH_BYTES)).astype(np.int8)
    for turn in (Image.Transpose.ROTATE_90, Image.Transpose.FLIP_LEFT_RIGHT):
        measure_quality(np.asarray(scene(0).transpose(turn)), measures[1])
        hashes = np.vstack((measures["hash"], others))
        assert [0, 1] in search.likely_turned_pairs(
            hashes, np.arange(len(hashes), dtype=np.int32)
        ).tolist()


def test_none_turns_the_search_off(edited):
    assert not flagged(any_classes(edited, thresholds={"near_duplicate": None}), "near_duplicate")


def test_those_across_the_users_splits_are_leaks(tmp_path):
    images = {f"train/a/{n}.png": scene(n) for n in range(4)}
    images |= {"val/a/0.png": EDITS["cropped"](scene(0)), "val/a/8.png": scene(8)}
    images |= {f"test/a/{n}.png": EDITS["resized"](scene(n)) for n in (1, 8)}
    dm = any_classes(folder_of(tmp_path, images))
    pairs = [("train/a/0", "val/a/0"), ("train/a/1", "test/a/1"), ("val/a/8", "test/a/8")]
    assert twins_of(dm, "leak") == {f"{tmp_path / a}.png": f"{tmp_path / b}.png" for a, b in pairs}
    assert len(names_in(dm)) == 4 and not flagged(dm, "near_duplicate")
    dm = any_classes(tmp_path, drop=["leak"])
    assert reported(dm) == {"train/a/0.png": "leak", "train/a/1.png": "leak"}
    assert len(names_in(dm, "val")) == 2


def test_a_copy_added_later_is_found_against_the_cached_images(tmp_path):
    folder_of(tmp_path, [scene(n) for n in range(4)])
    assert not flagged(any_classes(tmp_path))
    put(tmp_path / "a/new.png", EDITS["cropped"](scene(1)))
    (issue,) = any_classes(tmp_path).report.flagged
    assert issue.reason == "nearly the same as b/001.png, under another label"


def flat_shape(rng):
    image = Image.new("RGB", (64, 64), "white")
    x, y, radius = rng.uniform(20, 44), rng.uniform(20, 44), rng.uniform(8, 18)
    ImageDraw.Draw(image).ellipse((x - radius, y - radius, x + radius, y + radius), "black")
    return image


def random_pixels(rng, mean, sigma):
    return Image.fromarray(rng.normal(mean, sigma, (40, 40, 3)).clip(0, 255).astype(np.uint8))


def sheet_of_paper(rng, lines):
    """Lit from its middle, with so many lines of other words than any other sheet."""
    y, x = np.mgrid[-1:1:320j, -1:1:240j]
    light = 250 - rng.uniform(25, 35) * (x**2 + y**2) + rng.normal(0, 2, x.shape)
    image = Image.fromarray(light.clip(0, 255).astype(np.uint8))
    for line in range(lines):
        text = "".join(rng.choice(list("abcdefghijklmnopqrstuvwxyz    "), 34))
        ImageDraw.Draw(image).text((30, 40 + 30 * line), text, 20)
    return image


def test_a_copy_of_a_written_sheet_is_found_among_other_sheets(tmp_path):
    rng = np.random.default_rng(0)
    sheets = [sheet_of_paper(rng, 8) for _ in range(10)]
    dm = any_classes(folder_of(tmp_path, [*sheets, sheets[3].resize((180, 240))]))
    assert flagged(dm, "near_duplicate") == {"a/010.png"}


UNRELATED = {
    "blank paper": lambda n, rng: sheet_of_paper(rng, 0),
    "things on white": lambda n, rng: on_background(scene(n)),
    "tiny things on grey": lambda n, rng: on_background(scene(n), "grey", side=20),
    "flat colours": lambda n, rng: Image.new("RGB", (32, 32), (n, 100, 100)),
    "noise": lambda n, rng: random_pixels(rng, 128, 70),
    "a colour with grain": lambda n, rng: random_pixels(rng, (200, 60, 60), 8),
    "flat shapes": lambda n, rng: flat_shape(rng),
    "shapes on blotches": lambda n, rng: draw_shape("circle", rng),
}


@pytest.mark.parametrize("name", UNRELATED)
def test_different_pictures_of_one_style_are_not_near_duplicates(tmp_path, name):
    rng = np.random.default_rng(0)
    dm = any_classes(
        folder_of(tmp_path, [UNRELATED[name](n, rng) for n in range(60)]), val_split=0.1
    )
    assert not flagged(dm, "near_duplicate") and len(names_in(dm, "val")) == 6


def test_a_copy_is_found_among_other_things_on_the_same_background(tmp_path):
    images = [on_background(scene(n), side=90) for n in range(40)]
    dm = any_classes(
        folder_of(tmp_path, [*images, images[6].crop((8, 8, 152, 152)).resize((120, 120))])
    )
    assert flagged(dm, "near_duplicate") == {"a/040.png"}


def test_the_frames_of_a_slow_pan_do_not_chain_into_one_group(tmp_path):
    panorama = scene(0, width=1200)
    frames = {f"a/{n:03}.png": panorama.crop((6 * n, 0, 6 * n + 160, 120)) for n in range(150)}
    dm = any_classes(folder_of(tmp_path, frames), val_split=0.2)
    kept = 150 - len(flagged(dm, "near_duplicate"))
    assert 8 <= kept <= 30 and 20 <= len(names_in(dm, "val")) <= 40


def grainy_copies(image, count):
    rng = np.random.default_rng(0)
    return [changed(image, lambda v: v + rng.integers(-3, 4, v.shape)) for _ in range(count)]


def test_two_crowds_of_copies_of_one_picture_are_one_group(tmp_path):
    crowds = grainy_copies(scene(0), 30) + grainy_copies(EDITS["cropped"](scene(0)), 30)
    dm = any_classes(folder_of(tmp_path, [*crowds, *map(scene, range(1, 21))]), val_split=0.1)
    assert len(flagged(dm, "near_duplicate")) == 59
    assert len(names_in(dm, "val")) >= 4 and all(name[2:5] >= "060" for name in names_in(dm, "val"))


def test_a_set_that_is_all_one_picture_is_still_split_with_a_note(tmp_path):
    dm = any_classes(folder_of(tmp_path, grainy_copies(scene(0), 20)), val_split=0.2)
    assert len(names_in(dm, "val")) == 4 and "one group of near-duplicates" in str(dm.report)


@pytest.mark.parametrize("count", [0, 1, 400, search.MOST_COMPARED_IN_FULL + 3000])
def test_close_hashes_are_proposed_and_a_crowd_adds_only_a_few_pairs_each(
    count, monkeypatch, tmp_path
):
    rng = np.random.default_rng(count)
    vectors, quarter = rng.normal(size=(count, HASH_BYTES)), count // 4
    vectors[quarter : 2 * quarter] = vectors[:quarter] + rng.normal(0, 0.25, (quarter, HASH_BYTES))
    vectors[3 * quarter :] = 1
    hashes = HASH_NORM * vectors / np.linalg.norm(vectors, axis=1, keepdims=True)
    hashes, rows = hashes.astype(np.int8), np.arange(len(hashes), dtype=np.int32)
    monkeypatch.setattr(search, "_CHUNK", 1000)
    listed = search.likely_pairs(hashes, rows)
    monkeypatch.setattr(search, "_MOST_BYTES_IN_MEMORY", 0)
    assert np.array_equal(search.likely_pairs(hashes, rows, tmp_path), listed)
    pairs = set(map(tuple, listed.tolist()))
    products = hashes[listed].astype(int).prod(1).sum(1)
    assert len(pairs) == len(listed) and (np.diff(products) <= 0).all()
    assert sum((row, row + quarter) in pairs for row in range(quarter)) >= 0.99 * quarter
    assert len(pairs) <= search.NEIGHBOURS * count and all(one < other for one, other in pairs)
