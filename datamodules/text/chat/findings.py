"""Decides from a store's table which chats are used, and tells the report about the rest."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from datamodules.common.plain_text import printable
from datamodules.errors import DataError
from datamodules.loading.rows import Rows
from datamodules.preparing.report import Action, Described, Report
from datamodules.preparing.split_data import Selection, SplitData
from datamodules.text.chat.cleaning import EMPTY_REPLY, REMARK_BITS
from datamodules.text.chat.formats.chat import (
    BAD_PICTURE,
    MALFORMED,
    MARKED_BAD,
    NO_REPLY,
    UNFINISHED,
    UNKNOWN_COLUMNS,
    UNMATCHED,
    UNWANTED_ROLE,
    UNWANTED_ROW,
)
from datamodules.text.chat.store import KEPT, ChatNames, ChatStore, is_original
from datamodules.text.chat.templates.formatter import REFUSED
from datamodules.text.chat.templates.masking import UNMASKABLE
from datamodules.text.chat.templates.remarks import FLAGS, REMARKS
from datamodules.text.chat.tokens import TOO_LONG

_ANOTHER_TEMPLATE = "Mend the chats, or pass another template with chat_template=."
_PROMPTS_ALONE = "To predict on prompts alone, give them to ChatSFTDataModule as predict=."
_REMEDIES = {
    UNFINISHED: "Generate the replies again, with room to finish.",
    MALFORMED: "Mend or remove them.",
    NO_REPLY: "Each row needs a reply. " + _PROMPTS_ALONE,
    EMPTY_REPLY: "Check the reply column, or keep them with clean=False.",
    TOO_LONG: "Raise max_length, or accept the loss with max_lost=1.",
    UNMATCHED: "Give each row as many <image> marks, or image parts, as pictures.",
    BAD_PICTURE: "Paths start from the data file's folder. Mend them, for example with convert=.",
    REFUSED: _ANOTHER_TEMPLATE,
    UNMASKABLE: _ANOTHER_TEMPLATE,
}
# The data or the arguments say to leave these out, so they may be most of the rows.
_REQUESTED = (MARKED_BAD, UNWANTED_ROLE, UNWANTED_ROW)


def usable_chats(
    store: ChatStore, names: ChatNames, split: str, clean: bool, max_lost: float, report: Report
) -> SplitData[ChatStore]:
    """The chats of one store that are fit to use. Their further samples and variants join later."""
    table = store.table
    is_chat = is_original(table)
    is_kept = is_chat & (table["problem"] == KEPT)
    _refuse_unknown_origins(store, names)

    def add(
        kind: str, action: Action, chosen: np.ndarray, why: Callable[[int], str], **more: Any
    ) -> None:
        rows = np.flatnonzero(chosen)
        reasons = Described(rows, why)
        report.add(kind, action, split, Selection(names, rows), reasons, rows=rows, **more)

    for kind in dict.fromkeys(kind for kind, _ in store.problems):
        add(
            kind,
            "dropped",
            is_chat & _has_problem(store, kind),
            lambda row: store.problems[table["problem"][row]][1],
            requested=kind in _REQUESTED or (kind == TOO_LONG and max_lost > 0.5),
            remedy=_REMEDIES.get(kind, ""),
        )
    is_repeat = is_kept & (store.first_copies != np.arange(len(table))) & clean
    add(
        "duplicate",
        "dropped",
        is_repeat,
        lambda row: f"the same as {names[store.first_copies[row]]}",
        remedy="Keep them with clean=False.",
        twins=Selection(names, store.first_copies[is_repeat]),
    )
    is_kept &= ~is_repeat
    length, full_length, cut, removed = map(
        store.chat_totals, ("length", "full_length", "cut_tokens", "removed_tokens")
    )
    add(
        "truncated",
        "cut",
        is_kept & (length < full_length),
        lambda row: (
            f"from {full_length[row]:,} tokens to {length[row]:,}, losing {cut[row]:,} with loss"
        ),
    )
    add(
        "text removed",
        "cut",
        is_kept & (removed > 0),
        lambda row: f"the template leaves out {removed[row]:,} reply tokens",
    )
    for remark, bit in REMARK_BITS.items():
        action: Action = "flagged" if remark in FLAGS else "changed"
        rows = np.flatnonzero(is_kept & (table["remarks"] & bit > 0))
        report.add(remark, action, split, Selection(names, rows), REMARKS[remark], rows=rows)
    _account_for_tokens(store, is_chat & ~is_repeat, split, max_lost, report)
    return SplitData(
        store, Rows.of(np.flatnonzero(is_kept)), names, fingerprint=store.details["content"]
    )


def describe_groups(train: ChatStore, joins_near_duplicates: bool) -> Iterator[str]:
    """What keeps chats together, or does not, when a validation split is carved."""
    details = train.details
    if details["common_openings"]:
        yield (
            f"{details['with_common_opening']:,} chats share {details['common_openings']:,} very "
            "common first user turns, which do not keep them on one side of the split."
        )
    if joins_near_duplicates and details["joined"]:
        yield f"{details['joined']:,} chats follow a near-duplicate to its side of the split."
    if joins_near_duplicates and details["too_many_to_join"]:
        yield (
            f"{details['too_many_to_join']:,} chats are near-duplicates of each other. That is too "
            "many for one side of the split, which flatters the validation scores. "
            "Pass val= of your own."
        )


def flag_overlap(parts: dict[Any, SplitData[ChatStore]], report: Report) -> None:
    """Flags training chats that are also in the user's own validation or test data."""
    train = parts["train"]
    rows, identities = train.rows.array(), train.data.table["identity"]
    for split, part in parts.items():
        if split in ("val", "test"):
            theirs, firsts = np.unique(part.data.table["identity"][part.rows.array()], True)
            shared = rows[np.isin(identities[rows], theirs)]
            twins = part.names_of(part.rows.take(firsts[theirs.searchsorted(identities[shared])]))
            reason = f"the {split} data has the same chat"
            items, scores = train.names_of(shared), np.ones(len(shared))
            report.add(
                "overlap",
                "flagged",
                "train",
                items,
                reason,
                scores=scores,
                rows=shared,
                twins=twins,
            )


