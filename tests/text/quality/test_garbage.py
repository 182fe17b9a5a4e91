import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from datamodules import DataError
from datamodules.text.quality.characters import Speller
from datamodules.text.quality.checks import GARBAGE
from tests.text.quality.support import found, prose
from tests.text.support import WITH_TOOLS, chat, make_tokenizer, module

SPELLERS = {style: Speller(make_tokenizer(style=style)) for style in ("bytes", "never")}
TOKENIZERS = {style: make_tokenizer(style=style) for style in SPELLERS}

BAD = [
    ("broken encoding", "It’s fine.".encode().decode("cp1252")),
    ("broken encoding", "Un café, merci.".encode().decode("latin-1")),
    ("broken encoding", "Привет".encode().decode("latin-1")),
    ("broken encoding", "你好世界".encode().decode("latin-1")),
    ("broken encoding", "Zażółć".encode().decode("cp1252")),
    ("broken encoding", "caf\ufffd au lait"),
    ("control characters", "\x1b[31mred\x1b[0m"),
    ("control characters", "null\x00byte"),
    ("symbol soup", "#@!~ %^&* $+=? <>/|; @#&^ ~!%$ *?+< =&#@ ^%$! ~?/+ >@#= &*^%"),
    ("symbol soup", "★♠☂§¶†‡•‰※∴∵⊕⊗◊●▲☯☢♣♥♦✓✗❖➔" * 2),
    ("symbol soup", "".join(map(chr, np.random.default_rng(0).integers(33, 127, 200)))),
    ("repetition", "The answer is " + "the " * 40),
    ("repetition", prose(0) + " I am sorry that I am not able to say that." * 12),
    ("repetition", (prose(1, 40) + "\n") * 5),
    ("repetition", "好的，我明白了。" * 20),
    ("repetition", "Wow" + "!" * 500),
]
GOOD = [
    "你好！北京今天晴，气温十五度；“故宫”门票六十元（学生半价）……欢迎再来。" + "哈哈哈哈哈。",
    "こんにちは。안녕하세요. Привет! مرحبا שלום สวัสดีครับ नमस्ते 👋🎉",
    "« Un été\xa0» à São Paulo, „groß“ und süß, CAFÉ’s, IRMÃ”, 3×½, naïve…",
    r"$$\int_{0}^{\infty} e^{-x^{2}}\,dx = \frac{\sqrt{\pi}}{2}$$, $\sum_{i=1}^{n} a_{i}^{2}$",
    "∀x∈ℝ: (x+1)² ≥ 0, so (a+b)*(c-d)/2 = <<3*4=12>>12",
    "for (int i = 0; i < n; ++i) {\r\n\tif (!a[i] && *p++ != '\\0') { f(&(x->y[i])); }\r\n}",
    '{"a":[{"b":[]},{"c":{}}],"d":[[1,2],[3,4]],"e":["","",""],"f":[(),()]}',
    '<ul><li><a href="/">Home</a></li><li><a href="#">Top</a></li></ul><!-- end -->',
    "| a | b |\n|:" + "-" * 70 + "|" + "-" * 70 + ":|\n| 1 | 2 |",
    "┌" + "─" * 80 + "┐\n│" + " " * 80 + "│\n└" + "─" * 80 + "┘",
    "zeros = [" + "0, " * 60 + "]",
    "\n".join(f"Step {n}: add {n} to the total, and write it down." for n in range(30)),
    "Get https://a.example/v2/x?id=aB3xY9&t=12s#top, key dGhpcyBpcyBhIHRlc3Qga2V5Lg9z+Q==",
    "Solve 2x+3y=7z, 4x-5y=2z and (3x+1)/(2y-4)=6z for H2O, CO2 and 3NaCl.",
    ":-)",
]


@pytest.mark.parametrize("style", SPELLERS)
@given(st.text(st.characters(codec="utf-8", exclude_characters="▁")))
def test_tokens_are_spelt_as_the_text_that_they_came_from(style, text):
    ids = np.array(TOKENIZERS[style].encode(f"a{text}", add_special_tokens=False), np.uint16)
    turns = SPELLERS[style](ids, np.ones(len(ids), bool), np.array([len(ids)]))
    assert "".join(map(chr, turns.characters)) == f"a{text}"


@pytest.mark.parametrize("style", SPELLERS)
@pytest.mark.parametrize("train_on", ["assistant", "all"])
def test_garbage_is_flagged_by_kind_and_other_scripts_code_and_mathematics_are_not(style, train_on):
    texts = [*(text for _, text in BAD), *GOOD]
    rows = [chat(prose(n), text, "Go on.", prose(-n % 999, 99)) for n, text in enumerate(texts)]
    data = module(rows, TOKENIZERS[style], max_length=9999, train_on=train_on)
    flagged = {(i.issue, texts[int(i.item[6:])]) for i in data.report if i.issue in GARBAGE}
    assert flagged == set(BAD)


def test_one_slip_does_not_condemn_a_book():
    rows = [chat("Read.", prose(0, words) + " caf\ufffd") for words in (500, 5000)]
    assert found(module(rows, max_length=99_999), "broken encoding") == ["train/0"]


def test_thresholds_and_drop_decide_from_one_cached_scan(monkeypatch):
    rows = [chat(f"{n}?", prose(n) + "\x07" * n) for n in range(4)]
    data = module(rows)
    assert found(data, "control characters") == ["train/1", "train/2", "train/3"]
    assert data.report.counts == {"train": 4}
    monkeypatch.setattr("datamodules.text.quality.checks._Scores._scan", pytest.fail)
    data = module(rows, thresholds={"control_characters": 3}, drop=["control characters"])
    assert [(issue.item, issue.score) for issue in data.report.dropped] == [("train/3", 3)]
    with pytest.raises(DataError, match="thresholds names 'soup'"):
        module(rows, thresholds={"soup": 1})


def test_nothing_is_checked_on_the_way_to_the_first_batch(tmp_path):
    data = module([chat("a", "b\x00"), chat("c", "d")], cache_dir=tmp_path)
    data.prepare_data(), data.setup("fit"), next(iter(data.train_dataloader()))
    assert not list(tmp_path.glob("text-*")) and "control characters" in data.summary()
    assert found(data, "control characters") == ["train/0"] and list(tmp_path.glob("text-*"))


def test_under_one_percent_of_real_chats_are_garbage(real_data):
    for path in sorted((real_data / "chat").glob("*.json*")):
        data = module(path, chat_template=WITH_TOOLS, max_length=99_999)
        garbage = {issue.item for issue in data.report if issue.issue in GARBAGE}
        assert len(garbage) < 0.01 * data.report.counts["train"], path.name
