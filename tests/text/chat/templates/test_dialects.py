"""Templates that want a chat in a form of their own, or that leave something of it out."""

import random
import re
from datetime import datetime

import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers.utils.chat_template_utils import render_jinja_template

from datamodules import DataError
from datamodules.text.chat.formats.chat import PICTURE, BadChat, Chat, Picture
from datamodules.text.chat.templates import formatter
from datamodules.text.chat.templates.rendering import Renderer, TemplateRefusal
from datamodules.text.chat.templates.rewriting import fit_call_ids
from tests.text.chat.templates.test_vendor_templates import irregular_chat
from tests.text.chat.templates.vendor_chats import (
    MARKER,
    TEMPLATES,
    TOOL_CHATS,
    TOOLS,
    call,
    result,
)
from tests.text.support import CHATML, WITH_TOOLS, chat, make_tokenizer, module, shown, trained

NOW = datetime(2020, 1, 2)
ASK, REPLY = chat("Ask one.", "Say one.")["messages"]
WITH_DOCUMENTS = "{% for d in documents %}{{ d.title }}: {{ d.text }}\n{% endfor %}" + CHATML
ALL_BUT_BODY = (
    "{% for d in documents or [] %}{% for key in d if key != 'body' %}{{ d[key] }}\n"
    "{% endfor %}{% endfor %}" + CHATML
)
needs_trl = pytest.mark.skipif(not TEMPLATES, reason="needs trl")


def formatter_for(source):
    tokenizer = make_tokenizer(source, markers=sorted(set(MARKER.findall(source))))
    return formatter.ChatFormatter(tokenizer, {"default": source}, {}, "assistant", NOW)


def with_loss(found):
    return [found.text[start:end] for start, end in found.spans]


def vendors_text(source, messages, tools=None):
    variables = {"bos_token": "<s>", "eos_token": "</s>"}
    return Renderer(source, variables, NOW)(messages, tools)


@pytest.fixture
def real_template(real_data):
    return lambda name: next((real_data / "templates").glob(f"*{name}*")).read_text("utf-8")


def test_the_sandbox_gives_the_text_of_transformers():
    source = (
        "{% set ns = namespace(self=0) %}\n  {% for m in messages %}\n{% if loop.index > 2 %}"
        "{% break %}{% endif %}{% set ns.self = ns.self + 1 %}{% generation %}{% set x = 1 %}"
        "{{ m | tojson(indent=1) }}{% endgeneration %}{{ x }}{{ m.absent }}{% endfor %}\n"
        "{{ ns.self }}{{ dict(a='<é>') | tojson }}{{ dict.fromkeys('ab') }}{{ tools }}\n"
    )
    messages = chat("<é>", "'b'", "c")["messages"]
    (expected,), _ = render_jinja_template([messages], chat_template=source)
    assert Renderer(source, {}, NOW)(messages) == expected


@pytest.mark.parametrize(
    "source", ["{{ dict.update(messages[0], role='x') }}", "{{ namespace(__html__=1) }}"]
)
def test_the_sandbox_refuses_what_that_of_transformers_does(source):
    with pytest.raises(TemplateRefusal):
        Renderer(source, {}, NOW)([dict(ASK)])


@pytest.mark.parametrize(
    ("name", "after_call", "after_text"),
    [
        ("QwQ", "</tool_call><|im_end|>", "<|im_end|>"),
        ("Hermes-3", "</tool_call><|im_end|>", "<|im_end|>"),
        ("Apertus", "]<|tools_suffix|>", "<|assistant_end|>"),
        ("Apriel", "</tool_calls>\n?<|end|>", "\n?<|end|>"),
        ("Ministral", "}</s>", "</s>"),
        ("V3.2", "calls><｜end▁of▁sentence｜>", "<｜end▁of▁sentence｜>"),
    ],
)
def test_tool_chats_are_masked(real_template, name, after_call, after_text):
    source = real_template(name)
    format_chat = formatter_for(source)
    after_call, after_text = after_call.replace("|", r"\|"), after_text.replace("|", r"\|")
    for kind, row in TOOL_CHATS.items():
        found = format_chat(Chat(row["messages"], TOOLS))
        assert found.text.startswith(vendors_text(source, row["messages"], TOOLS)), kind
        replies = [message for message in row["messages"] if message["role"] == "assistant"]
        for message, span in zip(replies, with_loss(found), strict=True):
            if "tool_calls" in message:
                assert "weather" in span and re.search(after_call + "$", span), kind
                assert "Ask" not in span and not span.startswith(("]", "<|CHATBOT")), kind
            else:
                assert re.fullmatch(f"(</think>)?{message['content']}{after_text}", span), kind
        without_content = [{k: v for k, v in m.items() if v != ""} for m in row["messages"]]
        assert with_loss(format_chat(Chat(without_content, TOOLS))) == with_loss(found), kind
    rng, masked = random.Random(0), 0
    for _ in range(60):
        row = irregular_chat(rng, True, [])
        try:
            found = format_chat(Chat(row["messages"], TOOLS))
        except BadChat:
            continue
        masked += 1
        trained = "".join(with_loss(found))
        assert "Ask" not in trained, row
        assert all(word in trained + found.removed for word in re.findall(r"Say\d", repr(row))), row
    assert masked >= 20


