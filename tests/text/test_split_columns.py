"""Columns of chats, pairs and documents decide the split as those of any other table do."""

import json

import numpy as np
import pytest

from datamodules import ChatSFTDataModule, DataError, PreferenceDataModule, TokenDataModule
from datamodules.readers import json_rows
from tests.text.quality.support import prose
from tests.text.support import chat, numbered_chats, trained, usual_tokenizer

COUNT = 40
ROWS = {
    "chats": lambda n: {"prompt": prose(n, 6), "completion": prose(n + 99, 6)},
    "pairs": lambda n: {
        "prompt": prose(n, 6),
        "chosen": prose(n + 99, 6),
        "rejected": prose(n + 199, 6),
    },
    "documents": lambda n: {"text": prose(n, 12)},
}


@pytest.fixture(params=ROWS)
def make(request, monkeypatch):
    """Makes a DataModule of rows that have these further cells. They span several chunks."""
    monkeypatch.setattr(json_rows, "CHUNK_ROWS", 16)

    def make(cells=lambda n: {}, data=None, **options):
        rows = [ROWS[request.param](n) | cells(n) for n in range(COUNT)]
        data = data(rows) if data else rows
        if request.param == "documents":
            return TokenDataModule(data, 16, usual_tokenizer(), num_workers=0, **options)
        module = ChatSFTDataModule if request.param == "chats" else PreferenceDataModule
        return module(data, usual_tokenizer(), num_workers=0, **options)

    return make


def records(data, split):
    part = data.parts[split]
    return part.data.records_in(part.rows.array()).tolist()


def test_a_conventional_column_gives_the_splits(make):
    data = make(lambda n: {"split": ("train", "Valid", "test", "predict", None)[n % 5]})
    assert [records(data, split) for split in ("val", "test", "predict")] == [
        list(range(first, COUNT, 5)) for first in (1, 2, 3)
    ]
    assert records(data, "train") == [n for n in range(COUNT) if n % 5 in (0, 4)]
    assert "Split column: 'split'" in data.summary() and "Unused" not in data.summary()
    assert not data.report.flagged and len(list(data.val_dataloader()))


def test_a_flag_that_only_some_rows_have_holds_them_out(make):
    data = make(lambda n: {"is_test": True} if n > 35 else {}, val_split=0)
    assert records(data, "test") == [36, 37, 38, 39] and len(records(data, "train")) == 36


def test_is_valid_is_judged_by_all_rows_and_not_by_a_chunk(make):
    assert records(make(lambda n: {"is_valid": n >= 32}), "val") == list(range(32, COUNT))
    with pytest.raises(DataError, match="true in most rows"):
        make(lambda n: {"is_valid": n >= 4}).prepare_data()
    assert len(records(make(lambda n: {"is_valid": n >= 4}, split_column="is_valid"), "val")) == 36


@pytest.mark.parametrize(("name", "marks"), [("part", ("train", "test")), ("test", (0, 1))])
def test_a_column_that_holds_rows_out_stops_the_run_until_it_is_named_or_ignored(make, name, marks):
    def cells(n):
        return {name: marks[n > 35]}

    with pytest.raises(DataError, match=f"split_column='{name}'.*ignore="):
        make(cells).prepare_data()
    assert records(make(cells, split_column=name), "test") == [36, 37, 38, 39]
    assert len(records(make(cells, ignore=[name], val_split=0), "train")) == COUNT


def test_a_column_of_unit_tests_holds_no_rows_out():
    rows = [{"text": prose(n, 12), "test": f"assert f({n})"} for n in range(COUNT)]
    assert len(records(TokenDataModule(rows, 16, usual_tokenizer(), val_split=0), "train")) == COUNT


@pytest.mark.parametrize(("cell", "message"), [("test", "gives no row"), ("maths", "'maths'")])
def test_a_split_column_that_leaves_no_training_data_names_its_remedy(make, cell, message):
    with pytest.raises(DataError, match=rf"{message}.*ignore=\['subset'\]"):
        make(lambda n: {"subset": cell}).prepare_data()
    data = make(lambda n: {"subset": cell}, ignore=["subset"], val_split=0)
    assert len(records(data, "train")) == COUNT


def test_rows_marked_for_a_split_that_has_its_own_data_are_not_trained_on(make):
    own = make(data=lambda rows: rows[:2]).given_arguments["data"]
    data = make(lambda n: {"split": "val" if n < 5 else "train"}, val=own)
    assert records(data, "train") == list(range(5, COUNT)) and records(data, "val") == [0, 1]
    assert "skipped 5 other split" in data.summary()


