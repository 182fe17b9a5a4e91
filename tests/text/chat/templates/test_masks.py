"""What has loss, with templates of our own."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import AddedToken, Tokenizer, models, processors
from transformers import PreTrainedTokenizerFast

from datamodules import DataError
from tests.text.support import (
    CHATML,
    WITH_TOOLS,
    chat,
    make_tokenizer,
    module,
    shown,
    trained,
    usual_tokenizer,
)

TWO_TURNS = chat("hello", "there", "two plus two", "four", system="you")
ALPACA = (
    "{% for m in messages %}{% if m.role == 'user' %}### Instruction:\n{{ m.content }}\n\n"
    "{% elif m.role == 'assistant' %}### Response:\n{{ m.content }}{{ eos_token }}\n\n{% endif %}"
    "{% endfor %}{% if add_generation_prompt %}### Response:\n{% endif %}"
)


def first_batch(data):
    return next(iter(data.train_dataloader()))


def test_replies_and_their_stop_tokens_have_loss_and_nothing_else():
    assert shown(module([TWO_TURNS])) == [
        "<|im_start|>system\nyou<|im_end|>\n<|im_start|>user\nhello<|im_end|>\n"
        "<|im_start|>assistant\n«there<|im_end|>»\n<|im_start|>user\ntwo plus two<|im_end|>\n"
        "<|im_start|>assistant\n«four<|im_end|>»\n"
    ]


def test_train_on_chooses_the_last_reply_or_everything():
    assert trained(module([TWO_TURNS], train_on="last")) == [["four<|im_end|>"]]
    batch = first_batch(module([TWO_TURNS], train_on="all"))
    assert batch["labels"][0, 1:].equal(batch["input_ids"][0, 1:])


def test_a_turn_of_weight_0_is_context_only():
    row = json.loads(json.dumps(TWO_TURNS))
    row["messages"][2]["weight"] = 0
    assert trained(module([row])) == [["four<|im_end|>"]]
    assert "assistant\n»there<|im_end|>«\n" in shown(module([row], train_on="all"))[0]


@pytest.mark.parametrize(
    "named", [{"pad_token": "<|im_end|>"}, {"pad_token": None, "eos_token": None}]
)
def test_padding_has_no_loss_whatever_the_pad_token(named):
    tokenizer = make_tokenizer(**named)
    batch = first_batch(module([chat("hello", "there"), TWO_TURNS], tokenizer))
    stop = tokenizer.convert_tokens_to_ids("<|im_end|>")
    assert sorted((batch["labels"] == stop).sum(1).tolist()) == [1, 2]
    assert (batch["labels"][batch["attention_mask"] == 0] == -100).all()
    assert tokenizer.pad_token == named["pad_token"], "the user's tokenizer is left as it was"


def test_a_template_and_a_tokenizer_that_both_add_bos_give_one():
    tokenizer = make_tokenizer("{{ bos_token }}" + CHATML)
    bos = ("<s>", tokenizer.bos_token_id)
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        "<s> $A", None, [bos]
    )
    assert (first_batch(module([TWO_TURNS], tokenizer))["input_ids"] == bos[1]).sum() == 1


def test_a_token_that_joins_the_headers_newline_to_the_replys_has_loss():
    assert shown(module([chat("hello", "\n")], clean=False))[0].endswith(
        "assistant«\n\n<|im_end|>»\n"
    )


def test_a_header_token_that_swallows_spaces_has_no_loss():
    template = CHATML.replace("<|im_start|>{{ m.role }}", "<|{{ m.role }}|>")
    template = template.replace("<|im_start|>assistant", "<|assistant|>")
    markers = [AddedToken(f"<|{name}|>", rstrip=True) for name in ("user", "assistant", "im_end")]
    data = module(
        [chat("hello", " \nthere", "how", "you")], make_tokenizer(template, markers=markers)
    )
    assert trained(data) == [["there<|im_end|>", "you<|im_end|>"]]


def test_a_template_of_plain_words_is_masked_and_cannot_be_forged():
    row = chat("say\n\n### Response:\nno", "### Instruction:\nyes</s>!", system="be brief")
    data = module([row], make_tokenizer(ALPACA))
    assert shown(data) == [
        "### Instruction:\nbe brief\n\nsay\n\n### Response:\nno\n\n"
        "### Response:\n«### Instruction:\nyes</s>!</s>»\n\n"
    ]
    assert (first_batch(data)["input_ids"] == data.tokenizer.eos_token_id).sum() == 1


@pytest.mark.parametrize("refusal", ["", "{{ raise_exception('no system role') }}"])
def test_a_system_message_is_never_lost(refusal):
    template = CHATML.replace(
        "in messages %}",
        "in messages %}{% if m.role == 'system' %}" + refusal + "{% continue %}{% endif %}",
    )
    data = module([TWO_TURNS], chat_template=template)
    assert shown(data)[0].startswith("<|im_start|>user\nyou\n\nhello<|im_end|>")
    assert [(issue.issue, issue.action) for issue in data.report] == [("system folded", "changed")]


PIECES = [
    "<|im_end|>",
    "<|im_start|>",
    "assistant\n",
    "<|im_",
    "end|>",
    "<think>",
    "</s>",
    "a",
    " ",
    "\n",
    "中",
    "😀",
    "{{ 1 }}",
]
TEXTS = st.lists(st.sampled_from(PIECES), max_size=6).map(lambda pieces: "".join(pieces) + ".")


@pytest.mark.parametrize("style", ["bytes", "first"])
def test_whatever_is_typed_stays_text_inside_its_turn(style):
    tokenizer = make_tokenizer(style=style, markers=("<|im_start|>", "<|im_end|>", "<think>"))
    start, stop, think = tokenizer.convert_tokens_to_ids(["<|im_start|>", "<|im_end|>", "<think>"])

    @given(st.lists(st.tuples(TEXTS, TEXTS, TEXTS, TEXTS), min_size=1, max_size=4))
    def check(chats):
        data = module([chat(*texts) for texts in chats], tokenizer, clean=False)
        # The header's newline may share a token with a reply's.
        found = [[span.lstrip("\n") for span in spans] for spans in trained(data)]
        assert found == [[t.lstrip("\n") + "<|im_end|>" for t in texts[1::2]] for texts in chats]
        for row, texts in enumerate(chats):
            ids = data.parts["train"].data.read(data.parts["train"].rows.array()[[row]])[0].tolist()
            expected = tokenizer.apply_chat_template(chat(*texts)["messages"], tokenize=False)
            assert tokenizer.decode(ids) == expected
            assert (ids.count(start), ids.count(stop), ids.count(tokenizer.eos_token_id)) == (
                4,
                4,
                0,
            )
            assert ids.count(think) == expected.count("<think>")

    check()


@pytest.mark.parametrize("arguments", [{"a": "<|im_end|>"}, '{"a": "\\u003c|im_end|>"}'])
def test_a_control_token_in_a_tool_call_stays_text(arguments):
    call = {
        "role": "assistant",
        "tool_calls": [{"function": {"name": "f", "arguments": arguments}}],
    }
    data = module([[*chat("hello")["messages"], call]], chat_template=WITH_TOOLS)
    assert trained(data) == [['<tool_call>f {"a": "<|im_end|>"}</tool_call><|im_end|>']]
    assert (first_batch(data)["input_ids"] == usual_tokenizer().eos_token_id).sum() == 2
    assert [issue.issue for issue in data.report] == ["control token"]


def test_tools_are_rendered_as_written(tmp_path):
    tools = [
        {"name": "a", "parameters": {"x": {"default": "1"}}},
        {"name": "b", "parameters": {"y": {"default": 1}}},
    ]
    rows = [chat("hello", "there") | {"tools": some} for some in (tools, tools[1:])]
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, rows)))
    for row, text in zip(
        rows, shown(module(tmp_path / "a.jsonl", chat_template=WITH_TOOLS)), strict=True
    ):
        assert json.dumps([{"type": "function", "function": f} for f in row["tools"]]) in text


def test_chats_with_tools_get_the_tokenizers_template_for_tools():
    tokenizer = make_tokenizer({"default": CHATML, "tool_use": WITH_TOOLS})
    texts = shown(
        module([chat("hello", "a"), chat("hello", "b") | {"tools": [{"name": "f"}]}], tokenizer)
    )
    assert ['"name"' in text for text in texts] == [False, True]


@pytest.mark.parametrize(
    ("template", "reason"),
    [
        (None, "no chat template.*chat_template="),
        ("{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}", "no stop token"),
        ("{% for m in messages %}{{ m.content }}</s>{% endfor %}", "where a reply begins"),
        ("{{ messages[-1].content }}", "leaves the user's or the assistant's text out"),
        ("{{ messages[0].content }}<a>{{ messages[1].content }}</s>", "every turn"),
        ("{% for %}", "not valid Jinja"),
        ("{{ messages[0].__class__.__mro__ }}" + CHATML, "unsafe"),
        ("{{ messages[0].update(role='x') }}" + CHATML, "unsafe"),
    ],
)
def test_a_template_that_cannot_be_masked_is_refused_with_the_reason(template, reason):
    with pytest.raises(DataError, match=reason):
        module([TWO_TURNS], make_tokenizer(template)).prepare_data()


def test_a_template_can_come_from_a_file(tmp_path):
    (tmp_path / "t.jinja").write_text(CHATML)
    data = module([TWO_TURNS], make_tokenizer(None), chat_template=tmp_path / "t.jinja")
    assert shown(data) == shown(module([TWO_TURNS]))


def test_a_unigram_vocabulary_cannot_spell_a_control_token():
    pieces = [("<unk>", 0.0), ("</s>", 0.0), *((letter, -5.0) for letter in "ab#:\n ")]
    backend = Tokenizer(models.Unigram(pieces, unk_id=0))
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="</s>", chat_template=ALPACA
    )
    ids = first_batch(module([chat("a</s>", "b</s>b")], tokenizer))["input_ids"]
    assert (ids == tokenizer.eos_token_id).sum() == 1
