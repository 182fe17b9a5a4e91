import json

import numpy as np
import pytest
import torch
from PIL import Image

import augment as A
from datamodules import DataError, DetectionDataModule

COUNT, HEIGHT, WIDTH = 12, 60, 100
NAMES = ["red", "green"]


def box_of(n):
    return [3 * n, 2 + 2 * n, 3 * n + 66 - n, 36 + 2 * n]


def picture(n):
    """A red or green rectangle on blue noise."""
    pixels = np.zeros((HEIGHT, WIDTH, 3), np.uint8)
    pixels[..., 2] = np.random.default_rng(n).integers(0, 256, (HEIGHT, WIDTH))
    left, top, right, bottom = box_of(n)
    pixels[top:bottom, left:right, n % 2] = 255
    return Image.fromarray(pixels)


def write(folder, layout):
    (folder / "images").mkdir(parents=True)
    (folder / "labels").mkdir()
    images, objects, lines = [], [], ["filename,class,xmin,ymin,xmax,ymax"]
    for n in range(COUNT):
        picture(n).save(folder / "images" / f"{n}.png")
        left, top, right, bottom = box_of(n)
        width, height, name = right - left, bottom - top, NAMES[n % 2]
        images.append({"id": n + 100, "file_name": f"{n}.png", "height": HEIGHT, "width": WIDTH})
        own = {"id": n, "image_id": n + 100, "category_id": 3 + n % 2 * 4}
        own["segmentation"] = [[left, top, right, top, right, bottom, left, bottom]]
        own["keypoints"] = [left + 5, top + 5, 2, right - 5, top + 5, 2]
        objects.append({**own, "bbox": [left, top, width, height]})
        lines.append(f"{n}.png,{name},{left},{top},{right},{bottom}")
        if layout == "yolo":
            numbers = np.array([left + width / 2, top + height / 2, width, height])
            cells = " ".join(map(str, numbers / (WIDTH, HEIGHT, WIDTH, HEIGHT)))
            (folder / "labels" / f"{n}.txt").write_text(f"{n % 2} {cells}\r\n")
            (folder / "data.yaml").write_text("train: ../images\nnames: [red, green]")
        if layout == "voc":
            corners = {"xmin": left + 1, "ymin": top + 1, "xmax": right, "ymax": bottom}
            tags = "".join(f"<{tag}>{value}</{tag}>" for tag, value in corners.items())
            text = f"<annotation><object><name>{name}</name><bndbox>{tags}</bndbox></object>"
            (folder / "labels" / f"{n}.xml").write_text(f"{text}</annotation>")
    sides = {"keypoints": ["left_top", "right_top"]}
    categories = [{"id": 3, "name": "red", **sides}, {"id": 7, "name": "green", **sides}]
    if layout == "coco":
        content = {"images": images, "annotations": objects, "categories": categories}
        (folder / "boxes.json").write_text(json.dumps(content))
    if layout == "csv":
        (folder / "boxes.csv").write_text("\n".join(lines))
    write_other(folder, layout)
    return folder


def write_other(folder, layout):
    texts = {}
    for n in range(COUNT):
        left, top, right, bottom = box = box_of(n)
        file, name, corners = f"{n}.png", NAMES[n % 2], ",".join(map(str, box))
        centred = {"x": (left + right) / 2, "y": (top + bottom) / 2}
        centred |= {"width": right - left, "height": bottom - top}
        shape = {"label": name, "points": [box[2:], box[:2]], "shape_type": "rectangle"}
        texts[n] = {
            "headerless": f"{file},{corners},{name}",
            "keras": f"{file} {corners},{n % 2}",
            "jsonl": {"file_name": file, "objects": {"bbox": [box], "category": [name]}},
            "createml": {"image": file, "annotations": [{"label": name, "coordinates": centred}]},
            "labelme": {"shapes": [shape], "imageHeight": HEIGHT, "imageWidth": WIDTH},
        }.get(layout)
    files = {
        "headerless": lambda: {"boxes.csv": "\n".join(texts.values())},
        "keras": lambda: {"all.txt": "\n".join(texts.values()), "_classes.txt": "red\ngreen"},
        "jsonl": lambda: {"metadata.jsonl": "\n".join(map(json.dumps, texts.values()))},
        "createml": lambda: {"boxes.json": json.dumps(list(texts.values()))},
        "labelme": lambda: {f"{n}.json": json.dumps(text) for n, text in texts.items()},
    }.get(layout, dict)()
    for name, text in files.items():
        (folder / "images" / name).write_text(text)


