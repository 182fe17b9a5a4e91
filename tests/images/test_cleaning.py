import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from datamodules import DataError
from tests.images.photos import any_classes, encoded, names_in, picture, put, reported, write

SOUND = [f"{label}/{number}.png" for label in "ab" for number in range(4)]


def test_unreadable_files_are_named_with_their_reason_and_keep_their_class(tmp_path):
    write(tmp_path, *SOUND)
    jpeg = encoded(picture(0, 200, 200), "JPEG")
    put(tmp_path / "a/cut.jpg", jpeg[: len(jpeg) * 6 // 10])
    put(tmp_path / "c/empty.jpg", b"")
    dm = any_classes(tmp_path, clean=False)
    assert (names_in(dm), dm.classes) == (SOUND, ["a", "b", "c"])
    cut, empty = dm.report.dropped
    assert "truncated" in cut.reason
    assert "empty" in empty.reason


def test_identical_pixels_are_one_image_in_any_format(tmp_path):
    write(tmp_path, *SOUND)
    grey = picture(0).convert("L")
    for name, image in {
        "x.bmp": picture("a/0.png"),
        "y.png": grey,
        "z.tif": grey.convert("RGB"),
    }.items():
        put(tmp_path / "a" / name, image)
    assert reported(any_classes(tmp_path)) == {"a/x.bmp": "duplicate", "a/z.tif": "duplicate"}


@pytest.mark.parametrize("later", [False, True])
def test_large_jpegs_are_compared_at_their_full_size(tmp_path, later):
    write(tmp_path, *SOUND)
    # A fine chequer vanishes from the reduced decode, but it makes another image.
    fine = Image.fromarray((np.indices((128, 128)).sum(0) % 2 * 8 + 124).astype(np.uint8))
    put(tmp_path / "a/flat.jpg", encoded(Image.new("L", (128, 128), 128), "JPEG", quality=100))
    photo = put(tmp_path / "a/photo.jpg", encoded(picture(0, 128, 128), "JPEG"))
    if later:
        any_classes(tmp_path).prepare_data()
    put(tmp_path / "a/fine.jpg", encoded(fine, "JPEG", quality=100))
    put(tmp_path / "a/photo_exported.png", Image.open(photo))
    put(tmp_path / "a/photo_tagged.jpg", photo.read_bytes() + b"a trailing tag")
    assert set(reported(any_classes(tmp_path))) == {"a/photo_exported.png", "a/photo_tagged.jpg"}


@settings(max_examples=25)
@given(
    st.lists(
        st.tuples(
            st.sampled_from(["train", "train", "val", "test"]),
            st.sampled_from("ab"),
            st.integers(0, 3),
        ),
        max_size=8,
    )
)
def test_cleaning_keeps_what_the_rules_say(tmp_path_factory, extras):
    root = write(tmp_path_factory.mktemp("set"), *(f"train/{name}" for name in SOUND))
    files = {f"{split}/{label}/x{n}.png": seed for n, (split, label, seed) in enumerate(extras)}
    for name, seed in files.items():
        put(root / name, picture(seed))
    expected = {}
    for name in sorted(name for name in files if name.startswith("train")):
        copies = sorted(other for other in files if files[other] == files[name])
        if not all(other.startswith("train") for other in copies):
            expected[name] = "leak"
        elif len({other.split("/")[1] for other in copies}) > 1:
            expected[name] = "conflict"
        elif name != copies[0]:
            expected[name] = "duplicate"
    dm = any_classes(root)
    assert reported(dm) == expected
    assert sum(dm.report.counts.values()) == len(SOUND) + len(files) - len(expected)


def test_losing_over_half_is_an_error_with_a_remedy(tmp_path):
    for number in range(5):
        put(tmp_path / f"a/{number}.png", picture(0))
    with pytest.raises(DataError, match=r"4 of 5 .* duplicate.*clean=False"):
        any_classes(tmp_path).prepare_data()


def test_kept_copies_stay_on_one_side_and_every_file_gets_a_prediction(tmp_path):
    for number in range(40):
        put(
            tmp_path / f"a/{number // 2}_{number % 2}.{('png', 'bmp')[number % 2]}",
            picture(number // 2),
        )
    dm = any_classes(tmp_path, clean=False, val_split=0.3)
    train, val = (
        {name.split("_")[0] for name in names_in(dm, split)} for split in ("train", "val")
    )
    assert (len(val), train & val) == (6, set())
    assert len(names_in(any_classes(tmp_path), "predict")) == 40


def test_the_split_survives_renaming_and_another_image_size(tmp_path):
    for number in range(30):
        put(tmp_path / f"old/a/{number}.jpg", picture(number, 64, 64))
        put(tmp_path / f"new/a/{number}.jpeg", picture(number, 64, 64))
    old, new = (
        any_classes(tmp_path / "old", val_split=0.3),
        any_classes(tmp_path / "new", val_split=0.3, image_size=64),
    )
    assert names_in(old, "val") == [name.replace("jpeg", "jpg") for name in names_in(new, "val")]


@pytest.mark.parametrize("group_by", ["Patient", r"^(p\d+)_", r"ward/p\d+"])
def test_a_group_stays_on_one_side_of_every_fold(tmp_path, group_by):
    rows = [(f"ward/p{n // 4}_{n}.png", n % 2, n // 4) for n in range(48)]
    write(tmp_path, *(row[0] for row in rows))
    put(
        tmp_path / "a.csv",
        "file,sick,patient\n" + "".join("{},{},{}\n".format(*row) for row in rows),
    )
    named = {"label_column": "sick"} if group_by != "Patient" else {}
    for fold in range(3):
        dm = any_classes(tmp_path, "a.csv", group_by=group_by, fold=fold, num_folds=3, **named)
        train, val = ({name.split("_")[0] for name in names_in(dm, s)} for s in ("train", "val"))
        assert (len(val), train & val) == (4, set())


def test_groups_that_are_missing_or_cross_the_users_split_are_flagged(tmp_path):
    write(tmp_path, "train/p1_a.png", "train/p2_a.png", "train/other.png", "val/p1_b.png")
    flagged = reported(any_classes(tmp_path, group_by=r"p\d"), "flagged")
    assert flagged == {"train/p1_a.png": "shared group", "train/other.png": "no group"}
    assert "train/p1_a.png" not in names_in(
        any_classes(tmp_path, group_by=r"p\d", drop=["shared group"])
    )
    for pattern in ("patient", "("):
        with pytest.raises(DataError, match=r"group_by=.* column"):
            any_classes(tmp_path, group_by=pattern).prepare_data()


def test_exclude_takes_full_and_relative_paths(tmp_path):
    dm = any_classes(write(tmp_path, *SOUND), exclude=["a/0.png", tmp_path / "a/1.png"])
    assert names_in(dm) == names_in(dm, "predict") == SOUND[2:]
    assert len(dm.report.dropped) == 2


def test_the_flowers_own_duplicates_are_found(real_data, tmp_path):
    dm = any_classes(real_data / "flowers", storage="none", cache_dir=tmp_path)
    assert reported(dm) == {
        "roses/15922772266_1167a06620.jpg": "conflict",
        "tulips/15922772266_1167a06620.jpg": "conflict",
        "sunflowers/15066430311_fb57fa92b0_m.jpg": "duplicate",
        "sunflowers/15072973261_73e2912ef2_n.jpg": "duplicate",
    }
    assert reported(dm, "skipped") == {"LICENSE.txt": "non-image"}
