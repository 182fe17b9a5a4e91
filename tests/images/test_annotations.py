"""What detection makes of odd layouts, faulty files and files that are meant to hurt."""

import json
import zipfile

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image, ImageOps

from datamodules import DataError
from datamodules.images.annotations import shapes
from tests.test_detection import COUNT, HEIGHT, NAMES, WIDTH, box_of, edit, make, picture, write

CORNERS = ["xmin", "ymin", "xmax", "ymax"]
DRAWN = {f"{n}.png": [box_of(n)] for n in range(COUNT)}


def boxes_of(dm, split=None):
    """The boxes of each image in use, by its file's name."""
    found = {}
    for row in dm.to_table().to_pylist():
        if row["split"] and split in (None, row["split"]):
            own = found.setdefault(row["image"].rpartition("/")[2], [])
            own += [] if row["xmin"] is None else [[round(row[key], 2) for key in CORNERS]]
    return found


def reasons_of(dm, issue):
    return [f"{one.item} {one.reason}" for one in dm.report if one.issue == issue]


def frame_of(folder):
    write(folder, "none")
    rows = [[str(folder / f"images/{n}.png"), *box_of(n), NAMES[n % 2]] for n in range(COUNT)]
    return pd.DataFrame(rows, columns=["image", *CORNERS, "label"])


