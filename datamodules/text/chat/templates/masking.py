"""Finds, in a chat's text, what the model would have had to generate."""

import re
from collections.abc import Iterator
from itertools import accumulate, pairwise
from typing import NamedTuple

from datamodules.text.chat.formats.chat import BadChat, Chat, Message
from datamodules.text.chat.templates.dialect import ASK, Dialect, say
from datamodules.text.chat.templates.grammar import Grammar

# Unicode sets this character aside for programs' internal use.
_END_OF_RESULT = "\ufdd1"
_MOST_CONTEXT_MESSAGES = 64


class Reply(NamedTuple):
    """Where one assistant message lies in the text, and what the template left out of it."""

    start: int
    end: int
    removed: str = ""


class ReplyFinder:
    """Walks a chat's text from header to stop, and checks each reply against its message."""

    def __init__(self, dialect: Dialect, grammar: Grammar, tested_strings: set[str]) -> None:
        self._dialect, self._grammar = dialect, grammar
        self._switches = self._find_switches(tested_strings)

    def find(self, text: str, chat: Chat) -> tuple[str, list[Reply]]:
        """The text, with its last stop token if the template leaves that out, and the replies."""
        grammar, messages = self._grammar, chat.messages
        result_ends = None if grammar.after_result.header else self._result_ends(text, chat)
        if grammar.after_text.unwritten and messages[-1]["role"] == "assistant":
            ending = grammar.after_call if "tool_calls" in messages[-1] else grammar.after_text
            if ending.unwritten:
                text += ending.last
        has_switch = self._switches and any(switch in text for switch in self._switches)
        usual_stop = grammar.after_text.earlier[0]
        replies: list[Reply] = []
        position = users = results = 0
        role = None
        for at, message in enumerate(messages):
            previous, role = role, message["role"]
            if role != "assistant":
                users += role == "user"
                results += role == "tool"
                continue
            opening = grammar.after_result if previous == "tool" else grammar.after_user
            header = opening.header
            if opening.per_message:
                for _ in range((results if previous == "tool" else users) - 1):
                    position = text.find(header, position) + 1
            if result_ends is not None and not header:
                start = next(result_ends, -1)
            else:
                start = text.find(header, position)
            if start < 0:
                raise BadChat(f"the template gives message {at + 1} no header", "unmaskable")
            start = opened = start + len(header)
            prefill = opening.prefill
            if has_switch and header:
                prefill = self._prefill(chat._replace(messages=_context(messages, at)), header)
            for piece in prefill:
                if not text.startswith(piece, start):
                    break
                start += len(piece)
            content = message.get("content")
            is_only_text = len(message) == (3 if "weight" in message else 2)
            if is_only_text and content and text.startswith(content + usual_stop, start):
                replies.append(Reply(start, start + len(content) + len(usual_stop)))
            else:
                replies.append(self._read_reply(text, opened, start, messages, at))
            position = replies[-1].end
            if grammar.after_text.unwritten:
                position -= len(header)  # The marker that is the stop may be the next header too.
            users = results = 0
        return text, replies

    def _result_ends(self, text: str, chat: Chat) -> Iterator[int]:
        """Where each tool result ends that a reply follows, found by marking those places."""
        marked = list(chat.messages)
        for at, (message, follower) in enumerate(pairwise(chat.messages)):
            if message["role"] == "tool" and follower["role"] == "assistant":
                marked[at] = message | {"content": message["content"] + _END_OF_RESULT}
        pieces = self._dialect.try_render(marked, tools=chat.tools, documents=chat.documents).split(
            _END_OF_RESULT
        )
        if "".join(pieces) == text:
            yield from accumulate(map(len, pieces[:-1]))

    def _read_reply(
        self, text: str, opened: int, start: int, messages: list[Message], at: int
    ) -> Reply:
        message, grammar = messages[at], self._grammar
        calls = message.get("tool_calls", ())
        ending = grammar.after_call if calls else grammar.after_text
        stops = (ending.last,) if at == len(messages) - 1 else ending.earlier
        end = _first_end(text, stops, start)
        content = message.get("content") or ""
        visible = content.rpartition("</think>")[2].strip()
        # Some templates put the text that came with a tool call, and a stop, before this one.
        is_elsewhere = end and not calls and visible not in text[opened:end]
        if is_elsewhere and text[end : end + len(visible) + 8].lstrip().startswith(visible):
            end = _first_end(text, stops, end)
        written = text[opened:end]
        if not end or (grammar.user_header and grammar.user_header in written[: -len(stops[0])]):
            raise BadChat(f"the template gives message {at + 1} no stop token", "unmaskable")
        before = messages[at - 1]
        system = before["content"].strip() if before["role"] == "system" else ""
        if system and system in written and system not in repr(message):
            raise BadChat(f"the template puts system text inside message {at + 1}", "unmaskable")
        position = 0
        for call in calls:
            position = written.find(call["function"]["name"], position) + 1
            if not position:
                raise BadChat(f"the template loses a tool call of message {at + 1}", "unmaskable")
        reasoning = message.get("reasoning_content", "")
        if content in written and reasoning in written:
            return Reply(start, end)
        later_roles = (messages[later]["role"] for later in range(at + 1, len(messages)))
        follower = next((role for role in later_roles if role != "tool"), None)
        if calls and follower == "assistant":  # Its text may stand in that reply, and be trained.
            written = text[opened : _first_end(text, grammar.after_text.earlier, end) or end]
        squeezed = "".join(written.split())
        texts = [part[part["type"]] for part in message.get("content_parts", ())]
        if not all(text in written for text in texts) or not texts:
            texts = [reasoning, content]
        parts = [part for text in texts for part in grammar.marker.split(text) if part.strip()]
        removed = [part for part in parts if "".join(part.split()) not in squeezed]
        if visible and not calls and removed and removed[-1] is parts[-1]:
            raise BadChat(f"the template moves or rewrites message {at + 1}", "unmaskable")
        return Reply(start, end, "".join(removed))

    def _prefill(self, context: Chat, header: str) -> tuple[str, ...]:
        prompt = self._dialect.try_render(
            context.messages, tools=context.tools, documents=context.documents, prompt=True
        )
        _, found, prefill = prompt.rpartition(header)
        return self._grammar.pieces(prefill) if found else ()

    def _find_switches(self, tested_strings: set[str]) -> list[str]:
        """Words such as "/no_think" that change the generation prompt when a message has them."""
        words = [word for word in tested_strings if re.search("think|reason", word, re.I)]
        header = self._grammar.after_user.header
        usual = self._prefill(Chat([say("user", ASK)]), header)

        def prefills(word: str) -> list[tuple[str, ...]]:
            contexts = [say("system", word), say("user", ASK)], [say("user", f"{ASK} {word}")]
            return [self._prefill(Chat(context), header) or usual for context in contexts]

        return [word for word in words if prefills(word) != [usual, usual]]


def _context(messages: list[Message], at: int) -> list[Message]:
    """The messages before a reply. Of a long chat, the middle exchanges are left out, for speed."""
    if at <= _MOST_CONTEXT_MESSAGES:
        return messages[:at]
    # What follows a message of one role may follow any other of that role.
    half = _MOST_CONTEXT_MESSAGES // 2
    for role in ("user", "tool"):
        early = [i for i in range(half) if messages[i]["role"] == role]
        late = [i for i in range(at - half, at) if messages[i]["role"] == role]
        if early and late:
            return messages[: early[-1] + 1] + messages[late[0] + 1 : at]
    return messages[:half] + messages[at - half : at]


def _first_end(text: str, stops: tuple[str, ...], start: int) -> int:
    """Where the first of the stops after `start` ends; 0 if none follows."""
    end = 0
    for stop in stops:
        if (at := text.find(stop, start, end or None)) >= 0:
            end = at + len(stop)
    return end
