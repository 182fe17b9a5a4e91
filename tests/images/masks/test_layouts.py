import json

import numpy as np
import pytest
from pycocotools import mask as coco_masks

from datamodules import DataError
from tests.images.masks.scenes import agreement, issues, plain, scene, with_palette, write
from tests.images.photos import put


@pytest.mark.parametrize(
    "image, mask",
    [
        ("images/{}.png", "masks/{}.png"),
        ("{}.png", "{}_mask.png"),
        ("img/image{}.png", "gt/mask{}.png"),
        ("segmentation/imgs/a{}.bmp", "segmentation/labels/a{}_L.png"),
        ("case{}/images/x.png", "case{}/masks/x.png"),
        ("{}_sat.png", "{}_mask.png"),
        ("photos/{}.bmp", "annotations/trimaps/{}.bmp.png"),
        ("leftImg8bit/bonn/b_{}_leftImg8bit.png", "gtFine/bonn/b_{}_gtFine_labelIds.png"),
    ],
)
def test_each_image_gets_its_own_mask(tmp_path, image, mask):
    data = plain(write(tmp_path, image, mask))
    assert data.report.counts == {"train": 4} and agreement(data) == 1
    assert "Masks" in data.summary()


@pytest.mark.parametrize(
    "image, mask",
    [
        ("SPLIT/images/{}.png", "SPLIT/masks/{}.png"),
        ("images/SPLIT/{}.png", "annotations/SPLIT/{}.png"),
        ("SPLIT/{}.png", "SPLITannot/{}.png"),
        ("set/SPLIT_images/{}.png", "set/SPLIT_masks/{}.png"),
        ("SPLIT/{}_jpg.rf.a1.png", "SPLIT/{}_jpg.rf.a1_mask.png"),
    ],
)
def test_splits_that_number_their_files_alike_keep_their_own_masks(tmp_path, image, mask):
    write(tmp_path, image.replace("SPLIT", "train"), mask.replace("SPLIT", "train"))
    write(tmp_path, image.replace("SPLIT", "val"), mask.replace("SPLIT", "val"), [7, 8])
    write(tmp_path, image.replace("SPLIT", "test"), None, [9])
    data = plain(tmp_path)
    assert data.report.counts == {"train": 4, "val": 2, "predict": 1}
    assert agreement(data) == agreement(data, "val") == 1


def test_masks_and_validation_data_may_lie_elsewhere(tmp_path):
    write(tmp_path, "a/{}.png", "b/{}.png")
    assert agreement(plain(tmp_path / "a", tmp_path / "b")) == agreement(plain(tmp_path, "b")) == 1
    data = plain(write(tmp_path / "one"), val=write(tmp_path / "two", seeds=[7, 8]))
    assert data.report.counts == {"train": 4, "val": 2} and agreement(data, "val") == 1


def test_two_kinds_of_masks_are_a_tie_that_masks_settles(tmp_path):
    write(tmp_path, mask="masks/{}_gtFine_color.png", paint=np.zeros_like)
    write(tmp_path, mask="masks/{}_gtFine_labelIds.png")
    with pytest.raises(DataError, match="color.*labelIds.*masks="):
        plain(tmp_path).prepare_data()
    assert agreement(plain(tmp_path, "_labelIds")) == 1


def test_naming_the_masks_leaves_out_other_pictures_of_the_same_names(tmp_path):
    write(write(tmp_path), mask="masks_old/{}.png", paint=np.zeros_like)
    with pytest.raises(DataError, match="masks_old.*masks="):
        plain(tmp_path).prepare_data()
    (tmp_path / "images/3.png").unlink()  # Its old mask must not take its place.
    data = plain(tmp_path, "masks")
    assert data.report.counts == {"train": 3} and agreement(data) == 1
    assert ("0.png", "unused") in issues(data, "skipped")


def test_pascal_voc_follows_its_lists_and_names(tmp_path):
    root = tmp_path / "VOC2012"
    write(root, "JPEGImages/{}.png", "SegmentationObject/{}.png", range(9), np.ones_like)
    write(root, "JPEGImages/{}.png", "SegmentationClass/{}.png", range(3), with_palette)
    put(root / "ImageSets/Segmentation/train.txt", "0\n1\n")
    put(root / "ImageSets/Segmentation/val.txt", "\ufeff2\r\n")
    data = plain(root)
    assert data.report.counts == {"train": 2, "val": 1} and agreement(data) == 1
    assert data.classes[:3] == ["background", "aeroplane", "bicycle"] and data.num_classes == 21


