"""Reads documents, and tokenises each once into the store of text, with a stop token after it.

A long document of a plain text file is read in passages, which become the parts of its record.
"""

import io
import re
import threading
from collections.abc import Collection, Generator, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import xxhash

from datamodules.arrays.column import Column
from datamodules.arrays.derived import Results, derive, grouped
from datamodules.arrays.shard import Shard
from datamodules.cache import Cache, Entry
from datamodules.common import names
from datamodules.common.names import column_key
from datamodules.errors import DataError
from datamodules.loading.threads import map_on_threads
from datamodules.readers.json_rows import Chunk, Unreadable
from datamodules.readers.origins import FORMATS, Namer, Origin
from datamodules.sources.files import File
from datamodules.sources.ledger import Ledger
from datamodules.text.encoder import BatchEncoder
from datamodules.text.inputs import Found
from datamodules.text.split_cells import SplitCells
from datamodules.text.store import COLUMNS, IDS, Block, Problem, StoreBuilder, TextStore, Tokens

SUFFIXES = (".txt", ".text", *FORMATS)
USUAL_COLUMNS = names.COLUMNS["document"]
EMPTY = "empty"

# Raise it when the same settings would give other tokens.
_VERSION = 5
_BATCH_CHARACTERS = 1 << 21
_PASSAGE_CHARACTERS = 1 << 16
_HASHED_CHARACTERS = 1 << 15  # Longer documents that agree so far count as equal.
_CHARACTERS_LIKE_A_FILE = 256  # So that a group of empty files has an end too.
_COPIED_AT_ONCE = 1 << 22
_MOST_SHOWN_TOKENS = 1 << 20
# Tokenizers split words here anyway, so a cut changes no id.
_SAFE_CUTS = (re.compile(r"(?s).*\w(?= \w)"), re.compile(r"(?s).*\S\n(?=\w)"))
_SURROGATE = re.compile("[\ud800-\udfff]")
_REFUSED_COLUMNS = dict.fromkeys(
    map(column_key, ("mask", "loss_mask", "loss_weight", "completion_mask", "assistant_masks")),
    "It says what to train on, but all of the text would be. ChatSFTDataModule takes masks.",
) | dict.fromkeys(
    map(column_key, (*names.COLUMNS["exclude"], "sample_weight")),
    "It says which documents to train on, but all would be. Remove the unwanted ones.",
)
_ONE_AT_A_TIME = threading.Lock()  # A call can change the tokenizer's settings while it runs.


class _Passage(NamedTuple):
    """A document, or one of the parts of a long one."""

    text: str
    part: int
    is_last: bool


class _Texts(NamedTuple):
    """A chunk's texts, of which those with a problem are empty."""

    texts: list[str]
    table: np.ndarray
    closes: np.ndarray  # Whether the stop token follows.
    problems: dict[int, Problem]
    account: Any


class DocumentStore(TextStore):
    """Documents are checked and dropped whole, before they are cut into windows."""

    noun = "document"

    def __init__(self, entry: Entry, found: Found) -> None:
        super().__init__(entry, found)
        first, *others = self.names.origins
        self.name = first + (f" and {len(others):,} more" if others else "")
        self._tokens = Shard.in_entry(entry, IDS, self.name)

    @cached_property
    def lengths(self) -> np.ndarray:
        """In each record's row, the tokens of the whole document."""
        return self.totals("length")

    def note_columns(self, ledger: Ledger) -> None:
        """Records which column was read, and which were not."""
        for name, account in self.accounts():
            if account:
                columns = account["unused"].get("column", {})
                unused = {column: name + item for column, item in columns.items()}
                ledger.merge(account | {"unused": {"column": unused}})

    def tokens_of(self, rows: np.ndarray, cache: Cache) -> Shard:
        """These documents, end to end. If others lie between them, that takes a copy."""
        starts, tokens = self.starts[rows], self._tokens
        stops = starts + self.lengths[rows]
        ends_run = np.append(starts[1:] != stops[:-1], True)
        runs = np.stack([starts[np.roll(ends_run, 1)], stops[ends_run]], axis=1)
        if len(runs) == 1:
            return tokens.view(tokens.array[starts[0] : stops[-1]])

        def compute() -> Results:
            pieces = (
                tokens.span(at, min(at + _COPIED_AT_ONCE, stop))
                for start, stop in runs
                for at in range(start, stop, _COPIED_AT_ONCE)
            )
            return (
                {"tokens": np.concatenate(some)} for some in grouped(pieces, len, _COPIED_AT_ONCE)
            )

        settings = {"runs": xxhash.xxh3_128_hexdigest(runs.data)}
        kept = derive(cache, "tokens-kept", [Column([tokens])], settings, compute, ["tokens"])
        return kept["tokens"].view(kept["tokens"].array, self.name)

    def sequences(self, row: int) -> dict[str, Tokens]:
        lengths = np.minimum(self.lengths[[row]], _MOST_SHOWN_TOKENS)
        return {"": self.read(np.array([row]), lengths)[:2]}

    def measures(self, rows: np.ndarray) -> dict[str, np.ndarray]:
        return {"Tokens in a document": self.lengths[rows]}


