"""Pairs in every shape give the same masks, and bad ones are dropped by name."""

import inspect
import json
from pathlib import Path

import pandas as pd
import pytest
import trl
from hypothesis import given, settings
from hypothesis import strategies as st

from datamodules import ChatSFTDataModule, DataError
from tests.text.preference.support import dropped, module, numbered_pairs, pair, shown
from tests.text.support import chat, make_tokenizer, sequences


def turns(*texts):
    return chat(*texts)["messages"]


def reply(text):
    return [{"role": "assistant", "content": text}]


def text_of(*texts):
    roles = ("user", "assistant") * len(texts)
    written = [f"<|im_start|>{r}\n{t}<|im_end|>\n" for r, t in zip(roles, texts, strict=False)]
    return "".join(written).replace("»<|im_end|>", "<|im_end|>»")


WHOLE = {"chosen": turns("how are you", "fine"), "rejected": turns("how are you", "bad")}
SHAPES = {
    "text": pair("how are you", "fine", "bad"),
    "messages": pair(turns("how are you"), reply("fine"), reply("bad")),
    "whole chats": WHOLE,
    "ultrafeedback": {"prompt": "how are you", "messages": WHOLE["chosen"], **WHOLE},
    "transcripts": {
        "chosen": "\n\nHuman: how are you\n\nAssistant: fine",
        "rejected": "\n\nHuman: how are you\n\nAssistant: bad",
    },
    "sharegpt": {
        "conversations": [{"from": "human", "value": "how are you"}],
        "chosen": {"from": "gpt", "value": "fine"},
        "rejected": {"from": "gpt", "value": "bad"},
    },
    "alpaca": {"instruction": "how are you", "input": "", "chosen": "fine", "rejected": "bad"},
    "openai": {
        "input": {"messages": turns("how are you")},
        "preferred_output": reply("fine"),
        "non_preferred_output": reply("bad"),
    },
}
EXPECTED = [text_of("how are you", "«fine»"), text_of("how are you", "«bad»")]


@pytest.mark.parametrize("shape", SHAPES)
def test_every_shape_gives_the_same_two_chats(shape, tmp_path):
    assert shown(module([SHAPES[shape]])) == EXPECTED
    cells = {k: v if type(v) is str else json.dumps(v) for k, v in SHAPES[shape].items()}
    if shape in ("text", "whole chats", "transcripts", "alpaca"):
        pd.DataFrame([cells]).to_csv(tmp_path / "pairs.csv", index=False)
        assert shown(module(tmp_path / "pairs.csv")) == EXPECTED


def test_a_table_may_mix_shapes():
    table = pd.DataFrame([SHAPES[name] for name in ("text", "whole chats", "sharegpt", "openai")])
    assert sorted(shown(module(table, clean=False))) == sorted(EXPECTED * 4)


def test_other_columns_can_be_named_or_converted():
    rows = [{"ask": "how are you", "good": "fine", "worse": "bad"}]
    columns = {"prompt": "ask", "chosen": "good", "rejected": "worse"}
    assert shown(module(rows, columns=columns)) == EXPECTED
    assert shown(module(rows, convert=lambda row: pair(*row.values()))) == EXPECTED
    with pytest.raises(DataError, match="'ask', 'good', 'worse'.*columns={'prompt'"):
        module(rows).prepare_data()
    with pytest.raises(DataError, match="'ask', 'chosen'.*columns={'prompt'"):
        module([{"ask": "how", "chosen": "it is four", "rejected": "it is two"}]).prepare_data()


def test_a_prompt_is_never_guessed_from_the_words_that_two_texts_share():
    rows = [{"chosen": "how are you fine", "rejected": "how are you bad"}]
    with pytest.raises(DataError, match="it has no prompt.*convert="):
        module(rows).prepare_data()

    def convert(row):
        return pair(row["chosen"][:11], row["chosen"][12:], row["rejected"][12:])

    assert shown(module(rows, convert=convert)) == EXPECTED


def test_only_what_follows_the_shared_prompt_has_loss():
    late = {"chosen": turns("a", "b", "c", "d"), "rejected": turns("a", "b", "c", "e")}
    assert shown(module([late])) == [text_of("a", "b", "c", "«d»"), text_of("a", "b", "c", "«e»")]
    early = {"chosen": turns("a", "b", "c", "d"), "rejected": turns("a", "e")}
    assert shown(module([early])) == [text_of("a", "«b»", "c", "«d»"), text_of("a", "«e»")]


def test_reasoning_is_part_of_a_reply_and_not_of_the_prompt():
    template = Path(trl.__file__).parent / "chat_templates" / "qwen3.jinja"
    prompt = turns("a", "<think>\nold\n</think>\n\nb", "c")
    row = pair(prompt, reply("<think>\nhm\n</think>\n\nd"), reply("<think>\noh\n</think>\n\ne"))
    chosen, rejected = shown(module([row], make_tokenizer(template.read_text())))
    assert chosen.endswith("«<think>\nhm\n</think>\n\nd<|im_end|>»\n") and "old" not in chosen
    assert rejected.count("«") == chosen.count("«") == 1


def test_broken_text_in_a_prompt_drops_the_pair_even_if_the_template_hides_it():
    template = Path(trl.__file__).parent / "chat_templates" / "qwen3.jinja"
    row = pair(turns("a", "<think>\n\ud83d\n</think>\n\nb", "c"), reply("d"), reply("e"))
    data = module([*numbered_pairs(3), row], make_tokenizer(template.read_text()))
    assert dropped(data) == {"train/3": "malformed"}


