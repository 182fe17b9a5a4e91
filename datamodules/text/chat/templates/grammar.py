"""Learns how a template opens and ends a reply, by rendering probe chats.

Comparing each chat with its own prefixes would fail for the many templates that rewrite earlier
turns. What stays put is the marker before a reply and the marker after it:

    ...<|im_end|>\\n<|im_start|>assistant\\n<think>\\nLet me see.</think>Four.<|im_end|>\\n
                   |------- header ------||prefill||-------- has loss ---------------|
"""

import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass

from datamodules.errors import DataError
from datamodules.text.chat.formats.chat import Message
from datamodules.text.chat.templates.dialect import (
    ASK,
    ASK_2,
    NAME,
    REPLY,
    REPLY_2,
    RESULT,
    RESULT_2,
    SYSTEM,
    THOUGHTFUL_REPLY,
    VALUE,
    Dialect,
    between,
    probe_call,
    probe_result,
    say,
)

MARKER = r"<[^<>\s]+>|\[/?[A-Z_]+\]"
# Markers that stand inside a reply rather than around it.
REPLY_MARKER = re.compile(
    r"think|thought|reason|(tool|function).?call|<\|channel>|<channel\|>", re.I
)
_CALL_MARKER = re.compile(r"[<\[][^<>\[\]\s]*(?:tool|function)[^<>\[\]\s]*[>\]]", re.I)


@dataclass(frozen=True)
class Opening:
    """What stands before a reply.

    Attributes:
        header: Stands before every reply. Empty if a reply follows a tool result with no marker.
        prefill: What the generation prompt adds to it, in pieces. Finished turns may lack some.
        per_message: The header really closes the message before, so each of those has one.
    """

    header: str
    prefill: tuple[str, ...]
    per_message: bool


@dataclass(frozen=True)
class Ending:
    """What stops a reply.

    Attributes:
        last: The stop at the end of a chat.
        earlier: The stops before another message.
        unwritten: The stop is the next role's marker, so the template leaves the last one out.
    """

    last: str
    earlier: tuple[str, ...]
    unwritten: bool = False