@pytest.mark.parametrize(
    "name, text",
    [
        ("_classes.csv", "Pixel Value, Class\n0, sky\n1, oval\n2, box\n"),
        ("class_dict.csv", "name,r,g,b\nsky,0,0,0\noval,128,0,0\nbox,0,128,0\n"),
        ("labelmap.txt", "# label:color_rgb\nsky:0,0,0::\noval:128,0,0::\nbox:0,128,0::\n"),
        ("class_names.txt", "sky\noval\nbox"),
        ("id2label.json", '{"0": "sky", "1": "oval", "2": "box"}'),
    ],
)
def test_an_exports_list_names_the_classes(tmp_path, name, text):
    put(write(tmp_path, paint=with_palette) / name, text)
    data = plain(tmp_path)
    assert data.classes == ["sky", "oval", "box"] and agreement(data) == 1
    assert agreement(plain(tmp_path, classes=["box"]), labels=(0, 0, 1)) == 1


def coco(root):
    write(root, mask=None, seeds=range(5))
    objects = []
    for number in range(4):
        labels = scene(number)[1]
        oval = coco_masks.encode(np.asfortranarray(labels == 1))
        rows, columns = np.nonzero(labels == 2)
        left, top, right, bottom = map(int, (columns.min(), rows.min(), columns.max(), rows.max()))
        box = [[left, top, right + 1, top, right + 1, bottom + 1, left, bottom + 1]]
        for category, shape in ((3, {**oval, "counts": oval["counts"].decode()}), (9, box)):
            ids = {"id": len(objects), "image_id": number, "category_id": category}
            objects.append({**ids, "segmentation": shape, "bbox": [0, 0, 9, 9]})
    return {
        "images": [{"id": n, "file_name": f"{n}.png", "height": 48, "width": 64} for n in range(5)],
        "categories": [{"id": 3, "name": "oval"}, {"id": 9, "name": "box"}],
        "annotations": objects,
    }


def test_coco_shapes_are_drawn_and_a_broken_one_costs_its_image(tmp_path):
    content = coco(tmp_path)
    content["annotations"][3]["segmentation"] = [[1, 2, 3]]
    put(tmp_path / "instances.json", json.dumps(content))
    data = plain(tmp_path)
    assert data.classes == ["background", "oval", "box"]
    reason = issues(data, "dropped")["1.png", "broken mask"]
    assert "instances.json" in reason and " 3" in reason
    assert not data.original_mask(3, "train").any()  # It has no object.
    assert agreement(plain(tmp_path, exclude=[str(tmp_path / "images/4.png")])) == 1
    merged = plain(tmp_path, classes={"oval": "thing", "box": "thing"})
    assert merged.classes == ["background", "thing"]


def test_pictures_beside_coco_shapes_are_a_tie(tmp_path):
    put(tmp_path / "instances.json", json.dumps(coco(tmp_path)))
    write(tmp_path)
    with pytest.raises(DataError, match="several forms.*masks="):
        plain(tmp_path).prepare_data()
    assert plain(tmp_path, "instances.json").classes == ["background", "oval", "box"]
    assert plain(tmp_path / "instances.json").classes == ["background", "oval", "box"]
    assert plain(tmp_path, "masks").classes == ["0", "1", "2"]


def test_yolo_polygons_are_drawn_and_boxes_are_refused(tmp_path):
    write(tmp_path, mask=None, seeds=[0])
    put(tmp_path / "data.yaml", "names: [left]")
    put(tmp_path / "labels/0.txt", "0 0 0 0.5 0 0.5 1 0 1\n")
    mask = plain(tmp_path).original_mask(0, "train")
    assert (mask[:, :32] == 1).all() and not mask[:, 32:].any()
    put(tmp_path / "labels/0.txt", "0 0.5 0.5 0.2 0.2\n")
    with pytest.raises(DataError, match="DetectionDataModule"):
        plain(tmp_path).prepare_data()


def test_labelme_ignores_what_it_is_told_to(tmp_path):
    write(tmp_path, "{}.png", None, [0])
    shapes = [
        {"label": label, "shape_type": "rectangle", "points": [[left, 0], [left + 20, 48]]}
        for label, left in (("cat", 0), ("__ignore__", 40))
    ]
    content = {"shapes": shapes, "imagePath": "0.png", "imageHeight": 48, "imageWidth": 64}
    put(tmp_path / "0.json", json.dumps(content))
    data = plain(tmp_path)
    assert data.classes == ["background", "cat"]
    assert data.original_mask(0, "train")[9, [9, 30, 50]].tolist() == [1, 0, -100]


def test_run_lengths_that_declare_a_huge_size_cost_only_their_image(tmp_path):
    content = coco(tmp_path)
    content["images"][0] |= {"height": 32768, "width": 32768}
    content["annotations"][0]["segmentation"] = {"size": [32768] * 2, "counts": [5, 2**30 - 5]}
    put(tmp_path / "instances.json", json.dumps(content))
    ((name, _), reason), *others = issues(plain(tmp_path), "dropped").items()
    assert name == "0.png" and "instances.json" in reason and not others


