"""Tokenises documents once, into the cache, with a stop token after each."""

import io
import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from tqdm.auto import tqdm

from datamodules.arrays.derived import open_pieces
from datamodules.arrays.grouping import grouped
from datamodules.cache import Cache, Draft, digest
from datamodules.cache.journal import Journal
from datamodules.errors import DataError
from datamodules.loading.rows import Rows
from datamodules.loading.threads import map_on_threads
from datamodules.preparing.report import Report
from datamodules.preparing.split_data import SplitData
from datamodules.sources.origins import FORMATS, Origin
from datamodules.sources.records import Unreadable, format_of, open_bytes
from datamodules.sources.tables import column_key
from datamodules.text.encoder import BatchEncoder
from datamodules.text.pretraining.documents import DocumentNames, Documents
from datamodules.text.tokenizer import tokenizer_fingerprint

SUFFIXES = (".txt", ".text", *FORMATS)
USUAL_COLUMNS = ("text", "content", "document", "raw_content", "body", "story", "code")

# Raise it when the same settings would give other files.
VERSION = 1
_PIECE_CHARACTERS = 1 << 16
_BATCH_CHARACTERS = 1 << 21
# Tokenizers split words here anyway, so a cut changes no id.
_SAFE_CUTS = (re.compile(r"(?s).*\w(?= \w)"), re.compile(r"(?s).*\S\n(?=\w)"))
_SURROGATE = re.compile("[\ud800-\udfff]")
_PROBLEMS = "problems.json"


class Piece(NamedTuple):
    """A document, or a stretch of a long one."""

    text: str
    opens: bool = True
    closes: bool = True


# The index of a piece's origin, its document's number there, and the piece.
Placed = tuple[int, int, Piece]


