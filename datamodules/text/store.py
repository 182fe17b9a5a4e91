"""The one store of tokenised text, for chats, pairs and documents.

It has a table with a row for every record that was read, dropped ones too, and ragged columns such
as the token ids. A record may take several rows: its further parts follow its first.

A `StoreBuilder` says how records become rows. Each chunk of records is a unit of the cache, keyed
by its content. So a build that was killed goes on, and when files are added or grow, only the new
chunks are tokenised.
"""

import pickle
from abc import ABC, abstractmethod
from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from itertools import accumulate, chain, islice, tee
from typing import Any, ClassVar, NamedTuple

import numpy as np
import xxhash
from tqdm.auto import tqdm

from datamodules.cache import (
    Cache,
    Draft,
    Entry,
    Mapped,
    Spans,
    Unit,
    UnitResult,
    address_of,
    digest,
)
from datamodules.errors import DataError
from datamodules.loading.machine import old_objects_frozen
from datamodules.loading.rows import Rows
from datamodules.loading.threads import map_on_threads
from datamodules.preparing.report import Action, Described, Report
from datamodules.preparing.split_columns import SPLITS, SplitColumns
from datamodules.preparing.split_data import Identities, SplitData, Splits
from datamodules.readers.json_rows import Chunk
from datamodules.readers.origins import Namer, Origin, contents_of
from datamodules.text.inputs import Found
from datamodules.text.parallel import map_on_processes
from datamodules.text.split_cells import CELLS, SplitCells, folds_of, joined_accounts

# A kind of text adds its own columns to these.
COLUMNS = [
    ("identity", "u8"),  # Equal for records that are copies.
    ("problem", "u8"),  # Why it is not used, as `_problem_code` gives it, or else 0.
    *CELLS,
    ("number", "u4"),  # Its line or position in its origin, or 0 if it stands for the whole file.
    ("length", "i4"),  # Its tokens.
    ("part", "u4"),  # 0 in a record's first row.
]
IDS, LOSS = "ids.npy", "loss.npy"

_TABLE, _STARTS, _KEYS = "table.npy", "starts.npy", "unit_keys.npy"
_MOST_REASONS_IN_A_CHUNK, _MOST_REASONS = 200, 2000
# Of a longer text, such as a whole corpus in one file, the checks look at only so much.
_MOST_CHECKED_TOKENS = 1 << 20

Problem = tuple[str, str]  # The kind of issue, and the reason.
Tokens = tuple[np.ndarray, np.ndarray]  # Ids, and whether each has loss.


class Block(NamedTuple):
    """The rows that a chunk of records gives.

    Attributes:
        table: Its "number" is the place of each row's record in the chunk. The builder fills in
            "problem" and the `CELLS`.
        arrays: By the name of their file: `IDS`, and any further columns, ragged or not.
        problems: By row, why it is not used.
        account: What the reader noted, as JSON.
    """

    table: np.ndarray
    arrays: dict[str, np.ndarray]
    problems: Mapping[int, Problem]
    account: Any = None


class _Task(NamedTuple):
    split: str
    namer: Namer
    pickled_chunk: bytes


class _Parsed(NamedTuple):
    numbers: np.ndarray
    cells: np.ndarray
    cells_account: Any
    texts: Any