def test_a_folder_without_masks_is_refused(tmp_path):
    with pytest.raises(DataError, match="No masks.*masks=.*table of samples"):
        plain(write(tmp_path, mask=None)).prepare_data()


def test_photos_of_masks_are_no_masks(tmp_path):
    write(tmp_path, "face_mask_{}.png", None, [0])
    write(tmp_path, "street{}.png", None, [1])
    put(tmp_path / "a.csv", "image,rle\nface_mask_0.png,1 480\nstreet0.png,49 480")
    assert plain(tmp_path).report.counts == {"train": 2}


@pytest.mark.parametrize(
    "image, mask, lists, line",
    [
        ("images/{}.png", "masks/{}.png", ("train.txt", "val.txt"), "images/{0}.png"),
        ("images/{}.png", "masks/{}.png", ("splits/train.txt", "splits/val.txt"), "{0}"),
        (
            *("images/a{}.png", "labels/a{}_gt.png", ("train_list.txt", "val_list.txt")),
            "images/a{0}.png labels/a{0}_gt.png",
        ),
        (
            *("images/cat_{}.png", "annotations/trimaps/cat_{}.png"),
            *(("annotations/trainval.txt", "annotations/test.txt"), "cat_{0} 1 1 2"),
        ),
    ],
)
def test_lists_give_the_split(tmp_path, image, mask, lists, line):
    write(tmp_path, image, mask, range(6))
    for name, numbers in zip(lists, ([0, 2, 3, 5], [1, 4]), strict=True):
        put(tmp_path / name, "\n".join(map(line.format, numbers)))
    data, split = plain(tmp_path), "test" if "test" in lists[1] else "val"
    assert data.report.counts == {"train": 4, split: 2} and agreement(data, split) == 1
    assert data.items([0, 1], split) == [str(tmp_path / image.format(n)) for n in (1, 4)]


@pytest.mark.parametrize(
    "pairs, message",
    [
        pytest.param(
            [
                ("training/images/2{}_training.png", "training/mask/2{}_training_mask.png"),
                ("training/images/2{}_training.png", "training/1st_manual/2{}_manual1.png"),
            ],
            "4 of 8 train images have no mask.*1st_manual",
            id="DRIVE",
        ),
        pytest.param(
            [("benign/x{}.png", "benign/x{}_mask.png"), ("benign/x0.png", "benign/x0_mask_1.png")],
            "several masks.*x0_mask_1.png",
            id="BUSI",
        ),
        pytest.param(
            [("train/good/{}.png", None), ("test/cut/{}.png", "ground_truth/cut/{}_mask.png")],
            "4 of 4 train images have no mask",
            id="MVTec",
        ),
        pytest.param(
            [("n{0}/images/n{0}.png", f"n{{0}}/masks/{part}{{0}}.png") for part in "ab"],
            "no mask is named like an image",
            id="a folder of masks for each image",
        ),
    ],
)
def test_other_layouts_are_refused_and_sent_to_a_table(tmp_path, pairs, message):
    for image, mask in pairs:
        write(tmp_path, image, mask)
    with pytest.raises(DataError, match=f"{message}.*table of samples"):
        plain(tmp_path).prepare_data()


def test_unannotated_says_what_many_images_without_a_mask_are(tmp_path):
    write(write(tmp_path, mask=None, seeds=range(5)), seeds=range(2))
    with pytest.raises(DataError, match="3 of 5.*unannotated='drop'"):
        plain(tmp_path).prepare_data()
    assert plain(tmp_path, unannotated="drop").report.counts == {"train": 2}
    data = plain(tmp_path, unannotated="background")
    assert [bool(data.original_mask(n, "train").any()) for n in range(5)] == [1, 1, 0, 0, 0]


def test_masks_that_leave_nothing_to_learn_are_refused(tmp_path):
    with pytest.raises(DataError, match="one class.*classes="):
        plain(write(tmp_path, paint=np.zeros_like)).prepare_data()
    assert plain(tmp_path, classes=["ground", "mine"]).report.counts == {"train": 4}


def test_real_sets(real_data):
    cells = plain(real_data / "vision/wbc")
    assert cells.classes == ["0", "128", "255"] and "255 is a class" in cells.summary()
    assert not {issue.issue for issue in cells.report} & {"stray values", "mask size", "no mask"}
    photos = plain(real_data / "vision/coco")
    assert photos.classes[:2] == ["background", "person"]
    assert sum(photos.report.counts.values()) == 33


def test_naming_the_ending_does_not_hide_further_masks_of_an_image(tmp_path):
    write(write(tmp_path, "x{}.png", "x{}_mask.png"), "x0.png", "x0_mask_1.png", [0])
    with pytest.raises(DataError, match="several masks.*merge"):
        plain(tmp_path, "_mask").prepare_data()
