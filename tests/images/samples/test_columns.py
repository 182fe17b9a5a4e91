"""Which column names the images, which the split, and what becomes of all others."""

import json
import random

import pytest

from datamodules import DataError
from tests.images.photos import labels_in, names_in, plain, put, reported, write

ORDER = [3, 0, 5, 1, 4, 2]
PETS = ["cat", "dog", "dog", "cat", "cat", "dog"]
EXPECTED = {f"{number}.png": pet for number, pet in zip(ORDER, PETS, strict=True)}
FILES = list(EXPECTED)


def table(columns):
    rows = [list(columns), *zip(*columns.values(), strict=True)]
    return "\n".join(",".join(map(str, row)) for row in rows)


@pytest.fixture
def load(tmp_path):
    write(tmp_path, *FILES)

    def with_columns(columns, **options):
        return plain(tmp_path, put(tmp_path / "labels.csv", table(columns)), **options)

    return with_columns


@pytest.mark.parametrize(
    ("columns", "taken"),
    [
        ({"n": range(6), "id": ORDER}, "id"),
        ({"id": range(6), "image_id": ORDER}, "image_id"),
        ({"": range(6), "File Name": FILES}, "File Name"),
        ({"id": ORDER, "ward": [1, 1, 1, 2, 2, 2]}, "id"),
        ({"id": ORDER, "url": [f"far/away-{n}.jpg" for n in range(6)]}, "id"),
    ],
)
def test_the_image_column_is_found_by_its_name(load, columns, taken):
    dm = load({**columns, "label": PETS})
    assert labels_in(dm) == EXPECTED
    assert f"Image column: {taken!r}" in str(dm.report)


@pytest.mark.parametrize(
    "columns",
    [
        {"id": range(6), "uid": ORDER},
        {"id": range(6), "original": FILES},
        {"index": range(6), "code": ORDER},
        {"": range(6), "photo": ORDER},
        {"left": FILES[::-1], "right": FILES},
    ],
)
def test_any_other_image_column_must_be_named(load, columns):
    with pytest.raises(DataError, match="image_column="):
        load({**columns, "label": PETS}).prepare_data()
    assert labels_in(load({**columns, "label": PETS}, image_column=list(columns)[-1])) == EXPECTED


def test_two_label_columns_are_an_error_unless_they_group_the_images_alike(load):
    numbers = [int(pet == "dog") for pet in PETS]
    assert labels_in(load({"file": FILES, "class_name": PETS, "target": numbers})) == EXPECTED
    columns = {"file": FILES, "species": PETS, "breed": "aabbcc"}
    with pytest.raises(DataError, match=r"'species', 'breed'.*label_column="):
        load(columns).prepare_data()
    dm = load(columns, ignore=["breed"])
    assert labels_in(dm) == EXPECTED
    assert "Ignored as asked: 'breed'" in str(dm.report)


@pytest.mark.parametrize(
    ("name", "kept", "held", "split"),
    [
        ("is_valid", False, True, "val"),
        ("isTest", "", 1, "test"),
        ("phase", "train", "test", "test"),
    ],
)
def test_a_split_column_is_known_by_its_name(load, name, kept, held, split):
    dm = load({"file": FILES, name: [kept] * 4 + [held] * 2, "pet": PETS})
    assert names_in(dm, split) == sorted(FILES[4:])
    assert labels_in(dm) == {file: EXPECTED[file] for file in FILES[:4]}
    assert f"Split column: {name!r}" in str(dm.report)


@pytest.mark.parametrize(
    ("name", "kept", "held", "split"),
    [("validation", "N", "Y", "val"), ("part", "", "holdout", "test")],
)
def test_any_other_split_column_must_be_named(load, name, kept, held, split):
    columns = {"file": FILES, name: [kept] * 4 + [held] * 2, "label": PETS}
    with pytest.raises(DataError, match="split_column="):
        load(columns).prepare_data()
    assert names_in(load(columns, split_column=name), split) == sorted(FILES[4:])


def test_the_training_file_may_hold_rows_out(tmp_path):
    columns = {"file": FILES, "label": PETS, "is_valid": [0, 0, 0, 0, 1, 1]}
    put(write(tmp_path, *FILES) / "train.csv", table(columns))
    assert names_in(plain(tmp_path, {"train": "train.csv"}), "val") == sorted(FILES[4:])


