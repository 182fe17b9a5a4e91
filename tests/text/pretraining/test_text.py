import copy
import gc
import gzip
import json
from itertools import islice

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from datamodules import DataError
from datamodules.readers import json_rows
from datamodules.text.pretraining import documents as reading
from datamodules.text.pretraining.documents import DocumentBuilder
from tests.text.pretraining.conftest import TEXT
from tests.text.pretraining.reading import in_order, read, stream_of
from tests.training import as_bytes

DOCUMENTS = ["The lazy dog.", "你好，世界", "nobody minded\nthe fox"]
JOINED = "".join(f"{document}<|end|>" for document in DOCUMENTS)


def decoded(data, tokenizer, **options):
    return tokenizer.decode(read(data, 4096, tokenizer, **options))


def test_every_source_of_text_gives_documents_with_stop_tokens(tokenizer, tmp_path):
    import datasets

    rows = [{"id": at, "text": document} for at, document in enumerate(DOCUMENTS)]
    (tmp_path / "a.jsonl.gz").write_bytes(gzip.compress("\n".join(map(json.dumps, rows)).encode()))
    pd.DataFrame(rows).to_csv(tmp_path / "a.csv")
    (tmp_path / "joined.txt").write_bytes(JOINED.replace("\n", "\r\n").encode("utf-8-sig"))
    (tmp_path / "folder").mkdir()
    for number, document in zip((1, 2, 10), DOCUMENTS, strict=True):
        (tmp_path / "folder" / f"{number}.txt").write_text(document, "utf-8")
    dataset = datasets.Dataset.from_list(rows)
    sources = [*tmp_path.iterdir(), DOCUMENTS, rows, pd.Series(DOCUMENTS), dataset, dataset["text"]]
    for data in sources:
        assert decoded(data, tokenizer) == JOINED
    renamed = dataset.rename_column("text", "prose")
    assert decoded(renamed, tokenizer, text_column="prose") == JOINED
    assert decoded(renamed["prose"], tokenizer) == JOINED
    with pytest.raises(DataError, match=r"only \['id', 'prose'\].*text_column"):
        decoded(renamed, tokenizer)
    with pytest.raises(DataError, match="needs a tokenizer"):
        read(tmp_path / "joined.txt")


@given(st.lists(st.integers(0, 200), min_size=1, max_size=5), st.integers(12, 60))
def test_reading_a_file_in_pieces_changes_no_id(tokenizer, tmp_path_factory, sizes, piece):
    documents = [(TEXT * 3)[:size] for size in [*sizes, 5, 3]]
    path = tmp_path_factory.mktemp("text") / "corpus.txt"
    path.write_text("=====".join(documents))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(reading, "_PASSAGE_CHARACTERS", piece + 20)
        ids = read(path, 4096, tokenizer, separator="=====")
    assert ids == tokenizer.encode("".join(f"{d}<|end|>" for d in documents if d))


def test_a_special_token_spelled_out_in_a_document_stays_text(tokenizer):
    documents = ["a dog", "write <|end|> or <s> there", "a fox"]
    ids = read(documents, 4096, tokenizer)
    assert tokenizer.decode(ids) == "<|end|>".join([*documents, ""])
    assert (ids.count(tokenizer.eos_token_id), ids.count(tokenizer.bos_token_id)) == (3, 0)
    assert tokenizer.encode("<|end|>") == [tokenizer.eos_token_id]


def test_documents_open_with_the_token_that_the_tokenizer_adds(tokenizer):
    opening = copy.deepcopy(tokenizer)
    opening.add_bos_token = True
    assert decoded(["a b", "c"], opening) == "<s>a b<|end|><s>c<|end|>"
    (batch,) = in_order(["a b", "c"], 16, opening, isolate_documents=True).train_dataloader()
    firsts = batch["input_ids"][batch["position_ids"] == 0]
    assert firsts[:2].tolist() == [opening.bos_token_id] * 2


def test_bad_rows_are_named_and_the_text_is_tokenised_once(tokenizer, tmp_path, monkeypatch):
    lines = [json.dumps({"text": document}) for document in DOCUMENTS]
    bad = ['{"text": "cut', '{"text": " "}', '{"text": "\\ud800"}']
    path = tmp_path / "corpus.jsonl"
    path.write_text("\n".join([*lines, *bad]))
    read(path, 4096, tokenizer)
    monkeypatch.setattr(reading.BatchEncoder, "encode", None)
    data = in_order(path, 2048, tokenizer)
    assert tokenizer.decode(stream_of(data.train_dataloader())) == JOINED
    assert [issue.item for issue in data.report.dropped] == [f"{path}:4", f"{path}:6"]
    assert "skipped 1 empty" in str(data.report) and "The lazy dog." in data.preview()


