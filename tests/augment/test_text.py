"""Text augmentation changes prose, and nothing else."""

import json
import pickle
import re
import sys

import pytest

from augment import AugmentError, ReorderSentences, ReplaceSynonyms
from augment.text import wordnet
from tests.augment.batches import rng

TABLE = {
    "big": ["large"],
    "old": ["ancient"],
    "list": ["table"],
    "print": ["show"],
    "two": ["three"],
    "miles": ["leagues"],
    "find": ["locate"],
    "find out": ["learn"],
    "推荐": ["介绍"],
    "小时": ["钟头"],
    "三": ["仨"],
    "大": ["巨"],
    "大学": [],
}
replace_all = ReplaceSynonyms(TABLE, p=1)
LITERALS = [
    "```python\nbig = list(old)\n\nprint it. Big deal. Old news.\n```",
    "~~~\nbig list\n~~~",
    "```\nan unclosed big list. 推荐。推荐吧。",
    "`big list`",
    "    print big",
    "big = old",
    "def f(big):\n  return big",
    "for big in list:\nprint big",
    "print(big, old)",
    "import big",
    "SELECT big FROM list WHERE old",
    "select big from list where old > 3",
    "$ find big",
    '{"big": {"old": list}}',
    "<code>big list</code>",
    "$big + old$",
    "$$\nbig \\times old\n$$",
    "https://example.com/big/list?old=big",
    "big@old.org",
    "big_list big.txt --big old/big bigList",
    '"A big list. An old list."',
    "“推荐。再推荐。”",
]


@pytest.mark.parametrize(
    "text, expected",
    [
        ("A big dog.", "A large dog."),
        ("Big dogs, BIG cats.", "Large dogs, LARGE cats."),
        ("An old map and a old hat", "An ancient map and an ancient hat"),
        ("The bigger big-hearted dog", "The bigger big-hearted dog"),
        ("Find out and find it", "Learn and locate it"),
        ("Walk 3 miles or two miles, big man", "Walk 3 miles or two miles, large man"),
        ("It is $5 for big and $6 for old.", "It is $5 for large and $6 for ancient."),
        ("It's big, isn't it?", "It's large, isn't it?"),
        ("请推荐三个玩3小时的大学，要大的", "请介绍三个玩3小时的大学，要巨的"),
        ("推荐big的", "介绍large的"),
        ("Is `big` big?\r\n- big\r\n", "Is `big` large?\r\n- large\r\n"),
        ("", ""),
    ],
)
def test_synonyms_replace_whole_words_of_prose(text, expected):
    assert replace_all(text, rng()) == expected


def test_the_article_follows_the_new_word():
    op = ReplaceSynonyms({"big": ["enormous"], "odd": ["unusual"], "apt": ["useful"]}, p=1)
    assert (
        op("A big cat, an odd dog, an apt one") == "An enormous cat, an unusual dog, a useful one"
    )


@pytest.mark.parametrize("literal", LITERALS)
def test_code_and_other_literals_stay_as_written(literal):
    text = f"I am big. We are old.\n\n{literal}"
    assert replace_all(text, rng()) == f"I am large. We are ancient.\n\n{literal}"
    assert ReorderSentences()(text, rng()) == f"We are old. I am big.\n\n{literal}"


def test_p_is_the_share_of_words_replaced_but_at_least_one():
    assert 70 < ReplaceSynonyms(TABLE, p=0.25)("big " * 400, rng()).count("large") < 130
    assert ReplaceSynonyms(TABLE, p=1e-9)("big big big", rng()).count("large") == 1
    assert ReplaceSynonyms(TABLE, p=0)("big", rng()) == "big"


@pytest.mark.parametrize(
    "name, content",
    [
        ("a.json", '\ufeff{"big": ["large", "huge"], "推荐": "介绍"}'),
        ("a.csv", '\ufeffWord,Synonyms\r\nbig,"large, huge"\r\n\r\n推荐,介绍,\r\n'),
        ("a.csv", "big;large\nBig;huge\n推荐;介绍"),
        ("a.csv", "sep=;\nMy list\n;word;synonym 1\n;big;large;huge\n;推荐;介绍"),
        ("a.tsv", "# mine\nbig\tlarge|huge\n推荐\t介绍\n"),
        ("a.txt", "big: large, huge\n推荐，介绍"),
    ],
)
def test_table_files_as_people_save_them_equal_the_dict(tmp_path, name, content):
    (tmp_path / name).write_bytes(content.encode())
    expected = ReplaceSynonyms({"big": ["large", "huge"], "推荐": ["介绍"]})
    assert ReplaceSynonyms(tmp_path / name).fingerprint() == expected.fingerprint()
    assert ReplaceSynonyms({"big": ["large"]}).fingerprint() != expected.fingerprint()


