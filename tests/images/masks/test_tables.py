"""Run lengths, tables of samples and Hugging Face data sets."""

import json

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

from datamodules import DataError
from tests.images.masks.scenes import (
    agreement,
    issues,
    plain,
    run_lengths,
    scene,
    with_palette,
    with_values,
    write,
)
from tests.images.masks.test_layouts import coco
from tests.images.photos import put


def write_runs(root, first="ImageId,ClassId", order="F", width=64):
    write(root, "train/{}.png", None, width=width)
    write(root, "test/{}.png", None, [9], width=width)
    lines = [f"{first},EncodedPixels"]
    for number, label in np.ndindex(4, 2):
        runs = run_lengths(scene(number, width=width)[1] == label + 1, order)
        lines.append(f"{number}.png{first[7]}{label + 1},{runs}")
    lines[-1] += " 99999 5"
    put(root / "train.csv", "\n".join(lines))
    return root


@pytest.mark.parametrize("first", ["ImageId,ClassId", "ImageId_ClassId"])
def test_a_table_of_run_lengths(tmp_path, first):
    data = plain(write_runs(tmp_path, first))
    assert data.classes == ["background", "1", "2"] and agreement(data) == 1
    assert data.report.counts == {"train": 3, "predict": 1}
    assert "train.csv: row 8: its runs go past" in issues(data, "dropped")["3.png", "broken mask"]
    assert agreement(plain(tmp_path / "train.csv")) == 1


@pytest.mark.parametrize("width", [48, 64])
def test_runs_along_the_rows_need_the_argument(tmp_path, width):
    size = (48, width)
    assert agreement(plain(write_runs(tmp_path / "a", width=width), image_size=size)) == 1
    root = write_runs(tmp_path / "b", order="C", width=width)
    assert agreement(plain(root, image_size=size, run_order="columns")) < 0.9
    with pytest.raises(DataError, match="train.csv.*run_order='rows'"):
        plain(root).prepare_data()
    assert agreement(plain(root, image_size=size, run_order="rows")) == 1


@pytest.mark.parametrize("runs", ["500 9 39 9", "0 9 39 9"])
def test_starts_that_go_backwards_or_count_from_zero_are_an_error(tmp_path, runs):
    put(write(tmp_path, mask=None, seeds=[0]) / "a.csv", f"ImageId,EncodedPixels\n0,{runs}")
    with pytest.raises(DataError, match=f"a.csv.*'{runs}' must count .* from 1, and ascend"):
        plain(tmp_path).prepare_data()


def test_a_table_that_covers_few_images_needs_an_argument(tmp_path):
    write(tmp_path, mask=None, seeds=range(40))
    rows = [{"image": f"{n}.png", "rle": run_lengths(scene(n)[1] > 0)} for n in range(4)]
    with pytest.raises(DataError, match="36 of 40.*unannotated='drop'"):
        plain(tmp_path, pd.DataFrame(rows)).prepare_data()
    assert agreement(plain(tmp_path, pd.DataFrame(rows), unannotated="drop"), labels=(0, 1, 1)) == 1
    data = plain(tmp_path, pd.DataFrame(rows), unannotated="background")
    assert data.report.counts == {"train": 40} and not data.original_mask(39, "train").any()


def test_a_class_whose_rows_are_all_empty_is_still_a_class(tmp_path):
    write(tmp_path, mask=None, seeds=range(2))
    put(tmp_path / "a.csv", "image,class,rle\n0.png,fish,1 480\n0.png,sugar,\n1.png,fish,-1")
    data = plain(tmp_path)
    assert data.classes == ["background", "fish", "sugar"] and data.report.counts == {"train": 2}