def test_a_vehicle_called_train_is_no_split(load):
    assert load({"file": FILES, "kind": ["train", "car"] * 3}).classes == ["car", "train"]
    one_hot = {"file": FILES, "train": [1, 0] * 3, "car": [0, 1] * 3}
    assert load(one_hot).classes == ["train", "car"]


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"phase": ["train", "test", "spare"] * 2}, "holds 'spare'"),
        ({"phase": ["fit", "test"] * 3}, "holds 'fit'"),
        ({"partition": [0, 1, 2] * 2}, "holds '0'"),
        ({"phase": ["train", "test"] * 3, "set": ["test", "train"] * 3}, "split"),
        ({"is_test": [0, 0, 0, 1, 1, "?"]}, "where 0 or 1 belongs"),
        ({"is_valid": [1, 1, 1, 1, 1, 0]}, "most rows"),
        ({"exclude": [0, 0, 0, 0, 0, 1]}, "marks rows to leave out"),
    ],
)
def test_a_column_that_may_keep_rows_from_training_is_not_passed_over(load, columns, message):
    whole = {"file": FILES, "label": PETS, **columns}
    with pytest.raises(DataError, match=f"{message}.*ignore="):
        load(whole).prepare_data()
    assert labels_in(load(whole, ignore=list(columns))) == EXPECTED


@pytest.mark.parametrize("second", ["1,1,", "0,1,"])
def test_rows_without_a_one_are_kept_where_blanks_mean_no(tmp_path, second):
    marks = ["1,,0", second, ",0,", ",,", "0,0,0", ",,1"]
    rows = (f"{file},{row}" for file, row in zip(FILES, marks, strict=True))
    put(write(tmp_path, *FILES) / "a.csv", "\n".join(["Path,a,b,c", *rows]))
    labels = labels_in(plain(tmp_path, "a.csv"))
    assert [labels[file] for file in FILES[2:]] == [set(), set(), set(), {"c"}]


def test_healthy_rows_are_kept_even_if_no_image_has_two_findings(load):
    dm = load({"file": FILES, "a": [1, 0, 1, 0, "", 0], "b": [0, 1, 0, "", 0, 1]})
    assert dm.multi_label and dm.report.counts == {"train": 6}


def test_an_uncertain_mark_is_not_read_as_no(load):
    with pytest.raises(DataError, match="'a' .* holds '-1'"):
        load({"file": FILES, "a": [1, -1, "", 1, 1, 1], "b": [0, 1] * 3}).prepare_data()


def test_flags_do_not_compete_with_ids_that_count_up(load):
    columns = {"id": range(6), "covid": [1, 0] * 3, "flu": [0, 1] * 3, "is_valid": [0, 0, 1] * 2}
    assert labels_in(load(columns), "val") == {"2.png": "covid", "5.png": "flu"}


def test_a_test_set_with_only_blanks_has_no_labels(load):
    columns = {"a": [1, 1, 0, 0, "", ""], "b": [1, 0, 1, 0, "", ""]}
    dm = load({"file": FILES, **columns, "split": ["train"] * 4 + ["test"] * 2})
    assert dm.report.counts == {"train": 4, "predict": 2}


@pytest.mark.parametrize("training", ["train/", ""])
@pytest.mark.parametrize("rows", ["id,label\n1,2\n2,10\n3,1\n", "001.png,2\n002.png,10\n3.png,1\n"])
def test_class_folders_and_a_label_file_serve_different_splits(tmp_path, training, rows):
    names = [f"{training}{pet}/{n}.png" for pet in ("1", "10", "2") for n in (1, 3)]
    write(tmp_path, *names, "val/001.png", "val/002.png")
    dm = plain(tmp_path, {"val": put(tmp_path / "val.csv", rows)})
    assert dm.classes == ["1", "10", "2"]
    assert labels_in(dm) == {name: name.split("/")[-2] for name in names}
    assert labels_in(dm, "val") == {"val/001.png": "2", "val/002.png": "10"}
    assert list(reported(dm).values()) == ["missing"]


def test_a_test_folder_is_no_class_beside_a_labelled_validation_folder(tmp_path):
    write(tmp_path, "cat/a.png", "dog/b.png", "val/c.png", "test/d.png")
    dm = plain(tmp_path, {"val": put(tmp_path / "val.csv", "id,label\nc,dog\n")})
    assert dm.report.counts == {"train": 2, "val": 1, "predict": 1}