@pytest.mark.parametrize(
    "content, named",
    [
        (None, "cannot be read"),
        ("推荐,介绍".encode("gbk"), "UTF-8"),
        (b'{"big": [', "not valid JSON"),
        (b'{"big": [1]}', "only words"),
        (b"big large huge", "no synonyms"),
    ],
)
def test_a_bad_table_is_named(tmp_path, content, named):
    if content:
        (tmp_path / "mine.txt").write_bytes(content)
    with pytest.raises(AugmentError, match=f"mine.txt.*{named}"):
        ReplaceSynonyms(tmp_path / "mine.txt")


@pytest.mark.parametrize(
    "text, expected",
    [
        ("I am cold. Where is my coat?", "Where is my coat? I am cold."),
        ("我很冷。外套在哪里？", "外套在哪里？我很冷。"),
        ("Dr. Li paid 3.50 e.g. Friday. Why now?", "Why now? Dr. Li paid 3.50 e.g. Friday."),
        ("Boil it. Then wait. Use salt.", "Use salt. Boil it. Then wait."),
        ("我饿了。但是没钱。有什么办法？", "有什么办法？我饿了。但是没钱。"),
        ("Be brief. Be kind. Translate this:", "Be kind. Be brief. Translate this:"),
        ("Go (Now. Fast.) home. Run `a. B` too.", "Run `a. B` too. Go (Now. Fast.) home."),
        ("1. Boil it. Stir well.\n2. Eat.", None),
        ("Tell me about the old\nhouse. Be brief.", None),
        ("Just one sentence.", None),
        ("", None),
    ],
)
def test_whole_sentences_change_places(text, expected):
    assert ReorderSentences()(text, rng()) == (text if expected is None else expected)


def test_random_texts_lose_no_character_and_no_number():
    pieces = [
        *LITERALS,
        *TABLE,
        "3.14",
        "1,000",
        "Mr.",
        "It",
        "Go",
        "好",
        *".?。！\n(\"'`$",
        "\n\n",
    ]
    draws = rng()
    for _ in range(500):
        text = " ".join(draws.choice(pieces, draws.integers(1, 25)))
        assert sorted(ReorderSentences()(text, draws).replace(" ", "")) == sorted(
            text.replace(" ", "")
        )
        assert re.findall(r"\d+|two|三", replace_all(text, draws)) == re.findall(
            r"\d+|two|三", text
        )


def test_real_prompts_keep_their_numbers(real_data):
    op = ReplaceSynonyms({**TABLE, "many": ["numerous"], "each": ["every"]}, p=1)
    lines = (real_data / "chat/gsm8k_test.jsonl").read_text(encoding="utf-8").splitlines()
    prompts = [json.loads(line)["question"] for line in lines]
    variants = [ReorderSentences()(op(prompt, rng()), rng()) for prompt in prompts]
    for prompt, variant in zip(prompts, variants, strict=True):
        number = r"\d+(?:[.,]\d+)*"
        assert sorted(re.findall(number, prompt)) == sorted(re.findall(number, variant))
    assert sum(map(str.__ne__, prompts, variants)) > len(prompts) / 2


@pytest.mark.parametrize("op", [ReplaceSynonyms(TABLE), ReorderSentences()], ids=["words", "order"])
def test_the_seed_decides_the_variant(op):
    text, twin = "A big dog. An old cat. A big list. Find me.", pickle.loads(pickle.dumps(op))
    variants = [op(text, rng(seed)) for seed in range(9)]
    assert variants == [twin(text, rng(seed)) for seed in range(9)]
    assert len(set(variants)) > 3


def test_missing_wordnet_names_the_remedy(monkeypatch):
    monkeypatch.setitem(sys.modules, "nltk.corpus", None)
    wordnet._reader.cache_clear()
    with pytest.raises(AugmentError, match=r"datamodules\[wordnet\]"):
        ReplaceSynonyms().fingerprint()


@pytest.mark.parametrize(
    "text, expected",
    [("Can Buy buy two cars?", "Can Buy purchase two cars?"), ("宾馆有2间", "旅馆有2间")],
)
def test_wordnet_replaces_only_words_of_one_usual_sense(text, expected):
    try:
        variant = ReplaceSynonyms(p=1)(text, rng())
    except AugmentError:
        pytest.skip("NLTK's WordNet data is not installed")
    assert variant == expected
