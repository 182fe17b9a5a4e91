"""Files as people save them give the same rows."""

import bz2
import csv
import gzip
import json
import lzma

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from datamodules import DataError
from datamodules.common.limits import MAX_ROW_BYTES
from datamodules.readers import json_rows
from datamodules.readers.json_rows import Unreadable
from datamodules.readers.origins import find_origins
from datamodules.sources.files import File
from datamodules.sources.ledger import Ledger

ROWS = [{"prompt": f'q{i}, "é" 中\u2028', "completion": f" a{i}\n]"} for i in range(5)]
LINES = [json.dumps(row, ensure_ascii=False) for row in ROWS]
JSONL = "\n".join(LINES).encode()


def numbered_rows(data, split="train"):
    origins = find_origins(data)[split]
    return [pair for origin in origins for chunk in origin.chunks(["text"]) for pair in chunk]


def rows_of(data, split="train"):
    return [row for _, row in numbered_rows(data, split)]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("plain.jsonl", JSONL),
        ("windows.jsonl", b"\xef\xbb\xbf" + JSONL.replace(b"}\n", b"}\r\n\r\n") + b"\r\n  \r\n"),
        ("joined.jsonl", JSONL.replace(b"}\n", b"}\n\xef\xbb\xbf")),
        ("lines.json", JSONL),
        ("array.jsonl", json.dumps(ROWS, indent=1).encode()),
        ("array.json", b"\xef\xbb\xbf" + json.dumps(ROWS).encode()),
        ("one a line.json", f"[{LINES[0]},\n{(',' + chr(10)).join(LINES[1:])},\n]".encode()),
        ("joined.json", (json.dumps(ROWS[:2], indent=1) + json.dumps(ROWS[2:], indent=1)).encode()),
        ("wrapped.json", json.dumps({"version": 1, "data": ROWS, "more": [1]}, indent=2).encode()),
        ("indented.jsonl", "\n".join(json.dumps(row, indent=2) for row in ROWS).encode()),
        ("a.jsonl.gz", gzip.compress(JSONL)),
        ("a.JSONL.bz2", bz2.compress(JSONL)),
        ("a.json.xz", lzma.compress(json.dumps(ROWS).encode())),
        ("a.jsonl.zst", pa.compress(JSONL, "zstd", asbytes=True)),
        ("a.jsonl.zstd", pa.compress(JSONL, "zstd", asbytes=True) + pa.compress(b"", "zstd", True)),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_every_way_of_saving_json_gives_the_same_rows(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    assert rows_of(tmp_path / name) == ROWS


def test_tables_and_objects_in_memory_give_the_same_rows(tmp_path):
    with (tmp_path / "a.csv").open("w", encoding="utf-8-sig", newline="") as file:
        csv.writer(file, delimiter=";").writerows([ROWS[0], *(row.values() for row in ROWS)])
    (tmp_path / "b.csv.gz").write_bytes(gzip.compress((tmp_path / "a.csv").read_bytes()))
    pq.write_table(pa.Table.from_pylist(ROWS), tmp_path / "c.parquet")
    for data in (*tmp_path.iterdir(), ROWS, pd.DataFrame(ROWS)):
        assert rows_of(data) == ROWS
    assert rows_of(str(tmp_path / "*.csv*")) == rows_of([tmp_path / "a.csv"] * 2) == ROWS * 2


def test_a_dataset_dict_or_a_folder_keeps_its_own_splits(tmp_path):
    datasets = pytest.importorskip("datasets")
    halves = {"train": ROWS[:3], "validation": ROWS[3:]}
    both = datasets.DatasetDict({k: datasets.Dataset.from_list(v) for k, v in halves.items()})
    both.save_to_disk(tmp_path / "saved")
    (tmp_path / "files").mkdir()
    for name, rows in {**halves, "._train": [1]}.items():
        (tmp_path / "files" / f"{name}.json").write_text(json.dumps(rows))
    for data in (both, tmp_path / "saved", tmp_path / "files"):
        assert (rows_of(data), rows_of(data, "val")) == (ROWS[:3], ROWS[3:])


@pytest.mark.parametrize(
    ("asked", "expected"),
    [
        ("train", {"train": ["chats", "test_pilots"], "val": ["val"], "test": ["chats_test"]}),
        ("train", {"train": ["cooking", "test_pilots", "web_dev"]}),
        ("train", {"train": ["a_train"], "val": ["a_dev"]}),
        ("train", {"train": ["a"], "test": ["test-00000-of-00002"]}),
        ("train", {"train": ["test"]}),
        ("train", {"train": ["training"], "val": ["Evaluation"], "test": ["testing"]}),
        ("train", {"train": ["price_pred", "trainset"], "test": ["holdout"], None: ["predict"]}),
        ("val", {"val": ["test"], None: ["train"]}),
    ],
)
def test_held_out_files_stay_apart_even_if_no_file_names_the_split(asked, expected, tmp_path):
    for name in set().union(*expected.values()):
        (tmp_path / f"{name}.jsonl").write_bytes(JSONL)
    found = find_origins(tmp_path, asked)
    stems = {
        split: [origin.file.name.removesuffix(".jsonl") for origin in some]
        for split, some in found.items()
    }
    assert stems == {split: names for split, names in expected.items() if split}


def test_a_hub_name_goes_to_the_datasets_library(monkeypatch):
    datasets = pytest.importorskip("datasets")
    hub = {"someone/chats": datasets.DatasetDict(train=datasets.Dataset.from_list(ROWS))}
    monkeypatch.setattr(datasets, "load_dataset", hub.__getitem__)
    assert rows_of("someone/chats") == ROWS


def test_parquet_does_not_give_one_tool_the_parameters_of_another(tmp_path):
    rows = [{"tools": [{"name": name, "parameters": {name: {"type": "string"}}}]} for name in "ab"]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "a.parquet")
    assert rows_of(tmp_path / "a.parquet") == rows


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        (b'{"prompt": "cut', "not valid JSON"),
        (b"[broken", "not valid JSON"),
        (b'{"a": 1} {"b": 2}', "more follows"),
        (b'{"a": [{"b": 1, "b": 2}]}', "the key 'b' twice"),
        (b'{"prompt": "caf\xe9"}', "not UTF-8"),
        (b"[" * 100_000, "too deeply"),
        (b'{"a": "' + b"x" * (MAX_ROW_BYTES + 2**21) + b'"}', "larger than 8 MiB"),
    ],
    ids=range(7),
)
@pytest.mark.parametrize("at", [0, 2])
def test_a_broken_line_costs_no_other_row(tmp_path, line, reason, at):
    lines = JSONL.split(b"\n")
    (tmp_path / "a.jsonl").write_bytes(b"\n".join([*lines[:at], line, *lines[at:]]))
    found = numbered_rows(tmp_path / "a.jsonl")
    assert [number for number, _ in found] == [1, 2, 3, 4, 5, 6]
    broken = found.pop(at)[1]
    assert isinstance(broken, Unreadable) and reason in broken.reason
    assert [row for _, row in found] == ROWS


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.json", b'[\n {"a": 1},\n {"a": oops},\n {"a": 3}\n]', "line 3 is not valid JSON"),
        ("a.json", b'[\n {"a": 1},\n', "ends too early"),
        ("a.json", b'[\n {"a": "caf\xe9"}]', "not UTF-8"),
        ("a.json", b'[\n {"a": "' + b"x" * 2 * MAX_ROW_BYTES + b'"}]', "larger than 8 MiB"),
        ("a.jsonl.gz", gzip.compress(JSONL)[:-20], "cannot be read"),
        ("a.parquet", b"not parquet", "cannot be read as parquet"),
        ("a.jsonl.zst", b"not zstd", "cannot be read"),
        ("a.csv", b"prompt,prompt\na,a\na,b\n", "two columns called 'prompt'.*line 3"),
        ("a.jsonl", b"", "a.jsonl is empty"),
        ("a.json", b"\xef\xbb\xbf[ ]\r\n", "a.json is empty"),
        ("a.jsonl.gz", gzip.compress(b"\n"), "a.jsonl.gz is empty"),
        ("a.csv", b"prompt,completion\n", "a.csv is empty"),
    ],
    ids=range(12),
)
def test_a_damaged_file_is_an_error_that_names_the_cause(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(DataError, match=message):
        rows_of(tmp_path / name)


@given(
    st.lists(
        st.dictionaries(st.text("ab", max_size=3), st.text('a"]\n,\\é', max_size=30)),
        min_size=2,
        max_size=9,
    ),
    st.sampled_from([None, 1]),
    st.integers(3, 40),
)
def test_an_array_read_in_small_blocks_gives_its_rows_and_their_lines(
    tmp_path_factory, rows, indent, block
):
    path = tmp_path_factory.getbasetemp() / "array.json"
    path.write_text(json.dumps(rows, indent=indent))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_rows, "CHUNK_BYTES", block)
        numbers, found = zip(*numbered_rows(path), strict=True)
    assert list(found) == rows
    starts = [n for n, line in enumerate(path.read_text().split("\n"), 1) if line[:2] == " {"]
    assert list(numbers) == (starts if indent else list(range(1, len(rows) + 1)))