@pytest.mark.parametrize(
    ("cells", "options"),
    [
        (lambda n: {"patient_id": n % 10}, {}),
        (lambda n: {"a": n % 2, "b": f"x{n % 5}"}, {"group_by": ["a", "b"]}),
        (lambda n: {"group": n % 10}, {"fold": 1, "num_folds": 5}),
    ],
)
def test_a_group_stays_on_one_side(make, cells, options):
    data = make(cells, **options)
    train, val = records(data, "train"), records(data, "val")
    assert val and sorted(train + val) == list(range(COUNT))
    assert not {n % 10 for n in train} & {n % 10 for n in val}


def test_a_column_of_folds_is_numbered_through_all_chunks(make):
    data = make(lambda n: {"cv": "dcba"[n // 10]}, fold_column="cv", fold=1)
    assert records(data, "val") == list(range(20, 30)) and len(records(data, "train")) == 30


def test_a_named_column_that_no_row_has_is_refused(make):
    with pytest.raises(DataError, match="group_by='patent', but the columns .*'patient'"):
        make(lambda n: {"patient": n}, group_by="patent").prepare_data()


def test_a_file_without_a_header_takes_column_names(make, tmp_path):
    def written(rows):
        (tmp_path / "rows.data").write_text("".join(",".join(r.values()) + "\n" for r in rows))
        return tmp_path / "rows.data"

    usual = make(shuffle=False)
    named = make(data=written, column_names=list(usual.given_arguments["data"][0]), shuffle=False)
    for ours, theirs in zip(named.train_dataloader(), usual.train_dataloader(), strict=True):
        assert ours["labels"].equal(theirs["labels"])


@pytest.mark.parametrize("spelling", ["list", "range"])
def test_shards_that_grow_in_number_keep_one_cache(make, tmp_path, spelling):
    for count in (2, 4):

        def shards(rows, count=count):
            paths = [tmp_path / f"part-{n}.jsonl" for n in range(count)]
            for n, path in enumerate(paths):
                path.write_text("\n".join(map(json.dumps, rows[10 * n :][:10])))
            return paths if spelling == "list" else tmp_path / f"part-{{0..{count - 1}}}.jsonl"

        data = make(data=shards, cache_dir=tmp_path / "cache", val_split=0)
        assert len(records(data, "train")) == 10 * count
    assert len({path.parents[1] for path in tmp_path.glob("cache/*/*/ids.npy")}) == 1


def test_token_files_have_no_columns_to_name():
    with pytest.raises(DataError, match="group_by is for rows with columns"):
        TokenDataModule(np.arange(99), 8, group_by="a").prepare_data()


def test_convert_need_not_pass_the_split_on():
    rows = [{"q": prose(n, 5), "a": "Yes.", "split": ("train", "test")[n > 7]} for n in range(10)]
    data = ChatSFTDataModule(rows, usual_tokenizer(), convert=lambda r: chat(r["q"], r["a"]))
    assert records(data, "test") == [8, 9]


def test_a_row_marked_for_prediction_may_be_a_bare_prompt():
    rows = [*numbered_chats(3), {"prompt": "Why?", "split": "predict"}]
    assert records(ChatSFTDataModule(rows, usual_tokenizer()), "predict") == [3]


def test_a_logs_usage_is_no_split():
    rows = [row | {"usage": {"total_tokens": 9}} for row in numbered_chats(3)]
    assert len(trained(ChatSFTDataModule(rows, usual_tokenizer(), val_split=0))) == 3


def test_chats_that_open_alike_link_their_groups():
    rows = [chat(prose(n // 2, 5), prose(n + 99, 9)) | {"group": n} for n in range(COUNT)]
    held_out = records(ChatSFTDataModule(rows, usual_tokenizer(), val_split=0.3), "val")
    assert set(np.bincount(np.array(held_out) // 2)) == {0, 2}


def test_a_file_given_as_val_is_not_trained_on_as_part_of_its_folder(tmp_path):
    for number, name in enumerate(("a", "b")):
        np.save(tmp_path / name, np.full(16, number))
    data = TokenDataModule(tmp_path, 8, val=tmp_path / "b.npy")
    assert [batch["input_ids"].unique().tolist() for batch in data.train_dataloader()] == [[0]]
