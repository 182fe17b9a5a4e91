import numpy as np
import pytest
from PIL import Image

from datamodules import DataError
from tests.images.masks.scenes import (
    agreement,
    issues,
    plain,
    scene,
    with_palette,
    with_values,
    write,
)
from tests.images.photos import put

VOID = -100


def only_transparency(labels):
    return np.stack([np.zeros_like(labels)] * 3 + [with_values(0, 255, 255)(labels)], 2)


@pytest.mark.parametrize(
    "paint, classes, labels",
    [
        (with_values(0, 1, 2), ["0", "1", "2"], (0, 1, 2)),
        (with_values(2, 1, 3), ["1", "2", "3"], (1, 0, 2)),
        (with_values(0, 255, 255), ["background", "foreground"], (0, 1, 1)),
        (with_values(0, 128, 255), ["0", "128", "255"], (0, 1, 2)),
        (with_values(0, 1, 255), ["0", "1"], (0, 1, VOID)),
        (with_values((0, 0, 0), (1, 1, 1), (2, 2, 2)), ["0", "1", "2"], (0, 1, 2)),
        (
            with_values((0, 0, 0), (9, 0, 0), (0, 0, 9)),
            ["#000000", "#000009", "#090000"],
            (0, 2, 1),
        ),
        (with_palette, ["0", "1", "2"], (0, 1, 2)),
        (lambda labels: with_palette(with_values(0, 4, 255)(labels)), ["0", "4"], (0, 1, VOID)),
        (lambda labels: labels * np.uint16(1000), ["0", "1000", "2000"], (0, 1, 2)),
        (lambda labels: labels > 0, ["background", "foreground"], (0, 1, 1)),
        (only_transparency, ["background", "foreground"], (0, 1, 1)),
    ],
)
def test_values_are_read_by_what_they_mean(tmp_path, paint, classes, labels):
    data = plain(write(tmp_path, paint=paint))
    assert data.classes == classes and agreement(data, labels=labels) == 1
    assert ("Void" in data.summary()) == (VOID in labels)


def test_each_file_may_have_its_own_palette(tmp_path):
    write(tmp_path, paint=with_palette)
    reordered = with_palette(2 - scene(0)[1], ((0, 128, 0), (128, 0, 0), (0, 0, 0)))
    put(tmp_path / "masks/0.png", reordered)
    assert agreement(plain(tmp_path), labels=(0, 2, 1)) == 1


def test_a_class_of_one_pixel_in_one_mask_is_a_class(tmp_path):
    labels = scene(0)[1]
    labels[5, 5] = 7
    put(write(tmp_path) / "masks/0.png", Image.fromarray(labels))
    assert plain(tmp_path).class_counts[3] == 1


@pytest.mark.parametrize(
    "values, labels",
    [
        ((0, 255, 255), (0, 1, 1)),
        ((0, 128, 255), (0, 1, 2)),
        (((0, 0, 0), (0, 0, 200), (200, 0, 0)), (0, 1, 2)),
    ],
)
@pytest.mark.parametrize("suffix", ["jpg", "png"])
def test_jpeg_and_resizing_add_no_classes(tmp_path, values, labels, suffix):
    def smeared(mask):
        picture = Image.fromarray(with_values(*values)(mask))
        return picture.resize((131, 99)).resize(picture.size) if suffix == "png" else picture

    write(tmp_path, mask=f"masks/{{}}.{suffix}", paint=smeared, height=144, width=192)
    if suffix == "png":
        with pytest.raises(DataError, match=r"fill no region.*\.png.*mask_mode='lossy'"):
            plain(tmp_path).prepare_data()
    data = plain(tmp_path, mask_mode="lossy" if suffix == "png" else None)
    assert data.num_classes == max(labels) + 1 and agreement(data, labels=labels) > 0.94
    assert ("0.png", "stray values") in issues(data, "flagged")


def test_a_few_blended_values_are_not_taken_for_classes(tmp_path):
    def halved(labels):
        large = Image.fromarray(with_values(0, 255, 255)(labels)).resize((384, 288), 0)
        return Image.fromarray(np.roll(large, (1, 1), (0, 1))).reduce(2)

    write(tmp_path, paint=halved, height=144, width=192)
    assert len(np.unique(Image.open(tmp_path / "masks/0.png"))) == 5
    with pytest.raises(DataError, match=r"fill no region.*mask_mode='lossy'"):
        plain(tmp_path).prepare_data()
    data = plain(tmp_path, mask_mode="lossy")
    assert data.num_classes == 2 and agreement(data, labels=(0, 1, 1)) > 0.94


def test_objects_saved_as_1_and_as_255_are_a_tie(tmp_path):
    write(tmp_path, paint=with_values(0, 1, 1))
    write(tmp_path, seeds=range(2), paint=with_values(0, 255, 255))
    with pytest.raises(DataError, match="classes="):
        plain(tmp_path).prepare_data()
    data = plain(tmp_path, classes={0: "sky", 1: "thing", 255: "thing"})
    assert agreement(data, labels=(0, 1, 1)) == 1


def test_classes_names_merges_and_voids(tmp_path):
    write(tmp_path, paint=with_values(0, 128, 255))
    named = plain(tmp_path, classes=["sky", "oval", "box"])
    share = named.class_counts[1] / (4 * 48 * 64)
    assert f"oval (128): {share:.1%}" in named.summary()
    data = plain(tmp_path, classes={255: "box", "0": "sky", (128, 128, 128): None}, ignore_index=9)
    assert data.classes == ["box", "sky"] and agreement(data, labels=(1, 9, 0)) == 1
    for classes, message in ((["a", "b"], "2 names.*3 classes"), ({0: "a", 255: "b"}, "'128'")):
        with pytest.raises(DataError, match=message):
            plain(tmp_path, classes=classes).prepare_data()
    with pytest.raises(DataError, match="ignore_index=0"):
        plain(tmp_path, ignore_index=0).prepare_data()


