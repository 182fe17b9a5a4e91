"""Every shape of row becomes the same chat."""

import json

import pytest

from datamodules import DataError
from datamodules.text.chat.formats.chat import BadChat, Chat
from datamodules.text.chat.formats.names import RowFormat
from datamodules.text.chat.formats.reader import ChatReader
from tests.text.support import chat

SIMPLE = chat("Q", "A")["messages"]
LONGER = chat("Q0", "A0", "Q\n\nmore", "A", system="S")["messages"]


def read(row, columns=None, roles=None):
    return ChatReader(RowFormat.checked(columns, roles)).read(row)


@pytest.mark.parametrize(
    "row",
    [
        {"messages": SIMPLE, "id": 7, "prompt": "ignored"},
        SIMPLE,
        {"messages": json.dumps(SIMPLE)},
        {"messages": repr(SIMPLE)},
        {"conversations": [{"from": "human", "value": "Q"}, {"from": "GPT ", "value": "A"}]},
        {"messages": [m | {"content": [{"type": "text", "text": m["content"]}]} for m in SIMPLE]},
        {"messages": [m | {"tool_calls": None, "name": None} for m in SIMPLE], "tools": []},
        {"instruction": "Q", "input": "", "output": "A", "system": None, "history": []},
        {"instruction": "Q", "input": float("nan"), "output": "A"},
        {"prompt": "Q", "completion": "A"},
        {"prompt": SIMPLE[:1], "completion": SIMPLE[1:]},
        {"Question ": "Q", "ANSWER": "A"},
        {"input": "Q", "output": "A"},
        {"messages": None, "question": "Q", "answer": "A"},
    ],
)
def test_shapes_are_recognised_untold(row):
    assert read(row) == Chat(SIMPLE)


def test_a_question_beside_an_instruction_is_not_lost():
    def prompt(row, **options):
        return read(row | {"question": "Why?", "answer": "A"}, **options).messages[0]["content"]

    assert prompt({"instruction": "Be brief.", "context": "C"}) == "Be brief.\n\nC\n\nWhy?"
    assert prompt({"prompt": "Tell me: Why?"}) == "Tell me: Why?"
    assert prompt({"ask": "Q"}, columns={"prompt": "ask"}) == "Q"


def test_alpaca_brings_its_input_system_and_history():
    row = {"instruction": "Q", "input": "more", "output": "A", "system": "S"}
    assert read(row | {"history": [["Q0", "A0"]]}).messages == LONGER


def test_replies_inside_a_prompt_are_only_context():
    messages = read({"prompt": LONGER[:-1], "completion": LONGER[-1:]}).messages
    assert [m.get("weight", 1) for m in messages] == [1, 1, 0, 1, 1]


def test_a_number_is_an_answer_too():
    assert read({"question": "Q", "answer": 0}).messages[1]["content"] == "0"


def test_a_column_map_names_the_rest():
    columns = {"prompt": "ask", "completion": "say"}
    assert read({"ask": "Q", "say": "A", "output": "no"}, columns=columns).messages == SIMPLE


def test_roles_can_be_named_and_wrong_maps_are_refused():
    row = [{"role": "customer", "content": "Q"}, {"role": "agent", "content": "A"}]
    assert read(row, roles={"customer": "user", "agent": "assistant"}).messages == SIMPLE
    with pytest.raises(DataError, match="'client'"):
        read(row, roles={"customer": "client"})
    with pytest.raises(DataError, match="columns must map"):
        read(row, columns={"a": "b"})


@pytest.mark.parametrize(
    "message",
    [
        {"role": "assistant", "function_call": {"name": "f", "arguments": {"a": 1}}},
        {
            "role": "assistant",
            "content": None,
            "tool_calls": [{"name": "f", "parameters": {"a": 1}}],
        },
        {"from": "function_call", "value": '{"name": "f", "arguments": {"a": 1}}'},
    ],
)
def test_older_forms_of_tool_calls_become_todays(message):
    call = {"type": "function", "function": {"name": "f", "arguments": {"a": 1}}}
    assert read([message]).messages == [{"role": "assistant", "tool_calls": [call]}]


def test_reasoning_is_found_under_each_of_its_names():
    parts = [{"type": "thinking", "thinking": "R"}, {"type": "text", "text": "A"}]
    for message in (
        {"content": "A", "thinking": "R"},
        {"content": "A", "reasoning": "R"},
        {"content": parts},
    ):
        (found,) = read([{"role": "assistant", **message}]).messages
        assert (found["content"], found["reasoning_content"], found["thinking"]) == ("A", "R", "R")


@pytest.mark.parametrize(
    ("row", "reason"),
    [
        (5, "not an object"),
        ({"messages": 5}, "not a list"),
        ({"prompt": " ", "completion": "A"}, "its prompt is empty"),
        ({"prompt": "Q", "completion": {"parts": ["wheel", "tyre"]}}, "nor a message.*convert="),
        ({"prompt": "Q", "completion": {"message": "Hello", "code": 3}}, "nor a message"),
        ({"messages": "__import__('os')"}, "not JSON"),
        ({"messages": ["hi"]}, "not an object"),
        ([{"content": "hi"}], "no role"),
        ([{"role": "user"}], "no content"),
        ([{"role": "user", "content": [{"type": "image_url"}]}], "only text"),
        ([{"role": "tool", "content": [{"type": "tool-result", "result": 3}]}], "'tool-result'"),
        ([{"role": "assistant", "content": "A", "weight": 0.5}], "not 0 or 1"),
        ([{"role": "assistant", "tool_calls": [{"id": 1}]}], "no function name"),
        ({"messages": SIMPLE, "tools": json.loads("[" * 70 + "]" * 70)}, "over 64 levels"),
    ],
)
def test_a_malformed_row_says_what_is_wrong(row, reason):
    with pytest.raises(BadChat, match=reason):
        read(row)