def make(root, **options):
    usual = {"image_size": 96, "batch_size": 4, "val_split": 0.25, "num_workers": 0, "seed": 0}
    return DetectionDataModule(root, **{**usual, "normalize": "raw", **options})


def edit(folder, change):
    content = json.loads((folder / "boxes.json").read_text())
    change(content)
    (folder / "boxes.json").write_text(json.dumps(content))


def assert_on_shapes(dm, loader):
    seen = 0
    for x, targets in loader:
        for image, own in zip(x, targets, strict=True):
            assert (own["boxes"].dtype, own["labels"].dtype) == (torch.float32, torch.int64)
            covered = torch.zeros(2, *image.shape[1:], dtype=torch.bool)
            for at, box in enumerate(own["boxes"].round().long().tolist()):
                left, top, right, bottom = box
                channel, seen = NAMES.index(dm.classes[own["labels"][at]]), seen + 1
                assert (image[channel, top + 1 : bottom - 1, left + 1 : right - 1] > 127).all()
                covered[channel, max(top - 1, 0) : bottom + 1, max(left - 1, 0) : right + 1] = True
                if "masks" in own:
                    area = (right - left) * (bottom - top)
                    assert own["masks"][at, top:bottom, left:right].sum() >= 0.9 * area - 60
                    assert own["masks"][at].sum() <= 1.1 * area + 60
            if not dm.mosaic and not dm.augment:
                assert not ((image[:2] > 127) & ~covered).any()
    assert seen


@pytest.fixture
def coco(tmp_path):
    return write(tmp_path / "set", "coco")


@pytest.mark.parametrize(
    "layout", ["coco", "yolo", "voc", "csv", "headerless", "keras", "jsonl", "createml", "labelme"]
)
def test_each_layout_gives_the_boxes_that_were_drawn(tmp_path, layout):
    dm = make(write(tmp_path / "set", layout), box_format="xyxy" if layout == "jsonl" else None)
    assert_on_shapes(dm, dm.train_dataloader())
    results = []
    for _, targets in dm.val_dataloader():
        for own in targets:
            results += dm.to_coco(own["image_id"], own["boxes"], own["labels"], torch.ones(1))
            original = dm.to_original(own["boxes"], own["image_id"])[0].tolist()
            assert original == pytest.approx(box_of(int(results[-1]["file_name"][7:-4])), abs=0.01)
    assert dm.mean_average_precision(results)["map"] == pytest.approx(1)


def write_poses(folder, numbers_after):
    for n in range(COUNT):
        path = folder / "labels" / f"{n}.txt"
        path.write_text(" ".join(map(str, [path.read_text().strip(), *numbers_after(*box_of(n))])))
    return folder


@pytest.mark.parametrize("visibility", [[], [2]])
def test_yolo_poses_need_their_shape(tmp_path, visibility):
    def points(left, top, right, _):
        return [
            v for x in (left + 5, right - 5) for v in (x / WIDTH, (top + 5) / HEIGHT, *visibility)
        ]

    folder = write_poses(write(tmp_path / "set", "yolo"), points)
    with pytest.raises(DataError, match="kpt_shape") as error:
        make(folder).prepare_data()
    shape = str(error.value).split("`")[1]
    (folder / "data.yaml").write_text(f"names: [red, green]\n{shape}\nflip_idx: [1, 0]")
    dm = make(folder, keypoints=True, crop=False, image_size=(HEIGHT, WIDTH))
    assert_on_shapes(dm, dm.train_dataloader())
    for own in (own for _, targets in dm.train_dataloader() for own in targets):
        left, top, right, _ = own["boxes"][0].tolist()
        expected = [left + 5, top + 5, 2, right - 5, top + 5, 2]
        assert own["keypoints"].flatten().tolist() == pytest.approx(expected, abs=0.01)


