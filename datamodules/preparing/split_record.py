"""A checkpoint's record of the samples that its run held out, and how a later run follows it.

Samples are stored in two ways. Their row numbers are exact, and hold while the data is unchanged.
Their hashes find them again after samples were added, removed or reordered.
"""

import base64
import zlib
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple, Self

import numpy as np
import xxhash

from datamodules.cache import digest
from datamodules.errors import DataError
from datamodules.loading.rows import Rows
from datamodules.preparing.copies import without_leaks
from datamodules.preparing.report import Report
from datamodules.preparing.split import SplitRule, hold_out_validation
from datamodules.preparing.split_data import SplitData, Splits, is_among, occurrences

NEW_RUN = "For a new run from its weights, use --init_from or the model's load_from_checkpoint."
# The arguments that choose the validation split, with their defaults.
SPLIT_ARGUMENTS = {"val_split": None, "split_seed": 0, "fold": None, "num_folds": None}

_MOST_ROWS = 1 << 20
_MOST_HASHES = 1 << 18
_TRAINED_PROBES = 256
# Data of which the run saw less than this share is other data.
_LEAST_KNOWN_SHARE = 0.05

Part = SplitData[Any]


@dataclass(frozen=True)
class Samples:
    """Some rows of a split, as plain values.

    Attributes:
        source: Stands for the data that the row numbers refer to.
        count: How many rows there are.
        rows: The steps from one row number to the next, packed. None if they are too many.
        hashes: The hash of each row, packed. None if they are too many, or the data has none.
    """

    source: str
    count: int
    rows: str | None
    hashes: str | None

    @classmethod
    def of(cls, part: Part, rows: Rows) -> Self:
        steps = hashes = None
        if len(rows) <= _MOST_ROWS:
            steps = _pack(np.diff(rows.array(), prepend=0))
        if len(rows) <= _MOST_HASHES and (own := _hashes(part, rows.array())) is not None:
            hashes = _pack(np.sort(own))
        return cls(_source(part), len(rows), steps, hashes)

    def find_in(self, part: Part) -> np.ndarray | None:
        """Those that are among the rows of `part`, or None if there is no way to tell."""
        if self.rows is not None and self.source == _source(part):
            rows = _unpack(self.rows).cumsum().astype(np.int64)
            return rows[is_among(rows, part.rows)]
        if self.hashes is None or _hashes(part, np.empty(0, np.int64)) is None:
            return None
        wanted, matching = _unpack(self.hashes), []
        for rows in part.rows.chunks():
            matching.append(rows[np.isin(_hashes(part, rows), wanted)])  # type: ignore[arg-type]
        rows = np.concatenate([np.empty(0, np.int64), *matching])
        hashes: Any = _hashes(part, rows)
        # Of rows with equal content, only as many are taken as were recorded.
        recorded = wanted.searchsorted(hashes, "right") - wanted.searchsorted(hashes)
        return rows[occurrences(hashes) < recorded]


@dataclass(frozen=True)
class SplitRecord:
    """How a run split its main data.

    Attributes:
        rule: The fields of its `SplitRule`.
        held_out: The validation samples. There are none if the run had its own validation set.
        digest: Stands for their row numbers, however many they are.
        trained: A few of the training samples, by which to recognise the data.
        num_trained: How many training samples there were.
        excluded: By split, the samples that `exclude` left out.
        had_corrections: `exclude` also kept or relabelled samples, which is not recorded.
    """

    rule: Mapping[str, Any]
    held_out: Samples
    digest: str
    trained: Samples
    num_trained: int
    excluded: Mapping[str, Samples]
    had_corrections: bool

    @classmethod
    def of(cls, split: "HeldOut", items: Splits, report: Report, had_corrections: bool) -> Self:
        train, val = split.train, split.val
        excluded = {
            finding.split: Samples.of(items[finding.split], Rows.of(finding.rows))  # type: ignore[index]
            for finding in report.findings
            if finding.kind == "excluded" and finding.rows is not None
            if finding.split != "predict"
        }
        return cls(
            {name: _plain(value) for name, value in asdict(split.rule).items()},
            Samples.of(val, val.rows),
            val.rows.digest(),
            Samples.of(train, Rows.of(np.array(train.rows.spread(_TRAINED_PROBES)))),
            len(train.rows),
            excluded,
            had_corrections,
        )

    @classmethod
    def from_state(cls, state: Mapping[str, Any]) -> Self:
        samples = {name: Samples(**state[name]) for name in ("held_out", "trained")}
        excluded = {split: Samples(**own) for split, own in state["excluded"].items()}
        rule = asdict(SplitRule(**state["rule"]))
        return cls(**{**state, "rule": rule, **samples, "excluded": excluded})

    def state(self) -> dict[str, Any]:
        return asdict(self)

    def excluded_names(self, items: Splits) -> set[str]:
        """What the samples that the run excluded are called in this data."""
        names: set[str] = set()
        for split, part in items.items():
            if split in self.excluded and (rows := self.excluded[split].find_in(part)) is not None:
                names.update(part.names_of(rows))
        return names