def test_the_summary_names_what_a_folder_holds_besides_training_rows(tmp_path):
    for name in ("training.jsonl", "testing.jsonl", "notes.md"):
        (tmp_path / name).write_bytes(JSONL)
    (tmp_path / "more.jsonl").touch()
    for data in (tmp_path, str(tmp_path / "*.jsonl")):
        find_origins(data, ledger=(ledger := Ledger()))
        said = "\n".join(ledger.sentences())
        assert f"Test split: '{tmp_path / 'testing.jsonl'}'" in said and "more.jsonl" in said
        assert ("notes.md" in said) == (data == tmp_path)
        assert rows_of(data) == rows_of(data, "test") == ROWS


def test_repeated_and_unnamed_columns_lose_nothing(tmp_path):
    (tmp_path / "a.csv").write_text(",text,,text,\n0,a,x,a,\n1,b,y,b,\n")
    assert rows_of(tmp_path / "a.csv")[0] == {"column 1": "0", "text": "a", "column 3": "x"}
    pq.write_table(pa.table([["a"], ["b"]], names=["text", "text"]), tmp_path / "a.parquet")
    for data in (tmp_path / "a.parquet", pd.DataFrame([["a", "b"]], columns=["text", "text"])):
        with pytest.raises(DataError, match="2 columns called 'text'"):
            rows_of(data)


