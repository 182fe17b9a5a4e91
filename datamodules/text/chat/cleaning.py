"""The per-row work of preparing chats: read, check, render and fingerprint each."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain

import numpy as np
from xxhash import xxh3_64_intdigest

from augment import TextAugmentation
from datamodules.sources.chunks import TOO_DEEP, Chunk, Unreadable
from datamodules.sources.origins import Origin
from datamodules.text.chat.formats.messages import BadChat, Message, UnknownRole
from datamodules.text.chat.formats.shapes import Chat, ChatReader, unknown_role_error
from datamodules.text.chat.templates.formatter import REMARKS, ChatFormatter, Formatted

NO_REPLY, EMPTY_REPLY = "no reply", "empty reply"
FACTS = ("number", "identity", "opening", "remarks", "variant")
REMARK_BITS = {remark: 1 << bit for bit, remark in enumerate(REMARKS)}


@dataclass
class CleanChunk:
    """One chunk's rows as columns. A dropped row has an empty text and an entry in `problems`.

    Attributes:
        facts: `FACTS` for each row: its number in the origin, a hash of the example, a hash of its
            first user turn, its remarks as bits, and which variant it is (0 for an original;
            variants follow their original).
        spans: The start and end of every span with loss, within its text.
        span_counts: How many of them each row has.
        removed: By row, reply text that the template left out.
        disguised: By row, what to tokenise in place of the text.
        problems: By row, the kind of problem and the reason.
    """

    texts: list[str] = field(default_factory=list)
    facts: np.ndarray = field(default_factory=lambda: np.empty(0))
    spans: np.ndarray = field(default_factory=lambda: np.empty(0))
    span_counts: np.ndarray = field(default_factory=lambda: np.empty(0))
    removed: dict[int, str] = field(default_factory=dict)
    disguised: dict[int, str] = field(default_factory=dict)
    problems: dict[int, tuple[str, str]] = field(default_factory=dict)


@dataclass(frozen=True)
class Variants:
    """How to make extra training rows by rewording the user's turns."""

    operations: Sequence[TextAugmentation]
    count: int
    seed: int

    def fingerprint(self) -> str:
        return str([[op.fingerprint() for op in self.operations], self.count, self.seed])

    def of(self, chat: Chat, identity: int) -> Iterator[Chat]:
        for number in range(self.count):
            rng = np.random.default_rng([self.seed % 2**64, identity, number])
            messages = [self._reword(m, rng) if m["role"] == "user" else m for m in chat.messages]
            if messages != chat.messages:
                yield chat._replace(messages=messages)

    def _reword(self, message: Message, rng: np.random.Generator) -> Message:
        text = message["content"]
        for operation in self.operations:
            text = operation(text, rng)
        return message | {"content": text}


@dataclass(frozen=True)
class Cleaner:
    """Turns a chunk of raw rows into texts. It runs in worker processes when there are many."""

    reader: ChatReader
    formatter: ChatFormatter
    keeps_empty_replies: bool
    variants: Variants | None

    def __call__(self, chunk: Chunk, origin: Origin, is_training: bool) -> CleanChunk:
        result = CleanChunk()
        facts: list[tuple[int, ...]] = []
        spans: list[list[tuple[int, int]]] = []

        def add(number: int, example: Formatted, opening: int, variant: int) -> int:
            text, own_spans, removed, remarks, disguised = example
            identity = xxh3_64_intdigest(text.encode(), sum(map(sum, own_spans)))
            if removed:
                result.removed[len(facts)] = removed.encode(errors="replace").decode()
            if disguised:
                result.disguised[len(facts)] = disguised
            bits = sum(REMARK_BITS[remark] for remark in remarks) if remarks else 0
            facts.append((number, identity, opening, bits, variant))
            spans.append(own_spans)
            result.texts.append(text)
            return identity

        for number, row in chunk:
            try:
                if type(row) is Unreadable:
                    raise BadChat(row.reason)
                chat = self.reader.read(row)
                opening = xxh3_64_intdigest(self._checked_opening(chat.messages).encode())
                identity = add(number, self.formatter(chat), opening, 0)
            except UnknownRole as error:
                raise unknown_role_error(error, origin.namer(number), row) from None
            except (BadChat, UnicodeEncodeError, RecursionError) as error:
                result.problems[len(facts)] = _describe(error)
                add(number, Formatted("", [], "", (), None), 0, 0)
                continue
            if self.variants and is_training:
                for variant, example in enumerate(self._variants(chat, identity), 1):
                    add(number, example, opening, variant)
        result.facts = np.array(facts, np.uint64).reshape(-1, len(FACTS))
        result.span_counts = np.fromiter(map(len, spans), np.int64)
        bounds = chain.from_iterable(chain.from_iterable(spans))
        result.spans = np.fromiter(bounds, np.int64).reshape(-1, 2)
        return result

    def _checked_opening(self, messages: list[Message]) -> str:
        """The first user turn of a chat that has something to learn from."""
        opening, has_reply = None, False
        for message in messages:
            role = message["role"]
            if role == "assistant":
                if message.get("weight", 1):
                    has_reply = True
                    if "tool_calls" not in message and not message["content"].strip():
                        self._allow_empty_reply()
            elif opening is None and role == "user":
                opening = message["content"].strip()
        if not has_reply:
            raise BadChat("it has no assistant turn to train on", NO_REPLY)
        return repr(messages) if opening is None else opening

    def _allow_empty_reply(self) -> None:
        if not self.keeps_empty_replies:
            raise BadChat("an assistant turn has no text and no tool call", EMPTY_REPLY)

    def _variants(self, chat: Chat, identity: int) -> Iterator[Formatted]:
        assert self.variants is not None
        for variant in self.variants.of(chat, identity):
            try:
                yield self.formatter(variant)
            except BadChat:
                continue


def _describe(error: Exception) -> tuple[str, str]:
    if isinstance(error, BadChat):
        return error.kind, str(error)[:1000]
    is_deep = isinstance(error, RecursionError)
    return "malformed", TOO_DEEP if is_deep else "it holds half a surrogate pair"
