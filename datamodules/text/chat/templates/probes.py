"""Made-up messages, with which a template is tried out."""

from typing import Any

from datamodules.text.chat.formats.chat import Message

# Words that no template writes by itself, so that each can be found again in the text.
SYSTEM, THOUGHT = "ZqsystemqZ", "ZqthoughtqZ"
ASK, ASK_2 = "ZqaskqZ", "ZqaskmoreqZ"
REPLY, REPLY_2 = "ZqreplyqZ", "ZqreplymoreqZ"
RESULT, RESULT_2 = "ZqresultqZ", "ZqresultmoreqZ"
NAME, VALUE, ABOUT = "ZqnameqZ", "ZqvalueqZ", "ZqaboutqZ"

_PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "A key"}}}
TOOLS = [
    {
        "type": "function",
        "function": {"name": NAME, "description": ABOUT, "parameters": _PARAMETERS},
    }
]


def say(role: str, content: Any, **more: Any) -> Message:
    return {"role": role, "content": content, **more}


THOUGHTFUL_REPLY = say("assistant", REPLY, reasoning_content=THOUGHT, thinking=THOUGHT)


def probe_call(count: int = 1) -> Message:
    function = {"name": NAME, "arguments": {"key": VALUE}}
    calls = [{"id": f"call0000{i}", "type": "function", "function": function} for i in range(count)]
    return {"role": "assistant", "tool_calls": calls}


def probe_result(content: str = RESULT, number: int = 0) -> Message:
    return say("tool", content, name=NAME, tool_call_id=f"call0000{number}")


def between(text: str, first: str, second: str | None = None) -> str | None:
    """What follows `first`, up to `second`; None if either is missing."""
    _, found, rest = text.partition(first)
    if not found or (second is not None and second not in rest):
        return None
    return rest if second is None else rest.partition(second)[0]