def test_json_cells_that_datasets_wrote_give_the_rows_of_the_jsonl(tmp_path):
    datasets = pytest.importorskip("datasets", minversion="5")
    call = {"role": "assistant", "content": None, "tool_calls": [{"arguments": {"a": None}}]}
    rows = [{"messages": [{"role": "user", "content": "7"}, call], "meta": {"tags": ["1", 2]}}]
    kinds = {"messages": datasets.List(datasets.Json()), "meta": {"tags": datasets.Json()}}
    dataset = datasets.Dataset.from_list(rows, features=datasets.Features(kinds))
    dataset.to_parquet(tmp_path / "a.parquet")
    dataset.save_to_disk(tmp_path / "saved")
    assert rows_of(tmp_path / "a.parquet") == rows_of(tmp_path / "saved") == rows


@pytest.mark.parametrize("keep_in_memory", [False, True])
def test_a_data_set_saved_again_under_its_old_fingerprint_has_a_new_stamp(tmp_path, keep_in_memory):
    datasets = pytest.importorskip("datasets")
    stamps = []
    for text in ("old", "new"):
        dataset = datasets.Dataset(pa.table({"text": [text]}), fingerprint="same")
        dataset.save_to_disk(tmp_path)
        loaded = datasets.load_from_disk(tmp_path, keep_in_memory=keep_in_memory)
        stamps.append([find_origins(data)["train"][0].stamp for data in (tmp_path, loaded)])
    assert stamps[0][0] != stamps[1][0] and stamps[0][1] != stamps[1][1]


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (b'\xef\xbb\xbf{"a.jpg": "cat"}\r\n', [{"a.jpg": "cat"}]),
        (JSONL, ROWS),
        (b" \n", "is empty"),
        (b'{"a": 1}\n{"a": oops}', "line 2 is not valid JSON"),
        (b'{"a.jpg": "cat", "a.jpg": "dog"}', "the key 'a.jpg' twice"),
        (b"[" * 100_000, "too deeply"),
        (b'{"a":' * 200 + b"1" + b"}" * 200, "too deeply"),
    ],
    ids=range(7),
)
def test_a_whole_json_file_gives_its_values_or_a_named_error(tmp_path, content, expected):
    (tmp_path / "a.json").write_bytes(content)
    if isinstance(expected, str):
        with pytest.raises(DataError, match=f"a.json.*{expected}"):
            json_rows.read_json(File.at(tmp_path / "a.json"))
    else:
        assert json_rows.read_json(File.at(tmp_path / "a.json")) == expected


def test_an_object_in_a_row_does_not_look_like_an_empty_cell():
    (row,) = rows_of([{"image": object(), "note": pd.NA, "date": pd.NaT}])
    assert row == {"image": {"object": "object"}, "note": None, "date": None}


