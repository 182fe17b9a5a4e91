import csv
import io

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from datamodules.errors import DataError
from datamodules.readers import delimited
from datamodules.readers.delimited import open_delimited

ROWS = [["a.jpg", "cat"], ["b.jpg", "big dog"], ["c.jpg", "cat"]]


def read(tmp_path, text, known=("file", "label"), **options):
    path = tmp_path / "table.csv"
    path.write_bytes(text.encode() if isinstance(text, str) else text)
    table = open_delimited(path, known)
    return table.columns, [cells for _, cells in table.rows(**options)]


@pytest.mark.parametrize(
    "text",
    [
        "file,label\na.jpg,cat\nb.jpg,big dog\nc.jpg,cat",
        "\ufefffile;label\r\na.jpg;cat\r\nb.jpg;big dog\r\nc.jpg;cat\r\n",
        "sep=;\nfile;label\na.jpg;cat\nb.jpg;big dog\nc.jpg;cat\n",
        "file\tlabel\ra.jpg\tcat\rb.jpg\tbig dog\rc.jpg\tcat\r",
        "My pets,\nExported,2024-01-02\n,\nfile,label\na.jpg,cat\n\nb.jpg,big dog\nc.jpg,cat\n,\n",
        "# Pets, all of them\nfile|label\na.jpg|cat\nb.jpg|big dog\nc.jpg|cat\n",
        'file , label\n a.jpg , cat\nb.jpg , "big dog" \nc.jpg , cat \n',
        "file,label\na.jpg,cat,\nfile,label\nb.jpg,big dog\nc.jpg,cat,,\n",
    ],
)
def test_a_table_reads_the_same_however_it_was_saved(tmp_path, text):
    assert read(tmp_path, text) == (["file", "label"], ROWS)


def test_a_title_is_passed_over_when_no_column_name_is_known(tmp_path):
    text = "My pets\n\nphoto;pet\n" + "".join(f"{a};{b}\n" for a, b in ROWS)
    assert read(tmp_path, text) == (["photo", "pet"], ROWS)


def test_a_value_that_looks_like_a_known_name_is_no_header(tmp_path):
    columns, rows = read(tmp_path, "photo,thing\na,box\nb,label\nc,label\n")
    assert (columns, len(rows)) == (["photo", "thing"], 3)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is empty"),
        ("file,label\na.jpg,caf\xe9\n".encode("cp1252"), "not UTF-8"),
        ("file,label\na.jpg,cat\n".encode("utf-16"), "not UTF-8"),
        ('file,label\na.jpg,"cat\nb.jpg,dog\n', "line 2: a quoted cell"),
        ("file,label\na.jpg,cat\nb.jpg,dog, big\nc.jpg,cat\n", "line 3: 3 cells"),
    ],
)
def test_a_broken_table_gets_an_error_that_names_the_cause(tmp_path, text, message):
    with pytest.raises(DataError, match=message):
        read(tmp_path, text)


CELLS = st.text('xy ,;|\t"\né', min_size=1).filter(str.strip)


@given(st.lists(st.tuples(CELLS, CELLS), min_size=1), st.sampled_from(",;\t|"))
def test_any_text_survives_a_round_trip(tmp_path_factory, rows, delimiter):
    # In TSV, a quoted cell whose lines look like whole rows is those rows.
    assume(delimiter != "\t" or not any("\t" in cell and "\n" in cell for r in rows for cell in r))
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter).writerows([("file", "label"), *rows])
    found = read(tmp_path_factory.mktemp("table"), text.getvalue(), strip=False)
    assert found == (["file", "label"], [list(row) for row in rows])


@pytest.mark.parametrize("cell", ["x" * 200, '"' + "x\n" * 200 + '"'])
def test_an_oversized_row_is_refused_by_its_line(tmp_path, monkeypatch, cell):
    sizes = {"MAX_CSV_ROW_BYTES": 100, "BLOCK_BYTES": 8, "SAMPLE_BYTES": 32, "_TAIL_BYTES": 4}
    for name, size in sizes.items():
        monkeypatch.setattr(delimited, name, size)
    with pytest.raises(DataError, match="table.csv, line 22: the row is longer than 100"):
        read(tmp_path, "file,label\n" + "a.jpg,cat\n" * 20 + f"b.jpg,{cell}\n")


def test_a_first_row_of_values_is_no_header(tmp_path):
    (tmp_path / "a.csv").write_text("My pets\n" + "".join(f"{a},{b}\n" for a, b in ROWS))
    table = open_delimited(
        tmp_path / "a.csv", ["label"], is_data=lambda cell: cell.endswith(".jpg")
    )
    assert table.columns == ["", ""] and [cells for _, cells in table.rows()] == ROWS


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("text,size\nx,1\ny,2\nTotal,3\n", "last row .* says 'Total'"),
        ("text,size\n,kg\nx,1\ny,2\n", "line 2: .* units"),
    ],
)
def test_a_row_of_totals_or_units_is_no_record(tmp_path, text, message):
    (tmp_path / "a.csv").write_text(text)
    with pytest.raises(DataError, match=message):
        list(open_delimited(tmp_path / "a.csv").records())


def test_a_fence_is_no_record_but_a_recurring_total_is(tmp_path):
    (tmp_path / "a.csv").write_text("```csv\ntext,size\ntotal,1\ny,2\ntotal,3\n```\n")
    records = open_delimited(tmp_path / "a.csv").records()
    assert [record["text"] for _, record in records] == ["total", "y", "total"]


def test_a_tab_beats_commas_that_fit_as_well(tmp_path):
    columns, rows = read(tmp_path, "a.jpg\tA child , running , here\nb.jpg\tA dog , wet , cold\n")
    assert len(columns) == 2 and rows == [["b.jpg", "A dog , wet , cold"]]