@dataclass
class DocumentBuilder(StoreBuilder):
    """How text becomes tokens.

    Attributes:
        column: The column of text in rows. By default one of the usual names.
        separator: What separates the documents of a plain text file, besides the stop token's text.
    """

    kind = "tokens"
    workers = 0  # Parsing takes less time than sending the text between processes would.

    tokenizer: Any
    stop_id: int
    column: str | None
    column_names: Sequence[str] | None
    separator: str | None
    ignore: Collection[str]
    cells: SplitCells

    def settings(self) -> dict[str, Any]:
        return {
            "version": _VERSION,
            "tokenizer": self._encoder.fingerprint,
            "ends": [self._start_id, self.stop_id],
            "column": self.column,
            "separator": self.separator,
            "ignore": sorted(self.ignore),
        }

    def start(self, origins: Sequence[Origin]) -> None:
        if self.stop_id >= len(self.tokenizer):
            raise DataError(
                f"eos_token_id is {self.stop_id:,}, but the tokenizer has "
                f"{len(self.tokenizer):,} tokens. Name one of those."
            )

    def chunks(self, origin: Origin) -> Iterator[Chunk]:
        if not is_plain_text(origin, self.column_names):
            yield from origin.chunks([self.column] if self.column else USUAL_COLUMNS)
            return
        assert origin.file is not None
        separators = [text for text in (self.tokenizer.eos_token, self.separator) if text]
        passages, some = _passages(origin.file, separators), []
        for some in grouped(passages, lambda numbered: len(numbered[1].text), _BATCH_CHARACTERS):
            yield Chunk(*zip(*some, strict=True))
        if not some:  # The file itself is reported as empty.
            yield Chunk([0], [""])

    def parse(self, records: list[tuple[int, Any]], splits: np.ndarray, namer: Namer) -> _Texts:
        table, closes = np.zeros(len(records), COLUMNS), np.ones(len(records), bool)
        table["number"] = np.arange(len(records))
        ledger, texts, problems = Ledger(self.ignore), [], {}
        columns: dict[tuple[str, ...], str | None] = {}  # By the names of a row's columns.
        for row, (number, text) in enumerate(records):
            if type(text) is _Passage:
                text, table["part"][row], closes[row] = text
            else:
                if isinstance(text, dict):
                    if (keys := tuple(text)) not in columns:
                        columns[keys] = self._text_column(text, ledger, namer(number))
                    text = self._no_column(keys) if columns[keys] is None else text[columns[keys]]
                if problem := _problem_with(text):
                    text, problems[row], closes[row] = "", problem, False
            texts.append(text)
        beginnings = (text[:_HASHED_CHARACTERS].encode() for text in texts)
        table["identity"] = np.fromiter(map(xxhash.xxh3_64_intdigest, beginnings), np.uint64)
        # The cache knows a row only by the end of its name, since its file may be renamed.
        for items in ledger.unused.values():
            items |= {column: item.removeprefix(namer.origin) for column, item in items.items()}
        return _Texts(texts, table, closes, problems, ledger.state() if columns else None)

    def encode(self, texts: _Texts) -> Block:
        return self._encode_together([texts])[0]

    def encode_all(self, texts: Iterator[_Texts]) -> Generator[Block, None, None]:
        def size_of(chunk: _Texts) -> int:
            return sum(map(len, chunk.texts)) + _CHARACTERS_LIKE_A_FILE

        # Small files go to the tokenizer together, since it spreads a call over all cores.
        # It releases the GIL, so the next group is parsed meanwhile.
        groups = grouped(texts, size_of, _BATCH_CHARACTERS)
        for blocks in map_on_threads(self._encode_together, groups, workers=1, ahead=2):
            yield from blocks

    def join_accounts(self, accounts: list[Any]) -> Any:
        ledger = Ledger()
        for account in filter(None, accounts):
            ledger.merge(account)
        return ledger.state() if any(accounts) else None

    def _text_column(self, row: dict[str, Any], ledger: Ledger, item: str) -> str | None:
        cells = ledger.open(row)
        wanted = set(map(column_key, [self.column] if self.column else USUAL_COLUMNS))
        candidates = [name for name in cells if column_key(str(name)) in wanted]
        column = self.column if self.column in cells else None
        if column is None and candidates:
            column = ledger.choose("the text column", candidates, "text_column", item)
        cells.pop(column, None)
        for name in map(str, cells):
            if advice := _REFUSED_COLUMNS.get(column_key(name)):
                raise DataError(
                    f"{item} has the column {name!r}, which would be left out. {advice} To leave "
                    f"it out on purpose, pass ignore={[name]}."
                )
        ledger.close(cells, "column", item)
        return column

    def _no_column(self, keys: Sequence[str]) -> Unreadable:
        return Unreadable(f"it has no column {self.column or 'text'!r}, only {list(keys[:12])}")

    def _encode_together(self, chunks: list[_Texts]) -> list[Block]:
        texts = [text for chunk in chunks for text in chunk.texts]
        with _ONE_AT_A_TIME:
            ids, lengths = self._as_plain_text(texts, *self._encoder.encode(texts))
        cuts = np.cumsum([len(chunk.texts) for chunk in chunks])[:-1]
        ids_by_chunk = np.split(ids, np.append(0, np.cumsum(lengths))[cuts])
        return list(map(self._with_special_tokens, chunks, ids_by_chunk, np.split(lengths, cuts)))

    def _with_special_tokens(self, chunk: _Texts, ids: np.ndarray, lengths: np.ndarray) -> Block:
        """Adds the tokens that open and close documents."""
        table, ends = chunk.table, np.cumsum(lengths)
        table["length"] = lengths + chunk.closes
        positions, marks = ends[chunk.closes], np.full(chunk.closes.sum(), self.stop_id)
        if self._start_id is not None:
            opens = table["part"] == 0
            opens[list(chunk.problems)] = False
            positions = np.append(positions, (ends - lengths)[opens])
            marks = np.append(marks, np.full(opens.sum(), self._start_id))
            table["length"] += opens
        return Block(table, {IDS: np.insert(ids, positions, marks)}, chunk.problems, chunk.account)

    def _as_plain_text(
        self, texts: Sequence[str], ids: np.ndarray, lengths: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """A special token that a document merely spells out must not act as one."""
        ends = np.cumsum(lengths)
        found = np.flatnonzero(np.isin(ids, self._special_ids, kind="table"))
        if not len(found):
            return ids, lengths
        each = np.split(ids, ends[:-1])
        for at in np.unique(np.searchsorted(ends, found, side="right")):
            options = {"add_special_tokens": False, "split_special_tokens": True, "verbose": False}
            each[at] = np.array(self.tokenizer(texts[at], **options)["input_ids"], ids.dtype)
        return np.concatenate(each), np.fromiter(map(len, each), np.int64)

    @cached_property
    def _encoder(self) -> BatchEncoder:
        return BatchEncoder(self.tokenizer)

    @cached_property
    def _special_ids(self) -> np.ndarray:
        added = self.tokenizer.added_tokens_decoder.items()
        ids = {number for number, token in added if token.special} - {self.tokenizer.unk_token_id}
        return np.array([*ids, self.stop_id])

    @cached_property
    def _start_id(self) -> int | None:
        """The token that the tokenizer itself puts before any text, as Llama's does."""
        first = self.tokenizer.bos_token_id
        adds_it = first != self.stop_id and self.tokenizer.encode("a")[:1] == [first]
        return first if adds_it else None


def is_plain_text(origin: Origin, column_names: Sequence[str] | None) -> bool:
    return origin.file is not None and origin.file.format not in FORMATS and not column_names


def _problem_with(text: Any) -> Problem | None:
    if isinstance(text, str) and text and not text.isspace():
        is_valid = text.isascii() or not _SURROGATE.search(text)
        return None if is_valid else ("unreadable", "it is not valid Unicode")
    if isinstance(text, str | None):
        return EMPTY, "it has no text"
    if isinstance(text, Unreadable):
        return "unreadable", text.reason
    return "unreadable", f"its text is a {type(text).__name__}"


def _passages(file: File, separators: list[str]) -> Iterator[tuple[int, _Passage]]:
    """A file's documents, each with its number.

    A long one comes in several passages, so that memory does not depend on the file's size.
    """
    pattern = re.compile("|".join(map(re.escape, separators)) or r"(?!)")
    margin = max(map(len, separators), default=0)  # A separator may begin here.
    rest, number, part = "", 1, 0
    try:
        with file.open() as stream:
            decoded = io.TextIOWrapper(stream, "utf-8-sig")
            while block := decoded.read(_PASSAGE_CHARACTERS):
                *documents, rest = pattern.split(rest + block)
                for text in documents:
                    if part or text.strip():
                        yield number, _Passage(text, part, is_last=True)
                        number, part = number + 1, 0
                if len(rest) > _PASSAGE_CHARACTERS + margin:
                    end = len(rest) - margin
                    cuts = (match.end() for cut in _SAFE_CUTS if (match := cut.match(rest, 0, end)))
                    at = next(cuts, end)
                    yield number, _Passage(rest[:at], part, is_last=False)
                    rest, part = rest[at:], part + 1
    except UnicodeDecodeError:
        raise DataError(
            f"{file} is not UTF-8 text. Save it as UTF-8 or, if it holds token ids, give dtype."
        ) from None
    if part or rest.strip():
        yield number, _Passage(rest, part, is_last=True)