def replace_in(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


@pytest.fixture
def coco(tmp_path):
    return write(tmp_path / "set", "coco")


@pytest.fixture
def yolo(tmp_path):
    return write(tmp_path / "set", "yolo")


@pytest.fixture
def voc(tmp_path):
    return write(tmp_path / "set", "voc")


# Tables.


def test_a_table_is_a_root(tmp_path):
    frame = frame_of(tmp_path)
    frame.loc[0, [*CORNERS, "label"]] = None
    frame.loc[COUNT] = [frame.image[1], 1, 2, 30, 40, "red"]
    expected = DRAWN | {"0.png": [], "1.png": [box_of(1), [1, 2, 30, 40]]}
    frame.to_csv(tmp_path / "table.csv", index=False)
    frame.to_parquet(tmp_path / "table.parquet")
    for root in (frame, tmp_path / "table.csv", tmp_path / "table.parquet"):
        assert boxes_of(make(root)) == expected
    assert boxes_of(make(tmp_path / "images", annotations=frame)) == expected


def test_a_table_with_the_keys_of_coco_is_still_a_table(tmp_path):
    frame = frame_of(tmp_path).rename(columns={"image": "image_id", "label": "category_id"})
    frame.to_json(tmp_path / "table.jsonl", orient="records", lines=True)
    assert boxes_of(make(tmp_path / "images", annotations=tmp_path / "table.jsonl")) == DRAWN


def test_the_table_given_back_yields_the_same(coco):
    def spoil(content):
        content["annotations"][0]["bbox"] = [1, 2]
        content["annotations"][1]["iscrowd"] = 1
        del content["annotations"][2]
        content["categories"].append({"id": 1, "name": "without boxes"})

    edit(coco, spoil)
    dm = make(coco)
    for table in (dm.to_table(), dm.to_table().to_pandas()):
        again = make(table, split_seed=5)
        assert again.classes == dm.classes == ["without boxes", "red", "green"]
        assert again.class_counts.tolist() == dm.class_counts.tolist()
        assert all(boxes_of(again, split) == boxes_of(dm, split) for split in ("train", "val"))
    assert "0.png" not in boxes_of(dm) and boxes_of(dm)["2.png"] == []


def test_a_table_of_boxes_gives_splits_groups_and_exclusions(tmp_path):
    frame = frame_of(tmp_path).assign(is_test=[0] * 10 + [1] * 2, patient_id=np.arange(COUNT) // 2)
    frame.to_csv(tmp_path / "boxes.csv", index=False)
    dm = make(tmp_path)
    assert set(boxes_of(dm, "test")) == {"10.png", "11.png"}
    held_out = {int(name[:-4]) for name in boxes_of(dm, "val")}
    assert held_out and held_out == {n ^ 1 for n in held_out}
    frame.assign(exclude=[1] + [0] * 11).to_csv(tmp_path / "boxes.csv", index=False)
    with pytest.raises(DataError, match=r"ignore=\['exclude'\]"):
        make(tmp_path).prepare_data()


@pytest.mark.parametrize("seed", range(3))
def test_unused_columns_never_change_a_box(tmp_path, seed):
    frame, rng = frame_of(tmp_path), np.random.default_rng(seed)
    for name in ("score", "note", "source"):
        frame[name] = rng.choice([["red", "blue"], [0.5, 2], ["1.png", "3 4"]][seed], COUNT)
    assert boxes_of(make(frame, val_split=0), "train") == DRAWN


def test_a_faulty_row_costs_only_its_image(tmp_path):
    frame = frame_of(tmp_path).astype(str)
    frame.loc[3, "xmin"], frame.loc[4, "ymax"], frame.loc[5, "label"] = "wide", "", ""
    dm = make(frame)
    assert set(DRAWN) - set(boxes_of(dm)) == {"3.png", "4.png", "5.png"}
    assert "row 4" in reasons_of(dm, "broken annotation")[0]


def test_a_faulty_record_costs_only_its_image(tmp_path):
    folder = write(tmp_path / "set", "jsonl")
    replace_in(folder / "images/metadata.jsonl", str([box_of(3)]), '["none"]')
    assert set(DRAWN) - set(boxes_of(make(folder, box_format="xyxy"))) == {"3.png"}


def test_a_hub_set_names_its_classes_and_may_lack_test_labels():
    import datasets as D

    objects = D.Sequence(
        {"bbox": D.Sequence(D.Value("float32")), "category": D.ClassLabel(names=NAMES)}
    )
    sized = [[*box[:2], box[2] - box[0], box[3] - box[1]] for box in map(box_of, range(COUNT))]
    rows = [{"bbox": [box], "category": [n % 2]} for n, box in enumerate(sized)]
    columns = {"image": list(map(picture, range(COUNT))), "things": rows}
    train = D.Dataset.from_dict(columns, D.Features({"image": D.Image(), "things": objects}))
    data = D.DatasetDict(train=train, test=D.Dataset.from_dict({"image": [picture(13)]}))
    with pytest.raises(DataError, match="annotations="):
        make(data).prepare_data()
    dm = make(data, annotations="things", box_format="xywh")
    assert dm.classes == NAMES and dm.report.counts == {"train": 9, "val": 3, "predict": 1}
    assert dm.to_table()["xmax"].to_pylist()[:COUNT] == [box_of(n)[2] for n in range(COUNT)]


def test_relative_coordinates_need_their_argument(tmp_path):
    frame = frame_of(tmp_path)
    frame[CORNERS] = frame[CORNERS] / ([WIDTH, HEIGHT] * 2)
    with pytest.raises(DataError, match="box_format='relative_xyxy'"):
        make(frame).prepare_data()
    assert boxes_of(make(frame, box_format="relative_xyxy")) == DRAWN


def test_a_run_that_loses_most_boxes_stops(tmp_path):
    frame = frame_of(tmp_path)
    frame.loc[3:, ["xmin", "xmax"]] += 500
    with pytest.raises(DataError, match="boxes would be left out.*box_format="):
        make(frame).prepare_data()


def test_a_column_of_angles_is_not_passed_over(tmp_path):
    frame = frame_of(tmp_path).assign(angle=30)
    with pytest.raises(DataError, match=r"ignore=\['angle'\]"):
        make(frame).prepare_data()
    assert boxes_of(make(frame, ignore=["angle"])) == DRAWN


# Finding and matching.


def test_lists_beside_yolo_labels_give_the_split(yolo):
    (yolo / "data.yaml").unlink()
    (yolo / "train.txt").write_text("".join(f"data/images/{n}.png\n" for n in range(8)))
    (yolo / "val.txt").write_text("".join(f"data/images/{n}.png\n" for n in range(8, COUNT)))
    assert set(boxes_of(make(yolo, val_split=None), "val")) == {f"{n}.png" for n in range(8, COUNT)}


@pytest.mark.parametrize("layout", ["yolo", "coco", "csv"])
def test_most_images_without_annotations_need_an_argument(tmp_path, layout):
    folder = write(tmp_path / "set", layout)
    for n in range(COUNT, 3 * COUNT):
        picture(n).save(folder / f"images/{n}.png")
    with pytest.raises(DataError, match="24 of 36 .*unannotated='drop'"):
        make(folder).prepare_data()
    assert boxes_of(make(folder, unannotated="drop")) == DRAWN
    bare = {f"{n}.png": [] for n in range(COUNT, 3 * COUNT)}
    assert boxes_of(make(folder, unannotated="background")) == DRAWN | bare


@pytest.mark.parametrize("places", ["train: images\n", ""])
def test_the_named_yaml_decides_between_two_sets(tmp_path, places):
    for name in ("one", "two"):
        (write(tmp_path / "both" / name, "yolo") / "data.yaml").write_text(f"{places}names: [a, b]")
    for n in range(COUNT):
        (tmp_path / f"both/two/labels/{n}.txt").write_text("7 0.5 0.5 0.1 0.1")
    with pytest.raises(DataError, match="annotations="):
        make(tmp_path / "both").prepare_data()
    dm = make(tmp_path / "both", annotations="one/data.yaml")
    assert boxes_of(dm) == DRAWN and not dm.report.dropped


@pytest.mark.parametrize("layout", ["yolo", "voc", "coco", "csv", "labelme"])
@pytest.mark.parametrize("is_apart", [False, True])
def test_splits_that_number_their_images_alike(tmp_path, layout, is_apart):
    for split in ("train", "val"):
        (write(tmp_path / "set" / split, layout) / "data.yaml").unlink(missing_ok=True)
    for n in range(COUNT):
        ImageOps.invert(picture(n)).save(tmp_path / f"set/val/images/{n}.png")
    root, val = tmp_path / "set", tmp_path / "set/val"
    dm = make(root / "train", val=val, val_split=None) if is_apart else make(root, val_split=None)
    assert boxes_of(dm, "train") == boxes_of(dm, "val") == DRAWN


def test_folders_of_any_name_find_their_images(voc):
    (voc / "images").rename(voc / "photos")
    (voc / "labels").rename(voc / "drawn")
    assert boxes_of(make(voc)) == DRAWN


def test_a_file_of_all_images_beside_those_of_the_splits_is_a_tie(coco):
    (coco / "train.json").write_text((coco / "boxes.json").read_text())
    with pytest.raises(DataError, match="boxes.json.*train.json.*annotations="):
        make(coco).prepare_data()
    assert boxes_of(make(coco, annotations={"train": "train.json"})) == DRAWN


def test_a_label_file_that_fits_two_images_is_an_error(yolo):
    picture(13).save(yolo / "images/3.jpg")
    with pytest.raises(DataError, match="3.txt.*3.jpg.*3.png.*Remove the others"):
        make(yolo).prepare_data()
    (yolo / "images/3.jpg").unlink()
    assert boxes_of(make(yolo)) == DRAWN


def test_shapes_and_keypoints_stay_with_their_objects_in_any_order(coco):
    def mix(content):
        first = content["annotations"]
        second = [{**own, "id": 50 + n, "bbox": [0, 0, 4 + n, 4]} for n, own in enumerate(first)]
        for n, own in enumerate(second):
            own.update(segmentation=[[0, 0, 4 + n, 0, 4 + n, 4, 0, 4]], keypoints=[n, 1, 2])
        first[5]["bbox"] = [1]
        content["annotations"] = second[::-1] + first

    edit(coco, mix)
    plain = {"crop": False, "flip": False, "image_size": (HEIGHT, WIDTH), "val_split": 0}
    dm = make(coco, instance_masks=True, keypoints=True, **plain)
    targets = [own for _, y in dm.train_dataloader() for own in y]
    assert len(targets) == COUNT - 1
    for own in targets:
        areas = (own["boxes"][:, 2:] - own["boxes"][:, :2]).prod(1)
        assert own["masks"].sum((1, 2)).tolist() == areas.round().tolist()
        assert own["keypoints"][0, 0, 0] == own["boxes"][0, 2] - 4


def test_annotations_outside_the_root(yolo):
    (yolo / "labels/classes.txt").write_text("red\ngreen")
    dm = make(yolo / "images", annotations=yolo / "labels")
    assert boxes_of(dm) == DRAWN and dm.classes == NAMES


def test_an_image_of_two_splits_is_held_out_with_those_boxes(coco):
    content = json.loads((coco / "boxes.json").read_text())
    (coco / "boxes.json").rename(coco / "train.json")
    content["images"], content["annotations"] = content["images"][:1], content["annotations"][:1]
    content["annotations"][0]["bbox"] = [1, 1, 9, 9]
    (coco / "val.json").write_text(json.dumps(content))
    dm = make(coco, val_split=None, clean=False)
    assert boxes_of(dm, "val") == {"0.png": [[1, 1, 10, 10]]}
    assert "0.png" not in boxes_of(dm, "train")


def test_other_layouts_are_pointed_to_the_table(tmp_path):
    folder = write(tmp_path / "set", "none")
    (folder / "cvat.xml").write_text('<annotations><image name="0.png"/></annotations>')
    for annotations in (None, "cvat.xml"):
        with pytest.raises(DataError, match="cvat.xml.*table of samples"):
            make(folder, annotations=annotations).prepare_data()


# The formats' own rules.


def test_one_voc_coordinate_of_zero_moves_no_other_box(voc):
    replace_in(voc / "labels/0.xml", "<xmin>1<", "<xmin>0<")
    dm = make(voc)
    assert boxes_of(dm) == DRAWN and "box_format='xyxy'" in str(dm.report)
    assert boxes_of(make(voc, box_format="xyxy"))["1.png"] == [[4, 5, *box_of(1)[2:]]]


def test_a_category_needs_a_name(coco):
    edit(coco, lambda content: content["categories"][1].update(name=" "))
    with pytest.raises(DataError, match="boxes.json, category 2 has an empty name"):
        make(coco).prepare_data()


def test_a_coco_image_may_lack_a_size_but_not_an_id(coco):
    edit(coco, lambda content: content["images"][1].update(height="", camera=2))
    dm = make(coco)
    assert boxes_of(dm) == DRAWN and "'camera'" in str(dm.report)
    edit(coco, lambda content: content["images"][1].pop("id"))
    with pytest.raises(DataError, match=r"boxes.json.*`id`.*images\[1\]"):
        make(coco).prepare_data()


def test_an_unused_key_of_a_coco_annotation_may_have_any_name(coco):
    edit(coco, lambda content: content["annotations"][0].update({"area_m²": 2}))
    dm = make(coco)
    assert boxes_of(dm) == DRAWN and "'area_m²'" in str(dm.report)


def test_a_turned_box_becomes_its_enclosing_box(coco, tmp_path):
    turned = {"bbox": [30, 20, 40, 10], "attributes": {"occluded": False, "rotation": 90.0}}
    edit(coco, lambda content: content["annotations"][2].update(turned))
    assert boxes_of(make(coco)) == DRAWN | {"2.png": [[45, 5, 55, 45]]}
    voc = write(tmp_path / "voc", "voc")
    corners = "<xmin>31</xmin><ymin>21</ymin><xmax>70</xmax><ymax>30</ymax>"
    turn = "<attributes><attribute><name>rotation</name><value>90</value></attribute></attributes>"
    text = f"<object><name>red</name><bndbox>{corners}</bndbox>{turn}</object>"
    (voc / "labels/2.xml").write_text(f"<annotation>{text}</annotation>")
    assert boxes_of(make(voc)) == DRAWN | {"2.png": [[45, 5, 55, 45]]}


def test_labelme_groups_are_one_object_and_ignore_is_no_class(tmp_path):
    folder = write(tmp_path / "set", "labelme")
    parts = [("red", 0, 0), ("red", 0, 20), ("red", 1, 40), ("__ignore__", None, 60)]
    drawn = [
        {"label": label, "group_id": group, "points": [[x, 0], [x + 9, 0], [x + 9, 9], [x, 9]]}
        for label, group, x in parts
    ]
    (folder / "images/0.json").write_text(json.dumps({"shapes": drawn}))
    plain = {"crop": False, "flip": False, "image_size": (HEIGHT, WIDTH), "val_split": 0}
    dm = make(folder, instance_masks=True, **plain)
    assert dm.classes == ["green", "red"]
    assert boxes_of(dm)["0.png"] == [[0, 0, 29, 9], [40, 0, 49, 9]]
    (own,) = (own for _, y in dm.train_dataloader() for own in y if own["image_id"] == 0)
    assert own["masks"].sum((1, 2)).tolist() == [162, 81]


@pytest.mark.parametrize("seed", range(5))
def test_run_lengths_decode_as_in_pycocotools_at_any_size(seed):
    rng = np.random.default_rng(seed)
    mask = np.asfortranarray(rng.random(rng.integers(3, 20, 2)) < 0.5).astype(np.uint8)
    encoded = shapes.pycocotools("mask").encode(mask)
    text = json.dumps({**encoded, "counts": encoded["counts"].decode()}).encode()
    assert np.array_equal(shapes.to_mask(text, *mask.shape), mask)
    larger = mask.repeat(2, 0).repeat(3, 1)
    assert np.array_equal(shapes.to_mask(text, *larger.shape), larger)


# Copies.


def test_copies_whose_boxes_nearly_agree_are_one_sample(tmp_path):
    frame = frame_of(tmp_path)
    for n, shift in ((0, 4), (1, 40)):
        picture(n).save(tmp_path / f"images/copy{n}.png")
        box = np.add(box_of(n), [shift, 0, shift, 0]).tolist()
        frame.loc[COUNT + n] = [str(tmp_path / f"images/copy{n}.png"), *box, NAMES[n]]
    dm = make(frame)
    assert set(boxes_of(dm)) == set(DRAWN) - {"1.png"}
    assert len(reasons_of(dm, "duplicate")) == 1 and len(reasons_of(dm, "conflict")) == 2


def test_a_fixed_camera_is_no_leak_but_a_mirrored_copy_is(tmp_path):
    noise = np.random.default_rng(0).integers(0, 256, (6, 8, 3), np.uint8)
    scene, rows = Image.fromarray(noise).resize((160, 120), Image.Resampling.BICUBIC), []
    for n in range(COUNT):
        photo, box = scene.copy(), [5 + 6 * n, 10 + 8 * n, 9 + 6 * n, 14 + 8 * n]
        photo.paste((255, 0, 0), box)
        photo.save(tmp_path / f"{n}.png")
        rows.append([str(tmp_path / f"{n}.png"), *box, "piece", "train" if n % 3 else "test"])
    frame = pd.DataFrame(rows, columns=["image", *CORNERS, "label", "split"])
    assert not reasons_of(make(frame, val_split=0), "leak")
    ImageOps.mirror(Image.open(tmp_path / "0.png")).save(tmp_path / "mirror.png")
    frame.loc[COUNT] = [str(tmp_path / "mirror.png"), 151, 10, 155, 14, "piece", "train"]
    (leak,) = reasons_of(make(frame.drop([3, 6, 9]), val_split=0), "leak")
    assert "mirror.png" in leak and "0.png" in leak


# Models and checkpoints.


@pytest.mark.parametrize("target_format", ["torchvision", "transformers"])
def test_to_coco_takes_the_batches_own_format_when_told(coco, target_format):
    dm = make(coco, target_format=target_format, normalize=None)

    def score(**told):
        results = []
        for batch in dm.val_dataloader():
            for own in batch["labels"] if isinstance(batch, dict) else batch[1]:
                labels = own.get("labels", own.get("class_labels"))
                results += dm.to_coco(own["image_id"], own["boxes"], labels, torch.ones(1), **told)
        return dm.mean_average_precision(results)["map"]

    with pytest.raises(DataError, match=f"target_format='{target_format}'"):
        score()
    assert score(target_format=target_format) == pytest.approx(1)


def test_a_label_of_torchvision_is_never_taken_for_the_next_class(coco):
    dm = make(coco, target_format="torchvision")
    found = 0, torch.tensor([[0.0, 19, 48, 48]]), torch.tensor([1]), torch.ones(1)
    with pytest.raises(DataError, match="target_format='torchvision'.*target_format='xyxy'"):
        dm.to_coco(*found)
    assert dm.to_coco(*found, target_format="torchvision")[0]["category_id"] == 3
    assert dm.to_coco(*found, target_format="xyxy")[0]["category_id"] == 7


def test_each_library_gets_its_statistics_unless_others_are_asked_for(coco):
    def mean(target_format, normalize=None):
        return make(coco, target_format=target_format, normalize=normalize).statistics["mean"]

    assert mean("torchvision") == [0, 0, 0] and mean("transformers") == [0.485, 0.456, 0.406]
    assert mean("transformers", "dataset") == mean("xyxy")
    with pytest.raises(DataError, match="twice. Pass normalize='unit'"):
        mean("torchvision", "dataset")
    assert mean("torchvision", "unit") == [0, 0, 0]
    trained = make(coco, target_format="transformers", normalize="dataset")
    trained.prepare_data()
    resumed = make(coco, target_format="transformers", normalize=None)
    resumed.load_state_dict(trained.state_dict())
    assert resumed.statistics["mean"] == mean("xyxy") != [0, 0, 0]


def test_a_new_class_is_refused_under_a_checkpoint(voc):
    trained = make(voc)
    trained.prepare_data()
    state = trained.state_dict()
    replace_in(voc / "labels/0.xml", "red", "blue")
    dm = make(voc)
    with pytest.raises(DataError, match="'blue'.*--init_from"):
        dm.load_state_dict(state)
        dm.prepare_data()


def test_one_image_is_predicted(coco):
    picture(13).save(coco.parent / "new.png")
    dm = make(coco, predict=coco.parent / "new.png")
    ((_, index),) = dm.predict_dataloader()
    found = torch.tensor([[0.0, 19, 48, 48]]), torch.tensor([1]), torch.ones(1)
    (result,) = dm.to_coco(index[0], *found, "predict")
    assert (result["file_name"], result["category_id"]) == ("new.png", 7)


# Files that would take gigabytes or minutes.

_ALIASES = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40))


