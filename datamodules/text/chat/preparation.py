"""Builds the store of chats or pairs: each row is read, checked, rendered and then tokenised."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
from xxhash import xxh3_64_hexdigest, xxh3_64_intdigest

from augment import TextAugmentation
from datamodules.cache import Draft, digest
from datamodules.common.plain_text import printable
from datamodules.errors import DataError
from datamodules.preparing.split_columns import SPLITS
from datamodules.readers.json_rows import TOO_DEEP, Chunk
from datamodules.readers.origins import Namer, Origin
from datamodules.text.chat.formats.chat import PICTURE, BadChat, Chat, Message, TokenisedChat
from datamodules.text.chat.formats.fields import combined
from datamodules.text.chat.formats.names import RowFormat
from datamodules.text.chat.formats.pictures import PICTURE_COLUMNS, PictureReader
from datamodules.text.chat.formats.reader import ChatReader
from datamodules.text.chat.store import SKETCHES, write_split_keys
from datamodules.text.chat.templates.formatter import ChatFormatter, Formatted, TrainOn
from datamodules.text.chat.templates.rendering import NO_TEMPLATE
from datamodules.text.chat.templates.samples import samples_of
from datamodules.text.chat.tokens import NO_GIST, ChatTokeniser, Gist, Overlong, Rendered, as_pairs
from datamodules.text.encoder import BatchEncoder
from datamodules.text.split_cells import SplitCells
from datamodules.text.store import IDS, LOSS, Block, Problem, StoreBuilder

if TYPE_CHECKING:
    from datamodules.text.chat.pictures.store import PictureStore

# Raise it when the same settings would give other tokens or masks.
_VERSION = 14
_MOST_CHARACTERS_PER_TOKEN = 16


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
        pictures = PICTURE_COLUMNS if self.pictures else ()
        return origin.chunks((*self.row_format.known_columns, *pictures))

    def start(self, origins: Sequence[Origin]) -> None:
        self.expected_characters = sum(origin.file.size() for origin in origins if origin.file)
        self._encoder.expect(self.expected_characters)
        self._tokeniser  # noqa: B018 (Asking for it sets it up, and the formatter too.)

    def parse(self, records: list[tuple[int, Any]], splits: np.ndarray, namer: Namer) -> Rendered:
        rows = Rendered([SPLITS[at] for at in splits.tolist()], self.train_on == "all")
        readers = {split: self._reader(split, namer) for split in set(rows.splits)}
        for place, (number, record) in enumerate(records):
            rows.record = place
            try:
                self._add(rows, readers[rows.splits[place]], record, namer(number), namer)
            except (BadChat, UnicodeEncodeError, RecursionError) as error:
                self._add_problem(rows, _problem(error))
        accounts = [reader.account(namer.origin) for reader in readers.values()]
        rows.finish(self.join_accounts(accounts))
        return rows

    def encode(self, texts: Rendered) -> Block:
        return self._tokeniser(texts)

    def join_accounts(self, accounts: list[Any]) -> Any:
        return combined(("", account) for account in accounts)

    def finish(self, draft: Draft, table: np.ndarray, split: str) -> dict[str, Any]:
        formatter, tokens = self._formatter, int(table["length"].sum(dtype=np.int64))
        return {
            "stop_tokens": formatter.stop_tokens if formatter else [self.tokenizer.eos_token or ""],
            "content": xxh3_64_hexdigest(table["identity"].tobytes(), tokens),
            "too_many_to_join": write_split_keys(draft, table, self.clean),
        }

    def _add(self, rows: Rendered, reader: ChatReader, raw: Any, item: str, namer: Namer) -> None:
        chat = reader.read(raw, item)
        if isinstance(chat, TokenisedChat):
            rows.add_tokenised(self._checked_tokens(chat, item))
            return
        chat, gist = self._checked(chat, reader)
        if self.pictures and chat.pictures:
            found = tuple(self.pictures.find(source, namer) for source in chat.pictures)
            # The same words about another picture are another example.
            chat, gist = chat._replace(pictures=found), (f"{gist[0]} {found[0].identity}", "", "")
        identity = rows.add(self._samples(chat), gist)
        if self.variants and rows.splits[rows.record] == "train":
            count = 0
            for variant in self.variants.of(chat, identity):
                with suppress(BadChat):
                    rows.add(self._samples(variant), (gist[0], "", ""), count + 1)
                    count += 1

    def _add_problem(self, rows: Rendered, problem: Problem) -> None:
        rows.add_problem(problem)

    def _reader(self, split: str, namer: Namer) -> ChatReader:
        return ChatReader(
            self.row_format,
            self._formatter.reads_key if self._formatter else lambda role, key: False,
            trains_prompts=self.train_on == "all",
            takes_prompts=split == "predict",
            pictures=PictureReader(self._needs_marks(namer.origin)) if self.pictures else None,
        )

    def _needs_marks(self, origin: str) -> bool:
        return self.pictures is not None and origin in self.pictures.originals.marked_origins

    def _checked(self, chat: Chat, reader: ChatReader) -> tuple[Chat, Gist]:
        """Raises `BadChat` unless the chat has something to learn from, or to predict on."""
        if reader.takes_prompts:
            if not chat.messages:
                raise BadChat("it has no messages")
            if chat.messages[-1]["role"] != "assistant":  # An empty reply marks where to write.
                chat.messages.append({"role": "assistant", "content": ""})
            return chat, NO_GIST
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
                    raise BadChat("an assistant turn has no text and no tool call", "empty reply")
                replies.append(reply)
        if not replies:
            raise BadChat("it has no assistant turn to train on", "no reply")
        opening = prompts[0].strip() if prompts else repr(chat.messages)
        return chat, (opening, " ".join(prompts), " ".join(replies))

    def _checked_tokens(self, chat: TokenisedChat, item: str) -> TokenisedChat:
        (ids, has_loss), limit = chat, self._encoder.id_limit
        if not has_loss[1:].any():
            raise BadChat("none of its tokens has loss", "no reply")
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
        control_tokens = self._formatter.usual.control.tokens if self._formatter else []
        return ChatTokeniser(self._encoder, control_tokens, self.max_length, self.overlong)


class PairBuilder(ChatBuilder):
    """A pair is rendered and tokenised as two chats, which are then joined into one row."""

    kind = "preference"

    def encode(self, texts: Rendered) -> Block:
        return as_pairs(self._tokeniser(texts), texts)

    def _add(self, rows: Rendered, reader: ChatReader, raw: Any, item: str, namer: Namer) -> None:
        chosen, rejected, prompt = reader.read_pair(raw, item)
        (chosen, gist), (rejected, _) = (self._checked(side, reader) for side in (chosen, rejected))
        better, worse = self._samples(chosen), self._samples(rejected)
        if len(better) + len(worse) > 2:
            reason = "it has several replies on a side, and the template rewrites them"
            raise BadChat(reason, "refused by the template")
        prompt_hash = xxh3_64_intdigest(prompt.encode())  # It may raise, so it comes first.
        rows.add(better, gist)
        rows.add(worse, NO_GIST)
        rows.prompts.append(prompt_hash)

    def _add_problem(self, rows: Rendered, problem: Problem) -> None:
        rows.prompts.append(0)
        while len(rows.texts) < 2 * len(rows.prompts):  # The chosen chat may have been added.
            rows.add_problem(problem)


def _problem(error: Exception) -> Problem:
    if isinstance(error, BadChat):
        return error.kind, str(error)[:1000]
    is_deep = isinstance(error, RecursionError)
    return "malformed", TOO_DEEP if is_deep else "it holds half a surrogate pair"
