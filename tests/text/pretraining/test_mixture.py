"""Corpora get their shares of an epoch, and each gives its own validation windows."""

from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from datamodules import DataError, TokenDataModule
from tests.text.support import usual_tokenizer


def corpus(number, size):
    """Its ids tell the corpus and the place."""
    return np.arange(size, dtype=np.uint16) + 10_000 * number + 1


def windows(loader):
    return [row[row != -100].tolist() for batch in loader for row in batch["labels"]]


@settings(max_examples=15)
@given(sizes=st.lists(st.integers(10, 200), min_size=1, max_size=4), folds=st.booleans())
def test_each_corpus_has_its_own_windows_and_its_own_tail(sizes, folds):
    corpora = [corpus(number, size) for number, size in enumerate(sizes)]
    options = {"fold": 1, "num_folds": 2} if folds else {}
    data = TokenDataModule(corpora, 4, weights=[1] * len(sizes), **options)
    every = [[c[at : at + 4].tolist() for at in range(0, len(c) - 1, 4)] for c in corpora]
    held_out, trained = windows(data.val_dataloader()), windows(data.train_dataloader())
    assert len(held_out) + len(trained) == sum(map(len, every))
    for own in every:
        count = sum(window in held_out for window in own)
        assert count > 0 and all(window in held_out for window in own[-count:])
    assert all(
        window in every[window[0] // 10_000] and window not in held_out for window in trained
    )


def test_weights_are_shares_of_tokens_drawn_afresh_each_epoch(tmp_path):
    for name, ids in {"a0": corpus(0, 3600)[:1001], "a1": corpus(0, 3600)[1001:]}.items():
        np.save(tmp_path / name, ids)
    np.save(tmp_path / "b", corpus(1, 400))
    corpora = [tmp_path / "a*.npy", [tmp_path / "b.npy"]]
    data = TokenDataModule(corpora, 4, weights=[1, 3], val_split=0)
    loader = data.train_dataloader()
    first, second = ([window[0] for window in windows(loader)] for _ in range(2))
    assert Counter(start // 10_000 for start in first) == {0: 250, 1: 750}
    assert set(Counter(first).values()) == {1, 7, 8} and set(first) != set(second)
    assert "source 2 gives 75.0% of an epoch, 750 windows drawn from its 100" in data.summary()
    with pytest.raises(DataError, match="token 399 of .*b.npy"):
        TokenDataModule(corpora, 4, weights=[1, 3], vocab_size=10_400).prepare_data()


def test_corpora_of_text_are_cut_as_they_would_be_alone():
    texts = [[f"{word} {i}" for i in range(30)] for word in ("hello there", "what is")]
    options = {"tokenizer": usual_tokenizer(), "isolate_documents": True, "val_split": 0}

    def batches(data, **more):
        loader = TokenDataModule(data, 8, batch_size=1, **options, **more).predict_dataloader()
        return [[batch[k].tolist() for k in ("labels", "position_ids")] for batch, _ in loader]

    mixed = batches(texts, weights=[1, 1], exclude=["train/3"])
    assert mixed == batches(texts[0], exclude=["train/3"]) + batches(texts[1])
    twice = TokenDataModule([texts[0], texts[0][::-1]], 8, usual_tokenizer(), weights=[1, 1])
    assert "val documents are duplicates of training documents" in twice.summary()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weights": [1]}, "as many sources"),
        ({"weights": [1, 1], "block_shuffle": 4}, "block_shuffle"),
        ({"weights": [1, 1], "subset": 1}, "nothing of it is left"),
    ],
)
def test_weights_that_cannot_be_obeyed_are_refused(options, message):
    with pytest.raises(DataError, match=message):
        TokenDataModule([corpus(0, 40), corpus(1, 40)], 4, **options).prepare_data()


def test_every_corpus_must_bring_validation_data_if_one_does(tmp_path):
    for name in ("a/train", "a/val", "b/train"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        np.save(tmp_path / name, corpus(0, 40))
    corpora = [tmp_path / "a", tmp_path / "b"]
    with pytest.raises(DataError, match="train.npy has none"):
        TokenDataModule(corpora, 4, weights=[1, 1]).prepare_data()
    np.save(tmp_path / "b/val", corpus(1, 40))
    assert TokenDataModule(corpora, 4, weights=[1, 1]).report.counts == {"train": 20, "val": 20}


def test_so_must_it_if_a_column_marks_that_data():
    def rows(word, *splits):
        return [{"text": f"{word} {n}", "split": split} for n, split in enumerate(splits * 5)]

    def prepared(*splits):
        corpora = [rows("hello", "train", "val"), rows("what", *splits)]
        return TokenDataModule(corpora, 4, usual_tokenizer(), weights=[1, 1]).parts

    assert "val" in prepared("train", "val")
    with pytest.raises(DataError, match="has none"):
        prepared("train")