@pytest.mark.parametrize(
    "text",
    [
        "names: [a, b]\nkpt_shape: [1000000000, 3]",
        "nc: 99999",
        f"{_ALIASES}names: *a40",
        f"{_ALIASES}names: [a, b]\ntrain: *a40",
        f"{_ALIASES}names: [a, b]\nnc: *a40",
        "names: " + "[" * 5000,
        "names: [a, b]\n" + "# filler\n" * 200_000,
    ],
    ids=range(7),
)
def test_a_hostile_yaml_is_refused_by_name(yolo, text):
    (yolo / "data.yaml").write_text(text)
    with pytest.raises(DataError, match="data.yaml") as error:
        make(yolo, keypoints=True).prepare_data()
    assert len(str(error.value)) < 500


def test_a_huge_class_number_costs_only_its_image(yolo):
    (yolo / "data.yaml").unlink()
    (yolo / "labels/3.txt").write_text("99999 0.5 0.5 0.2 0.2")
    dm = make(yolo)
    assert dm.classes == ["0", "1"] and "3.txt, line 1" in reasons_of(dm, "broken annotation")[0]


@pytest.mark.parametrize(
    "change",
    [
        {"segmentation": {"size": [32768, 32768], "counts": [2**30]}},
        {"segmentation": [[1, 1, 90, 50] * 200_000]},
        {"segmentation": [[-300, -300, 390, 390] * 40_000]},
        {"keypoints": [1] * 300_000},
    ],
    ids=["run lengths", "corners", "outline", "keypoints"],
)
def test_a_huge_object_costs_only_its_image(coco, change):
    edit(coco, lambda content: content["annotations"][3].update(change))
    dm = make(coco, instance_masks=True, keypoints=True)
    assert "boxes.json, annotation 3" in reasons_of(dm, "broken annotation")[0]
    assert sum(len(y) for _, y in dm.train_dataloader()) + dm.report.counts["val"] == COUNT - 1