def test_validation_folders_keep_their_classes_beside_a_training_file(tmp_path):
    write(tmp_path, "train/a.png", "train/b.png", "val/dog/c.png", "test/batch1/d.png")
    dm = plain(tmp_path, put(tmp_path / "train.csv", "id,label\na,cat\nb,dog\n"))
    assert labels_in(dm, "val") == {"val/dog/c.png": "dog"}
    assert names_in(dm, "predict") == ["test/batch1/d.png"]


def test_each_file_may_have_its_own_name_for_the_labels(tmp_path):
    write(tmp_path, "a.png", "b.png", "c.png")
    put(tmp_path / "t.csv", "id,label,age\na,cat,1\nb,dog,2\n")
    put(tmp_path / "v.csv", "file,class\nc.png,dog\n")
    assert labels_in(plain(tmp_path, {"val": "v.csv", "train": "t.csv"}), "val") == {"c.png": "dog"}


@pytest.mark.parametrize(
    ("text", "labels"),
    [
        ("my pets/a b.png 0\r\nmy pets/c.png  1\r\n", ["0", "1"]),
        ("# by hand\na b.png tench, Tinca\nc.png shark, great\n", ["tench, Tinca", "shark, great"]),
    ],
)
def test_lines_of_a_path_and_a_label_are_read(tmp_path, text, labels):
    write(tmp_path, "my pets/a b.png", "my pets/c.png")
    assert list(labels_in(plain(tmp_path, put(tmp_path / "train.txt", text))).values()) == labels


@pytest.mark.parametrize("depth", [101, 900, 100_000])
@pytest.mark.parametrize("frame", ["%s", '{"0.png": %s}', '[{"image": %s, "label": "a"}]'])
def test_deeply_nested_json_is_refused_by_name(tmp_path, depth, frame):
    put(write(tmp_path, *FILES) / "deep.json", frame % ("[" * depth + "]" * depth))
    with pytest.raises(DataError, match=r"deep\.json.*nested"):
        plain(tmp_path, "deep.json").prepare_data()


@pytest.mark.parametrize("seed", range(40))
def test_whatever_is_planted_in_the_input_is_named(tmp_path, seed):
    rng = random.Random(seed)
    name = "zq" + "".join(rng.choices("abcdefgh", k=5))
    values = rng.choice(
        [[0, 1], ["x", "y y"], [0.5, 7.25], range(6), FILES, ["train", "val"], [""]]
    )
    cells = rng.choices(values, k=6)
    columns = [("file", FILES), (rng.choice(["label", "pet"]), PETS)]
    where = rng.choice(["column", "record", "document", "file"])
    if where == "column":
        columns.insert(rng.randrange(3), (name, cells))
    text, suffix = table(dict(columns)), "csv"
    if where in ("record", "document"):
        records = [{key: column[row] for key, column in columns} for row in range(6)]
        document = {"rows": records}
        (rng.choice(records) if where == "record" else document)[name] = rng.choice(
            [cells, "x", {}]
        )
        text, suffix = json.dumps(document), "json"
    if where == "file":
        folder = tmp_path / rng.choice(["", "more", "train", ".hidden_" + name])
        write(folder, f"{name}.png") if rng.random() < 0.5 else put(folder / f"{name}.dat", "?")
    dm = plain(write(tmp_path, *FILES), put(tmp_path / f"labels.{suffix}", text))
    try:
        said = str(dm.report)
    except DataError as error:
        said = str(error)
    assert name in said


def test_a_column_called_cls_does_not_displace_the_labels(load):
    dm = load({"file": FILES, "label": PETS, "cls": [0, 1] * 3})
    assert labels_in(dm) == EXPECTED
    assert "Unused column: 'cls'" in dm.summary()


def test_ignore_also_hides_a_roots_columns_of_pictures(tmp_path):
    write(tmp_path, *FILES, "mask.png")
    columns = {"image": FILES[::-1], "file": FILES, "mask": ["mask.png"] * 6, "label": PETS}
    dm = plain(put(tmp_path / "samples.csv", table(columns)), ignore=["image", "mask"])
    assert list(labels_in(dm).values()) == [EXPECTED[name] for name in sorted(FILES)]