def test_text_that_is_not_utf8_or_is_blank_is_refused(tokenizer, tmp_path):
    for content, message in ((b"caf\xe9 au lait", "not UTF-8"), (b" \n", "holds no text")):
        (tmp_path / "a.txt").write_bytes(content)
        with pytest.raises(DataError, match=message):
            read(tmp_path / "a.txt", 8, tokenizer)


@pytest.fixture
def encoded(monkeypatch):
    """Every text that reaches the tokenizer."""
    texts, encode = [], DocumentBuilder._encode_together

    def record(tokeniser, batches):
        texts.extend(text for batch in batches for text in batch.texts if text)
        return encode(tokeniser, batches)

    monkeypatch.setattr(DocumentBuilder, "_encode_together", record)
    return texts


def test_tokenising_that_was_stopped_does_only_the_rest(tokenizer, tmp_path, monkeypatch, encoded):
    documents, encode_all = [f"dog {n}" for n in range(12)], DocumentBuilder.encode_all

    def stop_after_five(tokeniser, tasks):
        yield from islice(encode_all(tokeniser, tasks), 5)
        raise KeyboardInterrupt

    def epoch(cache):
        data = in_order(documents, 8, tokenizer, isolate_documents=True, cache_dir=tmp_path / cache)
        return [as_bytes(batch) for batch in data.train_dataloader()]

    expected = epoch("whole")
    monkeypatch.setattr(json_rows, "CHUNK_ROWS", 1)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(DocumentBuilder, "encode_all", stop_after_five)
        epoch("stopped")
    encoded.clear()
    assert epoch("stopped") == expected and encoded == documents[5:]


@pytest.mark.usefixtures("quick_collections")
def test_a_folder_that_gains_a_file_has_only_that_one_read(
    tokenizer, tmp_path, monkeypatch, encoded
):
    opened, chunks = [], DocumentBuilder.chunks
    monkeypatch.setattr(DocumentBuilder, "chunks", lambda b, o: opened.append(o) or chunks(b, o))
    folder, options = tmp_path / "text", {"cache_dir": tmp_path / "cache"}
    folder.mkdir()
    for day in (1, 3, 2):
        rows = [{"text": f"dog {day} {n}", "url": ""} for n in range(5)] + [{"text": ""}]
        (folder / f"{day}.jsonl").write_text("\n".join(map(json.dumps, rows)))
        encoded.clear()
        gc.collect()  # An entry stays for as long as a DataModule holds it.
        text = decoded(folder, tokenizer, **options)
        assert encoded == [f"dog {day} {n}" for n in range(5)]
        assert opened.pop().name.endswith(f"{day}.jsonl") and not opened
    assert text == "".join(f"dog {day} {n}<|end|>" for day in (1, 2, 3) for n in range(5))
    assert len(list(tmp_path.glob("cache/tokens-*/*/ids.npy"))) == 1
    data = in_order(folder, 8, tokenizer, exclude=[f"{folder}/2.jsonl:1"], **options)
    assert "skipped 3 empty" in data.summary() and "Unused column: 'url'" in data.summary()
    assert "dog 2 0" not in tokenizer.decode(stream_of(data.train_dataloader()))


def test_a_folders_other_files_are_named_and_a_glob_reads_them(tokenizer, tmp_path):
    for name in ("a.txt", "b.md", ".hidden"):
        (tmp_path / name).write_text("The quick brown fox")
    report = in_order(tmp_path, 100, tokenizer).report
    assert f"'{tmp_path / 'b.md'}'" in str(report)
    assert read(tmp_path / "*.md", 100, tokenizer) == read(tmp_path, 100, tokenizer)


def test_a_stop_token_beyond_the_ids_type_does_not_wrap(tokenizer):
    with pytest.raises(DataError, match="eos_token_id is 65,537"):
        read(["The fox"], 8, tokenizer, eos_token_id=2**16 + 1)


@pytest.mark.parametrize("path", ["my data/*.txt.gz", "my data/*", "~/my data"])
def test_a_list_of_paths_with_spaces_is_not_taken_for_documents(
    tokenizer, tmp_path, monkeypatch, path
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "my data").mkdir()
    (tmp_path / "my data" / "a.txt.gz").write_bytes(gzip.compress(JOINED.encode()))
    assert decoded([path], tokenizer) == JOINED