class HeldOut(NamedTuple):
    """The two sides of the main data.

    Attributes:
        rule: The rule that made them.
        is_unverified: A checkpoint is loaded, and its run may have trained on `val`.
    """

    train: Part
    val: Part
    rule: SplitRule
    is_unverified: bool = False


def hold_out(whole: Part, rule: SplitRule, record: SplitRecord | None, report: Report) -> HeldOut:
    """Split the main data as the checkpoint's run did or, if there is none, by the rule."""

    def by(rule: SplitRule, report: Report, is_unverified: bool = False) -> HeldOut:
        return HeldOut(*hold_out_validation(whole, rule, report), rule, is_unverified)

    if record is None or rule.val_split == 0:
        return by(rule, report)
    recorded_rule, count = SplitRule(**record.rule), record.held_out.count
    is_unchanged = record.held_out.source == _source(whole)
    # Windows that overlap the held-out ones are not recorded, so only the rule can split them.
    rows = None if whole.carve is not None or whole.gap else record.held_out.find_in(whole)
    if not is_unchanged:
        if rows is None:
            return by(rule, report, is_unverified=True)
        if not _is_same_data(whole, record, len(rows)):
            report.note("The checkpoint was trained on other data, so this data is split anew.")
            return by(rule, report)

    _refuse_other_arguments(rule, recorded_rule)
    if not count:
        return by(SplitRule(0, recorded_rule.split_seed, None, None), report)
    if is_unchanged and by(recorded_rule, Report()).val.rows.digest() == record.digest:
        return by(recorded_rule, report)
    if rows is None:
        raise DataError(
            f"These arguments do not give the {count:,} validation samples of the checkpoint. "
            f"Pass the arguments of its run, such as drop and exclude. {NEW_RUN}"
        )
    if len(rows) < count:
        report.warn(
            f"{count - len(rows):,} of the {count:,} samples that the checkpoint held out are no "
            "longer in use, so validation scores are not comparable with earlier ones."
        )
    if len(rows):
        report.note("The validation split is the checkpoint's. Any new samples are for training.")
    val = whole.only(rows)
    return HeldOut(without_leaks(whole.without(rows), val, NEW_RUN, report), val, recorded_rule)


def _is_same_data(whole: Part, record: SplitRecord, held_out: int) -> bool:
    """Whether this is the run's data, though samples may have come and gone."""
    probes = record.trained.find_in(whole)
    trained_share = 0 if probes is None else len(probes) / record.trained.count
    known = held_out + trained_share * record.num_trained
    total = record.held_out.count + record.num_trained
    return known >= _LEAST_KNOWN_SHARE * min(len(whole.rows), total)


def _refuse_other_arguments(given: SplitRule, recorded: SplitRule) -> None:
    for name, default in SPLIT_ARGUMENTS.items():
        now, then = getattr(given, name), getattr(recorded, name)
        if now not in (default, then):
            raise DataError(
                f"{name} is {now}, but the checkpoint's run had {name}={then}, so it would be "
                f"validated on samples that it was trained on. Leave {name} out. {NEW_RUN}"
            )


def _source(part: Part) -> str:
    described = [part.fingerprint, len(part.names)]
    if not part.fingerprint and part.identities and isinstance(part.identities.hashes, np.ndarray):
        described.append(xxhash.xxh3_64_hexdigest(part.identities.hashes.tobytes()))
    return digest(described)


def _hashes(part: Part, rows: np.ndarray) -> np.ndarray | None:
    """The hashes of these rows' content, if the data has such."""
    identities = part.identities
    if identities is not None and identities.hash_rows is not None:
        return identities.hash_rows(rows) if len(rows) else np.empty(0, np.uint64)
    if identities is not None and isinstance(identities.hashes, np.ndarray):
        return identities.hashes[rows]
    return None


def _plain(value: Any) -> Any:
    return value.item() if isinstance(value, np.generic) else value


def _pack(numbers: np.ndarray) -> str:
    return base64.b64encode(zlib.compress(numbers.astype("<u8").tobytes())).decode()


def _unpack(text: str) -> np.ndarray:
    try:
        packed = zlib.decompressobj().decompress(base64.b64decode(text), 8 * _MOST_ROWS)
        return np.frombuffer(packed, "<u8")
    except (ValueError, zlib.error) as error:
        raise DataError(f"The checkpoint's record of its split is damaged. {NEW_RUN}") from error