def test_long_rows_come_in_small_chunks_and_oversized_parquet_is_refused(tmp_path, monkeypatch):
    (tmp_path / "a.csv").write_text("text\n" + ("x" * 2**21 + "\n") * 3)
    (origin,) = find_origins(tmp_path / "a.csv")["train"]
    assert [len(chunk.rows) for chunk in origin.chunks(())] == [2, 1]
    monkeypatch.setattr("datamodules.common.limits.MAX_PARQUET_ROW_BYTES", 1000)
    pq.write_table(pa.table({"text": ["x" * 5000]}), tmp_path / "a.parquet")
    with pytest.raises(DataError, match="a.parquet has rows of about"):
        rows_of(tmp_path / "a.parquet")


def test_a_name_that_only_mentions_a_split_is_not_trained_on_beside_a_training_file(tmp_path):
    for name in ("train.jsonl", "test_hard.jsonl"):
        (tmp_path / name).write_bytes(JSONL)
    with pytest.raises(DataError, match="test_hard.jsonl lies beside train.jsonl.*as a list"):
        find_origins(tmp_path)
    assert rows_of([tmp_path / "train.jsonl"]) == ROWS


def test_a_file_that_may_be_a_test_set_is_not_trained_on_unasked(tmp_path):
    paths = [tmp_path / name for name in ("cooking.jsonl", "gsm8k_test.jsonl")]
    for path in paths:
        path.write_bytes(JSONL)
    with pytest.raises(DataError, match=r"gsm8k_test\.jsonl may be held-out data"):
        find_origins(tmp_path)
    assert len(find_origins(paths)["train"]) == 2


def test_the_summary_names_a_training_file_that_mentions_a_split(tmp_path):
    for name in ("cooking.jsonl", "web_dev.jsonl"):
        (tmp_path / name).write_bytes(JSONL)
    assert list(find_origins(tmp_path, ledger=(ledger := Ledger()))) == ["train"]
    assert "gives no split: 'web_dev.jsonl'" in ledger.sentences()[0]


def test_any_word_of_a_dataset_dicts_key_gives_its_split():
    datasets = pytest.importorskip("datasets")
    halves = {"train": ROWS[:3], "validation_matched": ROWS[3:]}
    both = datasets.DatasetDict({k: datasets.Dataset.from_list(v) for k, v in halves.items()})
    assert (rows_of(both), rows_of(both, "val")) == (ROWS[:3], ROWS[3:])


def test_hive_partitions_and_column_names_give_columns(tmp_path):
    frame = pd.DataFrame({"text": ["a", "b"], "region": ["far north", "south"]})
    frame.to_parquet(tmp_path / "parts", partition_cols=["region"])
    assert rows_of(tmp_path / "parts") == frame.to_dict("records")
    (tmp_path / "a.data").write_text("a\tfar north\nb\tsouth\n")
    (origin,) = find_origins(tmp_path / "a.data", column_names=["text", "region"])["train"]
    assert [row for chunk in origin.chunks(()) for _, row in chunk] == frame.to_dict("records")


@pytest.mark.parametrize("nested", [False, True])
def test_a_small_parquet_file_that_decodes_to_gigabytes_is_refused(tmp_path, nested):
    count = 20_000
    column = pa.DictionaryArray.from_arrays(pa.array([0] * count), pa.array(["x" * 2**20]))
    if nested:
        column = pa.ListArray.from_arrays(list(range(count + 1)), column)
    pq.write_table(pa.table({"text": column}), tmp_path / "a.parquet", store_schema=False)
    with pytest.raises(DataError, match="a.parquet would decode to over 1,000 times its size"):
        rows_of(tmp_path / "a.parquet")


_PIECES = st.sampled_from(
    ["1", "-0", "1e400", "1" * 30, "NaN", '":"', r'"\u003a"', r'"\ud800"', '"\t"', '"é"', "[", ""]
)


def _objects(values):
    fields = st.lists(st.tuples(st.sampled_from("ab:"), values), max_size=3)
    return fields.map(lambda some: "{" + ",".join(f'"{key}" :{v}' for key, v in some) + "}")


@given(st.lists(_objects(_PIECES | _objects(_PIECES)).map(str.encode), min_size=1, max_size=2))
@example([rb'{"a": 1, "a": "\u003a"}'])
def test_a_chunk_gives_what_its_lines_give_one_by_one(lines):
    rows = [row for _, row in json_rows.Chunk(range(len(lines)), lines)]
    assert repr(rows) == repr(list(map(json_rows.parse_line, lines)))