class StoreBuilder(ABC):
    """Turns records into rows, in two stages. It is pickled, to work on other machines too.

    Attributes:
        kind: What the cache calls its entries.
        bulk: The files that a warm start does not read. They are verified as they are used.
        cells: Reads the columns that decide the split.
        column_names: Those that the user gave for files without a header.
        workers: The processes that parse. None is one for each core.
    """

    kind: ClassVar[str]
    bulk: ClassVar[tuple[str, ...]] = (IDS,)
    cells: SplitCells
    column_names: Sequence[str] | None
    workers: int | None

    def __getstate__(self) -> dict[str, Any]:
        """Each process that unpickles it sets up its own tools, which are cached properties."""
        return {name: value for name, value in vars(self).items() if not name.startswith("_")}

    @abstractmethod
    def settings(self) -> dict[str, Any]:
        """All that shapes the rows, with a version to raise when the code gives other rows."""

    @abstractmethod
    def chunks(self, origin: Origin) -> Iterator[Chunk]: ...

    @abstractmethod
    def parse(self, records: list[tuple[int, Any]], splits: np.ndarray, namer: Namer) -> Any:
        """The Python work on numbered records, each with its index in `SPLITS`."""

    @abstractmethod
    def encode(self, texts: Any) -> Block:
        """Tokenises what `parse` gave. It may be called from several threads."""

    @abstractmethod
    def join_accounts(self, accounts: list[Any]) -> Any:
        """One account for all the blocks of an origin."""

    def encode_all(self, texts: Iterator[Any]) -> Generator[Block, None, None]:
        # With two threads, the NumPy work of one overlaps the tokenising of the other.
        yield from map_on_threads(self.encode, texts, 2, ahead=2)

    def context_of(self, origin: Origin) -> Any:
        """Whatever shapes an origin's rows besides the settings and its content, as JSON."""
        return None

    def start(self, origins: Sequence[Origin]) -> None:  # noqa: B027
        """Sets up the tools that the forked workers of a build share."""

    def finish(self, draft: Draft, table: np.ndarray, split: str) -> dict[str, Any]:
        """Writes whatever depends on all the rows, and returns further details."""
        return {}

    def open(self, cache: Cache, split: str, found: Found) -> Entry:
        """The entry replaces that of an earlier state of the same data."""
        settings = self.settings() | {
            "split": split,
            "split_columns": self.cells.key(),
            "column_names": self.column_names,
        }
        contexts = list(map(self.context_of, found.origins))
        stamp = [
            [o.identity, o.stamp, o.partition, c]
            for o, c in zip(found.origins, contexts, strict=True)
        ]
        build = partial(self._build, split, found.origins, list(map(digest, stamp)))
        content = contents_of(found.origins, contexts)
        return cache.entry(
            self.kind, found.name, settings, stamp, build, [*self.bulk, _KEYS], content
        )

    def __call__(self, task: _Task) -> UnitResult:
        parsed = self._parse(task)
        return _result(parsed, self.encode(parsed.texts))

    def _in_stages(self, tasks: Iterator[_Task]) -> Generator[UnitResult, None, None]:
        """Uses all cores of one machine: processes parse, and the tokenizer has its own threads."""
        with closing(map_on_processes(self._parse, tasks, self.workers)) as parsing:
            to_encode, to_join = tee(parsing)
            with closing(self.encode_all(parsed.texts for parsed in to_encode)) as blocks:
                for block in blocks:
                    yield _result(next(to_join), block)

    def _parse(self, task: _Task) -> _Parsed:
        records = list(pickle.loads(task.pickled_chunk))
        cells, account = self.cells.take([row for _, row in records], task.split, task.namer.origin)
        numbers = np.array([number for number, _ in records], np.int64)
        return _Parsed(numbers, cells, account, self.parse(records, cells["split"], task.namer))

    def _build(
        self, split: str, origins: list[Origin], versions: list[str], draft: Draft
    ) -> dict[str, Any]:
        with old_objects_frozen():
            self.start(origins)
        known, keys = _keys_by_version(draft), [list[str]() for _ in origins]

        def units() -> Iterator[Unit]:
            for origin, version, own_keys in zip(origins, versions, keys, strict=True):
                is_known = version in known and all(map(draft.knows, known[version]))
                unread = (Unit(key, None) for key in known.get(version, ()))
                for unit in unread if is_known else self._units(split, origin):
                    own_keys.append(unit.key)
                    yield unit

        with tqdm(desc="Tokenising", unit=" tokens", unit_scale=True, delay=2, disable=None) as bar:
            built = draft.build_units(
                units(),
                self,
                map_here=StoreBuilder._in_stages,
                on_result=lambda result: bar.update(len(result.arrays[IDS])),
            )
        table = draft.mapped(_TABLE).array
        np.save(draft.folder / _STARTS, np.cumsum(table["length"], dtype="i8") - table["length"])
        np.save(draft.folder / _KEYS, np.array(list(chain.from_iterable(keys)), "S"))
        remaining = iter(built)
        by_origin = [[unit.details for unit in islice(remaining, len(own))] for own in keys]
        return {
            "versions": [[version, len(own)] for version, own in zip(versions, keys, strict=True)],
            "rows": [sum(unit["rows"] for unit in own) for own in by_origin],
            "accounts": [self.join_accounts([u["account"] for u in own]) for own in by_origin],
            "cells": joined_accounts([unit.details["cells"] for unit in built]),
            "problems": _by_kind((p for u in built for p in u.details["problems"]), _MOST_REASONS),
            **self.finish(draft, table, split),
        }

    def _units(self, split: str, origin: Origin) -> Iterator[Unit]:
        """At least one, so that the entry has its files."""
        chunks, context = self.chunks(origin), [origin.namer.is_file, self.context_of(origin)]
        for pickled in map(pickle.dumps, chain([next(chunks, Chunk((), ()))], chunks)):
            key = digest([context, xxhash.xxh3_128_hexdigest(pickled)])
            yield Unit(key, _Task(split, origin.namer, pickled))


