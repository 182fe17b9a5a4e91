"""Rewrites a chat that a template would refuse or misrepresent as it is.

Each function returns None if it finds nothing to change.
"""

import re
import string
from collections.abc import Callable

from xxhash import xxh3_64_intdigest

from datamodules.text.chat.formats.chat import BadChat, Message
from datamodules.text.chat.formats.messages import join_messages

_ID_LETTERS = string.ascii_letters + string.digits
_ID_LENGTH = 9
_FITTING_ID = re.compile(f"[{_ID_LETTERS}]{{{_ID_LENGTH}}}")
_REASONING_FIELDS = ("reasoning_content", "thinking", "content_parts")


def fold_system(messages: list[Message], is_shown: Callable[[int], bool]) -> list[Message] | None:
    """Moves system text into the next user turn, unless it `is_shown` at its place."""
    lost = {at for at, m in enumerate(messages) if m["role"] == "system" and not is_shown(at)}
    if not lost:
        return None
    folded: list[Message] = []
    waiting: list[Message] = []
    last_user = None
    for at, message in enumerate(messages):
        if at in lost:
            waiting.append({"role": "user", "content": message["content"]})
            continue
        if message["role"] == "user":
            last_user = len(folded)
            if waiting:
                message, waiting = join_messages([*waiting, message]), []
        folded.append(message)
    if last_user is None:
        raise BadChat("it has no user turn to hold its system message")
    if waiting:
        folded[last_user] = join_messages([folded[last_user], *waiting])
    return folded


def merge_neighbours(messages: list[Message]) -> list[Message] | None:
    """Joins messages of one role that follow each other."""
    runs: list[list[Message]] = []
    for message in messages:
        last = runs[-1][-1] if runs else {}
        if (
            message["role"] == last.get("role") != "tool"
            and message.get("weight", 1) == last.get("weight", 1)
            and "tool_calls" not in last
        ):
            runs[-1].append(message)
        else:
            runs.append([message])
    if len(runs) == len(messages):
        return None
    return [join_messages(run) if len(run) > 1 else run[0] for run in runs]


def fit_call_ids(messages: list[Message]) -> list[Message] | None:
    """Gives each call an id of nine letters and digits, as Mistral's templates demand.

    Its result gets the same id. A result without a known id answers the first open call.
    """
    fitted = []
    # The calls that have no result yet, as (the id in the data, the tool's name, the new id).
    open_calls: list[tuple[object, str, str]] = []
    for at, message in enumerate(messages):
        if "tool_calls" in message:
            calls, open_calls = [], []
            for number, call in enumerate(message["tool_calls"]):
                new_id = _fitting_id(call.get("id"), f"{at} {number} {call['function']}")
                calls.append(call | {"id": new_id})
                open_calls.append((call.get("id"), call["function"]["name"], new_id))
            message = message | {"tool_calls": calls}
        elif message["role"] == "tool":
            old_id = message.get("tool_call_id")
            answered = (
                [call for call in open_calls if old_id is not None and call[0] == old_id]
                or [call for call in open_calls if call[1] == message.get("name")]
                or open_calls
            )
            if answered:
                new_id = answered[0][2]
                open_calls.remove(answered[0])
            else:
                new_id = _fitting_id(old_id, str(at))
            message = message | {"tool_call_id": new_id}
        fitted.append(message)
    return fitted if fitted != messages else None


def unwrap_results(messages: list[Message], opening: str, closing: str) -> list[Message] | None:
    """Takes from tool results the markers that the template will put around them again."""
    unwrapped = list(messages)
    for at, message in enumerate(messages):
        text = message["content"].strip() if message["role"] == "tool" else ""
        if text.startswith(opening) and text.endswith(closing):
            unwrapped[at] = message | {"content": text[len(opening) : -len(closing)].strip()}
    return unwrapped if unwrapped != messages else None


def without_reasoning(messages: list[Message]) -> list[Message] | None:
    """Takes the reasoning from each reply, be it in a field of its own or before `</think>`."""
    stripped = list(messages)
    for at, message in enumerate(messages):
        if message["role"] != "assistant":
            continue
        thought, closing, text = message.get("content", "").rpartition("</think>")
        has_thought_in_text = bool(closing and thought.replace("<think>", "").strip())
        if has_thought_in_text or message.get("reasoning_content"):
            stripped[at] = {k: v for k, v in message.items() if k not in _REASONING_FIELDS}
        if has_thought_in_text:
            if not text.strip() and "tool_calls" not in message:
                raise BadChat(f"message {at + 1} has only reasoning, which is off", "no reply")
            stripped[at]["content"] = text.lstrip()
    return stripped if stripped != messages else None


def _fitting_id(given: object, seed: str) -> str:
    if isinstance(given, str) and _FITTING_ID.fullmatch(given):
        return given
    number = xxh3_64_intdigest(seed.encode(errors="replace"))
    base = len(_ID_LETTERS)
    return "".join(_ID_LETTERS[number // base**at % base] for at in range(_ID_LENGTH))