def test_yolo_polygons_of_one_length_are_no_poses(tmp_path):
    folder = write(tmp_path / "set", "yolo")
    for n in range(COUNT):
        corners = np.array(box_of(n))[[0, 1, 2, 1, 2, 3, 0, 3]] / ((WIDTH, HEIGHT) * 4)
        (folder / "labels" / f"{n}.txt").write_text(" ".join(map(str, [n % 2, *corners])))
    dm = make(folder, instance_masks=True)
    assert_on_shapes(dm, dm.train_dataloader())


def test_two_corners_in_a_coco_file_are_not_taken_for_a_size(coco):
    edit(coco, lambda c: [own.update(bbox=box_of(own["id"])) for own in c["annotations"]])
    with pytest.raises(DataError, match="box_format='xyxy'"):
        make(coco).prepare_data()
    dm = make(coco / "boxes.json", box_format="xyxy")
    assert_on_shapes(dm, dm.train_dataloader())


def test_class_names_keep_their_spelling(tmp_path):
    table = write(tmp_path / "set", "csv") / "boxes.csv"
    table.write_text(table.read_text().replace("green", "Green.", 1))
    dm = make(table, val_split=0)
    assert dm.classes == ["Green.", "green", "red"] and dm.class_counts.tolist() == [1, 5, 6]
    assert "are separate classes" in str(dm.report)


def test_files_as_other_tools_save_them(tmp_path, coco):
    edit(coco, lambda content: [own.update(iscrowd=0.0) for own in content["annotations"]])
    assert sum(make(coco).report.counts.values()) == COUNT
    folder = write(tmp_path / "yolo", "yolo")
    (folder / "data.yaml").write_bytes(b"train: images\rnames: [red, green]")
    assert make(folder).classes == NAMES


@pytest.mark.parametrize("extra", ["instance_masks", "keypoints"])
def test_masks_and_keypoints_are_shown(coco, extra):
    assert make(coco, **{extra: True}).show_batch().body != make(coco).show_batch().body


def test_the_cause_is_named_if_no_object_can_be_read(tmp_path):
    folder = write_poses(write(tmp_path / "set", "yolo"), lambda *box: box)
    (folder / "data.yaml").unlink()
    with pytest.raises(DataError, match="0.txt, line 1: its coordinates must run from 0 to 1"):
        make(folder).prepare_data()


@pytest.mark.parametrize("nested", [True, False])
def test_a_hub_data_set(nested):
    import datasets

    columns = {"bbox": [[box_of(n)] for n in range(COUNT)]}
    columns["category"] = [[NAMES[n % 2]] for n in range(COUNT)]
    if nested:
        pairs = zip(*columns.values(), strict=True)
        columns = {"objects": [{"bbox": boxes, "category": names} for boxes, names in pairs]}
    data = datasets.Dataset.from_dict({"image": list(map(picture, range(COUNT))), **columns})
    with pytest.raises(DataError, match="Pass box_format='xyxy':"):
        make(data).prepare_data()
    dm = make(data, box_format="xyxy")
    assert_on_shapes(dm, dm.train_dataloader())


@pytest.mark.parametrize(
    "options", [{"mosaic": 1.0}, {"crop": False}, {"max_size": 30}, {"augment": [A.Mosaic()]}]
)
def test_boxes_masks_and_keypoints_follow_the_image(coco, options):
    dm = make(coco, instance_masks=True, keypoints=True, **options)
    assert_on_shapes(dm, dm.train_dataloader())
    points = torch.cat([own["keypoints"] for _, y in dm.train_dataloader() for own in y])
    both = points[(points[..., 2] > 0).all(1)]
    assert (both[:, 0, 0] < both[:, 1, 0]).all()


def test_transforms_move_the_targets(coco):
    import albumentations as alb
    from torchvision.transforms import v2

    ops = [alb.HorizontalFlip(p=1), alb.Resize(96, 96)]
    ours = alb.Compose(ops, bbox_params=alb.BboxParams("coco", label_fields=["labels"]))
    theirs = v2.Compose([v2.RandomHorizontalFlip(1), v2.Resize((96, 96))])
    for transform in (ours, theirs):
        dm = make(coco, transform=transform, instance_masks=True)
        assert_on_shapes(dm, dm.train_dataloader())
    with pytest.raises(DataError, match="bbox_params"):
        make(coco, transform=alb.Compose(ops))


