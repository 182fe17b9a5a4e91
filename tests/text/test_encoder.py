"""Whichever library tokenises, ids and positions are the reference tokenizer's."""

import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, trainers
from transformers import ByT5Tokenizer, PreTrainedTokenizerFast

from datamodules import DataError
from datamodules.text import encoder as encoding
from datamodules.text.chat.tokens import loss_flags
from datamodules.text.encoder import FAST_FROM_CHARACTERS, BatchEncoder, encode_with_offsets
from datamodules.text.tokenizer import load_tokenizer, tokenizer_fingerprint
from tests.text.support import make_tokenizer

PIECES = [
    " ",
    "  ",
    "\n",
    "\r\n",
    "the",
    " two",
    "'s",
    "1",
    "½",
    "你好",
    "界",
    "e\u0301",
    "😀",
    ".",
    "<|im_end|>",
    "\u180e",
    "\U00011de0",
]
TEXTS = st.lists(
    st.lists(st.sampled_from(PIECES), max_size=12).map("".join), min_size=1, max_size=5
)


def with_single_digits():
    tokenizer = make_tokenizer()
    steps = [
        pre_tokenizers.Digits(individual_digits=True),
        pre_tokenizers.ByteLevel(add_prefix_space=False),
    ]
    tokenizer.backend_tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)
    return tokenizer


def with_nfc():
    tokenizer = make_tokenizer()
    tokenizer.backend_tokenizer.normalizer = normalizers.NFC()
    return tokenizer


@pytest.mark.parametrize(
    "make", [make_tokenizer, with_single_digits, with_nfc, lambda: make_tokenizer(style="first")]
)
def test_ids_and_masks_are_those_of_the_reference(make):
    tokenizer = make()
    encoder = BatchEncoder(tokenizer, FAST_FROM_CHARACTERS)

    @given(TEXTS, TEXTS)
    def check(prompts, replies):
        pairs = list(zip(prompts, replies, strict=False))
        texts = [f"{prompt}{reply}<|im_end|>\n" for prompt, reply in pairs]
        ids, lengths, ends = encoder.encode_with_ends(texts)
        expected = tokenizer(texts, add_special_tokens=False)["input_ids"]
        assert [some.tolist() for some in np.split(ids, np.cumsum(lengths)[:-1])] == expected
        spans = np.array(
            [(len(p), len(text) - 1) for (p, _), text in zip(pairs, texts, strict=True)]
        )
        exact_ends = encode_with_offsets(encoder.reference, texts)[2]
        found, exact = (
            loss_flags(texts, spans, np.ones(len(texts), int), e) for e in (ends, exact_ends)
        )
        assert found.tolist() == exact.tolist()

    check()


def test_fastokens_is_used_only_while_it_agrees(monkeypatch):
    fastokens = pytest.importorskip("fastokens")
    tokenizer, texts = with_single_digits(), ["the user asks 12"]
    expected = tokenizer(texts)["input_ids"][0]
    encoder = BatchEncoder(tokenizer)
    encoder.expect(FAST_FROM_CHARACTERS)
    assert encoder.encode(texts)[0].tolist() == expected and encoder._fast is not None
    without_merges = encoder.rules | {
        "model": (model := encoder.rules["model"]) | {"merges": model["merges"][:2]}
    }
    encoder._fast = fastokens.Tokenizer.from_json_str(json.dumps(without_merges))
    assert encoder.encode(texts)[0].tolist() == expected and encoder._fast is None


def test_earlier_calls_of_the_tokenizer_change_neither_ids_nor_the_fingerprint():
    tokenizer, texts = make_tokenizer(pad_token="</s>"), ["the user asks what two is", "it"]
    before = tokenizer_fingerprint(tokenizer), BatchEncoder(tokenizer).encode(texts)[1].tolist()
    tokenizer(texts, truncation=True, max_length=2, padding=True)
    assert (
        tokenizer_fingerprint(tokenizer),
        BatchEncoder(tokenizer).encode(texts)[1].tolist(),
    ) == before
    tokenizer.add_tokens(["asks"])
    assert tokenizer_fingerprint(tokenizer) != before[0]


def test_a_tokenizer_written_in_python_gives_ids_but_no_positions():
    encoder = BatchEncoder(ByT5Tokenizer())
    assert encoder.encode(["ab", "c"])[0].tolist() == [100, 101, 102]
    with pytest.raises(DataError, match="cannot be masked for certain"):
        encoder.encode_with_ends(["ab"])


def test_a_tokenizer_that_cannot_be_loaded_is_named(tmp_path):
    with pytest.raises(DataError, match="cannot be loaded"):
        load_tokenizer(tmp_path)


def unigram_tokenizer():
    backend = Tokenizer(models.Unigram())
    backend.normalizer = normalizers.NFKC()
    steps = [pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace()]
    backend.pre_tokenizer = pre_tokenizers.Sequence(steps)
    trainer = trainers.UnigramTrainer(
        special_tokens=["<unk>", "<|im_end|>"], unk_token="<unk>", show_progress=False
    )
    backend.train_from_iterator(["the user asks two plus two 你好"] * 9, trainer)
    return PreTrainedTokenizerFast(tokenizer_object=backend)


@pytest.mark.parametrize("style", ["unigram", "first", "always"])
def test_word_by_word_gives_the_ids_and_ends_of_whole_texts(style, monkeypatch):
    monkeypatch.setattr(encoding, "_MOST_KEPT_TOKENS", 50)
    encoder = BatchEncoder(
        unigram_tokenizer() if style == "unigram" else make_tokenizer(style=style)
    )
    pieces = ["the", "two", "s", " ", "  ", "\n", "\r\n", "\t", "▁", "<|im_end|>", "你好", "é", "?"]

    @given(st.lists(st.lists(st.sampled_from(pieces), max_size=9).map("".join), min_size=1))
    @settings(max_examples=60, deadline=None, derandomize=True, database=None)
    def check(texts):
        expected = encode_with_offsets(encoder.reference, texts)
        for found, wanted in zip(encoder._words(texts), expected, strict=True):
            assert found.tolist() == wanted.tolist()

    check()