def test_the_columns_of_a_table_give_splits_and_groups(tmp_path):
    write(tmp_path, mask=None, seeds=range(8))
    rows = [
        {"id": n, "rle": run_lengths(scene(n)[1] > 0), "is_test": n > 5, "patient_id": n // 3}
        for n in range(8)
    ]
    pd.DataFrame(rows).to_csv(tmp_path / "a.csv", index=False)
    data = plain(tmp_path, val_split=0.4, thresholds={"near_duplicate": None})
    assert data.report.counts == {"train": 3, "val": 3, "test": 2}
    assert "".join(name[-5] for name in data.items(range(3), "val")) in ("012", "345")


def test_a_table_of_paths_tells_an_empty_cell_from_a_wrong_path(tmp_path):
    write(tmp_path, "a/{}.png", "b/other{}.png", range(5))
    masks = ["b/other0.png", "b/other1.png", "b/other2.png", "b/typo.png", None]
    table = pd.DataFrame({"image": [f"a/{n}.png" for n in range(5)], "vessels": masks})
    table.to_csv(tmp_path / "all.csv", index=False)
    with pytest.raises(DataError, match="'vessels'.*masks="):
        plain(tmp_path / "all.csv").prepare_data()
    assert agreement(plain(tmp_path / "all.csv", "vessels")) == 1
    data = plain(tmp_path / "all.csv", "vessels", unannotated="background")
    assert data.report.counts == {"train": 4} and not data.original_mask(3, "train").any()
    assert "typo.png" in issues(data, "dropped")["3.png", "broken mask"]


def hub_rows(seeds, *columns):
    datasets = pytest.importorskip("datasets")
    pictures, masks = zip(*map(scene, seeds), strict=True)
    masks = {column: list(map(Image.fromarray, masks)) for column in columns}
    return datasets.Dataset.from_dict({"pixel_values": list(pictures), **masks})


def test_a_hub_data_set_with_a_column_of_masks():
    splits = {"train": hub_rows(range(4), "label"), "val": hub_rows([7], "label")}
    data = plain(splits | {"test": hub_rows([9])})
    assert data.report.counts == {"train": 4, "val": 1, "predict": 1}
    assert agreement(data) == agreement(data, "val") == 1
    odd = hub_rows(range(2), "drawing").rename_column("pixel_values", "image")
    with pytest.raises(DataError, match="'drawing'.*masks="):
        plain(odd).prepare_data()
    assert agreement(plain(odd, "drawing")) == 1


def named_pictures(root):
    put(write(root, seeds=range(6), paint=with_palette) / "class_names.txt", "sky\noval\nbox\nsun")
    write(root, "images/test/{}.png", None, [9])
    return root, {}


def trimaps(root):
    write(root, seeds=range(6), paint=with_values(2, 1, 3))
    (root / "masks/2.png").unlink()
    return root, {"classes": {1: "pet", 2: "ground", 3: None}}


def polygons(root):
    put(root / "instances.json", json.dumps(coco(root)))
    return root, {"classes": ["box", "oval"]}


@pytest.mark.parametrize(
    "make",
    [
        *(named_pictures, trimaps, polygons),
        lambda root: (write_runs(root, order="C"), {"run_order": "rows"}),
        lambda root: (hub_rows(range(5), "mask"), {}),
    ],
)
def test_the_table_given_back_yields_the_same(tmp_path, make):
    root, options = make(tmp_path / "data")
    shared = {"val_split": 0.3, "thresholds": {"near_duplicate": None}}
    data = plain(root, **shared, **options)
    tables = [data.to_table()]
    if root == tmp_path / "data":
        tables[0].to_pandas().to_csv(tmp_path / "samples.csv", index=False)
        tables.append(tmp_path / "samples.csv")
    for table in tables:
        again = plain(table, thresholds=shared["thresholds"])
        assert again.mask_values == data.mask_values and again.classes == data.classes
        assert again.report.counts == data.report.counts
        for loader in ("train_dataloader", "val_dataloader"):
            torch.testing.assert_close(*(list(getattr(one, loader)()) for one in (data, again)))


def test_the_table_given_back_keeps_its_own_run_order(tmp_path):
    table = plain(write_runs(tmp_path, order="C"), run_order="rows").to_table()
    assert agreement(plain(table, run_order="rows")) == 1


def test_the_table_given_back_does_not_tear_runs_along_the_rows_beside_it(tmp_path):
    table = plain(write_runs(tmp_path / "a", order="C"), run_order="rows").to_table()
    write(tmp_path / "b", "{}.png", None, [20])
    runs = run_lengths(scene(20)[1] == 1, "C")
    val = pd.DataFrame({"image": map(str, (tmp_path / "b").iterdir()), "label": "1", "rle": runs})
    with pytest.raises(DataError, match="to_table.*run_order"):
        plain(table, val=val, run_order="rows").prepare_data()


@pytest.mark.parametrize("as_data_set", [False, True])
def test_an_ignored_column_of_masks_says_nothing(tmp_path, as_data_set):
    write(tmp_path, "images/{}.png", "new/{}.png", range(4))
    images, masks = (sorted(map(str, (tmp_path / own).iterdir())) for own in ("images", "new"))
    old, new = [*masks[1:], None], [*masks[:3], str(tmp_path / "lost.png")]
    table = pd.DataFrame({"image": images, "mask": old, "annotation": new})
    if as_data_set:
        table = pytest.importorskip("datasets").Dataset.from_pandas(table)
    data = plain(table, ignore=["mask"], unannotated="background")
    assert data.report.counts == {"train": 3} and agreement(data) == 1


def test_a_file_of_paths_may_begin_with_many_empty_cells(tmp_path):
    write(tmp_path, "good/{}.png", None, range(10, 35))
    write(tmp_path, "bad/{}.png", "truth/{}.png", range(2))
    rows = [f"good/{n}.png," for n in range(25)] + [f"bad/{n}.png,truth/{n}.png" for n in range(2)]
    table = put(tmp_path / "all.csv", "\n".join(["image,mask", *rows]))
    for data in (plain(*given, unannotated="background") for given in ([table], [tmp_path, table])):
        assert data.report.counts == {"train": 27} and data.classes == ["0", "1", "2"]