class Grammar:
    """The openings and endings of one template. Raises `DataError` if it has none to rely on.

    Args:
        dialect: Renders the probes.
        tokens: The tokenizer's special tokens, which are markers whatever they look like.
        eos: Its end-of-sequence token.
    """

    def __init__(self, dialect: Dialect, tokens: Collection[str], eos: str | None) -> None:
        self._render, self._eos = dialect.try_render, eos
        odd = [re.escape(t) for t in tokens if t.strip() and not re.fullmatch(MARKER, t)]
        self.marker = re.compile("|".join([*sorted(odd, key=len, reverse=True), MARKER]))
        self._piece = re.compile(rf"{self.marker.pattern}|\w+|.", re.S)
        ask, reply = say("user", ASK), say("assistant", REPLY)
        later = [say("user", ASK_2), say("assistant", REPLY_2)]
        self._replies = [reply, THOUGHTFUL_REPLY]
        if dialect.shows_calls:
            self._replies.append(probe_call())

        last = between(self._render([ask, reply]), REPLY)
        before_user = between(self._render([ask, reply, *later]), REPLY, ASK_2)
        if last is None or before_user is None:
            raise _unmaskable("it does not write every turn of a chat in order")
        preambles = (self._render([say("system", SYSTEM), ask, reply]), self._render([ask, reply]))
        frames = [before_user, *(text.partition(ASK)[0] for text in preambles)]
        self.after_user = self._opening([ask], ASK, frames, [ask, later[0]], ASK_2)
        if not self.after_user.header:
            raise _unmaskable("nothing in its text tells where a reply begins")
        self._next_marker_stops = not last.strip()
        # Some templates end every chat with an instruction, in a turn of their own.
        self._has_postscript = len(self.marker.sub(" ", last).split()) > 3
        self._last_stop_differs = not self._shared(last, before_user).strip()
        follower = [say("system", SYSTEM), *later], later[1:], [probe_result(), later[1]]
        gaps = [between(self._render([ask, reply, *more]), REPLY) for more in follower]
        self.after_text = self._ending(last, before_user, gaps)
        self.user_header = before_user.partition(self.after_text.earlier[0])[2].strip()

        self.frame_markers = {marker for frame in frames for marker in self.marker.findall(frame)}

        self.after_call, self.after_result = self.after_text, self.after_user
        self.ends_calls = dialect.shows_calls
        self.call_marker: str | None = None
        self.result_markers: tuple[str, str] | None = None
        if dialect.shows_results:
            self._learn_tool_turns(dialect.shows_calls)

    @property
    def turn_markers(self) -> set[str]:
        """The markers that open or close a turn."""
        texts = [self.after_user.header, self.after_result.header, self.user_header]
        for ending in (self.after_text, self.after_call):
            texts += [ending.last, *ending.earlier]
        markers = self.frame_markers.union(*map(self.marker.findall, texts))
        return {marker for marker in markers if not REPLY_MARKER.search(marker)}

    def _learn_tool_turns(self, shows_calls: bool) -> None:
        ask, reply = say("user", ASK), say("assistant", REPLY)
        call, word = (probe_call(), VALUE) if shows_calls else (reply, REPLY)
        context = [ask, call, probe_result()]
        text = self._render([*context, say("assistant", REPLY_2)])
        before_result = between(text, word, RESULT) or ""
        two = [ask, probe_call(2), probe_result(), probe_result(RESULT_2, 1)]
        self.after_result = self._opening(
            context, RESULT, [before_result], two, RESULT_2, self.after_user.header
        )
        if around := re.search(rf"({MARKER})\s*{RESULT}\s*({MARKER})", text):
            self.result_markers = around[1], around[2]
        if not shows_calls:
            return
        before_name = between(text, ASK, NAME) or ""
        self.call_marker = next(iter(_CALL_MARKER.findall(before_name)), None)
        last = between(self._render([ask, call]), VALUE) or ""
        try:
            self.after_call = self._ending(last, before_result, [], self.after_text.earlier)
        except DataError:  # The template still serves for chats without calls.
            self.ends_calls = False
            return
        # A marker that closes each single call is not what stops the model.
        between_calls = between(self._render([ask, probe_call(2)]), VALUE, VALUE) or ""
        # Nor is one that opens the next turn, unless all of the template's replies end so.
        stop = self.after_call.last
        opens_next_turn = self.user_header.startswith(stop) and not self.after_text.unwritten
        self.ends_calls = stop not in between_calls and not opens_next_turn

    def pieces(self, text: str) -> tuple[str, ...]:
        """Splits text into markers, words and single characters."""
        return tuple(self._piece.findall(text))

    def _shared(self, *texts: str) -> str:
        """The whole pieces with which all the texts begin."""
        shared = ""
        for pieces in zip(*map(self.pieces, texts), strict=False):
            if len(set(pieces)) > 1:
                break
            shared += pieces[0]
        return shared

    def _opening(
        self,
        context: list[Message],
        word: str,
        frames: list[str],
        two: list[Message],
        word_2: str,
        usual: str = "",
    ) -> Opening:
        """The opening after `context`, which ends in `word`. No header may occur in `frames`.

        `two` ends in two messages of that role, the second with `word_2`. `usual` is the header
        after a user's turn, once that is known.
        """
        prompt = between(self._render(context, prompt=True), word)
        if prompt is None:
            raise _unmaskable("it fails with add_generation_prompt=True")
        finished = []
        for reply in self._replies:
            answer = [probe_result()] if "tool_calls" in reply else []
            for more in ([], [*answer, say("user", ASK_2), say("assistant", REPLY_2)]):
                finished.append(between(self._render([*context, reply, *more]), word))
        plain = (finished[0] or "").partition(REPLY)[0]
        if not self._header(self._shared(prompt, plain), frames):
            # A template that ignores add_generation_prompt: take the header of a finished turn.
            prompt = plain.rstrip(" ")
        shared = self._shared(prompt, *filter(None, finished))
        header = self._header(shared, frames)
        if usual and usual not in shared and usual in prompt and usual in plain:
            # The template closes a result in another way when it is the chat's last message.
            header = usual
        if not header:
            return Opening("", self.pieces(plain), per_message=False)
        prefill = prompt[prompt.index(header) + len(header) :]
        in_between = between(self._render([*two, self._replies[0]]), word, word_2) or ""
        return Opening(header, self.pieces(prefill), per_message=header in in_between)

    def _header(self, shared: str, frames: list[str]) -> str:
        """The shortest end of `shared`, from a marker on, that occurs nowhere else."""
        markers = list(self.marker.finditer(shared))
        while markers and REPLY_MARKER.search(markers[-1][0]):
            shared = shared[: markers.pop().start()]
        whole = len(shared) - len(shared.lstrip())
        for start in [*(marker.start() for marker in reversed(markers)), whole, 0]:
            header = shared[start:]
            is_unique = shared.find(header) == start and not any(header in f for f in frames)
            if header.strip() and is_unique:
                return header
        return ""

    def _ending(
        self, last: str, earlier: str, others: Iterable[str | None], usual: tuple[str, ...] = ()
    ) -> Ending:
        """`last` follows a reply's text at the end; `earlier` and `others` before more turns."""
        shared = self._shared(last, earlier)
        rest_of_last, rest = last[len(shared) :].strip(), earlier[len(shared) :]
        if self._next_marker_stops:
            # The markers that a last call has too are part of the call, even if ids differ.
            own_markers = self.marker.findall(last)
            if own_markers:
                rest = earlier
                for marker in own_markers:
                    rest = rest.partition(marker)[2]
            if not self.marker.search(rest):
                if own_markers:
                    return Ending(own_markers[-1], (own_markers[-1],))
                raise _unmaskable(
                    "it puts no stop token after a reply, so a model could not learn to stop"
                )
            stops = [self._first_marker(rest), *usual]
            stops += [
                gap[0] for text in others if (gap := self.marker.match((text or "").lstrip()))
            ]
            return Ending(stops[0], tuple(dict.fromkeys(stops)), unwritten=True)
        if self._last_stop_differs and rest_of_last:
            if not rest.strip():
                raise _unmaskable("nothing in its text tells where an earlier reply ends")
            return Ending(self._first_marker(rest_of_last), (self._first_marker(rest),))
        markers = self.marker.findall(shared) or [shared.strip()]
        if self._eos and self._eos in markers:
            stop = self._eos
        elif self._has_postscript:
            stop = next((marker for marker in markers if marker in usual), markers[0])
        elif self.after_user.header in last:
            stop = markers[0]  # The template always writes the next header, after the stop.
        else:
            stop = markers[-1]
        return Ending(stop, (stop,))

    def _first_marker(self, text: str) -> str:
        return marker[0] if (marker := self.marker.search(text)) else text.strip()


def _unmaskable(reason: str) -> DataError:
    return DataError(
        f"The chat template cannot be masked for certain: {reason}. "
        "Pass another with chat_template=."
    )
