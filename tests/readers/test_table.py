import csv
import io
import json

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from datamodules import DataError
from datamodules.readers import delimited
from datamodules.readers.cells import to_numbers
from datamodules.readers.table import read_table
from datamodules.sources.files import File

PETS = {"id": ["a.jpg", "b.jpg", "c.jpg"], "label": ["cat", "dog", "cat"]}
FRAME = pd.DataFrame(PETS)


def read(folder, name, text, **options):
    (folder / name).write_bytes(text.encode())
    return read_table(File.at(folder / name), **options).to_pydict()


@pytest.mark.parametrize(
    "content",
    [
        FRAME.to_dict("records"),
        PETS,
        FRAME.to_dict(),
        {"version": 1, "rows": FRAME.to_dict("records")},
        dict(zip(*PETS.values(), strict=True)),
        FRAME.set_index("id").to_dict("index"),
    ],
    ids=["records", "columns", "pandas", "under a key", "mapping", "mapping of records"],
)
def test_every_layout_of_json_gives_the_same_table(tmp_path, content):
    assert read(tmp_path, "a.json", json.dumps(content)) == PETS


def test_the_other_keys_of_a_document_are_named(tmp_path):
    (tmp_path / "a.json").write_text('{"rows": [{"a": {"b": 1}}, {"a": [2]}], "extra": 1}')
    table = read_table(File.at(tmp_path / "a.json"))
    assert table.schema.metadata == {b"unused_keys": b'["extra"]'}
    assert table["a"].to_pylist() == ['{"b": 1}', "[2]"]


def test_a_mapping_may_give_each_id_a_list(tmp_path):
    tags = {"a.jpg": ["x", "y", "z"], "b.jpg": ["u", "v", "w"]}
    expected = {"id": list(tags), "label": list(tags.values())}
    assert read(tmp_path, "a.json", json.dumps(tags)) == expected


@pytest.mark.parametrize("mark", [",", ", ", "\t", "   "])
def test_column_names_make_a_file_of_any_ending_a_table(tmp_path, mark):
    text = "".join(f"{name}{mark}{label}\n" for name, label in zip(*PETS.values(), strict=True))
    assert read(tmp_path, "a.data", text, column_names=list(PETS)) == PETS
    assert read(tmp_path, "b.data", f"id{mark}label\n{text}", column_names=list(PETS)) == PETS
    with pytest.raises(DataError, match="column_names has 3 names"):
        read(tmp_path, "a.data", text, column_names=list("abc"))


def test_a_tsv_with_lone_quotes_has_one_record_in_each_row(tmp_path):
    captions = ['"A sunset', "A cat", 'A nail of 5"', '"Stop" it says', "A dog", '"Never closed']
    text = "id\tcaption\n" + "".join(f"{n}.jpg\t{one}\n" for n, one in enumerate(captions))
    assert read(tmp_path, "a.tsv", text)["caption"] == captions


def test_a_long_cell_changes_no_global_limit(tmp_path):
    before = csv.field_size_limit()
    (tmp_path / "a.csv").write_text(f'id,text\n1,"{"x" * 2**18}"\n')
    ((_, cells),) = delimited.open_delimited(tmp_path / "a.csv").rows()
    assert len(cells[1]) == 2**18 and csv.field_size_limit() == before


CELLS = st.text('xy,"\n', min_size=1).map(lambda text: f"a{text}a")


@settings(max_examples=30, derandomize=True)
@given(st.lists(st.tuples(CELLS, CELLS), min_size=5, max_size=30), st.sampled_from(",\t"))
def test_blocks_end_only_between_rows(tmp_path_factory, rows, mark):
    text = io.StringIO()
    csv.writer(text, delimiter=mark).writerows([("left", "right"), *rows])
    folder, rows = tmp_path_factory.mktemp("table"), [*rows, ('5" nail', "b")]
    with pytest.MonkeyPatch.context() as patch:
        for name, size in {"BLOCK_BYTES": 16, "SAMPLE_BYTES": 12, "_TAIL_BYTES": 4}.items():
            patch.setattr(delimited, name, size)
        found = read(folder, "a.csv", f'{text.getvalue()}5" nail{mark}b\n')
        lines = [line for line, _ in delimited.open_delimited(folder / "a.csv").rows()]
    assert list(zip(*found.values(), strict=True)) == rows
    assert lines == (2 + np.cumsum([0, *(1 + "".join(r).count("\n") for r in rows[:-1])])).tolist()


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["1.250", "", "N/A"], [1.25, np.nan, np.nan]),
        (["1,2", "1.250,5"], [1.2, 1250.5]),
        (["1,200.5", "−3"], [1200.5, -3]),
        ([1, None], [1, np.nan]),
    ],
)
def test_numbers_are_read_by_the_marks_of_their_own_column(cells, expected):
    np.testing.assert_array_equal(to_numbers(pa.chunked_array([cells]), "Column 'a'"), expected)


@pytest.mark.parametrize(
    ("cells", "message"), [(["1", "3+"], r"'3\+' in row 2"), (["1,200", "3"], "'1,200'.*decimal=")]
)
def test_a_cell_that_is_no_plain_number_is_named(cells, message):
    with pytest.raises(DataError, match=f"Column 'a' holds {message}"):
        to_numbers(pa.array(cells), "Column 'a'")
