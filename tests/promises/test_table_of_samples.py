"""One table serves all four image DataModules, and `to_table` gives it back."""

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from datamodules import (
    DataError,
    DetectionDataModule,
    ImageCaptionDataModule,
    ImageFolderDataModule,
    SegmentationDataModule,
)
from tests.images.photos import picture, put
from tests.training import as_bytes

COUNT = 24
BOX = ["xmin", "ymin", "xmax", "ymax"]
TARGETS = {
    ImageFolderDataModule: ["label"],
    SegmentationDataModule: ["mask"],
    DetectionDataModule: [*BOX, "label"],
    ImageCaptionDataModule: ["caption"],
}


@pytest.fixture(scope="module")
def samples(tmp_path_factory):
    folder = tmp_path_factory.mktemp("samples")
    rows = []
    for number in range(COUNT):
        mask = np.zeros((16, 16), np.uint8)
        mask[2 : 6 + number % 5, 3:9] = 1 + number % 2
        rows.append(
            {
                "image": str(put(folder / f"a{number}/photo.png", picture(number, 16, 16))),
                "mask": str(put(folder / f"b/{99 - number}.png", Image.fromarray(mask))),
                "label": ("10", "2")[number % 2],
                **dict(zip(BOX, (3, 2, 9, 6 + number % 5), strict=True)),
                "caption": f"photo number {number}",
            }
        )
    return pd.DataFrame(rows)


@pytest.fixture(params=TARGETS, ids=lambda kind: kind.__name__)
def kind(request):
    return request.param


@pytest.fixture
def table(samples, kind):
    return samples[["image", *TARGETS[kind]]].copy()


def load(kind, root, **options):
    dm = kind(root, image_size=16, num_workers=0, seed=0, **options)
    dm.setup("fit")
    return dm


def numbers_in(dm, split):
    data = dm.parts[split]
    return {int(name.split("/")[-2][1:]) for name in data.names_of(data.rows.array())}


def batches_of(dm):
    loaders = (dm.train_dataloader(), dm.val_dataloader())
    return [as_bytes(batch) for loader in loaders for batch in loader]


def test_a_table_gives_the_same_batches_in_every_form(kind, table, tmp_path):
    expected = batches_of(load(kind, table))
    table.to_csv(tmp_path / "samples.csv")
    table.sample(frac=1, random_state=0).to_parquet(tmp_path / "samples.parquet", index=False)
    table.to_csv(tmp_path / "samples.data", header=False, index=False)
    assert batches_of(load(kind, tmp_path / "samples.csv")) == expected
    assert batches_of(load(kind, tmp_path / "samples.parquet")) == expected
    assert batches_of(load(kind, tmp_path / "samples.data", column_names=list(table))) == expected


@pytest.mark.parametrize(
    ("column", "options"),
    [("split", {}), ("is_test", {}), ("part", {"split_column": "part"})],
)
def test_a_column_gives_the_split(kind, table, column, options):
    is_test = np.arange(COUNT) >= 18
    table[column] = is_test if column == "is_test" else np.where(is_test, "test", "train")
    dm = load(kind, table, **options)
    assert numbers_in(dm, "test") == set(range(18, COUNT))
    assert numbers_in(dm, "train") | numbers_in(dm, "val") == set(range(18))


@pytest.mark.parametrize("options", [{}, {"group_by": "patient_id"}, {"group_by": ["ward", "bed"]}])
def test_a_group_stays_on_one_side(kind, table, options):
    patients = np.arange(COUNT) // 4
    table = table.assign(patient_id=patients, ward=patients // 2, bed=patients % 2)
    dm = load(kind, table, val_split=0.3, **options)
    train, val = ({number // 4 for number in numbers_in(dm, split)} for split in ("train", "val"))
    assert val and not train & val


def test_a_column_gives_the_folds(kind, table):
    dm = load(kind, table.assign(part=np.arange(COUNT) % 3), fold_column="part", fold=2)
    assert numbers_in(dm, "val") == set(range(2, COUNT, 3))


def test_a_column_that_excludes_rows_is_not_overlooked(kind, table):
    with pytest.raises(DataError, match=r"ignore=\['exclude'\]"):
        load(kind, table.assign(exclude=np.arange(COUNT) == 3))


def test_to_table_gives_back_the_same_splits_classes_and_batches(kind, table, tmp_path):
    broken = table[:1].assign(image=str(put(tmp_path / "a99/photo.png", b"broken")))
    table = pd.concat([table, broken]).assign(patient_id=np.arange(COUNT + 1) // 2)
    first = load(kind, table, split_seed=5, exclude=[table["image"].iloc[7]])
    understood = first.to_table()
    frame = understood.to_pandas()
    reasons = dict(zip(frame["image"], frame["dropped"], strict=True))
    assert reasons[broken["image"].iloc[0]].startswith("unreadable")
    assert reasons[table["image"].iloc[7]].startswith("excluded")
    assert frame["split"].isna().equals(frame["dropped"].notna())
    expected = batches_of(first)
    for given in (understood, frame):
        again = load(kind, given)
        assert again.classes == first.classes
        assert all(numbers_in(again, s) == numbers_in(first, s) for s in ("train", "val"))
        assert batches_of(again) == expected


@pytest.mark.parametrize("seed", range(3))
def test_the_values_of_unused_columns_change_nothing(kind, table, samples, seed):
    rng = np.random.default_rng(seed)
    pools = [
        *([0, 1], [0.5, 7.25], list(range(COUNT)), ["cat", "ace of clubs"], ["a|b", "c"], [""]),
        *(list(samples["image"]), list(samples["mask"]), ["1 3 9 2"], ["[1, 2, 3, 4]"]),
    ]
    noisy = table.copy()
    for name in ("camera", "original", "score"):
        cells = rng.choice(pools[rng.integers(len(pools))], COUNT)
        noisy.insert(rng.integers(len(noisy.columns) + 1), name, cells)
    dm = load(kind, noisy)
    assert batches_of(dm) == batches_of(load(kind, table))
    assert all(repr(name) in dm.summary() for name in ("camera", "original", "score"))
