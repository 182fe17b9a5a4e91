"""Data for masks, boxes, captions or regression is not trained on as classes."""

import pytest

from datamodules import DataError
from tests.images.photos import names_in, plain, put, reported, write

MASKS, BOXES, CAPTIONS = "SegmentationDataModule", "DetectionDataModule", "ImageCaptionDataModule"
VALUES = 'task="regression"'


def numbered(*patterns, count=3):
    return [pattern.format(number) for pattern in patterns for number in range(count)]


@pytest.mark.parametrize(
    "patterns",
    [
        ("images/{}.jpg", "masks/{}.png"),
        ("imgs/img_{}.png", "Ground Truth/manual{}.gif"),
        ("train/images/{}.jpg", "train/labels/{}.png", "val/images/{}.jpg", "val/labels/{}.png"),
        ("images/training/{}.jpg", "annotations/training/{}.png"),
        ("train/{}.jpg", "train_masks/{}_mask.gif"),
        ("train/{}.png", "trainannot/{}.png"),
        ("JPEGImages/{}.jpg", "SegmentationClass/{}.png"),
        ("{}.png", "{}_mask.png"),
        ("cells/{}.png", "masks/{}.png"),
        ("Tile 1/images/{}.jpg", "Tile 1/masks/{}.png", "Tile 2/images/{}.jpg"),
    ],
)
def test_images_with_masks_are_refused(tmp_path, patterns):
    with pytest.raises(DataError, match=f'{MASKS}.*task="classification"'):
        plain(write(tmp_path, *numbered(*patterns))).prepare_data()


@pytest.mark.parametrize(
    "classes", [("gloves", "masks"), ("with_mask", "without_mask"), ("face", "face_mask")]
)
def test_masks_that_people_wear_are_classes(tmp_path, classes):
    write(tmp_path, *numbered(*(f"{name}/{name}_{{}}.png" for name in classes)))
    write(tmp_path, *numbered(*(f"{name}/{{}}.png" for name in classes), count=1))
    assert plain(tmp_path).classes == list(classes)


def test_the_user_can_say_that_the_folders_are_classes(tmp_path):
    write(tmp_path / "a", *numbered("images/{}.png", "masks/{}.png"))
    assert plain(tmp_path / "a", classes=["images", "masks"]).report.counts == {"train": 6}
    write(tmp_path / "b", *numbered("ill/{}.png", "ill/{}_mask.png", "well/{}.png"))
    dm = plain(tmp_path / "b", task="classification")
    assert names_in(dm) == numbered("ill/{}.png", "well/{}.png")
    assert reported(dm, "skipped") == dict.fromkeys(numbered("ill/{}_mask.png"), "mask")


def test_a_root_that_gives_one_class_is_refused(tmp_path):
    write(tmp_path, *numbered("scans/{}.png"))
    with pytest.raises(DataError, match=r"one class, 'scans'.*labels=False"):
        plain(tmp_path).prepare_data()
    assert plain(tmp_path, False).report.counts == {"train": 3}
    assert plain(tmp_path, task="classification").classes == ["scans"]


@pytest.mark.parametrize("name", ["labels/{}.txt", "Annotations/{}.xml", "all.json", "all.csv"])
def test_annotations_beside_images_without_classes_are_refused(tmp_path, name):
    put(write(tmp_path, *numbered("images/{}.jpg")) / "README.txt", "About this set.")
    for path in numbered(name):
        put(tmp_path / path, "Its content does not matter.")
    with pytest.raises(DataError, match=f"{name.format(0)}.*{BOXES}.*labels=False"):
        plain(tmp_path).prepare_data()
    assert plain(tmp_path, False).report.counts == {"train": 3}


def test_a_checkpoint_predicts_on_annotated_images(tmp_path):
    trained = plain(write(tmp_path / "old", "a/1.png", "b/1.png"))
    trained.setup("fit")
    put(write(tmp_path / "new", "1.png") / "1.txt", "0 0.5 0.5 0.25 0.125\n")
    dm = plain(tmp_path / "new")
    dm.load_state_dict(trained.state_dict())
    dm.setup("predict")
    assert sum(len(x) for x, _ in dm.predict_dataloader()) == 1


def test_boxes_beside_real_class_folders_are_only_named(tmp_path):
    put(write(tmp_path, "cat/1.png", "dog/2.png") / "cat/1.txt", "0 0.5 0.5 0.25 0.125\n")
    assert reported(plain(tmp_path), "skipped") == {"cat/1.txt": "non-image"}


def labelled(root, header, cell):
    rows = (f"{number}.png,{cell(number)}" for number in range(26))
    write(root, *numbered("{}.png", count=26))
    return put(root / "a.csv", "\n".join([*filter(None, [header]), *rows]))


@pytest.mark.parametrize(
    ("header", "cell", "message"),
    [
        ("file,class,xmin,ymin,xmax,ymax", lambda n: f"a,{n},2,30,40", BOXES),
        ("file,bbox,label", lambda n: f'"[{n}, 2, 30, 40]",a', BOXES),
        ("", lambda n: f"{n},2,30,40,a", "label_column="),
        ("file,ClassId,EncodedPixels", lambda n: f"1,{n + 1} 3 90 2", MASKS),
        ("file,mask", lambda n: f"masks/{n}.png", MASKS),
        ("file,caption", lambda n: f"cat {n}", CAPTIONS),
        ("file,label", lambda n: f"a photo of {n} cats", CAPTIONS),
        ("file,target", lambda n: 18 + 3 * n, VALUES),
        ("file,angle", lambda n: f"0.{n}1", VALUES),
    ],
)
def test_columns_of_another_task_are_refused(tmp_path, header, cell, message):
    with pytest.raises(DataError, match=message):
        plain(tmp_path, labelled(tmp_path, header, cell)).prepare_data()


@pytest.mark.parametrize(
    ("header", "cell", "options", "count"),
    [
        ("file,age", lambda n: 20 + n, {"task": "classification"}, 26),
        ("file,label,x,y,w,h", lambda n: f"{n % 2},{n},2,3,4", {"label_column": "label"}, 2),
        ("file,label", lambda n: 2 + n % 13, {}, 13),
        ("file,class_id", lambda n: 100 + 7 * (n % 9), {}, 9),
        ("file,score", lambda n: 1 + n % 5, {}, 5),
        ("file,left,top,right,bottom", lambda n: f"{n % 2},1,0,1", {}, 4),
        ("file,labels", lambda n: f"{n % 2} 2 3 4", {"label_separator": " "}, 5),
        ("file,labels", lambda n: f"{('ace', 'two')[n % 2]} of {('clubs', 'cups')[n > 9]}", {}, 4),
        ("file,label,caption,age", lambda n: f"{n % 2},a photo of {n} cats,{n + 20}", {}, 2),
    ],
)
def test_classes_that_resemble_another_task_are_read(tmp_path, header, cell, options, count):
    assert plain(tmp_path, labelled(tmp_path, header, cell), **options).num_classes == count


@pytest.mark.parametrize(
    ("folder", "labels", "message"),
    [
        ("wbc", None, MASKS),
        ("bccd", None, BOXES),
        ("packages", None, BOXES),
        ("coco", None, f"{BOXES}.*{CAPTIONS}"),
        ("driving", None, "labels='labels.csv'"),
        ("driving", "labels.csv", "label_column="),
        ("vqa_rad", None, r"chats\.jsonl"),
    ],
)
def test_real_sets_of_other_tasks_are_refused(real_data, folder, labels, message):
    with pytest.raises(DataError, match=message):
        plain(real_data / "vision" / folder, labels).prepare_data()