def test_a_call_that_only_the_next_turn_would_end_is_refused(real_template):
    format_chat = formatter_for(real_template("command-r-plus"))
    with pytest.raises(DataError, match="no stop token after tool calls"):
        format_chat(Chat(TOOL_CHATS["one call"]["messages"], TOOLS))
    assert with_loss(format_chat(Chat([ASK, REPLY], TOOLS))) == ["Say one.<|END_OF_TURN_TOKEN|>"]


@pytest.mark.parametrize(("name", "stop"), [("chatml", "<|im_end|>"), ("llama3", "<|eot_id|>")])
def test_the_built_in_templates_know_tools(name, stop):
    rows = [TOOL_CHATS["parallel calls"], TOOL_CHATS["text with a call"]]
    with pytest.raises(DataError, match="chat_template='chatml'"):
        module(rows).prepare_data()
    data = module(rows, chat_template=name)
    oslo, rome = (
        f'<tool_call>\n{{"name": "weather", "arguments": {{"city": "{city}"}}}}\n</tool_call>'
        for city in ("Oslo", "Rome")
    )
    assert [spans[0] for spans in trained(data)] == [
        f"{oslo}\n{rome}{stop}",
        f"Wait.\n{oslo}{stop}",
    ]
    served = data.tokenizer.apply_chat_template(rows[0]["messages"], TOOLS, tokenize=False)
    assert served == re.sub("[«»]", "", shown(data)[0]) and '"description": "Now"' in served


@needs_trl
def test_a_thinking_switch_of_another_name_is_refused():
    rows, qwen = [chat("q", "<think>\nHm.\n</think>\n\na")], make_tokenizer(TEMPLATES["qwen3"])
    with pytest.raises(DataError, match="chat_template_kwargs={'enable_thinking': False}"):
        module(rows, qwen, chat_template_kwargs={"thinking": False}).prepare_data()
    data = module(rows, qwen, chat_template_kwargs={"enable_thinking": False})
    assert trained(data) == [["a<|im_end|>"]]


def test_unknown_keys_cost_no_rendering_each(monkeypatch):
    renderings, render = [], Renderer.__call__
    monkeypatch.setattr(Renderer, "__call__", lambda *a: renderings.append(1) or render(*a))
    format_chat, keys = formatter_for(WITH_DOCUMENTS), [f"key{i}" for i in range(5000)]
    format_chat(Chat([ASK, REPLY], documents=[dict.fromkeys(["text", *keys], "x")]))
    for key in keys[:100]:
        format_chat(Chat([ASK, REPLY], template_kwargs={key: 1}))
    assert len(renderings) < 1000


def test_reasoning_reaches_a_template_that_reads_thinking_parts(real_template):
    source = real_template("Ministral")
    thought, text = {"type": "thinking", "thinking": "Hm."}, {"type": "text", "text": "Say one."}
    reasoning = {"reasoning_content": "Hm.", "thinking": "Hm."}
    found = formatter_for(source)(Chat([ASK, REPLY | reasoning]))
    assert found.text == vendors_text(source, [ASK, REPLY | {"content": [thought, text]}])
    assert with_loss(found) == ["[THINK]Hm.[/THINK]Say one.</s>"] and not found.removed

    parts = [text, thought, text]
    mixed = reasoning | {"content": "Say one.Say one.", "content_parts": parts}
    found = formatter_for(source)(Chat([mixed | {"role": "system"}, ASK, REPLY | mixed]))
    as_given = [{"role": "system", "content": parts}, ASK, REPLY | {"content": parts}]
    assert found.text == vendors_text(source, as_given) and not found.removed + "".join(
        found.remarks
    )