@dataclass
class TextPreparation:
    """How text becomes tokens.

    Attributes:
        column: The column of text in rows. By default one of the usual names.
        separator: What parts the documents of a plain text file, besides the stop token's text.
    """

    tokenizer: Any
    stop_id: int
    column: str | None
    separator: str | None

    def open(
        self, origins: Sequence[Origin], split: str, cache: Cache, report: Report
    ) -> SplitData[Documents]:
        settings = {
            "version": VERSION,
            "tokenizer": tokenizer_fingerprint(self.tokenizer),
            "origins": digest([(origin.name, origin.identity) for origin in origins]),
            "ends": [self._opening, self.stop_id],
            "column": self.column,
            "separator": self.separator,
        }
        stamp, build = [origin.stamp for origin in origins], partial(self._build, origins)
        entry = cache.entry("tokens", origins[0].identity, settings, stamp, build, resumable=True)
        arrays = open_pieces(entry)
        problems = json.loads((entry.folder / _PROBLEMS).read_bytes())
        _report(problems, len(arrays["starts"]), split, origins[0].name, report)
        name = origins[0].name + f" and {len(origins) - 1:,} more" * (len(origins) > 1)
        tokens, starts = arrays["tokens"].view(arrays["tokens"].array, name), arrays["starts"].array
        names = DocumentNames(origins, arrays["places"].array.reshape(-1, 2))
        return SplitData(Documents(tokens, starts), Rows(len(starts)), names)

    def _build(self, origins: Sequence[Origin], draft: Draft) -> dict[str, Any]:
        problems: dict[str, list[tuple[str, str]]] = {"unreadable": [], "empty": []}
        pieces = (
            (at, number, piece)
            for at, origin in enumerate(origins)
            for number, piece in self._pieces(origin, problems)
        )
        batches = grouped(pieces, lambda placed: len(placed[2].text), _BATCH_CHARACTERS)
        dtype = self._encoder.dtype
        if self.stop_id >= 256**dtype.itemsize:
            raise DataError(
                f"eos_token_id is {self.stop_id:,}, but the tokenizer has "
                f"{len(self.tokenizer):,} tokens. Name one of those."
            )
        bar = tqdm(desc="Tokenising", unit=" tokens", unit_scale=True, delay=2, disable=None)
        with bar, Journal(draft.folder) as journal:
            journal.append("tokens", b"")
            journal.append("starts", b"")
            journal.append("places", b"")
            # The tokenizer releases the GIL, so the next batch is parsed meanwhile.
            remaining = islice(batches, journal.done, None)
            for ids, starts, found_at in map_on_threads(
                self._encode, remaining, workers=1, ahead=2
            ):
                journal.append("starts", starts + journal.size("tokens") // dtype.itemsize)
                journal.append("tokens", ids)
                journal.append("places", found_at.reshape(-1))
                journal.commit()
                bar.update(len(ids))
        (draft.folder / _PROBLEMS).write_text(json.dumps(problems), encoding="utf-8")
        return {"dtypes": {"tokens": dtype.str, "starts": "int64", "places": "int64"}}

    def _encode(self, placed: list[Placed]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        origins, numbers, pieces = zip(*placed, strict=True)
        texts, *flags = zip(*pieces, strict=True)
        opens, closes = map(np.array, flags)
        ids, lengths = self._as_plain_text(texts, *self._encoder.encode(texts))
        ends = np.cumsum(lengths)
        places, marks = ends[closes], np.full(closes.sum(), self.stop_id)
        if self._opening is not None:
            places = np.append(places, (ends - lengths)[opens])
            marks = np.append(marks, np.full(opens.sum(), self._opening))
        sizes = lengths + closes + opens * (self._opening is not None)
        found_at = np.stack([origins, numbers], axis=1, dtype=np.int64)[opens]
        return np.insert(ids, places, marks), (np.cumsum(sizes) - sizes)[opens], found_at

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
    def _opening(self) -> int | None:
        """The token that the tokenizer itself puts before any text, as Llama's does."""
        first = self.tokenizer.bos_token_id
        adds_it = first != self.stop_id and self.tokenizer.encode("a")[:1] == [first]
        return first if adds_it else None

    def _pieces(
        self, origin: Origin, problems: dict[str, list[Any]]
    ) -> Iterator[tuple[int, Piece]]:
        if origin.path is not None and format_of(origin.path) not in FORMATS:
            separators = [self.tokenizer.eos_token, self.separator]
            number = 0
            for piece in _plain_text(origin.path, [text for text in separators if text]):
                number += piece.opens
                yield number, piece
            if not number:
                problems["empty"].append((origin.name, "it has no text"))
            return
        column = self.column
        for chunk in origin.chunks([self.column] if self.column else USUAL_COLUMNS):
            for number, row in chunk:
                text = row
                if isinstance(row, dict):
                    if column not in row:
                        column = self._find_column(row) or column
                    text = row[column] if column in row else _lacks_column(self.column, row)
                if text is None or (isinstance(text, str) and (not text or text.isspace())):
                    problems["empty"].append((origin.namer(number), "it has no text"))
                elif reason := _unusable(text):
                    problems["unreadable"].append((origin.namer(number), reason))
                else:
                    yield number, Piece(text)

    def _find_column(self, row: dict[str, Any]) -> str | None:
        by_key = {column_key(str(name)): name for name in row}
        wanted = map(column_key, [self.column] if self.column else USUAL_COLUMNS)
        return next((by_key[key] for key in wanted if key in by_key), None)


def _lacks_column(column: str | None, row: dict[str, Any]) -> Unreadable:
    return Unreadable(f"it has no column {column or 'text'!r}, only {list(row)[:12]}")


def _unusable(text: Any) -> str | None:
    if not isinstance(text, str):
        return (
            text.reason if isinstance(text, Unreadable) else f"its text is a {type(text).__name__}"
        )
    return None if text.isascii() or not _SURROGATE.search(text) else "it is not valid Unicode"


def _plain_text(path: Path, separators: list[str]) -> Iterator[Piece]:
    """A file's documents, long ones in pieces, so that memory does not depend on its size."""
    pattern = re.compile("|".join(map(re.escape, separators)) or r"(?!)")
    margin = max(map(len, separators), default=0)  # A separator may begin here.
    rest, is_open = "", False
    try:
        with open_bytes(path) as stream:
            file = io.TextIOWrapper(stream, "utf-8-sig")
            while block := file.read(_PIECE_CHARACTERS):
                *documents, rest = pattern.split(rest + block)
                for text in documents:
                    if is_open or text.strip():
                        yield Piece(text, not is_open)
                    is_open = False
                if len(rest) > _PIECE_CHARACTERS + margin:
                    end = len(rest) - margin
                    cuts = (match.end() for cut in _SAFE_CUTS if (match := cut.match(rest, 0, end)))
                    at = next(cuts, end)
                    yield Piece(rest[:at], not is_open, closes=False)
                    rest, is_open = rest[at:], True
    except UnicodeDecodeError:
        raise DataError(
            f"{path} is not UTF-8 text. Save it as UTF-8 or, if it holds token ids, give dtype."
        ) from None
    if is_open or rest.strip():
        yield Piece(rest, not is_open)


def _report(
    problems: dict[str, list[Any]], kept: int, split: str, name: str, report: Report
) -> None:
    remedy = "Mend them, or name the right column in text_column."
    for kind, found in problems.items():
        items, reasons = zip(*found, strict=True) if found else ((), ())
        action: Any = "skipped" if kind == "empty" else "dropped"
        report.add(kind, action, split, items, reasons, remedy=remedy)
    report.refuse_heavy_loss(split, kept)
    if not kept:
        raise DataError(f"{name} holds no text. Check the path and text_column.")
