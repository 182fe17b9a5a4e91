"""Builds the store of chats or pairs: each row is read, checked, rendered and then tokenised."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from itertools import chain
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from xxhash import xxh3_64_hexdigest, xxh3_64_intdigest

from augment import TextAugmentation
from datamodules.cache import Draft, digest
from datamodules.common.plain_text import printable
from datamodules.errors import DataError
from datamodules.preparing.split_columns import SPLITS
from datamodules.readers.json_rows import TOO_DEEP, Chunk
from datamodules.readers.origins import Namer, Origin
from datamodules.text.chat.formats.chat import (
    MALFORMED,
    NO_REPLY,
    PICTURE,
    BadChat,
    Chat,
    Message,
    TokenisedChat,
)
from datamodules.text.chat.formats.fields import combined
from datamodules.text.chat.formats.pictures import PICTURE_COLUMNS, PictureReader
from datamodules.text.chat.formats.reader import ChatReader, RowFormat
from datamodules.text.chat.store import CHAT_ROW, SKETCHES, write_split_keys
from datamodules.text.chat.templates.formatter import REFUSED, ChatFormatter, Formatted, TrainOn
from datamodules.text.chat.templates.remarks import REMARKS
from datamodules.text.chat.templates.rendering import NO_TEMPLATE
from datamodules.text.chat.templates.samples import samples_of
from datamodules.text.chat.tokens import ChatTokeniser, Overlong, Rendered, as_pairs
from datamodules.text.encoder import BatchEncoder
from datamodules.text.minhash import CHAT_BINS, sketch_texts
from datamodules.text.split_cells import SplitCells
from datamodules.text.store import IDS, LOSS, Block, Problem, StoreBuilder

if TYPE_CHECKING:
    from datamodules.text.chat.pictures.store import PictureStore

EMPTY_REPLY = "empty reply"
REMARK_BITS = {remark: 1 << bit for bit, remark in enumerate(REMARKS)}

# Raise it when the same settings would give other tokens or masks.
_VERSION = 11
_MOST_CHARACTERS_PER_TOKEN = 16
_TRAIN, _PREDICT = SPLITS.index("train"), SPLITS.index("predict")
_FACTS = ("number", "identity", "opening", "remarks", "variant", "part")
_NO_TEXT = Formatted("", [], "", (), None)

# What a chat says, apart from any template: its first user turn, its prompts and its replies.
# It decides which chats stay on one side of the split.
Gist = tuple[str, str, str]
_NO_GIST = "", "", ""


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


class _Texts(NamedTuple):
    """What goes from a worker to the tokenizer. Only pairs have `prompts`."""

    rendered: Rendered
    sketches: np.ndarray
    prompts: list[int]
    splits: np.ndarray
    account: Any


@dataclass
class ChatBuilder(StoreBuilder):
    """Everything that shapes the store. See `ChatSFTDataModule` for the meanings.

    Attributes:
        templates: Empty if the tokenizer has none, which rows that are tokenised do not need.
        date: What a template's clock shows, if a template has one.
        pictures: Those of the data, if it has any.
        expected_characters: About how much text will come.
    """

    kind = "chat"
    bulk = (IDS, LOSS, SKETCHES)

    tokenizer: Any
    templates: Mapping[str, str]
    template_kwargs: Mapping[str, Any]
    date: str | None
    row_format: RowFormat
    column_names: Sequence[str] | None
    cells: SplitCells
    train_on: TrainOn
    max_length: int
    overlong: Overlong
    clean: bool
    variants: Variants | None
    workers: int | None
    takes_pictures: bool
    pictures: "PictureStore | None"
    expected_characters: int = 0

    def settings(self) -> dict[str, Any]:
        return {
            "version": _VERSION,
            "tokenizer": self._encoder.fingerprint,
            "template": digest(dict(self.templates)),
            "template_kwargs": repr(dict(self.template_kwargs)),
            "date": self.date,
            "rows": self.row_format.key(),
            "train_on": self.train_on,
            "max_length": self.max_length,
            "overlong": self.overlong,
            "clean": self.clean,
            "variants": self.variants and self.variants.fingerprint(),
        }

    def context_of(self, origin: Origin) -> Any:
        if not self.pictures:
            return None
        return [self.pictures.key, origin.identity, self._needs_marks(origin.name)]

    def chunks(self, origin: Origin) -> Iterator[Chunk]:
        pictures = PICTURE_COLUMNS if self.takes_pictures else ()
        return origin.chunks((*self.row_format.known_columns, *pictures))

    def start(self, origins: Sequence[Origin]) -> None:
        self.expected_characters = sum(origin.file.size() for origin in origins if origin.file)
        self._encoder.expect(self.expected_characters)
        self._tokeniser  # noqa: B018 (Asking for it sets it up, and the formatter too.)

    def parse(self, records: list[tuple[int, Any]], splits: np.ndarray, namer: Namer) -> _Texts:
        readers = {split: self._reader(split, namer) for split in set(splits.tolist())}
        rows = _Rows(notes_reply_ends=self.train_on == "all")
        for place, ((number, record), split) in enumerate(
            zip(records, splits.tolist(), strict=True)
        ):
            rows.record, rows.is_sketched = place, split == _TRAIN
            try:
                self._add(rows, readers[split], record, split, namer, number)
            except (BadChat, UnicodeEncodeError, RecursionError) as error:
                self._add_problem(rows, _problem(error))
        account = self.join_accounts([reader.account(namer.origin) for reader in readers.values()])
        return _Texts(*rows.finish(), rows.prompts, splits, account)

    def encode(self, texts: _Texts) -> Block:
        block = self._tokeniser(texts.rendered)
        return block._replace(
            arrays=block.arrays | {SKETCHES: texts.sketches}, account=texts.account
        )

    def join_accounts(self, accounts: list[Any]) -> Any:
        return combined(("", account) for account in accounts)

    def finish(self, draft: Draft, table: np.ndarray, split: str) -> dict[str, Any]:
        formatter, tokens = self._formatter, int(table["length"].sum(dtype=np.int64))
        return {
            "stop_tokens": formatter.stop_tokens if formatter else [self.tokenizer.eos_token or ""],
            "content": xxh3_64_hexdigest(table["identity"].tobytes(), tokens),
            "groups": write_split_keys(draft, table, self.clean) if split == "train" else None,
        }

    def _add(
        self, rows: "_Rows", reader: ChatReader, record: Any, split: int, namer: Namer, number: int
    ) -> None:
        chat = reader.read(record, namer(number))
        if isinstance(chat, TokenisedChat):
            rows.add_tokenised(self._checked_tokens(chat, namer(number)))
            return
        chat, gist = self._checked(chat, split)
        if self.pictures and chat.pictures:
            chat = chat._replace(pictures=self.pictures.find(chat.pictures, namer))
            # The same words about another picture are another example.
            gist = f"{gist[0]} {chat.pictures[0].identity}", "", ""
        identity = rows.add(self._samples(chat), gist)
        if self.variants and split == _TRAIN:
            for variant, samples in enumerate(self._usable(self.variants.of(chat, identity)), 1):
                rows.add(samples, (gist[0], "", ""), variant)

    def _add_problem(self, rows: "_Rows", problem: Problem) -> None:
        rows.add_problem(problem)

    def _reader(self, split: int, namer: Namer) -> ChatReader:
        options: dict[str, Any] = {}
        if self._formatter:
            options["template_reads"] = self._formatter.reads_key
        if self.pictures:
            options["pictures"] = PictureReader(self._needs_marks(namer.origin))
        trains_prompts, takes_prompts = self.train_on == "all", split == _PREDICT
        return ChatReader(
            self.row_format, trains_prompts=trains_prompts, takes_prompts=takes_prompts, **options
        )

    def _needs_marks(self, origin: str) -> bool:
        return self.pictures is not None and origin in self.pictures.originals.marked_origins

    def _checked(self, chat: Chat, split: int) -> tuple[Chat, Gist]:
        """Raises `BadChat` unless the chat has something to learn from, or to predict on."""
        if split == _PREDICT:
            return _with_place_for_reply(chat), _NO_GIST
        prompts, replies = [], []
        for message in chat.messages:
            role = message["role"]
            if role == "user":
                prompts.append(message["content"])
            elif role == "assistant" and message.get("weight", 1):
                reply = message.get("content", "")
                if "tool_calls" in message:
                    for call in message["tool_calls"]:
                        reply += f" {call['function']['arguments']}"
                elif self.clean and (not reply or reply.isspace()):
                    raise BadChat("an assistant turn has no text and no tool call", EMPTY_REPLY)
                replies.append(reply)
        if not replies:
            raise BadChat("it has no assistant turn to train on", NO_REPLY)
        opening = prompts[0].strip() if prompts else repr(chat.messages)
        return chat, (opening, " ".join(prompts), " ".join(replies))

    def _checked_tokens(self, chat: TokenisedChat, item: str) -> TokenisedChat:
        (ids, has_loss), limit = chat, self._encoder.id_limit
        if not has_loss[1:].any():
            raise BadChat("none of its tokens has loss", NO_REPLY)
        for wrong in ids[(ids < 0) | (ids >= limit)][:1]:
            raise DataError(
                f"{printable(item)} has the id {wrong} in its input_ids, but the tokenizer's ids "
                f"are 0 to {limit - 1}. Pass the tokenizer that made them."
            )
        if self.train_on == "last":
            starts = np.flatnonzero(np.diff(has_loss.astype(np.int8), prepend=0) == 1)
            has_loss[: starts[-1]] = False
        return chat

    def _samples(self, chat: Chat) -> list[Formatted]:
        if self._formatter is None:
            raise DataError(NO_TEMPLATE)
        longest = _MOST_CHARACTERS_PER_TOKEN * self.max_length
        return samples_of(chat, self._formatter, self.train_on, longest)

    def _usable(self, variants: Iterator[Chat]) -> Iterator[list[Formatted]]:
        for variant in variants:
            try:
                yield self._samples(variant)
            except BadChat:
                continue

    @cached_property
    def _formatter(self) -> ChatFormatter | None:
        if not self.templates:
            return None
        now = datetime.fromisoformat(self.date) if self.date else datetime.now()
        return ChatFormatter(
            self.tokenizer, self.templates, self.template_kwargs, self.train_on, now
        )

    @cached_property
    def _encoder(self) -> BatchEncoder:
        return BatchEncoder(self.tokenizer, self.expected_characters)

    @cached_property
    def _tokeniser(self) -> ChatTokeniser:
        control_tokens = self._formatter.control_tokens if self._formatter else []
        return ChatTokeniser(self._encoder, control_tokens, self.max_length, self.overlong)


class PairBuilder(ChatBuilder):
    """A pair is rendered and tokenised as two chats, which are then joined into one row."""

    kind = "preference"

    def encode(self, texts: _Texts) -> Block:
        block = as_pairs(self._tokeniser(texts.rendered), texts.prompts, texts.splits == _PREDICT)
        return block._replace(
            arrays=block.arrays | {SKETCHES: texts.sketches[::2]}, account=texts.account
        )

    def _add(
        self, rows: "_Rows", reader: ChatReader, record: Any, split: int, namer: Namer, number: int
    ) -> None:
        *sides, prompt_hash = reader.read_pair(record, namer(number))
        (chosen, gist), (rejected, _) = (self._checked(chat, split) for chat in sides)
        better, worse = self._samples(chosen), self._samples(rejected)
        if len(better) + len(worse) > 2:
            raise BadChat(
                "it has several replies on a side, and the template rewrites them", REFUSED
            )
        rows.add(better, gist)
        rows.add(worse, _NO_GIST)
        rows.prompts.append(prompt_hash)

    def _add_problem(self, rows: "_Rows", problem: Problem) -> None:
        rows.prompts.append(0)
        while len(rows) < 2 * len(rows.prompts):  # The chosen chat may have been added.
            rows.add_problem(problem)


class _Rows:
    """Collects the rows of a chunk.

    Attributes:
        record: The place in the chunk of the record that rows are being added for.
        is_sketched: Whether that record may be compared with others, to find near-duplicates.
        prompts: A hash of each pair's prompt.
    """

    def __init__(self, notes_reply_ends: bool) -> None:
        self.record, self.is_sketched = 0, True
        self.prompts: list[int] = []
        self._chunk, self._notes_reply_ends = Rendered(), notes_reply_ends
        self._facts: list[tuple[int, ...]] = []
        self._spans: list[list[tuple[int, int]]] = []
        self._sketched: list[str] = []

    def __len__(self) -> int:
        return len(self._facts)

    def add(self, samples: list[Formatted], gist: Gist, variant: int = 0) -> int:
        """Adds a row for each sample of one chat, and returns the hash of them all."""
        identity, opening, chunk = 0, xxh3_64_intdigest(gist[0].encode()), self._chunk
        for sample in samples:
            seed = identity + sum(map(sum, sample.spans))
            for picture, _ in sample.pictures:
                seed = 31 * seed + picture.identity
            identity = xxh3_64_intdigest(sample.text.encode(), seed % 2**64)
        for part, sample in enumerate(samples):
            row, remarks = len(self._facts), sample.remarks
            if sample.removed:
                chunk.removed[row] = sample.removed.encode(errors="replace").decode()
            if sample.disguised:
                chunk.disguised[row] = sample.disguised
            if sample.pictures:
                chunk.pictures[row] = [(p.number, *span) for p, span in sample.pictures]
            if self._notes_reply_ends:
                chunk.reply_ends[row] = [reply.end for reply in sample.replies]
            bits = sum(REMARK_BITS[remark] for remark in set(remarks)) if remarks else 0
            facts = self.record, identity, opening, bits, variant, part
            self._append(facts, sample, _NO_GIST if part else gist)
        return identity

    def add_tokenised(self, chat: TokenisedChat) -> None:
        ids, has_loss = self._chunk.tokenised[len(self._facts)] = chat
        identity = xxh3_64_intdigest(ids.tobytes() + has_loss.tobytes())
        first_prompt = ids[: has_loss.argmax()]
        opening = xxh3_64_intdigest(first_prompt.tobytes()) if len(first_prompt) else identity
        prompts, replies = (str(ids[chosen].tolist()) for chosen in (~has_loss, has_loss))
        self._append((self.record, identity, opening, 0, 0, 0), _NO_TEXT, ("", prompts, replies))

    def add_problem(self, problem: Problem) -> None:
        self._chunk.problems[len(self._facts)] = problem
        self._append((self.record, xxh3_64_intdigest(b""), 0, 0, 0, 0), _NO_TEXT, _NO_GIST)

    def finish(self) -> tuple[Rendered, np.ndarray]:
        """The rows, and for each the sketches of its prompts and of its replies, side by side."""
        chunk, facts = self._chunk, np.array(self._facts, np.uint64).reshape(-1, len(_FACTS))
        chunk.table = np.zeros(len(facts), CHAT_ROW)
        for name, column in zip(_FACTS, facts.T, strict=True):
            chunk.table[name] = column
        chunk.span_counts = np.fromiter(map(len, self._spans), np.int64)
        bounds = chain.from_iterable(chain.from_iterable(self._spans))
        chunk.spans = np.fromiter(bounds, np.int64).reshape(-1, 2)
        return chunk, sketch_texts(self._sketched).reshape(-1, 2 * CHAT_BINS)

    def _append(self, facts: tuple[int, ...], sample: Formatted, gist: Gist) -> None:
        self._facts.append(facts)
        self._spans.append(sample.spans)
        self._sketched += gist[1:] if self.is_sketched else ("", "")
        self._chunk.texts.append(sample.text)


def _with_place_for_reply(chat: Chat) -> Chat:
    """An empty reply marks the place at which the model is to begin writing."""
    if not chat.messages:
        raise BadChat("it has no messages")
    if chat.messages[-1]["role"] == "assistant":
        return chat
    return chat._replace(messages=[*chat.messages, {"role": "assistant", "content": ""}])


def _problem(error: Exception) -> Problem:
    if isinstance(error, BadChat):
        return error.kind, str(error)[:1000]
    is_deep = isinstance(error, RecursionError)
    return MALFORMED, TOO_DEEP if is_deep else "it holds half a surrogate pair"
