"""Builds the cache of pairs: each is cleaned and tokenised as two chats, and then joined again."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from datamodules.loading.hashing import hash_numbers
from datamodules.readers.json_rows import Chunk
from datamodules.readers.origins import Namer
from datamodules.text.chat.cleaning import CleanChunk, Cleaner
from datamodules.text.chat.formats.chat import EQUAL_REPLIES, Chat
from datamodules.text.chat.formats.reader import ChatReader
from datamodules.text.chat.preparation import ChatPreparation
from datamodules.text.chat.templates.formatter import REFUSED, ChatFormatter
from datamodules.text.chat.tokens import TOO_LONG, TokenChunk
from datamodules.text.encoder import BatchEncoder
from datamodules.text.preference.store import PAIR

_SUMMED_FIELDS = ("length", "full_length", "loss_tokens", "cut_tokens", "removed_tokens")


class _SideNamer(Namer):
    """The sides of row n are numbered 2n and 2n + 1, and both have that row's name."""

    def __call__(self, number: int) -> str:
        return super().__call__(number // 2)


@dataclass
class _CleanSides(CleanChunk):
    """The chats of a chunk's pairs, and a hash of each pair's prompt."""

    prompt_hashes: list[int] = field(default_factory=list)


class _PairCleaner(Cleaner):
    def __call__(self, chunk: Chunk, namer: Namer, split: str) -> _CleanSides:
        pairs = [(number, {"row": row}) for number, row in chunk]
        numbers = [2 * number + side for number, _ in pairs for side in (0, 1)]
        sides = [(pair, side) for _, pair in pairs for side in (0, 1)]
        chats = super().__call__(Chunk(numbers, sides), _SideNamer(*namer), split)
        hashes = [pair["read"].prompt_hash if "read" in pair else 0 for _, pair in pairs]
        return _CleanSides(**vars(chats), prompt_hashes=hashes)

    def _read(self, reader: ChatReader, row: Any, item: str) -> Chat:
        pair, side = row
        if "read" not in pair:
            pair["read"] = reader.read_pair(pair["row"], item)
        return pair["read"][side]


class PairPreparation(ChatPreparation):
    cache_kind = "preference"

    def _cleaner(self, formatter: ChatFormatter | None, encoder: BatchEncoder) -> Cleaner:
        return _PairCleaner(**vars(super()._cleaner(formatter, encoder)))

    def _as_rows(
        self, chunk: Any, tokens: TokenChunk, split: str
    ) -> tuple[TokenChunk, dict[str, np.ndarray]]:
        chats = tokens.table
        # A side has several chats only where the template rewrites its earlier replies.
        firsts = np.flatnonzero(np.diff(chats["number"], prepend=-1))
        chosen, rejected = firsts[::2], firsts[1::2]
        chat_counts = np.diff(chosen, append=len(chats))
        problems = _problems(tokens, chosen, rejected, chat_counts)

        table = chats[chosen]
        table["number"] //= 2
        table["remarks"] |= chats["remarks"][rejected]
        for name in _SUMMED_FIELDS:
            table[name] += chats[name][rejected]
        pairs = np.zeros(len(table), PAIR)
        pairs["lengths"] = chats["length"][firsts].reshape(-1, 2)
        pairs["reply_lengths"] = (chats["loss_tokens"] + chats["cut_tokens"])[firsts].reshape(-1, 2)
        pairs["prompt"] = np.array(chunk.prompt_hashes, np.uint64)
        better, worse = chats["identity"][chosen], chats["identity"][rejected]
        table["identity"] = hash_numbers(0, better) + worse
        pairs["reversed_identity"] = hash_numbers(0, worse) + better

        is_kept = np.ones(len(table), bool)
        is_kept[list(problems)] = False
        for pair, (kind, _) in problems.items():
            if kind == TOO_LONG:
                table["cut_tokens"][pair] += table["loss_tokens"][pair]
        table["length"][~is_kept] = table["loss_tokens"][~is_kept] = pairs["lengths"][~is_kept] = 0
        ids, has_loss = tokens.ids, tokens.has_loss
        if problems:
            stays = np.repeat(np.repeat(is_kept, chat_counts), chats["length"])
            ids, has_loss = ids[stays], has_loss[stays]
        arrays = {"pairs": pairs}
        if split == "train":
            arrays["sketches"] = chunk.sketches[chosen]
        return TokenChunk(ids, has_loss, table, problems), arrays


def _problems(
    tokens: TokenChunk, chosen: np.ndarray, rejected: np.ndarray, chat_counts: np.ndarray
) -> dict[int, tuple[str, str]]:
    """By pair, why it is dropped. `chosen` and `rejected` are rows of the chats' table."""
    chats, problems = tokens.table, {}
    lengths = chats["length"].astype(np.int64)
    starts = np.cumsum(lengths) - lengths
    for pair in np.flatnonzero(lengths[chosen] == lengths[rejected]).tolist():
        one, other = chosen[pair], rejected[pair]
        ids = [tokens.ids[starts[row] : starts[row] + lengths[row]] for row in (one, other)]
        if np.array_equal(ids[0], ids[1]):
            if chats["identity"][one] == chats["identity"][other]:
                problems[pair] = EQUAL_REPLIES, "the template gives both replies the same text"
            else:
                problems[pair] = TOO_LONG, "its replies differ only after max_length"
    for pair in np.flatnonzero(chat_counts > 2).tolist():
        problems[pair] = REFUSED, "it has several replies on a side, and the template rewrites them"
    for row, problem in sorted(tokens.problems.items(), reverse=True):
        problems[int(chosen.searchsorted(row, side="right")) - 1] = problem
    return problems