def test_declared_sizes_do_not_decide_the_work(coco):
    def enlarge(content):
        content["images"][3] |= {"height": HEIGHT * 10_000, "width": WIDTH * 10_000}
        own = content["annotations"][3]
        own["bbox"] = [number * 10_000 for number in own["bbox"]]
        own["segmentation"] = [[number * 10_000 for number in own["segmentation"][0]]]

    edit(coco, enlarge)
    dm = make(coco, instance_masks=True, val_split=0, crop=False)
    assert boxes_of(dm) == DRAWN
    assert all(own["masks"].sum() > 1000 for _, y in dm.train_dataloader() for own in y)


def test_thousands_of_unknown_keys_are_named(coco):
    def add(content):
        content["annotations"] += [{**content["annotations"][0], f"key{n}": 1} for n in range(5000)]

    edit(coco, add)
    dm = make(coco)
    assert boxes_of(dm) == DRAWN and "'key0', 'key1'" in str(dm.report)


def test_a_huge_voc_file_and_one_with_entities_cost_only_their_images(voc, tmp_path):
    replace_in(voc / "labels/2.xml", "<annotation>", '<!DOCTYPE a [<!ENTITY b "c">]><annotation>')
    with zipfile.ZipFile(tmp_path / "set.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        for path in voc.glob("*/*"):
            padding = b" " * 2**25 * (path.name == "3.xml")
            archive.writestr(str(path.relative_to(voc)), path.read_bytes() + padding)
    second, third = reasons_of(make(tmp_path / "set.zip"), "broken annotation")
    assert "2.xml" in second and "DOCTYPE" in second and "3.xml" in third and "limit" in third
