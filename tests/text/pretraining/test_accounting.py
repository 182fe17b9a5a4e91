import json

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from datamodules import DataError, TokenDataModule
from tests.text.pretraining.reading import in_order, read, stream_of

ROWS = [{"text": f"The fox {number}"} for number in range(6)]
IDS = np.arange(100, 200, dtype=np.uint16)


def written(path, rows):
    if path.suffix == ".jsonl":
        path.write_text("\n".join(map(json.dumps, rows)))
    else:
        getattr(pd.DataFrame(rows), f"to_{path.suffix[1:]}")(path, index=False)
    return path


@settings(max_examples=30)
@given(
    st.sampled_from(["list", ".jsonl", ".csv", ".parquet", "text folder", "ids folder", ".npz"]),
    st.from_regex(r"zq[a-z]{3,8}", fullmatch=True),
    st.sampled_from(["more text", 3, True]),
    st.integers(0, 5),
)
def test_an_unknown_field_or_file_is_named(tokenizer, tmp_path_factory, place, name, value, row):
    data = folder = tmp_path_factory.mktemp("planted")
    rows = [some | {name: value} if at == row else some for at, some in enumerate(ROWS)]
    if place.endswith("folder"):
        (folder / f"{name}.pkl").write_text("?")
        written(folder / "a.jsonl", ROWS) if "text" in place else IDS.tofile(folder / "a.bin")
    elif place == ".npz":
        np.savez(data := folder / "a.npz", ids=IDS, **{name: IDS})
    else:
        data = rows if place == "list" else written(folder / f"a{place}", rows)
    for _ in ("cold", "warm"):
        try:
            said = in_order(data, 8, tokenizer).summary()
        except DataError as error:
            said = str(error)
        assert name in said
    if data != folder:
        summary = in_order(data, 8, tokenizer, ignore=[name]).summary()
        assert f"Ignored as asked: {name!r}" in summary and summary.count(name) == 1


@pytest.mark.parametrize(
    ("column", "values", "message"),
    [
        ("content", ["other text"] * 6, "'text' or 'content' could be the text column"),
        ("part", ["train"] * 5 + ["test"], "'part'.*hold rows out"),
        ("loss_mask", [[1, 0]] * 6, "'loss_mask'"),
        ("exclude", [1, 0] * 3, "'exclude'"),
        ("Loss Mask", [[1, 0]] * 6, "'Loss Mask'"),
        ("doNotUse", [1, 0] * 3, "'doNotUse'"),
    ],
)
def test_a_column_that_changes_what_is_learned_is_refused(tokenizer, column, values, message):
    rows = [row | {column: value} for row, value in zip(ROWS, values, strict=True)]
    with pytest.raises(DataError, match=message):
        read(rows, 8, tokenizer)
    assert read(rows, 8, tokenizer, ignore=[column]) == read(ROWS, 8, tokenizer)


def test_harmless_columns_are_only_named(tokenizer):
    topics = ["test", "train", "fox"] * 2
    rows = [row | {"split": "train", "topic": t} for row, t in zip(ROWS, topics, strict=True)]
    summary = in_order(rows, 8, tokenizer).summary()
    assert "Unused column: 'topic'" in summary and "Text column: 'text'" in summary


@pytest.mark.parametrize("pattern", ["", "*.bin"])
def test_files_are_split_by_their_names_and_empty_ones_are_named(tmp_path, pattern):
    for name, ids in {
        "training": IDS,
        "testing": IDS + 100,
        "dev": IDS + 200,
        "z": IDS[:0],
    }.items():
        ids.tofile(tmp_path / f"{name}.bin")
    data = in_order(tmp_path / pattern)
    loaders = data.train_dataloader(), data.test_dataloader(), data.val_dataloader()
    assert [stream_of(loader)[0] for loader in loaders] == [100, 200, 300]
    assert all(said in data.summary() for said in ("testing.bin", "z.bin", "header: uint16"))
    assert "Unused file: '" + str(tmp_path / "dev.bin") in in_order(tmp_path, val=IDS).summary()
    with pytest.raises(DataError, match="z.bin is empty"):
        read(tmp_path / "z.bin")


def test_arguments_that_would_do_nothing_are_refused(tokenizer, tmp_path):
    np.save(tmp_path / "ids.npy", IDS)
    (tmp_path / "a.txt").write_text("The fox\nThe dog")
    for data, options, message in [
        (tmp_path / "ids.npy", {"dtype": "int32"}, "holds uint16, but dtype is int32"),
        (IDS, {"text_column": "text"}, "text_column is for"),
        (ROWS, {"separator": "\n"}, "separator is for"),
        (ROWS, {"dtype": "uint16"}, "dtype is for"),
        (tmp_path / "a.txt", {"separator": r"\n"}, "separates nothing"),
        (tmp_path / "a.txt", {"isolate_documents": True}, "isolate nothing.*separator"),
        (IDS, {"isolate_documents": True}, "stop id 1 never occurs"),
    ]:
        with pytest.raises(DataError, match=message):
            read(data, 8, tokenizer, **options)


def test_documents_on_both_sides_of_the_split_are_in_the_summary(tokenizer):
    rng = np.random.default_rng(0)
    documents = [" ".join(map(str, rng.integers(1000, size=20))) for _ in range(50)]
    assert "duplicates" not in TokenDataModule(documents, 16, tokenizer).summary()
    repeated = [*documents, *documents[:3]]
    assert "3 of 6 val documents" in TokenDataModule(repeated, 16, tokenizer).summary()
    dropped = TokenDataModule(repeated, 16, tokenizer, drop="near duplicate")
    assert "flatter" not in dropped.summary()
    tested = TokenDataModule(documents, 16, tokenizer, test=documents[:1])
    assert "flagged 1 overlap" in tested.summary()


@pytest.mark.parametrize(
    ("copies", "options"),
    [(1, {}), (40, {}), (40, {"fold": 1, "num_folds": 5}), (2, {"weights": [1, 1]})],
)
def test_no_repeated_document_is_both_trained_and_validated_on(tokenizer, copies, options):
    rng = np.random.default_rng(0)
    documents = [" ".join(map(str, rng.integers(1000, size=12))) for _ in range(40)]
    numbers = [*range(40), *range(copies)] * (2 if "weights" in options else 1)
    texts = [documents[number] for number in numbers]
    data = TokenDataModule(
        [texts[:42], texts[42:]] if "weights" in options else texts, 16, tokenizer, **options
    )
    kept = data.prepared.viewer.items["train"].data
    whole = data.parts["train"].data
    owners = np.repeat(np.arange(len(texts)), kept.lengths)
    has_text = np.diff(owners, append=-1) == 0  # A stop token alone gives nothing away.
    windows = np.concatenate(
        [
            first + np.arange(len(stream.tokens)) // 16
            for stream, first in zip(whole.streams, whole.first_rows, strict=False)
        ]
    )
    trained, validated = (
        set(owners[has_text & np.isin(windows, data.parts[split].rows.array())])
        for split in ("train", "val")
    )
    assert validated and len(trained) > len(texts) / 2
    assert not [(a, b) for a in trained for b in validated if a != b and numbers[a] == numbers[b]]
