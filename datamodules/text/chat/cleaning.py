"""The per-row work of preparing chats: read, check, render and fingerprint each."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from xxhash import xxh3_64_intdigest

from augment import TextAugmentation
from datamodules.common.plain_text import printable
from datamodules.errors import DataError
from datamodules.readers.json_rows import TOO_DEEP, Chunk
from datamodules.readers.origins import Namer
from datamodules.text.chat.formats.chat import (
    MALFORMED,
    NO_REPLY,
    PICTURE,
    BadChat,
    Chat,
    Message,
    TokenisedChat,
)
from datamodules.text.chat.formats.fields import Account
from datamodules.text.chat.formats.pictures import PictureReader
from datamodules.text.chat.formats.reader import ChatReader
from datamodules.text.chat.sketches import BINS, sketch_texts
from datamodules.text.chat.templates.formatter import Formatted, TrainOn
from datamodules.text.chat.templates.remarks import REMARKS

if TYPE_CHECKING:
    from datamodules.text.chat.pictures.store import PictureStore

EMPTY_REPLY = "empty reply"
FACTS = ("number", "identity", "opening", "remarks", "variant", "sample")
REMARK_BITS = {remark: 1 << bit for bit, remark in enumerate(REMARKS)}
_NO_TEXT = Formatted("", [], "", (), None)


class Gist(NamedTuple):
    """What a chat says, apart from any template. It decides which chats stay together."""

    opening: str
    prompts: str
    replies: str


_NO_GIST = Gist("", "", "")


@dataclass
class CleanChunk:
    """One chunk's rows as columns. A dropped row has an empty text and an entry in `problems`.

    Attributes:
        facts: `FACTS` for each row: its number in the origin, a hash of the example, a hash of its
            first user turn, its remarks as bits, which variant it is (0 for an original;
            variants follow their original), and which sample of its chat.
        spans: The start and end of every span with loss, within its text.
        span_counts: How many of them each row has.
        sketches: For each row, those of its prompts and of its replies, side by side.
        removed: By row, reply text that the template left out.
        disguised: By row, what to tokenise in place of the text.
        tokenised: By row, the tokens that it came with. Its text is empty.
        reply_ends: By row, where its replies end, if its spans do not tell.
        pictures: By row, the number of each picture, and where its tokens start and end.
        problems: By row, the kind of problem and the reason.
    """

    texts: list[str] = field(default_factory=list)
    facts: np.ndarray = field(default_factory=lambda: np.empty(0))
    spans: np.ndarray = field(default_factory=lambda: np.empty(0))
    span_counts: np.ndarray = field(default_factory=lambda: np.empty(0))
    sketches: np.ndarray = field(default_factory=lambda: np.empty(0))
    removed: dict[int, str] = field(default_factory=dict)
    disguised: dict[int, str] = field(default_factory=dict)
    tokenised: dict[int, TokenisedChat] = field(default_factory=dict)
    reply_ends: dict[int, list[int]] = field(default_factory=dict)
    pictures: dict[int, list[tuple[int, int, int]]] = field(default_factory=dict)
    problems: dict[int, tuple[str, str]] = field(default_factory=dict)
    account: Account = field(default_factory=dict)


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
            text = PICTURE.join(operation(piece, rng) for piece in text.split(PICTURE))
        return message | {"content": text}


@dataclass(frozen=True)
class Cleaner:
    """Turns a chunk of raw rows into texts. It runs in worker processes when there are many.

    Attributes:
        new_reader: Makes a reader with an empty ledger.
        formatter: Gives the samples of a chat.
        id_limit: The tokenizer's ids are below this.
        pictures: Those of the data, if it has any.
    """

    new_reader: Callable[..., ChatReader]
    formatter: Callable[[Chat], list[Formatted]]
    train_on: TrainOn
    keeps_empty_replies: bool
    variants: Variants | None
    id_limit: int
    pictures: "PictureStore | None" = None

    def __call__(self, chunk: Chunk, namer: Namer, split: str) -> CleanChunk:
        rows, is_predicted = _Rows(notes_reply_ends=self.train_on == "all"), split == "predict"
        pictures = None
        if self.pictures:
            pictures = PictureReader(namer.origin in self.pictures.originals.marked_origins)
        reader = self.new_reader(takes_prompts=is_predicted, pictures=pictures)
        for number, row in chunk:
            item = namer(number)
            try:
                chat = self._read(reader, row, item)
                if isinstance(chat, TokenisedChat):
                    rows.add_tokenised(number, self._checked_tokens(chat, item))
                    continue
                if is_predicted:
                    chat, gist = _with_place_for_reply(chat), _NO_GIST
                else:
                    gist = self._checked_gist(chat.messages)
                if self.pictures and chat.pictures:
                    chat = chat._replace(pictures=self.pictures.find(chat.pictures, namer))
                    # The same words about another picture are another example.
                    gist = Gist(f"{gist.opening} {chat.pictures[0].identity}", "", "")
                identity = rows.add(number, self.formatter(chat), gist)
            except (BadChat, UnicodeEncodeError, RecursionError) as error:
                rows.add_problem(number, _describe(error))
                continue
            if self.variants and split == "train":
                for variant, samples in enumerate(self._variants(chat, identity), 1):
                    rows.add(number, samples, Gist(gist.opening, "", ""), variant)
        return rows.finish(reader.account(namer.origin))

    def _read(self, reader: ChatReader, row: Any, item: str) -> Chat | TokenisedChat:
        return reader.read(row, item)

    def _checked_gist(self, messages: list[Message]) -> Gist:
        """Raises `BadChat` unless the chat has something to learn from."""
        prompts, replies = [], []
        for message in messages:
            role = message["role"]
            if role == "user":
                prompts.append(message["content"])
            elif role == "assistant" and message.get("weight", 1):
                reply = message.get("content", "")
                if "tool_calls" in message:
                    for call in message["tool_calls"]:
                        reply += f" {call['function']['arguments']}"
                elif not self.keeps_empty_replies and (not reply or reply.isspace()):
                    raise BadChat("an assistant turn has no text and no tool call", EMPTY_REPLY)
                replies.append(reply)
        if not replies:
            raise BadChat("it has no assistant turn to train on", NO_REPLY)
        opening = prompts[0].strip() if prompts else repr(messages)
        return Gist(opening, " ".join(prompts), " ".join(replies))

    def _checked_tokens(self, chat: TokenisedChat, item: str) -> TokenisedChat:
        ids, has_loss = chat
        if not has_loss[1:].any():
            raise BadChat("none of its tokens has loss", NO_REPLY)
        for wrong in ids[(ids < 0) | (ids >= self.id_limit)][:1]:
            raise DataError(
                f"{printable(item)} has the id {wrong} in its input_ids, but the tokenizer's ids "
                f"are 0 to {self.id_limit - 1}. Pass the tokenizer that made them."
            )
        if self.train_on == "last":
            starts = np.flatnonzero(np.diff(has_loss.astype(np.int8), prepend=0) == 1)
            has_loss[: starts[-1]] = False
        return chat

    def _variants(self, chat: Chat, identity: int) -> Iterator[list[Formatted]]:
        assert self.variants is not None
        for variant in self.variants.of(chat, identity):
            try:
                yield self.formatter(variant)
            except BadChat:
                continue


class _Rows:
    """Collects the rows of a `CleanChunk`."""

    def __init__(self, notes_reply_ends: bool) -> None:
        self._chunk, self._notes_reply_ends = CleanChunk(), notes_reply_ends
        self._facts: list[tuple[int, ...]] = []
        self._spans: list[list[tuple[int, int]]] = []
        self._sketched: list[str] = []

    def add(self, number: int, samples: list[Formatted], gist: Gist, variant: int = 0) -> int:
        """Adds a row for each sample of one chat, and returns the hash of them all."""
        identity, opening = 0, xxh3_64_intdigest(gist.opening.encode())
        for sample in samples:
            seed = identity + sum(map(sum, sample.spans))
            for picture, _ in sample.pictures:
                seed = 31 * seed + picture.identity
            identity = xxh3_64_intdigest(sample.text.encode(), seed % 2**64)
        for count, sample in enumerate(samples):
            row, remarks = len(self._facts), sample.remarks
            if sample.removed:
                self._chunk.removed[row] = sample.removed.encode(errors="replace").decode()
            if sample.disguised:
                self._chunk.disguised[row] = sample.disguised
            if sample.pictures:
                self._chunk.pictures[row] = [(p.number, *span) for p, span in sample.pictures]
            if self._notes_reply_ends:
                self._chunk.reply_ends[row] = [reply.end for reply in sample.replies]
            bits = sum(REMARK_BITS[remark] for remark in set(remarks)) if remarks else 0
            facts = number, identity, opening, bits, variant, count
            self._append(facts, sample, _NO_GIST if count else gist)
        return identity

    def add_tokenised(self, number: int, chat: TokenisedChat) -> None:
        ids, has_loss = chat
        self._chunk.tokenised[len(self._facts)] = chat
        identity = xxh3_64_intdigest(ids.tobytes() + has_loss.tobytes())
        first_prompt = ids[: has_loss.argmax()]
        opening = xxh3_64_intdigest(first_prompt.tobytes()) if len(first_prompt) else identity
        prompts, replies = (str(ids[chosen].tolist()) for chosen in (~has_loss, has_loss))
        self._append((number, identity, opening, 0, 0, 0), _NO_TEXT, Gist("", prompts, replies))

    def add_problem(self, number: int, problem: tuple[str, str]) -> None:
        self._chunk.problems[len(self._facts)] = problem
        self._append((number, xxh3_64_intdigest(b""), 0, 0, 0, 0), _NO_TEXT, _NO_GIST)

    def finish(self, account: Account) -> CleanChunk:
        chunk = self._chunk
        chunk.facts = np.array(self._facts, np.uint64).reshape(-1, len(FACTS))
        chunk.span_counts = np.fromiter(map(len, self._spans), np.int64)
        bounds = chain.from_iterable(chain.from_iterable(self._spans))
        chunk.spans = np.fromiter(bounds, np.int64).reshape(-1, 2)
        chunk.sketches = sketch_texts(self._sketched).reshape(-1, 2 * BINS)
        chunk.account = account
        return chunk

    def _append(self, facts: tuple[int, ...], example: Formatted, gist: Gist) -> None:
        self._facts.append(facts)
        self._spans.append(example.spans)
        self._sketched += gist.prompts, gist.replies
        self._chunk.texts.append(example.text)


def _with_place_for_reply(chat: Chat) -> Chat:
    """An empty reply marks the place at which the model is to begin writing."""
    if not chat.messages:
        raise BadChat("it has no messages")
    if chat.messages[-1]["role"] == "assistant":
        return chat
    return chat._replace(messages=[*chat.messages, {"role": "assistant", "content": ""}])


def _describe(error: Exception) -> tuple[str, str]:
    if isinstance(error, BadChat):
        return error.kind, str(error)[:1000]
    is_deep = isinstance(error, RecursionError)
    return MALFORMED, TOO_DEEP if is_deep else "it holds half a surrogate pair"