class TextStore:
    """The rows of one split's files. A column of the main data may give some to other splits.

    Its arrays pickle as their paths.

    Attributes:
        noun: What messages call a record.
        folder: The cache entry, whose path changes whenever the tokens do.
        details: What the builder returned.
    """

    noun: ClassVar[str]

    def __init__(self, entry: Entry, found: Found) -> None:
        self.folder, self.details = entry.folder, entry.details
        self._table, self._starts, self._ids = map(entry.mapped, (_TABLE, _STARTS, IDS))
        self._has_loss = entry.mapped(LOSS) if LOSS in entry.manifest["files"] else None
        self._sources = found.sources
        self.names = RowNames(self._table, found.origins, self.details["rows"])

    @property
    def address(self) -> str:
        return address_of(self.folder)

    @property
    def table(self) -> np.ndarray:
        return self._table.array

    @property
    def starts(self) -> np.ndarray:
        """Where each row's tokens begin among all."""
        return self._starts.array

    def records_of(self, split: str) -> np.ndarray:
        """Marks the first row of each record that belongs to this split."""
        return (self.table["part"] == 0) & (self.table["split"] == SPLITS.index(split))

    def accounts(self) -> Iterator[tuple[str, Any]]:
        """What the reader noted of each origin, after the origin's name."""
        return zip(self.names.origins, self.details["accounts"], strict=True)

    def origins(self) -> np.ndarray:
        """For each row, the index of its origin."""
        return np.repeat(np.arange(len(self._sources), dtype=np.int32), self.details["rows"])

    def sources(self) -> np.ndarray:
        """For each row, the weighted source that it belongs to."""
        return np.repeat(np.array(self._sources, np.int32), self.details["rows"])

    def totals(self, column: str) -> np.ndarray:
        """A column in which each first row has the sum over all its parts."""
        values, parts = self.table[column], self.table["part"]
        if not parts.any():
            return values
        return np.bincount(np.arange(len(parts)) - parts, values, len(parts)).astype(np.int64)

    def has_problem(self, kind: str) -> np.ndarray:
        return self.table["problem"] >> np.uint64(32) == _problem_code(kind, "") >> 32

    def reason(self, kind: str, row: int) -> str:
        code = int(self.table["problem"][row])
        known = (one for one in self.details["problems"][kind] if _problem_code(kind, one) == code)
        return next(known, "there are too many different reasons to keep each")

    def read(
        self, rows: np.ndarray, lengths: np.ndarray | None = None
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The ids and loss flags of these rows, one after another, and their lengths.

        Given `lengths`, it reads so many tokens from each row's start, also into further parts.
        """
        lengths = (self.table["length"][rows] if lengths is None else lengths).astype(np.int64)
        return *self._read_runs(self.starts[rows], lengths), lengths

    def spans(self, rows: np.ndarray) -> list[Spans]:
        """Where in the cache `read` finds these rows."""
        place = self.starts[rows], self.table["length"][rows]
        return [*self._ids.spans(*place), *(self._has_loss.spans(*place) if self._has_loss else ())]

    def sequences(self, row: int) -> dict[str, Tokens]:
        """What to show of a row, by title."""
        return {"": self.read(np.array([row]))[:2]}

    def records_in(self, rows: np.ndarray) -> np.ndarray:
        """The records that these rows of a final split hold."""
        return rows

    def checked_lengths(self, split: str) -> np.ndarray:
        """By row, the tokens that this split's checks look at. A record's parts are one text."""
        lengths = np.minimum(self.totals("length"), _MOST_CHECKED_TOKENS, dtype=np.int64)
        return lengths * self.records_of(split)

    def _read_runs(self, starts: np.ndarray, lengths: np.ndarray) -> Tokens:
        ids = self._ids.runs(starts, lengths)
        if self._has_loss is None:
            return ids, np.ones(len(ids), bool)
        return ids, self._has_loss.runs(starts, lengths)


class RowNames(Sequence[str]):
    """Each row as "file:line", or as "train/0" where the data is no file. Made on demand."""

    def __init__(self, table: Mapped, origins: Sequence[Origin], counts: list[int]) -> None:
        self._table, self._stops, self._namers = table, list(accumulate(counts)), []
        seen: Counter[str] = Counter()
        for origin in origins:  # Two lists have one name, and so has a file that is given twice.
            seen[origin.name] += 1
            copy = f"({seen[origin.name]})" if seen[origin.name] > 1 else ""
            self._namers.append(origin.namer._replace(origin=origin.name + copy))

    @property
    def origins(self) -> list[str]:
        return [namer.origin for namer in self._namers]

    def __len__(self) -> int:
        return len(self._table)

    def __getitem__(self, row: Any) -> Any:
        facts = self._table.array[row]
        namer = self._namers[bisect_right(self._stops, row % len(self))]
        name = namer(int(facts["number"])) if facts["number"] else namer.origin
        if "variant" in facts.dtype.names and facts["variant"]:
            name += f", variant {facts['variant']}"
        return f"{name}, sample {facts['part'] + 1}" if facts["part"] else name


def usable_records(
    stores: Mapping[Any, TextStore],
    cells: SplitCells,
    identities: Callable[[np.ndarray, np.ndarray | None], Identities],
    advice: Callable[[str], dict[str, Any]],
    report: Report,
) -> Splits:
    """The records of each split that have no problem. The others are reported.

    Args:
        stores: By the split that their files were given for.
        cells: What read their split columns.
        identities: Says what to do about copies, given the hashes and groups of a store's rows.
        advice: Gives options of `Report.add` for a kind of problem. By default it is dropped.
    """
    # The main data may be token ids, and then only the evaluation data has stores.
    main, columns, marked = stores.get("train"), SplitColumns(), set()
    if main:
        where = main.names.origins[0]
        columns = cells.check(main.details["cells"], main.table["split"], report.ledger, where)
        marked = {SPLITS[index] for index in np.flatnonzero(np.bincount(main.table["split"]))}
        if marked and "train" not in marked:
            raise DataError(
                f"Column {columns.split[0]!r} of {where} gives no row to the training split. To "
                f"train on all rows, pass ignore={columns.split}."
            )
    splits: dict[Any, SplitData[Any]] = {}
    for split in (split for split in SPLITS if split in stores or split in marked):
        store = stores.get(split) or stores["train"]
        table, is_own = store.table, store.records_of(split)
        part = SplitData(
            store, Rows.of(np.flatnonzero(is_own & (table["problem"] == 0))), store.names
        )
        for kind in store.details["problems"]:
            rows = np.flatnonzero(is_own & store.has_problem(kind))
            options: dict[str, Any] = {"action": "dropped"} | advice(kind)
            report_rows(report, kind, split, part, rows, partial(store.reason, kind), **options)
        groups = table["group"] if columns.group else None
        splits[split] = replace(part, identities=identities(table["identity"], groups))
    if main:
        train = splits["train"]
        for split in sorted(marked & stores.keys() - {"train"}):
            rows = np.flatnonzero(main.records_of(split))
            reason = f"it is marked for the {split} split, which has data of its own"
            report_rows(report, "other split", "train", train, rows, reason, action="skipped")
        if columns.fold:
            splits["train"] = replace(
                train, folds=folds_of(main.table["fold"], main.details["cells"])
            )
    return splits


def report_rows(
    report: Report,
    kind: str,
    split: str,
    part: SplitData[Any],
    rows: np.ndarray,
    reason: str | Callable[[int], str],
    scores: np.ndarray | None = None,
    action: Action = "flagged",
    **options: Any,
) -> None:
    """Reports some rows of a split.

    `reason` is a function of the row, or text. With scores, the text is a pattern for each row's
    score and for its `{twin}`.
    """
    twins = options.get("twins")

    def worded(position: int) -> str:
        assert isinstance(reason, str) and scores is not None
        return reason.format(scores[position], twin=twins and twins[position])

    if callable(reason):
        reasons: str | Sequence[str] = Described(rows, reason)
    else:
        reasons = reason if scores is None else Described(np.arange(len(rows)), worded)
    items = part.names_of(rows)
    report.add(kind, action, split, items, reasons, scores=scores, rows=rows, **options)


def _result(parsed: _Parsed, block: Block) -> UnitResult:
    table, records = block.table, block.table["number"].copy()
    table["number"] = parsed.numbers[records]
    for name, _ in CELLS:
        table[name] = parsed.cells[name][records]
    for row, problem in block.problems.items():
        table["problem"][row] = _problem_code(*problem)
    problems = _by_kind(block.problems.values(), _MOST_REASONS_IN_A_CHUNK)
    details = {
        "rows": len(table),
        "account": block.account,
        "cells": parsed.cells_account,
        "problems": [(kind, reason) for kind, reasons in problems.items() for reason in reasons],
    }
    return UnitResult({_TABLE: table, **block.arrays}, details)


def _problem_code(kind: str, reason: str) -> int:
    """A hash of each, so that chunks agree on the codes without knowing each other."""
    high, low = (xxhash.xxh32_intdigest(text.encode(errors="replace")) for text in (kind, reason))
    return high << 32 | low


def _by_kind(problems: Iterable[Problem], most: int) -> dict[str, list[str]]:
    """The first few distinct reasons of each kind."""
    reasons: dict[str, dict[str, None]] = {}
    for kind, reason in problems:
        if len(own := reasons.setdefault(kind, {})) < most:
            own[reason] = None
    return {kind: list(own) for kind, own in reasons.items()}


def _keys_by_version(draft: Draft) -> dict[str, list[str]]:
    """The units of each origin of the previous entry, so that a known file is not even read."""
    if draft.previous is None:
        return {}
    keys = iter(draft.previous.mapped(_KEYS).array.astype(str).tolist())
    return {version: list(islice(keys, n)) for version, n in draft.previous.details["versions"]}
