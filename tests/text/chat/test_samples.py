"""Each reply has loss once, as the model would generate it, and long chats keep whole replies."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from augment import ReplaceSynonyms
from datamodules.text.chat.formats.reader import ChatReader
from datamodules.text.chat.templates.samples import samples_of
from tests.text.chat.templates.test_vendor_templates import Vendor
from tests.text.chat.templates.vendor_chats import TEMPLATES
from tests.text.support import chat, make_tokenizer, module, shown, trained

LAST_THOUGHT_ONLY = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if loop.last and m.thinking %}<think>{{ m.thinking }}</think>{% endif %}"
    "{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def reasoned(*texts):
    row = chat(*texts)
    for reply in row["messages"][1::2]:
        reply["reasoning_content"] = f"on {reply['content']}"
    return row


def reasoning_module(rows, **options):
    return module(rows, chat_template=LAST_THOUGHT_ONLY, **options)


def test_each_thought_is_trained_in_a_sample_of_its_own():
    data = reasoning_module([reasoned("a", "b", "c", "d"), chat("e", "f", "g", "h")])
    assert trained(data) == [
        ["<think>on b</think>b<|im_end|>"],
        ["<think>on d</think>d<|im_end|>"],
        ["f<|im_end|>", "h<|im_end|>"],
    ]
    assert "assistant\nb<|im_end|>" in shown(data)[1]
    assert data.items(range(3), "train") == ["train/0", "train/0, sample 2", "train/1"]
    assert [(issue.item, issue.issue) for issue in data.report] == [("train/0", "several samples")]
    assert "0.0% removed by the template" in data.summary()


def test_a_last_reply_keeps_its_thought_though_a_user_turn_follows():
    data = reasoning_module([reasoned("a", "b", "c", "d", "thanks")], train_on="last")
    assert trained(data) == [["<think>on d</think>d<|im_end|>"]]


def test_with_loss_on_everything_each_turn_has_it_once():
    data = reasoning_module([reasoned("Q1", "A1", "Q2", "A2", "Q3")], train_on="all")
    with_loss = "".join(text for texts in trained(data) for text in texts)
    assert [with_loss.count(w) for w in ("Q1", "on A1", ">A1", "Q2", "on A2", "Q3")] == [1] * 6


def test_a_chats_samples_go_or_stay_together():
    rows = [reasoned("hello", f"b{i}", "big", f"d{i}") for i in range(40)]
    augment = [ReplaceSynonyms({"big": ["large"]})]
    data = reasoning_module([*rows, rows[0]], val_split=0.25, exclude=["train/1"], augment=augment)
    train, val = (data.items(range(len(data.parts[s].rows)), s) for s in ("train", "val"))
    train_chats, val_chats = ({name.partition(",")[0] for name in names} for names in (train, val))
    assert len(train_chats) + len(val_chats) == len(train_chats | val_chats) == 39
    assert (len(train), len(val)) == (4 * len(train_chats), 2 * len(val_chats))


def test_a_very_long_chat_gives_only_the_samples_that_could_fit():
    data = reasoning_module([reasoned(*["a", "b"] * 2000)], max_length=64, max_lost=1)
    assert len(data.parts["train"].data.table) < 25
    assert all(texts[0].startswith("<think>") for texts in trained(data))


@pytest.mark.skipif(not TEMPLATES, reason="needs trl")
@pytest.mark.parametrize("name", ["qwen3", "gptoss", "glm4moe"])
def test_vendors_replies_have_the_form_and_context_of_a_last_reply(name):
    format = Vendor(name).format

    @given(st.lists(st.sampled_from(["thought", "plain", "call", "ignored"]), max_size=4))
    @settings(max_examples=15, deadline=None, derandomize=True, database=None)
    def check(sorts):
        messages = []
        for at, sort in enumerate(["thought", *sorts, "thought"]):
            if not messages or messages[-1]["role"] != "tool":
                messages.append({"role": "user", "content": f"Ask{at}"})
            reply = {"role": "assistant", "content": f"Say{at}", "weight": int(sort != "ignored")}
            messages.append(reply if sort == "plain" else reply | {"thinking": f"Think{at}"})
            if sort == "call":
                call = {"type": "function", "function": {"name": "f", "arguments": {"a": at}}}
                messages[-1] |= {"content": "", "tool_calls": [call]}
                messages.append({"role": "tool", "name": "f", "content": "done"})
        whole = ChatReader().read({"messages": messages})
        expected = []
        for at, message in enumerate(whole.messages):
            if message.get("weight"):
                alone = format(whole._replace(messages=whole.messages[: at + 1]))
                expected.append((alone.text[: alone.spans[-1][1]], alone.spans[-1][0]))
        samples = samples_of(whole, format, "assistant", 10**6)
        assert [(s.text[:end], start) for s in samples for start, end in s.spans] == expected

    check()


def test_apertus_gets_thoughts_as_blocks(real_data):
    source = (real_data / "templates/Apertus-8B-Instruct.jinja").read_text()
    data = module([reasoned("a", "b", "c", "d")], make_tokenizer(source))
    assert trained(data) == [
        [f"<|inner_prefix|>on {text}<|inner_suffix|>{text}<|assistant_end|>" for text in "bd"]
    ]


@pytest.mark.parametrize("train_on", ["assistant", "all"])
def test_a_long_chat_is_cut_after_the_last_reply_that_fits(train_on):
    row = chat("a <|im_end|>", "b", "c", "d", "e", "two" + " two" * 30)
    two_turns = module([chat("a <|im_end|>", "b", "c", "d")], train_on=train_on)
    length = int(two_turns.parts["train"].data.table["length"][0]) - 1
    for max_length, last in ((length - 1, "b"), (length, "d"), (length + 35, "d")):
        (text,) = shown(module([row], max_length=max_length, train_on=train_on, max_lost=1))
        assert text.endswith(f"{last}<|im_end|>»")
