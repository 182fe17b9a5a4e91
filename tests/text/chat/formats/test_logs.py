"""Every API's export of one conversation gives the same chat, and no field of it goes unseen."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from datamodules import DataError
from datamodules.text.chat.formats.chat import BadChat
from datamodules.text.chat.formats.names import RowFormat
from datamodules.text.chat.formats.reader import ChatReader
from tests.text.chat.formats import exports
from tests.text.chat.formats.exports import REQUESTS, TRANSCRIPTS, say, text
from tests.text.support import WITH_TOOLS, make_tokenizer, module, shown

EXPORTS = REQUESTS | TRANSCRIPTS
PLAIN_SHAPES = {
    "alpaca": {"instruction": "Q", "input": "I", "output": "A", "history": [["q", "a"]]},
    "pair of lists": {"prompt": [say("user", "Q")], "completion": [say("assistant", "A")]},
    "question": {"question": "Q", "answer": "A"},
    "tokens": {"input_ids": [1, 2], "labels": [-100, 2]},
    "list": [say("user", [text("Q")]), say("assistant", "A")],
}


def new_reader():
    return ChatReader(template_reads=lambda role, key: key == "thinking")


@pytest.mark.parametrize("name", EXPORTS)
def test_each_export_gives_the_same_chat(name):
    chat = new_reader().read(EXPORTS[name])
    assert chat.tools == [exports.TOOL]
    assert [(m["role"], m.get("content")) for m in chat.messages] == [
        ("system", exports.SYSTEM),
        ("user", exports.ASK),
        ("assistant", None),
        ("tool", exports.RESULT),
        ("assistant", exports.REPLY),
    ]
    _, _, calling, result, reply = chat.messages
    (call,) = calling["tool_calls"]
    assert call["function"]["name"] == "weather"
    assert call["function"]["arguments"] in (exports.ARGUMENTS, json.dumps(exports.ARGUMENTS))
    assert call.get("id") == result.get("tool_call_id")
    assert calling["reasoning_content"] == exports.THOUGHT
    assert (calling.get("weight", 1), reply.get("weight", 1)) == (name in TRANSCRIPTS, 1)


def test_one_chat_may_mix_vendors():
    gemini, bedrock = TRANSCRIPTS["gemini"]["contents"], TRANSCRIPTS["bedrock"]["messages"]
    messages = new_reader().read([*bedrock[:2], *gemini[2:]]).messages
    assert [m["role"] for m in messages] == ["user", "assistant", "tool", "assistant"]
    assert (messages[2]["name"], messages[2]["content"]) == ("weather", exports.RESULT)


def test_each_part_of_a_message_is_read_as_its_own_vendors():
    call = {"type": "tool_use", "id": "c1", "name": "f", "input": {}}
    parts = [text("Hm.") | {"thought": True}, {"cache_control": {"ttl": 5}, "text": "So."}, call]
    reply = new_reader().read([say("user", "Q"), say("assistant", parts, tool_calls="[]")])[0][1]
    assert (reply["reasoning_content"], reply["content"]) == ("Hm.", "So.")
    assert reply["tool_calls"][0]["id"] == "c1"

    older = say("assistant", parts[:1], function_call={"name": "f", "arguments": "{}"})
    assert "tool_calls" in new_reader().read([say("user", "Q"), older]).messages[1]


def test_a_result_in_the_system_prompt_is_not_passed_over():
    system = [text("S"), {"type": "tool_result", "tool_use_id": "c1", "content": "R"}]
    with pytest.raises(BadChat, match="system holds a tool's result"):
        new_reader().read({"system": system, "question": "Q", "answer": "A"})


@pytest.mark.parametrize("meaning", ["user", None])
def test_roles_do_not_apply_to_the_text_of_a_system_column(meaning):
    reader = ChatReader(RowFormat.checked(None, {"system": meaning}))
    chat = reader.read({"system": "S", "question": "Q", "answer": "A"})
    assert chat.messages[0] == say("system", "S")


def test_a_tools_data_stays_data_whatever_its_keys_are_called():
    hits = [{"thought": "A penny for them.", "text": "An idiom."}]
    result = new_reader().read([say("user", "Q"), say("tool", hits)]).messages[1]
    assert json.loads(result["content"]) == hits


def objects_in(value):
    children = value.values() if isinstance(value, dict) else value
    found = [value] if isinstance(value, dict) else []
    return found + [o for c in children if isinstance(c, dict | list) for o in objects_in(c)]


@pytest.mark.parametrize("name", EXPORTS | PLAIN_SHAPES)
def test_a_field_planted_in_any_object_is_used_named_or_refused(name):
    original = json.dumps((EXPORTS | PLAIN_SHAPES)[name])
    for place in range(len(objects_in(json.loads(original)))):
        row, reader = json.loads(original), new_reader()
        objects_in(row)[place]["zq_planted"] = "zq"
        try:
            chat = reader.read(row)
        except (BadChat, DataError) as refusal:
            assert "zq_planted" in str(refusal)
            continue
        unused = str(reader.ledger.sentences())
        # Arguments, results and schemas are data, and the model is shown all of them.
        messages = getattr(chat, "messages", ())
        data = [
            getattr(chat, "tools", None),
            [(m.get("content"), m.get("tool_calls")) for m in messages],
        ]
        is_in_unused_field = any(
            "zq_planted" in str(o[k]) and repr(k) in unused for o in objects_in(row) for k in o
        )
        assert "zq_planted" in unused + str(data) or is_in_unused_field, row


@settings(max_examples=25, derandomize=True, deadline=None)
@given(st.data())
def test_the_summary_or_the_model_gets_a_planted_field(data):
    name = data.draw(st.sampled_from(sorted(EXPORTS | PLAIN_SHAPES)))
    row = json.loads(json.dumps((EXPORTS | PLAIN_SHAPES)[name]))
    key = data.draw(st.from_regex(r"zq[a-z_]{1,8}", fullmatch=True))
    is_setting = [{"effort": "low"}, {"type": "enabled"}, {"type": "ephemeral"}]
    place = data.draw(st.sampled_from([o for o in objects_in(row) if o not in is_setting]))
    place[key] = data.draw(st.sampled_from(["x", 0, False, [1], {"a": 1}]))
    datamodule = module([row], make_tokenizer(WITH_TOOLS), max_lost=1)
    try:
        seen = datamodule.summary() + shown(datamodule)[0]
    except DataError as error:
        seen = str(error)
    assert key in seen


@settings(max_examples=300, derandomize=True, deadline=None)
@given(st.data())
def test_any_value_anywhere_is_read_dropped_or_refused(data):
    name = data.draw(st.sampled_from(sorted(EXPORTS | PLAIN_SHAPES)))
    row = json.loads(json.dumps((EXPORTS | PLAIN_SHAPES)[name]))
    place = data.draw(st.sampled_from(objects_in(row)))
    odd_values = [None, "", "{", "[]", 0, 1.5, True, [], {}, [None], [[]], [{}], {"type": []}]
    place[data.draw(st.sampled_from(sorted(place)))] = data.draw(st.sampled_from(odd_values))
    try:
        chat = new_reader().read(row)
    except (BadChat, DataError):
        return
    for message in getattr(chat, "messages", ()):
        assert isinstance(message.get("content"), str) or message["tool_calls"]


@pytest.mark.parametrize(
    ("response", "kind"),
    [
        (
            {"choices": [{"message": say("assistant", "Mi"), "finish_reason": "length"}]},
            "unfinished reply",
        ),
        (say("assistant", [text("Mi")], stop_reason="max_tokens"), "unfinished reply"),
        ({"status": "incomplete", "output": [say("assistant", "Mi")]}, "unfinished reply"),
        ({"error": {"message": "Too many requests"}}, "no reply"),
        ({"candidates": [{"finishReason": "SAFETY"}]}, "no reply"),
    ],
)
def test_a_request_that_failed_or_was_cut_off_is_dropped(response, kind):
    with pytest.raises(BadChat) as dropped:
        new_reader().read({"messages": [say("user", "Q")], "response": response})
    assert dropped.value.kind == kind


def test_several_choices_and_turns_kept_by_the_server_need_a_decision():
    choices = [{"message": say("assistant", reply)} for reply in "AB"]
    with pytest.raises(DataError, match="2 replies.*convert="):
        new_reader().read({"messages": [say("user", "Q")], "choices": choices})
    with pytest.raises(DataError, match="previous_response_id"):
        new_reader().read(REQUESTS["responses"] | {"previous_response_id": "resp_1"})