def test_a_checkpoint_carries_the_mapping(tmp_path):
    write(tmp_path / "a", paint=with_values(0, 128, 255))
    state = plain(tmp_path / "a", classes=["sky", "oval", "box"]).state_dict()
    data = plain(write(tmp_path / "b", paint=with_values(0, 0, 255)))
    data.load_state_dict(state)
    assert data.classes == ["sky", "oval", "box"] and agreement(data, labels=(0, 0, 2)) == 1
    data = plain(write(tmp_path / "c", paint=with_values(0, 60, 255)))
    data.load_state_dict(state)
    with pytest.raises(DataError, match="'60'.*checkpoint.*--init_from"):
        data.prepare_data()


@pytest.mark.parametrize(
    "lanes", [(20, 70, 120, 170), ((255, 0, 0), (0, 255, 0), (0, 0, 255), (250, 5, 0))]
)
def test_thin_lanes_are_classes(tmp_path, lanes):
    def paint(labels):
        mask = np.zeros((*labels.shape, 3), np.uint8)
        for number, value in enumerate(lanes):
            mask[:, 10 * number + 5 : 10 * number + 7] = value
        return mask

    data = plain(write(tmp_path, paint=paint))
    assert list(data.class_counts[1:]) == [4 * 48 * 2] * 4 and not issues(data, "flagged")


def test_lanes_on_a_road_are_classes_though_their_values_lie_between(tmp_path):
    def paint(labels):
        mask = np.zeros_like(labels)
        mask[:, 10:50], mask[:, 20:22], mask[:, 40:42] = 255, 100, 150
        return mask

    assert plain(write(tmp_path, paint=paint)).classes == ["0", "100", "150", "255"]


def test_a_scratch_in_a_few_masks_is_a_class(tmp_path):
    write(tmp_path, seeds=range(40), paint=with_values(0, 255, 255))
    for number in range(3):
        mask = with_values(0, 255, 255)(scene(number)[1])
        mask[47, :3] = 250
        put(tmp_path / f"masks/{number}.png", Image.fromarray(mask))
    data = plain(tmp_path)
    assert data.classes == ["0", "250", "255"] and data.class_counts[1] == 9


@pytest.mark.parametrize("seed", range(3))
def test_lossless_masks_keep_every_value(tmp_path, seed):
    rng = np.random.default_rng(seed)
    masks = rng.choice(rng.choice(255, 30), (3, 48, 64)).astype(np.uint8)
    remaining = iter(masks)
    data = plain(
        write(tmp_path, seeds=range(3), paint=lambda _: next(remaining)), mask_mode="exact"
    )
    values = np.array(list(data.mask_values))
    assert np.array_equal(values[next(iter(data.train_dataloader()))[1]], masks)


def test_cut_outs_are_read_by_their_alpha_channel_on_request(tmp_path):
    def cut_out(labels):
        photo = np.random.default_rng(0).integers(0, 256, (*labels.shape, 3), np.uint8)
        return np.dstack([photo, with_values(0, 255, 200)(labels)])

    with pytest.raises(DataError, match=r"\.png.*mask_mode='alpha'"):
        plain(write(tmp_path, paint=cut_out)).prepare_data()
    data = plain(tmp_path, mask_mode="alpha")
    assert data.classes == ["background", "foreground"] and agreement(data, labels=(0, 1, 1)) == 1


def test_masks_that_number_their_instances_are_pointed_out(tmp_path):
    counts = iter([2, 5, 3, 6])

    def instances(labels):
        mask = np.zeros_like(labels)
        for number in range(next(counts)):
            mask[10:20, 10 * number : 10 * number + 8] = number + 1
        return mask

    summary = plain(write(tmp_path, paint=instances)).summary()
    assert "instances" in summary and "dict.fromkeys(range(1, 7), 'object')" in summary
    data = plain(tmp_path, classes={0: "background", **dict.fromkeys(range(1, 7), "object")})
    assert data.classes == ["background", "object"] and "instances" not in data.summary()


def write_colours(root, count, side):
    """One mask of `count` colours, in squares of `side` pixels."""
    numbers = np.arange(count).reshape(-1, 100).repeat(side, 0).repeat(side, 1) + 1
    mask = np.dstack([numbers >> 8, numbers & 255, 0 * numbers]).astype(np.uint8)
    height, width = numbers.shape
    return write(root, seeds=[0], paint=lambda _: mask, height=height, width=width)


def test_thousands_of_colours_are_classes_or_an_error_that_names_the_file(tmp_path):
    assert len(plain(write_colours(tmp_path / "a", 9000, 5)).class_counts) == 9000
    for name, count, side in (("b", 9000, 1), ("c", 9000, 3), ("d", 10_100, 5)):
        with pytest.raises(DataError, match=f"{name}/masks/0.png"):
            plain(write_colours(tmp_path / name, count, side)).prepare_data()


def test_a_checkpoint_refuses_an_export_that_gives_its_values_to_other_classes(tmp_path):
    put(write(tmp_path) / "class_names.txt", "sky\noval\nbox")
    state = plain(tmp_path).state_dict()
    put(tmp_path / "class_names.txt", "sky\nbox\noval")
    data = plain(tmp_path)
    data.load_state_dict(state)
    with pytest.raises(DataError, match="value 1 'box'.*--init_from"):
        data.prepare_data()