def _has_problem(store: ChatStore, kind: str) -> np.ndarray:
    codes = [code for code, (its_kind, _) in enumerate(store.problems) if its_kind == kind]
    return np.isin(store.table["problem"], codes)


def _refuse_unknown_origins(store: ChatStore, names: ChatNames) -> None:
    """A stray row is dropped, but a file of another shape must not vanish among the others."""
    is_unknown, origins = _has_problem(store, UNKNOWN_COLUMNS), store.table["origin"]
    if is_unknown.any():
        is_mostly_unknown = 2 * np.bincount(origins, is_unknown) > np.bincount(origins)
        for row in np.flatnonzero(is_unknown & is_mostly_unknown[origins])[:1]:
            reason = store.problems[store.table["problem"][row]][1]
            raise DataError(
                f"{printable(names[row])} has unknown columns: {reason}. {_PROMPTS_ALONE}"
            )


def _account_for_tokens(
    store: ChatStore, counted: np.ndarray, split: str, max_lost: float, report: Report
) -> None:
    table, noun = store.table, store.noun
    kept, cut, removed = (
        int(store.chat_totals(name).sum(where=counted, dtype=np.int64))
        for name in ("loss_tokens", "cut_tokens", "removed_tokens")
    )
    if not (total := kept + cut + removed):
        return
    lengths = table["full_length"][counted & (table["full_length"] > 0)]
    median, high, longest = np.percentile(lengths, [50, 95, 100], method="higher")
    losses = f"{cut / total:.1%} cut by max_length, {removed / total:.1%} removed by the template"
    if cut + removed > max_lost * total:
        remedy = (
            f"Raise max_length (the median {noun} has {median:,} tokens, the longest {longest:,})"
            if cut >= removed
            else "Use a template that shows reasoning"
        )
        raise DataError(
            f"{(cut + removed) / total:.0%} of the reply tokens in the {split} data would be lost: "
            f"{losses}. {remedy}, or accept the loss with max_lost=1."
        )
    report.note(
        f"{split} data: {noun} lengths median {median:,}, 95th percentile {high:,}, longest "
        f"{longest:,}; {total:,} reply tokens, {losses}."
    )
