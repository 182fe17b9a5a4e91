"""Tokenises documents once, into the cache, with a stop token after each."""

import json
import threading
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import count
from typing import Any

import numpy as np
import xxhash
from tqdm.auto import tqdm

from datamodules.arrays.grouping import grouped
from datamodules.cache import BuiltUnit, Cache, Deferred, Draft, Unit, UnitResult
from datamodules.errors import DataError
from datamodules.loading.rows import Rows
from datamodules.loading.threads import map_on_threads
from datamodules.preparing.report import Report
from datamodules.preparing.split_data import SplitData
from datamodules.readers.origins import Origin, contents_of
from datamodules.sources.ledger import Ledger
from datamodules.text.encoder import BatchEncoder
from datamodules.text.pretraining import reading
from datamodules.text.pretraining.documents import TOKENS, DocumentNames, Documents
from datamodules.text.pretraining.reading import Batch, DocumentReader, Passage
from datamodules.text.tokenizer import tokenizer_fingerprint

# Raise it when the same settings would give other files.
VERSION = 3
_PROBLEMS = "problems.json"
_HASHED_CHARACTERS = 1 << 15  # Longer documents that agree so far count as equal.
_CHARACTERS_LIKE_A_FILE = 256  # So that a group of empty files has an end too.
_ONE_AT_A_TIME = threading.Lock()  # A call can change the tokenizer's settings while it runs.


@dataclass
class Tokeniser:
    """How text becomes tokens.

    Attributes:
        column: The column of text in rows. By default one of the usual names.
        separator: What parts the documents of a plain text file, besides the stop token's text.
        ignore: The columns that the user leaves out.
    """

    tokenizer: Any
    stop_id: int
    column: str | None
    separator: str | None
    ignore: Collection[str] = ()

    def open(
        self, source: str, origins: Sequence[Origin], split: str, cache: Cache, report: Report
    ) -> SplitData[Documents]:
        """`source` names what the origins were found in, which may gain or lose some later."""
        settings = {
            "version": VERSION,
            "tokenizer": tokenizer_fingerprint(self.tokenizer),
            "ends": [self._opening, self.stop_id],
            "column": self.column,
            "separator": self.separator,
            "ignore": sorted(self.ignore),
        }
        stamp, build = list(map(_version_of, origins)), partial(self._build, origins)
        entry = cache.entry(
            "tokens", source, settings, stamp, build, [TOKENS], contents_of(origins)
        )
        name = origins[0].name + (f" and {len(origins) - 1:,} more" if len(origins) > 1 else "")
        renamed = _renamer(entry.details["names"], origins)
        ledger = entry.details["ledger"]
        unused = {
            sort: {field: renamed(item) for field, item in items.items()}
            for sort, items in ledger["unused"].items()
        }
        report.ledger.merge(ledger | {"unused": unused})
        documents = Documents.in_entry(entry, name)
        problems = json.loads((entry.folder / _PROBLEMS).read_bytes())
        problems = {
            kind: [(renamed(item), why) for item, why in some] for kind, some in problems.items()
        }
        _report(problems, len(documents.starts), split, name, report)
        names = DocumentNames(origins, entry.details["counts"], entry.mapped("numbers.npy").array)
        return SplitData(documents, Rows(len(documents.starts)), names)

    def _build(self, origins: Sequence[Origin], draft: Draft) -> dict[str, Any]:
        if self.stop_id >= len(self.tokenizer):
            raise DataError(
                f"eos_token_id is {self.stop_id:,}, but the tokenizer has "
                f"{len(self.tokenizer):,} tokens. Name one of those."
            )
        units = (unit for origin in origins for unit in self._units(origin, draft))
        with tqdm(desc="Tokenising", unit=" tokens", unit_scale=True, delay=2, disable=None) as bar:
            built = draft.build_units(
                units,
                self._encode_one,
                map_here=lambda _, batches: self._encode_all(batches),
                on_result=lambda result: bar.update(len(result.arrays[TOKENS])),
            )
        starts = np.array(draft.mapped("offsets.npy").array)
        for unit in built:
            starts[unit.rows("offsets.npy")] += unit.rows(TOKENS).start
        np.save(draft.folder / "starts.npy", starts)
        details, problems = _merge(origins, built)
        (draft.folder / _PROBLEMS).write_text(json.dumps(problems), encoding="utf-8")
        return details

    def _units(self, origin: Origin, draft: Draft) -> Iterator[Unit]:
        """A unit for each batch. Keys say which is the last, so a known file is not even read."""
        separators = [text for text in (self.tokenizer.eos_token, self.separator) if text]
        reader = DocumentReader(origin, self.column, separators, self.ignore)
        for position in count():
            keys = {is_last: [_version_of(origin), position, is_last] for is_last in (False, True)}
            known = [is_last for is_last, key in keys.items() if draft.knows(key)]
            is_last = known[0] if known else reader.batch(position).is_last
            yield Unit(keys[is_last], Deferred(partial(reader.batch, position)))
            if is_last:
                return

    def _encode_all(self, batches: Iterator[Batch]) -> Iterator[UnitResult]:
        def size_of(batch: Batch) -> int:
            return batch.characters + _CHARACTERS_LIKE_A_FILE

        # Small files go to the tokenizer together, since it spreads a call over all cores.
        groups = grouped(batches, size_of, reading.BATCH_CHARACTERS)
        # The tokenizer releases the GIL, so the next group is parsed meanwhile.
        for results in map_on_threads(self._encode, groups, workers=1, ahead=2):
            yield from results

    def _encode_one(self, batch: Batch) -> UnitResult:
        return self._encode([batch])[0]

    def _encode(self, batches: list[Batch]) -> list[UnitResult]:
        passages = [passage for batch in batches for passage in batch.passages]
        with _ONE_AT_A_TIME:
            ids, sizes = self._marked_ids(passages)
        bounds, first, results = np.append(0, np.cumsum(sizes)), 0, []
        for batch in batches:
            stop = first + len(batch.passages)
            opening = [at for at in range(first, stop) if passages[at].opens]
            texts = (passages[at].text[:_HASHED_CHARACTERS].encode() for at in opening)
            arrays = {
                TOKENS: ids[bounds[first] : bounds[stop]],
                "offsets.npy": bounds[opening] - bounds[first],
                "numbers.npy": np.array([passages[at].number for at in opening], np.int64),
                "hashes.npy": np.fromiter(map(xxhash.xxh3_64_intdigest, texts), np.uint64),
            }
            details = {
                "is_last": batch.is_last,
                "problems": batch.problems,
                "ledger": batch.ledger.state(),
                "marks": {column: sorted(seen) for column, seen in batch.marks.items()},
            }
            results.append(UnitResult(arrays, details))
            first = stop
        return results

    def _marked_ids(self, passages: list[Passage]) -> tuple[np.ndarray, np.ndarray]:
        """The ids with the tokens that open and close documents, and how many each passage has."""
        if not passages:
            return np.empty(0, self._encoder.dtype), np.empty(0, np.int64)
        _, texts, *flags = zip(*passages, strict=True)
        opens, closes = map(np.array, flags)
        ids, lengths = self._as_plain_text(texts, *self._encoder.encode(texts))
        ends, sizes = np.cumsum(lengths), lengths + closes
        places, marks = ends[closes], np.full(closes.sum(), self.stop_id)
        if self._opening is not None:
            places = np.append(places, (ends - lengths)[opens])
            marks = np.append(marks, np.full(opens.sum(), self._opening))
            sizes += opens
        return np.insert(ids, places, marks), sizes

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


