import json

import numpy as np
import pytest

from datamodules import DataError, TokenDataModule
from tests.text.quality.support import edited, found, pairs, prose
from tests.text.support import usual_tokenizer


def pretraining(data, **options):
    options = {"val_split": 0, "shuffle": False, "isolate_documents": True} | options
    return TokenDataModule(data, 64, usual_tokenizer(), **options)


def batches(data):
    return [(b["input_ids"].tolist(), b["position_ids"].tolist()) for b in data.train_dataloader()]


@pytest.mark.parametrize("gone", [[0], [5], [1, 2, 4], [0, 1, 2, 3, 5]])
def test_dropping_documents_gives_the_batches_of_data_without_them(gone):
    texts = [prose(n) + "\x00" * (n in gone) for n in range(6)]
    expected = batches(pretraining([text for n, text in enumerate(texts) if n not in gone]))
    assert batches(pretraining(texts, drop="control characters")) == expected
    assert batches(pretraining(texts, exclude=gone)) == expected
    assert (
        batches(pretraining(texts, scorers={"nul": lambda s: "\0" in s.data}, drop="nul"))
        == expected
    )


def test_documents_are_named_by_file_and_place(tmp_path):
    rows = [prose(0), "", prose(1), "spam " * 50]
    (tmp_path / "a.jsonl").write_text("\n".join(json.dumps({"text": text}) for text in rows))
    (tmp_path / "b.txt").write_text(f"{prose(2)}\n{edited(prose(1))}\n")
    data = pretraining(tmp_path, separator="\n")
    assert found(data, "repetition") == [f"{tmp_path / 'a.jsonl'}:4"]
    assert pairs(data, "near duplicate") == [
        (f"{tmp_path / 'b.txt'}:2", f"{tmp_path / 'a.jsonl'}:3")
    ]


def test_a_test_question_inside_a_long_document_is_overlap():
    texts = [prose(0, 900), f"{prose(1, 900)} {prose(9, 30)} {prose(2, 900)}"]
    data = pretraining(texts, test=[prose(8, 30), prose(9, 30)])
    assert pairs(data, "overlap") == [("train/1", "test/1")]


def test_a_near_duplicate_in_the_held_out_tail_is_pointed_out():
    texts = [prose(n) for n in range(9)]
    warning = "one side in the validation split: 1."
    assert warning in str(pretraining([*texts, f"{texts[0]} more"], val_split=0.3).report)
    assert warning not in str(pretraining([*texts, texts[0]], val_split=0.3).report)
    assert warning not in str(pretraining([texts[0], *texts], val_split=0.3).report)


def test_bare_token_ids_cannot_be_dropped_as_garbage():
    with pytest.raises(DataError, match="only text is checked"):
        TokenDataModule(np.arange(99, dtype=np.uint16), 8, drop="repetition").prepare_data()