def test_faults_are_named_and_cost_no_more_than_their_image(coco):
    def spoil(content):
        objects = content["annotations"]
        objects[0]["bbox"][0] = float("nan")
        objects[1]["bbox"][2] = 0
        objects[2]["bbox"][0] = 500
        objects.append({**objects[3], "id": 77})
        content["images"][4]["width"] = 300
        content["images"][5]["file_name"] = "gone.png"

    edit(coco, spoil)
    dm = make(coco)
    reasons = {issue.issue: f"{issue.item} {issue.reason}" for issue in dm.report}
    assert "boxes.json, annotation 0" in reasons["broken annotation"]
    assert "annotation 1" in reasons["box without area"]
    assert "annotation 2" in reasons["box outside the image"]
    assert "annotation 77" in reasons["repeated box"]
    assert "300 x 60" in reasons["annotation size"]
    assert "gone.png" in reasons["no image"] and "5.png" in reasons["no annotation"]
    assert sum(dm.report.counts.values()) == COUNT - 3


@pytest.mark.parametrize("orientation", [5, 6, 7, 8])
def test_boxes_that_did_not_follow_exif_are_turned(coco, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    for n in range(COUNT):
        picture(n).save(coco / "images" / f"{n}.png", exif=exif)
    dm = make(coco, instance_masks=True)
    assert_on_shapes(dm, dm.val_dataloader())
    assert "EXIF rotation" in {issue.issue for issue in dm.report}


def test_two_readings_are_an_error_that_names_the_argument(coco):
    rows = "".join(f"{n}.png,20,20,9,9\n" for n in range(COUNT))
    (coco / "boxes.csv").write_text(f"file,x,y,w,h\n{rows}")
    with pytest.raises(DataError, match="annotations="):
        make(coco).prepare_data()
    with pytest.raises(DataError, match="box_format="):
        make(coco, annotations="csv").prepare_data()
    assert make(coco, annotations="boxes.csv", box_format="xywh").classes == ["object"]


def test_faster_rcnn_and_detr_take_a_step(coco):
    import transformers as T
    from torchvision.models.detection import FasterRCNN
    from torchvision.models.detection.rpn import AnchorGenerator

    dm = make(coco, target_format="torchvision", normalize=None)
    images, targets = next(iter(dm.train_dataloader()))
    assert images[0].min() >= 0 and images[0].max() == 1
    assert {int(own["labels"]) for own in targets} <= {1, 2}
    backbone = torch.nn.Conv2d(3, 4, 16, 16)
    backbone.out_channels = 4
    anchors = AnchorGenerator(((32,),), ((1.0,),))
    model = FasterRCNN(backbone, 3, min_size=96, rpn_anchor_generator=anchors)
    sum(model(images, targets).values()).backward()
    assert backbone.weight.grad.abs().sum() > 0

    dm = make(coco, target_format="transformers", normalize=None)
    small = T.ResNetConfig(embedding_size=8, hidden_sizes=[8], depths=[1], out_features=["stage1"])
    sizes = {"d_model": 32, "encoder_layers": 1, "decoder_layers": 1, "num_queries": 4}
    detr = T.DetrForObjectDetection(T.DetrConfig(backbone_config=small, num_labels=2, **sizes))
    loss = detr(**next(iter(dm.train_dataloader()))).loss
    loss.backward()
    assert loss.isfinite()


@pytest.mark.parametrize("target_format", ["xyxy", "torchvision", "transformers"])
def test_boxes_are_shown_and_counted(coco, target_format):
    dm = make(coco, target_format=target_format, normalize=None, balance="oversample")
    assert "green" in dm.show_batch()._repr_html_()
    assert "Box size" in dm.inspect(None)._repr_html_()
    assert len(dm.class_weights) == 2


@pytest.mark.parametrize("name, classes", [("coco", 80), ("bccd", 3), ("packages", 1)])
def test_real_ground_truth_scores_one(real_data, name, classes):
    dm = DetectionDataModule(real_data / "vision" / name, image_size=64, num_workers=0)
    results = []
    for _, targets in dm.val_dataloader():
        for own in targets:
            scores = torch.ones(len(own["labels"]))
            results += dm.to_coco(own["image_id"], own["boxes"], own["labels"], scores)
    assert len(dm.classes) == classes
    assert dm.mean_average_precision(results)["map"] == pytest.approx(1)
