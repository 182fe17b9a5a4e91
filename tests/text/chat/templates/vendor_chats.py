"""The vendors' templates that trl ships, and chats of every kind to try them on."""

import importlib.util
import re
from pathlib import Path

from tests.text.support import chat

_TRL = importlib.util.find_spec("trl")
FOLDER = Path(_TRL.origin).with_name("chat_templates") if _TRL else None
TEMPLATES = {
    path.stem: path.read_text(encoding="utf-8")
    for path in (sorted(FOLDER.glob("*.jinja")) if FOLDER else ())
}
VENDORS = [name for name in TEMPLATES if not name.endswith("_training")]
MARKER = re.compile(r"<[^<>\s'\"{}+~]{1,40}>|\[/?[A-Z_]{3,}\]")

_CITY = {"type": "object", "properties": {"city": {"type": "string", "description": "A city"}}}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "description": "Now", "parameters": _CITY}}
]


def call(*cities, **more):
    calls = [
        {
            "id": f"{city:_<9}",
            "type": "function",
            "function": {"name": "weather", "arguments": {"city": city}},
        }
        for city in cities
    ]
    return {"role": "assistant", "content": "", "tool_calls": calls, **more}


def result(city, text):
    return {"role": "tool", "name": "weather", "tool_call_id": f"{city:_<9}", "content": text}


def _with_reasoning(row):
    turns = row["messages"]
    thoughts = [{"reasoning_content": f"Thought {i}."} for i in range(len(turns))]
    return {
        "messages": [
            m | t if m["role"] == "assistant" else m for m, t in zip(turns, thoughts, strict=True)
        ]
    }


def _using_tools(*middle):
    ask, reply, *more = chat("Ask: weather?", "Say mild.", "Ask again.", "Say bye.")["messages"]
    return {"messages": [ask, *middle, reply, *more], "tools": TOOLS}


# Whatever the user, the system or a tool writes has "Ask" in it; each reply has "Say".
TEXT_CHATS = {
    "one turn": chat("Ask one.", "Say one."),
    "three turns": chat("Ask one.", "Say one.", "Ask two.", "Say two,\n\nso.", "Ask 3", "Say 3"),
    "system": chat("Ask one.", "Say one.", "Ask two.", "Say two.", system="Ask nicely."),
    "Chinese and emoji": chat("Ask 你好？", "好的 Say 😀。", "Ask 👩‍👩‍👧", "😀 Say 再见"),
    "spaces": chat(" Ask one.\n", "\nSay one. ", "Ask two. ", "  Say two.\n"),
    "ends on the user": chat("Ask one.", "Say one.", "Ask two."),
    "reasoning": _with_reasoning(chat("Ask one.", "Say one.", "Ask two.", "Say two.")),
    "think tags": chat(
        "Ask one.",
        "<think>\nHm.\n</think>\n\nSay one.",
        "Ask two.",
        "<think>\nSo.\n</think>\n\nSay two.",
    ),
}
TOOL_CHATS = {
    "one call": _using_tools(call("Oslo"), result("Oslo", "Ask 3C")),
    "two rounds": _using_tools(
        call("Oslo"), result("Oslo", "Ask 3C"), call("Rome"), result("Rome", "Ask 9C")
    ),
    "parallel calls": _using_tools(
        call("Oslo", "Rome"), result("Oslo", "Ask 3C"), result("Rome", "Ask 9C")
    ),
    "text with a call": _using_tools(call("Oslo", content="Wait."), result("Oslo", "Ask 3C")),
    "ends on a call": {
        "messages": [*chat("Ask: weather?")["messages"], call("Oslo")],
        "tools": TOOLS,
    },
}