def test_bad_pairs_are_dropped_by_name():
    bad = [
        (pair("a", "same", "same "), "equal replies"),
        ({"chosen": turns("a", "b"), "rejected": turns("other", "c")}, "no shared prompt"),
        ({"chosen": "yes", "rejected": "no"}, "no shared prompt"),
        ({"chosen": reply("yes"), "rejected": reply("no")}, "no shared prompt"),
        (pair(None, "it is four", "it is two"), "no shared prompt"),
        (pair("b", "one", "two"), "contradictory"),
        (pair("b", "two", "one"), "contradictory"),
        (pair("c", "yes", ""), "empty reply"),
        (pair("c", None, "no"), "empty reply"),
        (pair("d", "four " * 60 + "yes", "four " * 60 + "no"), "too long"),
        (numbered_pairs(1)[0], "duplicate"),
        ({"text": "a stray row"}, "unknown columns"),
        ([1], "malformed"),
    ]
    data = module([*numbered_pairs(20), *(row for row, _ in bad)], max_length=50, batch_size=64)
    assert dropped(data) == {f"train/{20 + at}": kind for at, (_, kind) in enumerate(bad)}
    assert shown(data) == shown(module(numbered_pairs(20), max_length=50, batch_size=64))


def test_without_cleaning_contradictions_are_only_flagged():
    data = module([pair("b", "one", "two"), pair("b", "two", "one")], clean=False)
    reasons = [issue.reason for issue in data.report.flagged if issue.issue == "contradictory"]
    assert reasons == ["train/1 says the opposite", "train/0 says the opposite"]


def test_a_pair_is_dropped_whole_if_one_side_is_too_long():
    rows = [*numbered_pairs(9), pair("a", "b", "two " * 60)]
    assert dropped(module(rows, max_length=50, overlong="drop")) == {"train/9": "too long"}


def test_length_bias_is_flagged_and_can_be_evened_out():
    rows = [pair(f"q {i}", "four " * (i + 2), "no") for i in range(30)]
    rows += [pair(f"r {i}", "no", "four " * 9) for i in range(5)]
    assert "longer in 86% of the pairs" in module(rows).summary()
    evened = module(rows, drop=["length bias"])
    assert dropped(evened) == {f"train/{i}": "length bias" for i in range(5, 30)}
    assert "length bias" not in module(rows[20:]).summary()


@settings(max_examples=8)
@given(counts=st.lists(st.integers(1, 25), min_size=4, max_size=8), seed=st.integers(0, 99))
def test_pairs_with_one_prompt_stay_on_one_side(counts, seed):
    prompts = [prompt for prompt, count in enumerate(counts) for _ in range(count)]
    rows = [pair(f"ask {prompt}", f"yes {i}", f"no {i}") for i, prompt in enumerate(prompts)]
    data = module(rows, val_split=0.4, split_seed=seed)
    sides = [{prompts[row] for row in part.rows.array()} for part in data.parts.values()]
    assert "val" in data.parts and sum(map(len, sides)) == 2 * len(counts)  # With predict.


def test_a_packed_batch_is_the_padded_one_without_padding():
    padded, packed = (
        next(iter(module(numbered_pairs(5), packing=packing).predict_dataloader()))[0]
        for packing in (False, True)
    )
    assert packed["input_ids"][0].equal(padded["input_ids"][padded["attention_mask"] == 1])
    assert packed["labels"][0].equal(padded["labels"][padded["attention_mask"] == 1])
    assert len(sequences(packed)) == len(padded["input_ids"]) == 10


def test_the_divisor_counts_the_pairs_of_a_step():
    loader = module(numbered_pairs(10), batch_size=2, accumulate=4).train_dataloader()
    assert [batch["num_items_in_batch"] for batch in loader] == [2, 2, 2, 2, 0.5]


def test_the_report_shows_both_chats(tmp_path, capsys):
    module([*numbered_pairs(12), pair("a", "b", "c"), pair("a", "c", "b")]).inspect(
        tmp_path / "report"
    )
    assert "train/0, rejected" in capsys.readouterr().out
    assert "[rejected]" in (tmp_path / "report" / "report.html").read_text()


def test_real_pairs_are_read_and_unpaired_replies_are_refused(real_data):
    data = module(real_data / "preference/dpo_en_demo.json", max_length=20_000)
    assert set(dropped(data).values()) == {"duplicate"}
    assert data.report.counts["train"] >= 295
    with pytest.raises(DataError, match="ChatSFTDataModule"):
        module(real_data / "preference/kto_en_demo.json").prepare_data()


def test_sharing_arguments_with_pairs_keeps_the_chats_own_in_their_places():
    names = list(inspect.signature(ChatSFTDataModule).parameters)
    assert names[:6] == ["data", "tokenizer", "max_length", "packing", "train_on", "clean"]
    assert names[13:17] == ["overlong", "max_lost", "augment", "variants"]


def test_an_unknown_role_is_an_error_that_names_the_argument():
    row = {"prompt": [{"role": "customer", "content": "hello"}], "chosen": "a", "rejected": "b"}
    with pytest.raises(DataError, match="train/0 .*roles={'customer': 'user'}"):
        module([row]).prepare_data()