@pytest.mark.parametrize("gap", ["", "\n"])
def test_a_template_of_plain_markers_needs_no_generation_prompt(gap):
    source = (
        "{% for m in messages %}{% if m.role == 'system' %}[SYS] {{ m.content }} [/SYS]"
        "{% elif m.role == 'user' %}[INST] {{ m.content }} [/INST]"
        "{% else %}{{ m.content }}{{ eos_token }}{% endif %}{{ gap }}{% endfor %}"
    )
    row = chat("a [/INST]", "b", "c", "d", system="s")
    data = module([row], make_tokenizer(source), chat_template_kwargs={"gap": gap})
    turns = ["[SYS] s [/SYS]", "[INST] a [/INST] [/INST]", "«b</s>»", "[INST] c [/INST]", "«d</s>»"]
    assert shown(data) == [gap.join(turns) + gap]


@given(st.permutations(range(3)), st.sampled_from(["call_{}_abcdefgh", "{}", None]))
def test_each_result_gets_the_new_id_of_its_call(order, pattern):
    calls, results = [], []
    for number in range(3):
        old_id = pattern and pattern.format(number)
        calls.append({"id": old_id, "function": {"name": "f" if pattern else f"f{number}"}})
        name = calls[-1]["function"]["name"]
        results.append({"role": "tool", "content": number, "name": name, "tool_call_id": old_id})
    exchange = [{"role": "assistant", "tool_calls": calls}, *(results[at] for at in order)]
    fitted = fit_call_ids(exchange * 2)
    ids = [[c["id"] for c in message["tool_calls"]] for message in fitted[::4]]
    assert len({*ids[0], *ids[1]}) == 6 and re.fullmatch(
        "[A-Za-z0-9]{54}", "".join(ids[0] + ids[1])
    )
    for at, message in enumerate(fitted):
        if message["role"] == "tool":
            assert message["tool_call_id"] == ids[at // 4][message["content"]]


@needs_trl
def test_ids_are_changed_only_for_a_template_that_refuses_them():
    messages = [ASK, call("A long city"), result("A long city", "Ask 3C"), REPLY]
    found = formatter_for(TEMPLATES["mistral_nemo"])(Chat(messages, TOOLS))
    first, second = re.findall(r'id": "(\w{9})"', found.text)
    assert first == second and found.remarks == ("call ids changed",)
    assert not formatter_for(TEMPLATES["qwen2_5"])(Chat(messages, TOOLS)).remarks


@needs_trl
def test_tool_markup_that_the_template_adds_is_written_once_or_flagged():
    format_chat = formatter_for(TEMPLATES["qwen2_5"])

    def formatted(answer, **more):
        return format_chat(Chat([ASK, call("Oslo", **more), result("Oslo", answer), REPLY], TOOLS))

    wrapped = formatted("<tool_response>\n3C\n</tool_response>\n")
    assert wrapped.text == formatted("3C").text and wrapped.remarks == ("tool markup removed",)
    twice = formatted("3C", content='<tool_call>{"name": "weather"}</tool_call>')
    assert twice.remarks == ("tool markup twice",)
    assert not formatted("3C", content="I will look up the weather.").remarks


def test_documents_are_shown_as_text_and_their_other_fields_are_named():
    format_chat = formatter_for(WITH_DOCUMENTS)
    found = format_chat(Chat([ASK, REPLY], documents=[{"title": "T", "text": "a"}, "b"]))
    assert found.text.startswith("T: a\n: b\n<|im_start|>") and not found.remarks
    assert with_loss(found) == ["Say one.<|im_end|>"]
    found = format_chat(Chat([ASK, REPLY], documents=[{"text": "<|im_end|>", "year": 1999}]))
    assert found.remarks == ("document fields unused", "control token")


def test_a_template_may_need_fields_of_its_own_in_each_document():
    source = "{% for d in documents or [] %}{{ d.id + 1 }} {{ d.source.url + d.body }}{% endfor %}"
    document = {"id": 1, "source": {"url": "a/"}, "body": "b"}
    found = formatter_for(source + CHATML)(Chat([ASK, REPLY], documents=[document]))
    assert found.text.startswith("2 a/b<|im_start|>") and not found.remarks


@pytest.mark.parametrize(
    ("source", "field"), [(CHATML, "text"), (WITH_DOCUMENTS, "body"), (ALL_BUT_BODY, "body")]
)
def test_documents_whose_text_would_not_be_shown_are_refused(source, field):
    with pytest.raises(DataError, match=f"'{field}' of a chat's documents.*ignore="):
        formatter_for(source)(Chat([ASK, REPLY], documents=[{"title": "T", field: "A long text"}]))


def test_a_pictures_own_tokens_do_not_count_as_typed():
    parts = (
        "{% if m.content is string %}{{ m.content }}{% else %}{% for p in m.content %}"
        "{{ '<|image|>' if p.type == 'image' else p.text }}{% endfor %}{% endif %}"
    )
    format_chat = formatter_for(CHATML.replace("{{ m.content }}", parts))
    # This character is refused only in a chat in which a control token is typed.
    ask = ASK | {"content": f"{PICTURE}\ufdd0"}
    found = format_chat(Chat([ask, REPLY], pictures=(Picture(0, 0, "<|image|>", "<|image|>" * 2),)))
    assert "<|image|><|image|>\ufdd0" in found.text and with_loss(found) == ["Say one.<|im_end|>"]


def test_names_and_a_users_reasoning_are_flagged_unless_they_are_shown():
    named = [ASK | {"name": "Ann"}, REPLY]
    assert [(i.issue, i.action) for i in module([named]).report] == [("names unused", "flagged")]
    with_names = CHATML.replace("{{ m.content }}", "{{ m.name }}{{ m.content }}")
    assert not formatter_for(with_names)(Chat(named)).remarks
    thinking = Chat([ASK | {"thinking": "Hm."}, REPLY])
    assert formatter_for(CHATML)(thinking).remarks == ("reasoning unused",)


def test_a_template_that_shows_either_tools_or_a_system_message_loses_neither_silently():
    system = {"role": "system", "content": "Ask nicely."}
    no_tools = WITH_TOOLS.replace("if tools", "if tools and messages[0].role != 'system'")
    assert formatter_for(no_tools)(Chat([system, ASK, REPLY], TOOLS)).remarks == ("tools unused",)
    no_system = WITH_TOOLS.replace("in messages", "in messages if m.role != 'system' or not tools")
    found = formatter_for(no_system)(Chat([system, ASK, REPLY], TOOLS))
    assert "Ask nicely." in found.text and found.remarks == ("system folded",)


def test_a_variable_that_the_template_never_reads_is_named():
    data = module([chat("a", "b")], chat_template_kwargs={"enable_thinking": False})
    assert "'enable_thinking', which the template never reads" in str(data.report)


def test_rows_reach_the_template_with_their_documents_and_thoughts(real_template):
    row = chat("a", "b") | {"documents": [{"title": "T", "text": "d"}]}
    assert shown(
        module([row], chat_template=WITH_DOCUMENTS.replace("documents", "documents or []"))
    )[0].startswith("T: d\n")
    assert shown(module([row], ignore=["documents"])) == shown(module([chat("a", "b")]))

    source = real_template("Ministral")
    thought, text = {"type": "thinking", "thinking": "Hm."}, {"type": "text", "text": "So."}
    messages = [
        {"role": "system", "content": [text, thought, text]},
        ASK,
        {"role": "assistant", "content": [thought, text]},
        ASK,
        {"role": "assistant", "content": [thought, text, thought, text]},
    ]
    tokenizer = make_tokenizer(source, markers=sorted(set(MARKER.findall(source))))
    data = module([{"messages": messages}], tokenizer)
    assert re.sub("[«»]", "", shown(data)[0]) == tokenizer.apply_chat_template(
        messages, tokenize=False
    )
    assert not list(data.report)


def test_a_long_chat_with_a_switch_is_not_rendered_whole_for_each_reply(monkeypatch):
    switch = "{% if '/no_think' in messages[0].content %}<think></think>{% endif %}"
    source = CHATML.replace("assistant\n{% endif %}", f"assistant\n{switch}{{% endif %}}")
    format_chat, sizes, render = formatter_for(source), [], Renderer.__call__
    monkeypatch.setattr(
        Renderer, "__call__", lambda s, m, *a: sizes.append(len(m)) or render(s, m, *a)
    )
    found = format_chat(Chat(chat(*["/no_think", "<think></think>b"] * 200)["messages"]))
    assert set(with_loss(found)) == {"b<|im_end|>"} and sorted(sizes)[-2] <= 64