def _version_of(origin: Origin) -> list[Any]:
    return [origin.name, origin.identity, origin.stamp]


def _renamer(old_names: Sequence[str], origins: Sequence[Origin]) -> Callable[[str], str]:
    """Gives an item, such as "a.jsonl:7", the name that its file has now."""
    names = dict(zip(old_names, (origin.name for origin in origins), strict=True))

    def renamed(item: str) -> str:
        old = item if item in names else item.rpartition(":")[0]
        return names.get(old, old) + item.removeprefix(old)

    return renamed


def _merge(origins: Sequence[Origin], built: list[BuiltUnit]) -> tuple[dict[str, Any], Any]:
    """The entry's details, and the name and reason of each problem, by kind."""
    ledger, counts, at = Ledger(), [0] * len(origins), 0
    problems: dict[str, list[tuple[str, str]]] = {"unreadable": [], "empty": []}
    marks: dict[str, set[str]] = {}
    for unit in built:
        origin, rows = origins[at], unit.rows("numbers.npy")
        counts[at] += rows.stop - rows.start
        ledger.merge(unit.details["ledger"])
        for kind, number, reason in unit.details["problems"]:
            problems[kind].append((origin.namer(number) if number else origin.name, reason))
        for column, seen in unit.details["marks"].items():
            marks.setdefault(column, set()).update(seen)
        if unit.details["is_last"]:
            at += 1
    for column, seen in marks.items():
        if len(seen) > 1 and reading.OTHER_VALUE not in seen:
            raise DataError(
                f"The column {column!r} of {origins[0].name} says which split each row is in "
                f"({', '.join(sorted(seen)[:5])}), but all rows would be used alike. Pass those "
                f"rows as val and test, or leave the column out with ignore=[{column!r}]."
            )
    return {
        "ledger": ledger.state(),
        "counts": counts,
        "names": [o.name for o in origins],
    }, problems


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
